//! Helps to turn another API's request into a chat request, so that both pass the same parser and the same limits.

use serde_json::{Map, Value, json};

use super::tools::MAX_NAME_BYTES;
use super::{Body, parse};
use crate::error::{Error, Quoted, Result};
use crate::http::schema::fields::{Fields, Neutral, is_near_miss};

pub struct Translation {
    /// The chat request so far. A null is the same as no field.
    values: Map<String, Value>,
    /// Chat's name and this route's path, for each field where they differ.
    paths: Vec<(&'static str, &'static str)>,
}

impl Translation {
    /// Takes the fields that mean the same in every API.
    pub fn new(fields: &mut Fields) -> Result<Self> {
        let mut chat = Self { values: Map::new(), paths: Vec::new() };
        chat.set("model", fields.take::<String>("model", "An adapter's id or name, or a name of the base model.")?);
        chat.set("stream", fields.take::<bool>("stream", "Answer with server-sent events.")?);
        chat.set("temperature", fields.number("temperature", 0.0.., "Divides the logits. 0 is always greedy.")?);
        chat.set("top_p", fields.number("top_p", 0.0..=1.0, "Keeps the likeliest tokens that make up this share.")?);
        // The answer has no place for these.
        fields.refuse_unsupported(&[
            ("n", Neutral::Number(1.0)),
            ("logprobs", Neutral::Bool(false)),
            ("top_logprobs", Neutral::Number(0.0)),
            ("return_token_ids", Neutral::Bool(false)),
        ])?;
        Ok(chat)
    }

    pub fn set(&mut self, name: &str, value: impl Into<Value>) {
        if let Some(value) = Some(value.into()).filter(|value| !value.is_null()) {
            self.values.insert(name.to_owned(), value);
        }
    }

    /// For a field that this route has at `path`, which is then what chat's errors call it.
    pub fn set_from(&mut self, path: &'static str, name: &'static str, value: impl Into<Value>) {
        self.paths.push((name, path));
        self.set(name, value);
    }

    /// The fields that nothing has taken go to chat's parser as they are, so its extensions work here too.
    pub fn finish(self, fields: Fields) -> Result<Body> {
        if let Some(name) = self.values.keys().find(|name| fields.has(name)) {
            return Err(Error::invalid(format!(
                "`{name}` is chat's name for something that the request also gives in this route's own form; leave it out"
            )));
        }
        let mut body = parse(fields.passed_on(self.values, self.paths))?;
        body.chat.is_translated = true;
        Ok(body)
    }
}

/// For an object of settings, once its fields have been taken. Other unknown fields pass, as at the top of the body.
pub fn refuse_misspelt(object: &Fields) -> Result<()> {
    for name in object.unknown() {
        if let Some(meant) = object.known().find(|known| is_near_miss(name, known) && !object.was_given(known)) {
            let (name, meant) = (object.path_of(name), object.path_of(meant));
            return Err(Error::invalid(format!("unknown field {}; did you mean `{meant}`?", Quoted(&name))));
        }
    }
    Ok(())
}

/// A value of the request, and its path for messages.
pub struct Located<'a> {
    pub value: &'a Value,
    path: String,
}

impl<'a> Located<'a> {
    pub fn new(path: &str, value: &'a Value) -> Self {
        Self { value, path: path.to_owned() }
    }

    pub fn get(&self, name: &str) -> Self {
        Self { value: &self.value[name], path: format!("{}.{name}", self.path) }
    }

