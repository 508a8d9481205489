//! Follows one call from its arrival to its end, and then counts it, logs it and exports it.
//!
//! Nothing here sees a prompt, an output or a key.

mod export;

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use axum::http::{HeaderMap, HeaderName, HeaderValue};

pub use self::export::Exporter;
use self::export::Parent;
use crate::app::{App, InFlight};
use crate::error::{Error, Kind};
use crate::generation::Times;
use crate::metrics::{Outcome, Requests, Series, adapter_label};
use crate::request::Request;

pub const REQUEST_ID: HeaderName = HeaderName::from_static("x-request-id");
const MAX_ID_BYTES: usize = 128;

/// Shared by the generations of a call.
pub struct Trace {
    app: Arc<App>,
    id: String,
    arrived: Instant,
    /// `None` until the first of them is queued.
    progress: Mutex<Option<Progress>>,
}

struct Progress {
    adapter: String,
    series: Arc<Mutex<Series>>,
    max_new_tokens: Option<u32>,
    queued: Instant,
    /// From the first token of any choice to the latest.
    times: Option<Times>,
    choices: u64,
    prompt_tokens: u64,
    generated_tokens: u64,
}

impl Trace {
    pub fn queued(&self, request: &Request, at: Instant) {
        self.progress.lock().unwrap().get_or_insert_with(|| {
            let adapter = adapter_label(request.adapter.as_ref().map(|lease| &*lease.reference));
            Progress {
                adapter: adapter.to_owned(),
                series: self.app.metrics.adapters.series(adapter, at),
                max_new_tokens: request.max_new_tokens,
                queued: at,
                times: None,
                choices: 0,
                prompt_tokens: 0,
                generated_tokens: 0,
            }
        });
    }

    pub fn first_token(&self, request: &Request, times: &Times) {
        let (prompt, generated) = (request.prompt.len() as u64, u64::from(request.max_new_tokens != Some(0)));
        self.advance(times.first_token, generated, |progress, series| {
            progress.times.get_or_insert(*times);
            progress.choices += 1;
            progress.prompt_tokens += prompt;
            series.prompt_tokens += prompt;
            series.queue.observe((times.started - times.queued).as_secs_f64());
            series.first_token.observe((times.first_token - self.arrived).as_secs_f64());
        });
    }

    pub fn later_token(&self, previous: Instant, at: Instant) {
        self.advance(at, 1, |_, series| series.between_tokens.observe((at - previous).as_secs_f64()));
    }

    fn advance(&self, at: Instant, tokens: u64, note: impl FnOnce(&mut Progress, &mut Series)) {
        let mut progress = self.progress.lock().unwrap();
        let Some(progress) = progress.as_mut() else { return };
        let series = progress.series.clone();
        let mut series = series.lock().unwrap();
        note(progress, &mut series);
        progress.generated_tokens += tokens;
        series.generated_tokens += tokens;
        if let Some(times) = &mut progress.times {
            times.last_token = times.last_token.max(at);
        }
    }
}

/// Ends the trace when it is dropped, which is all that happens to a call whose client leaves.
pub struct Tracker {
    pub trace: Arc<Trace>,
    pub outcome: Outcome,
    pub in_flight: Option<InFlight>,
    route: String,
    parent: Option<Parent>,
    /// Only of a failure that is the server's to explain. Other messages may quote the request.
    error: Option<String>,
}

impl Tracker {
    pub fn begin(app: Arc<App>, route: &str, headers: &HeaderMap) -> Self {
        app.metrics.requests.lock().unwrap().received += 1;
        let parent = app.exporter.as_ref().map(|_| Parent::of(headers));
        let trace = Trace { app, id: request_id(headers), arrived: Instant::now(), progress: Mutex::new(None) };
        let route = route.to_owned();
        Self { trace: Arc::new(trace), outcome: Outcome::Dropped, in_flight: None, route, parent, error: None }
    }

    pub fn id(&self) -> HeaderValue {
        HeaderValue::from_str(&self.trace.id).expect("an id is plain")
    }

