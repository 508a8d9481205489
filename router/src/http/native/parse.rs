//! The body of LoRAX's generation routes.

use std::sync::Arc;

use lorax_scheduler::CacheSalt;
use serde_json::{Value, json};

use super::merge::parse_merge;
use crate::adapters::AdapterChoice;
use crate::engine::Sampling;
use crate::error::Result;
use crate::http::choices::MAX_N;
use crate::http::failure::Api;
use crate::http::schema::common_fields;
use crate::http::schema::fields::{Fields, Neutral, refuse_unknown};
use crate::pipeline::request::SamplingOptions;

/// What other APIs call our fields.
const SYNONYMS: &[(&str, &str)] = &[
    ("grammar", "response_format"),
    ("ignore_eos", "ignore_eos_token"),
    ("max_length", "max_new_tokens"),
    ("max_tokens", "max_new_tokens"),
    ("params", "parameters"),
    ("prompt", "inputs"),
    ("stop_sequences", "stop"),
    ("text", "inputs"),
    ("top_n_tokens", "return_k_alternatives"),
];

pub struct Body {
    pub inputs: Arc<str>,
    pub stream: Option<bool>,
    pub adapter: AdapterChoice,
    pub max_new_tokens: Option<u32>,
    pub sampling: SamplingOptions,
    pub best_of: usize,
    pub schema: Option<Value>,
    pub stop: Vec<String>,
    pub ignore_eos_token: bool,
    pub apply_chat_template: bool,
    pub trusts_special_tokens: bool,
    pub truncate: Option<u32>,
    pub return_full_text: Option<bool>,
    pub details: bool,
    pub decoder_input_details: bool,
    pub alternatives: u32,
    pub cache_salt: Option<CacheSalt>,
}

pub fn example() -> Value {
    json!({"inputs": "Once upon a time", "parameters": {"max_new_tokens": 20}})
}

pub fn parse(mut top: Fields) -> Result<Body> {
    let inputs = top.take_value("inputs", "The prompt.", || json!({"type": "string", "minLength": 1}));
    let mut parameters = top.object("parameters", "How to generate.")?;
    let fields = &mut parameters;
    let adapter = adapter(fields)?;
    let best_of = "Samples this many answers, up to `--max-best-of`, and gives the one with the highest mean logprob.";
    let best_of = fields.whole("best_of", 1..=MAX_N, best_of)?.unwrap_or(1) as usize;
    let alternatives = "Adds this many of the likeliest tokens to each token.";
    let apply_chat_template = fields.flag("apply_chat_template", "Make `inputs` a user's message in a chat.")?;
    let splits = "With `apply_chat_template`, a special token's name in `inputs` stays text. True by default.";
    let splits = fields.take("split_special_tokens", splits)?;
    if splits == Some(true) && !apply_chat_template {
        return Err(fields.must_be("split_special_tokens", "left out without `apply_chat_template`"));
    }
    let body = Body {
        inputs: Arc::default(),
        stream: top.take("stream", "Whether `/` and `/invocations` stream. False by default.")?,
        adapter,
        max_new_tokens: fields.count("max_new_tokens", "By default, as many as fit.")?,
        sampling: sampling(fields, best_of)?,
        best_of,
        schema: common_fields::response_format(fields, Api::Native)?,
        stop: fields.take("stop", "The output ends right after the first of these.")?.unwrap_or_default(),
        ignore_eos_token: fields.flag("ignore_eos_token", "Go on past end tokens.")?,
        apply_chat_template,
        trusts_special_tokens: splits == Some(false),
        truncate: fields.count("truncate", "Keep only this many of the prompt's last tokens.")?,
        cache_salt: common_fields::cache_salt(fields)?,
        return_full_text: fields.take("return_full_text", "Put `inputs` before the generated text.")?,
        details: fields.flag("details", "Add `details` to the answer.")?,
        decoder_input_details: fields.flag("decoder_input_details", "Add `details`, with the prompt's logprobs.")?,
        alternatives: fields.whole("return_k_alternatives", 0..=Sampling::MAX_ALTERNATIVES, alternatives)?.unwrap_or(0),
    };
    fields.refuse_unsupported(&[("watermark", Neutral::Bool(false))])?;
    // First, since a missing prompt is often one under another name.
    refuse_unknown(&[&top, &parameters], SYNONYMS)?;
    let inputs = inputs.as_ref().and_then(Value::as_str).filter(|inputs| !inputs.is_empty());
    Ok(Body { inputs: top.required("inputs", inputs, "a string that is not empty")?.into(), ..body })
}

pub fn adapter(fields: &mut Fields) -> Result<AdapterChoice> {
    let about = "A Hub id, a path, a bucket URL or an adapter's name. By default `--adapter-id`, or the base model.";
    let id = fields.take("adapter_id", about)?;
    let choice = common_fields::adapter(fields, id)?;
    Ok(AdapterChoice { merge: parse_merge(fields)?, ..choice })
}

/// Greedy, unless something asks for sampling.
fn sampling(fields: &mut Fields, best_of: usize) -> Result<SamplingOptions> {
    let do_sample = fields.flag("do_sample", "Sample. So does any filter, or a temperature other than 0 and 1.")?;
    let options = SamplingOptions {
        top_k: fields.count("top_k", "Keeps this many of the likeliest tokens.")?.map(u64::from),
        seed: fields.take("seed", "The same seed gives the same sample. By default, a random one.")?,
        ..common_fields::sampling(fields)?
    };
    let values = [options.temperature, options.top_p, options.typical_p];
    let samples = do_sample || options.top_k.is_some() || values.iter().flatten().any(|&value| value != 1.0);
    if best_of > 1 && !samples && values.iter().all(Option::is_none) {
        return Err(fields.must_be("best_of", "1 unless the request samples; set `do_sample`"));
    }
    if best_of > 1 && options.seed.is_some() {
        return Err(fields.must_be("seed", "left out when `best_of` is above 1"));
    }
    Ok(if samples { options } else { SamplingOptions { temperature: Some(0.0), ..options } })
}
