//! Lets requests that arrive together share one prefill, on a model with windows or state.
//!
//! Such a prefill cannot be joined halfway, since the window or the state of that moment is gone by the next step. So
//! a request whose prefix a running one is still computing steps out of line until that part is cached.

use super::Scheduler;
use crate::RequestId;

/// What a waiting request has stepped out of line for.
pub(super) struct Leader {
    request: RequestId,
    position: u32,
}

impl Scheduler {
    /// Returns whether the request now follows a running one.
    pub(super) fn follow_leader(&mut self, id: RequestId) -> bool {
        if self.memory.layout().is_plain() || self.seats.values().all(|seat| seat.decoding) {
            return false;
        }
        let sequence = self.sequences.get_mut(&id).expect("a waiting request is live");
        sequence.look_up(&self.memory);
        let leaders = self.seats.iter_mut().filter(|(_, seat)| !seat.decoding).filter_map(|(&request, seat)| {
            let position = self.memory.shared_tokens(&sequence.matched, &seat.tables);
            (position > seat.position.max(sequence.matched.tokens)).then_some((position, request, seat))
        });
        let Some((position, request, seat)) = leaders.max_by_key(|&(position, ..)| position) else { return false };
        seat.tables.add_checkpoint(position);
        self.followers.insert(id, Leader { request, position });
        self.queues.set_location(sequence.queue, sequence.waiter(id), None);
        true
    }

    /// Puts back in line those whose leader has got far enough, or has stopped running.
    pub(super) fn wake_followers(&mut self) {
        self.followers.retain(|&id, leader| {
            let Some(sequence) = self.sequences.get(&id) else { return false };
            let follows = self.seats.get(&leader.request).is_some_and(|seat| seat.position < leader.position);
            if !follows {
                self.queues.set_location(sequence.queue, sequence.waiter(id), self.memory.location(sequence.handle()));
            }
            follows
        });
    }
}
