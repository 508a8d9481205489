//! The device pages that no running request holds: free, cooling or idle.
//!
//! Whatever is let go carries the last step that named it, and is not handed out until that step has finished.

use std::collections::BTreeMap;

use super::prefix::NodeId;
use crate::outbox::Outbox;
use crate::{AdapterHandle, PageId, StepId};

/// Something worth keeping until its pages are needed.
#[derive(Clone, Copy)]
pub(super) enum Idle {
    Block(NodeId),
    Adapter(AdapterHandle),
}

/// A place in the order of eviction.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Recency {
    step: StepId,
    tick: u64,
}

pub(super) struct Pool {
    free: Vec<PageId>,
    /// Pages that become free when a step in flight finishes.
    cooling: BTreeMap<StepId, Vec<PageId>>,
    idle: BTreeMap<Recency, Idle>,
    finished: StepId,
    ticks: u64,
}

impl Pool {
    pub fn new(pages: u32) -> Self {
        let free = (0..pages).rev().collect();
        Self { free, cooling: BTreeMap::new(), idle: BTreeMap::new(), finished: 0, ticks: 0 }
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
            self.cooling.entry(last_step).or_default().extend(pages);
        }
    }

    pub fn step_finished(&mut self, step: StepId, out: &mut Outbox) {
        self.finished = step;
        if let Some(pages) = self.cooling.remove(&step) {
            self.free(&pages, out);
        }
    }

    /// Offers something for eviction, behind all that was used before it.
    pub fn park(&mut self, idle: Idle, last_step: StepId) -> Recency {
        self.ticks += 1;
        let recency = Recency { step: last_step.max(self.finished), tick: self.ticks };
        self.idle.insert(recency, idle);
        recency
    }

    pub fn unpark(&mut self, recency: Recency) {
        self.idle.remove(&recency);
    }

    /// Removes the least recently used idle thing, unless a step in flight still names it.
    pub fn take_idle(&mut self) -> Option<Idle> {
        let oldest = self.idle.first_entry()?;
        (oldest.key().step <= self.finished).then(|| oldest.remove())
    }
}
