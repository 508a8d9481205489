//! The grammar of a call's arguments.
//!
//! llguidance compiles JSON Schema only to JSON. Where a format writes values otherwise, their structure, types,
//! choices, lengths and simple patterns are built here, and each value that is JSON goes to llguidance. The finished
//! arguments are checked against the whole schema.

use std::collections::{BTreeSet, HashMap};

use serde_json::Value;

use super::lark::{Lark, any_of, escape, lexeme, pattern, terminal};
use crate::error::Result;
use crate::tools::formats::{Arguments, GEMMA_QUOTE, KEY};
use crate::tools::schema::{ANYTHING, Function, TYPES, allows, listed_values, required};
use crate::tools::writer::gemma_value;

/// For a key that the schema does not name. It has no character at which the parser would end a key in some format.
const ANY_KEY: &str = r#"[^\s\x00-\x1F"'(),:<=>\[\]{}][^\x00-\x1F"(),:<=>\[\]{}]{0,63}"#;
const DATE: &str = r"\d{4}-(0[1-9]|1[0-2])-(0[1-9]|[12]\d|3[01])";
const TIME: &str = r"([01]\d|2[0-3]):[0-5]\d:[0-5]\d(\.\d+)?(Z|[+-]([01]\d|2[0-3]):[0-5]\d)";
const DAYS: &str = r"(\d+Y(\d+M)?(\d+D)?|\d+M(\d+D)?|\d+D)";
const HOURS: &str = r"T(\d+H(\d+M)?(\d+S)?|\d+M(\d+S)?|\d+S)";
const NUMBER_KEYWORDS: [&str; 5] = ["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"];

pub fn rule(lark: &mut Lark, form: Arguments, function: &Function) -> Result<String> {
    if matches!(form, Arguments::Json | Arguments::Wrapped { .. }) {
        return lark.schema(function.schema.clone());
    }
    let mut builder = Builder { lark, form, function, names: HashMap::new(), undefined: Vec::new() };
    let objects = function.choices(&function.schema).into_iter().map(|object| builder.members(object));
    let rule = any_of(objects.collect::<Result<_>>()?);
    while let Some((name, schema)) = builder.undefined.pop() {
        let body = builder.gemma_value(schema)?;
        builder.lark.define(&name, &body);
    }
    Ok(rule)
}

struct Builder<'a> {
    lark: &'a mut Lark,
    form: Arguments,
    function: &'a Function,
    /// The rule for each of Gemma's values, by the address of its schema. They wait in `undefined`, so that a chain of
    /// references takes no stack.
    names: HashMap<*const Value, String>,
    undefined: Vec<(String, &'a Value)>,
}

impl<'a> Builder<'a> {
    /// An object's members, without its brackets.
    fn members(&mut self, object: &'a Value) -> Result<String> {
        let needed: BTreeSet<_> = object.as_object().into_iter().flat_map(required).collect();
        let other = object.get("additionalProperties").unwrap_or(&ANYTHING);
        let listed = object["properties"].as_object().into_iter().flatten().map(|(key, schema)| (key.as_str(), schema));
        let unlisted = needed.iter().filter(|&&key| object["properties"].get(key).is_none()).map(|&key| (key, other));
        let mut members: Vec<_> = listed.chain(unlisted).filter(|(_, schema)| **schema != false).collect();
        if self.form == Arguments::Gemma {
            members.sort_by_key(|(key, _)| key.to_lowercase());
        }
        let comma = match self.form {
            Arguments::Tags { .. } => String::new(),
            Arguments::Gemma => lexeme(","),
            _ => lexeme(", "),
        };
        if members.is_empty() && *other != false {
            let member = self.member(ANY_KEY, other)?;
            return Ok(self.lark.rule(&format!("({member} ({comma} {member})*)?")));
        }
        // From the last member back: the rule for at least one of those from here on, and whether all are optional.
        let (mut later, mut all_optional) = (None::<String>, true);
        for (key, schema) in members.into_iter().rev() {
            let (member, is_optional) = (self.member(&escape(key), schema)?, !needed.contains(&key));
            let mut body = member;
            if let Some(later) = &later {
                body += &format!(" ({comma} {later}){}", if all_optional { "?" } else { "" });
                body += &if is_optional { format!(" | {later}") } else { String::new() };
            }
            (later, all_optional) = (Some(self.lark.rule(&body)), all_optional && is_optional);
        }
        Ok(self.lark.rule(&later.map(|first| first + if all_optional { "?" } else { "" }).unwrap_or_default()))
    }

