//! The launcher's life: start, serve, restart what fails, and end on a signal or on too many faults, leaving
//! nothing behind.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use anyhow::bail;
use lorax_router::{Backend, Examiner, Finding, LoaderClient, Server, pb};
use tokio::sync::Notify;
use tokio::time::{sleep, timeout};

use crate::child::{Child, Role};
use crate::config::Config;
use crate::console::{ANNOUNCEMENT, Console};
use crate::restart::{Backoff, MOST_FAILURES};
use crate::shards::Shards;
use crate::signals::{StopSignals, stop_with_stdin};
use crate::sockets::Sockets;
use crate::startup::{ConnectionLost, Probed, Startup, configure_loader};
use crate::{listen, monitor, ready};

/// How long running requests may take to finish after a signal.
const DRAIN_GRACE: Duration = Duration::from_secs(90);
/// How long a child whose connection broke may take to be seen dead.
const DEATH_DELAY: Duration = Duration::from_secs(3);

pub async fn run(config: &Config, console: &Console) -> anyhow::Result<()> {
    let until_stopped = async |address| {
        ready::announce(address, config);
        std::future::pending().await
    };
    run_for(config, console, until_stopped).await
}

/// Gives `work` the server's address once it is ready, and serves until `work` ends or a signal comes.
pub async fn run_for(
    config: &Config,
    console: &Console,
    work: impl AsyncFnOnce(SocketAddr) -> anyhow::Result<()>,
) -> anyhow::Result<()> {
    let mut stop = StopSignals::install()?;
    if config.stop_with_stdin {
        stop_with_stdin();
    }
    for notice in &config.notices {
        tracing::warn!("{notice}");
    }
    if config.describe_environment {
        tokio::select! {
            description = config.python.describe_environment() => tracing::info!(target: ANNOUNCEMENT, "{description}"),
            () = stop.next() => return Ok(()),
        }
    }
    if config.download_only {
        download(config, console, &mut stop).await
    } else {
        serve(config, console, &mut stop, work).await
    }
}

async fn serve(
    config: &Config,
    console: &Console,
    stop: &mut StopSignals,
    work: impl AsyncFnOnce(SocketAddr) -> anyhow::Result<()>,
) -> anyhow::Result<()> {
    lorax_router::prepare_state_dir(&config.router).map_err(anyhow::Error::msg)?;
    let listener = listen::bind(&config.address.hostname, config.address.port).await?;
    let address = listener.local_addr()?;
    let server = Server::start(listener, config.router.clone());
    tracing::info!(target: ANNOUNCEMENT, "Listening on {address} while {} starts", config.model.id);

    let sockets = Sockets::new()?;
    let mut shards = Shards::spawn(config, &sockets)?;
    let mut loader = Child::spawn(Role::Loader, &config.python, &sockets.loader())?;
    if cfg!(debug_assertions) {
        tracing::warn!("This is a debug build, which is slower. `make install` gives an optimised one");
    }
    let startup = Startup { config, console, set_phase: &|phase| server.set_phase(phase) };
    let supervisor = Supervisor { config, startup, server: &server, sockets: &sockets };
    let is_ready = Notify::new();
    let work = async {
        is_ready.notified().await;
        work(address).await
    };
    let outcome = tokio::select! {
        // A service manager may signal the children too, and then their deaths are no fault.
        biased;
        () = stop.next() => Ok(()),
        Err(error) = supervisor.run(&is_ready, &mut shards, &mut loader) => Err(error),
        outcome = work => outcome,
    };

    if outcome.is_ok() {
        tracing::info!("Stopping once the running requests have finished. Signal again to stop now");
        tokio::select! {
            () = server.shutdown(DRAIN_GRACE) => {}
            () = stop.next() => {}
        }
    }
    server.shutdown(Duration::ZERO).await;
    tokio::join!(shards.stop(), loader.stop());
    outcome
}

struct Supervisor<'a> {
    config: &'a Config,
    startup: Startup<'a>,
    server: &'a Server,
    sockets: &'a Sockets,
}

/// What the first start settled, and a restart need not do again.
struct Settled {
    model: pb::FetchedModel,
    loader: LoaderClient,
    configuration: pb::ConfigureRequest,
    /// A restart that takes longer than this is hung.
    patience: Duration,
}

