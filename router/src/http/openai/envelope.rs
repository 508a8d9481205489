//! What surrounds the choices of an answer, whole or as events.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use axum::Json;
use axum::response::sse::Event;
use axum::response::{IntoResponse, Response};
use futures_util::stream::{self, BoxStream, StreamExt, TryStreamExt};
use lorax_scheduler::Scored;
use schemars::JsonSchema;
use serde::Serialize;

use super::common::Shape;
use super::job::Job;
use super::prompt_logprobs::PromptLogprobs;
use super::usage::{Tally, Usage};
use crate::adapters::unix_seconds;
use crate::error::{Error, Result};
use crate::fairness::Memory;
use crate::http::call::{self, event};
use crate::http::choices::{Scores, Tokens, best_first};
use crate::pipeline::generation::{BYTES_PER_LOGPROB, Finish, Token};
use crate::pipeline::prefill::Prefilled;
use crate::text::Tokenizer;

/// A whole answer is built in memory.
const MAX_ENTRIES: usize = 1 << 23;
/// Writing this many tokens as plain text or ids, as in an echo, is about the work of one with its logprob.
const TOKENS_PER_ENTRY: usize = 4;

/// Writes one choice in a route's form, either whole or piece by piece.
pub trait Writer: Send + 'static {
    type Whole: Serialize + Send;
    type Delta: Serialize;
    /// With its dash, as in `cmpl-`.
    const ID_PREFIX: &'static str;
    const OBJECT: &'static str;
    const CHUNK_OBJECT: &'static str;
    /// Whether `prompt_token_ids` and `prompt_logprobs` are the envelope's to write. There is then only one prompt.
    const PROMPT_IDS_ON_TOP: bool;
    const COUNTS_REASONING: bool = false;

    fn whole(self, tokens: Vec<Token>) -> Self::Whole;
    /// Every token has a chunk, also one that adds nothing, so that clients can time tokens.
    fn delta(&mut self, token: Token) -> Self::Delta;
}

/// A route that may be asked for no tokens. Each choice is then whole as soon as its prompt has been read.
pub trait ScoreWriter: Writer {
    fn scored(self, scores: Vec<Scored>) -> Self::Whole;
}

pub fn finish_reason(finish: &Finish) -> &'static str {
    if finish.is_at_limit() { "length" } else { "stop" }
}

pub fn check_entries(entries: usize) -> Result<()> {
    if entries <= MAX_ENTRIES {
        return Ok(());
    }
    Err(Error::invalid(format!(
        "the answer is over the limit of {MAX_ENTRIES} tokens and alternatives; ask for less, or set `stream`"
    )))
}

type NewWriter<W> = Box<dyn FnMut(usize, &Arc<[u32]>) -> W + Send>;

pub struct Envelope<W> {
    id: String,
    created: u64,
    model: String,
    request_id: Option<String>,
    tokenizer: Arc<Tokenizer>,
    prompts: Vec<Arc<[u32]>>,
    n: usize,
    shape: Shape,
    new_writer: NewWriter<W>,
    tally: Tally,
    /// These two are kept until they have been sent.
    prompt_ids: Option<Arc<[u32]>>,
    prompt_scores: Option<Vec<Scored>>,
    /// The choices that are being streamed, and how many tokens each has had.
    open: HashMap<usize, (W, usize)>,
}

impl<W: Writer> Envelope<W> {
    pub fn new(
        job: &Job,
        prompts: Vec<Arc<[u32]>>,
        new_writer: impl FnMut(usize, &Arc<[u32]>) -> W + Send + 'static,
    ) -> Self {
        let Job { n, shape, .. } = *job;
        Self {
            id: format!("{}{:032x}", W::ID_PREFIX, fastrand::u128(..)),
            created: unix_seconds(),
            prompt_ids: prompts.first().filter(|_| W::PROMPT_IDS_ON_TOP && shape.token_ids).cloned(),
            new_writer: Box::new(new_writer),
            tally: Tally::default(),
            open: HashMap::new(),
            prompt_scores: None,
            model: job.model.clone(),
            request_id: job.request_id.clone(),
            tokenizer: job.request.text.tokenizer.clone(),
            prompts,
            n,
            shape,
        }
    }

