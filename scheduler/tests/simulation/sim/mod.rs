//! Drives a scheduler and a fake shard on a simulated clock. Every command is audited, and every token is compared
//! with the answer that the request would get alone.

mod audit;
mod builders;
mod model;
mod shard;

use std::collections::{BTreeMap, HashMap, HashSet, VecDeque};

use lorax_scheduler::{
    Action, AdapterHandle, Config, CopyError, Drafts, Event, Failure, FinishReason, Refusal, Request, RequestId,
    Scheduler, Scored, Slot, Step, Task, Tier,
};

use audit::Audit;
pub use builders::{adapter, generate, prompt, reference, request, roomy, speculation};
pub use model::Rng;
use shard::{Shard, chunks};

pub type Micros = u64;

#[derive(Clone, Debug, PartialEq)]
pub enum Outcome {
    Finished(FinishReason),
    Read,
    Failed(Failure),
    Cancelled,
}

/// What one client has seen.
pub struct Client {
    adapter: Option<AdapterHandle>,
    pub answer: Vec<(u32, f32)>,
    /// Those that it is still owed.
    prompt_scores: Option<Vec<Scored>>,
    /// What it is owed, if it samples nothing.
    pooled: Option<Vec<f32>>,
    pub first_step: Option<u64>,
    pub cached_tokens: u32,
    pub drafts: Drafts,
    pub token_times: Vec<Micros>,
    pub outcome: Option<Outcome>,
}

pub struct Sim {
    pub scheduler: Scheduler,
    pub shard: Shard,
    audit: Audit,
    config: Config,
    vocabulary: u32,
    /// Of the requests that are submitted from now on.
    pub seed: u64,
    pub now: Micros,
    /// How long a step takes to reach the device.
    pub round_trip: Micros,
    steps_in_flight: VecDeque<(Micros, Step)>,
    copies_in_flight: Vec<(Micros, AdapterHandle, Tier)>,
    /// Adapters whose packed file the router would be keeping on disk.
    in_use: HashSet<AdapterHandle>,
    pub clients: BTreeMap<RequestId, Client>,
    pub live: Vec<RequestId>,
    /// Every step sent.
    pub steps: Vec<Step>,
    pub last_step_time: Micros,
    prompt_tokens: HashMap<Slot, u32>,
    /// Extra time for an adapter's copies.
    pub slow: HashMap<AdapterHandle, Micros>,
    /// The next copy of each of these fails.
    pub failing: HashMap<AdapterHandle, CopyError>,
    /// Changes actions on their way from the scheduler, to plant faults.
    pub tamper: Box<dyn FnMut(&mut Action)>,
}

/// Roughly an 8B model on an H100: the weights' bytes or the rows' arithmetic, then the bytes of KV, and
/// attention's arithmetic. Each generated row reads its whole context by itself.
fn step_time(step: &Step, prompt_tokens: &HashMap<Slot, u32>) -> Micros {
    let (mut context, mut pairs) = (0, 0);
    for chunk in chunks(step) {
        let prompt_end = prompt_tokens[&chunk.slot].clamp(chunk.start, chunk.end());
        pairs += u64::from(prompt_end - chunk.start) * u64::from(chunk.start);
        context += (prompt_end + 1..chunk.end()).chain([chunk.end()]).map(u64::from).sum::<u64>();
    }
    (1_200 + 22 * step.tokens.len() as u64).max(6_000) + context / 20 + 22 * pairs / 13_000
}

impl Sim {
    pub fn new(config: Config) -> Self {
        Self::with_vocabulary(config, 50_000)
    }

    pub fn with_vocabulary(config: Config, vocabulary: u32) -> Self {
        Self {
            shard: Shard::new(&config, vocabulary),
            audit: Audit::new(&config),
            scheduler: Scheduler::new(config.clone()),
            config,
            vocabulary,
            seed: 0,
            now: 0,
            round_trip: 0,
            steps_in_flight: VecDeque::new(),
            copies_in_flight: Vec::new(),
            in_use: HashSet::new(),
            clients: BTreeMap::new(),
            live: Vec::new(),
            steps: Vec::new(),
            last_step_time: 0,
            prompt_tokens: HashMap::new(),
            slow: HashMap::new(),
            failing: HashMap::new(),
            tamper: Box::new(|_| {}),
        }
    }

    /// What a request would get if it were submitted now.
    pub fn answer(&self, request: &Request) -> Vec<u32> {
        model::answer(request, self.seed, &self.config, self.vocabulary).into_iter().map(|(token, _)| token).collect()
    }

