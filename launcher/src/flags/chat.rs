//! The flags that say how conversations are rendered and read.

use std::path::PathBuf;

use clap::Args;
use clap::builder::PossibleValuesParser;
use lorax_router::{CallFormat, Settings};
use serde_json::{Map, Value};

/// vLLM's names for the formats of reasoning that are read here.
const REASONING_PARSERS: [&str; 8] =
    ["deepseek_r1", "gemma4", "glm45", "mistral", "muse_glimmer", "olmo3", "openai_gptoss", "qwen3"];
/// A request sets these by fields of their own.
const NOT_VARIABLES: [&str; 6] =
    ["add_generation_prompt", "chat_template", "continue_final_message", "messages", "split_special_tokens", "tools"];

#[derive(Args)]
pub struct Chat {
    /// A Jinja file whose chat template replaces the model's
    #[arg(long, value_name = "FILE")]
    chat_template: Option<PathBuf>,
    /// Variables for chat templates, where a request gives none, such as '{"enable_thinking": false}'
    #[arg(long, value_name = "JSON", value_parser = variables)]
    default_chat_template_kwargs: Option<Map<String, Value>>,
    /// The format of tool calls, for a chat template that shows none that is known [default: hermes]
    #[arg(long, value_name = "FORMAT", value_parser = call_formats())]
    tool_call_parser: Option<String>,
    /// Not needed, since the format of reasoning is learnt from the chat template. One that is not read is refused
    #[arg(long, value_name = "FORMAT", value_parser = REASONING_PARSERS)]
    reasoning_parser: Option<String>,
}

impl Chat {
    pub fn apply(&self, settings: Settings) -> Result<Settings, String> {
        let read = |path: &PathBuf| match std::fs::read_to_string(path) {
            Ok(template) => Ok(template.trim_start_matches('\u{feff}').to_owned()),
            Err(error) => Err(format!("cannot read {}: {error}; give `--chat-template` a Jinja file", path.display())),
        };
        Ok(Settings {
            chat_template: self.chat_template.as_ref().map(read).transpose()?,
            chat_template_kwargs: self.default_chat_template_kwargs.clone().unwrap_or_default(),
            call_format: self.tool_call_parser.as_deref().and_then(CallFormat::named),
            ..settings
        })
    }
}

fn call_formats() -> PossibleValuesParser {
    PossibleValuesParser::new(CallFormat::ALL.into_iter().flat_map(|(_, names)| names.iter().copied()))
}

fn variables(text: &str) -> Result<Map<String, Value>, String> {
    let variables: Map<_, _> = serde_json::from_str(text).map_err(|error| format!("give a JSON object: {error}"))?;
    match NOT_VARIABLES.iter().find(|&&name| variables.contains_key(name)) {
        Some(name) => Err(format!("`{name}` is a field of the request; leave it out here")),
        None => Ok(variables),
    }
}
