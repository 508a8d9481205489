//! Learns what a template does by rendering small conversations, and looking for their words in the result.

use std::sync::Arc;

use serde_json::{Value, json};

use super::conversation::{Message, message};
use super::jinja::Compiled;
use super::{Chat, NamedTokens};
use crate::tools::schema::Function;
use crate::tools::{CallFormat, Dialect, Expect, Fragment, Parser, ThoughtFormat};

// Digits survive a template that changes the case of its text.
const QUESTION: &str = "7391001";
const ANSWER: &str = "7391002";
const REASONING: &str = "7391003";
const RESULT: &str = "7391004";
const DESCRIPTION: &str = "7391005";
const ARGUMENT: &str = "7391006";
const FUNCTION: &str = "probe";
const CALL_ID: &str = "probe0001";

/// The variables by which templates turn thinking on and off.
const SWITCHES: [&str; 2] = ["enable_thinking", "thinking"];
const RESULT_ROLES: [&str; 4] = ["tool", "ipython", "environment", "function"];
const NAMED_TOKENS: [&str; 7] = ["bos", "eos", "pad", "unk", "sep", "cls", "mask"];
/// Of a probe's prompt, so that a template cannot make the search for a call slow.
const MAX_CALL_BYTES: usize = 4096;

#[derive(Clone, Default)]
pub struct Profile {
    /// False if not even a lone question shows in the prompt. Nothing more can be learnt then.
    pub is_legible: bool,
    /// `content` must be a list of parts.
    pub wants_parts: bool,
    pub knows_developer: bool,
    pub tools: ToolsAs,
    pub calls: CallsAs,
    /// The format in which the template writes calls, or asks for them.
    pub call_format: Option<CallFormat>,
    /// The role in which a call's result is shown.
    pub result_role: Option<&'static str>,
    /// `None` if the template gives no sign that its model thinks.
    pub thought: Option<ThoughtFormat>,
    pub switches: Vec<&'static str>,
    /// It has its own meaning for a `reasoning_effort` of `none`.
    pub knows_no_effort: bool,
}

#[derive(Clone, Copy, Default, PartialEq)]
pub enum ToolsAs {
    #[default]
    Variable,
    /// JSON, in this field of the system message.
    SystemField(&'static str),
    Text,
}

#[derive(Clone, Copy, Default, PartialEq)]
pub enum CallsAs {
    #[default]
    Objects,
    /// With their arguments as a string of JSON.
    Strings,
    Text,
}

struct Prober<'a> {
    template: &'a Compiled,
    tokens: NamedTokens,
    profile: Profile,
}

impl Profile {
    pub fn of(template: &Compiled) -> Self {
        let tokens = NAMED_TOKENS.iter().map(|name| (format!("{name}_token"), String::new())).collect();
        let mut prober = Prober { template, tokens, profile: Self::default() };
        for wants_parts in [false, true] {
            prober.profile.wants_parts = wants_parts;
            if prober.render(asking(Vec::new())).contains(QUESTION) {
                prober.profile.is_legible = true;
                prober.learn_roles();
                prober.learn_tools();
                prober.learn_calls();
                prober.learn_thinking();
                return prober.profile;
            }
        }
        Self { result_role: Some("tool"), call_format: Some(CallFormat::default()), ..Self::default() }
    }
}

