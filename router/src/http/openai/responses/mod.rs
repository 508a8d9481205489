//! `/v1/responses`, as a translation to chat. Nothing is stored.

mod output;
mod parse;

use std::sync::Arc;

use axum::extract::{Request, State};
use axum::http::Method;
use serde_json::json;

use self::output::{Output, Response, StreamEvent};
use self::parse::parse;
use super::chat::transcript::present;
use crate::http::schema::openapi::{Operation, Routes};
use crate::http::{App, call};

pub fn routes(routes: &mut Routes) {
    let operation = Operation::new("responses", "Answer a conversation in the form of OpenAI's Responses API")
        .body("ResponsesRequest", parse, json!({"input": "Why do birds sing?", "max_output_tokens": 20}))
        .answers::<Response>()
        .streams::<StreamEvent>();
    let handler = |State(app): State<Arc<App>>, request: Request| {
        call::serve(app, request, parse, |mut call, (body, echo)| {
            let output = Output::new(echo, call.share.keep_body());
            present(call, body, output)
        })
    };
    routes.add(Method::POST, "/v1/responses", handler, operation);
}