    /// A null is an empty list.
    pub fn items(&self) -> Result<impl Iterator<Item = Self> + use<'a>> {
        let items = self.value.as_array().map(Vec::as_slice).or(self.value.is_null().then_some(&[]));
        let (items, path) = (items.ok_or_else(|| self.must_be("a list"))?, self.path.clone());
        Ok(items.iter().enumerate().map(move |(index, value)| Self { value, path: format!("{path}[{index}]") }))
    }

    pub fn string(&self) -> Result<&'a str> {
        self.value.as_str().ok_or_else(|| self.must_be("a string"))
    }

    pub fn kind(&self) -> Option<&'a str> {
        self.value["type"].as_str()
    }

    /// A string, or parts of these types, whose texts are joined by newlines.
    pub fn text(&self, kinds: &[&str]) -> Result<String> {
        if let Some(text) = self.value.as_str() {
            return Ok(text.to_owned());
        }
        let parts = self.items().map_err(|_| self.must_be("a string, or a list of parts"))?;
        let texts = parts.map(|part| match part.kind().filter(|kind| kinds.contains(kind)) {
            Some("refusal") => part.get("refusal").string(),
            Some(_) => part.get("text").string(),
            None => Err(part.unsupported("reads only text")),
        });
        Ok(texts.collect::<Result<Vec<_>>>()?.join("\n"))
    }

    pub fn must_be(&self, expected: &str) -> Error {
        Error::invalid(format!("`{}` must be {expected}", self.path))
    }

    /// `limit` ends the sentence "this server".
    pub fn unsupported(&self, limit: &str) -> Error {
        let Some(kind) = self.kind() else { return self.must_be("an object with a `type`") };
        Error::invalid(format!("`{}` has the type {}, and this server {limit}; leave it out", self.path, Quoted(kind)))
    }
}

/// Chat's messages. What the assistant thought, said and called in one turn comes as separate items, and is joined here.
#[derive(Default)]
pub struct History(Vec<Value>);

impl History {
    pub fn say(&mut self, role: &str, text: &str) {
        match role {
            "assistant" => append(&mut self.assistant()["content"], text),
            _ => self.0.push(json!({"role": role, "content": text})),
        }
    }

    pub fn think(&mut self, text: &str) {
        if !text.is_empty() {
            append(&mut self.assistant()["reasoning"], text);
        }
    }

    pub fn call(&mut self, id: &str, name: &str, arguments: &Value) {
        let call = json!({"id": id, "type": "function", "function": {"name": name, "arguments": arguments}});
        match &mut self.assistant()["tool_calls"] {
            Value::Array(calls) => calls.push(call),
            absent => *absent = json!([call]),
        }
    }

    pub fn result(&mut self, id: &str, text: &str) {
        self.0.push(json!({"role": "tool", "tool_call_id": id, "content": text}));
    }

    fn assistant(&mut self) -> &mut Value {
        if self.0.last().is_none_or(|message| message["role"] != "assistant") {
            self.0.push(json!({"role": "assistant"}));
        }
        self.0.last_mut().expect("one was just added")
    }

    /// `source` is what they were made from.
    pub fn into_messages(self, source: &Located) -> Result<Vec<Value>> {
        if self.0.is_empty() { Err(source.must_be("more than empty items")) } else { Ok(self.0) }
    }
}

fn append(text: &mut Value, more: &str) {
    match text {
        Value::String(text) => text.extend(["\n", more]),
        absent => *absent = more.into(),
    }
}

/// Chat's form of a function. `parameters` is the name of the field that holds its schema.
pub fn function_tool(tool: &Located, parameters: &str) -> Result<Value> {
    let (name, schema, strict) = (tool.get("name"), tool.get(parameters), tool.get("strict"));
    if !(1..=MAX_NAME_BYTES).contains(&name.string()?.len()) {
        return Err(name.must_be(&format!("a string of 1 to {MAX_NAME_BYTES} bytes")));
    }
    if !matches!(schema.value, Value::Null | Value::Object(_)) {
        return Err(schema.must_be("a JSON Schema, as an object"));
    }
    if !matches!(strict.value, Value::Null | Value::Bool(_)) {
        return Err(strict.must_be("true or false"));
    }
    let mut function = json!({"name": name.value});
    for (ours, theirs) in [("description", "description"), ("parameters", parameters), ("strict", "strict")] {
        if !tool.value[theirs].is_null() {
            function[ours] = tool.value[theirs].clone();
        }
    }
    Ok(json!({"type": "function", "function": function}))
}
