//! One request's life in the engine, as the one stream of tokens and text that every API reads.

use std::sync::Arc;
use std::time::Instant;

use futures_util::Stream;
use lorax_scheduler::{CopyError, Failure, FinishReason, Refusal, Scored};

use super::Service;
use super::prompts::empty_prompt;
use super::request::Request;
use super::structure::Structure;
use crate::adapters;
use crate::engine::{Submission, Ticket, Update};
use crate::error::{Error, Kind, Quoted, Result};
use crate::text::{Read, Reader};
use crate::tools::Part;

/// About what one takes in an answer that is built in memory.
pub const BYTES_PER_LOGPROB: usize = 100;

#[derive(Clone)]
pub struct Token {
    pub id: u32,
    pub logprob: f32,
    /// The likeliest tokens in its place, likeliest first.
    pub alternatives: Vec<(u32, f32)>,
    pub special: bool,
    /// The characters that the token completes, or a special token's name.
    pub piece: String,
    /// What the output gains: the pieces, less special tokens and whatever the stop strings cut or hold back.
    pub text: String,
    /// What the message gains, in a chat.
    pub parts: Vec<Part>,
    /// Set on the last token.
    pub finish: Option<Finish>,
    /// Set on the first token, if asked for: every token of the prompt but its first.
    pub prompt_scores: Option<Vec<Scored>>,
    /// How many of the prompt's tokens were found in the prefix cache.
    pub cached_tokens: usize,
}

impl Token {
    /// A request for no tokens gets one of these, which only carries `prompt_scores` and `finish`.
    pub fn is_placeholder(&self) -> bool {
        self.finish.is_some_and(|finish| finish.generated_tokens == 0)
    }

    /// The memory that it takes until it is written, and then as part of an answer.
    pub fn bytes(&self) -> usize {
        let parts = self.parts.capacity() * size_of::<Part>() + self.parts.len() * self.text.len();
        size_of::<Self>() + parts + 2 * (self.piece.len() + self.text.len()) + (self.entries() - 1) * BYTES_PER_LOGPROB
    }

    /// How many logprobs it holds.
    pub fn entries(&self) -> usize {
        let prompt = self.prompt_scores.iter().flatten().map(|score| 1 + score.alternatives.len());
        1 + self.alternatives.len() + prompt.sum::<usize>()
    }
}

#[derive(Clone, Copy)]
pub struct Finish {
    /// `None` if the model would have gone on.
    pub reason: Option<FinishReason>,
    /// The place, in the request's list, of the stop string that ended it.
    pub stop_string: Option<usize>,
    /// There are calls, and none of them broke off.
    pub has_whole_calls: bool,
    pub reasoning_tokens: usize,
    pub generated_tokens: usize,
    pub times: Times,
}

impl Finish {
    /// Whether the limit on its tokens cut the output short.
    pub fn is_at_limit(&self) -> bool {
        self.reason == Some(FinishReason::Length) && self.stop_string.is_none()
    }
}

#[derive(Clone, Copy)]
pub struct Times {
    pub queued: Instant,
    pub started: Instant,
    pub first_token: Instant,
    pub last_token: Instant,
}

/// Dropping it cancels the request.
pub struct Generation {
    service: Arc<Service>,
    request: Request,
    ticket: Ticket,
    reader: Reader,
    structure: Structure,
    times: Times,
    cached_tokens: usize,
    /// Until the first token takes them.
    prompt_scores: Option<Vec<Scored>>,
    generated: Vec<u32>,
    /// Tokens received on this ticket. Behind `generated` while a retry catches up.
    received: usize,
    retried: bool,
}

impl Generation {
    /// Submits at once, so requests are queued in the order started.
    pub fn start(service: Arc<Service>, request: Request) -> Self {
        let now = Instant::now();
        if let Some(log) = &request.log {
            log.queued(&request, now);
        }
        Self {
            ticket: submit(&service, &request),
            reader: Reader::new(request.text.tokenizer.clone(), request.stop.clone(), request.specials)
                .after(if request.begins_text { &[] } else { &request.prompt }),
            structure: Structure::new(&request),
            times: Times { queued: now, started: now, first_token: now, last_token: now },
            prompt_scores: None,
            cached_tokens: 0,
            generated: Vec::new(),
            received: 0,
            retried: false,
            service,
            request,
        }
    }

    /// Ends after the last token or an error.
    pub fn into_stream(self) -> impl Stream<Item = Result<Token>> + Send + use<> {
        futures_util::stream::unfold(Some(self), |generation| async {
            let mut generation = generation?;
            let token = generation.next().await;
            let goes_on = token.as_ref().is_ok_and(|token| token.finish.is_none());
            Some((token, goes_on.then_some(generation)))
        })
    }

    async fn next(&mut self) -> Result<Token> {
        loop {
            match self.ticket.next().await? {
                Update::Started { at, cached_tokens } if self.generated.is_empty() => {
                    (self.times.started, self.cached_tokens) = (at, cached_tokens as usize);
                }
                Update::Prompt(scores) if self.generated.is_empty() => {
                    self.prompt_scores = Some(scores.into_iter().map(finite).collect());
                }
                Update::Started { .. } | Update::Prompt(_) => {}
                Update::Token { scored, finish, at } => {
                    self.received += 1;
                    match self.generated.get(self.received - 1) {
                        None => {
                            let token = self.accept(finite(scored), finish, at);
                            self.structure.check(&token, &self.request, &self.service).await?;
                            return Ok(token);
                        }
                        Some(&sent) if sent == scored.token => {}
                        Some(_) => return Err(self.load_failed("the answer changed when its packed file was rebuilt")),
                    }
                }
                Update::Refused(refusal) => return Err(self.refused(refusal)),
                Update::Failed(Failure::LoadFailed(error)) => self.retry(error).await?,
                Update::Failed(Failure::Displaced) => return Err(self.refused(Refusal::Overloaded)),
                Update::Failed(Failure::Aborted) => {
                    let message = "the request was aborted by a call to `/pause`; retry, or pause with `mode=keep`";
                    return Err(Error::new(Kind::Unavailable, message));
                }
                Update::Failed(Failure::Grammar(reason)) => return Err(Error::invalid(reason)),
                Update::Failed(Failure::NonFiniteLogits) => {
                    let message = "the model's logits were not finite; check the adapter, or use a wider `--dtype`";
                    return Err(Error::new(Kind::ShardFailed, message));
                }
            }
        }
    }

