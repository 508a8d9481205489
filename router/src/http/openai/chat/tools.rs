//! `tools`, `tool_choice` and `parallel_tool_calls`.

use std::collections::HashSet;
use std::sync::Arc;

use serde_json::{Value, json};

use crate::error::{Error, Quoted, Result};
use crate::http::schema::fields::Fields;
use crate::tools::Expect;
use crate::tools::schema::Function;

pub const MAX_NAME_BYTES: usize = 256;
/// A call's name is looked up among them.
const MAX_TOOLS: usize = 2048;

pub type Functions = Vec<Arc<Function>>;

/// The tools as they were sent, if there are any, and the function of each.
pub fn parse(fields: &mut Fields) -> Result<(Option<Vec<Value>>, Functions)> {
    let tools = match fields.take_value("tools", "Functions that the model may call.", tools_schema) {
        Some(Value::Array(tools)) if tools.len() <= MAX_TOOLS => tools,
        Some(_) => return Err(fields.must_be("tools", &format!("a list of at most {MAX_TOOLS}"))),
        None => Vec::new(),
    };
    let functions: Vec<_> = tools.iter().enumerate().map(function).collect::<Result<_>>()?;
    let mut names = HashSet::new();
    if let Some(twice) = functions.iter().find(|function| !names.insert(&function.name)) {
        return Err(Error::invalid(format!("`tools` has two functions named {}; rename one", Quoted(&twice.name))));
    }
    Ok(((!tools.is_empty()).then_some(tools), functions))
}

fn function((index, tool): (usize, &Value)) -> Result<Arc<Function>> {
    let must_be = |field: &str, expected: &str| Error::invalid(format!("`tools[{index}].{field}` must be {expected}"));
    if !tool["type"].is_null() && tool["type"] != "function" {
        return Err(must_be("type", "`function`"));
    }
    let name = tool["function"]["name"].as_str().filter(|name| (1..=MAX_NAME_BYTES).contains(&name.len()));
    let name = name.ok_or_else(|| must_be("function.name", &format!("a string of 1 to {MAX_NAME_BYTES} bytes")))?;
    let parameters = match &tool["function"]["parameters"] {
        Value::Null => None,
        Value::Object(schema) => Some(schema.clone()),
        _ => return Err(must_be("function.parameters", "a JSON Schema, as an object")),
    };
    let strict = match tool["function"]["strict"] {
        Value::Null => false,
        Value::Bool(strict) => strict,
        _ => return Err(must_be("function.strict", "true or false")),
    };
    Ok(Arc::new(Function::new(name.to_owned(), parameters, strict)))
}

/// What the output may call.
pub fn choose(fields: &mut Fields, functions: Functions) -> Result<Expect> {
    let about = "`auto`, which is the default, `none`, `required`, the function to call, or `allowed_tools`.";
    let choice = fields.take_value("tool_choice", about, choice_schema).unwrap_or_else(|| "auto".into());
    let parallel =
        fields.take("parallel_tool_calls", "If false, the answer ends with its first call.")?.unwrap_or(true);
    let named = |name: Option<&str>| {
        let expected = "`auto`, `none`, `required`, or an object with `function.name` or `allowed_tools`";
        let name = name.ok_or_else(|| fields.must_be("tool_choice", expected))?;
        let function = functions.iter().find(|function| function.name == name).cloned();
        function.ok_or_else(|| Error::invalid(format!("`tool_choice` names {}, which is not in `tools`", Quoted(name))))
    };
    let allowed = &choice["allowed_tools"];
    let (chosen, must_call, parallel) = match (choice.as_str(), allowed["tools"].as_array()) {
        (Some("none"), _) => (Vec::new(), false, parallel),
        (Some(mode @ ("auto" | "required")), _) => (functions.clone(), mode == "required", parallel),
        (None, Some(tools)) if tools.len() <= functions.len() => {
            if allowed["mode"] != "auto" && allowed["mode"] != "required" {
                return Err(fields.must_be("tool_choice.allowed_tools.mode", "`auto` or `required`"));
            }
            let chosen = tools.iter().map(|tool| named(tool["function"]["name"].as_str())).collect::<Result<_>>()?;
            (chosen, allowed["mode"] == "required", parallel)
        }
        (None, Some(_)) => {
            return Err(Error::invalid("`tool_choice` allows more tools than `tools` has; list each once"));
        }
        // LoRAX takes a bare name.
        (name, _) => (vec![named(name.or(choice["function"]["name"].as_str()))?], true, false),
    };
    if must_call && chosen.is_empty() {
        return Err(fields.must_be("tools", "a list of at least one tool when `tool_choice` requires a call"));
    }
    Ok(Expect {
        is_subset: chosen.len() < functions.len(),
        functions: chosen,
        must_call,
        parallel,
        ..Expect::default()
    })
}

/// Only a grammar needs this. A template shows the model whatever it is given, such as `"type": "dict"`.
pub fn check_take_objects(expect: &Expect) -> Result<()> {
    match expect.functions.iter().find(|function| expect.is_strict(function) && function.schema["type"] != "object") {
        Some(function) => Err(Error::invalid(format!(
            "the schema of function {} must have the type `object`",
            Quoted(&function.name)
        ))),
        None => Ok(()),
    }
}

fn tools_schema() -> Value {
    let function = json!({
        "name": {"type": "string", "minLength": 1, "maxLength": MAX_NAME_BYTES},
        "description": {"description": "Tells the model when to call it."},
        "parameters": {"type": ["object", "null"], "description": "A JSON Schema of type `object`."},
        "strict": {"type": ["boolean", "null"], "description": "Its arguments obey `parameters` under `auto` too."},
    });
    let tool = json!({
        "type": {"enum": ["function", null]},
        "function": {"type": "object", "required": ["name"], "properties": function},
    });
    json!({"type": "array", "items": {"type": "object", "required": ["function"], "properties": tool}})
}

fn choice_schema() -> Value {
    let function = json!({"type": "object", "required": ["name"], "properties": {"name": {"type": "string"}}});
    let named = json!({"type": "object", "required": ["function"], "properties": {"function": function}});
    let subset = json!({"mode": {"enum": ["auto", "required"]}, "tools": {"type": "array", "items": named}});
    let subset = json!({"type": "object", "required": ["mode", "tools"], "properties": subset});
    let allowed = json!({"type": "object", "required": ["allowed_tools"], "properties": {"allowed_tools": subset}});
    json!({"anyOf": [{"type": "string", "examples": ["auto", "none", "required"]}, named, allowed]})
}
