//! Works out what each step does, and times it.

use std::collections::{HashMap, VecDeque};
use std::time::Instant;

use super::copies::CopyLog;
use super::cost_model::{CostModel, Work};
use super::slowness::Slowness;
use crate::pb;
use crate::stats::Histogram;
use crate::stats::histogram::BATCHES;

/// LoRAX's words for a step with prompt tokens, and for one without.
#[derive(Clone, Copy)]
pub enum Method {
    Prefill,
    Decode,
}

impl Method {
    pub const ALL: [Self; 2] = [Self::Prefill, Self::Decode];

    pub fn label(self) -> &'static str {
        match self {
            Self::Prefill => "prefill",
            Self::Decode => "decode",
        }
    }
}

#[derive(Clone)]
pub struct StepTotals {
    /// These six count finished steps.
    pub finished: u64,
    pub tokens: u64,
    pub device_seconds: f64,
    pub idle_seconds: f64,
    pub expected_seconds: f64,
    /// Each step's time, once for every request in it.
    pub request_seconds: f64,
    /// These two are by `Method`.
    pub sent: [u64; 2],
    pub durations: [Histogram; 2],
    pub sizes: Histogram,
    pub mixed: u64,
}

impl Default for StepTotals {
    fn default() -> Self {
        Self {
            finished: 0,
            tokens: 0,
            device_seconds: 0.0,
            idle_seconds: 0.0,
            expected_seconds: 0.0,
            request_seconds: 0.0,
            sent: [0; 2],
            durations: Default::default(),
            sizes: Histogram::new(&BATCHES),
            mixed: 0,
        }
    }
}

#[derive(Default)]
pub struct StepLog {
    pub totals: StepTotals,
    pub slowness: Slowness,
    cost_model: CostModel,
    slots: HashMap<u32, Slot>,
    /// Oldest first.
    in_flight: VecDeque<SentStep>,
    last_ended: Option<Instant>,
}

#[derive(Clone, Copy, Default)]
struct Slot {
    /// Its handle and its pages.
    adapter: Option<(u64, u32)>,
    prompt_tokens: u32,
    has_grammar: bool,
}

struct SentStep {
    at: Instant,
    method: Method,
    work: Work,
}

impl StepLog {
    pub fn new(cost_model: CostModel) -> Self {
        Self { cost_model, ..Self::default() }
    }

    pub fn sent(&mut self, step: &pb::Step, copies: &CopyLog, at: Instant) {
        for admission in &step.admissions {
            let adapter = admission.adapter.map(|adapter| (adapter, copies.device_pages(adapter)));
            let slot =
                Slot { adapter, prompt_tokens: admission.prompt_tokens, has_grammar: admission.grammar.is_some() };
            self.slots.insert(admission.slot, slot);
        }
        let scored_rows = step.scorings.iter().map(|scoring| scoring.targets.len() as u32).sum();
        let mut work = Work { scored_rows, drafts: step.chunk_drafts.iter().sum(), ..Work::default() };
        let mut adapters = Vec::new();
        for ((slot, &start), &length) in step.chunk_slots.iter().zip(&step.chunk_starts).zip(&step.chunk_lengths) {
            let slot = self.slots.get(slot).copied().unwrap_or_default();
            work.add_chunk(
                &self.cost_model.costs,
                start..start + length,
                slot.prompt_tokens,
                slot.adapter.map_or(0, |(_, pages)| pages),
            );
            work.grammar_chunks += u32::from(slot.has_grammar);
            adapters.extend(slot.adapter);
        }
        adapters.sort_unstable();
        adapters.dedup();
        work.adapter_pages = adapters.iter().map(|&(_, pages)| pages).sum();

        let method = if work.base.prompt_rows > 0 { Method::Prefill } else { Method::Decode };
        self.totals.sent[method as usize] += 1;
        self.totals.sizes.observe(work.base.chunks.into());
        self.totals.mixed += u64::from(work.base.prompt_rows > 0 && work.base.prompt_rows < work.base.rows);
        self.in_flight.push_back(SentStep { at, method, work });
    }

    pub fn finished(&mut self, result: &pb::StepResult, at: Instant) {
        let Some(SentStep { at: sent, method, work }) = self.in_flight.pop_front() else { return };
        // A step begins when it has been sent and the one before it has ended.
        let began = self.last_ended.replace(at).map_or(sent, |ended| ended.max(sent));
        let (seconds, device_seconds) = ((at - began).as_secs_f64(), f64::from(result.device_seconds));
        let totals = &mut self.totals;
        totals.finished += 1;
        totals.tokens += u64::from(work.base.rows);
        totals.device_seconds += device_seconds;
        totals.idle_seconds += f64::from(result.idle_seconds);
        totals.expected_seconds += self.cost_model.expected_seconds(&work);
        totals.request_seconds += seconds * f64::from(work.base.chunks);
        totals.durations[method as usize].observe(device_seconds);
        self.slowness.add(&self.cost_model, &work, seconds, device_seconds);
    }

    pub fn in_flight(&self) -> impl Iterator<Item = Method> {
        self.in_flight.iter().map(|step| step.method)
    }

    /// The longest that the step now running may take and not be slow. `None` if the shard has no step.
    pub fn allowance_seconds(&self) -> Option<f64> {
        self.in_flight.front().map(|step| self.cost_model.allowance_seconds(&step.work))
    }
}
