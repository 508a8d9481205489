//! What a template is given, and what is done to it before and after rendering.

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use super::jinja::Compiled;
use super::{Failure, NamedTokens, dump};

/// Marks where the last message ends. transformers uses the same words, so templates that look for them still work.
const CONTINUE_HERE: &str = "CONTINUE_FINAL_MESSAGE_TAG ";
const REASONING_FIELDS: [&str; 3] = ["reasoning_content", "thinking", "reasoning"];
const TOOL_PROMPT: &str = "You can call the functions below. To call one, answer with \
                           <tool_call>{\"name\": NAME, \"arguments\": ARGUMENTS}</tool_call>.";

pub type Message = Map<String, Value>;

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Chat {
    /// Each `content` is a string or absent, and no field is null.
    pub messages: Vec<Message>,
    pub tools: Option<Vec<Value>>,
    /// Added to the last user message when there are tools.
    pub tool_prompt: Option<String>,
    pub add_generation_prompt: bool,
    pub continue_final_message: bool,
    /// In what users and tools wrote, a special token's name is that token. Otherwise it stays text.
    pub trusts_special_tokens: bool,
    /// Anything else that the template may read.
    pub variables: Map<String, Value>,
}

impl Chat {
    /// One question, to be answered.
    pub fn of_user(content: &str) -> Self {
        Self { messages: vec![message("user", content)], add_generation_prompt: true, ..Self::default() }
    }

    /// In bytes. The count stops early once it is plainly large.
    pub(super) fn rough_size(&self) -> usize {
        fn add(total: usize, value: &Value) -> Option<usize> {
            match value {
                Value::String(text) => Some(total + text.len()),
                Value::Array(items) => items.iter().try_fold(total, add),
                Value::Object(fields) => fields.values().try_fold(total, add),
                _ => Some(total),
            }
            .map(|total| total + 16)
            .filter(|&total| total < 1 << 20)
        }
        let values = self.messages.iter().chain([&self.variables]).flat_map(Map::values);
        values.chain(self.tools.iter().flatten()).try_fold(0, add).unwrap_or(usize::MAX)
    }

    pub(super) fn render(mut self, template: &Compiled, tokens: &NamedTokens) -> Result<String, Failure> {
        self.fit_to(template);
        self.messages.iter_mut().for_each(alias_reasoning);
        if !self.continue_final_message {
            return self.render_leniently(template, tokens);
        }
        let lost = || Failure::Failed("it leaves out the text that `continue_final_message` is to continue".to_owned());
        let Some(Value::String(last)) = self.messages.last_mut().and_then(|it| it.get_mut("content")) else {
            return Err(lost());
        };
        let start = last.trim().to_owned();
        *last += CONTINUE_HERE;
        let prompt = self.render_leniently(template, tokens)?;
        let end = prompt.rfind(CONTINUE_HERE.trim_end()).filter(|_| prompt.contains(&start)).ok_or_else(lost)?;
        let was_trimmed = !prompt[end..].starts_with(CONTINUE_HERE);
        Ok(if was_trimmed { prompt[..end].trim_end() } else { &prompt[..end] }.to_owned())
    }

    /// A message that only calls tools has no content, which some templates test for and others trip over.
    fn render_leniently(&mut self, template: &Compiled, tokens: &NamedTokens) -> Result<String, Failure> {
        match template.render(self, tokens) {
            Err(Failure::Failed(_)) if self.messages.iter().any(|message| !message.contains_key("content")) => {
                self.messages.iter_mut().for_each(|message| append(message, ""));
                template.render(self, tokens)
            }
            rendered => rendered,
        }
    }

    /// Writes into the messages whatever the template would drop in silence.
    fn fit_to(&mut self, template: &Compiled) {
        let (knows_developer, knows_calls) = (template.mentions("developer"), template.mentions("tool_calls"));
        for message in &mut self.messages {
            if !knows_developer && message["role"] == "developer" {
                message["role"] = "system".into();
            }
            if !knows_calls && let Some(Value::Array(calls)) = message.shift_remove("tool_calls") {
                for call in calls {
                    let call = json!({"name": call["function"]["name"], "arguments": call["function"]["arguments"]});
                    append(message, &format!("<tool_call>{}</tool_call>", dump::plain_json(&call)));
                }
            }
        }

        let Some(tools) = &self.tools else { return };
        let note = if template.mentions("tools") {
            let Some(prompt) = &self.tool_prompt else { return };
            prompt.clone()
        } else {
            let functions: Vec<_> = tools.iter().map(|tool| dump::plain_json(&tool["function"])).collect();
            format!("{}\n{}", self.tool_prompt.as_deref().unwrap_or(TOOL_PROMPT), functions.join("\n"))
        };
        match self.messages.iter_mut().rfind(|message| message["role"] == "user") {
            Some(question) => append(question, &note),
            None => self.messages.insert(0, message("system", &note)),
        }
    }
}

fn message(role: &str, content: &str) -> Message {
    [("role".to_owned(), role.into()), ("content".to_owned(), content.into())].into_iter().collect()
}

/// Adds a paragraph.
fn append(message: &mut Message, text: &str) {
    if let Value::String(content) = message.entry("content").or_insert("".into()) {
        *content += if content.is_empty() || text.is_empty() { "" } else { "\n\n" };
        *content += text;
    }
}

/// Clients and templates each have their own name for a message's reasoning.
fn alias_reasoning(message: &mut Message) {
    if let Some(reasoning) = REASONING_FIELDS.iter().find_map(|&name| message.get(name)).cloned() {
        let thinking = message.shift_remove("thinking").unwrap_or_else(|| reasoning.clone());
        message.shift_insert(0, "thinking".to_owned(), thinking);
        message.insert("reasoning_content".to_owned(), reasoning);
    }
}
