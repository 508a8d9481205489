//! Collects what the scheduler has decided until the driver polls for it.

use std::collections::VecDeque;

use crate::{Action, AdapterHandle, Counters, PageId};

pub(crate) struct Outbox {
    actions: VecDeque<Action>,
    report_freed_pages: bool,
    pub counters: Counters,
}

impl Outbox {
    pub fn new(report_freed_pages: bool) -> Self {
        Self { actions: VecDeque::new(), report_freed_pages, counters: Counters::default() }
    }

    pub fn push(&mut self, action: Action) {
        self.actions.push_back(action);
    }

    pub fn pop(&mut self) -> Option<Action> {
        self.actions.pop_front()
    }

    /// Takes back any word that the adapter is not needed, which a new request for it makes untrue.
    pub fn adapter_wanted(&mut self, adapter: AdapterHandle) {
        let releases = |action: &Action| matches!(action, Action::AdapterUnused(it) | Action::AdapterForgotten(it) if *it == adapter);
        self.actions.retain(|action| !releases(action));
    }

    pub fn pages_freed(&mut self, pages: &[PageId]) {
        if !self.report_freed_pages || pages.is_empty() {
            return;
        }
        match self.actions.back_mut() {
            Some(Action::PagesFreed(earlier)) => earlier.extend(pages),
            _ => self.push(Action::PagesFreed(pages.to_vec())),
        }
    }
}
