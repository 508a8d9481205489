//! Writes Lark. Each method adds a definition and gives the name by which others refer to it.

use std::collections::HashMap;
use std::fmt::Write;

use serde_json::{Value, json};

use super::{MAX_BYTES, Rules, too_large};
use crate::error::Result;

pub const ANY: &str = "/(?s:.*)/";
/// Enough for the ways in which models space their markers, and too few to pad with.
const WHITESPACE: &str = r"[ \n]{0,2}";

/// Each reference copies its whole schema, so this bounds the work where many arguments have the same one.
const MAX_OFFERED_BYTES: usize = 16 * MAX_BYTES;

#[derive(Default)]
pub struct Lark {
    text: String,
    count: usize,
    subgrammars: Vec<Value>,
    /// Of `subgrammars`, by their JSON.
    names: HashMap<String, String>,
    subgrammar_bytes: usize,
    /// With the subgrammars that turned out to be repeats.
    offered_bytes: usize,
}

impl Lark {
    /// A rule that is to be defined later, so that it may be recursive.
    pub fn declare(&mut self) -> String {
        self.count += 1;
        format!("r{}", self.count)
    }

    pub fn define(&mut self, name: &str, body: &str) {
        let _ = writeln!(self.text, "{name}: {}", if body.trim().is_empty() { "\"\"" } else { body });
    }

    pub fn rule(&mut self, body: &str) -> String {
        let name = self.declare();
        self.define(&name, body);
        name
    }

    pub fn terminal(&mut self, body: &str) -> String {
        let name = self.declare().to_uppercase();
        self.define(&name, body);
        name
    }

    /// A lexeme that ends as soon as it can.
    pub fn lazy(&mut self, body: &str) -> String {
        let (terminal, name) = (self.terminal(body), self.declare());
        self.define(&format!("{name}[lazy]"), &terminal);
        name
    }

    pub fn schema(&mut self, schema: Value) -> Result<String> {
        self.subgrammar("json_schema", schema)
    }

    /// A grammar of its own.
    pub fn subgrammar(&mut self, kind: &str, source: Value) -> Result<String> {
        let key = source.to_string();
        self.offered_bytes += key.len();
        if let Some(name) = self.names.get(&key).filter(|_| self.offered_bytes <= MAX_OFFERED_BYTES) {
            return Ok(name.clone());
        }
        self.subgrammar_bytes += key.len();
        self.check_size()?;
        let name = format!("sub{}", self.subgrammars.len());
        self.subgrammars.push(json!({"name": name, kind: source}));
        let rule = self.rule(&format!("@{name}"));
        self.names.insert(key, rule.clone());
        Ok(rule)
    }

    pub fn check_size(&self) -> Result<()> {
        if self.text.len() + self.subgrammar_bytes > MAX_BYTES || self.offered_bytes > MAX_OFFERED_BYTES {
            Err(too_large())
        } else {
            Ok(())
        }
    }

    pub fn finish(mut self, start: &str) -> Result<Rules> {
        self.define("start", start);
        self.check_size()?;
        self.subgrammars.insert(0, json!({"lark_grammar": self.text}));
        Ok(Rules::List(json!({"grammars": self.subgrammars})))
    }
}

pub fn any_of(choices: Vec<String>) -> String {
    format!("({})", choices.join(" | "))
}

/// The regex for exactly this text.
pub fn escape(text: &str) -> String {
    let mut regex = String::new();
    for letter in text.chars() {
        if r"\.+*?()|[]{}^$#&-~".contains(letter) {
            regex.push('\\');
        }
        regex.push(letter);
    }
    regex
}

/// The regex for a pattern of `formats`, with `NAME` and `KEY` left in it.
pub fn pattern(pattern: &str) -> String {
    let words: Vec<_> = pattern.split(char::is_whitespace).map(escape).collect();
    words.join(WHITESPACE).replace(&WHITESPACE.repeat(2), WHITESPACE)
}

/// A pattern of `formats` as part of a rule.
pub fn lexeme(text: &str) -> String {
    match text.trim() {
        _ if text.is_empty() => String::new(),
        "" => r"/[ \n]{1,2}/?".to_owned(),
        _ => terminal(&pattern(text)),
    }
}

/// A regex between slashes. `\d` and `\w` are ASCII, as in JSON Schema, since no one who asks for digits means others.
pub fn terminal(regex: &str) -> String {
    let (mut written, mut letters) = ("/".to_owned(), regex.chars());
    while let Some(letter) = letters.next() {
        let escaped = (letter == '\\').then(|| letters.next()).flatten();
        match (escaped.unwrap_or(letter), escaped.is_some()) {
            ('d', true) => written += "[0-9]",
            ('w', true) => written += "[0-9A-Za-z_]",
            (letter, _) if letter == '/' || letter < ' ' => drop(write!(written, r"\x{:02X}", u32::from(letter))),
            (letter, true) => written.extend(['\\', letter]),
            // A last backslash must stay an error in the regex, and not take the closing slash.
            ('\\', false) => written += r"\x",
            (letter, false) => written.push(letter),
        }
    }
    written + if regex.is_empty() { "()/" } else { "/" }
}
