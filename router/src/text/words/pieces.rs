//! Merges a long word in short pieces, and each piece only once.
//!
//! The library's time for a byte grows with the word, and the texts that have the most bytes for a token repeat
//! themselves. Two pieces' tokens are those of the whole if the ones that meet stay apart when they are merged alone:
//! until a merge crosses the join, those grow in the same order whatever lies beyond them.

use std::collections::HashMap;
use std::rc::Rc;

use tokenizers::Model;
use tokenizers::models::bpe::BPE;

use crate::text::tokenizer::boundary_before;

/// Room for several of the longest tokens, which are runs of spaces.
pub const PIECE_BYTES: usize = 1024;

/// For one text.
pub struct Pieces<'a> {
    model: &'a BPE,
    piece_bytes: usize,
    merged: HashMap<String, Rc<[Span]>>,
}

/// A token, and where its bytes end in a piece. That is inside a letter if the letter is spelt in bytes.
#[derive(Clone, Copy)]
struct Span {
    id: u32,
    end: usize,
}

impl<'a> Pieces<'a> {
    pub fn new(model: &'a BPE, piece_bytes: usize) -> Self {
        Self { model, piece_bytes, merged: HashMap::new() }
    }

    /// For a word that is not a token. `None` if it must be merged whole.
    pub fn merge(&mut self, word: &str) -> Option<Vec<u32>> {
        let (mut ids, mut at) = (Vec::new(), 0);
        // The tokens of the last whole letters so far start here, in `ids` and in `word`.
        let (mut last_ids, mut last_at) = (0, 0);
        while at < word.len() {
            let end = boundary_before(word, word.len().min(at + self.piece_bytes));
            let piece = &word[at..end];
            let spans = self.spans(piece)?;
            // Each place between both tokens and letters, as the tokens and the bytes before it.
            let mut cuts = (1..).zip(spans.iter().map(|span| span.end)).filter(|&(_, end)| piece.is_char_boundary(end));
            let first = cuts.next()?;
            if at > 0 {
                let meeting = self.spans(&word[last_at..at + first.1])?;
                if !ids_of(&meeting).eq(ids[last_ids..].iter().copied().chain(ids_of(&spans[..first.0]))) {
                    return None;
                }
            }
            // The text after a piece may change its last quarter.
            let settled = cuts.take_while(|&(_, bytes)| end == word.len() || 4 * bytes <= 3 * piece.len());
            let (before, last) = settled.fold(((0, 0), first), |(_, last), cut| (last, cut));
            (last_ids, last_at) = (ids.len() + before.0, at + before.1);
            ids.extend(ids_of(&spans[..last.0]));
            at += last.1;
        }
        Some(ids)
    }

    /// `None` if a letter is dropped or unknown, since the library's offsets are then not to be trusted.
    fn spans(&mut self, piece: &str) -> Option<Rc<[Span]>> {
        if let Some(spans) = self.merged.get(piece) {
            return Some(spans.clone());
        }
        let tokens = self.model.tokenize(piece).ok()?;
        let has_unknown = tokens.iter().any(|token| self.model.unk_token.as_ref() == Some(&token.value));
        if has_unknown || tokens.last()?.offsets.1 != piece.len() {
            return None;
        }
        let spans = tokens.iter().map(|token| Span { id: token.id, end: token.offsets.1 });
        Some(self.merged.entry(piece.to_owned()).or_insert(spans.collect()).clone())
    }
}

fn ids_of(spans: &[Span]) -> impl Iterator<Item = u32> {
    spans.iter().map(|span| span.id)
}
