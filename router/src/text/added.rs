//! The tokens that an adapter or a config file adds to a tokenizer, or describes anew.

use std::collections::{BTreeMap, HashSet};

use serde::Deserialize;
use tokenizers::models::bpe::BPE;
use tokenizers::{AddedToken, NormalizerWrapper, PreTokenizerWrapper};

use super::Tokenizer;
use super::files::Files;
use crate::error::Quoted;

/// The library matches added tokens with an automaton, which takes a few hundred bytes for each of theirs to build.
/// Speech models, which add the most, have 66,000 tokens of 11 bytes.
const MAX_TOKENS: usize = 1 << 17;
const MAX_TOTAL_BYTES: usize = 1 << 20;
const MAX_TOKEN_BYTES: usize = 256;

pub type Additions = BTreeMap<u32, AddedToken>;

/// All that the loader keeps of an adapter's `tokenizer.json`. No step of the adapter's is ever run.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct OwnTokens {
    pub added_tokens: Vec<PlacedToken>,
    /// The ids that go before a prompt.
    pub prefix: Option<Vec<u32>>,
    /// And those after a text that is embedded or classified.
    pub suffix: Option<Vec<u32>>,
    /// Whether the base's byte-level step is to put a space before a text.
    pub prefix_space: Option<bool>,
    pub cuts_left: Option<bool>,
    pub steps: Option<StockSteps>,
    /// With this, `added_tokens` replace the base's.
    pub model: Option<BPE>,
}

/// In place of the base's. They are the loader's own copy of steps that transformers has.
#[derive(Deserialize)]
pub struct StockSteps {
    pub normalizer: Option<NormalizerWrapper>,
    pub pre_tokenizer: PreTokenizerWrapper,
}

#[derive(Deserialize)]
pub struct PlacedToken {
    pub id: u32,
    #[serde(flatten)]
    pub token: AddedToken,
}

/// Refuses tokens that would take too much memory to build, or too much time to match.
pub fn check_cost(tokens: &[&AddedToken]) -> Result<(), String> {
    if tokens.len() > MAX_TOKENS || tokens.iter().map(|token| token.content.len()).sum::<usize>() > MAX_TOTAL_BYTES {
        return Err(format!(
            "they are over the limit of {MAX_TOKENS} tokens, and {} MiB in all",
            MAX_TOTAL_BYTES >> 20
        ));
    }
    for AddedToken { content, lstrip, rstrip, .. } in tokens {
        if content.len() > MAX_TOKEN_BYTES {
            return Err(format!("{} is over the limit of {MAX_TOKEN_BYTES} bytes", Quoted(content)));
        }
        // In a run of spaces, each match would take all the rest of the run.
        if (*lstrip || *rstrip) && content.trim().is_empty() {
            return Err(format!("{content:?} is only white space, so it cannot have `lstrip` or `rstrip`"));
        }
    }
    Ok(())
}

/// What `files` say that `tokenizer` does not.
pub fn additions(tokenizer: &Tokenizer, files: &Files) -> Additions {
    let known = tokenizer.added_tokens();
    let special: HashSet<&String> = files.named_tokens.values().flatten().chain(&files.extra_tokens).collect();
    let mut all = known.clone();
    for (&id, content) in &files.listed_tokens {
        if known.get(&id).is_none_or(|token| token.content != *content) {
            all.insert(id, AddedToken::from(content, special.contains(content)));
        }
    }
    all.extend(files.described_tokens.clone());
    for content in special {
        if let Some(id) = tokenizer.id_of(content) {
            all.entry(id).or_insert_with(|| AddedToken::from(content, true));
        }
    }
    // An end token that was added as plain text would be spelt out at the end of every answer.
    all.values_mut().filter(|token| Some(&*token.content) == files.eos_token()).for_each(|it| it.special = true);
    all.retain(|id, token| known.get(id) != Some(token));
    all
}