    fn accept(&mut self, scored: Scored, reason: Option<FinishReason>, at: Instant) -> Token {
        if self.generated.is_empty() {
            self.times.first_token = at;
        }
        match &self.request.log {
            Some(log) if self.generated.is_empty() => log.first_token(&self.request, &self.times),
            Some(log) => log.later_token(self.times.last_token, at),
            None => {}
        }
        self.times.last_token = at;
        let Scored { token: id, logprob, alternatives } = scored;
        let (reason, Read { special, piece, text, stopped }) = match self.request.max_new_tokens {
            Some(0) => {
                let nothing = Read { special: false, piece: String::new(), text: String::new(), stopped: false };
                (Some(FinishReason::Length), nothing)
            }
            _ => (reason, self.read(id, reason)),
        };
        let parts = self.structure.parse(&text, reason.is_some() || stopped);
        let finish = (reason.is_some() || stopped || self.structure.is_complete(&self.request)).then(|| Finish {
            reason,
            stop_string: self.reader.stop_string().filter(|_| stopped),
            has_whole_calls: self.structure.has_whole_calls(),
            reasoning_tokens: self.structure.reasoning_tokens(),
            generated_tokens: self.generated.len(),
            times: self.times,
        });
        Token {
            id,
            logprob,
            alternatives,
            special,
            piece,
            text,
            parts,
            finish,
            prompt_scores: self.prompt_scores.take(),
            cached_tokens: self.cached_tokens,
        }
    }

    fn read(&mut self, id: u32, reason: Option<FinishReason>) -> Read {
        // Like an end token, a stop string counts only after `min_tokens` other tokens.
        self.reader.arm_stop_strings(self.generated.len() >= self.request.sampling.min_tokens as usize);
        self.generated.push(id);
        match reason {
            Some(FinishReason::EndToken) if self.request.drop_end_token => self.reader.end_at(id),
            _ => self.reader.push(id, reason.is_some()),
        }
    }

    /// Has a damaged packed adapter rebuilt and starts over, once. A request can meet one in mid-answer, after a
    /// preemption. It then generates the same tokens again, which are checked and not sent twice.
    async fn retry(&mut self, error: CopyError) -> Result<()> {
        let Some(old) = self.request.adapter.as_ref().filter(|_| error.damaged && !self.retried) else {
            return Err(self.load_failed(&error.message));
        };
        tracing::warn!(version = old.packed.version.hash, "rebuilding an adapter's damaged packed file");
        let new = self.service.resolve(old.reference.clone()).await?;
        if new.packed.version.hash != old.packed.version.hash {
            return Err(self.load_failed("its packed file was damaged, and its source has changed since; retry"));
        }
        self.request.adapter = Some(new);
        self.ticket = submit(&self.service, &self.request);
        self.received = 0;
        self.retried = true;
        Ok(())
    }

    fn adapter_name(&self) -> &str {
        self.request.adapter.as_ref().map_or("", |lease| &lease.reference.name)
    }

    fn load_failed(&self, cause: &str) -> Error {
        Error::new(Kind::AdapterFailed, format!("cannot load adapter {}: {cause}", Quoted(self.adapter_name())))
    }

    fn refused(&self, refusal: Refusal) -> Error {
        match refusal {
            Refusal::EmptyPrompt => empty_prompt(),
            Refusal::NoNewTokens => Error::invalid("ask for at least one new token"),
            Refusal::AdapterTooLarge { pages, .. } => {
                adapters::too_large(self.adapter_name(), pages, &self.service.shard)
            }
            Refusal::TooLong { tokens, limit } => Error::invalid(format!(
                "the request is too long: prompt and output come to {tokens} tokens, and memory has room for \
                 {limit}; ask for fewer, or raise `--pool-memory` or `--max-batch-total-tokens`"
            )),
            Refusal::Overloaded => {
                let limit = self.service.settings.max_concurrent_requests;
                let message = format!(
                    "the server is full, at {limit} requests; retry later, or raise `--max-concurrent-requests`"
                );
                Error::new(Kind::Overloaded, message)
            }
        }
    }
}

/// JSON has no infinity, and clients break on a null.
fn finite(scored: Scored) -> Scored {
    Scored { logprob: scored.logprob.max(f32::MIN), ..scored }
}

fn submit(service: &Service, request: &Request) -> Ticket {
    let submission = Submission {
        tenant: request.caller.tenant,
        merged: request.adapter.as_ref().is_some_and(|lease| lease.reference.is_merge()),
        prompt: request.prompt.to_vec(),
        // The engine cannot read a prompt without sampling after it.
        max_new_tokens: request.max_new_tokens.map(|tokens| tokens.max(1)),
        end_tokens: request.end_tokens.to_vec(),
        sampling: request.sampling.clone(),
        grammar: request.grammar.clone(),
        prompt_logprobs: request.prompt_logprobs,
        cache_salt: request.cache_salt,
        priority: request.priority,
        packed: request.adapter.as_ref().map(|lease| lease.packed.clone()),
    };
    service.engine.submit(submission, request.memory.clone())
}
