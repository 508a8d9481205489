//! Reads one output: its tokens come in, and text goes out as soon as it is certain.

use std::sync::Arc;

use super::stop::StopMatcher;
use super::{Detokenizer, StopStrings, StopText, Tokenizer};
use crate::tools::Markers;

/// Which special tokens are written into the output by name.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Specials {
    Skip,
    Keep,
    Only(Markers),
}

pub struct Reader {
    tokenizer: Arc<Tokenizer>,
    specials: Specials,
    detokenizer: Detokenizer,
    stop: StopMatcher,
    /// A space at the start of the next token is the tokenizer's own.
    drops_space: bool,
}

pub struct Read {
    pub special: bool,
    /// The characters that the token completes, or a special token's name.
    pub piece: String,
    /// What the output gains: the pieces, less skipped special tokens and whatever stop strings cut or hold back.
    pub text: String,
    /// A stop string is complete, and the output ends here.
    pub stopped: bool,
}

impl Reader {
    pub fn new(tokenizer: Arc<Tokenizer>, stop: Arc<StopStrings>, specials: Specials) -> Self {
        Self {
            tokenizer,
            specials,
            detokenizer: Detokenizer::default(),
            stop: StopMatcher::new(stop),
            drops_space: false,
        }
    }

    /// Reads on from a prompt, or with an empty one, reads a text of its own.
    pub fn after(mut self, prompt: &[u32]) -> Self {
        let has_text = prompt.iter().any(|&id| self.tokenizer.special_name(id).is_none());
        self.drops_space = self.tokenizer.adds_space_after(prompt.last().copied().filter(|_| has_text));
        self
    }

    /// While not armed, a stop string passes as ordinary text. A new reader is armed.
    pub fn arm_stop_strings(&mut self, armed: bool) {
        self.stop.armed = armed;
    }

    /// Once the output has stopped, the place of the stop string in the request's list.
    pub fn stop_string(&self) -> Option<usize> {
        self.stop.complete_string()
    }

    /// Ends the output at a token whose own text is left out.
    pub fn end_at(&mut self, id: u32) -> Read {
        let (piece, special) = self.piece(id);
        let released = if special { self.stop.push_hidden(&piece, true) } else { self.stop.push("", true) };
        Read { special, piece, text: released.text, stopped: released.stopped }
    }

    pub fn push(&mut self, id: u32, is_last: bool) -> Read {
        let (piece, special) = self.piece(id);
        let released = match self.specials {
            _ if !special => self.stop.push(&piece, is_last),
            Specials::Skip => self.stop.push_hidden(&piece, is_last),
            Specials::Only(markers) if markers.names().all(|name| name != piece) => {
                self.stop.push_hidden(&piece, is_last)
            }
            _ => self.stop.push(&(self.detokenizer.flush() + &piece), is_last),
        };
        Read { special, piece, text: released.text, stopped: released.stopped }
    }

    fn piece(&mut self, id: u32) -> (String, bool) {
        let drops_space = std::mem::take(&mut self.drops_space);
        if let Some(name) = self.tokenizer.special_name(id) {
            return (name, true);
        }
        let mut piece = self.detokenizer.push(&self.tokenizer, id);
        if drops_space && piece.starts_with(' ') {
            piece.remove(0);
        }
        (piece, false)
    }
}

/// Each token of a prompt. The pieces join to its `Tokenizer::decode`.
pub fn read_prompt<'a>(tokenizer: &Arc<Tokenizer>, ids: &'a [u32]) -> impl Iterator<Item = Read> + use<'a> {
    let no_stop = Arc::new(StopStrings::new(Vec::new(), StopText::Keep));
    let mut reader = Reader::new(tokenizer.clone(), no_stop, Specials::Skip).after(&[]);
    ids.iter().map(move |&id| {
        let read = reader.push(id, false);
        reader.drops_space = reader.tokenizer.adds_space_after(Some(id));
        read
    })
}
