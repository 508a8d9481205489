//! A tokenizer: encodes prompts at a cost bounded by the token limit, and spells single tokens as bytes.

use std::collections::HashSet;
use std::sync::OnceLock;

use tokenizers::{AddedVocabulary, Decoder, DecoderWrapper};

use super::added::Additions;
use super::alphabet::{byte_of_letter, fallback_byte};
use super::files::without_mark;
use super::floor::Floor;
use super::words::Words;
use crate::error::Quoted;

/// The first look at a huge text takes this many bytes for each token allowed; prose has about four.
const WINDOW_BYTES_PER_TOKEN: usize = 8;
/// Tokens this close to a window's cut may differ from those of the whole text.
const WINDOW_MARGIN_TOKENS: usize = 1024;
/// However large the context, a text beyond this size is tokenised only if it may fit.
const UNCHECKED_BYTES: usize = 64 << 10;
/// No more of a text is tokenised than this, or than `MOST_BYTES_PER_TOKEN` allows. Only padding has so few tokens, and
/// a refusal would otherwise wait seconds for all that a body can hold.
const MOST_BYTES: usize = 2 << 20;
const MOST_BYTES_PER_TOKEN: usize = 16;

pub struct Tokenizer {
    inner: tokenizers::Tokenizer,
    key: String,
    special: HashSet<u32>,
    byte_level: bool,
    byte_fallback: bool,
    words: Option<Words>,
    /// Made for the first huge text.
    floor: OnceLock<Option<Floor>>,
}

/// What to do with a text that has more tokens than the limit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Overflow {
    Refuse,
    KeepLast,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Encoded {
    Tokens(Vec<u32>),
    /// The count is unknown if only the start of the text was read.
    TooLong(Option<usize>),
    /// More than this many bytes would have to be read.
    TooLarge(usize),
}

impl Tokenizer {
    pub fn parse(json: &[u8], key: String) -> tokenizers::Result<Self> {
        // The library panics at some broken files, and at others only once they are used.
        let tried = std::panic::catch_unwind(|| {
            let tokenizer = Self::new(tokenizers::Tokenizer::from_bytes(without_mark(json))?, key)?;
            let _ = tokenizer.inner.encode("a", true).and_then(|encoding| tokenizer.decode(encoding.get_ids()));
            Ok(tokenizer)
        });
        tried.unwrap_or_else(|_| Err("its parts do not fit together".into()))
    }

    pub fn new(mut inner: tokenizers::Tokenizer, key: String) -> tokenizers::Result<Self> {
        // Trainers save these settings with the tokenizer, where they would cut or pad prompts in silence.
        inner.with_truncation(None)?.with_padding(None);
        let added = inner.get_added_tokens_decoder();
        let has = |test| inner.get_decoder().is_some_and(|decoder| has_stage(decoder, test));
        Ok(Self {
            special: added.iter().filter(|(_, token)| token.special).map(|(&id, _)| id).collect(),
            byte_level: has(|stage| matches!(stage, DecoderWrapper::ByteLevel(_))),
            byte_fallback: has(|stage| matches!(stage, DecoderWrapper::ByteFallback(_))),
            words: Words::of(&inner),
            floor: OnceLock::new(),
            inner,
            key,
        })
    }

    /// A copy with these tokens under these ids.
    pub fn with(&self, additions: Additions, key: String) -> tokenizers::Result<Self> {
        let mut tokens = self.added_tokens();
        tokens.extend(additions.clone());
        // The library hands out ids in order, so a reserved token is renamed by adding all of them anew.
        let mut inner = self.inner.clone();
        inner.with_added_vocabulary(AddedVocabulary::new()).add_tokens(tokens.into_values())?;
        match additions.iter().find(|&(&id, token)| inner.token_to_id(&token.content) != Some(id)) {
            Some((id, token)) => Err(format!("{} cannot have id {id}", Quoted(&token.content)).into()),
            None => Self::new(inner, key),
        }
    }

    /// Tokenizers with equal keys are equal.
    pub fn key(&self) -> &str {
        &self.key
    }

    pub fn added_tokens(&self) -> Additions {
        self.inner.get_added_tokens_decoder().into_iter().collect()
    }

    /// Reads only as much of a huge text as it takes to pass `limit` tokens.
    pub fn encode(
        &self,
        text: &str,
        add_special_tokens: bool,
        limit: usize,
        overflow: Overflow,
    ) -> tokenizers::Result<Encoded> {
        let enough = limit + WINDOW_MARGIN_TOKENS;
        let (mut window, most) = (enough * WINDOW_BYTES_PER_TOKEN, MOST_BYTES.max(limit * MOST_BYTES_PER_TOKEN));
        match overflow {
            Overflow::Refuse if self.plainly_exceeds(text, limit) => return Ok(Encoded::TooLong(None)),
            Overflow::Refuse if text.len() > most => return Ok(Encoded::TooLarge(most)),
            _ => {}
        }
        loop {
            // One look costs less than two that come close to it.
            if 2 * window >= text.len().min(most) {
                window = most;
            }
            let whole = window >= text.len();
            let part = match overflow {
                _ if whole => text,
                Overflow::Refuse => &text[..boundary_before(text, window)],
                Overflow::KeepLast => &text[boundary_before(text, text.len() - window)..],
            };
            let mut ids = self.encode_whole(part, add_special_tokens)?;
            if whole || ids.len() > enough {
                return Ok(match overflow {
                    Overflow::Refuse if ids.len() > limit => Encoded::TooLong(whole.then_some(ids.len())),
                    _ => Encoded::Tokens(ids.split_off(ids.len().saturating_sub(limit))),
                });
            }
            if window == most {
                return Ok(Encoded::TooLarge(most));
            }
            // The tokens are long ones. Aim straight past the limit, and at least double to keep the work linear.
            window *= (enough / ids.len().max(1) + 1).max(2);
        }
    }

