//! An answer as a list of items, which is how the Responses and Messages APIs both see it.

use axum::response::sse::Event;
use axum::response::{IntoResponse, Response};
use futures_util::stream::{self, StreamExt, TryStreamExt};

use super::output::call_id;
use super::{Body, prepare};
use crate::adapters::unix_seconds;
use crate::error::{Error, Result};
use crate::http::call::{self, Answer, Call};
use crate::pipeline::generation::{Finish, Token};
use crate::tools::Fragment;

pub struct Transcript {
    /// Random, for the ids of the answer and its items.
    pub id: String,
    /// In seconds since 1970.
    pub created: u64,
    pub model: String,
    pub prompt_tokens: usize,
    pub cached_tokens: usize,
    pub stop_strings: Vec<String>,
    pub items: Vec<Item>,
    /// Set after the last token.
    pub finish: Option<Finish>,
    shows_reasoning: bool,
    has_begun: bool,
}

pub struct Item {
    pub kind: ItemKind,
    /// For a call, its arguments.
    pub text: String,
    pub state: ItemState,
}

#[derive(PartialEq)]
pub enum ItemKind {
    Reasoning,
    Text,
    Call { id: String, name: String },
}

#[derive(Clone, Copy, PartialEq)]
pub enum ItemState {
    Open,
    Whole,
    /// A limit cut it short, or it is a call whose arguments broke off.
    Cut,
}

/// What has just happened to a transcript. Only its last item ever changes.
pub enum Change<'a> {
    Began,
    Opened,
    Grew(&'a str),
    Closed,
    Ended,
    Failed(&'a Error),
}

/// Writes a transcript in one API's form.
pub trait Presenter: Send + 'static {
    fn whole(&self, transcript: &Transcript) -> Response;
    fn events(&mut self, transcript: &Transcript, change: Change) -> Vec<Event>;
}

/// Answers a chat request that has one choice.
pub async fn present(call: Call, body: Body, mut presenter: impl Presenter) -> Result<Answer> {
    let (shows_reasoning, stop_strings) = (body.shows_reasoning, body.common.stop.clone());
    let (job, prompt) = prepare(call, body).await?;
    let mut transcript = Transcript {
        id: format!("{:032x}", fastrand::u128(..)),
        created: unix_seconds(),
        model: job.model.clone(),
        prompt_tokens: prompt.len(),
        cached_tokens: 0,
        stop_strings,
        items: Vec::new(),
        finish: None,
        shows_reasoning,
        has_begun: false,
    };
    let (streams, mut kept) = (job.shape.stream, job.memory.empty_charge());
    let (headers, tokens) = job.start(vec![prompt])?;
    // The text is kept to the end, also in a stream, whose last events repeat it.
    let mut tokens =
        tokens.map(move |token| token.and_then(|(_, token)| kept.grow(2 * token.text.len()).map(|()| token)));
    if !streams {
        while let Some(token) = tokens.try_next().await? {
            transcript.add(token, &mut |_, _| {});
        }
        let entries = transcript.items.iter().map(|item| item.text.len() / 256).sum();
        let respond = move || (headers, presenter.whole(&transcript)).into_response();
        return Ok(Answer::Whole(call::write(entries, respond).await));
    }
    let events = tokens.flat_map(move |token| {
        let mut events = Vec::new();
        let mut tell = |transcript: &Transcript, change: Change| events.extend(presenter.events(transcript, change));
        let failure = token.map(|token| transcript.add(token, &mut tell)).err();
        // A request that fails before its first token gets a status, and no stream.
        if let Some(error) = failure.as_ref().filter(|_| transcript.has_begun) {
            tell(&transcript, Change::Failed(error));
        }
        stream::iter(events.into_iter().map(Ok).chain(failure.map(Err)))
    });
    Ok(Answer::Events(headers, events.boxed()))
}

type Tell<'a> = &'a mut dyn FnMut(&Transcript, Change);

impl Transcript {
    fn add(&mut self, token: Token, tell: Tell) {
        self.cached_tokens = token.cached_tokens;
        if !std::mem::replace(&mut self.has_begun, true) {
            tell(self, Change::Began);
        }
        for fragment in token.fragments {
            match fragment {
                Fragment::Reasoning(_) if !self.shows_reasoning => {}
                Fragment::Reasoning(text) => self.write(Some(ItemKind::Reasoning), &text, tell),
                Fragment::Content(text) => self.write(Some(ItemKind::Text), &text, tell),
                Fragment::Call(name) => self.open(ItemKind::Call { id: call_id(), name }, tell),
                Fragment::Arguments(json) => self.write(None, &json, tell),
                Fragment::CallEnd => self.close(ItemState::Whole, tell),
            }
        }
        if let Some(finish) = token.finish {
            // Clients look for a message, even in an answer that says nothing.
            if !finish.is_at_limit() && self.items.iter().all(|item| item.kind == ItemKind::Reasoning) {
                self.open(ItemKind::Text, tell);
            }
            self.close(if finish.is_at_limit() { ItemState::Cut } else { self.state_if_left() }, tell);
            self.finish = Some(finish);
            tell(self, Change::Ended);
        }
    }

    fn write(&mut self, kind: Option<ItemKind>, text: &str, tell: Tell) {
        if let Some(kind) = kind.filter(|kind| self.items.last().is_none_or(|item| item.kind != *kind)) {
            self.open(kind, tell);
        }
        self.items.last_mut().expect("arguments follow their call").text += text;
        tell(self, Change::Grew(text));
    }

    fn open(&mut self, kind: ItemKind, tell: Tell) {
        self.close(self.state_if_left(), tell);
        self.items.push(Item { kind, text: String::new(), state: ItemState::Open });
        tell(self, Change::Opened);
    }

    fn close(&mut self, state: ItemState, tell: Tell) {
        if let Some(item) = self.items.last_mut().filter(|item| item.state == ItemState::Open) {
            item.state = state;
            tell(self, Change::Closed);
        }
    }

    /// Text may end anywhere, and a call only where the parser says so.
    fn state_if_left(&self) -> ItemState {
        let is_call = self.items.last().is_some_and(|item| matches!(item.kind, ItemKind::Call { .. }));
        if is_call { ItemState::Cut } else { ItemState::Whole }
    }
}
