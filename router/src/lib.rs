//! The HTTP server, and everything between it and the shard.
//!
//! `http` reads a request. The `pipeline` has `adapters` resolve and hold its adapter, tokenises it with `text`, and
//! submits it to the `engine`, the one task that drives the scheduler and the shards. It then turns the tokens that
//! come back into text for `http` to write. `observe` logs each call, watches the shard, and serves the metrics.
//!
//! Imports point one way, and `tests/imports.rs` fails on a cycle. From the top: `lifecycle`, `http`, `observe`,
//! `pipeline`, `engine`, `text` and `tools`, `adapters`, and then the small modules that all of them share.

mod adapters;
mod blocking;
mod caller;
mod engine;
mod error;
mod fairness;
mod http;
mod lifecycle;
mod observe;
mod pipeline;
mod rpc;
mod settings;
mod stats;
mod text;
mod tools;

/// The messages and stubs of `proto/`.
#[allow(clippy::large_enum_variant, reason = "nearly every command is a step, so boxing it would save nothing")]
pub mod pb {
    tonic::include_proto!("lorax");
}

pub use adapters::prepare_state_dir;
pub use engine::CostModel;
pub use lifecycle::{AttachError, Server};
pub use observe::health::{Diagnosis, Examiner, Finding, Status};
pub use pipeline::Backend;
pub use rpc::{LoaderClient, ShardClient, connect_loader, connect_shard, ping};
pub use settings::{AdapterSource, Cors, CorsFlags, KeyFlags, Keys, LogprobsMode, OperatorAdapter, Secret, Settings};
pub use text::{RENDER_TEMPLATES, render_templates};
pub use tools::CallFormat;
