//! The launcher's handle on the router: it opens the port, attaches shards, and shuts down.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use futures_util::future::{OptionFuture, join};
use tokio::net::TcpListener;
use tokio::sync::watch;
use tokio::time::timeout;

use crate::Settings;
use crate::engine::Ending;
use crate::http::{self, App};
use crate::observe::files::{survey_state_dir, watch_keys_file, watch_state_dir};
use crate::observe::health::{self, Examiner, Finding};
use crate::pipeline::{Backend, Service};

/// How long connections get to write their last bytes once every request has ended.
const FLUSH_TIME: Duration = Duration::from_secs(1);

/// Why the server cannot serve: cause, then remedy.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct AttachError(String);

/// A running HTTP server. Clones share it.
#[derive(Clone)]
pub struct Server {
    app: Arc<App>,
    /// Set to close the port. The port and each connection hold a receiver.
    close: watch::Sender<bool>,
}

impl Server {
    /// Answers on `listener` from now on. Until `attach`, `/live` is 200 and the rest is 503 with the phase.
    pub fn start(listener: TcpListener, settings: Settings) -> Self {
        let app = Arc::new(App::new(settings));
        let (close, serving) = watch::channel(false);
        tokio::spawn(http::serve(listener, http::routes(app.clone()), app.settings.client_timeout, serving));
        let keys_file = watch_keys_file(app.settings.keys.clone(), app.health.clone());
        let state_dir = OptionFuture::from(app.store.clone().map(|store| watch_state_dir(store, app.health.clone())));
        let mut closing = close.subscribe();
        tokio::spawn(async move {
            tokio::select! {
                _ = join(keys_file, state_dir) => {}
                _ = closing.changed() => {}
            }
        });
        Self { app, close }
    }

    /// Says what the server is waiting for, such as "loading weights". Shown while no shard is attached.
    pub fn set_phase(&self, phase: impl Into<String>) {
        self.app.state.send_modify(|state| state.phase = phase.into());
    }

    /// Reads the tokenizer, checks the operator's adapters, opens the shard's `Run` stream and turns ready.
    /// After `shard_failure` it may be called again, with a new shard, and then an adapter that fails is only logged.
    pub async fn attach(&self, backend: Backend) -> Result<(), AttachError> {
        let store = self.app.store.clone();
        // Before any name is looked up, so that one whose record has been lost is known as such.
        OptionFuture::from(store.clone().map(|store| survey_state_dir(store, &self.app.health))).await;
        let service = Service::start(self.app.settings.clone(), backend, self.app.workers.clone(), store)
            .await
            .map_err(AttachError)?;
        if let Err(error) = service.preload().await {
            if self.app.state.borrow().shard_failure.is_none() {
                service.engine.end(Ending::Stopped);
                return Err(AttachError(error));
            }
            // A source that is down must not keep the base model and every other adapter from coming back.
            tracing::error!("{error}. The server goes on without it");
        }
        let (engine, on_gpu) = (service.engine.clone(), service.cost_model.on_gpu);
        self.app.state.send_modify(|state| {
            state.service = Some(Arc::new(service));
            state.shard_failure = None;
        });
        tokio::spawn(health::watch(self.app.health.clone(), engine.clone(), on_gpu));
        let app = self.app.clone();
        tokio::spawn(async move {
            if let Ending::ShardFailed(why) = engine.ended().await {
                for method in engine.log().steps.in_flight() {
                    app.metrics.lost_steps[method as usize].fetch_add(1, Relaxed);
                }
                app.state.send_modify(|state| {
                    state.phase = "the shard failed, and is being restarted".to_owned();
                    state.service = None;
                    state.shard_failure = Some(why);
                });
            }
        });
        Ok(())
    }

    /// Waits until the attached shard's stream has died, and says why. By then the server is not ready and
    /// every running request is bound for its error. Pending while no shard has been attached. Cancel safe.
    pub async fn shard_failure(&self) -> String {
        let mut state = self.app.state.subscribe();
        let failed = state.wait_for(|state| state.shard_failure.is_some()).await;
        failed.ok().and_then(|state| state.shard_failure.clone()).unwrap_or_default()
    }

    /// Waits until the attached shard has left a step or a copy unfinished for `patience` beyond what the work could
    /// take, and says which. Pending while no shard is attached.
    pub async fn shard_stall(&self, patience: Duration) -> String {
        match self.app.service() {
            Ok(service) => health::stall(&service.engine, patience).await,
            Err(_) => std::future::pending().await,
        }
    }

    /// Gives up on the attached shard, as if its stream had died for this reason.
    pub async fn fail_shard(&self, why: &str) {
        if let Ok(service) = self.app.service() {
            service.engine.end(Ending::ShardFailed(why.to_owned()));
            self.shard_failure().await;
        }
    }

    pub fn count_shard_restart(&self) {
        self.app.metrics.shard_restarts.fetch_add(1, Relaxed);
    }

    pub fn count_loader_restart(&self) {
        self.app.metrics.loader_restarts.fetch_add(1, Relaxed);
    }

    /// Shows these in `/diagnostics`, and logs what is new. One that asks for a reset fails `/health`.
    pub fn report(&self, examiner: Examiner, findings: Vec<Finding>) {
        self.app.health.report(examiner, findings, Instant::now());
    }

    /// Fails readiness, refuses new requests, gives running ones `grace` to finish and fails the rest,
    /// then closes the port and the shard's stream. Calling it again with a shorter grace cuts the wait short.
    pub async fn shutdown(&self, grace: Duration) {
        self.app.state.send_modify(|state| state.draining = true);
        // Or else the requests that a pause holds could never finish.
        if let Ok(service) = self.app.service() {
            service.engine.resume();
        }
        if timeout(grace, self.app.idle()).await.is_err() && !grace.is_zero() {
            tracing::warn!("ending the requests that are still running after {grace:?}");
        }
        if let Ok(service) = self.app.service() {
            service.engine.end(Ending::Stopped);
        }
        self.close.send_replace(true);
        // A client that has stopped reading never lets its connection end.
        let _ = timeout(FLUSH_TIME, self.close.closed()).await;
        if let Some(exporter) = &self.app.exporter {
            exporter.shutdown().await;
        }
    }
}
