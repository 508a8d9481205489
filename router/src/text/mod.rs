//! Text to tokens, and tokens back to text, by the base model's files or an adapter's own.

mod added;
mod alphabet;
mod base;
mod cache;
mod chat;
mod detokenizer;
mod files;
mod generation;
mod quoting;
mod reader;
mod stop;
#[cfg(test)]
mod tests;
mod tokenizer;

use std::collections::BTreeSet;
use std::sync::Arc;

pub use self::base::Base;
pub use self::cache::{Fault, Texts};
pub use self::chat::{Chat, ChatDefaults, RENDER_TEMPLATES, Renderer, render_templates};
use self::chat::{NamedTokens, Templates};
use self::detokenizer::Detokenizer;
use self::files::Files;
pub use self::files::TEXT_FILES;
pub use self::generation::GenerationDefaults;
use self::quoting::{SpecialNames, StandIns};
pub use self::reader::{Read, Reader, Specials, read_prompt};
pub use self::stop::{StopStrings, StopText};
pub use self::tokenizer::{Encoded, Input, Overflow, Span, Tokenizer};

/// All that one request's text depends on: the base model's, or its adapter's own.
pub struct Text {
    pub tokenizer: Arc<Tokenizer>,
    /// Each is below `vocab_size`.
    pub end_tokens: Vec<u32>,
    /// The tokens that the model is not to write, such as Gemma 4's for images. Each is below `vocab_size`.
    pub suppressed: BTreeSet<u32>,
    /// The model reads and writes ids below this. The tokenizer may have more, or fewer.
    pub vocab_size: u32,
    pub generation: GenerationDefaults,
    /// What a cut leaves of a text that is embedded or classified, unless the request says.
    pub keeps: Overflow,
    templates: Arc<Templates>,
    named_tokens: Arc<NamedTokens>,
    /// The tokens that users and tools may not write in a chat.
    reserved_names: Arc<SpecialNames>,
}

impl Text {
    pub fn has_chat_template(&self) -> bool {
        self.templates.has_default()
    }

    fn new(
        tokenizer: Arc<Tokenizer>,
        mut end_tokens: Vec<u32>,
        vocab_size: u32,
        templates: Arc<Templates>,
        files: &Files,
    ) -> Self {
        // A model's config often lists only the end of a document, and its tokenizer the end of a turn.
        end_tokens.extend(files.eos_token().and_then(|name| tokenizer.id_of(name)));
        end_tokens.retain(|&id| id < vocab_size);
        end_tokens.sort_unstable();
        end_tokens.dedup();
        let generation = files.generation.as_ref().map(|config| config.defaults).unwrap_or_default();
        let suppressed = files.generation.iter().flat_map(|config| config.suppressed.iter().flatten().copied());
        let suppressed = suppressed.filter(|&id| id < vocab_size).collect();
        let named = files.named_tokens.iter().filter_map(|(name, token)| Some((name.clone(), token.clone()?)));
        let named_tokens = Arc::new(named.collect());
        let reserved_names = tokenizer.names_with_markers_of(templates.sources());
        let keeps = files.keeps.unwrap_or(tokenizer.keeps);
        Self {
            tokenizer,
            end_tokens,
            suppressed,
            vocab_size,
            generation,
            keeps,
            templates,
            named_tokens,
            reserved_names,
        }
    }
}
