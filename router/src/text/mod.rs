//! Text to tokens, and tokens back to text, by the base model's files or an adapter's own.

mod added;
mod alphabet;
mod base;
mod cache;
mod chat;
mod detokenizer;
mod files;
mod quoting;
mod reader;
mod stop;
#[cfg(test)]
mod tests;
mod tokenizer;

use std::sync::Arc;

use serde_json::Value;

pub use self::base::Base;
pub use self::cache::{Fault, Texts};
pub use self::chat::{Chat, RENDER_TEMPLATES, Renderer, render_templates};
use self::chat::{NamedTokens, Templates};
use self::detokenizer::Detokenizer;
use self::files::Files;
pub use self::files::TEXT_FILES;
use self::quoting::{SpecialNames, StandIns};
pub use self::reader::{Read, Reader, Specials, read_prompt};
pub use self::stop::{StopStrings, StopText};
pub use self::tokenizer::{Encoded, Input, Overflow, Tokenizer};

/// All that one request's text depends on: the base model's, or its adapter's own.
pub struct Text {
    pub tokenizer: Arc<Tokenizer>,
    /// Each is below `vocab_size`.
    pub end_tokens: Vec<u32>,
    /// The model reads and writes ids below this. The tokenizer may have more, or fewer.
    pub vocab_size: u32,
    pub generation: GenerationDefaults,
    templates: Arc<Templates>,
    named_tokens: Arc<NamedTokens>,
}

/// From `generation_config.json`, for the fields that a `/v1` request leaves out.
#[derive(Clone, Copy, Debug, Default)]
pub struct GenerationDefaults {
    pub temperature: Option<f64>,
    pub top_k: Option<u64>,
    pub top_p: Option<f64>,
    pub min_p: Option<f64>,
    pub repetition_penalty: Option<f64>,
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
        end_tokens.retain(|&id| id < vocab_size);
        end_tokens.sort_unstable();
        end_tokens.dedup();
        let generation = files.generation.as_ref().map(GenerationDefaults::of).unwrap_or_default();
        let named = files.named_tokens.iter().filter_map(|(name, token)| Some((name.clone(), token.clone()?)));
        Self { tokenizer, end_tokens, vocab_size, generation, templates, named_tokens: Arc::new(named.collect()) }
    }
}

impl GenerationDefaults {
    fn of(config: &Value) -> Self {
        Self {
            temperature: config["temperature"].as_f64().filter(|&value| value >= 0.0),
            top_k: config["top_k"].as_u64(),
            top_p: config["top_p"].as_f64().filter(|&value| value > 0.0 && value <= 1.0),
            min_p: config["min_p"].as_f64().filter(|value| (0.0..=1.0).contains(value)),
            repetition_penalty: config["repetition_penalty"].as_f64().filter(|&value| value > 0.0),
        }
    }
}
