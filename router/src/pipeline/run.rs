//! A request's time in the engine, whatever its task: submits it, and words the ways in which it can fail.

use std::time::Instant;

use lorax_scheduler::{CopyError, Failure, Refusal, Scored};

use super::Service;
use super::prompts::empty_prompt;
use super::request::Request;
use crate::adapters;
use crate::engine::{Generate, Progress, Submission, Task, Ticket, Update};
use crate::error::{Error, Kind, Quoted, Result};

/// Dropping it cancels the request.
pub struct Run {
    ticket: Ticket,
    retried: bool,
}

impl Run {
    pub fn start(service: &Service, request: &Request, now: Instant) -> Self {
        if let Some(log) = &request.log {
            log.queued(request, now);
        }
        Self { ticket: submit(service, request), retried: false }
    }

    /// If the packed adapter was damaged, the request gets a new lease and starts over, so `Started` may come twice.
    /// That can happen in mid-answer, after a preemption.
    pub async fn next(&mut self, service: &Service, request: &mut Request) -> Result<Progress> {
        loop {
            let error = match self.ticket.next().await? {
                Update::Progress(progress) => return Ok(with_finite_logprobs(progress)),
                Update::Failed(Failure::LoadFailed(error)) => {
                    self.retry(service, request, error).await?;
                    continue;
                }
                Update::Refused(refusal) => refused(service, request, refusal),
                Update::Failed(Failure::Displaced) => refused(service, request, Refusal::Overloaded),
                Update::Failed(Failure::Aborted) => {
                    let message = "the request was aborted by a call to `/pause`; retry, or pause with `mode=keep`";
                    Error::new(Kind::Unavailable, message)
                }
                Update::Failed(Failure::Grammar(reason)) => Error::invalid(reason),
                Update::Failed(Failure::NonFiniteLogits) => {
                    let what = if request.pooling.is_some() { "outputs" } else { "logits" };
                    let message =
                        format!("the model's {what} were not finite; check the adapter, or use a wider `--dtype`");
                    Error::new(Kind::ShardFailed, message)
                }
            };
            return Err(error);
        }
    }

    /// Has a damaged packed adapter rebuilt and starts over, once.
    async fn retry(&mut self, service: &Service, request: &mut Request, error: CopyError) -> Result<()> {
        let Some(old) = request.adapter.as_ref().filter(|_| error.damaged && !self.retried) else {
            return Err(load_failed(request, &error.message));
        };
        tracing::warn!(version = old.packed.version.hash, "rebuilding an adapter's damaged packed file");
        let new = service.resolve(old.reference.clone()).await?;
        if new.packed.version.hash != old.packed.version.hash {
            return Err(load_failed(request, "its packed file was damaged, and its source has changed since; retry"));
        }
        request.adapter = Some(new);
        *self = Self { ticket: submit(service, request), retried: true };
        Ok(())
    }
}

fn submit(service: &Service, request: &Request) -> Ticket {
    let Request { max_new_tokens, prompt_logprobs, .. } = *request;
    let task = match request.pooling {
        Some(pooling) => Task::Pool(pooling),
        None if max_new_tokens == Some(0) => Task::Score { prompt_logprobs },
        None => Task::Generate(Generate {
            max_new_tokens,
            end_tokens: request.end_tokens.to_vec(),
            sampling: request.sampling.clone(),
            grammar: request.grammar.clone(),
            prompt_logprobs,
            prediction: request.predicted.as_ref().map(|predicted| predicted.prediction.clone()),
        }),
    };
    let submission = Submission {
        tenant: request.caller.tenant,
        merged: request.adapter.as_ref().is_some_and(|lease| lease.reference.is_merge()),
        prompt: request.prompt.to_vec(),
        task,
        cache_salt: request.cache_salt,
        priority: request.priority,
        packed: request.adapter.as_ref().map(|lease| lease.packed.clone()),
    };
    service.engine.submit(submission, request.memory.clone())
}

/// JSON has no infinity, and clients break on a null.
fn with_finite_logprobs(mut progress: Progress) -> Progress {
    let clamp = |scored: &mut Scored| scored.logprob = scored.logprob.max(f32::MIN);
    match &mut progress {
        Progress::Prompt(scores) => scores.iter_mut().for_each(clamp),
        Progress::Token { scored, .. } => clamp(scored),
        Progress::Started { .. } | Progress::PromptRead { .. } => {}
    }
    progress
}

fn adapter_name(request: &Request) -> &str {
    request.adapter.as_ref().map_or("", |lease| &lease.reference.name)
}

pub fn load_failed(request: &Request, cause: &str) -> Error {
    Error::new(Kind::AdapterFailed, format!("cannot load adapter {}: {cause}", Quoted(adapter_name(request))))
}

fn refused(service: &Service, request: &Request, refusal: Refusal) -> Error {
    match refusal {
        Refusal::EmptyPrompt => empty_prompt(),
        Refusal::NoNewTokens => Error::invalid("ask for at least one new token"),
        Refusal::AdapterTooLarge { pages } => adapters::too_large(adapter_name(request), pages, &service.shard),
        Refusal::TooLong { tokens, limit } => Error::invalid(format!(
            "the request is too long: prompt and output come to {tokens} tokens, and memory has room for \
             {limit}; ask for fewer, or raise `--pool-memory` or `--max-batch-total-tokens`"
        )),
        Refusal::Overloaded => {
            let limit = service.settings.max_concurrent_requests;
            let message =
                format!("the server is full, at {limit} requests; retry later, or raise `--max-concurrent-requests`");
            Error::new(Kind::Overloaded, message)
        }
    }
}
