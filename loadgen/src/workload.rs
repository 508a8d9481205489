//! The workloads: how many requests, of what lengths, how many at a time.

use std::fmt;

use serde::Serialize;

use crate::completion::Sampling;
use crate::mix::Mix;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Kind {
    /// Prompts at once, one new token each: ms until the last answer
    Prefill,
    /// A batch of streams: ms for each step
    Decode,
    /// Requests at once: generated tokens/s
    Burst,
    /// Clients that each send request after request, of varied lengths: generated tokens/s
    Steady,
    /// The same, with more clients and shorter prompts
    Crowd,
    /// Conversations of four turns, in which each prompt holds the answers so far: generated tokens/s
    Chat,
    /// Eight samples of each prompt at once, with logprobs, as a trainer asks: generated tokens/s
    Rollout,
}

const TURNS: usize = 4;
const SAMPLES: u32 = 8;

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Workload {
    #[serde(rename = "workload")]
    pub kind: Kind,
    pub requests: u32,
    pub clients: u32,
    pub prompt_tokens: u32,
    pub new_tokens: u32,
    /// Whether the prompts are sent once before the clock starts.
    pub cached_prompts: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Lengths {
    pub prompt: u32,
    pub new: u32,
}

impl Workload {
    /// A decode batch of one would measure a mix's first adapter and report it as the whole mix.
    pub fn suits(&self, mix: &Mix) -> bool {
        self.kind != Kind::Decode || self.requests > 1 || mix.models.len() == 1
    }

    pub fn lengths(&self, request: usize) -> Lengths {
        // Strides coprime to their ranges spread lengths evenly about their means, the same way on every run.
        let spread = |least: u64, stride: u64, range: u64, wanted: u32| {
            let length = least + stride * request as u64 % range;
            (length * u64::from(wanted) / (least + range / 2)).max(1) as u32
        };
        let (prompt, new) = (self.prompt_tokens, self.new_tokens);
        match self.kind {
            Kind::Steady => Lengths { prompt: spread(128, 389, 769, prompt), new: spread(32, 101, 193, new) },
            Kind::Crowd => Lengths { prompt: spread(64, 389, 257, prompt), new: spread(64, 101, 129, new) },
            _ => Lengths { prompt, new },
        }
    }

    /// Requests beyond these repeat them, in order.
    pub fn distinct_requests(&self) -> u32 {
        if self.kind == Kind::Rollout { self.requests.div_ceil(SAMPLES) } else { self.requests }
    }

    /// The length of each message that follows an answer.
    pub fn later_messages(&self) -> Vec<u32> {
        if self.kind == Kind::Chat { vec![self.prompt_tokens.div_ceil(8); TURNS - 1] } else { Vec::new() }
    }

    pub fn sampling(&self, asked: Sampling) -> Sampling {
        if self.kind != Kind::Rollout {
            return asked;
        }
        let temperature = if asked.temperature > 0.0 { asked.temperature } else { 1.0 };
        Sampling { temperature, logprobs: asked.logprobs.or(Some(0)), ..asked }
    }
}

impl fmt::Display for Workload {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = format!("{:?}", self.kind).to_lowercase();
        f.pad(&format!("{name} {} x {}", self.clients, self.prompt_tokens))
    }
}
