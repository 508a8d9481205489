//! A call's way from its common fields to running choices.

use std::sync::Arc;

use axum::http::HeaderMap;
use axum::response::IntoResponse;

use super::common::{Common, Shape, Truncate};
use super::envelope::{Envelope, ScoreWriter, Writer};
use super::{bad_words, prediction};
use crate::adapters::{AdapterChoice, BASE_MODEL, Lease};
use crate::engine::Sampling;
use crate::error::{Error, Result};
use crate::fairness::Memory;
use crate::http::call::{Answer, Call};
use crate::http::choices::{self, Tokens};
use crate::http::headers;
use crate::pipeline::Service;
use crate::pipeline::backlog::Share;
use crate::pipeline::prompts::Encoder;
use crate::pipeline::request::{Request, check_stop_strings, check_token_ids};
use crate::settings::LogprobsMode;
use crate::text::StopText;
use crate::tools::grammar::Source;

/// The route sets what only it knows, such as `request.max_new_tokens`, before it calls `encoder`.
pub struct Job {
    pub service: Arc<Service>,
    /// What the answer calls the model.
    pub model: String,
    /// For a route whose answer has one.
    pub request_id: Option<String>,
    /// What all choices share. Its prompt is empty.
    pub request: Request,
    pub n: usize,
    /// Samples for each prompt, of which the best `n` are the choices.
    pub best_of: usize,
    pub shape: Shape,
    truncate: Option<Truncate>,
    is_seeded: bool,
    pub share: Share,
    pub memory: Memory,
}

impl Common {
    pub async fn prepare(self, mut call: Call) -> Result<Job> {
        call.share.count_against(&self.adapter.id);
        let (service, settings) = (&call.service, &call.service.settings);
        let stop = check_stop_strings(&self.stop_field, self.stop, self.stop_text, settings.max_stop_sequences)?;
        let model = self.adapter.id.clone();
        let mut adapter = lease(&call, self.adapter).await?;
        service.check_generates(adapter.as_ref())?;
        let model = model_name(service, model, &adapter);

        let text = service.text(call.caller.tenant, &mut adapter).await?;
        check_token_ids("`stop_token_ids`", &self.stop_tokens, &text)?;
        let own_end_tokens = text.end_tokens.iter().copied().filter(|_| !self.ignore_eos);
        let is_seeded = self.sampling.seed.is_some();
        let source = self.constraint.map(Source::raw).transpose()?;
        // A trainer computes its own logprobs with no filter or penalty but those that it sent.
        let takes_defaults = settings.follows_generation_config && !self.is_rollout;
        let sampling =
            if takes_defaults { self.sampling.or(text.generation).suppressing(&text) } else { self.sampling };
        let logprobs_mode = self.logprobs_mode.unwrap_or(settings.default_logprobs_mode(self.is_rollout));
        let request = Request {
            sampling: Sampling {
                raw_logprobs: logprobs_mode == LogprobsMode::Raw,
                bad_words: bad_words::encode(service, call.caller.tenant, &text, self.bad_words).await?,
                ..sampling.check(&text)?
            },
            prompt_logprobs: self.shape.prompt_logprobs,
            priority: self.priority,
            predicted: prediction::encode(&call, &text, self.prediction).await?,
            grammar: service.grammar(call.caller.tenant, adapter.as_ref(), &text, source).await?,
            end_tokens: own_end_tokens.chain(self.stop_tokens).collect(),
            drop_end_token: self.stop_text == StopText::Drop,
            cache_salt: self.cache_salt,
            stop,
            specials: self.specials,
            log: call.log.clone(),
            memory: Some(call.memory.clone()),
            ..Request::new(call.caller.clone(), adapter, text)
        };
        let Call { service, share, memory, .. } = call;
        let Self { n, shape, truncate, .. } = self;
        Ok(Job { service, model, request_id: None, request, n, best_of: n, shape, truncate, is_seeded, share, memory })
    }
}

/// What an answer calls the model. `named` is the request's `model`.
pub fn model_name(service: &Service, named: Option<String>, adapter: &Option<Lease>) -> String {
    let settings = &service.settings;
    let named = named.filter(|model| !model.is_empty());
    let named = named.or_else(|| adapter.as_ref().map(|lease| lease.reference.name.clone()));
    named.unwrap_or_else(|| settings.served_model_names.first().unwrap_or(&settings.model_id).clone())
}

