//! vLLM's `/inference/v1/generate`, which takes token ids and gives token ids. Trainers sample through it.

use std::sync::Arc;

use axum::extract::{self, State};
use axum::http::Method;
use axum::response::Response;
use schemars::JsonSchema;
use serde::Serialize;
use serde_json::json;

use super::common::{Common, id_label, refuse_leftovers};
use super::envelope::{Completion, Writer, finish_reason};
use super::prompt_logprobs;
use crate::engine::Sampling;
use crate::error::{Error, Quoted, Result};
use crate::http::App;
use crate::http::call::{self, Answer, Call};
use crate::http::schema::fields::{Fields, Neutral};
use crate::http::schema::openapi::{Operation, Routes};
use crate::pipeline::generation::Token;
use crate::pipeline::request::Prompt;

/// Images, and KV from another server.
const UNSUPPORTED: &[(&str, Neutral)] =
    &[("content_parts", Neutral::Empty), ("features", Neutral::Empty), ("kv_transfer_params", Neutral::Empty)];
const MAX_ID_BYTES: usize = 256;

struct Body {
    common: Common,
    prompt: Vec<u32>,
    /// `None`: as many as fit.
    max_tokens: Option<u32>,
    /// How many alternatives go with each token's logprob.
    logprobs: Option<u32>,
    request_id: Option<String>,
}

pub fn routes(routes: &mut Routes) {
    let example = json!({"token_ids": [1, 2, 3], "sampling_params": {"max_tokens": 20, "logprobs": 0}});
    let operation = Operation::new("generate_tokens", "Continue token ids, with the sampler's logprobs")
        .body("TokensRequest", parse, example)
        .answers::<Completion<Choice>>()
        .streams::<Completion<Choice>>();
    routes.add(Method::POST, "/inference/v1/generate", generate, operation);
}

async fn generate(State(app): State<Arc<App>>, request: extract::Request) -> Response {
    call::serve(app, request, parse, answer).await
}

fn parse(mut fields: Fields) -> Result<Body> {
    let prompt = fields.require("token_ids", "The prompt. Nothing is added to it.")?;
    let request_id: Option<String> =
        fields.take("request_id", "Comes back in the answer. By default, a random one.")?;
    if request_id.as_ref().is_some_and(|id| id.len() > MAX_ID_BYTES) {
        return Err(fields.must_be("request_id", &format!("a string of at most {MAX_ID_BYTES} bytes")));
    }
    let mut params = fields.object("sampling_params", "What is left out does not follow `generation_config.json`.")?;
    let max_tokens = params.count("max_tokens", "By default, as many as fit.")?;
    let about = "Add each token's logprob, and this many of the likeliest tokens in its place.";
    let logprobs = params.whole("logprobs", 0..=Sampling::MAX_ALTERNATIVES, about)?;
    let mut common = Common::parse_sampling(&mut params)?.parse_request(&mut fields)?;
    common.shape.prompt_logprobs = prompt_logprobs::parse(&mut params)?;
    common.is_rollout = true;
    if logprobs.is_some() {
        common.refuse_filtered_rollout()?;
    }
    fields.refuse_unsupported(UNSUPPORTED)?;
    refuse_misplaced(&fields, &params, "inside")?;
    refuse_misplaced(&params, &fields, "beside")?;
    refuse_leftovers(&params)?;
    refuse_leftovers(&fields)?;
    Ok(Body { common, prompt, max_tokens, logprobs, request_id })
}

fn refuse_misplaced(level: &Fields, other: &Fields, place: &str) -> Result<()> {
    // Clients copy these from their chat requests, and the answer has the ids either way.
    let matters = |name: &str| !["return_token_ids", "user"].contains(&name);
    match level.unknown().find(|&name| matters(name) && other.known().any(|known| known == name)) {
        Some(name) => Err(Error::invalid(format!("{} belongs {place} `sampling_params`; move it", Quoted(name)))),
        None => Ok(()),
    }
}

async fn answer(call: Call, body: Body) -> Result<Answer> {
    let Body { common, prompt, max_tokens, logprobs, request_id } = body;
    let mut job = common.prepare(call).await?;
    job.request_id = Some(request_id.unwrap_or_else(|| format!("{:032x}", fastrand::u128(..))));
    job.shape.logprobs = logprobs.is_some();
    job.request.max_new_tokens = max_tokens;
    job.request.sampling.alternatives = logprobs.unwrap_or(0);
    let prompt = job.encoder()?.one(Prompt::Tokens(prompt)).await?;
    job.answer(vec![prompt], move |index, _: &_| Output { index, logprobs: logprobs.is_some() }).await
}

struct Output {
    index: usize,
    logprobs: bool,
}

impl Writer for Output {
    type Whole = Choice;
    type Delta = Choice;
    const ID_PREFIX: &'static str = "generate-";
    const OBJECT: &'static str = "generate";
    const CHUNK_OBJECT: &'static str = "generate.chunk";
    const PROMPT_IDS_ON_TOP: bool = true;

    fn whole(self, tokens: Vec<Token>) -> Choice {
        self.choice(&tokens)
    }

    fn delta(&mut self, token: Token) -> Choice {
        self.choice(&[token])
    }
}

impl Output {
    fn choice(&self, tokens: &[Token]) -> Choice {
        let entry = |token: &Token| Entry {
            chosen: Logprob::new((token.id, token.logprob)),
            top_logprobs: token.alternatives.iter().copied().map(Logprob::new).collect(),
        };
        Choice {
            index: self.index,
            token_ids: tokens.iter().map(|token| token.id).collect(),
            logprobs: self.logprobs.then(|| Logprobs { content: tokens.iter().map(entry).collect() }),
            finish_reason: tokens.last().and_then(|token| token.finish.as_ref()).map(finish_reason),
        }
    }
}

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "TokensChoice")]
struct Choice {
    index: usize,
    /// With the token that ended the output.
    token_ids: Vec<u32>,
    logprobs: Option<Logprobs>,
    /// `stop` or `length`. In a stream, null until the choice's last chunk.
    finish_reason: Option<&'static str>,
}

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "TokensLogprobs")]
struct Logprobs {
    content: Vec<Entry>,
}

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "TokensLogprobEntry")]
struct Entry {
    #[serde(flatten)]
    chosen: Logprob,
    /// Likeliest first.
    top_logprobs: Vec<Logprob>,
}

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "TokensLogprob")]
struct Logprob {
    /// Like `token_id:7`. Some clients read this, and others `token_id`.
    token: String,
    token_id: u32,
    logprob: f32,
}

impl Logprob {
    fn new((token_id, logprob): (u32, f32)) -> Self {
        Self { token: id_label(token_id), token_id, logprob }
    }
}
