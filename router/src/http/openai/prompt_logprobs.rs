//! vLLM's `prompt_logprobs`: the field, and the list in the answer.

use std::collections::BTreeMap;

use lorax_scheduler::Scored;
use schemars::JsonSchema;
use serde::{Serialize, Serializer};

use crate::engine::Sampling;
use crate::error::Result;
use crate::http::schema::fields::Fields;
use crate::text::Tokenizer;

pub fn parse(fields: &mut Fields) -> Result<Option<u32>> {
    let about = "Add each prompt token's logprob, from the raw logits, and this many of the likeliest in its place.";
    fields.whole("prompt_logprobs", 0..=Sampling::MAX_ALTERNATIVES, about)
}

/// An entry for each token of the prompt, of which the first is null. Each has the prompt's own token first, and then
/// the likeliest, by token id.
#[derive(Serialize, JsonSchema)]
pub struct PromptLogprobs(#[schemars(with = "Vec<Option<BTreeMap<String, Candidate>>>")] Vec<Option<Position>>);

impl PromptLogprobs {
    pub fn new(tokenizer: &Tokenizer, scores: &[Scored], alternatives: u32) -> Self {
        let candidate = |id, logprob, rank| {
            let decoded_token = String::from_utf8_lossy(&tokenizer.spelling(id)).into_owned();
            (id, Candidate { logprob, rank, decoded_token })
        };
        let position = |scored: &Scored| {
            let likeliest = &scored.alternatives[..scored.alternatives.len().min(alternatives as usize)];
            let own = candidate(scored.token, scored.logprob, scored.rank);
            let others = likeliest.iter().zip(1..).filter(|((id, _), _)| *id != scored.token);
            let others = others.map(|(&(id, logprob), rank)| candidate(id, logprob, Some(rank)));
            Some(Position([own].into_iter().chain(others).collect()))
        };
        Self([None].into_iter().chain(scores.iter().map(position)).collect())
    }
}

/// Written as an object, in this order.
struct Position(Vec<(u32, Candidate)>);

impl Serialize for Position {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self.0.iter().map(|(id, candidate)| (id, candidate)))
    }
}

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "PromptLogprob")]
struct Candidate {
    logprob: f32,
    /// Its place among all tokens, with 1 for the likeliest.
    rank: Option<u32>,
    decoded_token: String,
}
