//! The one request type that every API turns into, and the checks that they share.

use std::collections::BTreeMap;
use std::sync::Arc;

use lorax_scheduler::{CacheSalt, Prediction};

use super::request_log::RequestLog;
use crate::adapters::Lease;
use crate::caller::Caller;
use crate::engine::{Grammar, Sampling};
use crate::error::{Error, Result};
use crate::fairness::{Charge, Memory};
use crate::pb;
use crate::text::{GenerationDefaults, Input, Specials, StopStrings, StopText, Text};
use crate::tools::Expect;

const MAX_STOP_BYTES: usize = 4096;
/// Values are clamped to these ranges. That changes no outcome, and keeps the logits from overflowing or vanishing.
const TEMPERATURES: (f64, f64) = (1e-6, 1e12);
const REPETITION_PENALTIES: (f64, f64) = (1e-6, 1e6);
/// Finite, so that a grammar which allows only such a token still has one to draw.
const SUPPRESSED_BIAS: f32 = -1e4;

/// Checked, tokenised, and holding its adapter.
#[derive(Clone)]
pub struct Request {
    pub caller: Caller,
    pub prompt: Arc<[u32]>,
    /// `None`: as many as fit. With 0, the prompt is only read.
    pub max_new_tokens: Option<u32>,
    /// For an embedding or a classification, which has no new tokens.
    pub pooling: Option<pb::Pooling>,
    pub sampling: Sampling,
    pub grammar: Option<Arc<Grammar>>,
    pub predicted: Option<Predicted>,
    /// How the output divides into reasoning, content and calls. `None` leaves it raw.
    pub expect: Option<Arc<Expect>>,
    /// Asks for the prompt's logprobs, with this many alternatives for each token.
    pub prompt_logprobs: Option<u32>,
    pub cache_salt: Option<CacheSalt>,
    /// The lowest of a tenant's waiting requests starts first.
    pub priority: i64,
    pub end_tokens: Arc<[u32]>,
    /// Leaves the end token out of the text, even one that is not special.
    pub drop_end_token: bool,
    pub stop: Arc<StopStrings>,
    pub specials: Specials,
    /// The output is a text of its own, such as a chat's next message, and does not go on from the prompt's last word.
    pub begins_text: bool,
    pub adapter: Option<Lease>,
    pub text: Arc<Text>,
    /// `None` for the server's own trials, which are not counted.
    pub log: Option<Arc<RequestLog>>,
    /// What its unread tokens count against. `None` for those trials too.
    pub memory: Option<Memory>,
    /// The memory of the call's body, if `expect` holds its tools or its schema.
    pub body: Option<Arc<Charge>>,
}

impl Request {
    /// Greedy, until an end token, and still without a prompt.
    pub fn new(caller: Caller, adapter: Option<Lease>, text: Arc<Text>) -> Self {
        Self {
            caller,
            prompt: Arc::default(),
            max_new_tokens: None,
            pooling: None,
            sampling: Sampling::default(),
            grammar: None,
            predicted: None,
            expect: None,
            prompt_logprobs: None,
            cache_salt: None,
            priority: 0,
            end_tokens: text.end_tokens.as_slice().into(),
            drop_end_token: false,
            stop: Arc::new(StopStrings::new(Vec::new(), StopText::Keep)),
            specials: Specials::Skip,
            begins_text: false,
            adapter,
            text,
            log: None,
            memory: None,
            body: None,
        }
    }

    pub fn with_seed(&self, seed: u64) -> Self {
        Self { sampling: Sampling { seed, ..self.sampling.clone() }, ..self.clone() }
    }
}

/// What the caller expects the output to be, and the memory that this takes.
#[derive(Clone)]
pub struct Predicted {
    pub prediction: Arc<Prediction>,
    pub _charge: Arc<Charge>,
}

pub enum Prompt {
    Text(Input),
    Tokens(Vec<u32>),
}

/// Sampling as an API asked for it, each value within its range. What is `None` changes nothing.
#[derive(Clone, Debug, Default)]
pub struct SamplingOptions {
    /// 0 is greedy.
    pub temperature: Option<f64>,
    /// 0 is off.
    pub top_k: Option<u64>,
    pub top_p: Option<f64>,
    pub min_p: Option<f64>,
    pub typical_p: Option<f64>,
    /// `None`: a random one.
    pub seed: Option<u64>,
    pub repetition_penalty: Option<f64>,
    pub frequency_penalty: Option<f64>,
    pub presence_penalty: Option<f64>,
    pub logit_bias: BTreeMap<u32, f32>,
    pub min_tokens: u32,
}

