//! One choice of a chat completion.

use std::sync::Arc;

use schemars::JsonSchema;
use serde::Serialize;

use crate::http::openai::envelope::{Writer, finish_reason};
use crate::pipeline::generation::Token;
use crate::text::Tokenizer;
use crate::tools::{CallPiece, Expect, Parser};

const ROLE: &str = "assistant";
/// Mistral's templates refuse any id but nine letters and digits.
const CALL_ID_LETTERS: usize = 9;

pub struct Output {
    index: usize,
    parser: Parser,
    may_call: bool,
    /// If logprobs are asked for.
    tokenizer: Option<Arc<Tokenizer>>,
    token_ids: bool,
    has_begun: bool,
}

impl Writer for Output {
    type Whole = Choice;
    type Delta = ChoiceDelta;
    const ID_PREFIX: &'static str = "chatcmpl-";
    const OBJECT: &'static str = "chat.completion";
    const CHUNK_OBJECT: &'static str = "chat.completion.chunk";
    const PROMPT_IDS_ON_TOP: bool = true;

    fn whole(mut self, tokens: Vec<Token>) -> Choice {
        let found = self.parser.push(&tokens.iter().map(|token| token.text.as_str()).collect::<String>(), true);
        let message = Message {
            role: ROLE,
            content: Some(found.content).filter(|content| !content.is_empty() || found.calls.is_empty()),
            tool_calls: found.calls.into_iter().map(ToolCall::from).collect(),
        };
        Choice { index: self.index, message, rest: self.rest(&tokens) }
    }

    fn delta(&mut self, token: Token) -> ChoiceDelta {
        let is_last = token.finish.is_some();
        let found = self.parser.push(&token.text, is_last);
        // A client that adds up the deltas is to get null, not "", beside calls.
        let is_text = !self.may_call || (is_last && !self.parser.has_calls());
        let call = |piece: CallPiece| ToolCallDelta { index: piece.index, call: piece.into() };
        let delta = Delta {
            role: (!std::mem::replace(&mut self.has_begun, true)).then_some(ROLE),
            content: Some(found.content).filter(|content| !content.is_empty() || is_text),
            tool_calls: found.calls.into_iter().map(call).collect(),
        };
        ChoiceDelta { index: self.index, delta, rest: self.rest(&[token]) }
    }
}

impl Output {
    pub fn new(index: usize, expect: Expect, tokenizer: Option<Arc<Tokenizer>>, token_ids: bool) -> Self {
        let may_call = !matches!(expect, Expect::Text);
        Self { index, parser: Parser::new(expect), may_call, tokenizer, token_ids, has_begun: false }
    }

    /// After the parser has read these tokens.
    fn rest(&self, tokens: &[Token]) -> Rest {
        let logprobs = |tokenizer: &Tokenizer| {
            let entry = |token: &Token| Entry {
                chosen: Logprob::new(tokenizer, (token.id, token.logprob)),
                top_logprobs: token.alternatives.iter().map(|&other| Logprob::new(tokenizer, other)).collect(),
            };
            Logprobs { content: tokens.iter().map(entry).collect() }
        };
        Rest {
            logprobs: self.tokenizer.as_deref().map(logprobs),
            finish_reason: match tokens.last().and_then(|token| token.finish.as_ref()).map(finish_reason) {
                Some("stop") if self.parser.has_whole_calls() => Some("tool_calls"),
                reason => reason,
            },
            token_ids: self.token_ids.then(|| tokens.iter().map(|token| token.id).collect()),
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
    #[serde(skip_serializing_if = "Vec::is_empty")]
    tool_calls: Vec<ToolCallDelta>,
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

impl From<CallPiece> for ToolCall {
    fn from(CallPiece { name, arguments, .. }: CallPiece) -> Self {
        let id = name.is_some().then(|| (0..CALL_ID_LETTERS).map(|_| fastrand::alphanumeric()).collect());
        Self { id, kind: name.is_some().then_some("function"), function: FunctionCall { name, arguments } }
    }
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
    fn new(tokenizer: &Tokenizer, (id, logprob): (u32, f32)) -> Self {
        let bytes = tokenizer.spelling(id);
        Self { token: String::from_utf8_lossy(&bytes).into_owned(), logprob, bytes }
    }
}
