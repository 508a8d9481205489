//! Reasoning and tool calls: how each family writes them, the parser that reads them, and the grammars that force them.

pub mod formats;
pub mod grammar;
mod parser;
pub mod schema;
#[cfg(test)]
mod tests;
mod writer;

use std::sync::Arc;

use serde::{Deserialize, Serialize};

pub use self::formats::{CallFormat, Markers, ThoughtFormat};
pub use self::parser::{Fragment, Parser};
use self::schema::Function;
pub use self::writer::write_calls;

/// What a prompt says about the output that follows it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Dialect {
    /// `None` if the template writes calls in a format that is not described here.
    pub calls: Option<CallFormat>,
    pub thought: ThoughtFormat,
    pub start: Start,
    /// Whether a grammar for the answer must let a thought come first.
    pub may_think: bool,
}

/// Where the prompt leaves off.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub enum Start {
    /// At the start of the assistant's turn, or after a thought that the template closed.
    #[default]
    Turn,
    Thought,
    /// In the middle of an answer.
    Answer,
}

/// The form that a request demands of the answer's text.
#[derive(Clone, Debug)]
pub enum Constraint {
    Json(serde_json::Value),
    Regex(String),
    Choice(Vec<String>),
    /// In Lark or GBNF.
    Grammar(String),
}

/// What a request allows its output to hold.
#[derive(Clone, Debug, Default)]
pub struct Expect {
    pub dialect: Dialect,
    /// Those that may be called.
    pub functions: Vec<Arc<Function>>,
    /// The prompt shows other functions too, which a grammar must keep the model from calling.
    pub is_subset: bool,
    pub must_call: bool,
    pub parallel: bool,
    pub answer: Option<Constraint>,
    /// The most tokens in a thought, and the request's name for that.
    pub thinking_budget: Option<(u32, String)>,
}

impl Expect {
    pub fn markers(&self) -> Markers {
        Markers { thought: self.dialect.thought, calls: (!self.functions.is_empty()).then(|| self.call_format()) }
    }

    /// Whether a call's arguments are promised to obey this function's schema.
    pub fn is_strict(&self, function: &Function) -> bool {
        function.strict || !self.is_free()
    }

    pub fn needs_grammar(&self) -> bool {
        let has_budget = self.thinking_budget.is_some() && self.dialect.start != Start::Answer;
        !self.is_free() || self.guards_calls() || has_budget
    }

    fn call_format(&self) -> CallFormat {
        self.dialect.calls.unwrap_or_default()
    }

    /// Whether the answer may be any text.
    fn is_free(&self) -> bool {
        !self.must_call && self.answer.is_none()
    }

    /// Whether a grammar takes over where free text opens a call.
    fn guards_calls(&self) -> bool {
        (self.is_subset && !self.functions.is_empty()) || self.functions.iter().any(|function| function.strict)
    }

    /// An adapter may have learnt to think though its template shows no sign of it, so free text always may.
    fn may_think(&self) -> bool {
        self.dialect.may_think || self.is_free()
    }
}
