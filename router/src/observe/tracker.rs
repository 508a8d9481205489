//! Follows one call from its arrival to its end, and then counts it, logs it and exports it.
//!
//! Nothing here sees a prompt, an output or a key.

use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::http::{HeaderMap, HeaderName, HeaderValue};

use super::metrics::{Metrics, Outcome, Requests};
use super::otlp::{Exporter, Parent};
use crate::caller::Caller;
use crate::error::{Error, Kind};
use crate::pb::pooling;
use crate::pipeline::generation::Times;
use crate::pipeline::request_log::{Progress, RequestLog};

pub const REQUEST_ID: HeaderName = HeaderName::from_static("x-request-id");
/// Operators filter logs by it (docs/metrics.md), so it does not follow this module's path.
const LOG_TARGET: &str = "lorax_router::trace";
const MAX_ID_BYTES: usize = 128;

/// Reports the call when it is dropped, which is all that happens to a call whose client leaves.
pub struct Tracker {
    pub log: Arc<RequestLog>,
    pub outcome: Outcome,
    pub(super) id: String,
    pub(super) route: String,
    caller: Caller,
    metrics: Arc<Metrics>,
    export: Option<(Arc<Exporter>, Parent)>,
    /// With nothing of the prompt in its message.
    error: Option<Error>,
}

impl Tracker {
    pub fn begin(
        metrics: Arc<Metrics>,
        exporter: Option<Arc<Exporter>>,
        caller: Caller,
        route: &str,
        headers: &HeaderMap,
    ) -> Self {
        metrics.requests.lock().unwrap().received += 1;
        let export = exporter.map(|exporter| (exporter, Parent::of(headers)));
        let log = Arc::new(RequestLog::new(metrics.adapters.clone()));
        let route = route.to_owned();
        Self { log, outcome: Outcome::Dropped, id: request_id(headers), route, caller, metrics, export, error: None }
    }

    pub fn id(&self) -> HeaderValue {
        HeaderValue::from_str(&self.id).expect("an id is plain")
    }

    pub fn fail(&mut self, error: &Error) {
        self.outcome = error.kind.into();
        let may_quote = matches!(error.kind, Kind::Invalid | Kind::Malformed | Kind::NeedsState);
        let message = if may_quote { own_words(&error.message) } else { &error.message };
        self.error = Some(Error::new(error.kind, message));
    }

    fn count(&self, progress: Option<&Progress>) {
        if let Some(progress) = progress {
            let mut series = progress.series.lock().unwrap();
            *if self.outcome == Outcome::Success { &mut series.successes } else { &mut series.failures } += 1;
        }
        if let Some(tenant) = self.caller.name() {
            self.metrics.tenants.lock().unwrap().count(tenant, self.outcome, progress);
        }
        let mut requests = self.metrics.requests.lock().unwrap();
        requests.by_outcome[self.outcome as usize] += 1;
        if let Some(progress) = progress.filter(|_| self.outcome == Outcome::Success) {
            observe(progress, self.log.arrived, &mut requests);
        }
    }

    fn write_line(&self, progress: Option<&Progress>, ended: Instant, trace_id: Option<String>) {
        let milliseconds = |span: Duration| span.as_micros() as f64 / 1e3;
        let times = progress.and_then(|progress| progress.times);
        macro_rules! line {
            ($level:ident, $message:literal) => {
                // Text that is given as a field is escaped, so that a user's cannot forge a line.
                tracing::$level!(
                    target: LOG_TARGET,
                    request_id = self.id,
                    trace_id,
                    route = self.route,
                    tenant = self.caller.name(),
                    adapter = progress.map(|progress| &progress.adapter).or(self.log.asked.get()),
                    outcome = self.outcome.label(),
                    prompt_tokens = progress.map(|progress| progress.prompt_tokens),
                    generated_tokens = progress.map(|progress| progress.generated_tokens),
                    queue_ms = times.map(|times| milliseconds(times.started - times.queued)),
                    first_token_ms = times.map(|times| milliseconds(times.first_token - self.log.arrived)),
                    total_ms = milliseconds(ended - self.log.arrived),
                    error = self.error.as_ref().map(|error| &error.message),
                    $message
                )
            };
        }
        let is_fault = |error: &Error| matches!(error.kind, Kind::AdapterFailed | Kind::ShardFailed);
        match self.outcome {
            _ if self.error.as_ref().is_some_and(is_fault) => line!(warn, "a request failed"),
            // A flood must not become a flood of lines.
            Outcome::Overloaded => line!(debug, "a request was turned away"),
            _ => line!(info, "a request ended"),
        }
    }
}

impl Drop for Tracker {
    fn drop(&mut self) {
        let (progress, ended) = (self.log.take_progress(), Instant::now());
        self.count(progress.as_ref());
        let exporter = self.export.as_ref();
        let trace_id = exporter.and_then(|(exporter, parent)| exporter.export(self, parent, progress.as_ref(), ended));
        self.write_line(progress.as_ref(), ended, trace_id);
    }
}

/// The start of a refusal, up to where it might quote the request. Quotations follow a colon or a quotation mark, and
/// a message that opens with a field's name has it from the parser.
fn own_words(message: &str) -> &str {
    let is_field = |name: &&str| name.bytes().all(|it| it.is_ascii_alphanumeric() || b"_.[]".contains(&it));
    let field = message.strip_prefix('`').and_then(|rest| rest.split_once('`')).map(|(name, _)| name).filter(is_field);
    let start = field.map_or(0, |name| name.len() + 2);
    let end = message[start..].find(['`', '"', ':', ';', '(']).map_or(message.len(), |end| start + end);
    let quotation = message[..end].find(" '").unwrap_or(end);
    message[..quotation].trim_end()
}

fn observe(progress: &Progress, arrived: Instant, requests: &mut Requests) {
    let Some(Times { queued, started, last_token, .. }) = progress.times else { return };
    let inference = (last_token - started).as_secs_f64();
    requests.choices += progress.choices;
    requests.accepted_drafts += progress.accepted_drafts;
    requests.total.observe((last_token - arrived).as_secs_f64());
    requests.validation.observe((queued - arrived).as_secs_f64());
    requests.queue.observe((started - queued).as_secs_f64());
    requests.inference.observe(inference);
    requests.prompt_tokens.observe(progress.prompt_tokens as f64);
    if let Some(kind) = progress.pooled {
        // It generated nothing, and zeros would distort the figures of the calls that do.
        *if kind == pooling::Kind::Labels { &mut requests.classified } else { &mut requests.embedded } +=
            progress.choices;
        return;
    }
    requests.per_token.observe(inference / progress.generated_tokens.max(1) as f64);
    requests.generated_tokens.observe(progress.generated_tokens as f64);
    if let Some(limit) = progress.max_new_tokens {
        requests.max_new_tokens.observe(limit.into());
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_refusal_is_logged_without_what_it_quotes() {
        for (message, logged) in [
            ("`parameters.top_p` must be at most 1", "`parameters.top_p` must be at most 1"),
            ("the model's context is 8 tokens; send fewer", "the model's context is 8 tokens"),
            ("unknown field `a`secret`; leave it out", "unknown field"),
            ("the chat template refused: secret", "the chat template refused"),
            ("it lacks 'secret'", "it lacks"),
            ("`a secret` is in the URL", ""),
        ] {
            assert_eq!(own_words(message), logged);
        }
    }
}
