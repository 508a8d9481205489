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

    /// Tokens in a prompt (for steady, on average); each length gets its own rows
    #[arg(long, value_name = "N", value_delimiter = ',', default_value = "512", value_parser = count())]
    prompt_tokens: Vec<u32>,

    /// Tokens to generate [default: decode 64 after the first, burst 128, steady 128 on average]
    #[arg(long, value_name = "N", value_parser = count())]
    new_tokens: Option<u32>,

    /// Requests in a trial [default: prefill 32, burst 64, steady 256]
    #[arg(long, value_name = "N", value_parser = count())]
    requests: Option<u32>,

    /// Requests at a time in the steady workload
    #[arg(long, value_name = "N", default_value_t = 64, value_parser = count())]
    clients: u32,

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
            for &prompt_tokens in &self.prompt_tokens {
                let at_once =
                    |requests, new_tokens| Workload { kind, requests, clients: requests, prompt_tokens, new_tokens };
                let new_tokens = |default| self.new_tokens.unwrap_or(default);
                let requests = |default| self.requests.unwrap_or(default);
                match kind {
                    Kind::Prefill => workloads.push(at_once(requests(32), 1)),
                    Kind::Decode => {
                        workloads.extend(self.batch_sizes.iter().map(|&batch| at_once(batch, new_tokens(64) + 1)));
                    }
                    Kind::Burst => workloads.push(at_once(requests(64), new_tokens(128))),
                    Kind::Steady => workloads.push(Workload {
                        clients: self.clients.min(requests(256)),
                        ..at_once(requests(256), new_tokens(128))
                    }),
                }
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
