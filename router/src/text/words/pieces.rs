//! Merges a long word in short pieces, and each piece only once.
//!
//! The library's time for a byte grows with the word, and the texts that have the most bytes for a token repeat
//! themselves. Two pieces' tokens are those of the whole if the two that meet stay apart when they are merged alone:
//! until a merge crosses the join, those two grow in the same order whatever lies beyond them.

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

/// A token, and its bytes in a piece.
#[derive(Clone, Copy)]
struct Span {
    id: u32,
    start: usize,
    end: usize,
}

impl<'a> Pieces<'a> {
    pub fn new(model: &'a BPE, piece_bytes: usize) -> Self {
        Self { model, piece_bytes, merged: HashMap::new() }
    }

    /// For a word that is not a token. `None` if it must be merged whole.
    pub fn merge(&mut self, word: &str) -> Option<Vec<u32>> {
        let (mut ids, mut at, mut last) = (Vec::new(), 0, None::<Span>);
        while at < word.len() {
            let end = boundary_before(word, word.len().min(at + self.piece_bytes));
            let piece = &word[at..end];
            let spans = self.spans(piece)?;
            if let Some(last) = last {
                let meeting = self.spans(word.get(at - (last.end - last.start)..at + spans[0].end)?)?;
                if !meeting.iter().map(|span| span.id).eq([last.id, spans[0].id]) {
                    return None;
                }
            }
            let kept = if end == word.len() { &spans[..] } else { settled(piece, &spans)? };
            ids.extend(kept.iter().map(|span| span.id));
            last = kept.last().copied();
            at += last?.end;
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
        let spans = tokens.iter().map(|token| Span { id: token.id, start: token.offsets.0, end: token.offsets.1 });
        Some(self.merged.entry(piece.to_owned()).or_insert(spans.collect()).clone())
    }
}

/// Leaves out the last quarter, which the text after it may change. Both tokens at the cut are whole letters.
fn settled<'a>(piece: &str, spans: &'a [Span]) -> Option<&'a [Span]> {
    let can_cut = |pair: &[Span]| {
        4 * pair[0].end <= 3 * piece.len() && pair.iter().all(|span| piece.get(span.start..span.end).is_some())
    };
    Some(&spans[..=spans.windows(2).rposition(can_cut)?])
}
