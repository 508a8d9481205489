//! Totals over calls, under LoRAX's names.

use crate::error::Kind;
use crate::stats::histogram::TOKENS;
use crate::stats::{Histogram, Page};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Outcome {
    Success,
    Validation,
    Overloaded,
    DownloadAdapter,
    LoadAdapter,
    Generation,
    /// The client left.
    Dropped,
}

impl Outcome {
    const FAILURES: [Self; 6] =
        [Self::Validation, Self::Overloaded, Self::DownloadAdapter, Self::LoadAdapter, Self::Generation, Self::Dropped];

    pub fn label(self) -> &'static str {
        match self {
            Self::Success => "success",
            Self::Validation => "validation",
            Self::Overloaded => "overloaded",
            Self::DownloadAdapter => "download_adapter",
            Self::LoadAdapter => "load_adapter",
            Self::Generation => "generation",
            Self::Dropped => "dropped",
        }
    }
}

impl From<Kind> for Outcome {
    fn from(kind: Kind) -> Self {
        use Kind::*;
        match kind {
            Malformed | BodyTooLarge | TimedOut | WrongContentType | NoRoute | WrongMethod | Invalid | NeedsState => {
                Self::Validation
            }
            Unauthorized | Forbidden | NoSuchName => Self::Validation,
            Overloaded | Unavailable => Self::Overloaded,
            AdapterDenied | AdapterNotFound => Self::DownloadAdapter,
            AdapterFailed | StorageFailed | StorageFull => Self::LoadAdapter,
            ShardFailed => Self::Generation,
        }
    }
}

#[derive(Clone)]
pub struct Requests {
    pub received: u64,
    pub by_outcome: [u64; 1 + Outcome::FAILURES.len()],
    /// The rest count successes.
    pub choices: u64,
    pub accepted_drafts: u64,
    pub embedded: u64,
    pub classified: u64,
    pub total: Histogram,
    pub validation: Histogram,
    pub queue: Histogram,
    pub inference: Histogram,
    pub per_token: Histogram,
    pub prompt_tokens: Histogram,
    pub generated_tokens: Histogram,
    pub max_new_tokens: Histogram,
}

impl Requests {
    pub fn new() -> Self {
        Self {
            received: 0,
            by_outcome: Default::default(),
            choices: 0,
            accepted_drafts: 0,
            embedded: 0,
            classified: 0,
            total: Histogram::default(),
            validation: Histogram::default(),
            queue: Histogram::default(),
            inference: Histogram::default(),
            per_token: Histogram::default(),
            prompt_tokens: Histogram::new(&TOKENS),
            generated_tokens: Histogram::new(&TOKENS),
            max_new_tokens: Histogram::new(&TOKENS),
        }
    }

    pub fn write(&self, page: &mut Page) {
        let successes = self.by_outcome[Outcome::Success as usize];
        page.counter("lorax_request_count", "Requests received to generate, embed or classify.").value(self.received);
        page.counter("lorax_request_success", "Requests answered in full.").value(successes);
        page.counter("lorax_request_failure", "Requests that were refused, failed or were left by their client.");
        for outcome in Outcome::FAILURES {
            page.labelled("err", outcome.label(), self.by_outcome[outcome as usize]);
        }
        page.counter("lorax_pooled_texts_total", "Texts that were embedded or classified.");
        page.labelled("task", "embed", self.embedded);
        page.labelled("task", "classify", self.classified);
        for (name, help, histogram) in [
            ("lorax_request_duration", "From arrival to the last token.", &self.total),
            ("lorax_request_validation_duration", "Reading, fetching the adapter and tokenising.", &self.validation),
            ("lorax_request_queue_duration", "Waiting for a slot and for the adapter's copy.", &self.queue),
            ("lorax_request_inference_duration", "From the first step to the last token.", &self.inference),
            ("lorax_request_mean_time_per_token_duration", "That, over the tokens generated.", &self.per_token),
            ("lorax_request_input_length", "Prompt tokens of a call.", &self.prompt_tokens),
            ("lorax_request_generated_tokens", "Generated tokens of a call.", &self.generated_tokens),
            ("lorax_request_max_new_tokens", "The limit that a call set on each choice.", &self.max_new_tokens),
        ] {
            page.histogram(name, help).observations(&[], histogram);
        }
        page.summary("lorax_request_input_count", "Choices or texts in a call.", self.choices, successes);
        page.summary("lorax_request_skipped_tokens", "Tokens gained by speculation.", self.accepted_drafts, successes);
    }
}
