//! The scheduler's entry points, and the moves that a request makes between states.
//!
//! A live request is *waiting* in its queue, *running* in a seat, or neither once its last step has been sent.

mod admission;
mod batch;
mod budget;
mod events;
mod following;
mod loading;
mod pausing;
mod preemption;
mod speculation;
mod submission;

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::hash::{BuildHasherDefault, Hasher};

use self::following::Leader;
use self::pausing::Paused;
use crate::drafts::Histories;
use crate::memory::Memory;
use crate::outbox::Outbox;
use crate::queue::{Members, Move, Queues};
use crate::sequence::{Seat, Sequence};
use crate::{
    Action, AdapterHandle, AdapterStatus, CacheGroup, Config, Costs, Counters, Failure, Gauges, RequestId, Slot,
    StepId, TenantId, Tier,
};

/// One step runs while the next is queued behind it, so the device never waits for the host.
const MAX_STEPS_IN_FLIGHT: usize = 2;

/// Whom the parts of a step's result are for.
#[derive(Default)]
struct StepInFlight {
    id: StepId,
    samples: Vec<Sample>,
    /// The request and number of rows of each scoring.
    scorings: Vec<(RequestId, usize)>,
    /// The request and epoch of each pooled chunk.
    pooled: Vec<(RequestId, u32)>,
    /// The requests that sample nothing, and whose prompt it ends.
    read: Vec<RequestId>,
}

/// A chunk that samples.
struct Sample {
    request: RequestId,
    epoch: u32,
    drafts: u32,
}

/// Every row of a step looks its request up several times. Request ids are our own, so they need no keyed hash.
#[derive(Default)]
struct IdHasher(u64);

impl Hasher for IdHasher {
    fn write(&mut self, bytes: &[u8]) {
        bytes.iter().for_each(|&byte| self.write_u64(byte.into()));
    }

    fn write_u64(&mut self, id: u64) {
        self.0 = (self.0 ^ id).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    }

    fn finish(&self) -> u64 {
        self.0
    }
}

pub struct Scheduler {
    config: Config,
    costs: Costs,
    sequences: HashMap<RequestId, Sequence, BuildHasherDefault<IdHasher>>,
    /// Oldest first.
    seats: BTreeMap<RequestId, Seat>,
    free_slots: Vec<Slot>,
    queues: Queues,
    /// The live requests of each adapter, whatever their queues.
    users: BTreeMap<AdapterHandle, Members>,
    /// For whom each adapter is being copied. Copies that have ended may linger.
    copies: Vec<(AdapterHandle, TenantId)>,
    followers: BTreeMap<RequestId, Leader>,
    memory: Memory,
    histories: Histories,
    in_flight: VecDeque<StepInFlight>,
    out: Outbox,
    requests_submitted: u64,
    /// The last request that was admitted because it was starved.
    last_starved: Option<RequestId>,
    paused: Option<Paused>,
    /// Whether anything has happened since the last plan.
    stale: bool,
}

impl Scheduler {
    /// # Panics
    ///
    /// If `block_tokens`, `slots`, `max_step_tokens` or `max_step_generated_tokens` is zero, if there is no cache
    /// group or an empty one, or if a step is shorter than `chunk_grid`.
    pub fn new(mut config: Config) -> Self {
        // Every running request must have a row in every step.
        config.slots = config.slots.min(config.max_step_tokens).min(config.max_step_generated_tokens);
        let is_empty = |group: &CacheGroup| group.pages() == 0 || matches!(group, CacheGroup::Window { window: 0, .. });
        let has_cache =
            config.block_tokens > 0 && !config.cache_groups.is_empty() && !config.cache_groups.iter().any(is_empty);
        let has_steps = config.slots > 0 && config.max_step_tokens >= config.chunk_grid;
        assert!(has_cache && has_steps, "no request could ever run under {config:?}");
        Self {
            sequences: HashMap::default(),
            seats: BTreeMap::new(),
            free_slots: (0..config.slots).rev().collect(),
            queues: Queues::default(),
            users: BTreeMap::new(),
            copies: Vec::new(),
            followers: BTreeMap::new(),
            costs: Costs::new(&config),
            memory: Memory::new(&config),
            histories: Histories::default(),
            in_flight: VecDeque::new(),
            out: Outbox::new(config.report_freed_pages),
            requests_submitted: 0,
            last_starved: None,
            paused: None,
            stale: false,
            config,
        }
    }

