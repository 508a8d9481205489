//! Takes typed fields out of a JSON object, so that errors name the field and whatever is left over is known.
//!
//! A null is the same as no field at all, since clients send every field that they know. Each `about` argument is
//! the field's description in the OpenAPI document, which is written by watching the parsers take their fields.

mod unknown;

use std::ops::{Bound, RangeBounds, RangeInclusive};

use schemars::JsonSchema;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value, json};

pub use self::unknown::{is_near_miss, looks_like_adapter, refuse_unknown, spelt_alike};
use super::openapi::{Notes, schema_of};
use crate::error::{Error, Result};

pub struct Fields {
    /// Put before a field's name in messages, such as `parameters.`.
    prefix: String,
    values: Map<String, Value>,
    known: Vec<&'static str>,
    /// Those of `known` that had a value.
    given: Vec<&'static str>,
    /// Where the request was translated, the path that its sender has for a field.
    senders_paths: Vec<(&'static str, &'static str)>,
    /// Only while the document is being written.
    notes: Option<Notes>,
}

pub trait FieldType: DeserializeOwned + JsonSchema {
    /// Ends the sentence "this field must be".
    const EXPECTED: &'static str;
}

macro_rules! field_types {
    ($($type:ty: $expected:literal,)*) => {
        $(impl FieldType for $type { const EXPECTED: &'static str = $expected; })*
    };
}

field_types! {
    bool: "true or false",
    f64: "a number",
    i64: "a whole number",
    u32: "a whole number from 0 to 4294967295",
    u64: "a whole number from 0 to 18446744073709551615",
    String: "a string",
    Vec<String>: "a list of strings",
    Vec<u32>: "a list of token ids",
}

impl Fields {
    fn new(prefix: String, values: Map<String, Value>, notes: Option<Notes>) -> Self {
        Self { prefix, values, known: Vec::new(), given: Vec::new(), senders_paths: Vec::new(), notes }
    }

    pub fn of_body(body: Value) -> Result<Self> {
        match body {
            Value::Object(values) => Ok(Self::new(String::new(), values, None)),
            _ => Err(Error::invalid("the body must be a JSON object")),
        }
    }

    pub fn watched_by(self, notes: Notes) -> Self {
        Self { notes: Some(notes), ..self }
    }

    /// Whether the field is there, not null, and not yet taken.
    pub fn has(&self, name: &str) -> bool {
        self.values.get(name).is_some_and(|value| !value.is_null())
    }

    /// Whether it `has` the field, with a value other than the neutral one.
    pub fn asks_for_something(&self, name: &str, neutral: Neutral) -> bool {
        self.has(name) && !neutral.matches(&self.values[name])
    }

    /// Whether the field is there and null. Ask before taking it.
    pub fn is_null(&self, name: &str) -> bool {
        self.values.get(name).is_some_and(Value::is_null)
    }

    /// For a field of some odd shape, which the caller checks. `schema` says what that is.
    pub fn take_value(&mut self, name: &'static str, about: &str, schema: impl FnOnce() -> Value) -> Option<Value> {
        if let Some(notes) = &self.notes {
            notes.field(name, about, schema());
        }
        self.known.push(name);
        let mut value = self.values.get_mut(name).map(Value::take).filter(|value| !value.is_null())?;
        self.given.push(name);
        read_whole_numbers(&mut value);
        Some(value)
    }

    pub fn take<T: FieldType>(&mut self, name: &'static str, about: &str) -> Result<Option<T>> {
        let value = self.take_value(name, about, schema_of::<T>).map(serde_json::from_value).transpose();
        value.map_err(|_| self.must_be(name, T::EXPECTED))
    }

    /// `items` names what the list holds.
    pub fn list<T: DeserializeOwned + JsonSchema>(
        &mut self,
        name: &'static str,
        lengths: RangeInclusive<usize>,
        items: &str,
        about: &str,
    ) -> Result<Option<Vec<T>>> {
        let (least, most) = (lengths.start(), lengths.end());
        let schema = || json!({"type": "array", "items": schema_of::<T>(), "minItems": least, "maxItems": most});
        let Some(value) = self.take_value(name, about, schema) else { return Ok(None) };
        let fits = value.as_array().is_some_and(|list| lengths.contains(&list.len()));
        let list = fits.then(|| serde_json::from_value(value).ok()).flatten();
        list.map(Some).ok_or_else(|| self.must_be(name, &format!("a list of {least} to {most} {items}")))
    }

    pub fn require<T: FieldType>(&mut self, name: &'static str, about: &str) -> Result<T> {
        let value = self.take(name, about)?;
        self.required(name, value, T::EXPECTED)
    }

    /// Insists on a field that has just been taken.
    pub fn required<T>(&self, name: &str, taken: Option<T>, expected: &str) -> Result<T> {
        if let Some(notes) = &self.notes {
            notes.require(name);
        }
        taken.ok_or_else(|| self.must_be(name, expected))
    }

    /// False if absent.
    pub fn flag(&mut self, name: &'static str, about: &str) -> Result<bool> {
        Ok(self.take(name, about)?.unwrap_or(false))
    }

    /// A number that is at least one.
    pub fn count(&mut self, name: &'static str, about: &str) -> Result<Option<u32>> {
        self.whole(name, 1..=u32::MAX, about)
    }

    pub fn whole(&mut self, name: &'static str, range: RangeInclusive<u32>, about: &str) -> Result<Option<u32>> {
        let (least, most) = (range.start(), range.end());
        let schema = || json!({"type": "integer", "minimum": least, "maximum": most});
        let Some(value) = self.take_value(name, about, schema) else { return Ok(None) };
        let number = value.as_u64().and_then(|number| number.try_into().ok()).filter(|number| range.contains(number));
        number.map(Some).ok_or_else(|| self.must_be(name, &format!("a whole number from {least} to {most}")))
    }

    pub fn number(&mut self, name: &'static str, range: impl RangeBounds<f64>, about: &str) -> Result<Option<f64>> {
        let schema = || {
            let mut schema = json!({"type": "number"});
            limits(&range).for_each(|(keyword, _, limit)| schema[keyword] = limit.into());
            schema
        };
        let Some(value) = self.take_value(name, about, schema) else { return Ok(None) };
        value.as_f64().filter(|number| range.contains(number)).map(Some).ok_or_else(|| {
            let limits: Vec<_> = limits(&range).map(|(_, words, limit)| format!(" {words} {limit}")).collect();
            self.must_be(name, &format!("a number{}", limits.join(" and")))
        })
    }

    /// A nested object, which is empty if absent.
    pub fn object(&mut self, name: &'static str, about: &str) -> Result<Self> {
        let values = match self.take_value(name, about, || json!({"type": "object"})) {
            Some(Value::Object(values)) => values,
            Some(_) => return Err(self.must_be(name, "an object")),
            None => Map::new(),
        };
        let notes = self.notes.as_ref().map(|notes| notes.inside(name));
        Ok(Self::new(format!("{}.", self.path_of(name)), values, notes))
    }

    /// Refuses each of these fields unless it has the value that would change nothing.
    pub fn refuse_unsupported(&mut self, fields: &[(&'static str, Neutral)]) -> Result<()> {
        for &(name, neutral) in fields {
            let about = "Not supported: refused, unless its value asks for nothing.";
            if self.take_value(name, about, || neutral.schema()).is_some_and(|value| !neutral.matches(&value)) {
                let prefix = &self.prefix;
                return Err(Error::invalid(format!("`{prefix}{name}` is not supported by this server; leave it out")));
            }
        }
        Ok(())
    }

    /// The names that nothing has taken.
    pub fn unknown(&self) -> impl Iterator<Item = &str> {
        self.values.iter().filter(|(_, value)| !value.is_null()).map(|(name, _)| name.as_str())
    }

    /// The names that parsers have asked for.
    pub fn known(&self) -> impl Iterator<Item = &'static str> {
        self.known.iter().copied()
    }

    /// Whether a field that has been taken had a value.
    pub fn was_given(&self, name: &str) -> bool {
        self.given.contains(&name)
    }

    /// For a second parser: the fields that nothing has taken, and `more`. The first parser's names stay known.
    /// `paths` pairs names of the second with the first's, which messages use unless the request has the second's.
    pub fn passed_on(mut self, more: Map<String, Value>, mut paths: Vec<(&'static str, &'static str)>) -> Self {
        paths.retain(|(name, _)| !self.has(name));
        self.values.extend(more);
        Self { senders_paths: paths, notes: None, ..self }
    }

    /// What a message calls the field.
    pub fn path_of(&self, name: &str) -> String {
        let senders = self.senders_paths.iter().find(|(ours, _)| *ours == name);
        format!("{}{}", self.prefix, senders.map_or(name, |(_, path)| path))
    }

    pub fn must_be(&self, name: &str, expected: &str) -> Error {
        Error::invalid(format!("`{}` must be {expected}", self.path_of(name)))
    }
}

/// Makes `8.0` the whole number 8, as JSON Schema does. Objects are left alone: a template must see its floats as sent.
fn read_whole_numbers(value: &mut Value) {
    // Beyond this, a float may not be the number that was written.
    const MAX_EXACT: f64 = (1u64 << 53) as f64;
    match value {
        Value::Array(items) => items.iter_mut().for_each(read_whole_numbers),
        Value::Number(number) if number.is_f64() => {
            if let Some(whole) = number.as_f64().filter(|it| it.fract() == 0.0 && it.abs() < MAX_EXACT) {
                *value = (whole as i64).into();
            }
        }
        _ => {}
    }
}

/// Each end of a range: its keyword in JSON Schema, its words in a message, and its value.
fn limits(range: &impl RangeBounds<f64>) -> impl Iterator<Item = (&'static str, &'static str, f64)> {
    let lower = match range.start_bound() {
        Bound::Included(&limit) => Some(("minimum", "of at least", limit)),
        Bound::Excluded(&limit) => Some(("exclusiveMinimum", "above", limit)),
        Bound::Unbounded => None,
    };
    let upper = match range.end_bound() {
        Bound::Included(&limit) => Some(("maximum", "at most", limit)),
        Bound::Excluded(&limit) => Some(("exclusiveMaximum", "below", limit)),
        Bound::Unbounded => None,
    };
    lower.into_iter().chain(upper)
}

/// The value of an unsupported field that asks for nothing.
#[derive(Clone, Copy)]
pub enum Neutral {
    Absent,
    Bool(bool),
    Number(f64),
    AtMost(f64),
    Word(&'static str),
    /// `""`, `[]` or `{}`.
    Empty,
}

impl Neutral {
    fn matches(self, value: &Value) -> bool {
        match self {
            Self::Absent => false,
            Self::Bool(neutral) => *value == neutral,
            Self::Number(neutral) => *value == neutral,
            Self::AtMost(most) => value.as_f64().is_some_and(|number| number <= most),
            Self::Word(neutral) => *value == neutral,
            Self::Empty => {
                *value == ""
                    || value.as_array().is_some_and(Vec::is_empty)
                    || value.as_object().is_some_and(Map::is_empty)
            }
        }
    }

    fn schema(self) -> Value {
        match self {
            Self::Absent => json!({"enum": []}),
            Self::Bool(neutral) => json!({"enum": [neutral]}),
            Self::Number(neutral) => json!({"enum": [neutral]}),
            Self::AtMost(most) => json!({"type": "number", "maximum": most}),
            Self::Word(neutral) => json!({"enum": [neutral]}),
            Self::Empty => json!({"enum": ["", [], {}]}),
        }
    }
}