    /// True only for a huge text with more than `limit` tokens, and found without tokenising it. Long tokens, such as
    /// runs of spaces, would otherwise have a window grow to megabytes.
    pub fn plainly_exceeds(&self, text: &str, limit: usize) -> bool {
        let floor = || self.floor.get_or_init(|| Floor::of(&self.inner)).as_ref();
        text.len() > UNCHECKED_BYTES.min((limit + WINDOW_MARGIN_TOKENS) * WINDOW_BYTES_PER_TOKEN)
            && floor().is_some_and(|floor| floor.exceeds(text, limit))
    }

    fn encode_whole(&self, text: &str, add_special_tokens: bool) -> tokenizers::Result<Vec<u32>> {
        match &self.words {
            Some(words) => words.encode(&self.inner, text, add_special_tokens),
            None => Ok(self.inner.encode_fast(text, add_special_tokens)?.get_ids().to_vec()),
        }
    }

    /// Encoding this much takes a few hundred microseconds, and a millisecond or two if it has no common words.
    pub fn quick_bytes(&self) -> usize {
        if self.words.is_some() { 4096 } else { 1024 }
    }

    /// Each token's id, its raw piece of the vocabulary, and where it starts and stops, in characters.
    pub fn encode_with_offsets(
        &self,
        text: &str,
        add_special_tokens: bool,
    ) -> tokenizers::Result<Vec<(u32, String, usize, usize)>> {
        let encoding = self.inner.encode_char_offsets(text, add_special_tokens)?;
        let tokens = encoding.get_ids().iter().zip(encoding.get_tokens()).zip(encoding.get_offsets());
        Ok(tokens.map(|((&id, piece), &(start, stop))| (id, piece.clone(), start, stop)).collect())
    }

    /// A whole text, special tokens included.
    pub fn decode(&self, ids: &[u32]) -> tokenizers::Result<String> {
        self.inner.decode(ids, false)
    }

    pub fn id_of(&self, token: &str) -> Option<u32> {
        self.inner.token_to_id(token)
    }

    /// The name of a special token, such as `</s>`. `None` for every other id.
    pub fn special_name(&self, id: u32) -> Option<String> {
        self.special.contains(&id).then(|| self.inner.id_to_token(id)).flatten()
    }

    /// A token on its own: a special one's name, or bytes that need not be whole characters.
    pub fn spelling(&self, id: u32) -> Vec<u8> {
        self.special_name(id).map(String::into_bytes).unwrap_or_else(|| {
            let mut bytes = Vec::new();
            self.spell(id, &mut bytes);
            bytes
        })
    }

    /// Appends the bytes that a token adds when it follows other text. They need not be whole characters.
    /// Models pad their vocabulary, so an id may have no token; it adds nothing.
    pub fn spell(&self, id: u32, bytes: &mut Vec<u8>) {
        let Some(token) = self.inner.id_to_token(id) else { return };
        if self.byte_level {
            // Added tokens are stored as plain text, and so may fall outside the byte alphabet.
            let decoded: Option<Vec<u8>> = token.chars().map(byte_of_letter).collect();
            bytes.extend(decoded.unwrap_or_else(|| token.into_bytes()));
        } else if let Some(byte) = fallback_byte(&token).filter(|_| self.byte_fallback) {
            bytes.push(byte);
        } else {
            bytes.extend(self.decode_after_text(token).bytes());
        }
    }

    /// Decoders treat a text's first token apart, stripping its space, so this one is given a token to follow.
    fn decode_after_text(&self, token: String) -> String {
        const ANCHOR: &str = "a";
        let Some(decoder) = self.inner.get_decoder() else { return format!(" {token}") };
        let text = decoder.decode(vec![ANCHOR.to_owned(), token]).unwrap_or_default();
        text.strip_prefix(ANCHOR).unwrap_or(&text).to_owned()
    }
}

fn has_stage(decoder: &DecoderWrapper, test: fn(&DecoderWrapper) -> bool) -> bool {
    match decoder {
        DecoderWrapper::Sequence(stages) => stages.get_decoders().iter().any(|stage| has_stage(stage, test)),
        stage => test(stage),
    }
}

pub fn boundary_before(text: &str, index: usize) -> usize {
    (0..=index).rfind(|&index| text.is_char_boundary(index)).unwrap_or(0)
}
