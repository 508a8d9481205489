//! The body of `/v1/completions`.

use serde_json::{Value, json};

use crate::engine::Sampling;
use crate::error::{Error, Result};
use crate::http::choices::MAX_N;
use crate::http::openai::common::{Common, refuse_leftovers};
use crate::http::openai::prompt_logprobs;
use crate::http::schema::fields::Fields;
use crate::pipeline::request::Prompt;
use crate::text::Input;

const DEFAULT_MAX_TOKENS: u32 = 16;
/// Prompts times samples.
const MAX_SAMPLES: usize = 16_384;

pub struct Body {
    pub common: Common,
    pub prompts: Vec<Prompt>,
    /// `None`: as many as fit.
    pub max_tokens: Option<u32>,
    /// At least `n`.
    pub best_of: usize,
    pub echo: bool,
    /// How many alternatives go with each token's logprob.
    pub logprobs: Option<u32>,
}

pub fn parse(mut fields: Fields) -> Result<Body> {
    let schema = || {
        let text = json!({"type": "string", "minLength": 1});
        let ids = json!({"type": "array", "minItems": 1, "items": {"type": "integer", "minimum": 0}});
        json!({"anyOf": [text, ids, {"type": "array", "minItems": 1, "items": {"anyOf": [text, ids]}}]})
    };
    let prompt = fields.take_value("prompt", "A text, token ids, or a list of either.", schema);
    let echo = fields.flag("echo", "Put the prompt before the text, and its tokens in `logprobs`.")?;
    let max_tokens = max_tokens(&mut fields, echo)?;
    let (logprobs, is_switch) = logprobs(&mut fields)?;
    let mut common = Common::parse(&mut fields)?;
    // SkyRL's form. OpenAI's own `logprobs` is a number on this route.
    common.is_rollout |= is_switch && common.shape.token_ids;
    if logprobs.is_some() {
        common.refuse_filtered_rollout()?;
    }
    common.shape.prompt_logprobs = prompt_logprobs::parse(&mut fields)?;
    let best_of = best_of(&mut fields, &common)?;
    refuse_leftovers(&fields)?;

    let prompts = prompts(prompt, common.add_special_tokens.unwrap_or(true), MAX_SAMPLES / best_of)?;
    let prompts = fields.required("prompt", prompts, "a string that is not empty, token ids, or a list of either")?;
    Ok(Body { common, prompts, max_tokens, best_of, echo, logprobs })
}

/// Also says whether it was given as `true`.
fn logprobs(fields: &mut Fields) -> Result<(Option<u32>, bool)> {
    let most = Sampling::MAX_ALTERNATIVES;
    let about = "Add each token's logprob, and this many of the likeliest tokens in its place. True is 1.";
    let schema = || json!({"type": ["integer", "boolean"], "minimum": 0, "maximum": most});
    match fields.take_value("logprobs", about, schema) {
        None | Some(Value::Bool(false)) => Ok((None, false)),
        Some(Value::Bool(true)) => Ok((Some(1), true)),
        Some(count) => match count.as_u64().filter(|&count| count <= u64::from(most)) {
            Some(count) => Ok((Some(count as u32), false)),
            None => Err(fields.must_be("logprobs", &format!("a whole number from 0 to {most}, true or false"))),
        },
    }
}

/// `None` if it has none of the forms.
fn prompts(prompt: Option<Value>, add_special_tokens: bool, max_count: usize) -> Result<Option<Vec<Prompt>>> {
    let items = match prompt {
        Some(Value::Array(items)) if items.first().is_some_and(|item| !item.is_number()) => items,
        one => vec![one.unwrap_or_default()],
    };
    if items.len() > max_count {
        return Err(Error::invalid(format!("prompts times `n` is over the limit of {MAX_SAMPLES}; send fewer")));
    }
    let prompt = |item| match item {
        Value::String(text) if !text.is_empty() => Some(Prompt::Text(Input::raw(text, add_special_tokens))),
        ids => serde_json::from_value(ids).ok().map(Prompt::Tokens),
    };
    Ok(items.into_iter().map(prompt).collect())
}

fn max_tokens(fields: &mut Fields, echo: bool) -> Result<Option<u32>> {
    let fills_context = fields.is_null("max_tokens");
    match fields.take("max_tokens", "16 if left out, and as many as fit if null. 0 needs `echo`.")? {
        Some(0) if !echo => Err(fields.must_be("max_tokens", "at least 1, unless `echo` is set")),
        tokens => Ok(tokens.or((!fills_context).then_some(DEFAULT_MAX_TOKENS))),
    }
}

fn best_of(fields: &mut Fields, common: &Common) -> Result<usize> {
    let about = "Samples this many for each prompt, up to `--max-best-of`, and gives the `n` of highest mean logprob.";
    // Clients send OpenAI's default of 1 beside any `n`.
    let best_of = fields.whole("best_of", 1..=MAX_N, about)?.filter(|&best_of| best_of > 1);
    match best_of.map_or(common.n, |best_of| best_of as usize) {
        best_of if best_of < common.n => Err(fields.must_be("best_of", "at least `n`")),
        best_of if best_of > common.n && common.shape.stream => Err(fields.must_be("best_of", "`n` in a stream")),
        best_of => Ok(best_of),
    }
}
