//! From a text to tokens, at a cost bounded by the token limit.

use std::sync::Arc;

use tokenizers::{Encoding, Model, OffsetType, PreTokenizer, Token};

use super::Tokenizer;
use crate::text::StandIns;

/// The first look at a huge text takes this many bytes for each token allowed; prose has about four.
const WINDOW_BYTES_PER_TOKEN: usize = 8;
/// Tokens this close to a window's cut may differ from those of the whole text.
const WINDOW_MARGIN_TOKENS: usize = 1024;
/// No more of a text is tokenised than this, or than `MOST_BYTES_PER_TOKEN` allows. Only padding has so few tokens, and
/// a refusal would otherwise wait seconds for all that a body can hold.
const MOST_BYTES: usize = 2 << 20;
const MOST_BYTES_PER_TOKEN: usize = 16;

/// A text to be tokenised.
#[derive(Clone)]
pub struct Input {
    pub text: Arc<str>,
    /// Whether the tokenizer puts BOS and the like before it.
    pub add_special_tokens: bool,
    pub(in crate::text) stand_ins: StandIns,
}

impl Input {
    /// Each special token's name in `text` is that token.
    pub fn raw(text: impl Into<Arc<str>>, add_special_tokens: bool) -> Self {
        Self { text: text.into(), add_special_tokens, stand_ins: StandIns::default() }
    }
}

/// What to do with a text that has more tokens than the limit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Overflow {
    Refuse,
    KeepFirst,
    KeepLast,
}

impl Overflow {
    pub fn cutting(on_the_left: bool) -> Self {
        if on_the_left { Self::KeepLast } else { Self::KeepFirst }
    }

    pub fn cut(self, ids: &mut Vec<u32>, limit: usize) {
        match self {
            Self::Refuse => {}
            Self::KeepFirst => ids.truncate(limit),
            Self::KeepLast => drop(ids.drain(..ids.len().saturating_sub(limit))),
        }
    }
}

/// Where a token starts and stops, in characters. `None` for one that the tokenizer put around the text.
pub type Span = Option<(usize, usize)>;

#[derive(Debug, PartialEq, Eq)]
pub enum Encoded {
    Tokens(Vec<u32>),
    /// The count is unknown if only the start of the text was read.
    TooLong(Option<usize>),
    /// More than this many bytes would have to be read.
    TooLarge(usize),
}

impl Tokenizer {
    /// Reads only as much of a huge text as it takes to pass `limit` tokens.
    pub fn encode(&self, input: &Input, limit: usize, overflow: Overflow) -> tokenizers::Result<Encoded> {
        let text = &*input.text;
        let enough = limit + WINDOW_MARGIN_TOKENS;
        let (mut window, most) = (enough * WINDOW_BYTES_PER_TOKEN, MOST_BYTES.max(limit * MOST_BYTES_PER_TOKEN));
        loop {
            // One look costs less than two that come close to it.
            if 2 * window >= text.len().min(most) {
                window = most;
            }
            let whole = window >= text.len();
            let excerpt = match overflow {
                _ if whole => text,
                Overflow::Refuse | Overflow::KeepFirst => &text[..boundary_before(text, window)],
                Overflow::KeepLast => &text[boundary_before(text, text.len() - window)..],
            };
            let mut ids =
                [self.prefix_for(input), self.encode_excerpt(input, excerpt, OffsetType::None)?.get_ids()].concat();
            if whole || ids.len() > enough {
                overflow.cut(&mut ids, limit);
                return Ok(if ids.len() > limit {
                    Encoded::TooLong(whole.then_some(ids.len()))
                } else {
                    Encoded::Tokens(ids)
                });
            }
            if window == most {
                return Ok(Encoded::TooLarge(most));
            }
            // The tokens are long ones. Aim straight past the limit, and at least double to keep the work linear.
            window *= (enough / ids.len().max(1) + 1).max(2);
        }
    }

