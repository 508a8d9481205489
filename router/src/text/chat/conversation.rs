//! What a template is given, and what is done to it before and after rendering.

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use super::fitting::Fitter;
use super::jinja::Compiled;
use super::probes::{CallsAs, Profile};
use super::{Failure, NamedTokens};
use crate::tools::formats::Thought;
use crate::tools::{CallFormat, Dialect, Start};

/// Marks where the last message ends. transformers uses the same words, so templates that look for them still work.
const CONTINUE_HERE: &str = "CONTINUE_FINAL_MESSAGE_TAG ";
const REASONING_FIELDS: [&str; 3] = ["reasoning_content", "thinking", "reasoning"];

pub type Message = Map<String, Value>;

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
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
    /// Turns thinking on, by whichever variable the template has for that.
    pub asks_to_think: bool,
    /// It came in another API's form, whose sender does not know the messages by their places here.
    pub is_translated: bool,
    /// Anything else that the template may read.
    pub variables: Map<String, Value>,
}

/// What the operator's flags say of every conversation.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct ChatDefaults {
    /// For the variables that a request leaves out.
    pub variables: Map<String, Value>,
    /// For a template that shows no known format.
    pub call_format: Option<CallFormat>,
}

impl Chat {
    /// One question, to be answered.
    pub fn of_user(content: &str) -> Self {
        Self { messages: vec![message("user", content)], add_generation_prompt: true, ..Self::default() }
    }

    pub fn after_system(mut self, content: Option<&str>) -> Self {
        self.messages.splice(..0, content.map(|content| message("system", content)));
        self
    }

