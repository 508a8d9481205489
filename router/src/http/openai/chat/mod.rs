//! `/v1/chat/completions`.

mod conversation;
mod output;
mod parse;
mod tools;

use std::sync::Arc;

use axum::extract::{self, State};
use axum::http::Method;
use axum::response::Response;
use serde_json::json;

pub use self::conversation::conversation;
use self::output::{Choice, ChoiceDelta, Output};
use self::parse::{Body, parse};
use super::envelope::Completion;
use crate::error::Result;
use crate::http::App;
use crate::http::call::{self, Answer, Call};
use crate::http::schema::openapi::{Operation, Routes};
use crate::pipeline::request::Prompt;
use crate::text::Specials;
use crate::tools::{Expect, MARKERS};

pub fn routes(routes: &mut Routes) {
    let example = json!({"messages": [{"role": "user", "content": "Why do birds sing?"}], "max_tokens": 20});
    let operation = Operation::new("chat_completions", "Answer a conversation, or call tools")
        .body("ChatRequest", parse, example)
        .answers::<Completion<Choice>>()
        .streams::<Completion<ChoiceDelta>>();
    routes.add(Method::POST, "/v1/chat/completions", chat, operation);
}

async fn chat(State(app): State<Arc<App>>, request: extract::Request) -> Response {
    call::serve(app, request, parse, answer).await
}

async fn answer(call: Call, body: Body) -> Result<Answer> {
    let Body { common, chat, expect, max_tokens, logprobs } = body;
    // The template writes BOS itself, if the model wants one.
    let add_special_tokens = common.add_special_tokens.unwrap_or(false);
    let mut job = common.prepare(call).await?;
    job.request.max_new_tokens = max_tokens;
    job.request.sampling.alternatives = logprobs.unwrap_or(0);
    if matches!(expect, Expect::Either { .. }) && job.request.specials == Specials::Skip {
        job.request.specials = Specials::Only(MARKERS);
    }

    job.request.begins_text = !chat.continue_final_message;
    let mut input = job.service.renderer.render(job.request.caller.tenant, &job.request.text, chat).await?;
    input.add_special_tokens = add_special_tokens;
    let prompt = job.encoder()?.one(Prompt::Text(input)).await?;
    let (tokenizer, token_ids) = (job.request.text.tokenizer.clone(), job.shape.token_ids);
    let logprobs = logprobs.map(|_| tokenizer);
    job.answer(vec![prompt], move |index, _| Output::new(index, expect.clone(), logprobs.clone(), token_ids)).await
}