    /// With special tokens on both sides, as transformers gives a text. A cut takes only from between them.
    pub fn encode_whole(&self, input: &Input, limit: usize, overflow: Overflow) -> tokenizers::Result<Encoded> {
        let (prefix, suffix) = (self.prefix_for(input), self.suffix_for(input));
        let (added, bare) = (prefix.len() + suffix.len(), Input { add_special_tokens: false, ..input.clone() });
        Ok(match self.encode(&bare, limit.saturating_sub(added), overflow)? {
            Encoded::Tokens(_) if added > limit => Encoded::TooLong(None),
            Encoded::Tokens(ids) => Encoded::Tokens([prefix, &ids, suffix].concat()),
            Encoded::TooLong(count) => Encoded::TooLong(count.map(|count| count + added)),
            too_large => too_large,
        })
    }

    /// One for each token of `encode_whole`.
    pub fn spans(&self, input: &Input) -> tokenizers::Result<Vec<Span>> {
        let encoding = self.encode_excerpt(input, &input.text, OffsetType::Char)?;
        let [before, after] = [self.prefix_for(input), self.suffix_for(input)].map(|ids| ids.iter().map(|_| None));
        Ok(before.chain(encoding.get_offsets().iter().copied().map(Some)).chain(after).collect())
    }

    /// Each token's id, its raw piece of the vocabulary, and where it starts and stops, in characters.
    pub fn encode_with_offsets(&self, input: &Input) -> tokenizers::Result<Vec<(u32, String, usize, usize)>> {
        let encoding = self.encode_excerpt(input, &input.text, OffsetType::Char)?;
        let tokens = encoding.get_ids().iter().zip(encoding.get_tokens()).zip(encoding.get_offsets());
        let prefix = self.prefix_for(input).iter().map(|&id| (id, self.piece(id), 0, 0));
        Ok(prefix.chain(tokens.map(|((&id, piece), &(start, stop))| (id, piece.clone(), start, stop))).collect())
    }

    fn prefix_for(&self, input: &Input) -> &[u32] {
        if input.add_special_tokens { &self.prefix } else { &[] }
    }

    fn suffix_for(&self, input: &Input) -> &[u32] {
        if input.add_special_tokens { &self.suffix } else { &[] }
    }

    fn piece(&self, id: u32) -> String {
        self.special_name(id).or_else(|| self.inner.id_to_token(id)).unwrap_or_default()
    }

    fn encode_excerpt(&self, input: &Input, excerpt: &str, offsets: OffsetType) -> tokenizers::Result<Encoding> {
        match offsets {
            _ if !input.stand_ins.is_empty() => self.encode_quoted(input, excerpt, offsets),
            OffsetType::None => self.inner.encode_fast(excerpt, false),
            _ => self.inner.encode_char_offsets(excerpt, false),
        }
    }

    /// The library's stages, with one more: once added tokens have been found, stand-ins turn back into characters.
    fn encode_quoted(&self, input: &Input, excerpt: &str, offsets: OffsetType) -> tokenizers::Result<Encoding> {
        let mut words = self.inner.get_added_vocabulary().extract_and_normalize(self.inner.get_normalizer(), excerpt);
        words.normalize(|text| {
            text.map(|letter| input.stand_ins.original(letter).unwrap_or(letter));
            Ok(())
        })?;
        if let Some(pre_tokenizer) = self.inner.get_pre_tokenizer() {
            pre_tokenizer.pre_tokenize(&mut words)?;
        }
        words.tokenize(|word| self.tokenize_as_text(word.get()))?;
        self.inner.post_process(words.into_encoding(None, 0, offsets)?, None, false)
    }

    /// Some models merge a name's characters into the special token itself. Then each character is taken alone.
    fn tokenize_as_text(&self, word: &str) -> tokenizers::Result<Vec<Token>> {
        let (model, mut tokens) = (self.inner.get_model(), Vec::new());
        for token in model.tokenize(word)? {
            let (start, end) = token.offsets;
            let Some(name) = self.special.get(&token.id).filter(|name| word.get(start..end) == Some(name)) else {
                tokens.push(token);
                continue;
            };
            for (place, letter) in name.char_indices() {
                let offsets = (start + place, start + place + letter.len_utf8());
                tokens.extend(model.tokenize(&letter.to_string())?.into_iter().map(|it| Token { offsets, ..it }));
            }
        }
        Ok(tokens)
    }
}

fn boundary_before(text: &str, index: usize) -> usize {
    (0..=index).rfind(|&index| text.is_char_boundary(index)).unwrap_or(0)
}
