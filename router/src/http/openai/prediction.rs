//! `prediction`, from the output that a caller expects to the tokens that are drafted from it.

use std::sync::Arc;

use lorax_scheduler::Prediction;
use serde::Deserialize;
use serde_json::json;

use crate::error::Result;
use crate::fairness::Party;
use crate::http::call::Call;
use crate::http::schema::fields::Fields;
use crate::pipeline::request::{Predicted, check_token_ids};
use crate::text::{Encoded, Input, Overflow, Text};

/// The rest of a longer text is not read. It is only a hint, so that is no error.
const MAX_BYTES: usize = 256 << 10;

#[derive(Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
enum Field {
    Content { content: Content },
}

#[derive(Deserialize)]
#[serde(untagged)]
pub enum Content {
    Text(String),
    Tokens(Vec<u32>),
    Parts(Vec<Part>),
}

#[derive(Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum Part {
    Text { text: String },
}

pub fn parse(fields: &mut Fields) -> Result<Option<Content>> {
    let about = "What much of the output is expected to be. It makes the answer faster, and never changes it.";
    let schema = || {
        let part = json!({"type": "object", "required": ["type", "text"],
                          "properties": {"type": {"const": "text"}, "text": {"type": "string"}}});
        let lists =
            [part, json!({"type": "integer", "minimum": 0})].map(|items| json!({"type": "array", "items": items}));
        let content = json!({"anyOf": [{"type": "string"}, lists[0], lists[1]]});
        json!({"type": "object", "required": ["type", "content"],
               "properties": {"type": {"const": "content"}, "content": content}})
    };
    let Some(value) = fields.take_value("prediction", about, schema) else { return Ok(None) };
    let expected = "an object whose `type` is `content`, and whose `content` is a text, text parts or token ids";
    let Field::Content { content } =
        serde_json::from_value(value).map_err(|_| fields.must_be("prediction", expected))?;
    Ok(Some(content))
}

/// `None` if it would be of no use.
pub async fn encode(call: &Call, text: &Text, content: Option<Content>) -> Result<Option<Predicted>> {
    if let Some(Content::Tokens(tokens)) = &content {
        check_token_ids("`prediction`", tokens, text)?;
    }
    let Some(content) = content.filter(|_| call.service.settings.speculative_tokens > 0) else { return Ok(None) };
    let (mut words, tokens) = match content {
        Content::Text(words) => (words, Vec::new()),
        Content::Parts(parts) => (parts.into_iter().map(|Part::Text { text }| text).collect(), Vec::new()),
        Content::Tokens(tokens) => (String::new(), tokens),
    };
    words.truncate((0..=MAX_BYTES).rev().find(|&end| end >= words.len() || words.is_char_boundary(end)).unwrap_or(0));
    let (size, tokenizer, vocab_size) = (words.len() + tokens.len(), text.tokenizer.clone(), text.vocab_size);
    let index = move || {
        let mut tokens = match tokenizer.encode(&Input::raw(words, false), 2 * MAX_BYTES, Overflow::Refuse) {
            Ok(Encoded::Tokens(encoded)) if tokens.is_empty() => encoded,
            _ => tokens,
        };
        // A tokenizer may have tokens that the model has no rows for, and so can neither write nor read.
        tokens.retain(|&token| token < vocab_size);
        (Prediction::new(&tokens), tokens.len().min(Prediction::MAX_TOKENS))
    };
    let (prediction, count) = call.service.workers.run(Party::new(call.caller.tenant, "prediction"), size, index).await;
    let charge = call.memory.charge(count * Prediction::BYTES_PER_TOKEN)?;
    Ok(Some(Predicted { prediction: Arc::new(prediction), _charge: Arc::new(charge) }))
}
