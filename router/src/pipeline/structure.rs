//! Reads an output's reasoning and calls, and holds its JSON to whatever a grammar could not enforce.

use std::sync::Arc;

use lorax_scheduler::FinishReason;

use super::Service;
use super::generation::Token;
use super::request::Request;
use crate::error::{Error, Quoted, Result};
use crate::fairness::Party;
use crate::tools::schema::Function;
use crate::tools::{Fragment, Parser};

pub struct Structure {
    /// `None` on the routes whose output is raw.
    parser: Option<Parser>,
    /// Kept only if it is to be checked.
    answer: String,
    /// The open call's function and arguments, if they are to be checked.
    strict_call: Option<(Arc<Function>, String)>,
    calls_begun: usize,
    calls_ended: usize,
}

impl Structure {
    pub fn new(request: &Request) -> Self {
        let parser = request.expect.clone().map(Parser::new);
        Self { parser, answer: String::new(), strict_call: None, calls_begun: 0, calls_ended: 0 }
    }

    pub fn parse(&mut self, text: &str, is_last: bool) -> Vec<Fragment> {
        let fragments = self.parser.as_mut().map(|parser| parser.push(text, is_last)).unwrap_or_default();
        self.calls_begun += fragments.iter().filter(|fragment| matches!(fragment, Fragment::Call(_))).count();
        self.calls_ended += fragments.iter().filter(|fragment| matches!(fragment, Fragment::CallEnd)).count();
        fragments
    }

    /// Whether the output has made the one call that it may. A forced call is ended by its grammar.
    pub fn is_complete(&self, request: &Request) -> bool {
        self.parser.as_ref().is_some_and(Parser::is_done) && request.expect.as_ref().is_some_and(|it| !it.must_call)
    }

    pub fn has_whole_calls(&self) -> bool {
        self.calls_begun > 0 && self.calls_ended == self.calls_begun
    }

    pub fn reasoning_tokens(&self) -> usize {
        self.parser.as_ref().map_or(0, Parser::reasoning_tokens)
    }

    /// Fails if the token ends a call or an answer that breaks its schema.
    pub async fn check(&mut self, token: &Token, request: &Request, service: &Service) -> Result<()> {
        let answer_schema = request.grammar.as_ref().and_then(|grammar| grammar.checked_schema.as_ref());
        let party = Party::new(request.caller.tenant, request.adapter.as_ref().map(|lease| &lease.packed.version.hash));
        let breach = async |what: String, schema: String, text: String| {
            let Some(breach) = service.engine.check(party, schema, text).await? else { return Ok(()) };
            Err(Error::invalid(format!(
                "{what} that the model wrote does not obey its JSON Schema: {breach}. A grammar cannot enforce that, \
                 so describe it in the prompt, sample again, or loosen the schema"
            )))
        };
        if answer_schema.is_some() && self.parser.is_none() {
            self.answer += &token.text;
        }
        for fragment in &token.fragments {
            match (fragment, &request.expect) {
                (Fragment::Content(text), _) if answer_schema.is_some() => self.answer += text,
                (Fragment::Call(name), Some(expect)) => {
                    self.check_no_strict_call_is_open()?;
                    let function = expect.functions.iter().find(|it| it.name == *name && expect.is_strict(it));
                    self.strict_call = function.map(|function| (function.clone(), String::new()));
                }
                (Fragment::Arguments(json), _) => {
                    self.strict_call.iter_mut().for_each(|(_, arguments)| *arguments += json)
                }
                (Fragment::CallEnd, _) => {
                    if let Some((function, arguments)) = self.strict_call.take() {
                        breach(
                            format!("the call of {}", Quoted(&function.name)),
                            function.schema.to_string(),
                            arguments,
                        )
                        .await?;
                    }
                }
                _ => {}
            }
        }
        // An output that a limit or a stop of the client's own cuts short is not held to its schema.
        let has_ended = token.finish.as_ref().is_some_and(|finish| {
            finish.reason == Some(FinishReason::EndToken) && request.text.end_tokens.contains(&token.id)
        });
        if has_ended || token.finish.is_some_and(|finish| finish.reason.is_none() && finish.stop_string.is_none()) {
            self.check_no_strict_call_is_open()?;
        }
        if has_ended && self.calls_begun == 0 && request.expect.as_ref().is_some_and(|expect| expect.must_call) {
            return Err(Error::invalid(
                "the call that the model wrote cannot be read back; give the function and its arguments names of \
                 letters, digits, `_` and `-`",
            ));
        }
        if let Some(schema) = answer_schema.filter(|_| has_ended && self.calls_begun == 0) {
            let shown_end = self.answer.strip_suffix(&token.piece).filter(|_| token.text.ends_with(&token.piece));
            breach("the answer".to_owned(), schema.clone(), shown_end.unwrap_or(&self.answer).to_owned()).await?;
        }
        Ok(())
    }

    fn check_no_strict_call_is_open(&self) -> Result<()> {
        let Some((function, _)) = &self.strict_call else { return Ok(()) };
        let name = Quoted(&function.name);
        Err(Error::invalid(format!("the call of {name} that the model wrote is malformed; sample again")))
    }
}
