//! The flags of `lorax-launcher bench`.

use std::collections::HashSet;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, ensure};
use clap::value_parser;

use crate::completion::Sampling;
use crate::mix::{BASE, Mix};
use crate::workload::{Kind, Workload};

/// Measure a running server, this one or any that speaks OpenAI completions, with your own adapters
#[derive(Debug, clap::Args)]
#[group(id = "bench")]
pub struct Args {
    /// The server's address
    #[arg(long, default_value = "http://127.0.0.1:3000")]
    pub(crate) url: String,

    /// Bearer key, if the server wants one
    #[arg(long, env = "API_KEY", hide_env_values = true)]
    pub(crate) api_key: Option<String>,

    /// The base model's name [default: ask the server]
    #[arg(long, value_name = "NAME")]
    pub(crate) model: Option<String>,

    /// Adapters to measure together, spelt as in a request's `model`; `NAME=@FILE` reads one a line. Repeatable
    #[arg(long = "mix", value_name = "[NAME=]ADAPTER,...", value_parser = Mix::parse)]
    mixes: Vec<Mix>,

    /// Measure the mixes only, not the base model
    #[arg(long, requires = "mixes")]
    no_base: bool,

    /// Draw each request's adapter by Zipf's law, the first being likeliest [default: take them in turn]
    #[arg(long, value_name = "EXPONENT", value_parser = not_negative)]
    pub(crate) zipf: Option<f64>,

    /// The workloads to run
    #[arg(long, value_delimiter = ',', default_value = "prefill,decode,burst,steady")]
    workloads: Vec<Kind>,

    /// Batch sizes for the decode workload
    #[arg(long, value_name = "N", value_delimiter = ',', default_value = "1,32", value_parser = count())]
    batch_sizes: Vec<u32>,

    /// Tokens in a prompt (for steady and crowd, on average); each length gets its own rows [default: crowd 192, chat
    /// and rollout 256, others 512]
    #[arg(long, value_name = "N", value_delimiter = ',', value_parser = count())]
    prompt_tokens: Vec<u32>,

    /// Time decode on prompts that the server has just seen, so that its prefix cache holds them
    #[arg(long)]
    cached_prompts: bool,

    /// Tokens to generate (for steady and crowd, on average) [default: decode 64 after the first, rollout 256, others 128]
    #[arg(long, value_name = "N", value_parser = count())]
    new_tokens: Option<u32>,

    /// Requests in a trial [default: prefill 32, burst and chat 64, steady and rollout 256, crowd 512]
    #[arg(long, value_name = "N", value_parser = count())]
    requests: Option<u32>,

    /// Requests at a time in steady and crowd [default: steady 64, crowd 256]
    #[arg(long, value_name = "N", value_parser = count())]
    clients: Option<u32>,

    /// Trials for each row; the median is reported
    #[arg(long, value_name = "N", default_value_t = 3, value_parser = count())]
    pub(crate) repeats: u32,

    /// Sample at this temperature; 0 is greedy
    #[arg(long, default_value_t = 0.0, value_parser = not_negative)]
    temperature: f64,

    /// Sample among this many likeliest tokens
    #[arg(long, value_name = "K", requires = "temperature", value_parser = count())]
    top_k: Option<u32>,

    /// Sample among the likeliest tokens that hold this share of the probability
    #[arg(long, value_name = "P", requires = "temperature", value_parser = share)]
    top_p: Option<f64>,

    /// Ask for each token's logprob, and for this many alternatives
    #[arg(long, value_name = "N")]
    logprobs: Option<u32>,

    /// Prompts are random token ids below this; lower it for a smaller vocabulary
    #[arg(long, value_name = "N", default_value_t = 30_000, value_parser = value_parser!(u32).range(16..))]
    pub(crate) vocab_size: u32,

    /// Seconds that one request may take
    #[arg(long, value_name = "SECONDS", default_value_t = 600, value_parser = count())]
    timeout: u32,

    /// Also write the results as JSON to this file. With no file, or `-`, they go to standard output
    #[arg(long, value_name = "FILE", num_args = 0..=1, default_missing_value = "-")]
    pub(crate) json: Option<PathBuf>,
}

impl Args {
    pub(crate) fn timeout(&self) -> Duration {
        Duration::from_secs(self.timeout.into())
    }

    pub(crate) fn sampling(&self) -> Sampling {
        Sampling { temperature: self.temperature, top_k: self.top_k, top_p: self.top_p, logprobs: self.logprobs }
    }

    /// The base comes first, so that every later row can be compared with it when it is printed.
    pub(crate) fn mixes(&self, model: &str) -> Result<Vec<Mix>> {
        let mut names = HashSet::from([BASE]);
        for Mix { name, .. } in &self.mixes {
            ensure!(names.insert(name), "the mix name `{name}` is taken; choose another with `--mix NAME=ADAPTER`");
        }
        Ok((!self.no_base).then(|| Mix::base(model)).into_iter().chain(self.mixes.iter().cloned()).collect())
    }

    pub(crate) fn workloads(&self) -> Vec<Workload> {
        let mut workloads = Vec::new();
        for &kind in &self.workloads {
            let (requests, clients, prompt_tokens, new_tokens) = match kind {
                Kind::Prefill => (32, None, 512, 1),
                Kind::Decode => (1, None, 512, 64),
                Kind::Burst => (64, None, 512, 128),
                Kind::Steady => (256, Some(64), 512, 128),
                Kind::Crowd => (512, Some(256), 192, 128),
                Kind::Chat => (64, None, 256, 128),
                Kind::Rollout => (256, None, 256, 256),
            };
            let (requests, new_tokens) = (self.requests.unwrap_or(requests), self.new_tokens.unwrap_or(new_tokens));
            let (sizes, new_tokens) = match kind {
                Kind::Prefill => (vec![requests], 1),
                Kind::Decode => (self.batch_sizes.clone(), new_tokens + 1),
                _ => (vec![requests], new_tokens),
            };
            let lengths = if self.prompt_tokens.is_empty() { vec![prompt_tokens] } else { self.prompt_tokens.clone() };
            let cached_prompts = self.cached_prompts && kind == Kind::Decode;
            for prompt_tokens in lengths {
                workloads.extend(sizes.iter().map(|&requests| {
                    let clients = clients.map_or(requests, |default| self.clients.unwrap_or(default).min(requests));
                    Workload { kind, requests, clients, prompt_tokens, new_tokens, cached_prompts }
                }));
            }
        }
        workloads
    }
}

fn count() -> clap::builder::RangedI64ValueParser<u32> {
    value_parser!(u32).range(1..=10_000_000)
}

fn not_negative(text: &str) -> Result<f64, &'static str> {
    text.parse().ok().filter(|value: &f64| value.is_finite() && *value >= 0.0).ok_or("give a number, 0 or more")
}

fn share(text: &str) -> Result<f64, &'static str> {
    text.parse().ok().filter(|value| *value > 0.0 && *value <= 1.0).ok_or("give a number above 0, at most 1")
}