    /// `key` is a regex.
    fn member(&mut self, key: &str, schema: &'a Value) -> Result<String> {
        self.lark.check_size()?;
        let (before, value) = match self.form {
            Arguments::Tags { open, padding, close } => {
                (pattern(open).replace(KEY, key), self.bare_value(schema, padding, close)?)
            }
            Arguments::Gemma => (format!("{key}:"), self.later(schema)),
            _ => (format!("{key}="), self.python_value(schema)?),
        };
        Ok(format!("{} {value}", terminal(&before)))
    }

    fn json(&mut self, schema: &Value) -> Result<String> {
        self.lark.schema(self.function.document(schema))
    }

    /// JSON is also Python, but for three words.
    fn python_value(&mut self, schema: &Value) -> Result<String> {
        let mut choices = vec![self.json(schema)?];
        choices.extend(self.python_words(schema).into_iter().map(terminal));
        Ok(any_of(choices))
    }

    fn python_words(&self, schema: &Value) -> Vec<&'static str> {
        let choices = self.function.choices(schema);
        let words =
            [("True", "boolean", Value::Bool(true)), ("False", "boolean", false.into()), ("None", "null", Value::Null)];
        let is_allowed = |kind, value: &Value| {
            choices.iter().any(|choice| listed_values(choice).map_or(allows(choice, kind), |all| all.contains(value)))
        };
        words.into_iter().filter(|(_, kind, value)| is_allowed(kind, value)).map(|(word, ..)| word).collect()
    }

    /// A value of `Arguments::Tags`, and its closing tag.
    fn bare_value(&mut self, schema: &Value, padding: &str, close: &str) -> Result<String> {
        let (choices, close) = (self.function.choices(schema), escape(close));
        if !choices.iter().any(|choice| allows(choice, "string")) {
            let before = if padding.is_empty() { String::new() } else { terminal(padding) };
            return Ok(format!(
                "{before} {} {}",
                self.python_value(schema)?,
                terminal(&format!("({padding})?{close}"))
            ));
        }
        // Text runs to the closing tag, so all of its choices must be one lexeme.
        let bare = |value: &Value| escape(&value.as_str().map_or_else(|| value.to_string(), str::to_owned));
        let exact = |choice: &&Value| match listed_values(choice) {
            Some(values) => Some(terminal(&values.iter().map(bare).collect::<Vec<_>>().join("|"))),
            None if choice["type"] == "null" => Some(terminal("null|None")),
            None if choice["type"] == "string" => restricted_text(choice),
            None => None,
        };
        let body = match choices.iter().map(exact).collect::<Option<Vec<_>>>() {
            Some(texts) => format!("{} {} {}", terminal(padding), any_of(texts), terminal(&[padding, &close].concat())),
            None => terminal(&format!("(?s:.*){close}")),
        };
        Ok(self.lark.lazy(&body))
    }

    fn later(&mut self, schema: &'a Value) -> String {
        let name = self.names.entry(schema).or_insert_with(|| {
            let name = self.lark.declare();
            self.undefined.push((name.clone(), schema));
            name
        });
        name.clone()
    }

    fn gemma_value(&mut self, schema: &'a Value) -> Result<String> {
        let (mut forms, quote) = (Vec::new(), terminal(&escape(GEMMA_QUOTE)));
        for choice in self.function.choices(schema) {
            self.lark.check_size()?;
            if let Some(values) = listed_values(choice) {
                forms.extend(values.iter().map(|value| terminal(&escape(&gemma_value(value)))));
                continue;
            }
            for kind in TYPES.into_iter().filter(|kind| allows(choice, kind)) {
                forms.push(match kind {
                    "string" => {
                        let text = restricted_text(choice).unwrap_or_else(|| terminal("(?s:.*)"));
                        let no_quote = terminal(&format!("(?s:.*){}(?s:.*)", escape(GEMMA_QUOTE)));
                        self.lark.lazy(&format!("{quote} ({text} & ~{no_quote}) {quote}"))
                    }
                    "boolean" => terminal("true|false"),
                    "null" => terminal("null|None"),
                    "array" => self.gemma_array(choice),
                    "object" => format!("\"{{\" {} \"}}\"", self.members(choice)?),
                    _ => {
                        let bounds = NUMBER_KEYWORDS.iter().filter_map(|&name| Some((name, choice.get(name)?.clone())));
                        self.lark.schema(bounds.chain([("type", kind.into())]).collect())?
                    }
                });
            }
        }
        Ok(any_of(forms))
    }

    fn gemma_array(&mut self, array: &'a Value) -> String {
        if let Some(items) = array["prefixItems"].as_array() {
            let items: Vec<_> = items.iter().map(|item| self.later(item)).collect();
            return format!("\"[\" {} \"]\"", items.join(" \",\" "));
        }
        let item = self.later(array.get("items").unwrap_or(&ANYTHING));
        let (least, most) = (whole(&array["minItems"]).unwrap_or(0), whole(&array["maxItems"]));
        let more = match most {
            Some(0) => return "\"[\" \"]\"".to_owned(),
            Some(1) => String::new(),
            _ => format!("(\",\" {item}){{{},{}}}", least.saturating_sub(1), count(most.map(|most| most - 1))),
        };
        format!("\"[\" ({item} {more}){} \"]\"", if least == 0 { "?" } else { "" })
    }
}