    /// With `filler` in place of all that was said, but for system messages.
    pub fn filled_with(&self, filler: &str) -> Self {
        let mut chat = self.clone();
        for message in chat.messages.iter_mut().filter(|it| it.get("role").is_none_or(|role| role != "system")) {
            message.insert("content".to_owned(), filler.into());
        }
        chat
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

    pub(super) fn render(
        mut self,
        template: &Compiled,
        tokens: &NamedTokens,
        defaults: &ChatDefaults,
    ) -> Result<(String, Dialect), Failure> {
        let profile = template.profile();
        let is_told_not_to_think = self.set_variables(profile, &defaults.variables);
        self.messages.iter_mut().for_each(alias_reasoning);
        let taught = (profile.calls == CallsAs::Text).then(CallFormat::default);
        let calls = profile.call_format.or(defaults.call_format).or(taught);
        let mut chat = Fitter { template, tokens, profile, format: calls.unwrap_or_default() }.fit(self)?;

        let format = profile.thought.unwrap_or_default();
        let thought = format.thought();
        let (mut prompt, mut start) = if chat.continue_final_message {
            chat.render_continued(template, tokens, thought)?
        } else {
            let prompt = chat.render_as_is(template, tokens, profile.wants_parts)?;
            let start = if prompt.trim_end().ends_with(&thought.opener()) { Start::Thought } else { Start::Turn };
            (prompt, start)
        };
        let is_closed = prompt.trim_end().ends_with(thought.closer()) && thought.channels.is_none();
        let mut may_think = !is_closed && (profile.thought.is_some() || prompt.contains(&thought.opener()));
        if chat.add_generation_prompt && is_told_not_to_think {
            // Where the template has no way to say so, the model is given a thought that is already over.
            let has_no_way = profile.thought.is_some() && profile.switches.is_empty() && !profile.knows_no_effort;
            if start == Start::Thought {
                prompt += &thought.ending();
            } else if may_think && has_no_way {
                prompt += &(thought.opening() + &thought.ending());
            }
            (start, may_think) = (Start::Turn, false);
        }
        Ok((prompt, Dialect { calls, thought: format, start, may_think }))
    }

    /// The request's own variables come first, then what its `reasoning_effort` implies, then the operator's. Gives
    /// whether the effort that counts is `none`.
    fn set_variables(&mut self, profile: &Profile, defaults: &Map<String, Value>) -> bool {
        if self.asks_to_think && profile.knows_no_effort && profile.switches.is_empty() {
            self.variables.entry("reasoning_effort").or_insert("high".into());
        }
        let mut is_off = None;
        for more in [&Map::new(), defaults] {
            for (name, value) in more {
                self.variables.entry(name).or_insert_with(|| value.clone());
            }
            let by_effort = self.variables.get("reasoning_effort").map(|effort| effort != "none");
            if let Some(thinks) = self.asks_to_think.then_some(true).or(by_effort) {
                let mut switches = profile.switches.iter().chain(&["enable_thinking"]);
                let is_switched_on = switches.any(|&name| self.variables.get(name) == Some(&true.into()));
                is_off.get_or_insert(!thinks && !is_switched_on);
                for &name in &profile.switches {
                    self.variables.entry(name).or_insert(thinks.into());
                }
            }
        }
        is_off == Some(true)
    }

    fn render_continued(
        &mut self,
        template: &Compiled,
        tokens: &NamedTokens,
        thought: &Thought,
    ) -> Result<(String, Start), Failure> {
        let lost = || Failure::Failed("it leaves out the last message's text, which was to be continued".to_owned());
        let Some(Value::String(last)) = self.messages.last_mut().and_then(|it| it.get_mut("content")) else {
            return Err(lost());
        };
        let text = last.trim().to_owned();
        *last += CONTINUE_HERE;
        let prompt = self.render_as_is(template, tokens, template.profile().wants_parts)?;
        let end = prompt.rfind(CONTINUE_HERE.trim_end()).filter(|_| prompt.contains(&text)).ok_or_else(lost)?;
        let was_trimmed = !prompt[end..].starts_with(CONTINUE_HERE);
        let prompt = if was_trimmed { prompt[..end].trim_end() } else { &prompt[..end] };
        let before = prompt.trim_end().strip_suffix(&text).unwrap_or("").trim_end();
        let is_opened = text.starts_with(&thought.opener()) || before.ends_with(&thought.opener());
        let start = match (is_opened, text.split_once(thought.closer())) {
            (true, None) => Start::Thought,
            (_, Some((_, ""))) => Start::Turn,
            _ if text.is_empty() && thought.channels.is_none() => Start::Turn,
            _ => Start::Answer,
        };
        Ok((prompt.to_owned(), start))
    }

    /// A message that only calls tools has no content, which some templates test for and others trip over.
    pub(super) fn render_as_is(
        &self,
        template: &Compiled,
        tokens: &NamedTokens,
        wants_parts: bool,
    ) -> Result<String, Failure> {
        let lacks_content = self.messages.iter().any(|message| !message.contains_key("content"));
        if !wants_parts {
            match template.render(self, tokens) {
                Err(Failure::Failed(_)) if lacks_content => {}
                rendered => return rendered,
            }
        }
        let mut chat = self.clone();
        for message in &mut chat.messages {
            append(message, "");
            if wants_parts {
                message["content"] = json!([{"type": "text", "text": message["content"]}]);
            }
        }
        template.render(&chat, tokens)
    }
}

pub(super) fn message(role: &str, content: &str) -> Message {
    [("role".to_owned(), role.into()), ("content".to_owned(), content.into())].into_iter().collect()
}

/// Each is an object whose `function` has a `name`.
pub(super) fn calls_of(message: &mut Message) -> &mut [Value] {
    message.get_mut("tool_calls").and_then(Value::as_array_mut).map_or(&mut [], Vec::as_mut_slice)
}

/// Adds a paragraph.
pub(super) fn append(message: &mut Message, text: &str) {
    if let Value::String(content) = message.entry("content").or_insert("".into()) {
        *content += if content.is_empty() || text.is_empty() { "" } else { "\n\n" };
        *content += text;
    }
}

/// Clients and templates each have their own name for a message's reasoning.
fn alias_reasoning(message: &mut Message) {
    // Some clients send an empty text under the names that they do not use.
    let given = REASONING_FIELDS.iter().filter_map(|&name| message.get(name));
    if let Some(reasoning) = given.min_by_key(|&text| text == "").cloned() {
        let thinking = message.shift_remove("thinking").filter(|text| text != "").unwrap_or_else(|| reasoning.clone());
        message.shift_insert(0, "thinking".to_owned(), thinking);
        message.insert("reasoning_content".to_owned(), reasoning.clone());
        message.insert("reasoning".to_owned(), reasoning);
    }
}
