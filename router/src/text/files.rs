//! What one folder's text files say, read as transformers reads them. A folder may have any of them, or none.

use std::collections::BTreeMap;

use serde_json::{Map, Value};
use tokenizers::AddedToken;

use super::Overflow;
use super::generation::{GenerationConfig, token_id};

pub const TOKENIZER: &str = "tokenizer.json";
pub const TOKENIZER_CONFIG: &str = "tokenizer_config.json";
pub const ADDED_TOKENS: &str = "added_tokens.json";
const SPECIAL_TOKENS: &str = "special_tokens_map.json";
const TEMPLATE: &str = "chat_template.jinja";
const TOOL_TEMPLATE: &str = "additional_chat_templates/tool_use.jinja";
const TEMPLATE_JSON: &str = "chat_template.json";
const GENERATION: &str = "generation_config.json";

pub const TEXT_FILES: [&str; 8] =
    [TOKENIZER, TOKENIZER_CONFIG, SPECIAL_TOKENS, ADDED_TOKENS, TEMPLATE, TEMPLATE_JSON, TOOL_TEMPLATE, GENERATION];
/// Those that `Files::parse` reads: all but the tokenizer.
pub const CONFIG_FILES: &[&str] = TEXT_FILES.split_at(1).1;

/// In one config. A tiny value takes a hundred times its text once it is parsed.
const MAX_VALUES: usize = 1 << 20;

/// A file's name and what is wrong with it.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{name}: {cause}")]
pub struct BrokenFile {
    pub name: String,
    pub cause: String,
}

impl BrokenFile {
    pub fn new(name: &str, cause: impl ToString) -> Self {
        // A parser's message may quote any amount of the file.
        Self { name: name.to_owned(), cause: cause.to_string().chars().take(400).collect() }
    }
}

#[derive(Clone, Default)]
pub struct Files {
    /// `bos_token` and the like. `None` takes away one that the base has.
    pub named_tokens: BTreeMap<String, Option<String>>,
    /// Special tokens that have no role.
    pub extra_tokens: Vec<String>,
    /// From `added_tokens_decoder`, which also says how each is matched.
    pub described_tokens: BTreeMap<u32, AddedToken>,
    /// From `added_tokens.json`.
    pub listed_tokens: BTreeMap<u32, String>,
    pub templates: Option<TemplateSources>,
    pub generation: Option<GenerationConfig>,
    /// From `truncation_side`.
    pub keeps: Option<Overflow>,
}

#[derive(Clone, Debug)]
pub struct TemplateSources {
    pub file: &'static str,
    pub default: Option<String>,
    pub tool_use: Option<String>,
}

impl Files {
    /// `contents` holds those of `CONFIG_FILES` that the folder has.
    pub fn parse(contents: &BTreeMap<&str, Vec<u8>>) -> Result<Self, BrokenFile> {
        let text = |name| contents.get(name).map(|bytes| read_text(name, bytes)).transpose();
        let object = |name| contents.get(name).map(|bytes| read_object(name, bytes)).transpose();
        let config = object(TOKENIZER_CONFIG)?.unwrap_or_default();
        let special = object(SPECIAL_TOKENS)?.unwrap_or_default();
        let generation = object(GENERATION)?.as_ref().map(GenerationConfig::parse).transpose();
        let generation = generation.map_err(|cause| BrokenFile::new(GENERATION, cause))?;
        let keeps = config.get("truncation_side").and_then(Value::as_str).map(|side| Overflow::cutting(side == "left"));
        let mut files = Self { generation, keeps, ..Self::default() };

        // The map is the older of the two, and has the last word only beside a config as old as itself.
        let described = config.get("added_tokens_decoder").filter(|tokens| !tokens.is_null());
        let in_order = if described.is_some() { [&special, &config] } else { [&config, &special] };
        in_order.into_iter().for_each(|fields| files.take_special_tokens(fields));
        if let Some(tokens) = described {
            let expected = "`added_tokens_decoder` must map ids to objects with a `content`";
            files.described_tokens = described_tokens(tokens).ok_or(BrokenFile::new(TOKENIZER_CONFIG, expected))?;
        }
        for (content, id) in object(ADDED_TOKENS)?.unwrap_or_default() {
            let id = token_id(&id).ok_or_else(|| BrokenFile::new(ADDED_TOKENS, "it must map tokens to ids"))?;
            files.listed_tokens.insert(id, content);
        }

        files.templates = match (text(TEMPLATE)?, text(TOOL_TEMPLATE)?) {
            (None, None) => match templates(TOKENIZER_CONFIG, &config)? {
                None => templates(TEMPLATE_JSON, &object(TEMPLATE_JSON)?.unwrap_or_default())?,
                found => found,
            },
            (default, tool_use) => Some(TemplateSources { file: TEMPLATE, default, tool_use }),
        };
        Ok(files)
    }

    fn take_special_tokens(&mut self, fields: &Map<String, Value>) {
        let content = |token: &Value| token.as_str().or(token["content"].as_str()).map(str::to_owned);
        for (name, value) in fields {
            match (name.as_str(), value) {
                ("additional_special_tokens" | "extra_special_tokens", Value::Array(tokens)) => {
                    self.extra_tokens.extend(tokens.iter().filter_map(content));
                }
                ("extra_special_tokens" | "model_specific_special_tokens", Value::Object(tokens)) => {
                    self.named_tokens.extend(tokens.iter().map(|(name, token)| (name.clone(), content(token))));
                }
                // `add_bos_token` and its kind are switches.
                _ if name.ends_with("_token") && (value.is_null() || content(value).is_some()) => {
                    self.named_tokens.insert(name.clone(), content(value));
                }
                _ => {}
            }
        }
    }

