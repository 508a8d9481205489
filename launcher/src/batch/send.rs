//! Sends the planned lines, and records what comes back.
//!
//! A line gets an error only for a fault of its own. While the server is away, full or refuses the key, the line waits or
//! is left for the next run. A line whose adapter cannot be fetched for now is put off to a later round, so that all such
//! lines share one wait and hold up no others.

use std::cell::{Cell, RefCell};
use std::convert::Infallible;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, bail};
use futures_util::TryStreamExt;
use futures_util::stream::FuturesUnordered;
use lorax_loadgen::{Connection, Endpoint, Reply, error_message};
use lorax_router::pb;
use serde_json::value::{RawValue, to_raw_value};
use tokio::sync::{Notify, Semaphore};
use tokio::time::{sleep, timeout};

use super::input::{Fault, Input, Line, Request};
use super::output::{Output, Response};
use super::plan::Tasks;
use crate::console::{Console, Progress};

const FIRST_PAUSE: Duration = Duration::from_millis(100);
const LONGEST_PAUSE: Duration = Duration::from_secs(5);
const FIRST_PAUSE_BETWEEN_ROUNDS: Duration = Duration::from_secs(1);
/// It doubles up to this while no line is answered, which outlasts the loader's slowest restart. Then the run stops.
const LAST_PAUSE_BETWEEN_ROUNDS: Duration = Duration::from_secs(64);
const PROGRESS_INTERVAL: Duration = Duration::from_millis(250);
const WARNING_INTERVAL: Duration = Duration::from_secs(30);
/// A shard most often fails under another request, but a line that makes it fail must not repeat for ever.
const TRIES_AFTER_FAILURE: u32 = 3;

#[derive(Clone, Copy)]
pub struct Counts {
    pub lines: u64,
    pub done: u64,
    pub failed: u64,
}

/// Shared by the workers, which all run on one thread.
pub struct Run<'a> {
    input: Input,
    output: Output,
    tasks: RefCell<Tasks>,
    progress: RefCell<Progress<'a>>,
    counts: Cell<Counts>,
    pub timeout: Duration,
    last_result: Cell<Instant>,
    last_warning: Cell<Option<Instant>>,
    /// Why the first line of this round was put off.
    put_off: RefCell<Option<String>>,
    /// Wakes a worker that found the server full.
    room: Notify,
}

impl<'a> Run<'a> {
    pub fn new(
        input: Input,
        output: Output,
        tasks: Tasks,
        console: &'a Console,
        counts: Counts,
        timeout: Duration,
    ) -> Self {
        Self {
            input,
            output,
            tasks: tasks.into(),
            progress: console.progress().into(),
            counts: counts.into(),
            timeout,
            last_result: Instant::now().into(),
            last_warning: None.into(),
            put_off: None.into(),
            room: Notify::new(),
        }
    }

    pub async fn send_all(&self, endpoint: &Endpoint, concurrency: usize) -> Result<()> {
        self.last_result.set(Instant::now());
        let work = async {
            self.check_server(endpoint).await?;
            self.send_in_rounds(endpoint, concurrency).await
        };
        tokio::select! {
            outcome = work => outcome,
            Err(error) = self.watch() => Err(error),
        }
    }

    pub fn finish(self) -> Result<Counts> {
        self.output.sync().map(|()| self.counts.get())
    }

    /// With a wrong address, every line would be given the same error.
    async fn check_server(&self, endpoint: &Endpoint) -> Result<()> {
        loop {
            let reply = endpoint.exchange(&mut endpoint.connect().await?, "/v1/models", None).await?;
            match reply.status {
                200 => return Ok(()),
                429 | 502..=504 => self.warn(&reply_fault(&reply)),
                401 => return Err(wrong_key(&reply)),
                _ => bail!("for /v1/models, {}; check `--url`", reply_fault(&reply)),
            }
            sleep(Duration::from_secs(1)).await;
        }
    }

    async fn watch(&self) -> Result<Infallible> {
        while self.last_result.get().elapsed() < self.timeout {
            let Counts { lines, done, .. } = self.counts.get();
            let phase = "running the batch".to_owned();
            self.progress.borrow_mut().update(&pb::Progress { phase, done, total: lines, in_bytes: false });
            sleep(PROGRESS_INTERVAL).await;
        }
        bail!("no line was answered in {} s; check the server, or raise `--timeout`", self.timeout.as_secs())
    }

    async fn send_in_rounds(&self, endpoint: &Endpoint, concurrency: usize) -> Result<()> {
        let (mut starts, mut pause) = (Semaphore::new(concurrency), FIRST_PAUSE_BETWEEN_ROUNDS);
        loop {
            let done_before = self.counts.get().done;
            let workers: FuturesUnordered<_> = (0..concurrency).map(|_| self.work(endpoint, &starts)).collect();
            workers.try_collect::<()>().await?;
            let Some(cause) = self.put_off.take() else { return Ok(()) };
            let Counts { lines, done, .. } = self.counts.get();
            if done > done_before {
                pause = FIRST_PAUSE_BETWEEN_ROUNDS;
            }
            let left = format!("the adapters of {} of the lines cannot be fetched", lines - done);
            if pause > LAST_PAUSE_BETWEEN_ROUNDS || self.last_result.get().elapsed() + pause >= self.timeout {
                bail!("{left}, so they have no result; check the adapters' sources and the server's log. {cause}");
            }
            tracing::warn!("Trying again in {} s: {left}. {cause}", pause.as_secs());
            sleep(pause).await;
            self.tasks.borrow_mut().next_round()?;
            // With all lines sent at once, an adapter that stops the loader would take the others with it every time.
            (starts, pause) = (Semaphore::new(1), 2 * pause);
        }
    }

