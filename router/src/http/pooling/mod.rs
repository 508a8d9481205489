//! Embeddings and classification, in OpenAI's, vLLM's and LoRAX's forms.
//!
//! A route parses its body into `parse::Inputs`, which become a `job::Job`. That tokenises them and runs them side by
//! side, and the route writes what comes back.

mod classes;
mod embeddings;
mod entities;
mod job;
mod parse;

use std::sync::{Arc, OnceLock};

use axum::extract::{Request, State};
use axum::http::Method;
use axum::response::Response;
use serde_json::json;

use self::entities::Entity;
use self::job::List;
use super::App;
use super::call::{self, Call};
use super::failure::Api;
use super::schema::fields::Fields;
use super::schema::openapi::{Operation, Routes};
use crate::error::Result;

pub fn routes(routes: &mut Routes) {
    let text = "Once upon a time";
    let operation = Operation::new("embeddings", "Embed one text or many")
        .body("EmbeddingRequest", embeddings::parse, json!({"input": text}))
        .answers::<List<embeddings::Embedding>>();
    let handler = |State(app), request| call::serve(app, request, embeddings::parse, embeddings::answer);
    routes.add(Method::POST, "/v1/embeddings", handler, operation);

    let operation = Operation::new("embed", "Embed one text")
        .body("EmbedRequest", embeddings::parse_native, json!({"inputs": text}))
        .answers::<embeddings::Embedded>();
    let handler = |State(app), request| call::serve(app, request, embeddings::parse_native, embeddings::answer_native);
    routes.add(Method::POST, "/embed", handler, operation);

    let operation = Operation::new("classify", "Classify texts, or with LoRAX's `inputs`, find a text's entities")
        .body("ClassifyRequest", classes::parse, json!({"model": "sentiment", "input": text}))
        .body("EntitiesRequest", entities::parse_one, json!({"inputs": text, "parameters": {"adapter_id": "names"}}))
        .answers::<List<classes::Classes>>()
        .answers::<Vec<Entity>>()
        .also_fails_as(Api::OpenAi);
    routes.add(Method::POST, "/classify", classify, operation);

    let example = json!({"inputs": [text], "parameters": {"adapter_id": "names"}});
    let operation = Operation::new("classify_batch", "Find the entities of many texts")
        .body("EntitiesBatchRequest", entities::parse_many, example)
        .answers::<Vec<Vec<Entity>>>();
    let handler = |State(app), request| call::serve(app, request, entities::parse_many, entities::answer);
    routes.add(Method::POST, "/classify_batch", handler, operation);
}

/// Each form has the errors of its own API.
enum Form {
    Vllm(Result<classes::Body>),
    Native(entities::Body),
}

async fn classify(State(app): State<Arc<App>>, request: Request) -> Response {
    let parse = |fields: Fields| match fields.has("inputs") {
        true => entities::parse_one(fields).map(Form::Native),
        false => Ok(Form::Vllm(classes::parse(fields))),
    };
    let api = OnceLock::new();
    let answer = async |call: Call, form| match form {
        Form::Native(body) => entities::answer(call, body).await,
        Form::Vllm(body) => {
            api.get_or_init(|| Api::OpenAi);
            classes::answer(call, body?).await
        }
    };
    call::serve_as(|| api.get().copied().unwrap_or(Api::Native), app, request, parse, answer).await
}
