//! The scheduler's entry points, and the moves that a request makes between states.
//!
//! A live request is *waiting* in its queue, *running* in a seat, or neither once its last step has been sent.

mod admission;
mod batch;
mod budget;
mod events;
mod preemption;
mod submission;

use std::collections::{BTreeMap, HashMap, VecDeque};

use crate::memory::Memory;
use crate::outbox::Outbox;
use crate::queue::{Queue, Queues};
use crate::sequence::{Seat, Sequence};
use crate::{Action, AdapterStatus, Config, Counters, Failure, Gauges, RequestId, Slot, StepId, Tier};

/// One step runs while the next is queued behind it, so the device never waits for the host.
const MAX_STEPS_IN_FLIGHT: usize = 2;

struct StepInFlight {
    id: StepId,
    /// The request and epoch of each sampled chunk.
    samples: Vec<(RequestId, u32)>,
    /// The request and number of rows of each scoring.
    scorings: Vec<(RequestId, usize)>,
}

pub struct Scheduler {
    config: Config,
    sequences: HashMap<RequestId, Sequence>,
    /// Oldest first.
    seats: BTreeMap<RequestId, Seat>,
    free_slots: Vec<Slot>,
    queues: Queues,
    memory: Memory,
    in_flight: VecDeque<StepInFlight>,
    out: Outbox,
    requests_submitted: u64,
    waiting: u32,
    /// The last request that was admitted because it was starved.
    last_starved: Option<RequestId>,
    /// Whether anything has happened since the last plan.
    stale: bool,
}

impl Scheduler {
    /// # Panics
    ///
    /// If `block_tokens`, `slots`, `max_step_tokens` or `max_step_generated_tokens` is zero.
    pub fn new(mut config: Config) -> Self {
        // Every running request must have a row in every step.
        config.slots = config.slots.min(config.max_step_tokens).min(config.max_step_generated_tokens);
        assert!(config.block_tokens > 0 && config.slots > 0, "no request could ever run under {config:?}");
        Self {
            sequences: HashMap::new(),
            seats: BTreeMap::new(),
            free_slots: (0..config.slots).rev().collect(),
            queues: Queues::default(),
            memory: Memory::new(&config),
            in_flight: VecDeque::new(),
            out: Outbox::new(config.report_freed_pages),
            requests_submitted: 0,
            waiting: 0,
            last_starved: None,
            stale: false,
            config,
        }
    }

    /// The driver's next job, or `None` until something else is submitted or handled.
    pub fn poll_action(&mut self) -> Option<Action> {
        loop {
            match self.out.pop() {
                // A request submitted since has made these untrue.
                Some(Action::AdapterUnused(adapter)) if self.memory.in_use(adapter) => {}
                Some(Action::AdapterForgotten(adapter)) if self.memory.knows(adapter) => {}
                Some(action) => return Some(action),
                None if self.stale => self.stale = self.plan(),
                None => return None,
            }
        }
    }

    pub fn counters(&self) -> Counters {
        self.out.counters
    }

    pub fn gauges(&self) -> Gauges {
        Gauges { waiting: self.waiting, running: self.sequences.len() as u32 - self.waiting, ..self.memory.gauges() }
    }

    /// Every adapter that is in use or in a tier, in order of handle.
    pub fn adapters(&self) -> Vec<AdapterStatus> {
        self.memory.statuses()
    }

    /// Starts what can start now. Returns whether that included a step, after which there may be more to do.
    fn plan(&mut self) -> bool {
        let room_for_step = self.in_flight.len() < MAX_STEPS_IN_FLIGHT;
        if room_for_step {
            self.grow_streams();
        }
        self.admit_waiting();
        self.memory.start_uploads(&mut self.out);
        room_for_step && !self.holds_step_for_starved() && self.send_step()
    }

    /// A flood that fills the pool pushes other adapters out to the host. The upload back is usually over before
    /// the running step is, so the next step waits for it rather than go without the starved request.
    fn holds_step_for_starved(&self) -> bool {
        let adapter = self.last_starved.and_then(|id| self.sequences.get(&id)?.queue());
        !self.in_flight.is_empty()
            && adapter.is_some_and(|id| self.memory.is_copying(id, Tier::Device) && self.memory.tier(id).is_some())
    }

    /// Steps are numbered from 1.
    fn last_step_sent(&self) -> StepId {
        self.out.counters.steps
    }

    /// Changes a request's queue, and tells memory what its adapter is now wanted for.
    fn update_queue(&mut self, id: RequestId, last_step: Option<StepId>, change: impl FnOnce(&mut Queue)) {
        let sequence = &self.sequences[&id];
        let before = self.queues.get(sequence.queue()).map_or(0, |queue| queue.demand().waiting);
        let demand = self.queues.update(sequence.queue(), change);
        self.waiting = self.waiting + demand.waiting - before;
        if let Some(adapter) = sequence.adapter {
            self.memory.set_demand(adapter, demand, last_step.unwrap_or(0), &mut self.out);
        }
        let lane = self.memory.lane(sequence.queue());
        self.queues.update(sequence.queue(), |queue| queue.lane = lane);
    }

    /// Gives up a request's slot and KV, if it has any. The slot is free at once, because steps run in order.
    fn unseat(&mut self, id: RequestId, change: impl FnOnce(&mut Queue)) {
        let mut last_step = None;
        if let Some(seat) = self.seats.remove(&id) {
            last_step = seat.last_step;
            self.free_slots.push(seat.slot);
            self.memory.release_blocks(seat.blocks, last_step.unwrap_or(0), &mut self.out);
        }
        self.update_queue(id, last_step, |queue| {
            queue.running.remove(&id);
            change(queue);
        });
    }

    /// Forgets a live request, in whatever state.
    fn end(&mut self, id: RequestId) {
        self.unseat(id, |queue| {
            queue.waiting.remove(&id);
            queue.live -= 1;
        });
        self.sequences.remove(&id);
    }

    fn fail(&mut self, request: RequestId, failure: Failure) {
        self.out.push(Action::Failed { request, failure });
        self.end(request);
    }
}
