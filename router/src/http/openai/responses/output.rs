//! A response, whole or as events.

use axum::Json;
use axum::response::IntoResponse;
use axum::response::sse::Event;
use schemars::JsonSchema;
use serde::Serialize;
use serde_json::{Map, Value};

use crate::error::Error;
use crate::fairness::Charge;
use crate::http::call::event;
use crate::http::openai::chat::transcript::{Change, Item, ItemKind, ItemState, Presenter, Transcript};

pub struct Output {
    echo: Map<String, Value>,
    _echo_memory: Charge,
    events_sent: usize,
}

impl Presenter for Output {
    fn whole(&self, transcript: &Transcript) -> axum::response::Response {
        Json(Response::new(transcript, &self.echo, None)).into_response()
    }

    fn events(&mut self, transcript: &Transcript, change: Change) -> Vec<Event> {
        let response = |error| Data::Response { response: Box::new(Response::new(transcript, &self.echo, error)) };
        let events = match change {
            Change::Began => vec![("created", response(None)), ("in_progress", response(None))],
            Change::Ended => vec![(status(transcript), response(None))],
            Change::Failed(error) => vec![("failed", response(Some(error)))],
            Change::Opened | Change::Grew(_) | Change::Closed => item_events(transcript, change),
        };
        let numbered = events.into_iter().map(|(name, data)| {
            let (kind, sequence_number) = (format!("response.{name}"), self.events_sent);
            self.events_sent += 1;
            event(&StreamEvent { kind: &kind, sequence_number, data }).event(&kind)
        });
        numbered.collect()
    }
}

impl Output {
    pub fn new(echo: Map<String, Value>, memory: Charge) -> Self {
        Self { echo, _echo_memory: memory, events_sent: 0 }
    }
}

/// With their names, less `response.`.
fn item_events<'a>(transcript: &'a Transcript, change: Change<'a>) -> Vec<(&'static str, Data<'a>)> {
    let output_index = transcript.items.len() - 1;
    let item = &transcript.items[output_index];
    let whole_item = || Data::Item { output_index, item: OutputItem::new(transcript, output_index) };
    let is_call = matches!(item.kind, ItemKind::Call { .. });
    let inside = |piece| Data::Inside {
        item_id: item_id(transcript, output_index),
        output_index,
        content_index: (!is_call).then_some(0),
        logprobs: (item.kind == ItemKind::Text).then_some([]),
        piece,
    };
    let part = |name| (!is_call).then(|| (name, inside(Piece::Part(Content::new(item)))));
    let (delta, done, whole) = match item.kind {
        ItemKind::Reasoning => ("reasoning_text.delta", "reasoning_text.done", Piece::Text(&item.text)),
        ItemKind::Text => ("output_text.delta", "output_text.done", Piece::Text(&item.text)),
        ItemKind::Call { .. } => {
            ("function_call_arguments.delta", "function_call_arguments.done", Piece::Arguments(&item.text))
        }
    };
    let events = match change {
        Change::Grew(text) => [Some((delta, inside(Piece::Delta(text)))), None, None],
        Change::Opened => [Some(("output_item.added", whole_item())), part("content_part.added"), None],
        _ => [Some((done, inside(whole))), part("content_part.done"), Some(("output_item.done", whole_item()))],
    };
    events.into_iter().flatten().collect()
}

fn status(transcript: &Transcript) -> &'static str {
    match &transcript.finish {
        None => "in_progress",
        Some(finish) if finish.is_at_limit() => "incomplete",
        Some(_) => "completed",
    }
}

fn item_id(transcript: &Transcript, index: usize) -> String {
    let prefix = match transcript.items[index].kind {
        ItemKind::Reasoning => "rs",
        ItemKind::Text => "msg",
        ItemKind::Call { .. } => "fc",
    };
    format!("{prefix}_{}{index}", transcript.id)
}

#[derive(Serialize, JsonSchema)]
pub struct Response<'a> {
    id: String,
    object: &'static str,
    /// In seconds since 1970.
    created_at: u64,
    /// `completed`, or `incomplete` at the limit on tokens. In a stream, also `in_progress` and `failed`.
    status: &'static str,
    error: Option<Failure<'a>>,
    incomplete_details: Option<Incomplete>,
    model: &'a str,
    output: Vec<OutputItem<'a>>,
    usage: Option<Usage>,
    store: bool,
    /// The request's settings.
    #[serde(flatten)]
    echo: &'a Map<String, Value>,
}

