//! The ways in which a conversation is rewritten for a template that would drop or refuse some part of it.

use std::collections::HashMap;

use serde_json::{Value, json};

use super::conversation::{Message, append, calls_of, message};
use super::probes::{CallsAs, Profile, ToolsAs};
use super::{Chat, dump};
use crate::tools::{CallFormat, write_calls};

/// In the order in which they apply. None depends on what a message says.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Rewrite {
    /// Gives each tool the `description` and `parameters` that the API lets it lack.
    WholeTools,
    /// Mistral's templates refuse any call id but nine letters and digits.
    ShortIds,
    /// Moves the text beside a message's calls to a message of its own.
    TextApart,
    /// Gives each call a message of its own, followed by its result.
    OneCallEach,
    /// Joins the leading system messages, and makes each later one a user's.
    OneSystem,
    /// Makes every system message a user's.
    NoSystem,
    /// Writes calls into the assistant's text, and results into the user's.
    CallsAsText,
    /// Lists the tools in the last user message.
    ToolsAsText,
}

impl Chat {
    /// In the forms that the template reads, with these rewrites besides.
    pub(super) fn rewritten(mut self, profile: &Profile, format: CallFormat, rewrites: &[Rewrite]) -> Self {
        let has = |rewrite| rewrites.contains(&rewrite);
        if !profile.knows_developer || has(Rewrite::OneSystem) || has(Rewrite::NoSystem) {
            self.rename_role("developer", "system");
        }
        if has(Rewrite::WholeTools) {
            self.complete_tools();
        }
        if has(Rewrite::ShortIds) {
            self.shorten_ids();
        }
        if has(Rewrite::TextApart) {
            self.messages = std::mem::take(&mut self.messages).into_iter().flat_map(text_apart).collect();
        }
        if has(Rewrite::OneCallEach) {
            self.split_calls();
        }
        if has(Rewrite::OneSystem) || has(Rewrite::NoSystem) {
            self.fold_system_messages(!has(Rewrite::NoSystem));
        }
        let as_text = has(Rewrite::CallsAsText);
        self.fit_calls(if as_text { CallsAs::Text } else { profile.calls }, format);
        self.fit_results(profile.result_role.filter(|_| !as_text));
        self.fit_tools(if has(Rewrite::ToolsAsText) { ToolsAs::Text } else { profile.tools }, format);
        self
    }

    fn rename_role(&mut self, old: &str, new: &str) {
        self.messages.iter_mut().filter(|message| message["role"] == old).for_each(|it| it["role"] = new.into());
    }

    /// Joins each message to the one before it, if they have the same role and `joins` holds for either's place.
    fn join_turns(&mut self, joins: &[bool]) {
        let mut joined: Vec<Message> = Vec::new();
        for (index, message) in std::mem::take(&mut self.messages).into_iter().enumerate() {
            match joined.last_mut() {
                Some(last) if last["role"] == message["role"] && (joins[index - 1] || joins[index]) => {
                    append(last, message.get("content").and_then(Value::as_str).unwrap_or(""));
                }
                _ => joined.push(message),
            }
        }
        self.messages = joined;
    }

    fn complete_tools(&mut self) {
        for function in self.tools.iter_mut().flatten().filter_map(|tool| tool["function"].as_object_mut()) {
            function.retain(|_, value| !value.is_null());
            function.entry("description").or_insert("".into());
            if let Value::Object(parameters) = function.entry("parameters").or_insert(json!({"type": "object"})) {
                parameters.entry("properties").or_insert(json!({}));
            }
        }
    }

    fn shorten_ids(&mut self) {
        let mut ids = HashMap::new();
        let mut shorten = |id: &mut Value| {
            let next = format!("call{:05}", ids.len());
            *id = ids.entry(id.to_string()).or_insert(next).as_str().into();
        };
        for message in &mut self.messages {
            calls_of(message).iter_mut().for_each(|call| shorten(&mut call["id"]));
            if message["role"] == "tool" {
                shorten(message.entry("tool_call_id").or_insert(Value::Null));
            }
        }
    }

