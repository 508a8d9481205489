//! `/v1/chat/completions`. Other APIs become its request by a `translation`, and read its answer as a `transcript`.

mod conversation;
mod output;
mod parse;
mod tools;
pub mod transcript;
pub mod translation;

use std::sync::Arc;

use axum::extract::{self, State};
use axum::http::Method;
use axum::response::Response;
use serde_json::json;

pub use self::conversation::{conversation, finished_conversation};
use self::output::{Choice, ChoiceDelta, Output};
pub use self::parse::Body;
use self::parse::{parse, parse_with_scoring};
use super::envelope::Completion;
use super::job::Job;
use crate::error::{Error, Result};
use crate::fairness::Party;
use crate::http::App;
use crate::http::call::{self, Answer, Call};
use crate::http::schema::openapi::{Operation, Routes};
use crate::pipeline::request::Prompt;
use crate::text::Specials;
use crate::tools::Expect;
use crate::tools::grammar::Source;

pub fn routes(routes: &mut Routes) {
    let example = json!({"messages": [{"role": "user", "content": "Why do birds sing?"}], "max_tokens": 20});
    let operation = Operation::new("chat_completions", "Answer a conversation, or call tools")
        .body("ChatRequest", parse_with_scoring, example)
        .answers::<Completion<Choice>>()
        .streams::<Completion<ChoiceDelta>>();
    routes.add(Method::POST, "/v1/chat/completions", chat, operation);
}

async fn chat(State(app): State<Arc<App>>, request: extract::Request) -> Response {
    call::serve(app, request, parse_with_scoring, answer).await
}

async fn answer(call: Call, body: Body) -> Result<Answer> {
    let (may_call, shows_reasoning, logprobs) =
        (!body.expect.functions.is_empty(), body.shows_reasoning, body.logprobs);
    let (job, prompt) = prepare(call, body).await?;
    let (tokenizer, shape) = (logprobs.map(|_| job.request.text.tokenizer.clone()), job.shape);
    let output = move |index, _: &_| Output::new(index, may_call, shows_reasoning, tokenizer.clone(), shape);
    job.answer(vec![prompt], output).await
}

/// Renders and tokenises the prompt, and then compiles a grammar for the dialect that the prompt has set up.
async fn prepare(call: Call, body: Body) -> Result<(Job, Arc<[u32]>)> {
    let Body { common, chat, expect, max_tokens, logprobs, .. } = body;
    // The template writes BOS itself, if the model wants one.
    let add_special_tokens = common.add_special_tokens.unwrap_or(false);
    let mut job = common.prepare(call).await?;
    job.request.max_new_tokens = max_tokens;
    job.request.sampling.alternatives = logprobs.unwrap_or(0);
    job.request.begins_text = !chat.continue_final_message;

    let (service, tenant) = (job.service.clone(), job.request.caller.tenant);
    let (mut input, dialect) = service.renderer.render(tenant, &job.request.text, chat).await?;
    input.add_special_tokens = add_special_tokens;
    if dialect.calls.is_none() && !expect.functions.is_empty() && !expect.must_call {
        return Err(Error::invalid(
            "the chat template writes calls in a format that this server cannot read, so `tools` would come back as \
             text; have `tool_choice` require a call, or name a format with `--tool-call-parser`",
        ));
    }
    let size = input.text.len();
    let prompt = job.encoder()?.one(Prompt::Text(input)).await?;

    let expect = Arc::new(Expect { dialect, ..expect });
    if job.request.specials == Specials::Skip {
        job.request.specials = Specials::Only(expect.markers());
    }
    job.request.expect = Some(expect.clone());
    if !expect.functions.is_empty() || expect.answer.is_some() {
        job.request.body = Some(Arc::new(job.share.keep_body()));
    }
    if expect.needs_grammar() {
        // The prompt shows the tools, so its size stands for theirs.
        let source = service.workers.run(Party::new(tenant, "grammar"), size, move || Source::of(&expect)).await?;
        job.request.grammar =
            service.grammar(tenant, job.request.adapter.as_ref(), &job.request.text, Some(source)).await?;
    }
    Ok((job, prompt))
}
