//! A short way to the library's ids, for the tokenizers in common use.
//!
//! The library spends most of its time on copies of each word, which track offsets, or on merging a whole text as one
//! word. Here words are short, and no offsets are kept. Added tokens and merging are still the library's.

mod byte_level;
mod pieces;
mod sentence_piece;
#[cfg(test)]
mod tests;

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use tokenizers::models::bpe::BPE;
use tokenizers::{Encoding, Model, ModelWrapper, NormalizerWrapper, OffsetReferential, OffsetType, Token, Tokenizer};

use self::byte_level::ByteLevel;
use self::pieces::{PIECE_BYTES, Pieces};
use self::sentence_piece::SentencePiece;

/// A shorter word is merged sooner than it is remembered.
const LONG_WORD_BYTES: usize = 32;

pub struct Words {
    style: Style,
    /// By byte: an added token starts with it.
    opens_added: [bool; 256],
    /// The special tokens that go before and after a text.
    frame: [Vec<u32>; 2],
    /// By id: merging has been seen to make this token of its own letters, which not every vocabulary promises.
    whole: Vec<AtomicBool>,
}

enum Style {
    ByteLevel(ByteLevel),
    SentencePiece(SentencePiece),
}

impl Words {
    /// `None` for a tokenizer that cuts words in any other way.
    pub fn of(library: &Tokenizer) -> Option<Self> {
        let ModelWrapper::BPE(model) = library.get_model() else { return None };
        let mut affixes = [&model.continuing_subword_prefix, &model.end_of_word_suffix].into_iter().flatten();
        if model.dropout.is_some() || affixes.any(|affix| !affix.is_empty()) {
            return None;
        }
        let style = match ByteLevel::of(library, model) {
            Some(style) => Style::ByteLevel(style),
            None => Style::SentencePiece(SentencePiece::of(library, model)?),
        };
        let whole = (0..model.get_vocab_size()).map(|_| AtomicBool::new(false)).collect();
        let mut opens_added = [false; 256];
        for token in library.get_added_tokens_decoder().values() {
            // Such a token is looked for as the normaliser spells it.
            if token.normalized && !token.content.is_ascii() && library.get_normalizer().is_some() {
                opens_added.fill(true);
            }
            token.content.bytes().take(1).for_each(|first| opens_added[usize::from(first)] = true);
        }
        Some(Self { style, opens_added, frame: frame_of(library)?, whole })
    }

    /// `library` is the tokenizer that this was made of.
    pub fn encode(&self, library: &Tokenizer, text: &str, add_special_tokens: bool) -> tokenizers::Result<Vec<u32>> {
        let ModelWrapper::BPE(model) = library.get_model() else { return Err("the tokenizer does not merge".into()) };
        let [before, after] = self.frame.each_ref().map(|ids| if add_special_tokens { &ids[..] } else { &[] });
        let pieces = Pieces::new(model, PIECE_BYTES);
        let mut merger = Merger { model, whole: &self.whole, pieces, ids: before.to_vec() };
        let normalizer = library.get_normalizer().filter(|stage| self.style.needs(stage, text));
        if normalizer.is_none() && !text.bytes().any(|byte| self.opens_added[usize::from(byte)]) {
            self.style.cut(text, true, |word| merger.push(word))?;
        } else {
            let parts = library.get_added_vocabulary().extract_and_normalize(normalizer, text);
            for (part, (start, _), added) in parts.get_splits(OffsetReferential::Original, OffsetType::None) {
                match added {
                    Some(tokens) => merger.ids.extend(tokens.iter().map(|token| token.id)),
                    None => self.style.cut(part, start == 0, |word| merger.push(word))?,
                }
            }
        }
        merger.ids.extend(after);
        Ok(merger.ids)
    }
}

impl Style {
    fn needs(&self, normalizer: &NormalizerWrapper, text: &str) -> bool {
        match self {
            Self::ByteLevel(_) => !(matches!(normalizer, NormalizerWrapper::NFC(_)) && text.is_ascii()),
            Self::SentencePiece(style) => style.needs_normalizer,
        }
    }

    /// For a part of a text that has no added tokens.
    fn cut(
        &self,
        part: &str,
        is_first: bool,
        take: impl FnMut(&str) -> tokenizers::Result<()>,
    ) -> tokenizers::Result<()> {
        match self {
            Self::ByteLevel(style) => style.cut(part, take),
            Self::SentencePiece(style) => style.cut(part, is_first, take),
        }
    }
}

/// Gathers the ids of one text.
struct Merger<'a> {
    model: &'a BPE,
    whole: &'a [AtomicBool],
    pieces: Pieces<'a>,
    ids: Vec<u32>,
}

impl Merger<'_> {
    fn push(&mut self, word: &str) -> tokenizers::Result<()> {
        let id = self.model.token_to_id(word);
        let token = id.and_then(|id| Some((id, self.whole.get(id as usize)?)));
        if let Some((id, whole)) = token
            && whole.load(Relaxed)
        {
            self.ids.push(id);
        } else if id.is_none()
            && word.len() >= LONG_WORD_BYTES
            && let Some(ids) = self.pieces.merge(word)
        {
            self.ids.extend(ids);
        } else {
            let start = self.ids.len();
            self.ids.extend(self.model.tokenize(word)?.iter().map(|token| token.id));
            if let Some((id, whole)) = token
                && self.ids[start..] == [id]
            {
                whole.store(true, Relaxed);
            }
        }
        Ok(())
    }
}

fn frame_of(library: &Tokenizer) -> Option<[Vec<u32>; 2]> {
    const TEXT: u32 = u32::MAX;
    let text = Encoding::from_tokens(vec![Token::new(TEXT, String::new(), (0, 0))], 0);
    let framed = library.post_process(text, None, true).ok()?;
    framed.get_ids().split(|&id| id == TEXT).map(<[u32]>::to_vec).collect::<Vec<_>>().try_into().ok()
}
