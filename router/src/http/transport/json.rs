//! Parses a body as JSON, within limits that are applied while the tree is built and not after.

use std::cell::Cell;
use std::fmt;

use serde::de::{self, DeserializeSeed, Deserializer, MapAccess, SeqAccess, Visitor};
use serde_json::{Map, Value};

use crate::error::{Error, Kind, Quoted, Result};

const MAX_DEPTH: usize = 64;
/// Lists, objects and fields together. A tiny object takes 80 times its text, so a body of them would take gigabytes.
const MAX_NODES: usize = 100_000;
/// Room for a body full of token ids of three digits.
const MAX_ITEMS: usize = 1 << 22;
/// In one list: a prompt for a context of a million tokens. A longer one is refused before the rest is read.
const MAX_LIST_ITEMS: usize = 1 << 20;

/// Also gives the memory that the tree takes, beside its strings.
pub fn parse(bytes: &[u8]) -> Result<(Value, usize)> {
    // Some Windows tools start a file with a byte-order mark.
    let mut parser = serde_json::Deserializer::from_slice(bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes));
    let (nodes, items) = (&Cell::new(0), &Cell::new(0));
    let value = Builder { depth: 0, nodes, items }.deserialize(&mut parser);
    let memory = (4 * nodes.get() + items.get()) * size_of::<Value>();
    value.and_then(|value| parser.end().map(|()| (value, memory))).map_err(|error| {
        let verdict = if error.is_data() { "is refused" } else { "is not valid JSON" };
        Error::new(Kind::Malformed, format!("the body {verdict}: {error}"))
    })
}

#[derive(Clone, Copy)]
struct Builder<'a> {
    depth: usize,
    nodes: &'a Cell<usize>,
    items: &'a Cell<usize>,
}

impl Builder<'_> {
    fn count_node<E: de::Error>(self) -> Result<(), E> {
        self.nodes.set(self.nodes.get() + 1);
        if self.nodes.get() > MAX_NODES {
            return Err(E::custom(format!("it passes the limit of {MAX_NODES} lists, objects and fields")));
        }
        Ok(())
    }

    /// The builder for what is inside a list or an object.
    fn enter<E: de::Error>(self) -> Result<Self, E> {
        self.count_node()?;
        if self.depth == MAX_DEPTH {
            return Err(E::custom(format!("it is nested beyond the depth limit of {MAX_DEPTH}")));
        }
        Ok(Self { depth: self.depth + 1, ..self })
    }
}

impl<'de> DeserializeSeed<'de> for Builder<'_> {
    type Value = Value;

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<Value, D::Error> {
        deserializer.deserialize_any(self)
    }
}

macro_rules! visit_scalars {
    ($($method:ident: $type:ty),*) => {
        $(fn $method<E>(self, value: $type) -> Result<Value, E> { Ok(value.into()) })*
    };
}

impl<'de> Visitor<'de> for Builder<'_> {
    type Value = Value;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("JSON")
    }

    visit_scalars!(visit_bool: bool, visit_i64: i64, visit_u64: u64, visit_f64: f64, visit_str: &str);

    fn visit_unit<E>(self) -> Result<Value, E> {
        Ok(Value::Null)
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut list: A) -> Result<Value, A::Error> {
        let inner = self.enter()?;
        let mut items = Vec::new();
        while let Some(item) = list.next_element_seed(inner)? {
            self.items.set(self.items.get() + 1);
            if self.items.get() > MAX_ITEMS {
                return Err(de::Error::custom(format!("its lists pass the limit of {MAX_ITEMS} items")));
            }
            if items.len() == MAX_LIST_ITEMS {
                return Err(de::Error::custom(format!("a list passes the limit of {MAX_LIST_ITEMS} items")));
            }
            items.push(item);
        }
        Ok(items.into())
    }

    fn visit_map<A: MapAccess<'de>>(self, mut object: A) -> Result<Value, A::Error> {
        let inner = self.enter()?;
        let mut fields = Map::new();
        while let Some(name) = object.next_key::<String>()? {
            self.count_node()?;
            // Keeping only the last would drop an adapter named in the first, and the base model would answer.
            if fields.contains_key(&name) {
                return Err(de::Error::custom(format!("the field {} is given twice", Quoted(&name))));
            }
            fields.insert(name, object.next_value_seed(inner)?);
        }
        Ok(fields.into())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_body_within_the_limits_reads_as_the_library_reads_it() {
        let deepest = "[".repeat(MAX_DEPTH) + &"]".repeat(MAX_DEPTH);
        let token_ids = format!("[{}0]", "0,".repeat(MAX_NODES));
        let mixed = r#"{"a": [null, true, -1, 18446744073709551615, 1e-3, "\u00e9\n"], "b": {"a": {}}}"#;
        for text in [&deepest, &token_ids, mixed] {
            assert_eq!(parse(text.as_bytes()).unwrap().0, serde_json::from_str::<Value>(text).unwrap());
        }
    }
}
