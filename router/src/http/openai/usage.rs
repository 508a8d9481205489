//! Counts an answer's tokens, and writes them as its `usage`.

use lorax_scheduler::Drafts;
use schemars::JsonSchema;
use serde::Serialize;

use crate::pipeline::generation::Token;

/// Over all the samples of a call.
#[derive(Default)]
pub struct Tally {
    completion_tokens: usize,
    /// Of each prompt's first sample. The others find that one's blocks in the cache.
    pub cached_tokens: usize,
    reasoning_tokens: usize,
    drafts: Drafts,
}

impl Tally {
    pub fn count(&mut self, token: &Token, of_first_sample: bool) {
        self.completion_tokens += 1;
        let Some(finish) = &token.finish else { return };
        self.reasoning_tokens += finish.reasoning_tokens;
        self.drafts += finish.drafts;
        if of_first_sample {
            self.cached_tokens += token.cached_tokens;
        }
    }

    pub fn usage(&self, prompt_tokens: usize, with_reasoning: bool) -> Usage {
        let completion_tokens_details = Some(CompletionTokensDetails {
            reasoning_tokens: with_reasoning.then_some(self.reasoning_tokens),
            accepted_prediction_tokens: self.drafts.accepted,
            rejected_prediction_tokens: self.drafts.rejected,
        });
        Usage { completion_tokens_details, ..Usage::new(prompt_tokens, self.cached_tokens, self.completion_tokens) }
    }
}

#[derive(Clone, Copy, Serialize, JsonSchema)]
pub struct Usage {
    /// Each prompt counts once, however many choices it has.
    prompt_tokens: usize,
    completion_tokens: usize,
    pub total_tokens: usize,
    prompt_tokens_details: PromptTokensDetails,
    /// For the whole answer, so not in the chunk of a token.
    #[serde(skip_serializing_if = "Option::is_none")]
    completion_tokens_details: Option<CompletionTokensDetails>,
}

#[derive(Clone, Copy, Serialize, JsonSchema)]
struct CompletionTokensDetails {
    /// In chat.
    #[serde(skip_serializing_if = "Option::is_none")]
    reasoning_tokens: Option<usize>,
    /// Tokens that were drafted, from `prediction` or from any other source.
    accepted_prediction_tokens: u64,
    /// Drafts that ran in vain. They are not part of `completion_tokens`.
    rejected_prediction_tokens: u64,
}

#[derive(Clone, Copy, Serialize, JsonSchema)]
struct PromptTokensDetails {
    /// Those that were found in the prefix cache.
    cached_tokens: usize,
}

impl Usage {
    pub fn new(prompt_tokens: usize, cached_tokens: usize, completion_tokens: usize) -> Self {
        Self {
            prompt_tokens,
            completion_tokens,
            total_tokens: prompt_tokens + completion_tokens,
            prompt_tokens_details: PromptTokensDetails { cached_tokens },
            completion_tokens_details: None,
        }
    }
}
