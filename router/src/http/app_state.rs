//! The state that handlers share, from before the model is ready until the port closes.

use std::sync::Arc;

use tokio::sync::watch;

use super::transport::memory;
use crate::Settings;
use crate::adapters::Store;
use crate::blocking::Workers;
use crate::caller::{Caller, OpenRequest};
use crate::error::{Error, Kind, Result};
use crate::fairness::MemoryBound;
use crate::observe::Exporter;
use crate::observe::health::Health;
use crate::observe::metrics::Metrics;
use crate::pipeline::Service;
use crate::pipeline::backlog::Backlog;

pub struct App {
    pub settings: Arc<Settings>,
    pub state: watch::Sender<State>,
    pub workers: Workers,
    /// It outlives a shard, since it remembers which names have been stored.
    pub store: Option<Store>,
    pub backlog: Backlog,
    pub memory: MemoryBound,
    pub metrics: Arc<Metrics>,
    pub health: Arc<Health>,
    pub exporter: Option<Arc<Exporter>>,
    /// Each accepted request holds a receiver, so this closes when the last has been answered.
    in_flight: watch::Sender<()>,
}

pub struct State {
    /// What the server is waiting for while it has no service.
    pub phase: String,
    pub service: Option<Arc<Service>>,
    /// Why the last shard's stream died, until the next is attached.
    pub shard_failure: Option<String>,
    pub draining: bool,
}

/// Holds up a drain, and counts against its tenant's `max_requests`, for as long as it lives.
pub struct InFlight {
    _receiver: watch::Receiver<()>,
    _open: Option<OpenRequest>,
}

impl App {
    pub fn new(settings: Settings) -> Self {
        let state = State { phase: "starting".to_owned(), service: None, shard_failure: None, draining: false };
        Self {
            memory: MemoryBound::new(settings.request_memory_bytes.unwrap_or_else(memory::default_bound)),
            backlog: Backlog::new(settings.max_concurrent_requests),
            exporter: settings.otlp_endpoint.as_deref().and_then(|endpoint| {
                let exporter = Exporter::new(endpoint, settings.model_id.clone()).map(Arc::new);
                exporter.inspect_err(|error| tracing::error!("traces cannot be exported: {error}")).ok()
            }),
            store: settings.state_dir.as_deref().map(|path| Store::at(path).noting_in(settings.cache_dir.as_deref())),
            settings: Arc::new(settings),
            state: watch::Sender::new(state),
            workers: Workers::new(),
            metrics: Arc::new(Metrics::new()),
            health: Arc::default(),
            in_flight: watch::Sender::new(()),
        }
    }

    /// The service, also while draining.
    pub fn service(&self) -> Result<Arc<Service>> {
        let state = self.state.borrow();
        state.service.clone().ok_or_else(|| not_ready(&state.phase))
    }

    /// The service, if it takes new requests.
    pub fn ready(&self) -> Result<Arc<Service>> {
        let draining = self.state.borrow().draining;
        if draining { Err(not_ready("draining")) } else { self.service() }
    }

    /// Whether requests should be sent here. On a GPU that needs a reset, those that come anyway are still served.
    pub fn healthy(&self) -> Result<()> {
        match self.health.reset_required() {
            Some(finding) => Err(not_ready(&format!("{}; {}", finding.detail, finding.remedy))),
            None => self.ready().map(drop),
        }
    }

    pub fn accept(&self, caller: &Caller) -> Result<(Arc<Service>, InFlight)> {
        // Counted before the check, so that a drain either sees the request or refuses it.
        let in_flight = InFlight { _receiver: self.in_flight.subscribe(), _open: caller.open_request()? };
        Ok((self.ready()?, in_flight))
    }

    pub async fn idle(&self) {
        self.in_flight.closed().await;
    }
}

fn not_ready(phase: &str) -> Error {
    Error::new(Kind::Unavailable, format!("the server is not ready: {phase}"))
}