impl<'a> Response<'a> {
    fn new(transcript: &'a Transcript, echo: &'a Map<String, Value>, error: Option<&'a Error>) -> Self {
        let status = if error.is_some() { "failed" } else { status(transcript) };
        let usage = transcript.finish.as_ref().map(|finish| Usage {
            input_tokens: transcript.prompt_tokens,
            input_tokens_details: InputDetails { cached_tokens: transcript.cached_tokens, cache_write_tokens: 0 },
            output_tokens: finish.generated_tokens,
            output_tokens_details: OutputDetails { reasoning_tokens: finish.reasoning_tokens },
            total_tokens: transcript.prompt_tokens + finish.generated_tokens,
        });
        Self {
            id: format!("resp_{}", transcript.id),
            object: "response",
            created_at: transcript.created,
            status,
            error: error.map(|error| Failure { code: "server_error", message: &error.message }),
            incomplete_details: (status == "incomplete").then_some(Incomplete { reason: "max_output_tokens" }),
            model: &transcript.model,
            output: (0..transcript.items.len()).map(|index| OutputItem::new(transcript, index)).collect(),
            usage,
            store: false,
            echo,
        }
    }
}

#[derive(Serialize, JsonSchema)]
#[schemars(inline)]
struct Failure<'a> {
    code: &'static str,
    message: &'a str,
}

#[derive(Serialize, JsonSchema)]
#[schemars(inline)]
struct Incomplete {
    reason: &'static str,
}

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "ResponseUsage")]
struct Usage {
    input_tokens: usize,
    input_tokens_details: InputDetails,
    output_tokens: usize,
    output_tokens_details: OutputDetails,
    total_tokens: usize,
}

#[derive(Serialize, JsonSchema)]
#[schemars(inline)]
struct InputDetails {
    cached_tokens: usize,
    /// Always 0: writing to the prefix cache costs nothing more.
    cache_write_tokens: usize,
}

#[derive(Serialize, JsonSchema)]
#[schemars(inline)]
struct OutputDetails {
    reasoning_tokens: usize,
}

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "ResponseItem")]
#[serde(tag = "type", rename_all = "snake_case")]
enum OutputItem<'a> {
    Reasoning { id: String, status: &'static str, summary: [String; 0], content: Vec<Content<'a>> },
    Message { id: String, status: &'static str, role: &'static str, content: Vec<Content<'a>> },
    FunctionCall { id: String, status: &'static str, call_id: &'a str, name: &'a str, arguments: &'a str },
}

impl<'a> OutputItem<'a> {
    fn new(transcript: &'a Transcript, index: usize) -> Self {
        let (item, id) = (&transcript.items[index], item_id(transcript, index));
        let status = match item.state {
            ItemState::Open => "in_progress",
            ItemState::Whole => "completed",
            ItemState::Cut => "incomplete",
        };
        // In a stream, the next event adds the content.
        let is_new = item.state == ItemState::Open && item.text.is_empty();
        let content = if is_new { Vec::new() } else { vec![Content::new(item)] };
        match &item.kind {
            ItemKind::Reasoning => Self::Reasoning { id, status, summary: [], content },
            ItemKind::Text => Self::Message { id, status, role: "assistant", content },
            ItemKind::Call { id: call_id, name } => {
                Self::FunctionCall { id, status, call_id, name, arguments: &item.text }
            }
        }
    }
}

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "ResponseContent")]
#[serde(tag = "type", rename_all = "snake_case")]
enum Content<'a> {
    ReasoningText { text: &'a str },
    OutputText { text: &'a str, annotations: [String; 0] },
}

impl<'a> Content<'a> {
    fn new(item: &'a Item) -> Self {
        match item.kind {
            ItemKind::Reasoning => Self::ReasoningText { text: &item.text },
            _ => Self::OutputText { text: &item.text, annotations: [] },
        }
    }
}

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "ResponseEvent")]
pub struct StreamEvent<'a> {
    /// Also the event's name, such as `response.output_text.delta`.
    #[serde(rename = "type")]
    kind: &'a str,
    sequence_number: usize,
    #[serde(flatten)]
    data: Data<'a>,
}

#[derive(Serialize, JsonSchema)]
#[serde(untagged)]
enum Data<'a> {
    Response {
        response: Box<Response<'a>>,
    },
    Item {
        output_index: usize,
        item: OutputItem<'a>,
    },
    Inside {
        item_id: String,
        output_index: usize,
        #[serde(skip_serializing_if = "Option::is_none")]
        content_index: Option<usize>,
        #[serde(skip_serializing_if = "Option::is_none")]
        logprobs: Option<[String; 0]>,
        #[serde(flatten)]
        piece: Piece<'a>,
    },
}

#[derive(Serialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
enum Piece<'a> {
    Delta(&'a str),
    Text(&'a str),
    Arguments(&'a str),
    Part(Content<'a>),
}
