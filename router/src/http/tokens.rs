//! `/tokenize`, in LoRAX's form and in vLLM's, and `/detokenize`.

use std::sync::Arc;

use axum::Json;
use axum::extract::{Request, State};
use axum::http::{HeaderMap, Method};
use axum::response::{IntoResponse, Response};
use schemars::JsonSchema;
use serde::Serialize;
use serde_json::json;

use super::call::{self, Call};
use super::failure::Api;
use super::schema::fields::{Fields, refuse_unknown};
use super::schema::openapi::{Operation, Routes};
use super::{headers, openai};
use crate::adapters::AdapterChoice;
use crate::error::{Error, Result};
use crate::fairness::Party;
use crate::http::App;
use crate::pipeline::request::check_token_ids;
use crate::text::{Chat, Input, Text};

/// A text is tokenised whole here, however long.
const MAX_TEXT_BYTES: usize = 2 << 20;
/// The answer's size if each byte is a token. It is reserved first, so that no work is done for a refusal.
const ANSWER_PER_TEXT_BYTE: usize = 64;
/// The decoded text, and the answer's buffer as it grows.
const MEMORY_PER_DECODED_BYTE: usize = 3;

pub fn routes(routes: &mut Routes) {
    let operation = Operation::new("tokenize", "Tokenise: LoRAX's form has `inputs`, and vLLM's does not")
        .body("TokenizeRequest", parse_native, json!({"inputs": "Once upon a time"}))
        .body("VllmTokenizeRequest", parse_vllm, json!({"prompt": "Once upon a time"}))
        .answers::<Vec<Piece>>()
        .answers::<Tokenized>()
        .also_fails_as(Api::OpenAi);
    routes.add(Method::POST, "/tokenize", tokenize, operation);
    let operation = Operation::new("detokenize", "Turn token ids into text, special tokens included")
        .body("DetokenizeRequest", parse_tokens, json!({"tokens": [100, 101]}))
        .answers::<Detokenized>();
    routes.add(Method::POST, "/detokenize", detokenize, operation);
}

struct Body {
    adapter: AdapterChoice,
    input: Source,
    add_special_tokens: bool,
    token_strs: bool,
}

enum Source {
    Text(String),
    Chat(Box<Chat>),
}

fn parse_native(mut fields: Fields) -> Result<Body> {
    let body = Body {
        adapter: AdapterChoice::default(),
        input: Source::Text(fields.require("inputs", "The text.")?),
        add_special_tokens: fields.take("add_special_tokens", "True by default.")?.unwrap_or(true),
        token_strs: false,
    };
    refuse_unknown(&[&fields], &[]).map(|()| body)
}

fn parse_vllm(mut fields: Fields) -> Result<Body> {
    let input = match (fields.take("prompt", "The text.")?, openai::conversation(&mut fields)?) {
        (Some(prompt), None) => Source::Text(prompt),
        (None, Some(chat)) => Source::Chat(Box::new(chat)),
        (Some(_), Some(_)) => return Err(Error::invalid("`prompt` and `messages` exclude each other; send one")),
        (None, None) => {
            return Err(Error::invalid("there is nothing to tokenise; send `inputs`, `prompt` or `messages`"));
        }
    };
    let add_special_tokens = fields.take("add_special_tokens", "By default true, but false with `messages`.")?;
    let body = Body {
        adapter: openai::model(&mut fields)?,
        add_special_tokens: add_special_tokens.unwrap_or(matches!(input, Source::Text(_))),
        input,
        token_strs: fields.flag("return_token_strs", "Add each token's piece of the vocabulary.")?,
    };
    openai::refuse_leftovers(&fields).map(|()| body)
}

fn parse_tokens(mut fields: Fields) -> Result<(AdapterChoice, Vec<u32>)> {
    let (adapter, tokens) = (openai::model(&mut fields)?, fields.require::<Vec<u32>>("tokens", "Token ids.")?);
    openai::refuse_leftovers(&fields).map(|()| (adapter, tokens))
}

async fn tokenize(State(app): State<Arc<App>>, request: Request) -> Result<Response> {
    // Each form has the errors of its own API.
    let parse = |fields: Fields| match fields.has("inputs") {
        true => Ok((Api::Native, parse_native(fields))),
        false => Ok((Api::OpenAi, parse_vllm(fields))),
    };
    let (call, _in_flight, (api, body)) = call::receive(&app, request, parse).await?;
    let answer = async { tokens_of(&app, call, body?, api).await };
    Ok(answer.await.unwrap_or_else(|error| api.respond(&error)))
}

