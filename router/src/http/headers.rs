//! The `x-` headers of an answer.

use std::time::{Duration, Instant};

use axum::http::{HeaderMap, HeaderValue};
use percent_encoding::{AsciiSet, CONTROLS, utf8_percent_encode};

use crate::adapters::Lease;
use crate::pipeline::Service;
use crate::pipeline::generation::{Finish, Times};

/// Beside all that is not ASCII. A comma would split a list, and a space at either end would be trimmed.
const ESCAPED: &AsciiSet = &CONTROLS.add(b'%').add(b',').add(b' ');

/// Says what answered.
pub fn identity(service: &Service, adapter: Option<&Lease>) -> HeaderMap {
    let mut headers = HeaderMap::new();
    headers.insert("x-model-id", text(&service.settings.model_id));
    if let Some(Lease { reference, packed }) = adapter {
        headers.insert("x-adapter-id", list(reference.names()));
        headers.insert("x-adapter-source", HeaderValue::from_static(reference.source().as_str()));
        headers.insert("x-adapter-version", text(&packed.version.hash));
    }
    headers
}

pub fn add_compute(headers: &mut HeaderMap, prompt: &str) {
    headers.insert("x-compute-type", HeaderValue::from_static("gpu+optimized"));
    headers.insert("x-compute-characters", prompt.chars().count().into());
}

pub fn add_totals(headers: &mut HeaderMap, prompt_tokens: usize, finish: &Finish, arrived: Instant) {
    let generated = finish.generated_tokens;
    for (name, count) in [
        ("x-prompt-tokens", prompt_tokens),
        ("x-generated-tokens", generated),
        ("x-skipped-tokens", finish.drafts.accepted as usize),
        ("x-total-tokens", prompt_tokens + generated),
    ] {
        headers.insert(name, count.into());
    }

    let Times { queued, started, first_token, last_token } = finish.times;
    let each = |time: Duration, count: usize| time / count.max(1) as u32;
    let total = arrived.elapsed();
    for (name, time) in [
        ("x-compute-time", total),
        ("x-total-time", total),
        ("x-validation-time", queued - arrived),
        ("x-queue-time", started - queued),
        ("x-inference-time", last_token - started),
        ("x-time-per-token", each(last_token - started, generated)),
        ("x-time-to-first-token", first_token - started),
        ("x-time-per-output-token", each(last_token - first_token, generated - 1)),
    ] {
        headers.insert(name, (time.as_millis() as u64).into());
    }
}

fn text(value: &str) -> HeaderValue {
    list([value])
}

fn list<'a>(values: impl IntoIterator<Item = &'a str>) -> HeaderValue {
    let escaped: Vec<_> = values.into_iter().map(|value| utf8_percent_encode(value, ESCAPED).to_string()).collect();
    HeaderValue::try_from(escaped.join(",")).expect("only visible ASCII is left")
}
