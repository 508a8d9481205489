//! The answers of LoRAX's generation routes, whole or as events.

use std::sync::Arc;

use axum::response::sse::Event;
use lorax_scheduler::{FinishReason, Scored};
use schemars::JsonSchema;
use serde::Serialize;

use crate::http::call;
use crate::pipeline::backlog::Share;
use crate::pipeline::generation::{Finish, Token};
use crate::pipeline::request::Request;
use crate::text::{Tokenizer, read_prompt};

pub struct Output {
    /// What goes before the generated text. A stream adds its text as it comes.
    text: String,
    _share: Share,
    details: bool,
    alternatives: bool,
    tokenizer: Arc<Tokenizer>,
    prompt: Arc<[u32]>,
    max_new_tokens: usize,
    /// The first sample's seed. Each later sample adds one to it.
    seed: Option<u64>,
}

impl Output {
    pub fn new(request: &Request, prefix: String, share: Share, details: bool, max_total_tokens: u32) -> Self {
        let Request { prompt, sampling, .. } = request;
        Self {
            text: prefix,
            _share: share,
            details,
            alternatives: sampling.alternatives > 0,
            tokenizer: request.text.tokenizer.clone(),
            prompt: prompt.clone(),
            max_new_tokens: request.max_new_tokens.unwrap_or(max_total_tokens - prompt.len() as u32) as usize,
            seed: (sampling.temperature > 0.0).then_some(sampling.seed),
        }
    }

    pub fn event(&mut self, token: Token) -> Event {
        self.text += &token.text;
        let details = token.finish.filter(|_| self.details);
        call::event(&StreamEvent {
            generated_text: token.finish.map(|_| self.text.as_str()),
            details: details.map(|it| StreamDetails { ending: self.ending(&it, 0), prompt_tokens: self.prompt.len() }),
            token: self.token(token),
        })
    }

    /// Takes each sample's number and tokens, the best first.
    pub fn whole(&self, samples: Vec<(usize, Vec<Token>)>) -> (Whole, Finish) {
        let finish = finish_of(&samples[0].1);
        let mut sequences: Vec<_> = samples.into_iter().map(|(sample, tokens)| self.sequence(sample, tokens)).collect();
        let Sequence { generated_text, course } = sequences.remove(0);
        let skipped_tokens = finish.drafts.accepted;
        let details =
            Details { course, prompt_tokens: self.prompt.len(), skipped_tokens, best_of_sequences: sequences };
        (Whole { generated_text, details: self.details.then_some(details) }, finish)
    }

    fn sequence(&self, sample: usize, mut tokens: Vec<Token>) -> Sequence {
        let generated_text = tokens.iter().fold(self.text.clone(), |text, token| text + &token.text);
        let course = Course {
            ending: self.ending(&finish_of(&tokens), sample),
            prefill: tokens[0].prompt_scores.take().map(|scores| self.prefill(&scores)).unwrap_or_default(),
            tokens: tokens.into_iter().filter(|_| self.details).map(|token| self.token(token)).collect(),
        };
        Sequence { generated_text, course }
    }

    fn ending(&self, finish: &Finish, sample: usize) -> Ending {
        let finish_reason = match finish.reason {
            // In LoRAX's API, unlike OpenAI's, the length wins over an end token in the last place.
            _ if finish.generated_tokens == self.max_new_tokens => Reason::Length,
            Some(FinishReason::Length) => Reason::Length,
            Some(FinishReason::EndToken) => Reason::EosToken,
            None => Reason::StopSequence,
        };
        let seed = self.seed.map(|seed| seed + sample as u64);
        Ending { finish_reason, generated_tokens: finish.generated_tokens, seed }
    }

    fn prefill(&self, scores: &[Scored]) -> Vec<PromptToken> {
        let logprobs = [None].into_iter().chain(scores.iter().map(|score| Some(score.logprob)));
        let tokens = self.prompt.iter().zip(read_prompt(&self.tokenizer, &self.prompt)).zip(logprobs);
        tokens.map(|((&id, read), logprob)| PromptToken { id, text: read.piece, logprob }).collect()
    }

    fn token(&self, token: Token) -> GeneratedToken {
        let Token { id, logprob, special, piece, text, alternatives, drafted, .. } = token;
        let alternative = |(id, logprob)| {
            let text = String::from_utf8_lossy(&self.tokenizer.spelling(id)).into_owned();
            AlternativeToken { id, text, logprob }
        };
        let alternative_tokens = self.alternatives.then(|| alternatives.into_iter().map(alternative).collect());
        let text = if special { piece } else { text };
        GeneratedToken { id, text, logprob, special, skipped: drafted, alternative_tokens }
    }
}

fn finish_of(tokens: &[Token]) -> Finish {
    tokens.last().and_then(|token| token.finish).expect("a generation ends with a last token or an error")
}

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "GenerateResponse")]
pub struct Whole {
    generated_text: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    details: Option<Details>,
}

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "StreamResponse")]
pub struct StreamEvent<'a> {
    token: GeneratedToken,
    /// The whole text, with the last token.
    generated_text: Option<&'a str>,
    /// With the last token, if asked for.
    details: Option<StreamDetails>,
}

#[derive(Serialize, JsonSchema)]
struct StreamDetails {
    #[serde(flatten)]
    ending: Ending,
    prompt_tokens: usize,
}

#[derive(Serialize, JsonSchema)]
struct Details {
    #[serde(flatten)]
    course: Course,
    prompt_tokens: usize,
    /// Tokens that were drafted, and so took no step of their own.
    skipped_tokens: u64,
    /// The samples that lost, the best first.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    best_of_sequences: Vec<Sequence>,
}

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "BestOfSequence")]
struct Sequence {
    generated_text: String,
    #[serde(flatten)]
    course: Course,
}

#[derive(Serialize, JsonSchema)]
struct Course {
    #[serde(flatten)]
    ending: Ending,
    /// The prompt's tokens, with `decoder_input_details`.
    prefill: Vec<PromptToken>,
    tokens: Vec<GeneratedToken>,
}

#[derive(Serialize, JsonSchema)]
struct Ending {
    finish_reason: Reason,
    generated_tokens: usize,
    /// Null unless the request sampled.
    seed: Option<u64>,
}

#[derive(Serialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[schemars(inline)]
enum Reason {
    Length,
    EosToken,
    StopSequence,
}

#[derive(Serialize, JsonSchema)]
struct GeneratedToken {
    id: u32,
    /// The characters that the token completes, or a special token's name.
    text: String,
    /// After penalties, temperature and filters.
    logprob: f32,
    special: bool,
    /// Whether it was drafted, and so took no step of its own.
    skipped: bool,
    /// The likeliest tokens in its place, likeliest first. Those that a filter removed are left out.
    #[serde(skip_serializing_if = "Option::is_none")]
    alternative_tokens: Option<Vec<AlternativeToken>>,
}

#[derive(Serialize, JsonSchema)]
struct AlternativeToken {
    id: u32,
    text: String,
    logprob: f32,
}

#[derive(Serialize, JsonSchema)]
struct PromptToken {
    id: u32,
    text: String,
    /// Null for the first token.
    logprob: Option<f32>,
}