    /// Does not poll, so requests submitted in a row arrive together.
    pub fn try_submit(&mut self, request: Request) -> Result<RequestId, Refusal> {
        let id = self.scheduler.submit(request.clone())?;
        let adapter = request.adapter.map(|adapter| adapter.handle);
        let answer = model::answer(&request, self.seed, &self.config, self.vocabulary);
        let prompt_scores = model::prompt_scores(&request, &self.config);
        let client = Client {
            adapter,
            answer,
            prompt_scores,
            pooled: model::pooled(&request, &self.config),
            first_step: None,
            cached_tokens: 0,
            drafts: Drafts::default(),
            token_times: Vec::new(),
            outcome: None,
        };
        self.clients.insert(id, client);
        self.shard.seeds.insert(id, self.seed);
        if let Task::Pool { start } = request.task {
            self.shard.pooled_from.insert(id, start);
        }
        self.live.push(id);
        self.in_use.extend(adapter);
        Ok(id)
    }

    pub fn submit(&mut self, request: Request) -> RequestId {
        self.try_submit(request).expect("the request is accepted")
    }

    pub fn cancel(&mut self, id: RequestId) {
        self.poll();
        self.scheduler.handle(Event::Cancel(id));
        if self.clients[&id].outcome.is_none() {
            self.end(id, Outcome::Cancelled);
        }
    }

    /// Runs one request to its end on an otherwise idle server.
    pub fn serve(&mut self, request: Request) -> &Client {
        let id = self.submit(request);
        self.finish();
        &self.clients[&id]
    }

    pub fn finished(&self, id: RequestId) -> bool {
        matches!(self.clients[&id].outcome, Some(Outcome::Finished(_)))
    }

    pub fn rows_run(&self) -> usize {
        self.steps.iter().map(|step| step.tokens.len()).sum()
    }

    pub fn poll(&mut self) {
        while let Some(mut action) = self.scheduler.poll_action() {
            (self.tamper)(&mut action);
            self.inject(action);
        }
        let idle = self.steps_in_flight.is_empty() && self.copies_in_flight.is_empty();
        let is_held = self.scheduler.is_paused() && !self.scheduler.is_pausing();
        assert!(!idle || self.live.is_empty() || is_held, "requests are stuck: {:?}", self.live);
    }

    /// Audits and carries out an action, whether or not the scheduler asked for it.
    pub fn inject(&mut self, action: Action) {
        self.audit.action(&action);
        self.act(action);
    }

    /// Delivers the shard's next report, if one is due by `deadline`.
    pub fn advance(&mut self, deadline: Micros) -> bool {
        self.poll();
        let step = self.steps_in_flight.front().map(|&(due, _)| (due, None));
        let copies = self.copies_in_flight.iter().enumerate().map(|(index, &(due, ..))| (due, Some(index)));
        let Some((due, copy)) = copies.chain(step).min().filter(|&(due, _)| due <= deadline) else { return false };
        self.now = due;
        let event = match copy {
            Some(index) => self.finish_copy(index),
            None => self.finish_step(),
        };
        self.scheduler.handle(event);
        self.poll();
        true
    }

    pub fn run_for(&mut self, time: Micros) {
        let deadline = self.now + time;
        while self.advance(deadline) {}
        self.now = deadline;
    }

    pub fn run_until(&mut self, done: impl Fn(&Self) -> bool) {
        while !done(self) {
            assert!(self.advance(Micros::MAX), "the server went idle first");
        }
    }

    pub fn run_until_tokens(&mut self, id: RequestId, tokens: usize) {
        self.run_until(|sim| sim.clients[&id].token_times.len() >= tokens);
    }

    /// Runs until every request has ended, and checks that nothing has leaked.
    pub fn finish(&mut self) {
        while self.advance(Micros::MAX) {
            assert!(self.steps.len() < 200_000, "requests never end: {:?}", self.live);
        }
        self.audit.check_at_rest(self.scheduler.gauges());
        assert!(self.in_use.is_empty(), "never reported unused: {:?}", self.in_use);
        for status in self.scheduler.adapters() {
            let tier = [Tier::Device, Tier::Host].into_iter().find(|&tier| self.audit.holds(status.handle, tier));
            assert!(tier.is_some() && tier == status.tier, "{status:?} is in {tier:?}");
        }
    }