impl SamplingOptions {
    pub fn or(self, defaults: GenerationDefaults) -> Self {
        Self {
            temperature: self.temperature.or(defaults.temperature),
            top_k: self.top_k.or(defaults.top_k),
            top_p: self.top_p.or(defaults.top_p),
            min_p: self.min_p.or(defaults.min_p),
            typical_p: self.typical_p.or(defaults.typical_p),
            repetition_penalty: self.repetition_penalty.or(defaults.repetition_penalty),
            frequency_penalty: self.frequency_penalty.or(defaults.frequency_penalty),
            presence_penalty: self.presence_penalty.or(defaults.presence_penalty),
            ..self
        }
    }

    /// Bars the model's suppressed tokens, but for those that the request has its own bias for.
    pub fn suppressing(mut self, text: &Text) -> Self {
        for &token in &text.suppressed {
            self.logit_bias.entry(token).or_insert(SUPPRESSED_BIAS);
        }
        self
    }

    pub fn check(self, text: &Text) -> Result<Sampling> {
        check_token_ids("`logit_bias`", self.logit_bias.keys(), text)?;
        let within = |value: f64, (least, most): (f64, f64)| value.clamp(least, most) as f32;
        let greedy = Sampling {
            repetition_penalty: within(self.repetition_penalty.unwrap_or(1.0), REPETITION_PENALTIES),
            frequency_penalty: self.frequency_penalty.unwrap_or(0.0) as f32,
            presence_penalty: self.presence_penalty.unwrap_or(0.0) as f32,
            logit_bias: self.logit_bias.into_iter().collect(),
            min_tokens: self.min_tokens,
            ..Sampling::default()
        };
        if self.temperature == Some(0.0) {
            return Ok(greedy);
        }
        let share = |share: Option<f64>| (share.unwrap_or(1.0) as f32).max(f32::MIN_POSITIVE);
        Ok(Sampling {
            temperature: within(self.temperature.unwrap_or(1.0), TEMPERATURES),
            top_k: self.top_k.filter(|&top_k| top_k < u64::from(text.vocab_size)).unwrap_or(0) as u32,
            top_p: share(self.top_p),
            min_p: self.min_p.unwrap_or(0.0) as f32,
            typical_p: share(self.typical_p),
            seed: self.seed.unwrap_or_else(random_seed),
            ..greedy
        })
    }
}

/// The seed is reported back, and 52 bits survive a JavaScript client even when a sample's number is added.
fn random_seed() -> u64 {
    fastrand::u64(..1 << 52)
}

pub fn check_token_ids<'a>(place: &str, ids: impl IntoIterator<Item = &'a u32>, text: &Text) -> Result<()> {
    let size = text.vocab_size;
    match ids.into_iter().find(|&&id| id >= size) {
        Some(id) => {
            Err(Error::invalid(format!("{place} has token id {id}, but the model's vocabulary has only {size} tokens")))
        }
        None => Ok(()),
    }
}

pub fn check_stop_strings(
    field: &str,
    strings: Vec<String>,
    text: StopText,
    max_count: usize,
) -> Result<Arc<StopStrings>> {
    if strings.len() > max_count {
        return Err(Error::invalid(format!(
            "`{field}` has {} strings, but the limit is {max_count}; send fewer, or raise `--max-stop-sequences`",
            strings.len()
        )));
    }
    if strings.iter().any(|string| string.is_empty() || string.len() > MAX_STOP_BYTES) {
        return Err(Error::invalid(format!("each string in `{field}` must have 1 to {MAX_STOP_BYTES} bytes")));
    }
    Ok(Arc::new(StopStrings::new(strings, text)))
}

pub fn check_best_of(best_of: usize, limit: usize) -> Result<()> {
    if best_of <= limit {
        return Ok(());
    }
    Err(Error::invalid(format!("`best_of` is {best_of}, but the limit is {limit}; lower it, or raise `--max-best-of`")))
}
