//! `/v1/completions`.

mod output;
mod parse;

use std::sync::Arc;

use axum::extract::{self, State};
use axum::http::Method;
use axum::response::Response;
use serde_json::json;

use self::output::{Choice, Echo, Output};
use self::parse::{Body, parse};
use super::envelope::{Completion, check_entries};
use crate::error::Result;
use crate::http::App;
use crate::http::call::{self, Answer, Call};
use crate::http::schema::openapi::{Operation, Routes};
use crate::pipeline::request::{Prompt, check_best_of};
use crate::text::Specials;

pub fn routes(routes: &mut Routes) {
    let operation = Operation::new("completions", "Continue one prompt or many")
        .body("CompletionRequest", parse, json!({"prompt": "Once upon a time", "max_tokens": 20}))
        .answers::<Completion<Choice>>()
        .streams::<Completion<Choice>>();
    routes.add(Method::POST, "/v1/completions", completions, operation);
}

async fn completions(State(app): State<Arc<App>>, request: extract::Request) -> Response {
    call::serve(app, request, parse, answer).await
}

async fn answer(call: Call, body: Body) -> Result<Answer> {
    let Body { common, prompts, max_tokens, best_of, echo, logprobs } = body;
    if best_of > common.n {
        check_best_of(best_of, call.service.settings.max_best_of)?;
    }
    let mut job = common.prepare(call).await?;
    job.best_of = best_of;
    job.shape.logprobs = logprobs.is_some();
    job.request.max_new_tokens = max_tokens;
    job.request.sampling.alternatives = logprobs.unwrap_or(0);
    job.request.prompt_logprobs = logprobs.filter(|_| echo);

    let as_written = |prompt: &Prompt| match prompt {
        Prompt::Text(input) if echo => Some(input.text.clone()),
        _ => None,
    };
    let mut texts: Vec<_> = prompts.iter().map(as_written).collect();
    let (n, token_ids) = (job.n, job.shape.token_ids);
    let entries_per_prompt_token = match job.request.prompt_logprobs {
        _ if job.shape.stream => 0,
        Some(alternatives) => best_of * (1 + alternatives as usize),
        None if echo || token_ids => n,
        None => 0,
    };
    let prompts = job.encoder()?.all(prompts, |tokens| check_entries(tokens * entries_per_prompt_token)).await?;
    for (text, prompt) in texts.iter_mut().zip(&prompts) {
        text.take_if(|_| job.truncation() == Some(prompt.len() as u32));
    }

    let (tokenizer, shows_specials) = (job.request.text.tokenizer.clone(), job.request.specials == Specials::Keep);
    let writer = move |index: usize, prompt: &Arc<[u32]>| Output {
        index,
        tokenizer: tokenizer.clone(),
        prompt: Some(prompt.clone()),
        echo: echo.then(|| texts[index / n].clone().map_or(Echo::Decoded, Echo::AsWritten)),
        logprobs: logprobs.is_some(),
        token_ids,
        shows_specials,
        characters: 0,
    };
    job.answer(prompts, writer).await
}
