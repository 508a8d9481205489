//! The fields that completions and chat share.

use std::collections::BTreeMap;

use lorax_scheduler::CacheSalt;
use serde_json::{Value, json};

pub use super::leftovers::refuse_leftovers;
use super::{bad_words, constraint, prediction};
use crate::adapters::AdapterChoice;
use crate::error::{Error, Result};
use crate::http::choices::MAX_N;
use crate::http::schema::common_fields;
use crate::http::schema::fields::{FieldType, Fields};
use crate::pipeline::request::SamplingOptions;
use crate::settings::LogprobsMode;
use crate::text::{Specials, StopText};
use crate::tools::Constraint;

/// The scheduler looks through them at every token.
const MAX_STOP_TOKENS: usize = 1024;
/// OpenAI's limit, to which vLLM cuts a larger value.
const MAX_BIAS: f64 = 100.0;

pub struct Common {
    /// Its id is `model`.
    pub adapter: AdapterChoice,
    pub n: usize,
    pub sampling: SamplingOptions,
    pub logprobs_mode: Option<LogprobsMode>,
    /// The request has a form that trainers send, so by default its logprobs are those of the sampler.
    pub is_rollout: bool,
    pub bad_words: Vec<String>,
    pub constraint: Option<Constraint>,
    pub prediction: Option<prediction::Content>,
    pub stop: Vec<String>,
    /// The request's name for `stop`.
    pub stop_field: String,
    pub stop_tokens: Vec<u32>,
    pub stop_text: StopText,
    pub ignore_eos: bool,
    pub specials: Specials,
    /// The default is the route's.
    pub add_special_tokens: Option<bool>,
    pub truncate: Option<Truncate>,
    pub cache_salt: Option<CacheSalt>,
    pub priority: i64,
    pub shape: Shape,
}

#[derive(Clone, Copy)]
pub enum Truncate {
    To(u32),
    ToFit,
}

/// What the answer is to hold.
#[derive(Clone, Copy, Default)]
pub struct Shape {
    pub stream: bool,
    pub include_usage: bool,
    pub continuous_usage: bool,
    pub token_ids: bool,
    /// In logprobs, tokens are named by `id_label`.
    pub id_labels: bool,
    /// How many alternatives go with each entry of `prompt_logprobs`.
    pub prompt_logprobs: Option<u32>,
    /// Set by a route whose many prompts may each have logprobs, which count towards the answer's limit.
    pub logprobs: bool,
}

impl FieldType for LogprobsMode {
    const EXPECTED: &'static str = "`raw_logprobs` or `processed_logprobs`";
}

impl Common {
    pub fn parse(fields: &mut Fields) -> Result<Self> {
        let mut common = Self::parse_sampling(fields)?.parse_request(fields)?;
        let add = "Have the tokenizer add its special tokens to a text. By default true, but false in chat.";
        common.add_special_tokens = fields.take("add_special_tokens", add)?;
        let about = "In logprobs, name tokens like `token_id:7`. The logprobs are then processed ones by default.";
        common.shape.id_labels = fields.flag("return_tokens_as_token_ids", about)?;
        common.is_rollout = common.shape.id_labels;
        common.prediction = prediction::parse(fields)?;
        Ok(common)
    }

    /// For a request that wants logprobs. A filter leaves them normalised over the tokens which it kept. A trainer
    /// normalises its own over all, unless it is told which those were, and at most warns.
    pub fn refuse_filtered_rollout(&self) -> Result<()> {
        let Self { sampling, is_rollout, logprobs_mode, .. } = self;
        let filters = [
            ("top_k", sampling.top_k.is_some_and(|tokens| tokens > 0)),
            ("top_p", sampling.top_p.is_some_and(|share| share < 1.0)),
            ("min_p", sampling.min_p.is_some_and(|share| share > 0.0)),
            ("typical_p", sampling.typical_p.is_some_and(|share| share < 1.0)),
        ];
        match filters.into_iter().find(|&(_, is_on)| is_on) {
            Some((name, _)) if *is_rollout && logprobs_mode.is_none() && sampling.temperature != Some(0.0) => {
                Err(Error::invalid(format!(
                    "`{name}` would bias a trainer's importance ratios, since this server does not report which tokens \
                     each draw kept; train without it, or if you use no such ratios, also send `logprobs_mode`"
                )))
            }
            _ => Ok(()),
        }
    }

