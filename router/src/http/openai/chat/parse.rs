//! The body of `/v1/chat/completions`.

use serde_json::json;

use super::conversation::{MESSAGES, conversation_and_functions};
use super::tools;
use crate::engine::Sampling;
use crate::error::Result;
use crate::http::openai::common::{Common, refuse_leftovers};
use crate::http::openai::prompt_logprobs;
use crate::http::schema::fields::{Fields, Neutral};
use crate::text::Chat;
use crate::tools::Expect;

const UNSUPPORTED: &[(&str, Neutral)] = &[
    ("audio", Neutral::Absent),
    ("best_of", Neutral::Number(1.0)),
    ("echo", Neutral::Bool(false)),
    ("function_call", Neutral::Absent),
    ("functions", Neutral::Empty),
    ("return_full_text", Neutral::Bool(false)),
    ("web_search_options", Neutral::Absent),
];

pub struct Body {
    pub common: Common,
    pub chat: Chat,
    /// Its dialect is known only once the prompt is rendered.
    pub expect: Expect,
    pub shows_reasoning: bool,
    /// `None`: as many as fit.
    pub max_tokens: Option<u32>,
    /// How many alternatives go with each token's logprob.
    pub logprobs: Option<u32>,
}

/// With the field for which the answers of the APIs that are translated into chat have no place.
pub fn parse_with_scoring(mut fields: Fields) -> Result<Body> {
    let prompt_logprobs = prompt_logprobs::parse(&mut fields)?;
    let mut body = parse(fields)?;
    body.common.shape.prompt_logprobs = prompt_logprobs;
    Ok(body)
}

pub fn parse(mut fields: Fields) -> Result<Body> {
    let conversation = conversation_and_functions(&mut fields)?;
    let (mut chat, functions) = fields.required("messages", conversation, MESSAGES)?;
    let newer = fields.count("max_completion_tokens", "By default, as many as fit.")?;
    let max_tokens = newer.or(fields.count("max_tokens", "The older name of `max_completion_tokens`, which wins.")?);
    let logprobs = logprobs(&mut fields)?;
    let mut common = Common::parse(&mut fields)?;
    if logprobs.is_some() {
        common.refuse_filtered_rollout()?;
    }
    let about = "A thought is ended after this many tokens. By default, the model ends it.";
    let budget = fields.whole("thinking_token_budget", 0..=u32::MAX, about)?;
    let expect = Expect {
        answer: common.constraint.take(),
        thinking_budget: budget.map(|tokens| (tokens, fields.path_of("thinking_token_budget"))),
        ..tools::choose(&mut fields, functions)?
    };
    tools::check_take_objects(&expect)?;
    if expect.functions.is_empty() {
        chat.tools = None;
    }
    let shows_reasoning =
        fields.take("include_reasoning", "If false, the reasoning is left out of the answer.")?.unwrap_or(true);
    let only_text = || json!({"enum": [["text"]]});
    if fields.take_value("modalities", "Only text is generated.", only_text).is_some_and(|it| it != json!(["text"])) {
        return Err(fields.must_be("modalities", "`[\"text\"]`"));
    }
    fields.refuse_unsupported(UNSUPPORTED)?;
    refuse_leftovers(&fields)?;
    Ok(Body { common, chat, expect, shows_reasoning, max_tokens, logprobs })
}

fn logprobs(fields: &mut Fields) -> Result<Option<u32>> {
    let wanted = fields.flag("logprobs", "Add each token's logprob.")?;
    let about = "With `logprobs`, also this many of the likeliest tokens in each place.";
    match fields.whole("top_logprobs", 0..=Sampling::MAX_ALTERNATIVES, about)?.unwrap_or(0) {
        1.. if !wanted => Err(fields.must_be("logprobs", "true when `top_logprobs` is set")),
        alternatives => Ok(wanted.then_some(alternatives)),
    }
}
