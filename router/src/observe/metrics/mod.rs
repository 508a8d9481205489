//! What `/metrics` serves. docs/metrics.md lists it.

mod adapters;
mod engine;
mod requests;
mod tenants;

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use self::engine::Snapshot;
pub use self::requests::{Outcome, Requests};
use self::tenants::Tenants;
use super::health::Health;
use crate::engine::Method;
use crate::pipeline::Service;
use crate::pipeline::adapter_series::AdapterTable;
use crate::stats::Page;

/// How much of the page a caller sees. Each view holds all of the one before.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum View {
    /// Load and health. It names no adapter and counts no cache hits.
    Load,
    Adapters,
    Tenants,
}

/// The counts that outlive a shard.
pub struct Metrics {
    pub requests: Mutex<Requests>,
    pub adapters: Arc<AdapterTable>,
    pub tenants: Mutex<Tenants>,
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
            tenants: Mutex::default(),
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
    view: View,
    mut page: Page,
) -> String {
    let snapshot = match service {
        Some(service) => Snapshot::of(service, view).await,
        None => None,
    };
    page.gauge("lorax_ready", "1 while /health is 200.").value(u8::from(is_ready));
    page.counter("lorax_restarts_total", "Restarts of a child process.")
        .labelled("process", "shard", metrics.shard_restarts.load(Relaxed))
        .labelled("process", "loader", metrics.loader_restarts.load(Relaxed));
    health.write(&mut page);

    let requests = metrics.requests.lock().unwrap().clone();
    requests.write(&mut page);
    if view >= View::Adapters {
        adapters::write(&metrics.adapters, &mut page);
        let tenants = (view == View::Tenants).then(|| metrics.tenants.lock().unwrap().clone());
        tenants.unwrap_or_default().write(&mut page);
    }
    page.counter("lorax_batch_inference_failure", "Steps lost with a shard.");
    for method in Method::ALL {
        page.labelled("method", method.label(), metrics.lost_steps[method as usize].load(Relaxed));
    }
    snapshot.unwrap_or_default().write(&mut page, view);
    page.finish()
}
