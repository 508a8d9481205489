//! One request's life in the engine, as the one stream of tokens and text that every API reads.

use std::sync::Arc;
use std::time::Instant;

use futures_util::Stream;
use lorax_scheduler::{Drafts, FinishReason, Scored};

use super::Service;
use super::request::Request;
use super::run::{Run, load_failed};
use super::structure::Structure;
use crate::engine::Progress;
use crate::error::Result;
use crate::text::{Read, Reader};
use crate::tools::Fragment;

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
    pub fragments: Vec<Fragment>,
    /// Set on the last token.
    pub finish: Option<Finish>,
    /// Set on the first token, if asked for: every token of the prompt but its first.
    pub prompt_scores: Option<Vec<Scored>>,
    /// How many of the prompt's tokens were found in the prefix cache.
    pub cached_tokens: usize,
    /// Whether it was drafted, and so took no step of its own.
    pub drafted: bool,
}

impl Token {
    /// The memory that it takes until it is written, and then as part of an answer.
    pub fn bytes(&self) -> usize {
        let fragments = self.fragments.capacity() * size_of::<Fragment>() + self.fragments.len() * self.text.len();
        size_of::<Self>()
            + fragments
            + 2 * (self.piece.len() + self.text.len())
            + (self.entries() - 1) * BYTES_PER_LOGPROB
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
    /// Of the whole output.
    pub drafts: Drafts,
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
    run: Run,
    reader: Reader,
    structure: Structure,
    times: Times,
    cached_tokens: usize,
    /// Until the first token takes them.
    prompt_scores: Option<Vec<Scored>>,
    generated: Vec<u32>,
    drafts: Drafts,
    /// Tokens received since the run last started. Behind `generated` while a restart catches up: it generates
    /// the same tokens again, which are checked and not sent twice.
    received: usize,
}

impl Generation {
    /// Submits at once, so requests are queued in the order started.
    pub fn start(service: Arc<Service>, request: Request) -> Self {
        let now = Instant::now();
        Self {
            run: Run::start(&service, &request, now),
            reader: Reader::new(request.text.tokenizer.clone(), request.stop.clone(), request.specials)
                .after(if request.begins_text { &[] } else { &request.prompt }),
            structure: Structure::new(&request),
            times: Times { queued: now, started: now, first_token: now, last_token: now },
            prompt_scores: None,
            cached_tokens: 0,
            generated: Vec::new(),
            drafts: Drafts::default(),
            received: 0,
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
            match self.run.next(&self.service, &mut self.request).await? {
                Progress::Started { at, cached_tokens } if self.generated.is_empty() => {
                    (self.times.started, self.cached_tokens) = (at, cached_tokens as usize);
                }
                Progress::Prompt(scores) if self.generated.is_empty() => self.prompt_scores = Some(scores),
                Progress::Started { .. } => self.received = 0,
                Progress::Prompt(_) => {}
                Progress::PromptRead { .. } => unreachable!("a request for no tokens goes to `prefill`"),
                Progress::Token { scored, finish, drafts, at } => {
                    self.received += 1;
                    match self.generated.get(self.received - 1) {
                        None => {
                            let token = self.accept(scored, finish, drafts, at);
                            self.structure.check(&token, &self.request, &self.service).await?;
                            return Ok(token);
                        }
                        Some(&sent) if sent == scored.token => {}
                        Some(_) => {
                            let cause = "the answer changed when its packed file was rebuilt";
                            return Err(load_failed(&self.request, cause));
                        }
                    }
                }
            }
        }
    }

    fn accept(&mut self, scored: Scored, reason: Option<FinishReason>, drafts: Drafts, at: Instant) -> Token {
        if self.generated.is_empty() {
            self.times.first_token = at;
        }
        match &self.request.log {
            Some(log) if self.generated.is_empty() => log.first_token(&self.request, &self.times),
            Some(log) => log.later_token(self.times.last_token, drafts, at),
            None => {}
        }
        self.times.last_token = at;
        self.drafts += drafts;
        let Scored { token: id, logprob, alternatives, .. } = scored;
        let Read { special, piece, text, stopped } = self.read(id, reason);
        let fragments = self.structure.parse(&text, reason.is_some() || stopped);
        let finish = (reason.is_some() || stopped || self.structure.is_complete(&self.request)).then(|| Finish {
            reason,
            stop_string: self.reader.stop_string().filter(|_| stopped),
            has_whole_calls: self.structure.has_whole_calls(),
            reasoning_tokens: self.structure.reasoning_tokens(),
            generated_tokens: self.generated.len(),
            drafts: self.drafts,
            times: self.times,
        });
        Token {
            id,
            logprob,
            alternatives,
            special,
            piece,
            text,
            fragments,
            finish,
            prompt_scores: self.prompt_scores.take(),
            cached_tokens: self.cached_tokens,
            drafted: drafts.accepted > 0,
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
}
