//! The fields that embeddings and classification share.

use lorax_scheduler::CacheSalt;
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::adapters::AdapterChoice;
use crate::error::{Error, Result};
use crate::http::schema::common_fields;
use crate::http::schema::fields::{FieldType, Fields};
use crate::http::{native, openai};
use crate::pipeline::request::Prompt;
use crate::text::{Chat, Input, Overflow};

/// Four times OpenAI's limit.
pub const MAX_INPUTS: usize = 8192;

pub struct Inputs {
    pub adapter: AdapterChoice,
    pub source: Source,
    pub options: Options,
}

pub enum Source {
    Prompts(Vec<Prompt>),
    Chat { chat: Box<Chat>, add_special_tokens: bool },
}

pub struct Options {
    /// What holds the texts, and what to do about one that is too long. Both are for messages.
    pub field: &'static str,
    pub remedy: &'static str,
    /// The most tokens to keep of each. It may be above the model's limit.
    pub truncate: Option<u32>,
    /// `None` leaves it to the tokenizer.
    pub keeps: Option<Overflow>,
    pub cache_salt: Option<CacheSalt>,
    pub priority: i64,
}

#[derive(PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
enum Side {
    Left,
    Right,
}

impl FieldType for Side {
    const EXPECTED: &'static str = "`left` or `right`";
}

/// Comes after the route's own fields, since it refuses what is left.
pub fn openai(mut fields: Fields) -> Result<Inputs> {
    let schema = || {
        let text = json!({"type": "string", "minLength": 1});
        let ids = json!({"type": "array", "minItems": 1, "items": {"type": "integer", "minimum": 0}});
        let list = json!({"type": "array", "minItems": 1, "maxItems": MAX_INPUTS, "items": {"anyOf": [text, ids]}});
        json!({"anyOf": [text, ids, list]})
    };
    let input = fields.take_value("input", "A text, token ids, or a list of either.", schema);
    let chat = openai::finished_conversation(&mut fields)?;
    let about = "Have the tokenizer put its special tokens around a text. By default true, but false with `messages`.";
    let add_special_tokens = fields.take("add_special_tokens", about)?.unwrap_or(chat.is_none());
    let about = "Where a text is cut. By default as the tokenizer was saved, or else `right`, which keeps its start.";
    let side = fields.take::<Side>("truncation_side", about)?;
    let priority = "Of the waiting requests with one key, the lowest starts first. 0 by default.";
    let options = Options {
        field: "input",
        remedy: "shorten it, or set `truncate_prompt_tokens` to -1",
        truncate: truncate(&mut fields)?,
        keeps: side.map(|side| Overflow::cutting(side == Side::Left)),
        cache_salt: common_fields::cache_salt(&mut fields)?,
        priority: fields.take("priority", priority)?.unwrap_or(0),
    };
    let adapter = openai::model(&mut fields)?;
    fields.take_value("user", "Ignored.", || json!({"type": "string"}));
    openai::refuse_leftovers(&fields)?;
    let source = match (input, chat) {
        (Some(input), None) => Source::Prompts(prompts(&fields, input, add_special_tokens)?),
        (None, Some(chat)) => Source::Chat { chat: Box::new(chat), add_special_tokens },
        (Some(_), Some(_)) => return Err(Error::invalid("`input` and `messages` exclude each other; send one")),
        (None, None) => return Err(Error::invalid("there is no text; send it in `input`")),
    };
    Ok(Inputs { adapter, source, options })
}

fn truncate(fields: &mut Fields) -> Result<Option<u32>> {
    let (name, about) =
        ("truncate_prompt_tokens", "Cut each text to this many tokens, or with -1 to the model's limit.");
    let schema = || json!({"anyOf": [{"type": "integer", "minimum": 1}, {"const": -1}]});
    match fields.take_value(name, about, schema).map(|value| value.as_i64()) {
        None => Ok(None),
        Some(Some(tokens @ (-1 | 1..))) => Ok(Some(tokens.try_into().unwrap_or(u32::MAX))),
        Some(_) => Err(fields.must_be(name, "a whole number of at least 1, or -1 for as many as fit")),
    }
}

fn prompts(fields: &Fields, input: Value, add_special_tokens: bool) -> Result<Vec<Prompt>> {
    const ONE: &str = "a string or a list of token ids, and not empty";
    let prompt = |item| match item {
        Value::String(text) if !text.is_empty() => Some(Prompt::Text(Input::raw(text, add_special_tokens))),
        ids => serde_json::from_value(ids).ok().filter(|ids: &Vec<u32>| !ids.is_empty()).map(Prompt::Tokens),
    };
    let misshapen = || fields.must_be("input", &format!("{ONE}, or a list of 1 to {MAX_INPUTS} of those"));
    match input {
        Value::Array(items) if items.first().is_some_and(|item| !item.is_number()) => {
            if items.len() > MAX_INPUTS {
                return Err(misshapen());
            }
            let placed = |(index, item)| prompt(item).ok_or_else(|| fields.must_be(&format!("input[{index}]"), ONE));
            items.into_iter().enumerate().map(placed).collect()
        }
        one => Ok(vec![prompt(one).ok_or_else(misshapen)?]),
    }
}

/// LoRAX's `parameters`, and the `stream` that its client sends with every request.
pub fn native(top: &mut Fields, parameters: &mut Fields) -> Result<(AdapterChoice, Options)> {
    if top.flag("stream", "Must be false.")? {
        return Err(top.must_be("stream", "false or left out"));
    }
    let adapter = native::adapter(parameters)?;
    let options = Options {
        field: "inputs",
        remedy: "shorten it",
        truncate: None,
        keeps: None,
        cache_salt: common_fields::cache_salt(parameters)?,
        priority: 0,
    };
    Ok((adapter, options))
}

pub fn one_text(top: &mut Fields) -> Result<Input> {
    let value = top.take_value("inputs", "The text.", || json!({"type": "string", "minLength": 1}));
    let text = value.as_ref().and_then(Value::as_str).filter(|text| !text.is_empty());
    Ok(Input::raw(top.required("inputs", text, "a string that is not empty")?, true))
}
