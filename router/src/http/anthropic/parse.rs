//! The body of `/v1/messages`.

use serde_json::{Value, json};

use crate::error::{Error, Kind, Result};
use crate::http::openai::chat::Body;
use crate::http::openai::chat::translation::{History, Located, Translation, function_tool, refuse_misspelt};
use crate::http::schema::fields::{Fields, Neutral};

const MESSAGES: &str = "a list of at least one message";
/// They concern billing, caching, or tidying that only Anthropic's servers do.
const IGNORED: [&str; 6] =
    ["cache_control", "context_management", "inference_geo", "metadata", "service_tier", "speed"];

pub fn parse(mut fields: Fields) -> Result<Body> {
    let max_tokens = fields.count("max_tokens", "With the thinking.")?;
    let max_tokens = fields.required("max_tokens", max_tokens, "a whole number of at least 1")?;
    parse_for_count(fields).map(|body| Body { max_tokens: Some(max_tokens), ..body })
}

pub fn parse_for_count(mut fields: Fields) -> Result<Body> {
    if fields.take_value("thread", "Refused: nothing is stored.", || json!({"enum": []})).is_some() {
        let message =
            "`thread` is not supported, since this server stores nothing; send the whole conversation in `messages`";
        return Err(Error::new(Kind::NeedsState, message));
    }
    let mut chat = Translation::new(&mut fields)?;
    let system = fields.take_value("system", "A system message, put first.", text_schema).unwrap_or_default();
    let about = "The conversation so far. If the assistant's text is last, it is continued.";
    let sent = fields.take_value("messages", about, messages_schema).filter(|messages| *messages != json!([]));
    let sent = fields.required("messages", sent, MESSAGES)?;
    let messages = messages(&Located::new("system", &system), &Located::new("messages", &sent))?;
    let is_prefill = |last: &Value| last["role"] == "assistant" && last["tool_calls"].is_null();
    chat.set("continue_final_message", messages.last().is_some_and(is_prefill).then_some(true));
    chat.set("messages", messages);

    let tools = fields.take_value("tools", "Functions that the model may call.", tools_schema).unwrap_or_default();
    let function = |tool: Located| match tool.kind() {
        None | Some("custom") => function_tool(&tool, "input_schema"),
        Some(_) => Err(tool.unsupported("has only tools that the client defines with an `input_schema`")),
    };
    chat.set("tools", Located::new("tools", &tools).items()?.map(function).collect::<Result<Vec<_>>>()?);
    tool_choice(&mut fields, &mut chat)?;
    let stop = fields.take::<Vec<String>>("stop_sequences", "The output ends before the first of these.")?;
    chat.set_from("stop_sequences", "stop", stop);
    chat.set("top_k", fields.take::<u64>("top_k", "Keeps this many of the likeliest tokens.")?);

    let mut config = fields.object("output_config", "How the answer is formed.")?;
    let effort = config.take::<String>("effort", "As chat's `reasoning_effort`.")?;
    let format = config.take_value("format", "Makes the answer JSON.", format_schema);
    refuse_misspelt(&config)?;
    let path = if format.is_none() && fields.has("output_format") { "output_format" } else { "output_config.format" };
    let format =
        format.or(fields.take_value("output_format", "The older name of `output_config.format`.", format_schema));
    if format.as_ref().is_some_and(|format| format["type"] != "json_schema" || !format["schema"].is_object()) {
        return Err(fields.must_be(path, "of the type `json_schema`, with a `schema`"));
    }
    let format = format.map(|format| json!({"type": "json_schema", "schema": format["schema"]}));
    chat.set_from(path, "response_format", format);
    let thinks = thinking(&mut fields, &mut chat)?;
    let effort = if thinks == Some(false) { Some("none".to_owned()) } else { effort };
    chat.set_from("output_config.effort", "reasoning_effort", effort);

    for name in IGNORED {
        fields.take_value(name, "Ignored.", || json!({}));
    }
    fields.refuse_unsupported(&[
        ("compaction", Neutral::Absent),
        ("container", Neutral::Absent),
        ("mcp_servers", Neutral::Empty),
    ])?;
    let mut body = chat.finish(fields)?;
    body.chat.asks_to_think = thinks == Some(true);
    Ok(body)
}

