//! A message, whole or as events.

use axum::Json;
use axum::response::sse::Event;
use axum::response::{IntoResponse, Response};
use schemars::JsonSchema;
use serde::Serialize;
use serde_json::value::{RawValue, to_raw_value};
use serde_json::{Map, Value, json};

use crate::http::call::event;
use crate::http::openai::chat::transcript::{Change, Item, ItemKind, ItemState, Presenter, Transcript};

pub struct Output;

impl Presenter for Output {
    fn whole(&self, transcript: &Transcript) -> Response {
        Json(Message::new(transcript)).into_response()
    }

    fn events(&mut self, transcript: &Transcript, change: Change) -> Vec<Event> {
        let index = transcript.items.len().saturating_sub(1);
        let item = || &transcript.items[index];
        let events = match change {
            Change::Began => vec![StreamEvent::MessageStart { message: Message::new(transcript) }],
            Change::Opened => vec![StreamEvent::ContentBlockStart { index, content_block: Block::new(item()) }],
            Change::Grew(text) => {
                let delta = match item().kind {
                    ItemKind::Reasoning => Delta::Thinking { thinking: text },
                    ItemKind::Text => Delta::Text { text },
                    ItemKind::Call { .. } => Delta::InputJson { partial_json: text },
                };
                vec![StreamEvent::ContentBlockDelta { index, delta }]
            }
            Change::Closed => vec![StreamEvent::ContentBlockStop { index }],
            Change::Ended => {
                let (delta, usage) = (Stop::new(transcript), Usage::new(transcript));
                vec![StreamEvent::MessageDelta { delta, usage }, StreamEvent::MessageStop]
            }
            // The error's own event follows.
            Change::Failed(_) => Vec::new(),
        };
        events.iter().map(|data| event(data).event(data.name())).collect()
    }
}

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "AnthropicMessage")]
pub struct Message<'a> {
    id: String,
    #[serde(rename = "type")]
    kind: &'static str,
    role: &'static str,
    model: &'a str,
    content: Vec<Block<'a>>,
    #[serde(flatten)]
    stop: Stop<'a>,
    usage: Usage,
}

impl<'a> Message<'a> {
    fn new(transcript: &'a Transcript) -> Self {
        Self {
            id: format!("msg_{}", transcript.id),
            kind: "message",
            role: "assistant",
            model: &transcript.model,
            content: transcript.items.iter().map(Block::new).collect(),
            stop: Stop::new(transcript),
            usage: Usage::new(transcript),
        }
    }
}

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "AnthropicBlock")]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum Block<'a> {
    /// Its signature is empty.
    Thinking {
        thinking: &'a str,
        signature: &'static str,
    },
    Text {
        text: &'a str,
    },
    ToolUse {
        id: &'a str,
        name: &'a str,
        /// Arguments that broke off are given as text, under the key `INVALID_JSON`.
        #[schemars(with = "Map<String, Value>")]
        input: Box<RawValue>,
    },
}

impl<'a> Block<'a> {
    fn new(item: &'a Item) -> Self {
        match &item.kind {
            ItemKind::Reasoning => Self::Thinking { thinking: &item.text, signature: "" },
            ItemKind::Text => Self::Text { text: &item.text },
            ItemKind::Call { id, name } => {
                let other = if item.state == ItemState::Open { json!({}) } else { json!({"INVALID_JSON": item.text}) };
                let input = RawValue::from_string(item.text.clone()).or_else(|_| to_raw_value(&other));
                Self::ToolUse { id, name, input: input.expect("an object of strings is JSON") }
            }
        }
    }
}

#[derive(Serialize, JsonSchema)]
#[schemars(inline)]
pub struct Stop<'a> {
    /// `end_turn`, `max_tokens`, `stop_sequence` or `tool_use`.
    stop_reason: Option<&'static str>,
    stop_sequence: Option<&'a str>,
}

impl<'a> Stop<'a> {
    fn new(transcript: &'a Transcript) -> Self {
        let stop_reason = transcript.finish.as_ref().map(|finish| match finish.stop_string {
            _ if finish.is_at_limit() => "max_tokens",
            _ if finish.has_whole_calls => "tool_use",
            Some(_) => "stop_sequence",
            None => "end_turn",
        });
        let place = transcript.finish.as_ref().and_then(|finish| finish.stop_string);
        let place = place.filter(|_| stop_reason == Some("stop_sequence"));
        Self { stop_reason, stop_sequence: place.map(|place| transcript.stop_strings[place].as_str()) }
    }
}

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "AnthropicUsage")]
pub struct Usage {
    /// Less those read from the prefix cache.
    input_tokens: usize,
    cache_read_input_tokens: usize,
    /// Always 0: writing to the prefix cache costs nothing more.
    cache_creation_input_tokens: usize,
    output_tokens: usize,
}

impl Usage {
    fn new(transcript: &Transcript) -> Self {
        let (cached, output_tokens) = (transcript.cached_tokens, transcript.finish.map_or(0, |it| it.generated_tokens));
        let input_tokens = transcript.prompt_tokens - cached;
        Self { input_tokens, cache_read_input_tokens: cached, cache_creation_input_tokens: 0, output_tokens }
    }
}

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "AnthropicEvent")]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum StreamEvent<'a> {
    MessageStart { message: Message<'a> },
    ContentBlockStart { index: usize, content_block: Block<'a> },
    ContentBlockDelta { index: usize, delta: Delta<'a> },
    ContentBlockStop { index: usize },
    MessageDelta { delta: Stop<'a>, usage: Usage },
    MessageStop,
}

impl StreamEvent<'_> {
    fn name(&self) -> &'static str {
        match self {
            Self::MessageStart { .. } => "message_start",
            Self::ContentBlockStart { .. } => "content_block_start",
            Self::ContentBlockDelta { .. } => "content_block_delta",
            Self::ContentBlockStop { .. } => "content_block_stop",
            Self::MessageDelta { .. } => "message_delta",
            Self::MessageStop => "message_stop",
        }
    }
}

#[derive(Serialize, JsonSchema)]
#[schemars(inline)]
#[serde(tag = "type")]
pub enum Delta<'a> {
    #[serde(rename = "thinking_delta")]
    Thinking { thinking: &'a str },
    #[serde(rename = "text_delta")]
    Text { text: &'a str },
    #[serde(rename = "input_json_delta")]
    InputJson { partial_json: &'a str },
}
