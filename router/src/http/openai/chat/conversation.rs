//! The fields that go to the chat template. A message keeps any field that is not known here, in its order.

use serde_json::{Map, Value, json};

use super::tools::{self, Functions};
use crate::error::{Error, Quoted, Result};
use crate::http::schema::fields::{Fields, Neutral};
use crate::http::transport::json;
use crate::text::Chat;

pub const MESSAGES: &str = "a list of at least one message";
const SPLIT_SPECIAL_TOKENS: &str =
    "In `user` and `tool` messages and in `documents`, a special token's name stays text. True by default.";
/// In all the `arguments` of a history, which are JSON that the limits on the body have not seen.
const MAX_ARGUMENT_NODES: usize = 200_000;

/// `None` if there are no `messages`.
pub fn conversation(fields: &mut Fields) -> Result<Option<Chat>> {
    Ok(conversation_and_functions(fields)?.map(|(chat, _)| chat))
}

/// One that is to be embedded or classified, so that by default no turn is opened after it.
pub fn finished_conversation(fields: &mut Fields) -> Result<Option<Chat>> {
    Ok(parse(fields, false)?.map(|(chat, _)| chat))
}

pub fn conversation_and_functions(fields: &mut Fields) -> Result<Option<(Chat, Functions)>> {
    parse(fields, true)
}

fn parse(fields: &mut Fields, opens_turn: bool) -> Result<Option<(Chat, Functions)>> {
    let messages = fields.take_value("messages", "The conversation so far.", messages_schema);
    let (tools, functions) = tools::parse(fields)?;
    let tool_prompt = fields.take::<String>("tool_prompt", "With tools, this is added to the last user message.")?;
    let mut variables = variables(fields)?;
    let mut switch = |name, about| match (fields.take(name, about)?, variables.shift_remove(name)) {
        (_, Some(Value::Bool(among_variables))) => Ok(Some(among_variables)),
        (field, None | Some(Value::Null)) => Ok(field),
        _ => Err(fields.must_be(&format!("chat_template_kwargs.{name}"), "true or false")),
    };
    let continues = switch("continue_final_message", "Go on with the last message's text.")?.unwrap_or(false);
    let about = match opens_turn {
        true => "Open the assistant's turn. True unless a message is continued.",
        false => "Open the assistant's turn. False by default.",
    };
    let prompts = switch("add_generation_prompt", about)?;
    let splits = switch("split_special_tokens", SPLIT_SPECIAL_TOKENS)?;
    if continues && prompts == Some(true) {
        return Err(fields.must_be("add_generation_prompt", "false or left out when the last message is continued"));
    }
    fields.refuse_unsupported(&[("chat_template", Neutral::Absent)])?;

    let messages = match messages {
        Some(Value::Array(messages)) if !messages.is_empty() => messages,
        Some(_) => return Err(fields.must_be("messages", MESSAGES)),
        None if splits == Some(true) => {
            return Err(fields.must_be("split_special_tokens", "left out without `messages`"));
        }
        None => return Ok(None),
    };
    let mut nodes_left = MAX_ARGUMENT_NODES;
    let messages = messages.into_iter().enumerate().map(|(index, it)| message(it, index, &mut nodes_left));
    let chat = Chat {
        messages: messages.collect::<Result<_>>()?,
        tools,
        tool_prompt: tool_prompt.filter(|prompt| !prompt.is_empty()),
        add_generation_prompt: prompts.unwrap_or(opens_turn && !continues),
        continue_final_message: continues,
        trusts_special_tokens: splits == Some(false),
        asks_to_think: false,
        is_translated: false,
        variables,
    };
    Ok(Some((chat, functions)))
}

fn variables(fields: &mut Fields) -> Result<Map<String, Value>> {
    let about = "More variables for the template, such as `enable_thinking`.";
    let mut variables: Map<_, _> = fields.take("chat_template_kwargs", about)?.unwrap_or_default();
    if let Some(name) = ["messages", "tools", "chat_template"].into_iter().find(|&name| variables.contains_key(name)) {
        return Err(fields.must_be(&format!("chat_template_kwargs.{name}"), "left out"));
    }
    let effort = "A variable for the template. `none` also turns thinking off, and any other value turns it on.";
    for (name, about) in [("guideline", "A variable for the template."), ("reasoning_effort", effort)] {
        let text = fields.take::<String>(name, about)?;
        variables.extend(text.map(|text| (name.to_owned(), text.into())));
    }
    let schema = || json!({"type": "array", "items": {"type": "object"}});
    if let Some(documents) = fields.take_value("documents", "For a template that quotes sources.", schema) {
        if !documents.as_array().is_some_and(|documents| documents.iter().all(Value::is_object)) {
            return Err(fields.must_be("documents", "a list of objects"));
        }
        variables.insert("documents".to_owned(), documents);
    }
    Ok(variables)
}