    pub fn eos_token(&self) -> Option<&str> {
        self.named_tokens.get("eos_token")?.as_deref()
    }

    /// Those that `generation_config.json` lists, if it lists any.
    pub fn end_tokens(&self) -> Option<Vec<u32>> {
        self.generation.as_ref().map(|config| config.end_tokens.clone()).filter(|ids| !ids.is_empty())
    }

    /// These files, with whatever `top` says in place of what they say.
    pub fn under(&self, top: &Self) -> Self {
        let mut files = self.clone();
        files.named_tokens.extend(top.named_tokens.clone());
        files.extra_tokens.extend(top.extra_tokens.clone());
        files.described_tokens.extend(top.described_tokens.clone());
        files.listed_tokens.extend(top.listed_tokens.clone());
        files.templates = top.templates.clone().or(files.templates);
        if let Some(mut generation) = top.generation.clone() {
            generation.suppressed = generation.suppressed.or(files.generation.and_then(|config| config.suppressed));
            files.generation = Some(generation);
        }
        files.keeps = top.keeps.or(files.keeps);
        files
    }
}

impl TemplateSources {
    pub fn reads_as(&self, other: &Self) -> bool {
        (&self.default, &self.tool_use) == (&other.default, &other.tool_use)
    }
}

pub fn without_mark(bytes: &[u8]) -> &[u8] {
    bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes)
}

fn read_text(name: &str, bytes: &[u8]) -> Result<String, BrokenFile> {
    let text = str::from_utf8(without_mark(bytes)).map_err(|error| BrokenFile::new(name, error))?;
    if text.starts_with("version https://git-lfs.") {
        return Err(BrokenFile::new(name, "it is a Git LFS pointer, which `git lfs pull` replaces with the file"));
    }
    Ok(text.to_owned())
}

pub fn read_object(name: &str, bytes: &[u8]) -> Result<Map<String, Value>, BrokenFile> {
    if bytes.iter().filter(|byte| b"[{,".contains(byte)).count() > MAX_VALUES {
        return Err(BrokenFile::new(name, format!("it is over the limit of {MAX_VALUES} values")));
    }
    let text = without_infinities(&read_text(name, bytes)?);
    serde_json::from_str(&text).map_err(|error| BrokenFile::new(name, error))
}

/// Python writes `Infinity` and `NaN`, which JSON lacks. They are made null.
fn without_infinities(json: &str) -> String {
    let (mut out, mut rest) = (String::with_capacity(json.len()), json);
    let (mut in_string, mut escaped) = (false, false);
    while let Some(letter) = rest.chars().next() {
        let word = ["-Infinity", "Infinity", "NaN"].into_iter().find(|word| !in_string && rest.starts_with(word));
        let (taken, after) = rest.split_at(word.map_or(letter.len_utf8(), str::len));
        out += if word.is_some() { "null" } else { taken };
        in_string ^= letter == '"' && !escaped;
        escaped = letter == '\\' && !escaped;
        rest = after;
    }
    out
}

fn described_tokens(tokens: &Value) -> Option<BTreeMap<u32, AddedToken>> {
    let describe = |(id, token): (&String, &Value)| {
        let flag = |name| token[name].as_bool();
        let special = flag("special").unwrap_or(false);
        let token = AddedToken::from(token["content"].as_str()?, special)
            .single_word(flag("single_word").unwrap_or(false))
            .lstrip(flag("lstrip").unwrap_or(false))
            .rstrip(flag("rstrip").unwrap_or(false))
            .normalized(flag("normalized").unwrap_or(!special));
        Some((id.parse().ok()?, token))
    };
    tokens.as_object()?.iter().map(describe).collect()
}

/// `chat_template` is one template, or several with names.
fn templates(file: &'static str, fields: &Map<String, Value>) -> Result<Option<TemplateSources>, BrokenFile> {
    let named: Option<BTreeMap<&str, &str>> = match fields.get("chat_template") {
        None | Some(Value::Null) => return Ok(None),
        Some(Value::String(only)) => Some([("default", only.as_str())].into()),
        Some(Value::Array(list)) => list.iter().map(|it| it["name"].as_str().zip(it["template"].as_str())).collect(),
        Some(Value::Object(map)) => map.iter().map(|(name, it)| Some((name.as_str(), it.as_str()?))).collect(),
        Some(_) => None,
    };
    let expected = "`chat_template` must be a string, or a list of objects with a `name` and a `template`";
    let named = named.ok_or_else(|| BrokenFile::new(file, expected))?;
    let source = |name| named.get(name).map(|&source| source.to_owned());
    Ok(Some(TemplateSources { file, default: source("default"), tool_use: source("tool_use") }))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_adapter_keeps_the_bases_suppressed_tokens_unless_it_lists_its_own() {
        let files = |json: &str| Files::parse(&[(GENERATION, json.into())].into()).unwrap();
        let under = |own| files(r#"{"suppress_tokens": [7]}"#).under(&files(own)).generation.unwrap().suppressed;
        assert_eq!(under(r#"{"eos_token_id": 2}"#), Some(vec![7]));
        assert_eq!(under(r#"{"suppress_tokens": []}"#), Some(vec![]));
    }
}
