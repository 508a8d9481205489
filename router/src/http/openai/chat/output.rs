//! One choice of a chat completion.

use std::sync::Arc;

use schemars::JsonSchema;
use serde::Serialize;

use crate::http::openai::common::{Shape, id_label};
use crate::http::openai::envelope::{Writer, finish_reason};
use crate::pipeline::generation::Token;
use crate::text::Tokenizer;
use crate::tools::Fragment;

const ROLE: &str = "assistant";
/// Mistral's templates refuse any id but nine letters and digits.
const CALL_ID_LETTERS: usize = 9;

pub struct Output {
    index: usize,
    may_call: bool,
    shows_reasoning: bool,
    /// If logprobs are asked for.
    tokenizer: Option<Arc<Tokenizer>>,
    shape: Shape,
    has_begun: bool,
    is_thinking: bool,
    calls: usize,
}

impl Writer for Output {
    type Whole = Choice;
    type Delta = ChoiceDelta;
    const ID_PREFIX: &'static str = "chatcmpl-";
    const OBJECT: &'static str = "chat.completion";
    const CHUNK_OBJECT: &'static str = "chat.completion.chunk";
    const PROMPT_IDS_ON_TOP: bool = true;
    const COUNTS_REASONING: bool = true;

    fn whole(mut self, mut tokens: Vec<Token>) -> Choice {
        let Added { reasoning, content, calls } =
            self.add(tokens.iter_mut().flat_map(|token| token.fragments.drain(..)));
        let message = Message {
            role: ROLE,
            content: Some(content).filter(|content| !content.is_empty() || calls.is_empty()),
            reasoning: Reasoning::new(reasoning),
            tool_calls: calls.into_iter().map(|piece| piece.call).collect(),
        };
        Choice { index: self.index, message, rest: self.rest(&tokens) }
    }

    fn delta(&mut self, mut token: Token) -> ChoiceDelta {
        let Added { reasoning, content, calls } = self.add(token.fragments.drain(..));
        // A client that adds up the deltas is to get null, not "", beside calls.
        let is_text = if token.finish.is_some() { self.calls == 0 } else { !self.may_call && !self.is_thinking };
        let delta = Delta {
            role: (!std::mem::replace(&mut self.has_begun, true)).then_some(ROLE),
            content: Some(content).filter(|content| !content.is_empty() || is_text),
            reasoning: Reasoning::new(reasoning),
            tool_calls: calls,
        };
        ChoiceDelta { index: self.index, delta, rest: self.rest(&[token]) }
    }
}

/// What some tokens add to the message.
#[derive(Default)]
struct Added {
    reasoning: String,
    content: String,
    calls: Vec<ToolCallDelta>,
}

impl Output {
    pub fn new(
        index: usize,
        may_call: bool,
        shows_reasoning: bool,
        tokenizer: Option<Arc<Tokenizer>>,
        shape: Shape,
    ) -> Self {
        Self { index, may_call, shows_reasoning, tokenizer, shape, has_begun: false, is_thinking: false, calls: 0 }
    }

    fn add(&mut self, fragments: impl Iterator<Item = Fragment>) -> Added {
        let mut added = Added::default();
        for fragment in fragments {
            self.is_thinking = matches!(fragment, Fragment::Reasoning(_));
            match (fragment, added.calls.last_mut()) {
                (Fragment::Reasoning(text), _) if self.shows_reasoning => added.reasoning += &text,
                (Fragment::Content(text), _) => added.content += &text,
                (Fragment::Call(name), _) => {
                    added.calls.push(ToolCallDelta::new(self.calls, Some(name), String::new()));
                    self.calls += 1;
                }
                (Fragment::Arguments(json), Some(piece)) => piece.call.function.arguments += &json,
                (Fragment::Arguments(json), None) => added.calls.push(ToolCallDelta::new(self.calls - 1, None, json)),
                (Fragment::Reasoning(_) | Fragment::CallEnd, _) => {}
            }
        }
        added
    }

