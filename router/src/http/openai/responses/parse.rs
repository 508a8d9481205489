//! The body of `/v1/responses`.

use serde_json::{Map, Value, json};

use crate::error::{Error, Kind, Result};
use crate::http::openai::chat::Body;
use crate::http::openai::chat::translation::{History, Located, Translation, function_tool, refuse_misspelt};
use crate::http::schema::fields::{Fields, Neutral};

const INPUT: &str = "a string, or a list of at least one item";
const TEXT_PARTS: &[&str] = &["input_text", "output_text", "text", "refusal"];
/// They concern storage, billing, or tools that OpenAI runs itself.
const IGNORED: [&str; 8] = [
    "max_tool_calls",
    "prompt_cache_key",
    "prompt_cache_retention",
    "safety_identifier",
    "service_tier",
    "store",
    "stream_options",
    "truncation",
];

/// Gives the chat request, and the fields that a response repeats.
pub fn parse(mut fields: Fields) -> Result<(Body, Map<String, Value>)> {
    refuse_state(&mut fields)?;
    let mut echo = Map::new();
    let mut take = |name, about, schema: Value| {
        let value = fields.take_value(name, about, || schema).unwrap_or_default();
        echo.insert(name.to_owned(), value.clone());
        value
    };
    let instructions = take("instructions", "A system message, put first.", json!({"type": "string"}));
    let tools = take("tools", "Functions that the model may call.", tools_schema());
    let about = "`auto`, `none`, `required`, a function, or `allowed_tools`.";
    let tool_choice = take("tool_choice", about, json!({"type": ["string", "object"]}));
    take("metadata", "Repeated in the response.", json!({"type": "object"}));

    let mut chat = Translation::new(&mut fields)?;
    let input = fields.take_value("input", "A user's message, or the conversation so far.", input_schema);
    let input = fields.required("input", input.filter(|input| *input != json!([])), INPUT)?;
    chat.set("messages", messages(&Located::new("instructions", &instructions), &Located::new("input", &input))?);
    let function = |tool: Located| match tool.kind() {
        Some("function") => function_tool(&tool, "parameters"),
        _ => Err(tool.unsupported("has only tools of the type `function`")),
    };
    chat.set("tools", Located::new("tools", &tools).items()?.map(function).collect::<Result<Vec<_>>>()?);
    chat.set("tool_choice", choice(&Located::new("tool_choice", &tool_choice))?);
    let parallel =
        fields.take("parallel_tool_calls", "If false, the answer ends with its first call.")?.unwrap_or(true);
    chat.set("parallel_tool_calls", parallel);
    let max_tokens = fields.count("max_output_tokens", "With the reasoning. By default, as many as fit.")?;
    chat.set_from("max_output_tokens", "max_completion_tokens", max_tokens);
    let mut reasoning =
        fields.object("reasoning", "The reasoning comes whole, in `content`, and is not summarised.")?;
    let effort = reasoning.take::<String>("effort", "As chat's `reasoning_effort`.")?;
    chat.set_from("reasoning.effort", "reasoning_effort", effort.clone());
    refuse_misspelt(&reasoning)?;
    let mut text = fields.object("text", "How the answer's text is formed.")?;
    let format = text.take_value("format", "Makes it JSON.", format_schema);
    refuse_misspelt(&text)?;
    if text.asks_for_something("verbosity", Neutral::Word("medium")) {
        return Err(Error::invalid("`text.verbosity` is not supported by this server; ask for a length in the prompt"));
    }
    let translated = format.as_ref().map(|it| response_format(&Located::new("text.format", it))).transpose()?;
    chat.set_from("text.format", "response_format", translated);

    let include = fields.take::<Vec<String>>("include", "Ignored, but `message.output_text.logprobs` is refused.")?;
    if include.is_some_and(|names| names.iter().any(|name| name == "message.output_text.logprobs")) {
        return Err(Error::invalid("`include` asks for logprobs, which only `/v1/chat/completions` gives; use that"));
    }
    for name in IGNORED {
        fields.take_value(name, "Ignored.", || json!({}));
    }
    let body = chat.finish(fields)?;
    let repeated = json!({
        "tools": if tools.is_null() { json!([]) } else { tools },
        "tool_choice": if tool_choice.is_null() { "auto".into() } else { tool_choice },
        "parallel_tool_calls": parallel,
        "max_output_tokens": max_tokens,
        "reasoning": {"effort": effort, "summary": null},
        "text": {"format": format.unwrap_or_else(|| json!({"type": "text"}))},
        "temperature": body.common.sampling.temperature,
        "top_p": body.common.sampling.top_p,
    });
    echo.extend(repeated.as_object().cloned().unwrap_or_default());
    Ok((body, echo))
}

