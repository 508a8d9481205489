//! Holds requests back while a trainer changes an adapter.

use super::Scheduler;
use crate::{Failure, Pause, RequestId};

pub(super) struct Paused {
    mode: Pause,
    /// Requests after this one wait out of line.
    last_let_in: RequestId,
}

impl Scheduler {
    pub fn is_paused(&self) -> bool {
        self.paused.is_some()
    }

    /// Whether a pause has yet to take effect: a step is running, or a request is still to run to its end.
    pub fn is_pausing(&self) -> bool {
        let has_work = || !self.is_frozen() && self.sequences.keys().any(|&id| !self.is_held_back(id));
        self.is_paused() && (!self.in_flight.is_empty() || has_work())
    }

    pub(super) fn is_frozen(&self) -> bool {
        self.paused.as_ref().is_some_and(|paused| paused.mode == Pause::Keep)
    }

    pub(super) fn is_held_back(&self, id: RequestId) -> bool {
        self.paused.as_ref().is_some_and(|paused| id > paused.last_let_in)
    }

    /// A second pause changes the mode, and lets no more requests in.
    pub(super) fn pause(&mut self, mode: Pause) {
        let last_let_in = self.paused.as_ref().map_or(RequestId(self.requests_submitted), |it| it.last_let_in);
        self.paused = Some(Paused { mode, last_let_in });
        if mode == Pause::Abort {
            for id in self.live_requests(|id| id <= last_let_in) {
                self.fail(id, Failure::Aborted);
            }
        }
    }

    pub(super) fn resume(&mut self) {
        let Some(Paused { last_let_in, .. }) = self.paused.take() else { return };
        for id in self.live_requests(|id| id > last_let_in) {
            self.put_in_line(id);
        }
    }

    /// Oldest first.
    fn live_requests(&self, wanted: impl Fn(RequestId) -> bool) -> Vec<RequestId> {
        let mut ids: Vec<_> = self.sequences.keys().copied().filter(|&id| wanted(id)).collect();
        ids.sort_unstable();
        ids
    }
}
