//! Reads one output: its tokens come in, and text goes out as soon as it is certain.

use std::sync::Arc;

use super::stop::StopMatcher;
use super::{Detokenizer, StopStrings, StopText, Tokenizer};

/// Which special tokens are written into the output by name.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Specials {
    Skip,
    Keep,
    Only(&'static [&'static str]),
}

pub struct Reader {
    tokenizer: Arc<Tokenizer>,
    specials: Specials,
    detokenizer: Detokenizer,
    stop: StopMatcher,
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
        Self { tokenizer, specials, detokenizer: Detokenizer::default(), stop: StopMatcher::new(stop) }
    }

    /// While not armed, a stop string passes as ordinary text. A new reader is armed.
    pub fn arm_stop_strings(&mut self, armed: bool) {
        self.stop.armed = armed;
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
            Specials::Only(names) if !names.contains(&piece.as_str()) => self.stop.push_hidden(&piece, is_last),
            _ => self.stop.push(&(self.detokenizer.flush() + &piece), is_last),
        };
        Read { special, piece, text: released.text, stopped: released.stopped }
    }

    fn piece(&mut self, id: u32) -> (String, bool) {
        match self.tokenizer.special_name(id) {
            Some(name) => (name, true),
            None => (self.detokenizer.push(&self.tokenizer, id), false),
        }
    }
}

/// Each token of a prompt, read as if it had been generated.
pub fn read_prompt<'a>(tokenizer: &Arc<Tokenizer>, ids: &'a [u32]) -> impl Iterator<Item = Read> + use<'a> {
    let no_stop = Arc::new(StopStrings::new(Vec::new(), StopText::Keep));
    let mut reader = Reader::new(tokenizer.clone(), no_stop, Specials::Skip);
    ids.iter().map(move |&id| reader.push(id, false))
}
