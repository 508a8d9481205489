//! `response_format`, `structured_outputs`, and the older `guided_*` names of the latter's fields.

use serde_json::{Value, json};

use crate::error::{Error, Result};
use crate::http::failure::Api;
use crate::http::schema::common_fields::response_format;
use crate::http::schema::fields::{Fields, Neutral, refuse_unknown};
use crate::http::transport::json;
use crate::tools::Constraint;

const MAX_CHOICES: usize = 10_000;
const UNSUPPORTED: &[(&str, Neutral)] = &[
    ("disable_additional_properties", Neutral::Bool(false)),
    ("disable_any_whitespace", Neutral::Bool(false)),
    ("structural_tag", Neutral::Absent),
    ("whitespace_pattern", Neutral::Absent),
];

pub fn parse(fields: &mut Fields) -> Result<Option<Constraint>> {
    let format = response_format(fields, Api::OpenAi)?;
    let mut asked = Vec::from_iter(format.map(|schema| (fields.path_of("response_format"), Constraint::Json(schema))));
    let mut outputs = fields.object("structured_outputs", "Makes the output obey one of these.")?;
    asked.extend(take_each(&mut outputs, ["json", "regex", "choice", "grammar"])?);
    if outputs.flag("json_object", "Any JSON object.")? {
        asked.push((outputs.path_of("json_object"), Constraint::Json(json!({"type": "object"}))));
    }
    outputs.take_value("disable_fallback", "Ignored.", || json!({}));
    outputs.refuse_unsupported(UNSUPPORTED)?;
    refuse_unknown(&[&outputs], &[("json_schema", "json"), ("schema", "json"), ("ebnf", "grammar")])?;
    asked.extend(take_each(fields, ["guided_json", "guided_regex", "guided_choice", "guided_grammar"])?);
    match asked.as_slice() {
        [(one, _), (other, _), ..] => {
            Err(Error::invalid(format!("`{one}` and `{other}` exclude each other; send one")))
        }
        _ => Ok(asked.pop().map(|(_, constraint)| constraint)),
    }
}

/// Each that is given, with its path.
fn take_each(fields: &mut Fields, names: [&'static str; 4]) -> Result<Vec<(String, Constraint)>> {
    let [json, regex, choice, grammar] = names;
    let schema = fields.take_value(json, "A JSON Schema, or its text.", || json!({"type": ["object", "string"]}));
    let schema = schema.map(|sent| as_object(sent).ok_or_else(|| fields.must_be(json, "a JSON Schema, or its text")));
    let taken = [
        schema.transpose()?.map(Constraint::Json),
        fields.take(regex, "A regular expression that the whole output matches.")?.map(Constraint::Regex),
        fields.list(choice, 1..=MAX_CHOICES, "strings", "The output is one of these.")?.map(Constraint::Choice),
        fields.take(grammar, "A grammar, in Lark or GBNF.")?.map(Constraint::Grammar),
    ];
    Ok(names.into_iter().zip(taken).filter_map(|(name, taken)| Some((fields.path_of(name), taken?))).collect())
}

fn as_object(schema: Value) -> Option<Value> {
    let schema = match schema {
        Value::String(text) if text.len() <= crate::tools::grammar::MAX_BYTES => json::parse(text.as_bytes()).ok()?.0,
        other => other,
    };
    schema.is_object().then_some(schema)
}
