//! What `/metrics` serves. docs/metrics.md lists it.

mod adapters;
mod engine;
mod requests;

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use self::engine::Snapshot;
pub use self::requests::{Outcome, Requests};
use super::health::Health;
use crate::engine::Method;
use crate::pipeline::Service;
use crate::pipeline::adapter_series::AdapterTable;
use crate::stats::Page;

/// The counts that outlive a shard.
pub struct Metrics {
    pub requests: Mutex<Requests>,
    pub adapters: Arc<AdapterTable>,
    pub shard_restarts: AtomicU64,
    pub loader_restarts: AtomicU64,
    /// By `Method`.
    pub lost_steps: [AtomicU64; 2],
}

impl Metrics {
    pub fn new() -> Self {
        Self {
            requests: Mutex::new(Requests::new()),
            adapters: Arc::new(AdapterTable::new()),
            shard_restarts: AtomicU64::new(0),
            loader_restarts: AtomicU64::new(0),
            lost_steps: Default::default(),
        }
    }
}

/// Answers in every phase.
pub async fn render(
    metrics: &Metrics,
    health: &Health,
    service: Option<&Service>,
    is_ready: bool,
    mut page: Page,
) -> String {
    let snapshot = match service {
        Some(service) => Snapshot::of(service).await,
        None => None,
    };
    page.gauge("lorax_ready", "1 while /health is 200.").value(u8::from(is_ready));
    page.counter("lorax_restarts_total", "Restarts of a child process.")
        .labelled("process", "shard", metrics.shard_restarts.load(Relaxed))
        .labelled("process", "loader", metrics.loader_restarts.load(Relaxed));
    health.write(&mut page);

    let requests = metrics.requests.lock().unwrap().clone();
    requests.write(&mut page);
    adapters::write(&metrics.adapters, &mut page);
    page.counter("lorax_batch_inference_failure", "Steps lost with a shard.");
    for method in Method::ALL {
        page.labelled("method", method.label(), metrics.lost_steps[method as usize].load(Relaxed));
    }
    snapshot.unwrap_or_default().write(&mut page);
    page.finish()
}
