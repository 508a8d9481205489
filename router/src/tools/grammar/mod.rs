//! The grammar of a whole output, in llguidance's Lark: perhaps a thought, and then an answer or calls.
//!
//! A thought, and free text before a call, are each one lazy lexeme. llguidance reuses the last mask for as long as
//! the lexer's state stays the same, so their tokens cost a few microseconds each.

mod arguments;
mod lark;

use serde_json::{Value, json};

use self::lark::{ANY, Lark, any_of, escape, lexeme, pattern, terminal};
use super::formats::{Arguments, NAME, SKIP, Syntax};
use super::schema::Function;
use super::{Constraint, Expect, Markers, Start};
use crate::error::{Error, Result};

pub const MAX_BYTES: usize = 1 << 20;

/// What the shard is to compile.
#[derive(Clone, Debug)]
pub struct Source {
    pub rules: Rules,
    /// Special tokens of these names are allowed where the rules spell them.
    pub markers: Option<Markers>,
    pub budget: Option<Budget>,
    /// In a list of grammars, the answer's JSON Schema.
    pub answer_schema: Option<Value>,
}

#[derive(Clone, Debug)]
pub enum Rules {
    Schema(Value),
    /// llguidance's list of grammars, of which the first refers to the others.
    List(Value),
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Budget {
    pub tokens: u32,
    /// The request's name for `tokens`.
    pub field: String,
    /// Empty if the prompt has opened the thought.
    pub opener: String,
    pub closer: &'static str,
}

impl Source {
    /// For an output that is read as it is, with no reasoning and no calls.
    pub fn raw(constraint: Constraint) -> Result<Self> {
        if let Constraint::Json(schema) = constraint {
            return Ok(Self::of_schema(schema));
        }
        let mut lark = Lark::default();
        let start = answer(&mut lark, &constraint, None)?;
        Ok(Self { rules: lark.finish(&start)?, markers: None, budget: None, answer_schema: None })
    }

    pub fn of_schema(schema: Value) -> Self {
        Self { rules: Rules::Schema(schema), markers: None, budget: None, answer_schema: None }
    }

