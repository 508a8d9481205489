//! The words of tokenizers that were converted from SentencePiece, such as Llama 2's, Mistral's and Gemma's.
//!
//! The library merges such a text as one word. But a merge makes a token, so none joins a letter to the space after it
//! unless some token has the two side by side. Everywhere else the text can be cut, and its ids stay the same.

use std::collections::HashSet;

use serde_json::json;
use tokenizers::models::bpe::BPE;
use tokenizers::pre_tokenizers::metaspace::PrependScheme;
use tokenizers::{Model, PreTokenizerWrapper, Tokenizer};

use crate::text::alphabet::SPACE_MARK;

pub struct SentencePiece {
    /// Added tokens are looked for in what the normaliser writes, so `cut` cannot do its work for it.
    pub needs_normalizer: bool,
    lead: Lead,
    /// The letters that are tokens, and that no token has before a space.
    ends_word: HashSet<char>,
}

/// Which parts of a text, between its added tokens, are given a space to start with.
#[derive(Clone, Copy)]
enum Lead {
    None,
    All,
    AllThatLackIt,
    FirstIfItLacksIt,
}

impl SentencePiece {
    pub fn of(library: &Tokenizer, model: &BPE) -> Option<Self> {
        let lead = lead_of(library)?;
        if model.ignore_merges || model.token_to_id(SPACE_MARK).is_none() {
            return None;
        }
        let vocab = model.get_vocab();
        let mut ends_word: HashSet<char> = vocab.keys().filter_map(|token| token.parse().ok()).collect();
        for letter in vocab.keys().flat_map(|token| before_spaces(token)).map(|(letter, _)| letter) {
            ends_word.remove(&letter);
        }
        let needs_normalizer = library.get_normalizer().is_some()
            && library.get_added_tokens_decoder().values().any(|token| token.normalized);
        Some(Self { needs_normalizer, lead: if needs_normalizer { Lead::None } else { lead }, ends_word })
    }

    /// Gives each word with its spaces marked.
    pub fn cut(
        &self,
        part: &str,
        is_first: bool,
        mut take: impl FnMut(&str) -> tokenizers::Result<()>,
    ) -> tokenizers::Result<()> {
        let mut marked = part.replace(' ', SPACE_MARK);
        let leads = match self.lead {
            Lead::None => false,
            Lead::All => true,
            Lead::AllThatLackIt => !marked.starts_with(SPACE_MARK),
            Lead::FirstIfItLacksIt => is_first && !marked.starts_with(SPACE_MARK),
        };
        if leads && !part.is_empty() {
            marked.insert_str(0, SPACE_MARK);
        }
        let mut start = 0;
        for (_, end) in before_spaces(&marked).filter(|(letter, _)| self.ends_word.contains(letter)) {
            take(&marked[start..end])?;
            start = end;
        }
        take(&marked[start..])
    }
}

/// Each letter that a space follows, and where that space is.
fn before_spaces(marked: &str) -> impl Iterator<Item = (char, usize)> {
    marked.match_indices(SPACE_MARK).filter_map(|(at, _)| Some((marked[..at].chars().next_back()?, at)))
}

/// `None` unless marking spaces is all that happens to a text before it is merged.
fn lead_of(library: &Tokenizer) -> Option<Lead> {
    let replace = json!({"type": "Replace", "pattern": {"String": " "}, "content": SPACE_MARK});
    let prepend = json!({"type": "Sequence", "normalizers": [{"type": "Prepend", "prepend": SPACE_MARK}, replace]});
    // Gemma's. It finds no space, since they have been replaced.
    let split = json!({"type": "Split", "pattern": {"String": " "}, "behavior": "MergedWithPrevious", "invert": false});
    match (library.get_normalizer().map(|stage| json!(stage)), library.get_pre_tokenizer()) {
        (Some(normalizer), None) if normalizer == prepend => Some(Lead::All),
        (Some(normalizer), splitter) if normalizer == replace && splitter.is_none_or(|it| json!(it) == split) => {
            Some(Lead::None)
        }
        (None, Some(PreTokenizerWrapper::Metaspace(stage)))
            if !stage.split && stage.get_replacement().to_string() == SPACE_MARK =>
        {
            Some(match stage.prepend_scheme {
                PrependScheme::Never => Lead::None,
                PrependScheme::Always => Lead::AllThatLackIt,
                PrependScheme::First => Lead::FirstIfItLacksIt,
            })
        }
        _ => None,
    }
}