    fn rest(&self, tokens: &[Token]) -> Rest {
        let logprobs = |tokenizer: &Tokenizer| {
            let entry = |token: &Token| Entry {
                chosen: Logprob::new(tokenizer, self.shape, (token.id, token.logprob)),
                top_logprobs: token
                    .alternatives
                    .iter()
                    .map(|&other| Logprob::new(tokenizer, self.shape, other))
                    .collect(),
            };
            Logprobs { content: tokens.iter().map(entry).collect() }
        };
        Rest {
            logprobs: self.tokenizer.as_deref().map(logprobs),
            finish_reason: tokens.last().and_then(|token| token.finish.as_ref()).map(|finish| {
                match finish_reason(finish) {
                    "stop" if finish.has_whole_calls => "tool_calls",
                    reason => reason,
                }
            }),
            token_ids: self.shape.token_ids.then(|| tokens.iter().map(|token| token.id).collect()),
        }
    }
}

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "ChatChoice")]
pub struct Choice {
    index: usize,
    message: Message,
    #[serde(flatten)]
    rest: Rest,
}

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "ChatChunkChoice")]
pub struct ChoiceDelta {
    index: usize,
    delta: Delta,
    #[serde(flatten)]
    rest: Rest,
}

#[derive(Serialize, JsonSchema)]
struct Rest {
    logprobs: Option<Logprobs>,
    /// `stop`, `length` or `tool_calls`. In a stream, null until the choice's last chunk.
    finish_reason: Option<&'static str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    token_ids: Option<Vec<u32>>,
}

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "ChatMessage")]
struct Message {
    role: &'static str,
    /// Null if there are only calls.
    content: Option<String>,
    #[serde(flatten)]
    reasoning: Reasoning,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    tool_calls: Vec<ToolCall>,
}

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "ChatDelta")]
struct Delta {
    /// In the choice's first chunk.
    #[serde(skip_serializing_if = "Option::is_none")]
    role: Option<&'static str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    content: Option<String>,
    #[serde(flatten)]
    reasoning: Reasoning,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    tool_calls: Vec<ToolCallDelta>,
}

/// Clients know it by one name or the other.
#[derive(Serialize, JsonSchema)]
struct Reasoning {
    #[serde(skip_serializing_if = "Option::is_none")]
    reasoning: Option<String>,
    /// The same text as `reasoning`.
    #[serde(skip_serializing_if = "Option::is_none")]
    reasoning_content: Option<String>,
}

impl Reasoning {
    fn new(text: String) -> Self {
        let reasoning = Some(text).filter(|text| !text.is_empty());
        Self { reasoning_content: reasoning.clone(), reasoning }
    }
}

/// In a stream, only a call's first piece has `id`, `type` and `name`.
#[derive(Serialize, JsonSchema)]
struct ToolCall {
    #[serde(skip_serializing_if = "Option::is_none")]
    id: Option<String>,
    #[serde(rename = "type", skip_serializing_if = "Option::is_none")]
    kind: Option<&'static str>,
    function: FunctionCall,
}

#[derive(Serialize, JsonSchema)]
struct ToolCallDelta {
    index: usize,
    #[serde(flatten)]
    call: ToolCall,
}

#[derive(Serialize, JsonSchema)]
struct FunctionCall {
    #[serde(skip_serializing_if = "Option::is_none")]
    name: Option<String>,
    /// JSON, as text.
    arguments: String,
}

impl ToolCallDelta {
    fn new(index: usize, name: Option<String>, arguments: String) -> Self {
        let (id, kind) = name.as_ref().map(|_| (call_id(), "function")).unzip();
        Self { index, call: ToolCall { id, kind, function: FunctionCall { name, arguments } } }
    }
}

pub fn call_id() -> String {
    (0..CALL_ID_LETTERS).map(|_| fastrand::alphanumeric()).collect()
}

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "ChatLogprobs")]
struct Logprobs {
    /// An entry for each token, those of calls and the end token included.
    content: Vec<Entry>,
}

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "ChatLogprobEntry")]
struct Entry {
    #[serde(flatten)]
    chosen: Logprob,
    /// Likeliest first.
    top_logprobs: Vec<Logprob>,
}

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "ChatLogprob")]
struct Logprob {
    /// Part of a character reads as U+FFFD.
    token: String,
    logprob: f32,
    /// UTF-8, which joins to whole characters across tokens.
    bytes: Vec<u8>,
}

impl Logprob {
    fn new(tokenizer: &Tokenizer, shape: Shape, (id, logprob): (u32, f32)) -> Self {
        let bytes = tokenizer.spelling(id);
        let token = if shape.id_labels { id_label(id) } else { String::from_utf8_lossy(&bytes).into_owned() };
        Self { token, logprob, bytes }
    }
}