    /// Waits for one of `starts`, and lets one more worker start for each reply that it gets.
    async fn work(&self, endpoint: &Endpoint, starts: &Semaphore) -> Result<()> {
        let (_start, mut connection) = (starts.acquire().await?, None);
        loop {
            let Some(task) = self.tasks.borrow_mut().take()? else {
                // With the wake for its last line that makes two, so the open requests grow until the server is full.
                self.room.notify_one();
                return Ok(());
            };
            let (place, repeats) = (task.place, task.repeats);
            let bytes = self.input.read(place)?;
            let Line { custom_id, request } = Line::parse(&bytes);
            let (response, fault) = match (repeats, request) {
                (Some(first), _) => {
                    let id = custom_id.map_or("", RawValue::get);
                    let message = format!("line {first} has the `custom_id` {id} too; give each line its own");
                    (None, Some(Fault { code: "duplicate_custom_id", message }))
                }
                (None, Err(fault)) => (None, Some(fault)),
                (None, Ok(request)) => {
                    let reply = self.send(endpoint, &mut connection, &request).await?;
                    starts.add_permits(1);
                    self.room.notify_one();
                    if is_adapter_out_of_reach(&reply) {
                        let cause = || format!("For line {}, {}", place.number, reply_fault(&reply));
                        self.put_off.borrow_mut().get_or_insert_with(cause);
                        self.tasks.borrow_mut().put_off(&task)?;
                        continue;
                    }
                    result_of(reply)?
                }
            };
            let (counts, failed) = (self.counts.get(), u64::from(fault.is_some()));
            // The error for a repeated id does not bear it, or it could replace the answer in a reader's table.
            self.output.write(place, custom_id.filter(|_| repeats.is_none()), response, fault)?;
            self.counts.set(Counts { done: counts.done + 1, failed: counts.failed + failed, ..counts });
            self.last_result.set(Instant::now());
            // Bad lines wait for nothing, and many in a row would keep signals from being seen.
            tokio::task::coop::consume_budget().await;
        }
    }

    async fn send(&self, endpoint: &Endpoint, kept: &mut Option<Connection>, request: &Request<'_>) -> Result<Reply> {
        let (mut pause, mut tries_left) = (FIRST_PAUSE, TRIES_AFTER_FAILURE);
        loop {
            let exchange = async {
                let mut connection = match kept.take() {
                    Some(connection) => connection,
                    None => endpoint.connect().await?,
                };
                let reply = endpoint.exchange(&mut connection, request.route, Some(request.body.get())).await?;
                *kept = Some(connection);
                anyhow::Ok(reply)
            };
            let outcome = exchange.await;
            let is_full = outcome.as_ref().is_ok_and(|reply| reply.status == 429);
            let cause = match outcome {
                Err(error) => format!("{error:#}"),
                Ok(reply) => match reply.status {
                    401 => return Err(wrong_key(&reply)),
                    408 | 429 | 502..=504 => reply_fault(&reply),
                    _ if is_adapter_out_of_reach(&reply) => return Ok(reply),
                    status if tries_left > 0 && may_be_the_shards_fault(request.route, status) => {
                        tries_left -= 1;
                        reply_fault(&reply)
                    }
                    _ => return Ok(reply),
                },
            };
            self.warn(&cause);
            if is_full {
                // Other clients make room too, and only the timer finds that.
                _ = timeout(pause, self.room.notified()).await;
            } else {
                sleep(pause).await;
            }
            pause = LONGEST_PAUSE.min(2 * pause);
        }
    }

    fn warn(&self, cause: &str) {
        if self.last_warning.get().is_none_or(|when| when.elapsed() > WARNING_INTERVAL) {
            self.last_warning.set(Some(Instant::now()));
            tracing::warn!("Trying again: {cause}");
        }
    }
}

fn is_adapter_out_of_reach(reply: &Reply) -> bool {
    reply.status == 424 && reply.has_retry_after
}

/// LoRAX's routes answer 424 where OpenAI's answer 500.
fn may_be_the_shards_fault(route: &str, status: u16) -> bool {
    status == 500 || (status == 424 && !route.starts_with("/v1/"))
}

fn result_of(reply: Reply) -> Result<(Option<Response>, Option<Fault>)> {
    let json = serde_json::from_slice::<Box<RawValue>>(&reply.body).ok();
    let fault =
        (reply.status != 200 || json.is_none()).then(|| Fault { code: "request_failed", message: reply_fault(&reply) });
    let body = json.map_or_else(|| to_raw_value(&String::from_utf8_lossy(&reply.body)), Ok)?;
    Ok((Some(Response { status_code: reply.status, request_id: reply.request_id, body }), fault))
}

fn reply_fault(reply: &Reply) -> String {
    format!("the server answered {}: {}", reply.status, error_message(&reply.body))
}

fn wrong_key(reply: &Reply) -> anyhow::Error {
    anyhow!("{}; give the server's key with `--api-key`", reply_fault(reply))
}
