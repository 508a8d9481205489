//! A tokenizer: encodes prompts at a cost bounded by the token limit, and spells single tokens as bytes.

use std::collections::{HashMap, HashSet};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use tokenizers::{
    AddedToken, AddedVocabulary, Decoder, DecoderWrapper, Encoding, Model, OffsetType, PreTokenizer, Token,
};

use super::added::{Additions, OwnTokens, check_cost};
use super::alphabet::{byte_of_letter, fallback_byte};
use super::files::without_mark;
use super::{SpecialNames, StandIns};
use crate::error::Quoted;

/// The first look at a huge text takes this many bytes for each token allowed; prose has about four.
const WINDOW_BYTES_PER_TOKEN: usize = 8;
/// Tokens this close to a window's cut may differ from those of the whole text.
const WINDOW_MARGIN_TOKENS: usize = 1024;
/// No more of a text is tokenised than this, or than `MOST_BYTES_PER_TOKEN` allows. Only padding has so few tokens, and
/// a refusal would otherwise wait seconds for all that a body can hold.
const MOST_BYTES: usize = 2 << 20;
const MOST_BYTES_PER_TOKEN: usize = 16;

pub struct Tokenizer {
    inner: tokenizers::Tokenizer,
    key: String,
    /// BOS and the like.
    prefix: Vec<u32>,
    /// What goes after a text that is embedded or classified. A prompt gets none: trainers save their tokenizer with an
    /// end token there, which would close the prompt.
    suffix: Vec<u32>,
    /// The special tokens' names, by id.
    special: HashMap<u32, String>,
    pub(super) special_names: Arc<SpecialNames>,
    byte_level: bool,
    byte_fallback: bool,
    /// It puts a space before a text's first word, as SentencePiece does. That space was never written.
    adds_space: bool,
    /// The added tokens after which it does so again.
    adds_space_after: HashSet<u32>,
}

/// A text to be tokenised.
#[derive(Clone)]
pub struct Input {
    pub text: Arc<str>,
    /// Whether the tokenizer puts BOS and the like before it.
    pub add_special_tokens: bool,
    pub(super) stand_ins: StandIns,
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
    /// For the base's file alone, since its steps are run.
    pub fn parse(json: &[u8], key: String) -> tokenizers::Result<Self> {
        without_panic(|| {
            let tokenizer = Self::new(tokenizers::Tokenizer::from_bytes(without_mark(json))?, key)?;
            let _ = tokenizer.inner.encode("a", true).map(|encoding| tokenizer.decode(encoding.get_ids()));
            Ok(tokenizer)
        })
    }

    pub fn new(mut inner: tokenizers::Tokenizer, key: String) -> tokenizers::Result<Self> {
        // Trainers save these settings with the tokenizer, where they would cut or pad prompts in silence.
        inner.with_truncation(None)?.with_padding(None);
        let added = inner.get_added_tokens_decoder().into_iter();
        let special: HashMap<_, _> = added.filter(|(_, it)| it.special).map(|(id, it)| (id, it.content)).collect();
        let has = |test| inner.get_decoder().is_some_and(|decoder| has_stage(decoder, test));
        let (prefix, suffix) = ids_around_text(&inner)?;
        let mut tokenizer = Self {
            prefix,
            suffix,
            special_names: Arc::new(SpecialNames::new(special.values().cloned().collect())),
            special,
            byte_level: has(|stage| matches!(stage, DecoderWrapper::ByteLevel(_))),
            byte_fallback: has(|stage| matches!(stage, DecoderWrapper::ByteFallback(_))),
            adds_space: false,
            adds_space_after: HashSet::new(),
            inner,
            key,
        };
        tokenizer.find_added_spaces();
        Ok(tokenizer)
    }

    /// A normaliser or a pre-tokeniser may add them, by several rules, so the tokenizer is tried.
    fn find_added_spaces(&mut self) {
        let ids = |text: String| self.inner.encode_fast(text, false).map_or(Vec::new(), |it| it.get_ids().to_vec());
        let is_spaced = |id: Option<&u32>| id.is_some_and(|&id| self.spelling(id).starts_with(b" "));
        if !is_spaced(ids("a".to_owned()).first()) {
            return;
        }
        let adds_space = |(id, token): (u32, AddedToken)| {
            let joined = ids(format!("{}a", token.content));
            // Where a written space gives the same ids, one after an ordinary word is taken to be written.
            let is_certain = || token.special || joined != ids(format!("{} a", token.content));
            (joined.first() == Some(&id) && is_spaced(joined.get(1)) && is_certain()).then_some(id)
        };
        (self.adds_space, self.adds_space_after) =
            (true, self.added_tokens().into_iter().filter_map(adds_space).collect());
    }

    /// Whether a space that comes next is the tokenizer's own. `None` is the start of a text.
    pub fn adds_space_after(&self, id: Option<u32>) -> bool {
        id.map_or(self.adds_space, |id| self.adds_space_after.contains(&id))
    }

    /// A copy with these tokens under these ids.
    pub fn with(&self, additions: Additions, key: String) -> tokenizers::Result<Self> {
        self.rebuild(self.inner.clone(), self.added_tokens(), additions, key)
    }