/// In `model`, the base model answers to its names.
pub async fn lease(call: &Call, mut model: AdapterChoice) -> Result<Option<Lease>> {
    if model.id.as_ref().is_some_and(|id| call.service.settings.names_base_model(id)) {
        model.id = Some(BASE_MODEL.to_owned());
    }
    call.service.lease(&call.caller, model, call.bearer.clone()).await
}

impl Job {
    /// How many of a prompt's last tokens are kept.
    pub fn truncation(&self) -> Option<u32> {
        let longest = self.service.max_input_length;
        let room = self.service.shard.max_total_tokens.saturating_sub(self.request.max_new_tokens.unwrap_or(1));
        match self.truncate? {
            // Beyond the limit, a prompt is refused whether or not it would be cut.
            Truncate::To(tokens) => Some(tokens).filter(|&tokens| tokens <= longest),
            Truncate::ToFit => Some(room.clamp(1, longest)),
        }
    }

    pub fn encoder(&self) -> Result<Encoder> {
        let Request { max_new_tokens, ref sampling, ref text, .. } = self.request;
        if let Some(most) = max_new_tokens.filter(|&most| most < sampling.min_tokens) {
            return Err(Error::invalid(format!(
                "`min_tokens` must be at most the limit on new tokens, which is {most}"
            )));
        }
        Ok(Encoder {
            tenant: self.request.caller.tenant,
            service: self.service.clone(),
            text: text.clone(),
            truncate: self.truncation(),
            max_new_tokens,
            whole: None,
        })
    }

    /// `writer` is given a choice's index and its prompt.
    pub async fn answer<W: Writer>(
        self,
        prompts: Vec<Arc<[u32]>>,
        writer: impl FnMut(usize, &Arc<[u32]>) -> W + Send + 'static,
    ) -> Result<Answer> {
        let (best_of, shape, memory) = (self.best_of, self.shape, self.memory.clone());
        let envelope = Envelope::new(&self, prompts.clone(), writer);
        let (headers, tokens) = self.start(prompts)?;
        if shape.stream {
            return Ok(Answer::Events(headers, envelope.events(tokens)));
        }
        Ok(Answer::Whole((headers, envelope.whole(tokens, best_of, &memory).await?).into_response()))
    }

    /// As `answer`, for a request that asks for no tokens.
    pub async fn answer_scores<W: ScoreWriter>(
        self,
        prompts: Vec<Arc<[u32]>>,
        writer: impl FnMut(usize, &Arc<[u32]>) -> W + Send + 'static,
    ) -> Result<Answer> {
        let (service, n, shape, memory) = (self.service.clone(), self.n, self.shape, self.memory.clone());
        let envelope = Envelope::new(&self, prompts.clone(), writer);
        let (headers, requests) = Self { best_of: 1, ..self }.requests(prompts)?;
        let scores = choices::score(service, requests, n);
        if shape.stream {
            return Ok(Answer::Events(headers, envelope.events_of_scores(scores)));
        }
        Ok(Answer::Whole((headers, envelope.whole_of_scores(scores, &memory).await?).into_response()))
    }

    /// Gives the answer's headers, and the tokens of all samples.
    pub fn start(self, prompts: Vec<Arc<[u32]>>) -> Result<(HeaderMap, Tokens)> {
        let service = self.service.clone();
        let (headers, requests) = self.requests(prompts)?;
        Ok((headers, choices::generate(service, requests)))
    }

    fn requests(self, prompts: Vec<Arc<[u32]>>) -> Result<(HeaderMap, impl Iterator<Item = Request> + Send + 'static)> {
        let Self { service, request, best_of, is_seeded, mut share, .. } = self;
        let prompt_tokens: usize = prompts.iter().map(|prompt| prompt.len()).sum();
        // A list is fed in gradually, so its prompts go on waiting.
        share.hand_over(if prompts.len() > 1 { prompt_tokens * size_of::<u32>() } else { 0 })?;

        let headers = headers::identity(&service, request.adapter.as_ref());
        // A prompt's samples differ. With a seed, each is the same wherever its prompt stands in the list.
        let seed_period = if is_seeded { best_of } else { usize::MAX };
        let requests = (0..prompts.len() * best_of).map(move |index| {
            let _held = &share;
            let seed = request.sampling.seed.wrapping_add((index % seed_period) as u64);
            Request { prompt: prompts[index / best_of].clone(), ..request.with_seed(seed) }
        });
        Ok((headers, requests))
    }
}