    fn act(&mut self, action: Action) {
        match action {
            Action::Step(step) => {
                let start = self.steps_in_flight.back().map_or(0, |&(due, _)| due).max(self.now + self.round_trip);
                self.prompt_tokens.extend(step.admissions.iter().map(|it| (it.slot, it.prompt_tokens)));
                self.last_step_time = step_time(&step, &self.prompt_tokens);
                self.steps_in_flight.push_back((start + self.last_step_time, step.clone()));
                self.steps.push(step);
            }
            Action::Stage { adapter, host_pages } => self.begin_copy(adapter, Tier::Host, host_pages.len()),
            Action::Upload { adapter, device_pages } => {
                self.shard.begin_upload(adapter, &device_pages);
                self.begin_copy(adapter, Tier::Device, device_pages.len());
            }
            Action::PagesFreed(pages) => self.shard.poison(&pages),
            Action::Started { request, cached_tokens } => {
                let client = self.clients.get_mut(&request).expect("a known request");
                assert!(client.first_step.replace(self.steps.len() as u64 + 1).is_none(), "{request:?} starts twice");
                client.cached_tokens = cached_tokens;
            }
            Action::PromptScored { request, scores } => {
                let client = self.clients.get_mut(&request).expect("a known request");
                assert_eq!(client.prompt_scores.take(), Some(scores), "{request:?} got wrong scores");
            }
            Action::Token { request, scored: Scored { token, logprob, .. }, finish, drafts } => {
                let client = self.clients.get_mut(&request).expect("a known request");
                assert!(client.prompt_scores.is_none(), "{request:?} got a token before its prompt's scores");
                assert!(client.first_step.is_some() && client.outcome.is_none(), "{request:?} is not running");
                assert_eq!((token, logprob), client.answer[client.token_times.len()], "{request:?} got a wrong token");
                client.token_times.push(self.now);
                client.drafts += drafts;
                assert_eq!(finish.is_some(), client.token_times.len() == client.answer.len(), "it ends out of place");
                if let Some(reason) = finish {
                    self.end(request, Outcome::Finished(reason));
                }
            }
            Action::PromptRead { request, pooled } => {
                let client = &self.clients[&request];
                assert!(client.prompt_scores.is_none(), "{request:?} ends without its prompt's scores");
                assert_eq!(client.pooled, Some(pooled), "{request:?} got wrong outputs");
                self.end(request, Outcome::Read);
            }
            Action::Failed { request, failure } => self.end(request, Outcome::Failed(failure)),
            Action::AdapterUnused(adapter) => {
                assert!(self.live.iter().all(|id| self.clients[id].adapter != Some(adapter)), "a request needs it");
                self.in_use.remove(&adapter);
            }
            Action::AdapterForgotten(adapter) => assert!(!self.in_use.contains(&adapter), "{adapter:?} is in use"),
            Action::Evict { .. } => {}
        }
    }

    fn end(&mut self, id: RequestId, outcome: Outcome) {
        let client = self.clients.get_mut(&id).expect("a known request");
        assert!(client.outcome.replace(outcome).is_none(), "{id:?} ends twice");
        self.live.retain(|&live| live != id);
    }

    /// Pages of 2 MiB, at 2 GB/s from disk and 25 GB/s from the host.
    fn begin_copy(&mut self, adapter: AdapterHandle, tier: Tier, pages: usize) {
        assert!(self.in_use.contains(&adapter), "the packed file of {adapter:?} may have left the disk");
        let pages = pages as u64;
        let time = if self.audit.holds(adapter, Tier::Host) { 500 + 80 * pages } else { 5_000 + 1_000 * pages };
        self.copies_in_flight.push((self.now + time + self.slow.get(&adapter).unwrap_or(&0), adapter, tier));
        assert!(self.copies_in_flight.len() <= 12, "too many copies are in flight");
    }

    fn finish_copy(&mut self, index: usize) -> Event {
        let (_, adapter, tier) = self.copies_in_flight.remove(index);
        let error = self.failing.remove(&adapter);
        self.audit.copy_finished(adapter, tier, error.is_none());
        if tier == Tier::Device && error.is_none() {
            self.shard.finish_upload(adapter);
        }
        Event::CopyFinished { adapter, tier, error }
    }

    pub fn tier(&self, adapter: u64) -> Option<Tier> {
        self.scheduler.adapters().into_iter().find(|status| status.handle == AdapterHandle(adapter))?.tier
    }

    pub fn steps_finished(&self) -> u64 {
        (self.steps.len() - self.steps_in_flight.len()) as u64
    }

    fn finish_step(&mut self) -> Event {
        let (_, step) = self.steps_in_flight.pop_front().expect("a step is due");
        let event = self.shard.run(&step);
        let Event::StepFinished { accepted, .. } = &event else { unreachable!() };
        self.audit.step_finished(&step, accepted);
        event
    }
}
