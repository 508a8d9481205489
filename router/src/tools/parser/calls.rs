//! Reads calls.
//!
//! What may be a call is held back until it has named a known function and its first argument. If it fails before
//! that, it is text. From then on it is a call, and its arguments go out as they come.

use std::sync::Arc;

use serde::de::IgnoredAny;

use super::{Fragment, Reader};
use crate::tools::formats::{Arguments, Syntax};
use crate::tools::schema::Function;

/// The call that is being read.
#[derive(Default)]
pub struct Call {
    pub function: Option<Arc<Function>>,
    /// Its arguments, until it is certain.
    held: String,
    is_certain: bool,
}

impl Reader {
    /// Reads a group of calls, if one comes next. Syntaxes with no marker of their own count only if `leading`.
    pub(super) async fn calls(&mut self, leading: bool) -> bool {
        if self.syntaxes.is_empty() {
            return false;
        }
        let start = self.input.at;
        let after_call = self.after_call;
        self.input.take_while(|letter| letter.is_whitespace() || (after_call && ";,".contains(letter))).await;
        let here = self.input.at;
        let next = self.input.peek().await;
        let may_open = |syntax: &&Syntax| if syntax.leading { leading } else { syntax.open.chars().next() == next };
        let candidates: Vec<_> = self.syntaxes.iter().copied().filter(may_open).collect();
        for syntax in candidates {
            if self.input.eat(syntax.open).await && self.one_call(syntax).await {
                self.more_calls(syntax).await;
                return true;
            }
            self.input.at = here;
        }
        self.input.at = start;
        false
    }

    async fn more_calls(&mut self, syntax: &'static Syntax) {
        self.after_call = true;
        while let Some(between) = syntax.between.filter(|_| self.expect.parallel) {
            let start = self.input.at;
            if !(self.input.eat(between).await && self.one_call(syntax).await) {
                self.input.at = start;
                break;
            }
        }
        // Models leave out what closes a group, or some of it.
        let _ = self.input.eat(syntax.close).await
            || self.input.eat(syntax.close.get(..1).filter(|&first| first == "]").unwrap_or("")).await;
        self.done = !self.expect.parallel;
        // They also leave out the marker that opens their format's group, and still write the one that closes it.
        if !self.done {
            self.input.eat(self.expect.call_format().syntax().close.trim_start_matches(']')).await;
        }
    }

    /// False if nothing was given out.
    async fn one_call(&mut self, syntax: &'static Syntax) -> bool {
        self.call = Call::default();
        let is_whole = self.head_and_arguments(syntax).await.is_some();
        if is_whole || (!self.call.held.is_empty() && self.input.peek().await.is_none()) {
            self.commit();
        }
        if is_whole {
            self.input.emit(Fragment::CallEnd);
        }
        self.call.is_certain
    }

    async fn head_and_arguments(&mut self, syntax: &'static Syntax) -> Option<()> {
        if let Arguments::Wrapped { .. } = syntax.arguments {
            return self.wrapped(syntax).await;
        }
        let name = self.input.capture(syntax.head).await?;
        self.call.function = Some(self.function(&name)?);
        match syntax.arguments {
            Arguments::Python => self.members(syntax.tail, '=', 0).await,
            Arguments::Gemma => self.members(syntax.tail, ':', 0).await,
            Arguments::Tags { open, padding, close } => self.tags(open, padding, close, syntax.tail).await,
            Arguments::Json | Arguments::Wrapped { .. } => {
                self.input.eat(" {").await.then_some(())?;
                self.members("}", ':', 0).await
            }
        }
    }

    /// An object with the name and the arguments. Arguments that come before the name have to wait for it.
    async fn wrapped(&mut self, syntax: &Syntax) -> Option<()> {
        self.input.eat(" {").await.then_some(())?;
        let mut function = None;
        loop {
            match self.input.capture(" \"KEY\" : ").await?.as_str() {
                "name" => {
                    let name = self.json_string().await?;
                    function = Some(self.function(&name)?);
                }
                "type" | "id" => drop(self.json_string().await?),
                "arguments" | "parameters" if self.call.held.is_empty() => {
                    self.call.function = function.clone();
                    if self.input.literal("{").await {
                        self.members("}", ':', 0).await?;
                    } else {
                        // Some models put the object inside a string, as OpenAI's API does.
                        let text = self.json_string().await?;
                        (text.starts_with('{') && serde_json::from_str::<IgnoredAny>(&text).is_ok()).then_some(())?;
                        self.write(&text);
                    }
                    if function.is_some() {
                        while self.input.eat(" , \"KEY\" : \"…\"").await {}
                        self.input.eat(" }").await;
                        return Some(());
                    }
                }
                _ => return None,
            }
            if !self.input.eat(" ,").await {
                break;
            }
        }
        self.input.eat(" }").await.then_some(())?;
        // With no marker before it, an object that has only a name is an answer.
        if self.call.held.is_empty() {
            (!syntax.leading).then(|| self.write("{}"))?;
        }
        self.call.function = Some(function?);
        Some(())
    }

    async fn json_string(&mut self) -> Option<String> {
        let start = self.input.at;
        self.input.literal("\"").await.then_some(())?;
        loop {
            match self.input.next().await.filter(|&letter| letter >= ' ')? {
                '"' => return serde_json::from_str(self.input.since(start)).ok(),
                '\\' => drop(self.input.next().await),
                _ => {}
            }
        }
    }

    fn function(&self, name: &str) -> Option<Arc<Function>> {
        self.expect.functions.iter().find(|function| function.name == name).cloned()
    }

    /// Adds JSON to the arguments.
    pub(super) fn write(&mut self, json: &str) {
        if self.call.is_certain {
            self.input.emit(Fragment::Arguments(json.to_owned()));
        } else {
            self.call.held += json;
        }
    }

    /// Gives out the call so far, if its function is known by now.
    pub(super) fn commit(&mut self) {
        if let Some(function) = self.call.function.as_ref().filter(|_| !self.call.is_certain) {
            self.input.emit(Fragment::Call(function.name.clone()));
            self.input.emit(Fragment::Arguments(std::mem::take(&mut self.call.held)));
            self.call.is_certain = true;
        }
    }
}
