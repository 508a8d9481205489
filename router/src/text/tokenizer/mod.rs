//! Builds a tokenizer: the base's from its file, and an adapter's as a copy with other tokens.

mod encoding;
mod spelling;

use std::collections::{HashMap, HashSet};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use tokenizers::{
    AddedToken, AddedVocabulary, DecoderWrapper, Encoding, PreTokenizerWrapper, Token, TruncationDirection,
};

pub use self::encoding::{Encoded, Input, Overflow, Span};
use super::SpecialNames;
use super::added::{Additions, OwnTokens, check_cost};
use super::files::without_mark;
use crate::error::Quoted;

pub struct Tokenizer {
    inner: tokenizers::Tokenizer,
    key: String,
    /// BOS and the like.
    prefix: Vec<u32>,
    /// What goes after a text that is embedded or classified. A prompt gets none: trainers save their tokenizer with an
    /// end token there, which would close the prompt.
    suffix: Vec<u32>,
    /// As its file was last used. transformers goes by that where the config has no `truncation_side`.
    pub(super) keeps: Overflow,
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
        let cuts_left = inner.get_truncation().is_some_and(|it| it.direction == TruncationDirection::Left);
        // Trainers save these settings with the tokenizer, where they would cut or pad prompts in silence.
        inner.with_truncation(None)?.with_padding(None);
        let added = inner.get_added_tokens_decoder().into_iter();
        let special: HashMap<_, _> = added.filter(|(_, it)| it.special).map(|(id, it)| (id, it.content)).collect();
        let has = |test| inner.get_decoder().is_some_and(|decoder| has_stage(decoder, test));
        let (prefix, suffix) = ids_around_text(&inner)?;
        let mut tokenizer = Self {
            prefix,
            suffix,
            keeps: Overflow::cutting(cuts_left),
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
            let OwnTokens { added_tokens, prefix, suffix, prefix_space, cuts_left, steps, model } =
                serde_json::from_slice(json)?;
            let additions = added_tokens.into_iter().map(|placed| (placed.id, placed.token)).collect();
            let (mut inner, mut kept) = (self.inner.clone(), self.added_tokens());
            if let Some(model) = model {
                inner.with_model(model);
                kept.clear();
            }
            if let Some(steps) = steps {
                inner.with_normalizer(steps.normalizer)?.with_pre_tokenizer(Some(steps.pre_tokenizer));
            }
            if let Some((adds, mut stage)) = prefix_space.zip(inner.get_pre_tokenizer().cloned()) {
                set_prefix_space(&mut stage, adds);
                inner.with_pre_tokenizer(Some(stage));
            }
            let own =
                self.rebuild(inner, kept, additions, key).map_err(|error| format!("its added tokens: {error}"))?;
            Ok(Self {
                prefix: prefix.unwrap_or_else(|| self.prefix.clone()),
                suffix: suffix.unwrap_or_else(|| self.suffix.clone()),
                keeps: cuts_left.map_or(self.keeps, Overflow::cutting),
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
            None => Ok(Self {
                prefix: self.prefix.clone(),
                suffix: self.suffix.clone(),
                keeps: self.keeps,
                ..Self::new(inner, key)?
            }),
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

    pub fn id_of(&self, token: &str) -> Option<u32> {
        self.inner.token_to_id(token)
    }

    /// The name of a special token, such as `</s>`. `None` for every other id.
    pub fn special_name(&self, id: u32) -> Option<String> {
        self.special.get(&id).cloned()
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

fn set_prefix_space(stage: &mut PreTokenizerWrapper, adds: bool) {
    match stage {
        PreTokenizerWrapper::Sequence(stages) => stages.as_mut().iter_mut().for_each(|it| set_prefix_space(it, adds)),
        PreTokenizerWrapper::ByteLevel(stage) => stage.add_prefix_space = adds,
        _ => {}
    }
}

fn has_stage(decoder: &DecoderWrapper, test: fn(&DecoderWrapper) -> bool) -> bool {
    match decoder {
        DecoderWrapper::Sequence(stages) => stages.get_decoders().iter().any(|stage| has_stage(stage, test)),
        stage => test(stage),
    }
}
