//! A function's JSON Schema, and what the parser and the grammars need to know of its parts.

use serde_json::{Map, Value, json};

/// Keywords whose values are data, so that a `$ref` inside them is none.
const DATA: [&str; 4] = ["const", "default", "enum", "examples"];
/// Keywords whose values are schemas by name. Such a name may look like any keyword.
const BY_NAME: [&str; 5] = ["$defs", "definitions", "dependentSchemas", "patternProperties", "properties"];
/// Keywords by which an object may have more properties than its `properties` lists.
const OPENING: [&str; 7] =
    ["$ref", "additionalProperties", "allOf", "anyOf", "oneOf", "patternProperties", "unevaluatedProperties"];
/// Past this many references and choices, a schema is taken to allow anything. References may form a cycle.
const MAX_CHOICES: usize = 256;
pub const TYPES: [&str; 7] = ["string", "number", "integer", "boolean", "null", "array", "object"];
pub static ANYTHING: Value = Value::Bool(true);

#[derive(Debug)]
pub struct Function {
    pub name: String,
    /// Of the arguments.
    pub schema: Value,
    pub strict: bool,
}

impl Function {
    /// The arguments are an object, and one with no argument that the function does not list.
    pub fn new(name: String, parameters: Option<Map<String, Value>>, strict: bool) -> Self {
        let Some(mut schema) = parameters.filter(|schema| !schema.is_empty()) else {
            return Self { name, schema: json!({"type": "object", "additionalProperties": false}), strict };
        };
        schema.entry("type").or_insert("object".into());
        let lists_all =
            schema.get("properties").is_some_and(|listed| required(&schema).all(|name| listed.get(name).is_some()));
        if lists_all && !OPENING.iter().any(|&keyword| schema.contains_key(keyword)) {
            schema.insert("additionalProperties".to_owned(), false.into());
        }
        Self { name, schema: schema.into(), strict }
    }

    /// The schemas of which a value of `part` obeys one, with references followed and `anyOf` opened.
    pub fn choices<'a>(&'a self, part: &'a Value) -> Vec<&'a Value> {
        let (mut waiting, mut choices) = (vec![part], Vec::new());
        for _ in 0..MAX_CHOICES {
            let Some(schema) = waiting.pop() else { return choices };
            let listed = ["anyOf", "oneOf"].iter().find_map(|&keyword| schema[keyword].as_array());
            let only = schema["allOf"].as_array().filter(|all| all.len() == 1);
            match (schema["$ref"].as_str(), listed.or(only)) {
                _ if schema.get("properties").is_some() => choices.push(schema),
                (Some(target), _) => {
                    let place = target.split_once('#').and_then(|(_, pointer)| self.schema.pointer(pointer));
                    waiting.push(place.unwrap_or(&ANYTHING));
                }
                (None, Some(listed)) => waiting.extend(listed.iter().take(MAX_CHOICES).rev()),
                (None, None) if *schema == false => {}
                (None, None) => choices.push(schema),
            }
        }
        vec![&ANYTHING]
    }

    /// The types that an argument may have.
    pub fn types_of(&self, key: &str) -> Vec<&'static str> {
        let objects = self.choices(&self.schema).into_iter();
        let listed = objects.clone().find_map(|object| object["properties"].get(key));
        let other = || objects.into_iter().map(|object| &object["additionalProperties"]).find(|it| it.is_object());
        let choices = self.choices(listed.or_else(other).unwrap_or(&ANYTHING));
        TYPES.into_iter().filter(|kind| choices.iter().any(|choice| allows(choice, kind))).collect()
    }

    /// A part of the schema as a document of its own, which has all that the part refers to.
    pub fn document(&self, part: &Value) -> Value {
        const ROOT: &str = "#/$defs/arguments";
        let (mut part, id) = (part.clone(), self.schema["$id"].as_str().unwrap_or(""));
        part.as_object_mut().map(|keywords| keywords.shift_remove("$id"));
        if redirect(&mut part, id, ROOT) {
            let mut whole = self.schema.clone();
            whole.as_object_mut().map(|keywords| keywords.shift_remove("$id"));
            redirect(&mut whole, id, ROOT);
            return json!({"allOf": [part], "$defs": {"arguments": whole}});
        }
        part
    }
}

pub fn required(schema: &Map<String, Value>) -> impl Iterator<Item = &str> {
    schema.get("required").and_then(Value::as_array).into_iter().flatten().filter_map(Value::as_str)
}

/// The values that a schema lists, if it allows no others.
pub fn listed_values(schema: &Value) -> Option<&[Value]> {
    schema.get("const").map(std::slice::from_ref).or_else(|| schema["enum"].as_array().map(Vec::as_slice))
}

/// Whether one of `Function::choices` allows values of this type. A type that JSON Schema lacks rules out none, and a long
/// `enum` is judged by its start.
pub fn allows(choice: &Value, kind: &str) -> bool {
    match (&choice["type"], listed_values(choice)) {
        (_, Some(values)) => values.iter().take(MAX_CHOICES).any(|value| type_of(value) == kind),
        (Value::String(only), _) if TYPES.contains(&only.as_str()) => only == kind,
        (Value::Array(kinds), _) => kinds.iter().any(|listed| listed == kind),
        _ => true,
    }
}

pub fn type_of(value: &Value) -> &'static str {
    match value {
        Value::Null => "null",
        Value::Bool(_) => "boolean",
        Value::Number(number) if number.is_f64() => "number",
        Value::Number(_) => "integer",
        Value::String(_) => "string",
        Value::Array(_) => "array",
        Value::Object(_) => "object",
    }
}

/// Points each reference into the document called `id` at the same place under `root`. Says whether there was one.
fn redirect(schema: &mut Value, id: &str, root: &str) -> bool {
    let each = |found: bool, schema: &mut Value| redirect(schema, id, root) | found;
    let keywords = match schema {
        Value::Array(schemas) => return schemas.iter_mut().fold(false, each),
        // With an id, it is a document of its own.
        Value::Object(keywords) if !keywords.get("$id").is_some_and(Value::is_string) => keywords,
        _ => return false,
    };
    let mut found = false;
    for (keyword, value) in keywords {
        match (keyword.as_str(), value) {
            ("$ref", Value::String(target)) => {
                let (document, place) = target.split_once('#').unwrap_or((target, ""));
                if (document.is_empty() || document == id) && (place.is_empty() || place.starts_with('/')) {
                    (*target, found) = (format!("{root}{place}"), true);
                }
            }
            (keyword, _) if DATA.contains(&keyword) => {}
            (keyword, Value::Object(schemas)) if BY_NAME.contains(&keyword) => {
                found = schemas.values_mut().fold(found, each);
            }
            (_, value) => found = each(found, value),
        }
    }
    found
}
