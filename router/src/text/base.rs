//! The base model's text files, which adapters fall back on.

use std::collections::BTreeMap;
use std::io::ErrorKind;
use std::path::Path;
use std::sync::Arc;

use serde_json::Value;

use super::added::additions;
use super::files::{self, BrokenFile, CONFIG_FILES, Files, TOKENIZER, TOKENIZER_CONFIG, TemplateSources};
use super::generation::token_ids;
use super::{GenerationDefaults, Templates, Text, Tokenizer};
use crate::pb;

const KEY: &str = "base";

pub struct Base {
    pub(super) text: Arc<Text>,
    pub(super) files: Files,
    /// The folder's own, whatever the operator put in their place.
    pub(super) shipped_templates: Option<TemplateSources>,
}

impl Base {
    /// `config_path` is `--tokenizer-config-path`, and `template` the text of `--chat-template`. Blocks.
    pub fn read(
        folder: &Path,
        built: pb::BuiltTokenizer,
        config_path: Option<&Path>,
        template: Option<String>,
        vocab_size: u32,
    ) -> Result<Self, String> {
        let broken = |error: BrokenFile| {
            let path = folder.join(error.name);
            format!("cannot read {}: {}; repair the file or download it again", path.display(), error.cause)
        };
        let mut shipped = read_files(folder).map_err(broken)?;
        shipped.named_tokens.extend(built.named_tokens.into_iter().map(|(role, token)| (role, Some(token))));
        let mut replacement = config_path.map(read_replacement).transpose()?.unwrap_or_default();
        if template.is_some() {
            replacement.templates =
                Some(TemplateSources { file: "`--chat-template`", default: template, tool_use: None });
        }
        let files = shipped.under(&replacement);
        let tokenizer = if built.json.is_empty() {
            extended(read_tokenizer(&folder.join(TOKENIZER))?, &files)
        } else {
            let unreadable = |error| format!("cannot read the tokenizer that transformers built: {error}");
            // transformers has already added the tokens of the folder's own configs.
            let added = Files { named_tokens: files.named_tokens.clone(), ..replacement };
            extended(Tokenizer::parse(&built.json, KEY.to_owned()).map_err(unreadable)?, &added)
        };

        let end_tokens = match files.end_tokens() {
            Some(listed) => listed,
            None => configured_end_tokens(&read_model_config(folder).map_err(broken)?),
        };
        let templates = Arc::new(files.templates.as_ref().map(Templates::of_base).unwrap_or_default());
        let text = Arc::new(Text::new(Arc::new(tokenizer), end_tokens, vocab_size, templates, &files));
        Ok(Self { text, files, shipped_templates: shipped.templates })
    }

    /// Logs what the files decide for every request.
    pub fn announce(&self, follows_generation_config: bool) {
        if self.text.end_tokens.is_empty() {
            tracing::warn!("the model names no end token, so only length and stop strings will end an answer");
        }
        let GenerationDefaults { temperature, top_k, top_p, min_p, repetition_penalty, .. } =
            if follows_generation_config { self.text.generation } else { GenerationDefaults::default() };
        tracing::info!(
            "/v1 defaults: temperature {}, top_k {}, top_p {}, min_p {}, repetition_penalty {}",
            temperature.unwrap_or(1.0),
            top_k.unwrap_or(0),
            top_p.unwrap_or(1.0),
            min_p.unwrap_or(0.0),
            repetition_penalty.unwrap_or(1.0)
        );
    }
}

fn read_files(folder: &Path) -> Result<Files, BrokenFile> {
    let mut contents = BTreeMap::new();
    for &name in CONFIG_FILES {
        contents.extend(read_if_there(folder, name)?.map(|bytes| (name, bytes)));
    }
    Files::parse(&contents)
}

/// A multimodal model may list them only for its language model.
fn configured_end_tokens(config: &Value) -> Vec<u32> {
    [config, &config["text_config"]].iter().find_map(|it| token_ids(&it["eos_token_id"])).unwrap_or_default()
}

fn read_model_config(folder: &Path) -> Result<Value, BrokenFile> {
    let name = "config.json";
    read_if_there(folder, name)?.map_or(Ok(Value::Null), |bytes| files::read_object(name, &bytes).map(Value::Object))
}

fn read_if_there(folder: &Path, name: &str) -> Result<Option<Vec<u8>>, BrokenFile> {
    match std::fs::read(folder.join(name)) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        read => read.map(Some).map_err(|error| BrokenFile::new(name, error)),
    }
}

fn read_replacement(path: &Path) -> Result<Files, String> {
    let parse = |bytes| Files::parse(&[(TOKENIZER_CONFIG, bytes)].into()).map_err(|error| error.cause);
    std::fs::read(path).map_err(|error| error.to_string()).and_then(parse).map_err(|cause| {
        format!("cannot read {}: {cause}; give `--tokenizer-config-path` a {TOKENIZER_CONFIG}", path.display())
    })
}

fn read_tokenizer(path: &Path) -> Result<Tokenizer, String> {
    let tokenizer = std::fs::read(path).map_err(Into::into).and_then(|json| Tokenizer::parse(&json, KEY.to_owned()));
    tokenizer.map_err(|error| {
        format!("cannot read {}: {error}; write it with transformers' `AutoTokenizer.save_pretrained`", path.display())
    })
}

/// With the tokens that `files` add.
fn extended(tokenizer: Tokenizer, files: &Files) -> Tokenizer {
    let additions = additions(&tokenizer, files);
    if additions.is_empty() {
        return tokenizer;
    }
    tokenizer.with(additions, KEY.to_owned()).unwrap_or_else(|error| {
        tracing::warn!("using {TOKENIZER} without the tokens that {TOKENIZER_CONFIG} adds: {error}");
        tokenizer
    })
}