    fn split_calls(&mut self) {
        let mut messages = std::mem::take(&mut self.messages).into_iter().peekable();
        while let Some(mut first) = messages.next() {
            if calls_of(&mut first).len() < 2 {
                self.messages.push(first);
                continue;
            }
            let calls = calls_of(&mut first).to_vec();
            let places: HashMap<_, _> =
                calls.iter().enumerate().map(|(place, call)| (call["id"].as_str(), place)).collect();
            let mut results = vec![Vec::new(); calls.len()];
            for (count, result) in std::iter::from_fn(|| messages.next_if(|it| it["role"] == "tool")).enumerate() {
                let id = result.get("tool_call_id").and_then(Value::as_str).filter(|_| places.len() == calls.len());
                let place = id.and_then(|id| places.get(&Some(id)).copied());
                results[place.unwrap_or(count.min(calls.len() - 1))].push(result);
            }
            let mut first = Some(first);
            for (call, results) in calls.iter().zip(results) {
                let mut calling = first.take().unwrap_or_else(|| message("assistant", ""));
                calling.insert("tool_calls".to_owned(), json!([call]));
                self.messages.extend([calling].into_iter().chain(results));
            }
        }
    }

    fn fold_system_messages(&mut self, keeps_leading: bool) {
        let was_system: Vec<_> = self.messages.iter().map(|message| message["role"] == "system").collect();
        let kept = was_system.iter().take_while(|&&is_system| is_system && keeps_leading).count();
        self.messages[kept..].iter_mut().filter(|it| it["role"] == "system").for_each(|it| it["role"] = "user".into());
        self.join_turns(&was_system);
    }

    fn fit_calls(&mut self, form: CallsAs, format: CallFormat) {
        let mut written = Vec::new();
        for message in &mut self.messages {
            let calls = calls_of(message);
            written.push(form == CallsAs::Text && !calls.is_empty());
            if form == CallsAs::Strings {
                let objects =
                    calls.iter_mut().map(|call| &mut call["function"]["arguments"]).filter(|it| it.is_object());
                objects.for_each(|arguments| *arguments = dump::plain_json(arguments).into());
            } else if form == CallsAs::Text && !calls.is_empty() {
                let functions = calls.iter().map(|call| &call["function"]);
                let calls: Vec<_> = functions.map(|it| (it["name"].as_str().unwrap_or(""), &it["arguments"])).collect();
                let text = write_calls(format, &calls, dump::plain_json);
                message.shift_remove("tool_calls");
                append(message, &text);
            }
        }
        self.join_turns(&written);
    }

    /// With no role for them, results are the user's.
    fn fit_results(&mut self, role: Option<&str>) {
        if let Some(role) = role {
            return self.rename_role("tool", role);
        }
        let was_result: Vec<_> = self.messages.iter().map(|message| message["role"] == "tool").collect();
        for result in self.messages.iter_mut().filter(|message| message["role"] == "tool") {
            let text = result.get("content").and_then(Value::as_str).unwrap_or("");
            *result = message("user", &format!("<tool_response>\n{text}\n</tool_response>"));
        }
        self.join_turns(&was_result);
    }

    fn fit_tools(&mut self, form: ToolsAs, format: CallFormat) {
        let Some(tools) = &self.tools else { return };
        let functions = tools.iter().map(|tool| &tool["function"]);
        let note = match form {
            ToolsAs::Variable => self.tool_prompt.clone(),
            ToolsAs::SystemField(field) => {
                // Phi lists the functions, and Olmo the tools that hold them.
                let list =
                    if format == CallFormat::Phi { functions.cloned().collect() } else { Value::from(tools.clone()) };
                if self.messages[0]["role"] != "system" {
                    self.messages.insert(0, message("system", "You are a helpful assistant with some tools."));
                }
                self.messages[0].insert(field.to_owned(), dump::plain_json(&list).into());
                self.tool_prompt.clone()
            }
            ToolsAs::Text => {
                let example = write_calls(format, &[("NAME", &json!({"ARGUMENT": "VALUE"}))], dump::plain_json);
                let lesson = format!("You can call the functions below. To call one, answer with {example}");
                let lines =
                    [self.tool_prompt.clone().unwrap_or(lesson)].into_iter().chain(functions.map(dump::plain_json));
                Some(lines.collect::<Vec<_>>().join("\n"))
            }
        };
        let Some(note) = note else { return };
        match self.messages.iter_mut().rfind(|message| message["role"] == "user") {
            Some(question) => append(question, &note),
            None => self.messages.insert(0, message("system", &note)),
        }
    }
}

fn text_apart(mut calling: Message) -> Vec<Message> {
    let has_calls = calling.contains_key("tool_calls");
    match calling.get_mut("content") {
        Some(Value::String(text)) if has_calls && !text.trim().is_empty() => {
            vec![message("assistant", &std::mem::take(text)), calling]
        }
        _ => vec![calling],
    }
}
