//! Splits an output into reasoning, content and calls, as it is generated.
//!
//! It is a recursive-descent parser written as async functions, which wait wherever they need a character that has
//! not come yet. `Parser::push` adds text and resumes them. They cannot tell how the text was cut into tokens, so a
//! stream always adds up to the whole answer.

mod calls;
mod cursor;
mod values;

use std::sync::{Arc, Mutex};
use std::task::{Context, Waker};

use futures_util::FutureExt;
use futures_util::future::BoxFuture;

use self::calls::Call;
use self::cursor::{Cursor, Shared};
use super::formats::{COMMON, Syntax, Thought};
use super::{Expect, Start};

/// What a little more text adds to a message.
#[derive(Clone, Debug, PartialEq)]
pub enum Fragment {
    Reasoning(String),
    Content(String),
    /// A call of this function begins.
    Call(String),
    /// More of its arguments, as JSON whatever the model wrote.
    Arguments(String),
    /// Its arguments are a whole object. A call that is cut short or malformed has no end.
    CallEnd,
}

impl Fragment {
    /// Joins text to the last fragment if that is of its kind.
    pub fn append(fragments: &mut Vec<Self>, fragment: Self) {
        match (fragments.last_mut(), fragment) {
            (_, Self::Reasoning(text) | Self::Content(text) | Self::Arguments(text)) if text.is_empty() => {}
            (Some(Self::Reasoning(text)), Self::Reasoning(more))
            | (Some(Self::Content(text)), Self::Content(more))
            | (Some(Self::Arguments(text)), Self::Arguments(more)) => *text += &more,
            (_, fragment) => fragments.push(fragment),
        }
    }
}

pub struct Parser {
    shared: Arc<Mutex<Shared>>,
    /// `None` once it has read all that it will.
    reading: Option<BoxFuture<'static, ()>>,
    /// Where each pushed piece begins, and then where the last ends.
    offsets: Vec<usize>,
}

impl Parser {
    pub fn new(expect: Arc<Expect>) -> Self {
        // Beside an answer, a grammar allows calls in one syntax. What looks like another is the answer.
        if expect.answer.is_some() {
            return Self::exact(expect);
        }
        let syntaxes = expect.call_format().syntaxes().iter().chain(COMMON).collect();
        Self::of_syntaxes(expect, syntaxes)
    }

    /// Reads only the syntax that the format's template writes.
    pub fn exact(expect: Arc<Expect>) -> Self {
        let syntaxes = vec![expect.call_format().syntax()];
        Self::of_syntaxes(expect, syntaxes)
    }

    fn of_syntaxes(expect: Arc<Expect>, syntaxes: Vec<&'static Syntax>) -> Self {
        let shared = Arc::<Mutex<Shared>>::default();
        let reader = Reader {
            input: Cursor::new(shared.clone()),
            syntaxes: if expect.functions.is_empty() { Vec::new() } else { syntaxes },
            thought: expect.dialect.thought.thought(),
            call: Call::default(),
            after_call: false,
            done: false,
            expect,
        };
        Self { shared, reading: Some(reader.output().boxed()), offsets: vec![0] }
    }

    /// Takes one token's text, and gives what is now certain. The last token releases whatever was held back.
    pub fn push(&mut self, text: &str, is_last: bool) -> Vec<Fragment> {
        self.offsets.push(self.offsets[self.offsets.len() - 1] + text.len());
        let mut shared = self.shared.lock().unwrap();
        shared.unread += text;
        shared.ended = is_last;
        drop(shared);
        self.reading.take_if(|reading| reading.poll_unpin(&mut Context::from_waker(Waker::noop())).is_ready());
        std::mem::take(&mut self.shared.lock().unwrap().fragments)
    }

    /// True after the last token, and after the first call if the request allows only one.
    pub fn is_done(&self) -> bool {
        self.reading.is_none()
    }

    /// How many tokens began between the markers of a thought that has ended.
    pub fn reasoning_tokens(&self) -> usize {
        let before = |offset: usize| self.offsets.partition_point(|&start| start < offset);
        self.shared.lock().unwrap().thoughts.iter().map(|thought| before(thought.end) - before(thought.start)).sum()
    }
}

struct Reader {
    input: Cursor,
    expect: Arc<Expect>,
    syntaxes: Vec<&'static Syntax>,
    thought: &'static Thought,
    call: Call,
    /// Nothing but whitespace has come since a call.
    after_call: bool,
    done: bool,
}

impl Reader {
    async fn output(mut self) {
        match self.expect.dialect.start {
            Start::Turn => {}
            Start::Thought => self.reasoning().await,
            Start::Answer if self.expect.is_free() => self.content().await,
            Start::Answer => {}
        }
        while !self.done {
            if !(self.calls(true).await || self.opens_thought().await || self.next_message().await) {
                self.answer_header().await;
                self.content().await;
            }
        }
    }

    async fn opens_thought(&mut self) -> bool {
        let start = self.input.at;
        if self.expect.may_think() {
            self.spacing().await;
            if self.input.eat(self.thought.open.trim()).await {
                self.reasoning().await;
                return true;
            }
        }
        self.input.at = start;
        false
    }

    /// Reads to the end of a thought. The newlines around it, and around its closing marker, are part of nothing.
    async fn reasoning(&mut self) {
        let start = self.input.at;
        self.newlines().await;
        let end = loop {
            let newlines = self.newlines().await;
            let here = self.input.at;
            if self.input.literal(self.thought.closer()).await {
                break here;
            }
            let Some(letter) = self.input.next().await else { break here };
            self.input.emit(Fragment::Reasoning(format!("{newlines}{letter}")));
        };
        self.input.shared.lock().unwrap().thoughts.push(start..end);
        self.newlines().await;
    }

    async fn newlines(&mut self) -> String {
        self.input.take_while(|letter| letter == '\n').await
    }

    async fn next_message(&mut self) -> bool {
        let Some(channels) = &self.thought.channels else { return false };
        self.input.eat(self.thought.close).await || self.input.eat(channels.next).await
    }

    async fn answer_header(&mut self) {
        for header in self.thought.channels.iter().flat_map(|channels| channels.answer) {
            if self.input.eat(header).await {
                return;
            }
        }
    }

    /// Reads text, up to and including whatever ends it: calls, the end of a message, or the end of the output.
    async fn content(&mut self) {
        // An answer under a grammar may quote a call, in a JSON string for one.
        let may_call = !self.syntaxes.is_empty() && self.expect.answer.is_none();
        let may_end = self.thought.channels.is_some() && self.expect.answer.is_none();
        let (opener, closer) = (self.thought.opener(), self.thought.closer());
        // A thought that opens in mid-answer may be only talk about the marker. It stays content, and holds no call.
        let mut in_thought = false;
        loop {
            let start = self.input.at;
            if may_end && self.next_message().await {
                return;
            }
            if may_call {
                self.input.whitespace().await;
                if !in_thought && self.calls(false).await {
                    return;
                }
            }
            if may_call && self.input.literal(if in_thought { closer } else { &opener }).await {
                in_thought = !in_thought;
            } else if !may_end || self.input.at == start {
                self.done = self.input.next().await.is_none();
            }
            let text = self.input.since(start);
            self.after_call &= text.trim().is_empty();
            // Where a grammar forces calls, any other text is the start of one that was cut short.
            if !(self.expect.must_call || (self.done && self.after_call)) {
                self.input.emit(Fragment::Content(text.to_owned()));
            }
            if self.done {
                return;
            }
        }
    }
}