impl Prober<'_> {
    /// Empty if the template fails. One that serves only requests with tools may need some.
    fn render(&self, mut chat: Chat) -> String {
        let render = |chat: &Chat| chat.render_as_is(self.template, &self.tokens, self.profile.wants_parts);
        let first = render(&chat);
        chat.tools = Some(vec![tool()]);
        first.or_else(|_| render(&chat)).unwrap_or_default()
    }

    /// A template that writes out any role has no use for this one.
    fn learn_roles(&mut self) {
        let led_by =
            |role| self.render(Chat { messages: vec![message(role, ANSWER), question()], ..asking(Vec::new()) });
        let (prompt, other) = (led_by("developer"), led_by("narrator"));
        self.profile.knows_developer = prompt.contains(ANSWER) && !other.contains(ANSWER);
    }

    fn learn_tools(&mut self) {
        let prompt = self.render(Chat { tools: Some(vec![tool()]), ..asking(Vec::new()) });
        let reads_field = |field: &str| {
            let mut system = message("system", ANSWER);
            system.insert(field.to_owned(), DESCRIPTION.into());
            self.render(Chat { messages: vec![system, question()], ..asking(Vec::new()) }).contains(DESCRIPTION)
        };
        let is_asked_for = |format: &CallFormat| {
            let marker = format.syntax().open.trim_end_matches(['[', '\n', ' ']);
            marker.starts_with(['<', '[']) && prompt.contains(marker)
        };
        (self.profile.tools, self.profile.call_format) = if prompt.contains(DESCRIPTION) {
            (ToolsAs::Variable, formats().find(is_asked_for))
        } else if reads_field("tools") {
            (ToolsAs::SystemField("tools"), Some(CallFormat::Phi))
        } else if reads_field("functions") {
            (ToolsAs::SystemField("functions"), Some(CallFormat::Olmo))
        } else {
            (ToolsAs::Text, None)
        };
    }

    fn learn_calls(&mut self) {
        let with_tools = |messages| self.render(Chat { tools: Some(vec![tool()]), ..asking(messages) });
        let (opening, arguments) = (with_tools(Vec::new()), json!({"text": ARGUMENT}));
        let shown = [(CallsAs::Objects, arguments.clone()), (CallsAs::Strings, arguments.to_string().into())]
            .map(|(form, sent)| (form, with_tools(vec![calling(sent.clone()), result("tool")]), sent))
            .into_iter()
            .filter(|(_, prompt, _)| prompt.contains(ARGUMENT))
            .map(|(form, prompt, sent)| (form, format_of(&prompt, &opening, &arguments), sent));
        // The first form in which the call can be read back, or else the first in which it shows at all.
        let shown = shown.min_by_key(|(_, format, _)| format.is_none());
        // A model that is taught a format in its prompt must not see its earlier calls in another.
        let shown = shown.filter(|(_, format, _)| format.is_some() || self.profile.tools == ToolsAs::Variable);

        let call = shown.as_ref().map_or_else(|| message("assistant", ANSWER), |(.., sent)| calling(sent.clone()));
        let shows = |role: &&str| with_tools(vec![call.clone(), result(role)]).contains(RESULT);
        // If it would not show as the user's either, there is no reason to change its role.
        self.profile.result_role = RESULT_ROLES.into_iter().find(shows).or_else(|| (!shows(&"user")).then_some("tool"));
        match shown {
            Some((form, format, _)) => (self.profile.calls, self.profile.call_format) = (form, format),
            None => self.profile.calls = CallsAs::Text,
        }
    }

    fn learn_thinking(&mut self) {
        let with = |name: &str, value: Value| {
            self.render(Chat { variables: [(name.to_owned(), value)].into_iter().collect(), ..asking(Vec::new()) })
        };
        let mut prompts = Vec::new();
        let switches = SWITCHES.into_iter().filter(|name| {
            prompts.extend([with(name, true.into()), with(name, false.into())]);
            prompts[prompts.len() - 2] != prompts[prompts.len() - 1]
        });
        let switches = switches.collect();
        let accepts = |effort: &str| !with("reasoning_effort", effort.into()).is_empty();
        let knows_no_effort = accepts("none") && !accepts(ANSWER);

        let reasoned = |mut message: Message| {
            message.extend(["thinking", "reasoning_content"].map(|field| (field.to_owned(), REASONING.into())));
            message
        };
        let answered = asking(vec![reasoned(message("assistant", ANSWER))]);
        prompts.push(self.render(Chat { add_generation_prompt: false, ..answered }));
        prompts.push(self.render(asking(vec![reasoned(calling(json!({}))), result("tool")])));
        let writes = |format: &ThoughtFormat| prompts.iter().any(|prompt| prompt.contains(&format.thought().opener()));
        let strips = |format: &ThoughtFormat| {
            let content = [&format.thought().opener(), REASONING, format.thought().closer(), ANSWER].concat();
            let prompt = self.render(asking(vec![message("assistant", &content), question()]));
            prompt.contains(ANSWER) && !prompt.contains(REASONING)
        };
        let thought =
            ThoughtFormat::ALL.into_iter().find(writes).or_else(|| ThoughtFormat::ALL.into_iter().find(strips));
        self.profile = Profile { thought, switches, knows_no_effort, ..self.profile.clone() };
    }
}

fn formats() -> impl Iterator<Item = CallFormat> {
    CallFormat::ALL.into_iter().map(|(format, _)| format)
}

/// The format whose parser reads the probe's call back from `prompt`. `opening` is the prompt before the call was made.
fn format_of(prompt: &str, opening: &str, arguments: &Value) -> Option<CallFormat> {
    let turn = prompt.strip_prefix(opening).or_else(|| Some(prompt.rsplit_once(QUESTION)?.1))?;
    let turn: String = turn.chars().take(MAX_CALL_BYTES).collect();
    let function =
        Arc::new(Function::new(FUNCTION.to_owned(), tool()["function"]["parameters"].as_object().cloned(), false));
    formats().find(|&format| {
        let dialect = Dialect { calls: Some(format), ..Dialect::default() };
        let expect = Expect { dialect, functions: vec![function.clone()], ..Expect::default() };
        let fragments = Parser::exact(Arc::new(expect)).push(&turn, true);
        matches!(fragments.as_slice(), [.., Fragment::Arguments(json), Fragment::CallEnd]
            if serde_json::from_str::<Value>(json).is_ok_and(|read| read == *arguments))
    })
}

fn question() -> Message {
    message("user", QUESTION)
}

/// The question, and then these messages.
fn asking(later: Vec<Message>) -> Chat {
    Chat { messages: [question()].into_iter().chain(later).collect(), add_generation_prompt: true, ..Chat::default() }
}

fn tool() -> Value {
    let text = json!({"type": "string", "description": "Any text."});
    let parameters = json!({"type": "object", "properties": {"text": text}, "required": ["text"]});
    json!({"type": "function", "function": {"name": FUNCTION, "description": DESCRIPTION, "parameters": parameters}})
}

fn calling(arguments: Value) -> Message {
    let call = json!({"id": CALL_ID, "type": "function", "function": {"name": FUNCTION, "arguments": arguments}});
    [("role".to_owned(), "assistant".into()), ("tool_calls".to_owned(), json!([call]))].into_iter().collect()
}

fn result(role: &str) -> Message {
    let mut result = message(role, RESULT);
    result.insert("tool_call_id".to_owned(), CALL_ID.into());
    result
}
