//! A live request: what it has produced, and what it holds while it runs.

use std::sync::Arc;

use crate::drafts::{Drafter, Histories};
use crate::memory::{Match, Memory, Prefix, Root, Tables};
use crate::queue::{QueueId, Waiter};
use crate::{
    Adapter, AdapterHandle, Admission, CacheSalt, Config, FinishReason, Generate, Prediction, Request, RequestId,
    Scored, Scoring, Slot, StepId, Task,
};

/// What lasts from submission to the end, across preemptions.
pub(crate) struct Sequence {
    /// The prompt, then the tokens reported so far.
    pub tokens: Vec<u32>,
    pub prompt_tokens: u32,
    /// The prompt and `max_new_tokens`, of which a task that samples nothing has none.
    pub max_tokens: u32,
    end_tokens: Vec<u32>,
    needs_history: bool,
    /// Until its first token, if it asked for them.
    pub prompt_scores: Option<PromptScores>,
    /// The position from which its rows are pooled.
    pub pooled_from: Option<u32>,
    /// What has been reported of those rows, in this epoch.
    pub pooled: Vec<f32>,
    pub adapter: Option<Adapter>,
    pub queue: QueueId,
    pub priority: i64,
    /// How much of the prompt goes through the prefix cache.
    shared_tokens: u32,
    cache_salt: Option<CacheSalt>,
    short_positions: u32,
    pub matched: Match,
    prediction: Option<Arc<Prediction>>,
    /// From its first token on, if there is speculation.
    pub drafter: Option<Box<Drafter>>,
    /// Whether its output joins a history when it ends.
    pub is_remembered: bool,

    /// Tokens that steps in flight sample for it, whatever becomes of its drafts.
    pub unreported: u32,
    /// Rises with each preemption. What was sampled or pooled in an earlier epoch is dropped.
    pub epoch: u32,
    /// The furthest position that it has run to.
    pub reached: u32,
    pub place: Place,
}

/// How many requests a request's queue and its tenant had on its arrival, itself included.
#[derive(Clone, Copy)]
pub(crate) struct Place {
    pub in_queue: u32,
    pub in_tenant: u32,
}

/// A row is scored once. A step's scores hold even if the request is preempted while the step is in flight.
pub(crate) struct PromptScores {
    alternatives: u32,
    /// The rows that the steps sent so far score.
    rows_sent: u32,
    pub reported: Vec<Scored>,
}

impl Sequence {
    pub fn new(request: Request, place: Place, config: &Config) -> Self {
        let prompt_tokens = request.prompt.len() as u32;
        let queue = QueueId::of(&request);
        let (generate, pooled_from) = match request.task {
            Task::Generate(generate) => (generate, None),
            Task::Score { prompt_logprobs } => (Generate { prompt_logprobs, ..Generate::default() }, None),
            Task::Pool { start } => (Generate::default(), Some(start)),
        };
        let shares = config.prefix_cache && generate.prompt_logprobs.is_none();
        let scores = |alternatives| PromptScores { alternatives, rows_sent: 0, reported: Vec::new() };
        Self {
            queue,
            priority: request.priority,
            tokens: request.prompt,
            prompt_tokens,
            max_tokens: prompt_tokens + generate.max_new_tokens,
            end_tokens: generate.end_tokens,
            needs_history: generate.needs_history,
            prompt_scores: generate.prompt_logprobs.map(scores),
            pooled_from,
            pooled: Vec::new(),
            adapter: request.adapter,
            // The prompt's last token is never shared: that row must run, to give the first logits.
            shared_tokens: if shares { pooled_from.unwrap_or(prompt_tokens - 1) } else { 0 },
            cache_salt: request.cache_salt,
            short_positions: config.short_positions.unwrap_or(u32::MAX),
            matched: Match::default(),
            prediction: generate.prediction,
            drafter: None,
            is_remembered: config.prefix_cache,
            unreported: 0,
            epoch: 0,
            reached: 0,
            place,
        }
    }

    pub fn handle(&self) -> Option<AdapterHandle> {
        self.adapter.map(|adapter| adapter.handle)
    }

    pub fn waiter(&self, request: RequestId) -> Waiter {
        Waiter { priority: self.priority, request }
    }