    /// The fields that vLLM keeps in `sampling_params`. `parse_request` adds the rest.
    pub fn parse_sampling(fields: &mut Fields) -> Result<Self> {
        let keeps_stop = fields.flag("include_stop_str_in_output", "Keep the stop string or token in the text.")?;
        let skips = fields.take("skip_special_tokens", "Leave special tokens out of the text. True by default.")?;
        let mode = "Whether logprobs are of the model's logits, or of those after penalties, temperature and filters.";
        Ok(Self {
            adapter: AdapterChoice::default(),
            n: fields.whole("n", 1..=MAX_N, "Choices for each prompt. 1 by default.")?.unwrap_or(1) as usize,
            sampling: sampling(fields)?,
            logprobs_mode: fields.take("logprobs_mode", mode)?,
            is_rollout: false,
            bad_words: bad_words::parse(fields)?,
            constraint: constraint::parse(fields)?,
            prediction: None,
            stop: stop(fields)?,
            stop_field: fields.path_of("stop"),
            stop_tokens: stop_tokens(fields)?,
            stop_text: if keeps_stop { StopText::Keep } else { StopText::Drop },
            ignore_eos: fields.flag("ignore_eos", "Go on past end tokens.")?
                | fields.flag("ignore_eos_token", "LoRAX's name for `ignore_eos`.")?,
            specials: if skips.unwrap_or(true) { Specials::Skip } else { Specials::Keep },
            add_special_tokens: None,
            truncate: truncate(fields)?,
            cache_salt: None,
            priority: 0,
            shape: Shape::default(),
        })
    }

    pub fn parse_request(self, fields: &mut Fields) -> Result<Self> {
        fields.take_value("user", "Ignored.", || json!({"type": "string"}));
        let priority = "Of the waiting requests with one key, the lowest starts first. 0 by default.";
        Ok(Self {
            adapter: model(fields)?,
            cache_salt: common_fields::cache_salt(fields)?,
            priority: fields.take("priority", priority)?.unwrap_or(0),
            shape: shape(fields)?,
            ..self
        })
    }
}

/// vLLM's name for a token whose text might not be unique.
pub fn id_label(id: u32) -> String {
    format!("token_id:{id}")
}

pub fn model(fields: &mut Fields) -> Result<AdapterChoice> {
    let id = fields.take("model", "An adapter's id or name, or a name of the base model.")?;
    common_fields::adapter(fields, id)
}

fn sampling(fields: &mut Fields) -> Result<SamplingOptions> {
    let min_tokens = "No end token, stop token or stop string ends the output before it has this many tokens.";
    Ok(SamplingOptions {
        top_k: top_k(fields)?,
        min_p: fields.number("min_p", 0.0..=1.0, "Keeps the tokens at least this share as likely as the likeliest.")?,
        seed: seed(fields)?,
        logit_bias: logit_bias(fields)?,
        min_tokens: fields.take("min_tokens", min_tokens)?.unwrap_or(0),
        ..common_fields::sampling(fields)?
    })
}

fn top_k(fields: &mut Fields) -> Result<Option<u64>> {
    let about = "Keeps this many of the likeliest tokens. 0 and -1 keep all.";
    let Some(value) = fields.take_value("top_k", about, || json!({"type": "integer", "minimum": -1})) else {
        return Ok(None);
    };
    let top_k = value.as_u64().or((value == -1).then_some(0));
    top_k.map(Some).ok_or_else(|| fields.must_be("top_k", "a whole number of at least 1, or 0 or -1 for no limit"))
}

