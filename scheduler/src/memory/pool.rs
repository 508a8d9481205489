//! The device pages that no running request holds: free, about to be free, or idle.
//!
//! Whatever is let go carries the last step that named it, and is not handed out until that step has finished.

use std::collections::BTreeMap;

use super::blocks::BlockId;
use crate::outbox::Outbox;
use crate::{AdapterHandle, PageId, StepId};

/// Something worth keeping until its pages are needed.
#[derive(Clone, Copy)]
pub(super) enum Idle {
    Block(BlockId),
    Adapter(AdapterHandle),
}

/// All that is of low worth is evicted before anything else.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Worth {
    /// A block that a window has left behind, far from any checkpoint. A long prompt leaves a great many.
    #[default]
    Low,
    Normal,
}

/// A place in the order of eviction.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Recency {
    worth: Worth,
    step: StepId,
    tick: u64,
}

pub(super) struct Pool {
    free: Vec<PageId>,
    /// Pages that become free when a step in flight finishes.
    pending: BTreeMap<StepId, Vec<PageId>>,
    idle: BTreeMap<Recency, Idle>,
    finished: StepId,
    ticks: u64,
}

impl Pool {
    pub fn new(pages: u32) -> Self {
        let free = (0..pages).rev().collect();
        Self { free, pending: BTreeMap::new(), idle: BTreeMap::new(), finished: 0, ticks: 0 }
    }

    pub fn free_pages(&self) -> u32 {
        self.free.len() as u32
    }

    pub fn has_finished(&self, step: StepId) -> bool {
        step <= self.finished
    }

    pub fn take_free(&mut self) -> Option<PageId> {
        self.free.pop()
    }

    /// Takes back pages that no step in flight names.
    pub fn free(&mut self, pages: &[PageId], out: &mut Outbox) {
        out.pages_freed(pages);
        self.free.extend(pages.iter().rev());
    }

    pub fn free_after(&mut self, last_step: StepId, pages: &[PageId], out: &mut Outbox) {
        if last_step <= self.finished {
            self.free(pages, out);
        } else {
            self.pending.entry(last_step).or_default().extend(pages);
        }
    }

    pub fn step_finished(&mut self, step: StepId, out: &mut Outbox) {
        self.finished = step;
        if let Some(pages) = self.pending.remove(&step) {
            self.free(&pages, out);
        }
    }

    /// Offers something for eviction, behind all that was used before it.
    pub fn park(&mut self, idle: Idle, worth: Worth, last_step: StepId) -> Recency {
        self.ticks += 1;
        let recency = Recency { worth, step: last_step.max(self.finished), tick: self.ticks };
        self.idle.insert(recency, idle);
        recency
    }

    pub fn unpark(&mut self, recency: Recency) {
        self.idle.remove(&recency);
    }

    /// What to evict next: the least recently used of the lowest worth, unless a step in flight still names it.
    pub fn next_to_evict(&self) -> Option<Idle> {
        let oldest = |worth| self.idle.range(Recency { worth, step: 0, tick: 0 }..).next();
        let mut candidates = [Worth::Low, Worth::Normal].into_iter().filter_map(oldest);
        candidates.find(|(recency, _)| recency.step <= self.finished).map(|(_, &idle)| idle)
    }
}
