//! The parser's place in an output that is still being written.

use std::future::poll_fn;
use std::ops::Range;
use std::sync::{Arc, Mutex};
use std::task::Poll;

use super::Fragment;
use crate::tools::formats::{KEY, NAME, SKIP};

/// The most that `NAME`, `KEY` or `…` may stand for. It bounds what a stream holds back.
const MAX_WORD_BYTES: usize = 256;
/// None of these is in a function's name as a model writes it.
const AFTER_NAME: &str = "<>[({\"";

/// What passes between the parser and its caller.
#[derive(Default)]
pub struct Shared {
    pub unread: String,
    pub ended: bool,
    pub fragments: Vec<Fragment>,
    /// In bytes of the output.
    pub thoughts: Vec<Range<usize>>,
}

pub struct Cursor {
    text: String,
    /// Setting it back is how the parser backtracks.
    pub at: usize,
    pub shared: Arc<Mutex<Shared>>,
}

impl Cursor {
    pub fn new(shared: Arc<Mutex<Shared>>) -> Self {
        Self { text: String::new(), at: 0, shared }
    }

    /// Waits for the next character. `None` at the end of the output.
    pub async fn peek(&mut self) -> Option<char> {
        poll_fn(|_| {
            if self.at == self.text.len() {
                let mut shared = self.shared.lock().unwrap();
                if shared.unread.is_empty() && !shared.ended {
                    return Poll::Pending;
                }
                self.text += &std::mem::take(&mut shared.unread);
            }
            Poll::Ready(self.text[self.at..].chars().next())
        })
        .await
    }

    pub async fn next(&mut self) -> Option<char> {
        self.peek().await.inspect(|letter| self.at += letter.len_utf8())
    }

    pub fn since(&self, start: usize) -> &str {
        &self.text[start..self.at]
    }

    pub async fn take_while(&mut self, wanted: impl Fn(char) -> bool) -> String {
        let start = self.at;
        while self.peek().await.is_some_and(&wanted) {
            self.next().await;
        }
        self.since(start).to_owned()
    }

    pub async fn whitespace(&mut self) -> String {
        self.take_while(char::is_whitespace).await
    }

    /// Passes over exactly this text, if it comes next.
    pub async fn literal(&mut self, text: &str) -> bool {
        let start = self.at;
        for letter in text.chars() {
            if self.next().await != Some(letter) {
                self.at = start;
                return false;
            }
        }
        true
    }

    /// Passes over a pattern of `formats`, if it comes next.
    pub async fn eat(&mut self, pattern: &str) -> bool {
        self.capture(pattern).await.is_some()
    }

    /// The same, giving what its `NAME` or `KEY` stood for.
    pub async fn capture(&mut self, pattern: &str) -> Option<String> {
        let start = self.at;
        let word = self.follow(pattern).await;
        if word.is_none() {
            self.at = start;
        }
        word
    }

    async fn follow(&mut self, mut pattern: &str) -> Option<String> {
        let mut word = String::new();
        while let Some(letter) = pattern.chars().next() {
            if let Some(rest) = pattern.strip_prefix(NAME) {
                // Between quotes, a name may have spaces.
                let quoted = rest.starts_with('"');
                let ends = |it: char| if quoted { it == '"' } else { it.is_whitespace() || AFTER_NAME.contains(it) };
                (word, pattern) = (self.word(ends).await?, rest);
            } else if let Some(rest) = pattern.strip_prefix(KEY) {
                (word, pattern) = (self.word(|it| rest.starts_with(it)).await?, rest);
            } else if let Some(rest) = pattern.strip_prefix(SKIP) {
                let (start, until) = (self.at, rest.split(SKIP).next().unwrap_or(rest));
                while !self.literal(until).await {
                    // A header ends at its message, whatever else is looked for in it.
                    (self.at - start < MAX_WORD_BYTES && !self.literal("<|message|>").await).then_some(())?;
                    self.next().await.filter(|&it| it != '\n')?;
                }
                pattern = &rest[until.len()..];
            } else if letter.is_whitespace() {
                self.whitespace().await;
                pattern = pattern.trim_start();
            } else {
                self.next().await.filter(|&it| it == letter)?;
                pattern = &pattern[letter.len_utf8()..];
            }
        }
        Some(word)
    }

    /// At least one character, on one line, up to one that `ends` it.
    pub async fn word(&mut self, ends: impl Fn(char) -> bool) -> Option<String> {
        let start = self.at;
        while !ends(self.peek().await?) {
            self.next().await.filter(|&letter| letter != '\n' && self.at - start <= MAX_WORD_BYTES)?;
        }
        (self.at > start).then(|| self.since(start).to_owned())
    }

    pub fn emit(&self, fragment: Fragment) {
        Fragment::append(&mut self.shared.lock().unwrap().fragments, fragment);
    }
}