/// Each token's id, its piece of the vocabulary, and where it starts and stops.
type Pieces = Vec<(u32, String, usize, usize)>;

async fn tokens_of(app: &App, call: Call, body: Body, api: Api) -> Result<Response> {
    let (token_strs, max_model_len) = (body.token_strs, call.service.shard.max_total_tokens);
    let respond = move |pieces: Pieces| {
        if api == Api::Native {
            let pieces = pieces.into_iter().map(|(id, text, start, stop)| Piece { id, text, start, stop });
            return Json(pieces.collect::<Vec<_>>()).into_response();
        }
        let (tokens, texts): (Vec<_>, _) = pieces.into_iter().map(|(id, text, ..)| (id, text)).unzip();
        let token_strs = token_strs.then_some(texts);
        Json(Tokenized { count: tokens.len(), max_model_len, tokens, token_strs }).into_response()
    };
    encode(app, call, body, respond).await
}

/// Answers with the length of a conversation's prompt.
pub async fn count(
    app: &App,
    call: Call,
    adapter: AdapterChoice,
    chat: Chat,
    respond: fn(usize) -> Response,
) -> Result<Response> {
    let body = Body { adapter, input: Source::Chat(Box::new(chat)), add_special_tokens: false, token_strs: false };
    encode(app, call, body, move |pieces| respond(pieces.len())).await
}

async fn encode(
    app: &App,
    mut call: Call,
    body: Body,
    respond: impl FnOnce(Pieces) -> Response + Send + 'static,
) -> Result<Response> {
    let Body { adapter, input, add_special_tokens, .. } = body;
    let (headers, text) = text_of(&mut call, adapter).await?;
    let mut input = match input {
        Source::Text(input) => Input::raw(input, false),
        Source::Chat(chat) => call.service.renderer.render(call.caller.tenant, &text, *chat).await?.0,
    };
    input.add_special_tokens = add_special_tokens;
    if input.text.len() > MAX_TEXT_BYTES {
        let limit = MAX_TEXT_BYTES >> 20;
        return Err(Error::invalid(format!(
            "the text is over the limit of {limit} MiB that is tokenised whole; split it"
        )));
    }
    let size = input.text.len();
    let party = Party::new(call.caller.tenant, text.tokenizer.key());
    let work = move || {
        let _working = call.memory.charge(size * ANSWER_PER_TEXT_BYTE)?;
        let pieces = text.tokenizer.encode_with_offsets(&input);
        let pieces = pieces.map_err(|error| Error::invalid(format!("the text cannot be tokenised: {error}")))?;
        Ok((headers, respond(pieces)).into_response())
    };
    app.workers.run(party, size, work).await
}

async fn detokenize(State(app): State<Arc<App>>, request: Request) -> Response {
    let answer = async {
        let (mut call, _in_flight, (adapter, tokens)) = call::receive(&app, request, parse_tokens).await?;
        let (headers, text) = text_of(&mut call, adapter).await?;
        check_token_ids("`tokens`", &tokens, &text)?;
        let size = size_of_val(tokens.as_slice());
        let party = Party::new(call.caller.tenant, text.tokenizer.key());
        let work = move || {
            let bytes: usize = tokens.iter().map(|&id| text.tokenizer.spelling(id).len()).sum();
            let _working = call.memory.charge(bytes * MEMORY_PER_DECODED_BYTE)?;
            Ok((headers, Json(Detokenized { prompt: text.tokenizer.decode(&tokens) })).into_response())
        };
        app.workers.run(party, size, work).await
    };
    answer.await.unwrap_or_else(|error| Api::OpenAi.respond(&error))
}

/// An adapter may have a tokenizer of its own.
async fn text_of(call: &mut Call, model: AdapterChoice) -> Result<(HeaderMap, Arc<Text>)> {
    call.share.count_against(&model.id);
    let mut adapter = openai::lease(call, model).await?;
    let text = call.service.text(call.caller.tenant, &mut adapter).await?;
    Ok((headers::identity(&call.service, adapter.as_ref()), text))
}

#[derive(Serialize, JsonSchema)]
struct Piece {
    id: u32,
    /// As the vocabulary has it.
    text: String,
    /// In characters of `inputs`.
    start: usize,
    stop: usize,
}

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "VllmTokenizeResponse")]
struct Tokenized {
    count: usize,
    max_model_len: u32,
    tokens: Vec<u32>,
    token_strs: Option<Vec<String>>,
}

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "DetokenizeResponse")]
struct Detokenized {
    prompt: String,
}