    pub fn prefix(&self) -> Prefix<'_> {
        let tokens = &self.tokens[..self.shared_tokens as usize];
        let root = Root {
            tenant: self.queue.tenant,
            adapter: self.handle(),
            long_rope: self.is_long(),
            salt: self.cache_salt,
        };
        Prefix { root, tokens }
    }

    pub fn look_up(&mut self, memory: &Memory) {
        let mut matched = std::mem::take(&mut self.matched);
        memory.look_up(self.prefix(), &mut matched);
        self.matched = matched;
    }

    /// Going by the tokens reported so far.
    fn is_long(&self) -> bool {
        self.tokens.len() as u32 > self.short_positions
    }

    /// Whether its last token, reported or not, is the first that makes it long. The KV that it holds is then stale.
    pub fn has_just_grown_long(&self) -> bool {
        self.length() - 1 == self.short_positions
    }

    /// Its tokens, counting those in flight.
    pub fn length(&self) -> u32 {
        self.tokens.len() as u32 + self.unreported
    }

    pub fn generates(&self) -> bool {
        self.max_tokens > self.prompt_tokens
    }

    /// The rows that it has run by its last step. The last token that it samples is never run.
    pub fn final_rows(&self) -> u32 {
        self.max_tokens - u32::from(self.generates())
    }

    pub fn has_started(&self) -> bool {
        self.reached > 0
    }

    pub fn admission(&self, request: RequestId, slot: Slot) -> Admission {
        Admission {
            request,
            slot,
            adapter: self.handle(),
            prompt_tokens: self.prompt_tokens,
            long_rope: self.is_long(),
            history: if self.needs_history { self.tokens.clone() } else { Vec::new() },
        }
    }

    /// The rows that are still to be scored in a chunk that stops at `end`. They count as sent from now on.
    pub fn take_scoring(&mut self, slot: Slot, end: u32) -> Option<Scoring> {
        let end = end.min(self.prompt_tokens - 1);
        let scores = self.prompt_scores.as_mut().filter(|scores| scores.rows_sent < end)?;
        let start = std::mem::replace(&mut scores.rows_sent, end);
        let targets = self.tokens[start as usize + 1..=end as usize].to_vec();
        Some(Scoring { slot, start, targets, alternatives: scores.alternatives })
    }

    pub fn ends_at(&self, token: u32) -> bool {
        self.end_tokens.contains(&token)
    }

    /// No draft may run past its last row, or past the point at which LongRoPE makes it start over.
    pub fn room_for_drafts(&self) -> u32 {
        let before_long = self.short_positions.checked_sub(self.length()).unwrap_or(u32::MAX);
        before_long.min(self.final_rows() - self.length())
    }

    pub fn history_key(&self) -> (Option<AdapterHandle>, Option<CacheSalt>) {
        (self.handle(), self.cache_salt)
    }

    /// Shows its drafter a token that is about to be pushed, and what its grammar forces after that.
    pub fn tell_drafter(&mut self, token: u32, forced: Option<Vec<u32>>, histories: &Histories) {
        let history = histories.get(self.queue.tenant, self.history_key());
        let drafter =
            self.drafter.get_or_insert_with(|| Box::new(Drafter::new(&self.tokens, self.prediction.take(), history)));
        drafter.follow(token, history);
        forced.into_iter().for_each(|tokens| drafter.set_forced(tokens));
    }

    pub fn add_to(&self, histories: &mut Histories) {
        if let Some(drafter) = self.drafter.as_ref().filter(|_| self.is_remembered) {
            let (prompt, output) = self.tokens.split_at(self.prompt_tokens as usize);
            histories.add(self.queue.tenant, self.history_key(), prompt, output, drafter);
        }
    }

    /// Appends a reported token, and says whether it is the last.
    pub fn push(&mut self, token: u32) -> Option<FinishReason> {
        self.tokens.push(token);
        if self.ends_at(token) {
            Some(FinishReason::EndToken)
        } else {
            (self.tokens.len() as u32 == self.max_tokens).then_some(FinishReason::Length)
        }
    }
}

/// What a request holds from its admission until it is preempted or its last step is sent.
pub(crate) struct Seat {
    pub slot: Slot,
    pub tables: Tables,
    /// The next row to run. The steps sent so far compute all before it, and perhaps some drafts.
    pub position: u32,
    /// The last step with a chunk of it. The first carries its `Admission`.
    pub last_step: Option<StepId>,
    /// Whether it has caught up with its tokens, and now samples in each of its chunks.
    pub decoding: bool,
    /// Whether a step in flight has drafts of it. It gets no chunk until that is reported.
    pub verifying: bool,
    /// As [`Sequence::final_rows`].
    pub final_rows: u32,
}