impl Supervisor<'_> {
    /// A first start that fails is not tried again, since its cause is nearly always one for the operator to fix.
    async fn run(&self, is_ready: &Notify, shards: &mut Shards, loader: &mut Child) -> anyhow::Result<Infallible> {
        let began = Instant::now();
        let probed = unless_dead(self.probe(), any_death(shards, loader)).await?;
        let gpus = probed.device.gpu_uuids.clone();
        let serving = async {
            let settled = unless_dead(self.first_start(probed, began), any_death(shards, loader)).await?;
            is_ready.notify_one();
            tokio::select! {
                outcome = self.keep_shards(shards, &settled) => outcome,
                never = self.keep_loader(loader, &settled) => match never {},
            }
        };
        tokio::select! {
            outcome = serving => outcome,
            never = monitor::run(self.config, &gpus, self.server) => match never {},
        }
    }

    async fn probe(&self) -> anyhow::Result<Probed> {
        let mut probed = self.startup.probe(Shards::places(self.config, self.sockets)).await?;
        self.server.report(Examiner::Probe, std::mem::take(&mut probed.findings));
        Ok(probed)
    }

    async fn first_start(&self, probed: Probed, began: Instant) -> anyhow::Result<Settled> {
        let (loader, model) = self.startup.fetch_model(&self.sockets.loader(), Some(&probed)).await?;
        let loading = self.startup.load(probed, &model, &loader);
        let (mut backend, tokenizer) = tokio::try_join!(loading, self.startup.build_tokenizer(&model, loader.clone()))?;
        backend.model.tokenizer = Some(tokenizer);
        let model = backend.model.clone();
        let configuration = self.config.configure_request(&model, &backend.info);
        configure_loader(&self.sockets.loader(), &configuration).await?;
        self.attach(backend).await?;
        Ok(Settled { model, loader, configuration, patience: 3 * began.elapsed() + 5 * self.config.hang_timeout })
    }

    async fn attach(&self, backend: Backend) -> anyhow::Result<()> {
        self.server.report(Examiner::Calibration, vec![Finding::of_speed(&backend.cost_model)]);
        self.server.set_phase("loading the tokenizer and adapters");
        Ok(self.server.attach(backend).await?)
    }

    /// Returns when the shards have failed too often.
    async fn keep_shards(&self, shards: &mut Shards, settled: &Settled) -> anyhow::Result<Infallible> {
        let mut backoff = Backoff::default();
        loop {
            let up_since = Instant::now();
            let mut fault = shards.fault(self.server, self.config.hang_timeout).await;
            backoff.served_for(up_since.elapsed());
            loop {
                shards.stop().await;
                let pause = backoff.fail();
                if backoff.failures >= MOST_FAILURES {
                    bail!("giving up after {MOST_FAILURES} failures in a row: {fault:#}");
                }
                tracing::error!("Restarting the shard in {pause:?}: {fault:#}");
                sleep(pause).await;
                self.server.count_shard_restart();
                match self.restart_shards(shards, settled).await {
                    Ok(()) => break,
                    Err(error) => fault = error,
                }
            }
            tracing::info!(target: ANNOUNCEMENT, "The shard is back, and the server is ready");
        }
    }

    async fn restart_shards(&self, shards: &mut Shards, settled: &Settled) -> anyhow::Result<()> {
        *shards = Shards::spawn(self.config, self.sockets)?;
        let start = async {
            let probed = self.probe().await?;
            self.attach(self.startup.load(probed, &settled.model, &settled.loader).await?).await
        };
        let started = timeout(settled.patience, unless_dead(start, shards.death())).await;
        started.unwrap_or_else(|_| Err(shards.obituary(&format!("did not start in {} s", settled.patience.as_secs()))))
    }

    /// Never gives up: streams and the base model do not need it, and one bad adapter must not end the server.
    async fn keep_loader(&self, loader: &mut Child, settled: &Settled) -> Infallible {
        let (mut backoff, patience) = (Backoff::default(), self.config.hang_timeout);
        loop {
            let (up_since, silence) = (Instant::now(), loader.silence(patience));
            let mut fault = tokio::select! {
                error = loader.death() => error,
                () = silence => {
                    let error = loader.obituary(&format!("has not answered in {} s", patience.as_secs()));
                    loader.log_stacks().await;
                    error
                }
            };
            backoff.served_for(up_since.elapsed());
            loop {
                loader.stop().await;
                let pause = backoff.fail();
                tracing::error!("Restarting the loader in {pause:?}: {fault:#}");
                sleep(pause).await;
                self.server.count_loader_restart();
                match self.restart_loader(loader, settled).await {
                    Ok(()) => break,
                    Err(error) => fault = error,
                }
            }
            tracing::info!(target: ANNOUNCEMENT, "The loader is back");
        }
    }

    /// The router's client finds it at the same socket.
    async fn restart_loader(&self, loader: &mut Child, settled: &Settled) -> anyhow::Result<()> {
        let socket = self.sockets.loader();
        *loader = Child::spawn(Role::Loader, &self.config.python, &socket)?;
        let start = unless_dead(configure_loader(&socket, &settled.configuration), loader.death());
        let started = timeout(settled.patience, start).await;
        started.unwrap_or_else(|_| Err(loader.obituary(&format!("did not start in {} s", settled.patience.as_secs()))))
    }
}

async fn any_death(shards: &mut Shards, loader: &mut Child) -> anyhow::Error {
    tokio::select! {
        error = shards.death() => error,
        error = loader.death() => error,
    }
}

async fn download(config: &Config, console: &Console, stop: &mut StopSignals) -> anyhow::Result<()> {
    let sockets = Sockets::new()?;
    let socket = sockets.loader();
    let mut loader = Child::spawn(Role::Loader, &config.python, &socket)?;
    let startup = Startup { config, console, set_phase: &|_| {} };
    let outcome = tokio::select! {
        biased;
        () = stop.next() => None,
        outcome = unless_dead(startup.fetch_model(&socket, None), loader.death()) => Some(outcome),
    };
    loader.stop().await;
    // Exiting with 0 would tell a script that the model is there.
    let Some(outcome) = outcome else { bail!("the download was interrupted; run the command again to go on") };
    let (_, model) = outcome?;
    tracing::info!(target: ANNOUNCEMENT, "{} is in {}", config.model.id, model.path);
    Ok(())
}

/// Runs `work` until a child dies. If `work` fails because one is dying, the death is reported instead.
async fn unless_dead<T>(
    work: impl Future<Output = anyhow::Result<T>>,
    death: impl Future<Output = anyhow::Error>,
) -> anyhow::Result<T> {
    tokio::pin!(death);
    let outcome = tokio::select! {
        error = &mut death => return Err(error),
        outcome = work => outcome,
    };
    match outcome {
        Err(error) if error.is::<ConnectionLost>() => Err(timeout(DEATH_DELAY, death).await.unwrap_or(error)),
        outcome => outcome,
    }
}
