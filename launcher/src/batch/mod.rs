//! `lorax-launcher run-batch`: sends each request of an OpenAI batch file to a server, and writes a result for each.
//!
//! The output is the only record of progress. A result's id holds the number and the digest of its line, so a later run
//! can tell which lines are left, and that the output belongs to this input.

mod input;
mod output;
mod plan;
mod send;
mod sorter;

use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, bail};
use lorax_loadgen::Endpoint;
use lorax_router::{KeyFlags, Keys, Secret};
use ring::rand::{SystemRandom, generate};

use self::input::Input;
use self::output::Output;
use self::plan::Plan;
use crate::config::{Address, Config, Log};
use crate::console::{ANNOUNCEMENT, Console};
use crate::signals::StopSignals;
use crate::{listen, supervise};

pub struct Job {
    pub input: PathBuf,
    pub output: PathBuf,
    pub concurrency: usize,
    /// How long the run may go without a result.
    pub timeout: Duration,
    pub server: Server,
    pub log: Log,
}

pub enum Server {
    Running(Arc<Endpoint>),
    Own(Box<Config>),
}

pub async fn run(job: Job, console: &Console) -> anyhow::Result<()> {
    let input = Input::open(&job.input)?;
    let mut output = Output::open(&job.output)?;
    let Plan { tasks, lines, done, failed } = Plan::new(&input, &mut output)?;
    if done > 0 {
        tracing::info!("{} has the results of {done} of the {lines} lines", job.output.display());
    }
    let run = send::Run::new(input, output, tasks, console, send::Counts { lines, done, failed }, job.timeout);
    let outcome = if done < lines { on_server(job.server, &run, job.concurrency, console).await } else { Ok(()) };

    let send::Counts { done, failed, .. } = run.finish()?;
    if done < lines {
        let stopped = format!("stopped after {done} of {lines} lines, and the same command will go on from there");
        outcome.context(stopped.clone())?;
        bail!(stopped);
    }
    let summary = format!("{} has a result for each of the {lines} lines", job.output.display());
    match failed {
        0 => tracing::info!(target: ANNOUNCEMENT, "{summary}"),
        _ => tracing::warn!(target: ANNOUNCEMENT, "{summary}. {failed} failed: see their `error`"),
    }
    Ok(())
}

/// Also returns when a signal asks for it.
async fn on_server(server: Server, run: &send::Run<'_>, concurrency: usize, console: &Console) -> anyhow::Result<()> {
    match server {
        Server::Running(endpoint) => {
            listen::raise_open_file_limit();
            let mut stop = StopSignals::install()?;
            tokio::select! {
                outcome = run.send_all(&endpoint, concurrency) => outcome,
                () = stop.next() => Ok(()),
            }
        }
        Server::Own(mut config) => {
            let key = make_private(&mut config)?;
            let concurrency = concurrency.min(config.router.max_concurrent_requests);
            let work = async |address: SocketAddr| {
                let endpoint = Endpoint::new(&format!("http://{address}"), Some(key.expose()), run.timeout)?;
                run.send_all(&endpoint, concurrency).await
            };
            supervise::run_for(&config, console, work).await
        }
    }
}

/// Gives the server a free port on loopback, and a key that only this process knows.
fn make_private(config: &mut Config) -> anyhow::Result<Secret> {
    let random = generate(&SystemRandom::new()).ok().context("the system gives no random numbers")?;
    let key = Secret::new(format!("{:032x}", u128::from_le_bytes(random.expose())));
    config.address = Address::new("127.0.0.1".to_owned(), 0);
    config.router.keys =
        Keys::new(KeyFlags { api: vec![key.clone()], ..KeyFlags::default() }).map_err(anyhow::Error::msg)?;
    Ok(key)
}

/// Two words of the SHA-256, which is the same in every release.
fn digest(bytes: &[u8]) -> [u64; 2] {
    let hash = ring::digest::digest(&ring::digest::SHA256, bytes);
    let (words, _) = hash.as_ref().as_chunks();
    [u64::from_be_bytes(words[0]), u64::from_be_bytes(words[1])]
}