fn message(message: Value, index: usize, nodes_left: &mut usize) -> Result<Map<String, Value>> {
    let must_be =
        |field: &str, expected: &str| Error::invalid(format!("`messages[{index}]{field}` must be {expected}"));
    let Value::Object(mut message) = message else { return Err(must_be("", "an object")) };
    // Templates take `tool_calls` for a call as soon as it is there.
    message.retain(|name, value| !(value.is_null() || name == "tool_calls" && *value == json!([])));
    if message.get("role").and_then(Value::as_str).is_none_or(str::is_empty) {
        return Err(must_be(".role", "a string such as `system`, `user`, `assistant` or `tool`"));
    }
    match message.get_mut("content") {
        None | Some(Value::String(_)) => {}
        Some(content) => *content = joined_parts(content).map_err(|expected| must_be(".content", &expected))?.into(),
    }
    let calls = match message.get_mut("tool_calls") {
        Some(Value::Array(calls)) => calls.as_mut_slice(),
        Some(_) => return Err(must_be(".tool_calls", "a list")),
        None => &mut [],
    };
    for (place, call) in calls.iter_mut().enumerate() {
        let Some(function) = call.get_mut("function").filter(|function| function["name"].is_string()) else {
            return Err(must_be(&format!(".tool_calls[{place}].function"), "an object with a `name`"));
        };
        read_arguments(&mut function["arguments"], nodes_left)?;
    }
    Ok(message)
}

/// The error says what the content must be.
fn joined_parts(content: &Value) -> Result<String, String> {
    let expected = || "a string, null, or a list of parts that each have a `type` and a `text`".to_owned();
    let texts = content.as_array().ok_or_else(expected)?.iter().map(|part| match part["type"].as_str() {
        Some(kind @ ("text" | "refusal")) => part[kind].as_str().ok_or_else(expected),
        Some(kind) => Err(format!("text alone: this server does not read parts of type {}", Quoted(kind))),
        None => part.as_str().ok_or_else(expected),
    });
    Ok(texts.collect::<Result<Vec<_>, _>>()?.join("\n"))
}

/// Clients send a string of JSON, and templates want what it holds. One that was cut short stays a string.
fn read_arguments(arguments: &mut Value, nodes_left: &mut usize) -> Result<()> {
    let text = match &*arguments {
        Value::Null => "",
        Value::String(text) => text.trim(),
        _ => return Ok(()),
    };
    let nodes = text.bytes().filter(|byte| b"{[:".contains(byte)).count();
    *nodes_left = nodes_left.checked_sub(nodes).ok_or_else(|| {
        Error::invalid(format!(
            "the `arguments` of earlier calls pass the limit of {MAX_ARGUMENT_NODES} lists, objects and fields; send less"
        ))
    })?;
    let text = if text.is_empty() { "{}" } else { text };
    if let Ok((object @ Value::Object(_), _)) = json::parse(text.as_bytes()) {
        *arguments = object;
    }
    Ok(())
}

fn messages_schema() -> Value {
    let string = json!({"type": "string"});
    let part = json!({"type": "object", "required": ["type", "text"], "properties": {"type": {"const": "text"}, "text": string}});
    let function = json!({"type": "object", "required": ["name"], "properties": {"name": string, "arguments": {"type": ["string", "object", "null"]}}});
    let call = json!({"type": "object", "required": ["function"], "properties": {"id": string, "function": function}});
    let properties = json!({
        "role": {"type": "string", "minLength": 1, "examples": ["system", "user", "assistant", "tool"]},
        "content": {"type": ["string", "array", "null"], "items": part, "description": "Parts are joined by newlines."},
        "reasoning": {"description": "What the assistant thought. `reasoning_content` is the same."},
        "tool_calls": {"type": ["array", "null"], "items": call},
        "tool_call_id": {"description": "The call that a `tool` message answers."},
    });
    json!({"type": "array", "minItems": 1, "items": {"type": "object", "required": ["role"], "properties": properties}})
}
