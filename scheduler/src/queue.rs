//! Fair queuing: one queue for each adapter, and one for the base model. The one served least goes next.
//!
//! Service is counted in tokens. A queue that had nobody waiting starts again no lower than a shared clock, so
//! neither idleness nor light use banks credit.

use std::collections::{BTreeMap, BTreeSet};

use crate::memory::Demand;
use crate::{AdapterHandle, RequestId, StepId};

/// `None` is the base model.
pub(crate) type QueueId = Option<AdapterHandle>;

/// Waiting queues are kept apart by where their adapter is, so that a limit on copies passes over many at once.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Lane {
    Device,
    Host,
    Disk,
}

impl Lane {
    pub const COUNT: usize = 3;
}

/// A queue's first waiting request, ordered by whose turn it is.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Head {
    pub service: u64,
    pub request: RequestId,
    pub queue: QueueId,
}

#[derive(Default)]
pub(crate) struct Queue {
    pub waiting: BTreeSet<RequestId>,
    pub running: BTreeSet<RequestId>,
    /// Those above, and those whose last token is in flight.
    pub live: u32,
    pub service: u64,
    pub lane: Option<Lane>,
    /// The last step that gave it prompt rows, or the one before its running requests began to want them.
    pub prefill_turn: StepId,
}

impl Queue {
    pub fn demand(&self) -> Demand {
        Demand { waiting: self.waiting.len() as u32, running: self.running.len() as u32, live: self.live }
    }

    fn head(&self, queue: QueueId) -> Option<(Lane, Head)> {
        Some((self.lane?, Head { service: self.service, request: *self.waiting.first()?, queue }))
    }
}

#[derive(Default)]
pub(crate) struct Queues {
    /// Only queues with live requests.
    queues: BTreeMap<QueueId, Queue>,
    lanes: [BTreeSet<Head>; Lane::COUNT],
    clock: u64,
    /// Tokens served that have not moved the clock yet.
    remainder: u64,
    most_service: u64,
}

impl Queues {
    pub fn get(&self, id: QueueId) -> Option<&Queue> {
        self.queues.get(&id)
    }

    pub fn iter(&self) -> impl Iterator<Item = &Queue> {
        self.queues.values()
    }

    pub fn first_in(&self, lane: Lane) -> Option<Head> {
        self.lanes[lane as usize].first().copied()
    }

    /// The head whose turn it is, among those in open lanes that `accept` takes.
    pub fn next(&self, open: [bool; Lane::COUNT], accept: impl Fn(&Head) -> bool) -> Option<Head> {
        let lanes = self.lanes.iter().zip(open).filter_map(|(lane, open)| open.then_some(lane));
        lanes.filter_map(|lane| lane.iter().copied().find(&accept)).min()
    }

    /// Every change to a queue passes through here, so that the lanes stay in order.
    pub fn update(&mut self, id: QueueId, change: impl FnOnce(&mut Queue)) -> Demand {
        let queue = self.queues.entry(id).or_default();
        let (before, was_waiting) = (queue.head(id), !queue.waiting.is_empty());
        change(queue);
        if !was_waiting && !queue.waiting.is_empty() {
            // When nobody waits, nobody is owed anything.
            let least = self.lanes.iter().filter_map(BTreeSet::first).map(|head| head.service).min();
            self.clock = self.clock.max(least.unwrap_or(self.most_service));
            queue.service = queue.service.max(self.clock);
        }
        self.most_service = self.most_service.max(queue.service);
        let (after, demand) = (queue.head(id), queue.demand());
        if before != after {
            if let Some((lane, head)) = before {
                self.lanes[lane as usize].remove(&head);
            }
            if let Some((lane, head)) = after {
                self.lanes[lane as usize].insert(head);
            }
        }
        if demand.live == 0 {
            self.queues.remove(&id);
        }
        demand
    }

    /// The clock keeps pace with an equal share of the service. Otherwise an endless line of newcomers would hold
    /// it still, and all go ahead of any queue that had been served once.
    pub fn charge(&mut self, id: QueueId, tokens: u32) {
        self.update(id, |queue| queue.service += u64::from(tokens));
        let (served, queues) = (self.remainder + u64::from(tokens), self.queues.len() as u64);
        self.clock += served / queues;
        self.remainder = served % queues;
    }
}