    /// A copy with an adapter's tokens. `json` is an `OwnTokens`.
    pub fn with_own(&self, json: &[u8], key: String) -> tokenizers::Result<Self> {
        without_panic(|| {
            let OwnTokens { added_tokens, prefix, suffix, model } = serde_json::from_slice(json)?;
            let additions = added_tokens.into_iter().map(|placed| (placed.id, placed.token)).collect();
            let (mut inner, mut kept) = (self.inner.clone(), self.added_tokens());
            if let Some(model) = model {
                inner.with_model(model);
                kept.clear();
            }
            let own =
                self.rebuild(inner, kept, additions, key).map_err(|error| format!("its added tokens: {error}"))?;
            Ok(Self {
                prefix: prefix.unwrap_or_else(|| self.prefix.clone()),
                suffix: suffix.unwrap_or_else(|| self.suffix.clone()),
                ..own
            })
        })
    }

    fn rebuild(
        &self,
        mut inner: tokenizers::Tokenizer,
        mut tokens: Additions,
        additions: Additions,
        key: String,
    ) -> tokenizers::Result<Self> {
        let known = self.inner.get_added_vocabulary().get_added_tokens_decoder();
        let new = additions.iter().filter(|&(id, token)| known.get(id) != Some(token));
        check_cost(&new.map(|(_, token)| token).collect::<Vec<_>>())?;
        tokens.extend(additions.clone());
        // The library hands out ids in order, so a reserved token is renamed by adding all of them anew.
        inner.with_added_vocabulary(AddedVocabulary::new()).add_tokens(tokens.into_values())?;
        match additions.iter().find(|&(&id, token)| inner.token_to_id(&token.content) != Some(id)) {
            Some((id, token)) => Err(format!("{} cannot have id {id}", Quoted(&token.content)).into()),
            None => Ok(Self { prefix: self.prefix.clone(), suffix: self.suffix.clone(), ..Self::new(inner, key)? }),
        }
    }

    /// Tokenizers with equal keys are equal.
    pub fn key(&self) -> &str {
        &self.key
    }

    pub fn added_tokens(&self) -> Additions {
        self.inner.get_added_tokens_decoder().into_iter().collect()
    }

    /// The special tokens' names, and the other added tokens that these templates use as markers. DeepSeek's tokenizer,
    /// for one, does not call the start of a turn special. Added words and runs of spaces are no markers.
    pub(super) fn names_with_markers_of<'a>(&self, templates: impl Iterator<Item = &'a str>) -> Arc<SpecialNames> {
        let is_marker = |name: &str| name.starts_with(['<', '[']) && name.ends_with(['>', ']']);
        let added = self.inner.get_added_vocabulary().get_added_tokens_decoder().values();
        let plain = added.filter(|it| !it.special && is_marker(&it.content)).map(|it| it.content.clone());
        let plain = SpecialNames::new(plain.collect());
        let used: HashSet<&str> = templates.flat_map(|template| plain.all_in(template)).collect();
        if used.is_empty() {
            return self.special_names.clone();
        }
        Arc::new(SpecialNames::new(self.special.values().cloned().chain(used.into_iter().map(String::from)).collect()))
    }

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

    /// A whole text as it was written, special tokens included.
    pub fn decode(&self, ids: &[u32]) -> String {
        let (mut bytes, mut previous) = (Vec::new(), None);
        for &id in ids {
            let spelling = self.spelling(id);
            let is_added_space = self.adds_space_after(previous.replace(id)) && spelling.starts_with(b" ");
            bytes.extend(&spelling[usize::from(is_added_space)..]);
        }
        String::from_utf8_lossy(&bytes).into_owned()
    }

    pub fn id_of(&self, token: &str) -> Option<u32> {
        self.inner.token_to_id(token)
    }

    /// The name of a special token, such as `</s>`. `None` for every other id.
    pub fn special_name(&self, id: u32) -> Option<String> {
        self.special.get(&id).cloned()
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
            // An added token is stored as plain text, though its letters may be in the byte alphabet, as `é` is.
            let is_added = self.inner.get_added_vocabulary().get_added_tokens_decoder().contains_key(&id);
            let decoded: Option<Vec<u8>> = token.chars().map(byte_of_letter).collect();
            let is_piece = || self.inner.get_model().token_to_id(&token).is_some();
            let decoded = decoded.filter(|_| !is_added || is_piece());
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

/// The library panics at some broken files, and at others only once they are used.
fn without_panic(build: impl FnOnce() -> tokenizers::Result<Tokenizer>) -> tokenizers::Result<Tokenizer> {
    catch_unwind(AssertUnwindSafe(build)).unwrap_or_else(|_| Err("its parts do not fit together".into()))
}

/// What the post-processor puts before a text, and after it.
fn ids_around_text(library: &tokenizers::Tokenizer) -> tokenizers::Result<(Vec<u32>, Vec<u32>)> {
    const TEXT: u32 = u32::MAX;
    let text = Encoding::from_tokens(vec![Token::new(TEXT, String::new(), (0, 0))], 0);
    let processed = library.post_process(text, None, true)?;
    let mut sides = processed.get_ids().split(|&id| id == TEXT).map(<[u32]>::to_vec);
    Ok((sides.next().unwrap_or_default(), sides.next_back().unwrap_or_default()))
}

fn has_stage(decoder: &DecoderWrapper, test: fn(&DecoderWrapper) -> bool) -> bool {
    match decoder {
        DecoderWrapper::Sequence(stages) => stages.get_decoders().iter().any(|stage| has_stage(stage, test)),
        stage => test(stage),
    }
}

fn boundary_before(text: &str, index: usize) -> usize {
    (0..=index).rfind(|&index| text.is_char_boundary(index)).unwrap_or(0)
}
