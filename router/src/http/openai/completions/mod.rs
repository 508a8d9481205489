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
use super::job::Job;
use crate::error::Result;
use crate::fairness::{Charge, Party};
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
    job.request.prompt_logprobs = logprobs.filter(|_| echo).max(job.shape.prompt_logprobs);

    let as_written = |prompt: &Prompt| match prompt {
        Prompt::Text(input) if echo => Some(input.text.clone()),
        _ => None,
    };
    let mut texts: Vec<_> = prompts.iter().map(as_written).collect();
    let (n, shape) = (job.n, job.shape);
    let entries_per_prompt_token = match job.request.prompt_logprobs {
        _ if job.shape.stream => 0,
        Some(alternatives) => best_of * (1 + alternatives as usize),
        None if echo || shape.token_ids => n,
        None => 0,
    };
    let prompts = job.encoder()?.all(prompts, |tokens| check_entries(tokens * entries_per_prompt_token)).await?;
    for (text, prompt) in texts.iter_mut().zip(&prompts) {
        text.take_if(|_| job.truncation() == Some(prompt.len() as u32));
    }
    let echo_memory = if echo { Some(reserve_echoes(&job, &texts, &prompts).await?) } else { None };

    let (tokenizer, shows_specials) = (job.request.text.tokenizer.clone(), job.request.specials == Specials::Keep);
    let writer = move |index: usize, prompt: &Arc<[u32]>| {
        let _held = &echo_memory;
        Output {
            index,
            tokenizer: tokenizer.clone(),
            prompt: Some(prompt.clone()),
            echo: echo.then(|| texts[index / n].clone().map_or(Echo::Decoded, Echo::AsWritten)),
            logprobs,
            shape,
            shows_specials,
            characters: 0,
        }
    };
    if max_tokens == Some(0) { job.answer_scores(prompts, writer).await } else { job.answer(prompts, writer).await }
}

/// Each choice repeats its prompt, so a small body can ask for a huge answer. A stream's copies count as they are sent.
async fn reserve_echoes(job: &Job, texts: &[Option<Arc<str>>], prompts: &[Arc<[u32]>]) -> Result<Charge> {
    let written: usize = texts.iter().flatten().map(|text| text.len()).sum();
    if job.shape.stream {
        return job.memory.charge(written);
    }
    let to_decode: Vec<_> =
        prompts.iter().zip(texts).filter(|(_, text)| text.is_none()).map(|it| it.0.clone()).collect();
    let (size, tokenizer) = (to_decode.iter().map(|ids| size_of_val(&**ids)).sum(), job.request.text.tokenizer.clone());
    let measure = move || to_decode.iter().flat_map(|ids| ids.iter()).map(|&id| tokenizer.spelling(id).len()).sum();
    let decoded: usize = job.service.workers.run(Party::new(job.request.caller.tenant, "echo"), size, measure).await;
    // Once in its choice, and once in the answer's JSON.
    job.memory.charge(written + 2 * job.n * (written + decoded))
}
