//! Anthropic's `/v1/messages` and its `count_tokens`, as translations to chat.

mod output;
mod parse;

use std::sync::Arc;

use axum::Json;
use axum::extract::{Request, State};
use axum::http::Method;
use axum::response::{IntoResponse, Response};
use schemars::JsonSchema;
use serde::Serialize;
use serde_json::json;

use self::output::{Message, Output, StreamEvent};
use self::parse::{parse, parse_for_count};
use super::failure::Api;
use super::openai::chat::transcript::present;
use super::schema::openapi::{Operation, Routes};
use super::{App, call, tokens};
use crate::error::Result;

pub fn routes(routes: &mut Routes) {
    let messages = json!([{"role": "user", "content": "Why do birds sing?"}]);
    let operation = Operation::new("messages", "Answer a conversation in the form of Anthropic's Messages API")
        .body("MessagesRequest", parse, json!({"messages": messages, "max_tokens": 20}))
        .answers::<Message>()
        .streams::<StreamEvent>();
    let handler = |State(app): State<Arc<App>>, request: Request| {
        call::serve(app, request, parse, |call, body| present(call, body, Output))
    };
    routes.add(Method::POST, "/v1/messages", handler, operation);
    let operation = Operation::new("count_tokens", "Count the tokens of a conversation's prompt")
        .body("CountTokensRequest", parse_for_count, json!({"messages": messages}))
        .answers::<Count>();
    routes.add(Method::POST, "/v1/messages/count_tokens", count, operation);
}

async fn count(State(app): State<Arc<App>>, request: Request) -> Response {
    let answer: Result<_> = async {
        let (call, _in_flight, body) = call::receive(&app, request, parse_for_count).await?;
        let respond = |input_tokens| Json(Count { input_tokens }).into_response();
        tokens::count(&app, call, body.common.adapter, body.chat, respond).await
    }
    .await;
    answer.unwrap_or_else(|error| Api::Anthropic.respond(&error))
}

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "TokenCount")]
struct Count {
    input_tokens: usize,
}