    pub fn of(expect: &Expect) -> Result<Self> {
        let (thought, start) = (expect.dialect.thought.thought(), expect.dialect.start);
        let opens = start == Start::Turn && expect.may_think();
        let opener = if opens { thought.opener() } else { String::new() };
        let thinks = opens || start == Start::Thought;
        let budget = expect.thinking_budget.clone().filter(|_| thinks);
        let budget =
            budget.map(|(tokens, field)| Budget { tokens, field, opener: opener.clone(), closer: thought.closer() });
        if let Some(answer) = &expect.answer
            && !thinks
            && expect.functions.is_empty()
            && (thought.channels.is_none() || start == Start::Answer)
        {
            return Self::raw(answer.clone());
        }

        let mut lark = Lark::default();
        let spacing = if expect.is_free() { "*" } else { "{0,2}" };
        let opening = format!(r"[ \t\r\n]{spacing}{}(?s:.*)", escape(&opener));
        let reasoning = format!("{}{}", if opens { &opening } else { "(?s:.*)" }, escape(thought.closer()));
        let mut choices = Vec::new();
        if start != Start::Thought {
            choices.push(after_thought(&mut lark, expect, opens.then_some(&terminal(&opening)))?);
        }
        if thinks {
            let gap = match &thought.channels {
                Some(channels) => lexeme(channels.next),
                None if expect.is_free() => String::new(),
                None => r"/\n{1,2}/?".to_owned(),
            };
            let (reasoning, rest) = (lark.lazy(&terminal(&reasoning)), after_thought(&mut lark, expect, None)?);
            choices.push(format!("{reasoning} {gap} {rest}"));
        }
        let answer_schema = match &expect.answer {
            Some(Constraint::Json(schema)) if !expect.must_call => Some(schema.clone()),
            _ => None,
        };
        Ok(Self { rules: lark.finish(&any_of(choices))?, markers: Some(expect.markers()), budget, answer_schema })
    }
}

/// If a thought could still begin here, `thought` is the terminal for text that begins one.
fn after_thought(lark: &mut Lark, expect: &Expect, thought: Option<&String>) -> Result<String> {
    if expect.is_free() {
        return free_text(lark, expect, thought);
    }
    let mut choices = Vec::new();
    let syntax = expect.call_format().syntax();
    match (&expect.answer, syntax.arguments) {
        _ if expect.functions.is_empty() => {}
        // Both begin with a brace, and the lexer can keep both in play only if both are schemas.
        (Some(Constraint::Json(_)), Arguments::Wrapped { key }) if syntax.open.is_empty() && !expect.must_call => {
            for function in &expect.functions {
                choices.push(lark.schema(wrapped_call(function, key))?);
            }
        }
        _ => {
            let calls = calls(lark, expect, syntax)?;
            choices.push(format!("{} {} {}", lexeme(syntax.open), calls.one, calls.rest));
        }
    }
    if let Some(constraint) = expect.answer.as_ref().filter(|_| !expect.must_call) {
        let channels = expect.dialect.thought.thought().channels.as_ref();
        let header = channels.filter(|_| expect.dialect.start != Start::Answer).map_or("", |it| it.answer[0]);
        choices.push(format!("{} {}", lexeme(header), answer(lark, constraint, thought)?));
    }
    Ok(any_of(choices))
}

fn answer(lark: &mut Lark, constraint: &Constraint, thought: Option<&String>) -> Result<String> {
    Ok(match constraint {
        Constraint::Json(schema) => lark.schema(schema.clone())?,
        Constraint::Grammar(text) => lark.subgrammar("lark_grammar", text.as_str().into())?,
        Constraint::Regex(regex) => lark.terminal(&unless(&terminal(regex), thought)),
        Constraint::Choice(texts) => {
            lark.terminal(&terminal(&texts.iter().map(|text| escape(text)).collect::<Vec<_>>().join("|")))
        }
    })
}

/// Any text, until it opens a call that is guarded.
fn free_text(lark: &mut Lark, expect: &Expect, thought: Option<&String>) -> Result<String> {
    let mut choices = vec![lark.terminal(&unless(ANY, thought))];
    let is_exact =
        |syntax: &&Syntax| expect.guards_calls() && !syntax.open.contains(SKIP) && !syntax.head.contains(SKIP);
    for syntax in expect.call_format().syntaxes().iter().filter(is_exact) {
        let calls = calls(lark, expect, syntax)?;
        if syntax.leading {
            // With no marker, only a function's name tells a call from text.
            for (function, arguments) in expect.functions.iter().zip(&calls.arguments) {
                let head = pattern(&[" ", syntax.open, syntax.head.trim_end()].concat())
                    .replace(NAME, &name_in(syntax, function));
                let space = lexeme(&syntax.head[syntax.head.trim_end().len()..]);
                choices.push(format!("{} {space} {arguments} {}", lark.lazy(&terminal(&head)), calls.rest));
            }
        } else {
            let (marker, space) = syntax.open.split_at(syntax.open.trim_end().len());
            let text = lark.lazy(&unless(&terminal(&format!("(?s:.*){}", pattern(marker))), thought));
            choices.push(format!("{text} {} {} {}", lexeme(space), calls.one, calls.rest));
        }
    }
    Ok(any_of(choices))
}

fn unless(wanted: &str, unwanted: Option<&String>) -> String {
    unwanted.map_or_else(|| wanted.to_owned(), |unwanted| format!("{wanted} & ~{unwanted}"))
}

struct Calls {
    /// For each function, its arguments and the call's tail.
    arguments: Vec<String>,
    one: String,
    /// What follows the first call.
    rest: String,
}

fn calls(lark: &mut Lark, expect: &Expect, syntax: &Syntax) -> Result<Calls> {
    let (mut arguments, mut whole) = (Vec::new(), Vec::new());
    for function in &expect.functions {
        let loose = Function::new(String::new(), json!({"type": "object"}).as_object().cloned(), false);
        let rule = arguments::rule(lark, syntax.arguments, if expect.is_strict(function) { function } else { &loose })?;
        let rest = lark.rule(&format!("{rule} {}", lexeme(syntax.tail)));
        whole.push(format!("{} {rest}", terminal(&pattern(syntax.head).replace(NAME, &name_in(syntax, function)))));
        arguments.push(rest);
    }
    let one = lark.rule(&any_of(whole));
    let more = syntax.between.filter(|_| expect.parallel).map(|between| format!("({} {one})*", lexeme(between)));
    // Some models end with a newline, which must not commit them to another call.
    let is_followed_by_space = syntax.between.is_some_and(|between| {
        between.strip_prefix(syntax.close).is_some_and(|rest| rest.starts_with('\n') && rest.len() > 1)
    });
    let close = lexeme(&[syntax.close, if is_followed_by_space { "\n" } else { "" }].concat());
    Ok(Calls { arguments, one, rest: format!("{} {close}", more.unwrap_or_default()) })
}

/// The regex for a function's name in a call.
fn name_in(syntax: &Syntax, function: &Function) -> String {
    let json = Value::from(function.name.as_str()).to_string();
    escape(if matches!(syntax.arguments, Arguments::Wrapped { .. }) {
        &json[1..json.len() - 1]
    } else {
        &function.name
    })
}

fn wrapped_call(function: &Function, key: &str) -> Value {
    let mut arguments = function.document(&function.schema);
    let definitions = arguments.as_object_mut().and_then(|keywords| keywords.shift_remove("$defs"));
    json!({
        "type": "object",
        "properties": {"name": {"const": function.name}, key: arguments},
        "required": ["name", key],
        "additionalProperties": false,
        "$defs": definitions.unwrap_or_else(|| json!({})),
    })
}

pub fn too_large() -> Error {
    Error::invalid(format!("the JSON Schema or grammar is over the limit of {MAX_BYTES} bytes; make it smaller"))
}
