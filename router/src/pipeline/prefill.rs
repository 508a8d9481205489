//! Runs a request that generates nothing: it scores its prompt, or pools it for an embedding or for labels.

use std::time::Instant;

use lorax_scheduler::Scored;

use super::Service;
use super::generation::Times;
use super::request::Request;
use super::run::Run;
use crate::engine::Progress;
use crate::error::Result;

pub struct Prefilled {
    /// If asked for: every token of the prompt but its first.
    pub scores: Vec<Scored>,
    pub pooled: Vec<f32>,
    /// How many of the prompt's tokens were found in the prefix cache.
    pub cached_tokens: usize,
}

impl Prefilled {
    /// How many logprobs it holds.
    pub fn entries(&self) -> usize {
        self.scores.iter().map(|score| 1 + score.alternatives.len()).sum()
    }
}

/// Dropping it cancels the request.
pub async fn prefill(service: &Service, mut request: Request) -> Result<Prefilled> {
    let queued = Instant::now();
    let mut run = Run::start(service, &request, queued);
    let (mut started, mut cached, mut scores) = (queued, 0, Vec::new());
    loop {
        match run.next(service, &mut request).await? {
            Progress::Started { at, cached_tokens } => (started, cached) = (at, cached_tokens),
            Progress::Prompt(all) => scores = all,
            Progress::PromptRead { pooled, at } => {
                if let Some(log) = &request.log {
                    log.first_token(&request, &Times { queued, started, first_token: at, last_token: at });
                }
                return Ok(Prefilled { scores, pooled, cached_tokens: cached as usize });
            }
            Progress::Token { .. } => {}
        }
    }
}
