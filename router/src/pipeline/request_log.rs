//! The times and token counts of one call, noted as it runs. `observe` reports them when it ends.

use std::sync::{Arc, Mutex, OnceLock};
use std::time::Instant;

use lorax_scheduler::Drafts;

use super::adapter_series::{AdapterTable, Series, adapter_label};
use super::generation::Times;
use super::request::Request;
use crate::pb::pooling::Kind;

/// Shared by the generations of a call.
pub struct RequestLog {
    adapters: Arc<AdapterTable>,
    pub arrived: Instant,
    /// The adapter that the body names, for a call that fails before it is queued.
    pub asked: OnceLock<String>,
    /// `None` until the first of them is queued.
    progress: Mutex<Option<Progress>>,
}

pub struct Progress {
    pub adapter: String,
    pub series: Arc<Mutex<Series>>,
    pub max_new_tokens: Option<u32>,
    /// What its choices are, if they are embeddings or labels.
    pub pooled: Option<Kind>,
    pub queued: Instant,
    /// From the first token of any choice to the latest.
    pub times: Option<Times>,
    pub choices: u64,
    pub prompt_tokens: u64,
    pub generated_tokens: u64,
    pub accepted_drafts: u64,
}

impl RequestLog {
    pub fn new(adapters: Arc<AdapterTable>) -> Self {
        Self { adapters, arrived: Instant::now(), asked: OnceLock::new(), progress: Mutex::new(None) }
    }

    /// Ends the log. `None` if the call never reached the queue.
    pub fn take_progress(&self) -> Option<Progress> {
        self.progress.lock().unwrap().take()
    }

    pub fn queued(&self, request: &Request, at: Instant) {
        self.progress.lock().unwrap().get_or_insert_with(|| {
            let adapter = adapter_label(request.adapter.as_ref().map(|lease| &*lease.reference));
            Progress {
                adapter: adapter.to_owned(),
                series: self.adapters.series(adapter, at),
                max_new_tokens: request.max_new_tokens,
                pooled: request.pooling.map(|pooling| pooling.kind()),
                queued: at,
                times: None,
                choices: 0,
                prompt_tokens: 0,
                generated_tokens: 0,
                accepted_drafts: 0,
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

    pub fn later_token(&self, previous: Instant, drafts: Drafts, at: Instant) {
        self.advance(at, 1, |progress, series| {
            progress.accepted_drafts += drafts.accepted;
            series.drafts += drafts;
            series.between_tokens.observe((at - previous).as_secs_f64());
        });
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