/// OpenAI's seeds are signed and LoRAX's are not. For vLLM, -1 is no seed.
fn seed(fields: &mut Fields) -> Result<Option<u64>> {
    let about = "The same seed gives the same samples. By default, or with -1, a random one.";
    let value =
        fields.take_value("seed", about, || json!({"type": "integer", "minimum": i64::MIN, "maximum": u64::MAX}));
    let Some(value) = value.filter(|value| *value != -1) else { return Ok(None) };
    let seed = value.as_u64().or(value.as_i64().map(i64::cast_unsigned));
    seed.map(Some).ok_or_else(|| fields.must_be("seed", "a whole number of at most 64 bits"))
}

fn logit_bias(fields: &mut Fields) -> Result<BTreeMap<u32, f32>> {
    let about = "Token ids, and what is added to the logit of each. Values are cut to the range -100 to 100.";
    let schema = || json!({"type": "object", "propertyNames": {"pattern": "^[0-9]+$"}, "additionalProperties": {"type": "number"}});
    let Some(value) = fields.take_value("logit_bias", about, schema) else { return Ok(BTreeMap::new()) };
    let entry =
        |(id, bias): (&String, &Value)| Some((id.parse().ok()?, bias.as_f64()?.clamp(-MAX_BIAS, MAX_BIAS) as f32));
    let bias = value.as_object().and_then(|entries| entries.iter().map(entry).collect());
    bias.ok_or_else(|| fields.must_be("logit_bias", "an object whose keys are token ids and whose values are numbers"))
}

fn stop(fields: &mut Fields) -> Result<Vec<String>> {
    let schema = || json!({"type": ["string", "array"], "items": {"type": "string", "minLength": 1}});
    match fields.take_value("stop", "The output ends before the first of these.", schema) {
        None => Ok(Vec::new()),
        Some(Value::String(one)) => Ok(if one.is_empty() { Vec::new() } else { vec![one] }),
        Some(list) => serde_json::from_value(list).map_err(|_| fields.must_be("stop", "a string or a list of them")),
    }
}

fn stop_tokens(fields: &mut Fields) -> Result<Vec<u32>> {
    let about = "Tokens that end the output, even with `ignore_eos`.";
    Ok(fields.list("stop_token_ids", 0..=MAX_STOP_TOKENS, "token ids", about)?.unwrap_or_default())
}

fn truncate(fields: &mut Fields) -> Result<Option<Truncate>> {
    let name = "truncate_prompt_tokens";
    let about = "Keep only this many of a prompt's last tokens, or with -1 as many as leave room for the output.";
    let schema = || json!({"anyOf": [{"type": "integer", "minimum": 1}, {"const": -1}]});
    let Some(value) = fields.take_value(name, about, schema) else { return Ok(None) };
    match value.as_i64() {
        Some(-1) => Ok(Some(Truncate::ToFit)),
        Some(tokens @ 1..) => Ok(Some(Truncate::To(tokens.try_into().unwrap_or(u32::MAX)))),
        _ => Err(fields.must_be(name, "a whole number of at least 1, or -1 for as many as fit")),
    }
}

fn shape(fields: &mut Fields) -> Result<Shape> {
    let stream = fields.flag("stream", "Answer with server-sent events, and then `[DONE]`.")?;
    let mut options = fields.object("stream_options", "What a stream says of usage.")?;
    let include_usage = options.flag("include_usage", "End with a chunk that has `usage` and no choices.")?;
    let continuous =
        options.flag("continuous_usage_stats", "With `include_usage`, each chunk has its choice's usage.")?;
    Ok(Shape {
        stream,
        include_usage,
        continuous_usage: continuous && include_usage,
        token_ids: fields.flag("return_token_ids", "Add `token_ids` and `prompt_token_ids` to the answer.")?,
        ..Shape::default()
    })
}
