//! What the operator sees: a log line and a trace for each call, the metrics, and the server's health.

pub mod files;
pub mod health;
pub mod metrics;
mod otlp;
mod tracker;

pub use self::otlp::Exporter;
pub use self::tracker::{REQUEST_ID, Tracker};
