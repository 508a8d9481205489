//! Takes memory or a slot back from a running request, whose KV is computed again when it resumes.

use std::collections::BTreeMap;

use super::Scheduler;
use crate::queue::{Head, Move, QueueId};
use crate::sequence::Sequence;
use crate::{RequestId, TenantId};

/// A waiting request is starved by a tenant that runs this many times the requests that its own tenant had when it
/// arrived. Within a tenant, the same goes for queues.
///
/// So a light user gets in at once beside a flood, while peers that all have a backlog, or all run one request,
/// simply take turns. A request that was preempted is never starved, so one preemption cannot set off another.
const STARVING_RATIO: u32 = 2;

/// What the running requests of one queue, or of one tenant, hold.
#[derive(Default)]
struct Holding {
    requests: u32,
    pages: u32,
    newest: Option<RequestId>,
}

impl Scheduler {
    /// Reserves the blocks of each running request's smallest next chunk, oldest first. That is a stream whose next
    /// row begins a block, or a prompt whose window has run out of room.
    pub(super) fn grow_running(&mut self) {
        let grid = self.memory.layout().chunk_grid;
        let short = self.seats.iter().filter_map(|(&id, seat)| {
            let end = if seat.decoding {
                seat.position + 1
            } else {
                (seat.position + grid).min(self.sequences[&id].length())
            };
            (end > seat.tables.reserved_tokens()).then_some((id, end))
        });
        for (id, end) in short.collect::<Vec<_>>() {
            while self.seats.get_mut(&id).is_some_and(|seat| !self.memory.grow(&mut seat.tables, end)) {
                // A request that still holds a snapshot has not run yet, so it loses no work.
                let unstarted = self.seats.iter().rev().find(|(_, seat)| seat.tables.holds_snapshot());
                // With nobody to preempt, the room is held by an upload whose requests have left. It will end.
                let Some(victim) = unstarted.map(|(&id, _)| id).or_else(|| self.victim(|_| true)) else { return };
                self.preempt(victim);
            }
        }
    }

    /// The first starved request in line. Starvation within a tenant counts only for the tenant whose turn it is,
    /// that of `blocked`, or a tenant could pass all others by starving itself.
    pub(super) fn find_starved(&self, blocked: Head) -> Option<Head> {
        let in_turn = blocked.queue.tenant;
        let by_tenant = self.queues.tenants().map(|tenant| tenant.demand.running).max().filter(|&most| most > 1)?;
        let by_queue = self.queues.tenant(in_turn)?.queues().map(|queue| queue.members.demand().running).max()?;
        if by_queue < STARVING_RATIO && self.queues.tenants().len() == 1 {
            return None;
        }
        self.next_waiting(|head| {
            let Sequence { place, epoch, .. } = self.sequences[&head.request];
            let runs_fewer = || self.queues.tenant(head.queue.tenant).is_some_and(|own| own.demand.running < by_tenant);
            let is_sibling = head.queue.tenant == in_turn && head.priority <= blocked.priority;
            let by_sibling = is_sibling && STARVING_RATIO * place.in_queue <= by_queue;
            epoch == 0 && (by_sibling || (STARVING_RATIO * place.in_tenant <= by_tenant && runs_fewer()))
        })
    }

    /// Preempts for a starved request until it fits, and returns whether it does.
    pub(super) fn make_room_for(&mut self, head: Head) -> bool {
        let place = self.sequences[&head.request].place;
        while !self.fits(head.request, 0) {
            let victim = self.victim(|id| {
                let (queue, tenant) = self.queues.demand(id);
                if id.tenant == head.queue.tenant {
                    // A more urgent victim would take the room straight back.
                    let newest = self.queues.get(id).and_then(|queue| queue.members.running.last());
                    queue.running >= STARVING_RATIO * place.in_queue
                        && newest.is_some_and(|newest| self.sequences[newest].priority >= head.priority)
                } else {
                    tenant.running >= STARVING_RATIO * place.in_tenant
                        && tenant.running > self.queues.demand(head.queue).1.running
                }
            });
            let Some(victim) = victim else { return false };
            self.preempt(victim);
            // If the room still falls short, the victim must not be first in line to take it back.
            self.queues.put_behind(self.sequences[&victim].queue, head);
        }
        true
    }

    /// Among the queues that `may_lose`, takes the tenant with the largest share of slots or of pages, then its queue
    /// with the largest, then that queue's newest request. The oldest running request is never taken, so there is
    /// always progress.
    fn victim(&self, may_lose: impl Fn(QueueId) -> bool) -> Option<RequestId> {
        let mut queues = BTreeMap::<QueueId, Holding>::new();
        let mut tenants = BTreeMap::<TenantId, Holding>::new();
        for (&id, seat) in &self.seats {
            let queue = self.sequences[&id].queue;
            for holding in [queues.entry(queue).or_default(), tenants.entry(queue.tenant).or_default()] {
                holding.requests += 1;
                holding.pages += seat.tables.pages(self.memory.layout());
                holding.newest = Some(id);
            }
        }
        let (slots, pages) = (u64::from(self.config.slots), u64::from(self.memory.max_kv_pages()));
        let share = |holding: &Holding| match holding.requests {
            // A single request is within anyone's share. Among those, the newest has the least to lose.
            1 => 0,
            _ => (u64::from(holding.requests) * pages).max(u64::from(holding.pages) * slots),
        };
        let oldest = self.seats.keys().next().copied();
        let candidates = queues.iter().filter(|&(&id, holding)| holding.newest != oldest && may_lose(id));
        candidates.max_by_key(|(id, holding)| (share(&tenants[&id.tenant]), share(holding), holding.newest))?.1.newest
    }

    pub(super) fn preempt(&mut self, id: RequestId) {
        // One that had not run yet loses only its place.
        self.out.counters.preemptions += u64::from(self.seats[&id].last_step.is_some());
        let sequence = self.sequences.get_mut(&id).expect("a running request is live");
        sequence.epoch += 1;
        sequence.unreported = 0;
        sequence.pooled.clear();
        self.unseat(id, Move::Preempt);
    }
}