/// The terminal for a string's text, if its schema has a length, a format or a pattern that a lexer can follow.
fn restricted_text(schema: &Value) -> Option<String> {
    let (least, most) = (whole(&schema["minLength"]), whole(&schema["maxLength"]));
    let length = least.or(most).map(|_| format!("(?s:.{{{},{}}})", least.unwrap_or(0), count(most)));
    let is_plain = |regex: &&str| !["(?=", "(?!", "(?<", r"\b", r"\1"].iter().any(|feature| regex.contains(feature));
    let anchored = schema["pattern"].as_str().filter(is_plain).and_then(|it| it.strip_prefix('^')?.strip_suffix('$'));
    let format = schema["format"].as_str().and_then(format_regex);
    let all: Vec<_> = [length.as_deref(), anchored, format.as_deref()].into_iter().flatten().map(terminal).collect();
    (!all.is_empty()).then(|| format!("({})", all.join(" & ")))
}

/// The formats that a model would not keep to by itself. The others are left to the check of the finished call.
fn format_regex(format: &str) -> Option<String> {
    Some(match format {
        "date" => DATE.to_owned(),
        "time" => TIME.to_owned(),
        "date-time" => format!("{DATE}T{TIME}"),
        "duration" => format!(r"P(\d+W|{DAYS}({HOURS})?|{HOURS})"),
        "uuid" => "[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}".to_owned(),
        _ => {
            let version = format.strip_prefix("uuid").filter(|digit| matches!(digit.as_bytes(), [b'1'..=b'8']))?;
            ["[0-9a-f]{8}-[0-9a-f]{4}-", version, "[0-9a-f]{3}-[89ab][0-9a-f]{3}-[0-9a-f]{12}"].concat()
        }
    })
}

/// A count in a schema may be written as `8.0`.
fn whole(count: &Value) -> Option<u64> {
    count.as_f64().map(|count| count as u64)
}

fn count(limit: Option<u64>) -> String {
    limit.map(|limit| limit.to_string()).unwrap_or_default()
}