    /// Each prompt has `best_of` samples among `tokens`.
    pub async fn whole(mut self, mut tokens: Tokens, best_of: usize, memory: &Memory) -> Result<Response> {
        let mut choices: Vec<_> = self.prompts.iter().map(|_| Vec::new()).collect();
        // By prompt: its samples so far, and how many have ended. Written choices take far less room than tokens.
        let mut running: HashMap<usize, (Vec<Vec<Token>>, usize)> = HashMap::new();
        let mut logprobs = 0;
        let written_bytes = if self.shape.logprobs { BYTES_PER_LOGPROB } else { size_of::<u32>() };
        let mut kept = memory.empty_charge();
        while let Some((index, mut token)) = tokens.try_next().await? {
            logprobs += token.entries() - usize::from(!self.shape.logprobs);
            check_entries(logprobs)?;
            kept.grow(token.bytes())?;
            self.take_prompt_scores(index, &mut token);
            self.tally.count(&token, index.is_multiple_of(best_of));
            let prompt = index / best_of;
            let (samples, ended) = running.entry(prompt).or_insert_with(|| (vec![Vec::new(); best_of], 0));
            *ended += usize::from(token.finish.is_some());
            samples[index % best_of].push(token);
            if *ended == best_of {
                let samples = std::mem::take(samples);
                running.remove(&prompt);
                let freed = samples.iter().map(Vec::len).sum::<usize>() * (size_of::<Token>() - written_bytes);
                choices[prompt] = self.choices(prompt, samples).await;
                kept.shrink(freed);
            }
        }
        let usage = self.usage();
        let respond = move || {
            let choices: Vec<_> = choices.into_iter().flatten().collect();
            Json(self.body(W::OBJECT, &choices, Some(usage))).into_response()
        };
        Ok(call::write(logprobs + usage.total_tokens / TOKENS_PER_ENTRY, respond).await)
    }

    /// Every sample has the same.
    fn take_prompt_scores(&mut self, index: usize, token: &mut Token) {
        if let Some(scores) = token.prompt_scores.take_if(|_| W::PROMPT_IDS_ON_TOP && index == 0) {
            self.prompt_scores = Some(scores);
        }
    }

    async fn choices(&mut self, prompt: usize, mut samples: Vec<Vec<Token>>) -> Vec<W::Whole> {
        if samples.len() > self.n {
            samples = best_first(samples).into_iter().take(self.n).map(|(_, tokens)| tokens).collect();
        }
        let (first, prompt) = (prompt * self.n, &self.prompts[prompt]);
        let writers: Vec<_> = (first..first + self.n).map(|index| (self.new_writer)(index, prompt)).collect();
        let entries: usize = samples.iter().flatten().map(Token::entries).sum();
        let write = move || writers.into_iter().zip(samples).map(|(writer, tokens)| writer.whole(tokens)).collect();
        call::write(entries + self.n * prompt.len() / TOKENS_PER_ENTRY, write).await
    }

    pub fn events(self, tokens: Tokens) -> BoxStream<'static, Result<Event>> {
        self.stream(tokens, |_, (_, token)| token.entries(), |envelope, (index, token)| envelope.chunk(index, token))
    }

    /// A chunk for each item, and then the last events. `entries` says how much work a chunk is to write.
    fn stream<T: Send + 'static>(
        self,
        items: BoxStream<'static, Result<T>>,
        entries: fn(&Self, &T) -> usize,
        chunk: fn(&mut Self, T) -> Event,
    ) -> BoxStream<'static, Result<Event>> {
        let batches = stream::try_unfold(Some((Box::new(self), items)), move |state| async move {
            let Some((mut envelope, mut items)) = state else { return Ok::<_, Error>(None) };
            let Some(item) = items.try_next().await? else {
                return Ok(Some((envelope.last_events(), None)));
            };
            let entries = entries(&envelope, &item);
            let write = move || (vec![chunk(&mut envelope, item)], Some((envelope, items)));
            Ok(Some(call::write(entries, write).await))
        });
        batches.map_ok(|events| stream::iter(events).map(Ok)).try_flatten().boxed()
    }

    fn chunk(&mut self, index: usize, mut token: Token) -> Event {
        self.take_prompt_scores(index, &mut token);
        self.tally.count(&token, index.is_multiple_of(self.n));
        let (prompt, is_last) = (&self.prompts[index / self.n], token.finish.is_some());
        let (writer, count) = self.open.entry(index).or_insert_with(|| ((self.new_writer)(index, prompt), 0));
        *count += 1;
        let usage = self.shape.continuous_usage.then(|| Usage::new(prompt.len(), token.cached_tokens, *count));
        let delta = writer.delta(token);
        if is_last {
            self.open.remove(&index);
        }
        let event = event(&self.body(W::CHUNK_OBJECT, &[delta], usage));
        (self.prompt_ids, self.prompt_scores) = (None, None);
        event
    }

    fn last_events(&self) -> Vec<Event> {
        let usage = || event(&self.body::<W::Delta>(W::CHUNK_OBJECT, &[], Some(self.usage())));
        self.shape.include_usage.then(usage).into_iter().chain([Event::default().data("[DONE]")]).collect()
    }

    fn usage(&self) -> Usage {
        let prompt_tokens = self.prompts.iter().map(|prompt| prompt.len()).sum();
        self.tally.usage(prompt_tokens, W::COUNTS_REASONING)
    }

    fn body<'a, C>(&'a self, object: &'static str, choices: &'a [C], usage: Option<Usage>) -> Completion<'a, C> {
        let Self { id, created, model, .. } = self;
        let scores = self.prompt_scores.as_ref().zip(self.shape.prompt_logprobs);
        Completion {
            id,
            object,
            created: *created,
            model,
            choices,
            usage,
            request_id: self.request_id.as_deref(),
            prompt_token_ids: self.prompt_ids.as_deref(),
            prompt_logprobs: scores.map(|(scores, count)| PromptLogprobs::new(&self.tokenizer, scores, count)),
        }
    }
}