fn refuse_state(fields: &mut Fields) -> Result<()> {
    for name in ["previous_response_id", "conversation", "prompt"] {
        if fields.take_value(name, "Refused: nothing is stored.", || json!({"enum": []})).is_some() {
            return Err(Error::new(
                Kind::NeedsState,
                format!(
                    "`{name}` is not supported, since this server stores nothing; send the whole conversation in `input`"
                ),
            ));
        }
    }
    fields.refuse_unsupported(&[("background", Neutral::Bool(false))])
}

fn messages(instructions: &Located, input: &Located) -> Result<Vec<Value>> {
    let mut history = History::default();
    if !instructions.value.is_null() && !instructions.string()?.is_empty() {
        history.say("system", instructions.string()?);
    }
    if let Some(question) = input.value.as_str() {
        history.say("user", question);
        return history.into_messages(input);
    }
    for item in input.items().map_err(|_| input.must_be(INPUT))? {
        match item.kind() {
            None | Some("message") => match item.get("role").string()? {
                "" => return Err(item.get("role").must_be("`user`, `assistant`, `system` or `developer`")),
                role => history.say(role, &item.get("content").text(TEXT_PARTS)?),
            },
            Some("reasoning") => match item.get("content").text(&["reasoning_text"])? {
                text if text.is_empty() => history.think(&item.get("summary").text(&["summary_text"])?),
                text => history.think(&text),
            },
            Some("function_call") => {
                history.call(item.get("call_id").string()?, item.get("name").string()?, &item.value["arguments"]);
            }
            Some("function_call_output") => {
                history.result(item.get("call_id").string()?, &item.get("output").text(TEXT_PARTS)?);
            }
            Some(_) => return Err(item.unsupported("reads only messages, reasoning, and functions' calls and outputs")),
        }
    }
    history.into_messages(input)
}

fn choice(choice: &Located) -> Result<Value> {
    let function = |named: &Located| Ok(json!({"type": "function", "function": {"name": named.get("name").string()?}}));
    match choice.kind() {
        None if choice.value.is_null() || choice.value.is_string() => Ok(choice.value.clone()),
        None => Err(choice.must_be("`auto`, `none`, `required`, or an object with a `type`")),
        Some("function") => function(choice),
        Some("allowed_tools") => {
            if choice.value["mode"] != "auto" && choice.value["mode"] != "required" {
                return Err(choice.get("mode").must_be("`auto` or `required`"));
            }
            let tools = choice.get("tools").items()?.map(|tool| function(&tool)).collect::<Result<Vec<_>>>()?;
            Ok(json!({"type": "allowed_tools", "allowed_tools": {"mode": choice.value["mode"], "tools": tools}}))
        }
        _ => Err(choice.unsupported("has only tools of the type `function`")),
    }
}

fn response_format(format: &Located) -> Result<Value> {
    match (format.kind(), &format.value["schema"]) {
        (Some("json_schema"), schema @ Value::Object(_)) => Ok(json!({"type": "json_schema", "schema": schema})),
        (Some("json_schema"), _) => Err(format.get("schema").must_be("a JSON Schema, as an object")),
        (Some(kind @ ("text" | "json_object")), Value::Null) => Ok(json!({"type": kind})),
        _ => Err(format.must_be("of the type `text`, `json_object`, or `json_schema` with a `schema`")),
    }
}

fn input_schema() -> Value {
    let string = json!({"type": "string"});
    let part = json!({"type": "object", "required": ["type", "text"], "properties": {"type": {"enum": ["input_text", "output_text"]}, "text": string}});
    let text = json!({"type": ["string", "array"], "items": part});
    let item = |kind: &str, required: &[&str], mut properties: Value| {
        properties["type"] = json!({"const": kind});
        json!({"type": "object", "required": required, "properties": properties})
    };
    let items = [
        item(
            "message",
            &["role", "content"],
            json!({"role": {"enum": ["system", "developer", "user", "assistant"]}, "content": text}),
        ),
        item("reasoning", &["type"], json!({"content": {"type": "array"}, "summary": {"type": "array"}})),
        item(
            "function_call",
            &["type", "call_id", "name"],
            json!({"call_id": string, "name": string, "arguments": string}),
        ),
        item("function_call_output", &["type", "call_id", "output"], json!({"call_id": string, "output": text})),
    ];
    json!({"type": ["string", "array"], "minItems": 1, "items": {"anyOf": items}})
}

fn tools_schema() -> Value {
    let properties = json!({
        "type": {"const": "function"},
        "name": {"type": "string", "minLength": 1},
        "description": {"description": "Tells the model when to call it."},
        "parameters": {"type": ["object", "null"], "description": "A JSON Schema of type `object`."},
        "strict": {"type": ["boolean", "null"], "description": "Its arguments obey `parameters`. False by default."},
    });
    json!({"type": "array", "items": {"type": "object", "required": ["type", "name"], "properties": properties}})
}

fn format_schema() -> Value {
    let properties = json!({"type": {"enum": ["text", "json_object", "json_schema"]}, "schema": {"type": "object"}});
    json!({"type": "object", "required": ["type"], "properties": properties})
}