    /// The driver's next job, or `None` until something else is submitted or handled.
    pub fn poll_action(&mut self) -> Option<Action> {
        loop {
            match self.out.pop() {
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
        let waiting = self.queues.tenants().map(|tenant| tenant.demand.waiting).sum();
        let (gauges, layout) = (self.memory.gauges(), self.memory.layout());
        let kv_tokens = if layout.is_plain() {
            layout.capacity_tokens(gauges.kv_pages, 1)
        } else {
            self.seats.values().map(|seat| u64::from(seat.tables.reserved_tokens().min(seat.final_rows))).sum()
        };
        Gauges { waiting, running: self.sequences.len() as u32 - waiting, kv_tokens, ..gauges }
    }

    /// Every adapter that is in use or in a tier, in order of handle.
    pub fn adapters(&self) -> Vec<AdapterStatus> {
        self.memory.statuses()
    }

    /// Starts what can start now. Returns whether that included a step, after which there may be more to do.
    fn plan(&mut self) -> bool {
        let room_for_step = self.in_flight.len() < MAX_STEPS_IN_FLIGHT && !self.is_frozen();
        if room_for_step {
            self.grow_running();
        }
        self.admit_waiting();
        self.memory.start_uploads(&mut self.out);
        if !room_for_step || self.holds_step_for_starved() {
            return false;
        }
        let lockstep = self.is_in_lockstep();
        (!lockstep || self.in_flight.is_empty()) && self.send_step(lockstep)
    }

    /// A flood that fills the pool pushes other adapters out to the host. The upload back is usually over before
    /// the running step is, so the next step waits for it rather than go without the starved request.
    fn holds_step_for_starved(&self) -> bool {
        let adapter = self.last_starved.and_then(|id| self.sequences.get(&id)?.handle());
        !self.in_flight.is_empty()
            && adapter.is_some_and(|id| self.memory.is_copying(id, Tier::Device) && self.memory.tier(id).is_some())
    }

    /// Steps are numbered from 1.
    fn last_step_sent(&self) -> StepId {
        self.out.counters.steps
    }

    /// Moves a request in its queue, and tells memory what its adapter is now wanted for.
    fn record_move(&mut self, id: RequestId, last_step: Option<StepId>, change: Move) {
        let sequence = &self.sequences[&id];
        self.queues.apply(sequence.queue, sequence.waiter(id), change);
        if let Some(adapter) = sequence.adapter {
            let users = self.users.entry(adapter.handle).or_default();
            users.apply(id, change);
            self.memory.set_demand(adapter, users.demand(), last_step.unwrap_or(0), &mut self.out);
            if users.live == 0 {
                self.users.remove(&adapter.handle);
            }
        }
        if matches!(change, Move::Submit | Move::Preempt) {
            self.put_in_line(id);
        }
    }

    /// Puts a waiting request in line at its adapter's location, unless a pause holds it back.
    fn put_in_line(&mut self, id: RequestId) {
        let sequence = &self.sequences[&id];
        let location = self.memory.location(sequence.handle()).filter(|_| !self.is_held_back(id));
        self.queues.set_location(sequence.queue, sequence.waiter(id), location);
    }

    /// Gives up a request's slot and KV, if it has any. The slot is free at once, because steps run in order.
    fn unseat(&mut self, id: RequestId, change: Move) {
        let mut last_step = None;
        if let Some(seat) = self.seats.remove(&id) {
            last_step = seat.last_step;
            self.free_slots.push(seat.slot);
            self.memory.release(seat.tables, last_step.unwrap_or(0), &mut self.out);
        }
        self.record_move(id, last_step, change);
    }

    /// Forgets a live request, in whatever state.
    fn end(&mut self, id: RequestId) {
        self.unseat(id, Move::End);
        self.sequences.remove(&id).expect("the request is live").add_to(&mut self.histories);
    }

    fn fail(&mut self, request: RequestId, failure: Failure) {
        self.out.push(Action::Failed { request, failure });
        self.end(request);
    }
}
