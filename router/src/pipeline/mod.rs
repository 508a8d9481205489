//! A request's way from its parsed fields to its tokens, whichever API it came by.
//!
//! The `Service` finds its adapter, tokenizer and grammar, `prompts` tokenises it, and it becomes a `Request`. A
//! `Generation` submits that to the engine, and turns what comes back into text. `prefill` runs one that generates
//! nothing, and `pooling` finishes its embedding or labels.

pub mod adapter_series;
pub mod backlog;
pub mod generation;
mod model_service;
pub mod pooling;
pub mod prefill;
pub mod prompts;
pub mod request;
pub mod request_log;
mod run;
mod structure;
mod tasks;

pub use self::model_service::{Backend, Service};
