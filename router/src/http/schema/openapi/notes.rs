//! Writes a body's JSON Schema by running its parser on an example, and noting each field that the parser asks for.

use std::sync::{Arc, Mutex};

use schemars::JsonSchema;
use schemars::generate::SchemaSettings;
use serde_json::{Value, json};

use crate::error::Result;
use crate::http::schema::fields::Fields;

/// The place of one object in the schema that is being written.
pub struct Notes {
    schema: Arc<Mutex<Value>>,
    pointer: String,
}

pub fn describe<T>(parse: fn(Fields) -> Result<T>, example: &Value) -> Value {
    let schema = Arc::new(Mutex::new(json!({"type": "object"})));
    let notes = Notes { schema: schema.clone(), pointer: String::new() };
    if let Err(error) = Fields::of_body(example.clone()).and_then(|fields| parse(fields.watched_by(notes))) {
        panic!("a route refuses its own example, {example}: {error}");
    }
    schema.lock().unwrap().take()
}

/// With no references, so that it can stand anywhere.
pub fn schema_of<T: JsonSchema>() -> Value {
    let settings = SchemaSettings::draft2020_12().with(|settings| settings.inline_subschemas = true);
    settings.into_generator().subschema_for::<T>().to_value()
}

impl Notes {
    pub fn field(&self, name: &str, about: &str, schema: Value) {
        let mut field = or_null(schema);
        field["description"] = about.into();
        self.edit(|object| object["properties"][name] = field);
    }

    pub fn require(&self, name: &str) {
        self.edit(|object| {
            drop_null(&mut object["properties"][name]);
            let others = object["required"].as_array().into_iter().flatten().cloned();
            object["required"] = others.chain([name.into()]).collect();
        });
    }

    /// Other fields are refused, unless null.
    pub fn close(&self) {
        self.edit(|object| object["additionalProperties"] = json!({"type": "null"}));
    }

    pub fn inside(&self, name: &str) -> Self {
        Self { schema: self.schema.clone(), pointer: format!("{}/properties/{name}", self.pointer) }
    }

    fn edit(&self, edit: impl FnOnce(&mut Value)) {
        edit(self.schema.lock().unwrap().pointer_mut(&self.pointer).expect("an object is noted before its fields"));
    }
}

/// Each way of saying what a value may be gains null as its last choice.
fn or_null(mut schema: Value) -> Value {
    if !schema.is_object() {
        return json!({});
    }
    if let Some(kind) = schema.get_mut("type").filter(|kind| kind.is_string()) {
        *kind = json!([kind.take()]);
    }
    for (keyword, null) in nulls() {
        if let Some(Value::Array(choices)) = schema.get_mut(keyword).filter(|it| !has_choice(it, &null)) {
            choices.push(null);
        }
    }
    schema
}

fn drop_null(schema: &mut Value) {
    for (keyword, null) in nulls() {
        if let Some(Value::Array(choices)) = schema.get_mut(keyword) {
            choices.retain(|choice| *choice != null);
        }
    }
}

fn has_choice(choices: &Value, choice: &Value) -> bool {
    choices.as_array().is_some_and(|choices| choices.contains(choice))
}

fn nulls() -> [(&'static str, Value); 4] {
    let schema = || json!({"type": "null"});
    [("type", "null".into()), ("enum", Value::Null), ("anyOf", schema()), ("oneOf", schema())]
}
