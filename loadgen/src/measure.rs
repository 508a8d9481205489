//! The method: which trials make a row, and how its figures follow from them.

use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;

use anyhow::Result;
use serde::Serialize;

use crate::Args;
use crate::completion::Request;
use crate::http::Endpoint;
use crate::mix::Mix;
use crate::progress::Progress;
use crate::server::{Floor, Server, adapter_bytes};
use crate::stats::{Spread, median, milliseconds};
use crate::trial::Trial;
use crate::workload::{Kind, Workload};

const LOADING_CLIENTS: usize = 16;
/// The lowest ids are special tokens in many vocabularies.
const FIRST_TOKEN: u32 = 10;

#[derive(Debug, Serialize)]
pub struct Row {
    #[serde(flatten)]
    pub workload: Workload,
    pub mix: String,
    pub figure: f64,
    pub unit: Unit,
    /// The figure as each trial alone would give it.
    pub trials: Vec<f64>,
    /// Time taken, over the base's for the same work.
    pub over_base: Option<f64>,
    pub tokens_per_second: f64,
    pub first_token_ms: Option<Spread>,
    pub gap_ms: Option<Spread>,
    /// The median gap while every stream of a decode batch is running.
    pub full_batch_gap_ms: Option<f64>,
    /// Above 1 if the server bundles tokens, which makes its gaps longer than its steps.
    pub tokens_per_event: f64,
    pub floor: Option<Floor>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub enum Unit {
    #[serde(rename = "ms")]
    Milliseconds,
    #[serde(rename = "tokens/s")]
    TokensPerSecond,
}

pub struct Bench<'a> {
    args: &'a Args,
    endpoint: Arc<Endpoint>,
    server: &'a Server,
    progress: Progress,
    prompts: fastrand::Rng,
}

impl<'a> Bench<'a> {
    pub fn new(args: &'a Args, endpoint: Arc<Endpoint>, server: &'a Server, progress: Progress) -> Self {
        // Seeded by the system: a prompt from an earlier run would be answered from the prefix cache.
        let prompts = fastrand::Rng::with_seed(RandomState::new().hash_one(0));
        Self { args, endpoint, server, progress, prompts }
    }

    /// Makes the mix resident. Where it cannot all fit, the first adapters, Zipf's likeliest, stay.
    pub async fn load(&mut self, mix: &Mix) -> Result<()> {
        self.progress.begin(format!("loading `{}`", mix.name));
        let request = |model: &String| Request::new(model, self.text(8), 2, self.args.sampling(), Vec::new());
        let requests = mix.models.iter().rev().map(request).map(Arc::new).collect();
        let loaded = self.trial(requests, LOADING_CLIENTS).await;
        self.progress.clear();
        loaded.map(drop)
    }

    pub async fn measure(&mut self, workload: &Workload, mix: &Mix) -> Result<Row> {
        self.progress.next_row();
        self.load(mix).await?;
        let trials = self.trials(workload, mix).await;
        self.progress.clear();
        let Trials { full, first_token_only, models } = trials?;

        let elapsed = |trials: &[Trial]| trials.iter().map(|trial| milliseconds(trial.elapsed)).collect::<Vec<_>>();
        let middle = |values: &[f64]| median(values.iter().copied());
        let throughputs: Vec<_> = full.iter().map(Trial::tokens_per_second).collect();
        let tokens_per_second = middle(&throughputs);
        let (unit, trials) = match workload.kind {
            Kind::Prefill => (Unit::Milliseconds, elapsed(&full)),
            Kind::Decode => {
                let prefill = middle(&elapsed(&first_token_only));
                let steps = f64::from(workload.new_tokens - 1);
                (Unit::Milliseconds, elapsed(&full).iter().map(|whole| (whole - prefill) / steps).collect())
            }
            Kind::Burst | Kind::Steady | Kind::Crowd | Kind::Chat | Kind::Rollout => {
                (Unit::TokensPerSecond, throughputs)
            }
        };

        let (mut full_batch_gap_ms, mut floor) = (None, None);
        if workload.kind == Kind::Decode {
            full_batch_gap_ms = Spread::of(full.iter().flat_map(Trial::full_batch_gaps)).map(|gaps| gaps.median);
            let bytes = if mix.is_base() { Some(Vec::new()) } else { adapter_bytes(&self.endpoint, &models).await? };
            floor = bytes.and_then(|bytes| self.server.floor(workload, &bytes));
        }
        let streams = || full.iter().flat_map(|trial| &trial.streams);
        let tokens: f64 = streams().map(|stream| f64::from(stream.tokens)).sum();
        Ok(Row {
            workload: *workload,
            mix: mix.name.clone(),
            figure: middle(&trials),
            unit,
            trials,
            over_base: None,
            tokens_per_second,
            first_token_ms: Spread::of(full.iter().flat_map(Trial::first_tokens)),
            gap_ms: Spread::of(full.iter().flat_map(Trial::gaps)),
            full_batch_gap_ms,
            tokens_per_event: tokens / streams().map(|stream| stream.arrivals.len() as f64).sum::<f64>(),
            floor,
        })
    }

    async fn trials<'m>(&mut self, workload: &Workload, mix: &'m Mix) -> Result<Trials<'m>> {
        // Popularity has a fixed seed, so that two servers, or two runs, face the same draws.
        let mut popularity = fastrand::Rng::with_seed(0);
        let clients = workload.clients as usize;
        let mut trials = Trials::default();
        for repeat in 1..=self.args.repeats {
            self.progress.begin(format!("{workload} on `{}`, trial {repeat} of {}", mix.name, self.args.repeats));
            trials.models = mix.assign(workload.distinct_requests(), self.args.zipf, &mut popularity);
            let requests = self.requests(workload, &trials.models);
            if workload.kind == Kind::Decode {
                let like =
                    if workload.cached_prompts { requests.clone() } else { self.requests(workload, &trials.models) };
                let short: Vec<_> = like.iter().map(|request| Arc::new(request.first_token_only())).collect();
                if workload.cached_prompts {
                    self.trial(short.clone(), clients).await?;
                }
                trials.first_token_only.push(self.trial(short, clients).await?);
            }
            trials.full.push(self.trial(requests, clients).await?);
        }
        Ok(trials)
    }

    /// A trial's requests, with a new prompt for each of `models`.
    fn requests(&mut self, workload: &Workload, models: &[&str]) -> Vec<Arc<Request>> {
        let sampling = workload.sampling(self.args.sampling());
        let request = |(index, model): (usize, &&str)| {
            let lengths = workload.lengths(index);
            let later = workload.later_messages().into_iter().map(|length| self.text(length)).collect();
            Arc::new(Request::new(model, self.text(lengths.prompt), lengths.new, sampling, later))
        };
        let distinct: Vec<_> = models.iter().enumerate().map(request).collect();
        distinct.into_iter().cycle().take(workload.requests as usize).collect()
    }

    fn text(&mut self, tokens: u32) -> Vec<u32> {
        (0..tokens).map(|_| self.prompts.u32(FIRST_TOKEN..self.args.vocab_size)).collect()
    }

    async fn trial(&self, requests: Vec<Arc<Request>>, clients: usize) -> Result<Trial> {
        Trial::run(&self.endpoint, requests, clients, &self.server.model, &self.progress).await
    }
}

#[derive(Default)]
struct Trials<'m> {
    full: Vec<Trial>,
    /// The same load stopped at one token. Decode subtracts it, to leave only the steps.
    first_token_only: Vec<Trial>,
    /// Each request's model in the last trial.
    models: Vec<&'m str>,
}
