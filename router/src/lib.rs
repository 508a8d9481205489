//! The HTTP server, and everything between it and the shard.
//!
//! A request's way: `http` reads it, `adapters` resolves and holds its adapter, `prompts` tokenises it by its `text`,
//! and it becomes a `request::Request`. A `generation::Generation` submits that to the `engine`, the one task that
//! drives the scheduler and the shard, and turns the tokens that come back into text for `http` to write.
//!
//! Beside that way, `trace` follows each call, `health` watches the shard, and `metrics` shows both.

mod adapters;
mod app;
mod backlog;
mod blocking;
mod engine;
mod error;
mod generation;
mod health;
mod http;
mod keys;
mod metrics;
mod prompts;
mod request;
mod rpc;
mod server;
mod service;
mod settings;
mod text;
mod tools;
mod trace;

/// The messages and stubs of `proto/`.
pub mod pb {
    tonic::include_proto!("lorax");
}

pub use adapters::prepare_state_dir;
pub use health::{Diagnosis, Examiner, Finding, Pace, Status};
pub use http::{Cors, CorsFlags};
pub use keys::Keys;
pub use rpc::{LoaderClient, ShardClient, connect_loader, connect_shard, ping};
pub use server::{AttachError, Backend, Server};
pub use settings::{AdapterSource, OperatorAdapter, Secret, Settings};
pub use text::{RENDER_TEMPLATES, render_templates};
