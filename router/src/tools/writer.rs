//! Writes calls as a model would, for a template that cannot.

use serde_json::Value;

use super::CallFormat;
use super::formats::{Arguments, GEMMA_QUOTE, KEY, NAME};

/// Each call is a name and its arguments. `json` writes a value as the template would.
pub fn write_calls(format: CallFormat, calls: &[(&str, &Value)], json: fn(&Value) -> String) -> String {
    let syntax = format.syntax();
    let call = |&(name, arguments): &(&str, &Value)| {
        let written = match (syntax.arguments, arguments.as_object()) {
            (Arguments::Python, Some(members)) => {
                members.iter().map(|(key, value)| format!("{key}={}", json(value))).collect::<Vec<_>>().join(", ")
            }
            (Arguments::Gemma, Some(members)) => gemma_members(members),
            (Arguments::Tags { open, padding, close }, Some(members)) => {
                let bare = |value: &Value| value.as_str().map_or_else(|| json(value), str::to_owned);
                let tag = |(key, value): (&String, _)| {
                    [&open.replace(KEY, key), padding, &bare(value), padding, close].concat()
                };
                members.iter().map(tag).collect()
            }
            _ => json(arguments),
        };
        [&syntax.head.replace(NAME, name), &written, syntax.tail].concat()
    };
    let between = syntax.between.map_or_else(|| [syntax.close, syntax.open].concat(), str::to_owned);
    [syntax.open, &calls.iter().map(call).collect::<Vec<_>>().join(&between), syntax.close].concat()
}

fn gemma_members(members: &serde_json::Map<String, Value>) -> String {
    members.iter().map(|(key, value)| format!("{key}:{}", gemma_value(value))).collect::<Vec<_>>().join(",")
}

pub(super) fn gemma_value(value: &Value) -> String {
    match value {
        Value::String(text) => [GEMMA_QUOTE, text, GEMMA_QUOTE].concat(),
        Value::Array(items) => format!("[{}]", items.iter().map(gemma_value).collect::<Vec<_>>().join(",")),
        Value::Object(members) => format!("{{{}}}", gemma_members(members)),
        scalar => scalar.to_string(),
    }
}
