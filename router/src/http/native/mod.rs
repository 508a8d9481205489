//! LoRAX's generation routes.

mod merge;
mod output;
mod parse;

use std::sync::Arc;

use axum::Json;
use axum::extract::{self, State};
use axum::http::Method;
use axum::response::IntoResponse;
use futures_util::{StreamExt, TryStreamExt};

use self::output::{Output, StreamEvent, Whole};
pub use self::parse::adapter;
use self::parse::{Body, example, parse};
use super::call::{self, Answer, Call};
use super::schema::openapi::{Operation, Routes};
use super::{choices, headers};
use crate::engine::Sampling;
use crate::error::{Error, Result};
use crate::http::App;
use crate::pipeline::generation::{Generation, Token};
use crate::pipeline::prompts::Encoder;
use crate::pipeline::request::{Prompt, Request, check_best_of, check_stop_strings};
use crate::text::{Chat, Input, StopText};
use crate::tools::grammar::Source;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Route {
    Generate,
    GenerateStream,
    /// `POST /`, where the body says whether to stream, and a whole answer comes in a list.
    Invoke,
}

pub fn routes(routes: &mut Routes) {
    let either = "Generate; `stream` says whether as events, or as a list of one answer";
    for (path, route, operation) in [
        ("/generate", Route::Generate, Operation::new("generate", "Generate, and answer once")),
        ("/generate_stream", Route::GenerateStream, Operation::new("generate_stream", "Generate, an event a token")),
        ("/", Route::Invoke, Operation::new("invoke", either)),
        ("/invocations", Route::Invoke, Operation::new("invocations", either)),
    ] {
        let operation = match route {
            Route::Generate => operation.answers::<Whole>(),
            Route::GenerateStream => operation.streams::<StreamEvent>(),
            Route::Invoke => operation.answers::<[Whole; 1]>().streams::<StreamEvent>(),
        };
        let handler = move |State(app): State<Arc<App>>, request: extract::Request| {
            call::serve(app, request, parse, move |call, body| answer(call, body, route))
        };
        routes.add(Method::POST, path, handler, operation.body("GenerateRequest", parse, example()));
    }
}

async fn answer(mut call: Call, body: Body, route: Route) -> Result<Answer> {
    call.share.count_against(&body.adapter.id);
    let streams = streams(&body, route)?;
    let (service, arrived) = (call.service.clone(), call.arrived);
    let (inputs, best_of, details) = (body.inputs.clone(), body.best_of, body.details || body.decoder_input_details);
    let by_default = route == Route::Invoke && service.model.pipeline_tag.as_deref() == Some("lorax");
    let prefix = if body.return_full_text.unwrap_or(by_default) { inputs.to_string() } else { String::new() };
    let request = validate(&call, body).await?;
    let mut share = call.share;
    // With `truncate`, the text to be given back can be far longer than any prompt.
    share.hand_over(prefix.len())?;

    let mut headers = headers::identity(&service, request.adapter.as_ref());
    headers::add_compute(&mut headers, &inputs);
    drop(inputs);
    let mut output = Output::new(&request, prefix, share, details, service.shard.max_total_tokens);
    if streams {
        let tokens = Generation::start(service, request).into_stream();
        return Ok(Answer::Events(headers, tokens.map_ok(move |token| output.event(token)).boxed()));
    }

    let prompt_tokens = request.prompt.len();
    let requests = (0..best_of as u64).map(move |sample| request.with_seed(request.sampling.seed + sample));
    let mut samples = vec![Vec::new(); best_of];
    let mut kept = call.memory.empty_charge();
    let mut tokens = choices::generate(service, requests);
    while let Some((sample, token)) = tokens.try_next().await? {
        kept.grow(token.bytes())?;
        samples[sample].push(token);
    }
    let entries = samples.iter().flatten().map(Token::entries).sum();
    let respond = move || {
        let (whole, finish) = output.whole(choices::best_first(samples));
        headers::add_totals(&mut headers, prompt_tokens, &finish, arrived);
        let json = if route == Route::Invoke { Json([whole]).into_response() } else { Json(whole).into_response() };
        Answer::Whole((headers, json).into_response())
    };
    Ok(call::write(entries, respond).await)
}

fn streams(body: &Body, route: Route) -> Result<bool> {
    if let (Route::Generate, Some(true)) | (Route::GenerateStream, Some(false)) = (route, body.stream) {
        return Err(Error::invalid("`stream` contradicts the route; of the two, only `/generate_stream` streams"));
    }
    let streams = body.stream.unwrap_or(route == Route::GenerateStream);
    let whole_only = [("best_of", body.best_of > 1), ("decoder_input_details", body.decoder_input_details)];
    match whole_only.iter().find(|(_, asked)| streams && *asked) {
        Some((name, _)) => {
            Err(Error::invalid(format!("`parameters.{name}` cannot be streamed; leave it out, or use `/generate`")))
        }
        None => Ok(streams),
    }
}

async fn validate(call: &Call, body: Body) -> Result<Request> {
    let (service, tenant) = (&call.service, call.caller.tenant);
    check_best_of(body.best_of, service.settings.max_best_of)?;
    let stop = check_stop_strings("stop", body.stop, StopText::Keep, service.settings.max_stop_sequences)?;
    if body.truncate.is_some_and(|tokens| tokens > service.max_input_length) {
        let limit = service.max_input_length;
        return Err(Error::invalid(format!("`parameters.truncate` must be at most {limit}, the longest prompt")));
    }

    let mut adapter = service.lease(&call.caller, body.adapter, call.bearer.clone()).await?;
    service.check_generates(adapter.as_ref())?;
    let text = service.text(tenant, &mut adapter).await?;
    let prompt = Prompt::Text(if body.apply_chat_template {
        let chat = Chat { trusts_special_tokens: body.trusts_special_tokens, ..Chat::of_user(&body.inputs) };
        service.renderer.render(tenant, &text, chat).await?.0
    } else {
        Input::raw(body.inputs, true)
    });
    let (truncate, max_new_tokens) = (body.truncate, body.max_new_tokens);
    let encoder =
        Encoder { tenant, service: service.clone(), text: text.clone(), truncate, max_new_tokens, whole: None };
    Ok(Request {
        prompt: encoder.one(prompt).await?,
        max_new_tokens,
        sampling: Sampling { alternatives: body.alternatives, ..body.sampling.suppressing(&text).check(&text)? },
        grammar: service.grammar(tenant, adapter.as_ref(), &text, body.schema.map(Source::of_schema)).await?,
        prompt_logprobs: body.decoder_input_details.then_some(0),
        end_tokens: if body.ignore_eos_token { Arc::default() } else { text.end_tokens.as_slice().into() },
        stop,
        begins_text: body.apply_chat_template,
        cache_salt: body.cache_salt,
        log: call.log.clone(),
        memory: Some(call.memory.clone()),
        ..Request::new(call.caller.clone(), adapter, text)
    })
}