fn messages(system: &Located, messages: &Located) -> Result<Vec<Value>> {
    let mut history = History::default();
    if let Some(text) = Some(system.text(&["text"])?).filter(|text| !text.is_empty()) {
        history.say("system", &text);
    }
    // Anthropic joins a user's turns, and the results of calls come before the text beside them.
    let mut users_text: Vec<&str> = Vec::new();
    for message in messages.items()? {
        let (role, content) = (message.get("role").string()?, message.get("content"));
        if !["user", "assistant", "system"].contains(&role) {
            return Err(message.get("role").must_be("`user`, `assistant` or `system`"));
        }
        if role != "user" && !users_text.is_empty() {
            history.say("user", &std::mem::take(&mut users_text).join("\n"));
        }
        let mut say =
            |history: &mut History, text| if role == "user" { users_text.push(text) } else { history.say(role, text) };
        if let Some(text) = content.value.as_str() {
            say(&mut history, text);
            continue;
        }
        let blocks = content.items().ok().filter(|_| !content.value.is_null());
        for block in blocks.ok_or_else(|| content.must_be("a string, or a list of blocks"))? {
            match (role, block.kind()) {
                (_, Some("text")) => say(&mut history, block.get("text").string()?),
                ("assistant", Some("thinking")) => history.think(block.get("thinking").string()?),
                // Only Anthropic can read it.
                ("assistant", Some("redacted_thinking")) => {}
                ("assistant", Some("tool_use")) => {
                    history.call(block.get("id").string()?, block.get("name").string()?, &block.value["input"]);
                }
                ("user", Some("tool_result")) => {
                    let mark = if block.value["is_error"] == true { "Error: " } else { "" };
                    let text = block.get("content").text(&["text"])?;
                    history.result(block.get("tool_use_id").string()?, &[mark, &text].concat());
                }
                _ => {
                    return Err(
                        block.unsupported("reads only text, the assistant's thinking and calls, and their results")
                    );
                }
            }
        }
    }
    if !users_text.is_empty() {
        history.say("user", &users_text.join("\n"));
    }
    history.into_messages(messages)
}

fn tool_choice(fields: &mut Fields, chat: &mut Translation) -> Result<()> {
    let is_absent = !fields.has("tool_choice");
    let mut choice = fields.object("tool_choice", "Whether the model must call a tool.")?;
    let kind = choice.take_value("type", "", || json!({"enum": ["auto", "any", "tool", "none"]}));
    let name = choice.take::<String>("name", "The function to call, with the type `tool`.")?;
    let is_single = choice.flag("disable_parallel_tool_use", "The answer ends with its first call.")?;
    refuse_misspelt(&choice)?;
    chat.set("parallel_tool_calls", is_single.then_some(false));
    let kind = choice.required("type", kind.or(is_absent.then(|| "auto".into())), "`auto`, `any`, `tool` or `none`")?;
    let translated = match (kind.as_str(), name) {
        (Some(same @ ("auto" | "none")), _) => json!(same),
        (Some("any"), _) => json!("required"),
        (Some("tool"), Some(name)) => json!({"type": "function", "function": {"name": name}}),
        _ => return Err(choice.must_be("type", "`auto`, `any`, `none`, or `tool` beside a `name`")),
    };
    chat.set("tool_choice", translated);
    Ok(())
}

/// Whether the model is to think. `None` leaves that to its template.
fn thinking(fields: &mut Fields, chat: &mut Translation) -> Result<Option<bool>> {
    let mut thinking = fields.object("thinking", "By default, the model's template decides whether it thinks.")?;
    let kind = thinking.take_value("type", "", || json!({"enum": ["enabled", "adaptive", "disabled"]}));
    let budget = thinking.whole("budget_tokens", 0..=u32::MAX, "A thought is ended after this many tokens.")?;
    chat.set_from("thinking.budget_tokens", "thinking_token_budget", budget);
    let display = thinking.take::<String>("display", "With `omitted`, the answer has no thinking blocks.")?;
    chat.set("include_reasoning", display.map(|display| display != "omitted"));
    refuse_misspelt(&thinking)?;
    match kind.as_ref().map(Value::as_str) {
        None => Ok(None),
        Some(Some(kind @ ("enabled" | "adaptive" | "disabled"))) => Ok(Some(kind != "disabled")),
        Some(_) => Err(thinking.must_be("type", "`enabled`, `adaptive` or `disabled`")),
    }
}

/// An object of this type, whose other fields are all required.
fn block_schema(kind: &str, mut properties: Value) -> Value {
    properties["type"] = json!({"const": kind});
    let required: Vec<_> = properties.as_object().into_iter().flatten().map(|(name, _)| name).collect();
    json!({"type": "object", "required": required, "properties": properties})
}

fn text_schema() -> Value {
    json!({"type": ["string", "array"], "items": block_schema("text", json!({"text": {"type": "string"}}))})
}

fn format_schema() -> Value {
    block_schema("json_schema", json!({"schema": {"type": "object"}}))
}

fn messages_schema() -> Value {
    let string = json!({"type": "string"});
    let blocks = [
        block_schema("text", json!({"text": string})),
        block_schema("thinking", json!({"thinking": string})),
        block_schema("tool_use", json!({"id": string, "name": string, "input": {"type": "object"}})),
        block_schema("tool_result", json!({"tool_use_id": string, "content": text_schema()})),
    ];
    let content = json!({"type": ["string", "array"], "items": {"anyOf": blocks}});
    let properties = json!({"role": {"enum": ["user", "assistant", "system"]}, "content": content});
    json!({"type": "array", "minItems": 1, "items": {"type": "object", "required": ["role", "content"], "properties": properties}})
}

fn tools_schema() -> Value {
    let properties = json!({
        "name": {"type": "string", "minLength": 1},
        "description": {"description": "Tells the model when to call it."},
        "input_schema": {"type": "object", "description": "A JSON Schema of type `object`."},
        "strict": {"type": ["boolean", "null"], "description": "Its input obeys `input_schema`."},
    });
    json!({"type": "array", "items": {"type": "object", "required": ["name"], "properties": properties}})
}
