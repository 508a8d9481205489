//! How a request's tokens are chosen, and what is reported of each. The shard does the choosing.

use std::sync::Arc;

/// Field for field the shard's `Sampling`. The default is greedy, with nothing applied.
#[derive(Clone, Debug, PartialEq)]
pub struct Sampling {
    /// 0 is greedy, which ignores the filters and the seed.
    pub temperature: f32,
    /// 0 is off.
    pub top_k: u32,
    pub top_p: f32,
    pub min_p: f32,
    pub typical_p: f32,
    pub seed: u64,

    /// Over prompt and output.
    pub repetition_penalty: f32,
    /// These two count the output only.
    pub frequency_penalty: f32,
    pub presence_penalty: f32,
    /// Distinct tokens, and what is added to the logit of each.
    pub logit_bias: Arc<[(u32, f32)]>,
    /// No end token is sampled until the output has this many tokens.
    pub min_tokens: u32,
    /// Runs of tokens that the output may not hold. None is empty.
    pub bad_words: Arc<[Vec<u32>]>,

    /// Whether logprobs are of the logits as the model gave them, rather than after all of the above.
    pub raw_logprobs: bool,
    /// How many of the likeliest tokens to report with each, up to [`Self::MAX_ALTERNATIVES`].
    pub alternatives: u32,
}

impl Sampling {
    pub const MAX_ALTERNATIVES: u32 = 32;

    pub fn has_penalty(&self) -> bool {
        self.repetition_penalty != 1.0 || self.frequency_penalty != 0.0 || self.presence_penalty != 0.0
    }
}

impl Default for Sampling {
    fn default() -> Self {
        Self {
            temperature: 0.0,
            top_k: 0,
            top_p: 1.0,
            min_p: 0.0,
            typical_p: 1.0,
            seed: 0,
            repetition_penalty: 1.0,
            frequency_penalty: 0.0,
            presence_penalty: 0.0,
            logit_bias: Arc::default(),
            min_tokens: 0,
            bad_words: Arc::default(),
            raw_logprobs: false,
            alternatives: 0,
        }
    }
}
