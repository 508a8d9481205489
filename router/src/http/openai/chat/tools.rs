//! `tools`, `tool_choice` and `parallel_tool_calls`.

use std::collections::HashSet;
use std::sync::Arc;

use serde_json::{Value, json};

use crate::error::{Error, Quoted, Result};
use crate::http::schema::fields::Fields;
use crate::tools::Expect;
use crate::tools::schema::{self, Function};

const MAX_NAME_BYTES: usize = 256;

/// The tools as they were sent, if there are any, and the function of each.
pub fn parse(fields: &mut Fields) -> Result<(Option<Vec<Value>>, Vec<Function>)> {
    let tools = match fields.take_value("tools", "Functions that the model may call.", tools_schema) {
        Some(Value::Array(tools)) => tools,
        Some(_) => return Err(fields.must_be("tools", "a list")),
        None => Vec::new(),
    };
    let functions: Vec<_> = tools.iter().enumerate().map(function).collect::<Result<_>>()?;
    let mut names = HashSet::new();
    if let Some(twice) = functions.iter().find(|function| !names.insert(&function.name)) {
        return Err(Error::invalid(format!("`tools` has two functions named {}; rename one", Quoted(&twice.name))));
    }
    Ok(((!tools.is_empty()).then_some(tools), functions))
}

fn function((index, tool): (usize, &Value)) -> Result<Function> {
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
    Ok(Function { name: name.to_owned(), parameters })
}

/// `grammar` comes as the schema of `response_format`, and is left as the one that the output must obey.
pub fn choose(fields: &mut Fields, functions: &[Function], grammar: &mut Option<Value>) -> Result<Expect> {
    let about = "`auto`, which is the default, `none`, `required`, or the function to call.";
    let choice = fields.take_value("tool_choice", about, choice_schema).unwrap_or_else(|| "auto".into());
    let parallel = fields.take("parallel_tool_calls", "If false, an answer has at most one call.")?.unwrap_or(true);
    match choice.as_str() {
        Some("none") => return Ok(Expect::Text),
        Some("auto") if functions.is_empty() => return Ok(Expect::Text),
        Some("auto") => {
            if let Some(answer) = grammar.take() {
                functions.iter().try_for_each(check_takes_object)?;
                *grammar = Some(schema::call_or(functions, answer));
            }
            let names = Arc::new(functions.iter().map(|function| function.name.clone()).collect());
            return Ok(Expect::Either { names, parallel });
        }
        Some("required") if functions.is_empty() => {
            return Err(fields.must_be("tools", "a list of at least one tool when `tool_choice` is `required`"));
        }
        Some("required") => {
            functions.iter().try_for_each(check_takes_object)?;
            *grammar = Some(schema::calls(functions, parallel));
            return Ok(Expect::Calls { parallel });
        }
        _ => {}
    }
    // LoRAX takes a bare name.
    let Some(name) = choice.as_str().or(choice["function"]["name"].as_str()) else {
        return Err(fields.must_be("tool_choice", "`auto`, `none`, `required`, or an object with `function.name`"));
    };
    let Some(function) = functions.iter().find(|function| function.name == name) else {
        return Err(Error::invalid(format!("`tool_choice` names {}, which is not in `tools`", Quoted(name))));
    };
    check_takes_object(function)?;
    *grammar = Some(schema::arguments(function));
    Ok(Expect::Arguments(name.into()))
}

/// Only a grammar needs this. A template shows the model whatever it is given, such as `"type": "dict"`.
fn check_takes_object(function: &Function) -> Result<()> {
    if function.parameters.as_ref().and_then(|schema| schema.get("type")).is_none_or(|kind| kind == "object") {
        return Ok(());
    }
    Err(Error::invalid(format!("the `parameters` of function {} must have the type `object`", Quoted(&function.name))))
}

fn tools_schema() -> Value {
    let function = json!({
        "name": {"type": "string", "minLength": 1, "maxLength": MAX_NAME_BYTES},
        "description": {"description": "Tells the model when to call it."},
        "parameters": {"type": ["object", "null"], "description": "A JSON Schema of type `object`."},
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
    json!({"anyOf": [{"type": "string", "examples": ["auto", "none", "required"]}, named]})
}