impl<W: ScoreWriter> Envelope<W> {
    pub async fn whole_of_scores(mut self, mut scores: Scores, memory: &Memory) -> Result<Response> {
        let (mut choices, mut logprobs, mut kept) = (BTreeMap::new(), 0, memory.empty_charge());
        while let Some((index, read)) = scores.try_next().await? {
            logprobs += read.entries();
            kept.grow(size_of::<W::Whole>() + read.entries() * BYTES_PER_LOGPROB)?;
            let (writer, work) = (self.open_scored(index, &read), self.work_of(index, &read));
            choices.insert(index, call::write(work, move || writer.scored(read.scores.clone())).await);
        }
        let usage = self.usage();
        let respond = move || {
            let choices: Vec<_> = choices.into_values().collect();
            Json(self.body(W::OBJECT, &choices, Some(usage))).into_response()
        };
        Ok(call::write(logprobs + usage.total_tokens / TOKENS_PER_ENTRY, respond).await)
    }

    pub fn events_of_scores(self, scores: Scores) -> BoxStream<'static, Result<Event>> {
        let work = |envelope: &Self, (index, read): &(usize, Arc<Prefilled>)| envelope.work_of(*index, read);
        self.stream(scores, work, |envelope, (index, read)| {
            let choice = envelope.open_scored(index, &read).scored(read.scores.clone());
            let usage = Usage::new(envelope.prompts[index / envelope.n].len(), read.cached_tokens, 0);
            event(&envelope.body(W::CHUNK_OBJECT, &[choice], envelope.shape.continuous_usage.then_some(usage)))
        })
    }

    fn open_scored(&mut self, index: usize, read: &Prefilled) -> W {
        if index.is_multiple_of(self.n) {
            self.tally.cached_tokens += read.cached_tokens;
        }
        (self.new_writer)(index, &self.prompts[index / self.n])
    }

    fn work_of(&self, index: usize, read: &Prefilled) -> usize {
        read.entries() + self.prompts[index / self.n].len() / TOKENS_PER_ENTRY
    }
}

/// An answer, or one chunk of a stream.
#[derive(Serialize, JsonSchema)]
#[schemars(rename = "{C}Envelope")]
pub struct Completion<'a, C> {
    id: &'a str,
    object: &'static str,
    /// In seconds since 1970.
    created: u64,
    model: &'a str,
    choices: &'a [C],
    /// In a stream, null unless `stream_options` asks for it.
    usage: Option<Usage>,
    /// On `/inference/v1/generate`.
    #[serde(skip_serializing_if = "Option::is_none")]
    request_id: Option<&'a str>,
    /// With `return_token_ids`, on a route that takes one prompt.
    #[serde(skip_serializing_if = "Option::is_none")]
    prompt_token_ids: Option<&'a [u32]>,
    /// If asked for, on a route that takes one prompt.
    #[serde(skip_serializing_if = "Option::is_none")]
    prompt_logprobs: Option<PromptLogprobs>,
}