    pub fn fail(&mut self, error: &Error) {
        self.outcome = error.kind.into();
        self.error = matches!(error.kind, Kind::AdapterFailed | Kind::ShardFailed).then(|| error.message.clone());
    }

    fn count(&self, progress: Option<&Progress>) {
        if let Some(progress) = progress {
            let mut series = progress.series.lock().unwrap();
            *if self.outcome == Outcome::Success { &mut series.successes } else { &mut series.failures } += 1;
        }
        let mut requests = self.trace.app.metrics.requests.lock().unwrap();
        requests.by_outcome[self.outcome as usize] += 1;
        if let Some(progress) = progress.filter(|_| self.outcome == Outcome::Success) {
            progress.observe(self.trace.arrived, &mut requests);
        }
    }

    fn log(&self, progress: Option<&Progress>, ended: Instant, trace_id: Option<String>) {
        let milliseconds = |span: Duration| span.as_micros() as f64 / 1e3;
        let times = progress.and_then(|progress| progress.times);
        macro_rules! line {
            ($level:ident, $message:literal) => {
                // Text that is given as a field is escaped, so that a user's cannot forge a line.
                tracing::$level!(
                    request_id = self.trace.id,
                    trace_id,
                    route = self.route,
                    adapter = progress.map(|progress| progress.adapter.as_str()),
                    outcome = self.outcome.label(),
                    prompt_tokens = progress.map(|progress| progress.prompt_tokens),
                    generated_tokens = progress.map(|progress| progress.generated_tokens),
                    queue_ms = times.map(|times| milliseconds(times.started - times.queued)),
                    first_token_ms = times.map(|times| milliseconds(times.first_token - self.trace.arrived)),
                    total_ms = milliseconds(ended - self.trace.arrived),
                    error = self.error,
                    $message
                )
            };
        }
        match self.outcome {
            _ if self.error.is_some() => line!(warn, "a request failed"),
            // A flood must not become a flood of lines.
            Outcome::Overloaded => line!(debug, "a request was turned away"),
            _ => line!(info, "a request ended"),
        }
    }
}

impl Drop for Tracker {
    fn drop(&mut self) {
        let (progress, ended) = (self.trace.progress.lock().unwrap().take(), Instant::now());
        self.count(progress.as_ref());
        let exporter = self.trace.app.exporter.as_ref().zip(self.parent.as_ref());
        let trace_id = exporter.and_then(|(exporter, parent)| exporter.export(self, parent, progress.as_ref(), ended));
        self.log(progress.as_ref(), ended, trace_id);
    }
}

impl Progress {
    fn observe(&self, arrived: Instant, requests: &mut Requests) {
        let Some(Times { queued, started, last_token, .. }) = self.times else { return };
        let inference = (last_token - started).as_secs_f64();
        requests.choices += self.choices;
        requests.total.observe((last_token - arrived).as_secs_f64());
        requests.validation.observe((queued - arrived).as_secs_f64());
        requests.queue.observe((started - queued).as_secs_f64());
        requests.inference.observe(inference);
        requests.per_token.observe(inference / self.generated_tokens.max(1) as f64);
        requests.prompt_tokens.observe(self.prompt_tokens as f64);
        requests.generated_tokens.observe(self.generated_tokens as f64);
        if let Some(limit) = self.max_new_tokens {
            requests.max_new_tokens.observe(limit.into());
        }
    }
}

/// The caller's own, if it is short and plain.
fn request_id(headers: &HeaderMap) -> String {
    let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"-_.:/=+".contains(&byte);
    let given = headers.get(REQUEST_ID).and_then(|id| id.to_str().ok());
    match given.filter(|id| (1..=MAX_ID_BYTES).contains(&id.len()) && id.bytes().all(is_plain)) {
        Some(id) => id.to_owned(),
        None => format!("{:016x}{:016x}", fastrand::u64(..), fastrand::u64(..)),
    }
}
