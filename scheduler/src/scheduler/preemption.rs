//! Takes memory or a slot back from a running request, whose KV is computed again when it resumes.

use std::collections::BTreeMap;

use super::Scheduler;
use crate::queue::{Head, Move, QueueId};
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
    blocks: u32,
    newest: Option<RequestId>,
}

impl Scheduler {
    /// Reserves a block for each stream whose next row begins one, oldest first.
    pub(super) fn grow_streams(&mut self) {
        let size = self.config.block_tokens;
        let full = self.seats.iter().filter(|(_, seat)| seat.decoding && seat.position == seat.blocks.count() * size);
        for id in full.map(|(&id, _)| id).collect::<Vec<_>>() {
            while let Some(seat) = self.seats.get_mut(&id) {
                if self.memory.has_room_for(1, 0) {
                    self.memory.reserve_next_block(&mut seat.blocks);
                    break;
                }
                // With nobody to preempt, the room is held by an upload whose requests have left. It will end.
                let Some(victim) = self.victim(|_| true) else { return };
                self.preempt(victim);
            }
        }
    }

    /// Finds a starved request, and preempts for it until it fits. Starvation within a tenant counts only for the
    /// tenant whose turn it is, that of `blocked`, or a tenant could pass all others by starving itself.
    pub(super) fn make_room_for_starved(&mut self, blocked: Head) -> Option<RequestId> {
        let in_turn = blocked.queue.tenant;
        let by_tenant = self.queues.tenants().map(|tenant| tenant.demand.running).max().filter(|&most| most > 1)?;
        let running = |id| self.queues.demand(self.sequences[id].queue).0.running;
        let of_tenant_in_turn = self.seats.keys().filter(|id| self.sequences[id].queue.tenant == in_turn);
        let by_queue = of_tenant_in_turn.map(running).max().unwrap_or(0);
        let head = self.next_waiting(|head| {
            let sequence = &self.sequences[&head.request];
            let own_running = self.queues.demand(head.queue).1.running;
            let by_another = own_running < by_tenant && STARVING_RATIO * sequence.place.in_tenant <= by_tenant;
            let by_sibling = head.queue.tenant == in_turn && STARVING_RATIO * sequence.place.in_queue <= by_queue;
            sequence.epoch == 0 && (by_another || by_sibling)
        })?;

        let place = self.sequences[&head.request].place;
        while !self.fits(head.request, 0) {
            let victim = self.victim(|id| {
                let (queue, tenant) = self.queues.demand(id);
                if id.tenant == head.queue.tenant {
                    queue.running >= STARVING_RATIO * place.in_queue
                } else {
                    tenant.running >= STARVING_RATIO * place.in_tenant
                        && tenant.running > self.queues.demand(head.queue).1.running
                }
            })?;
            self.preempt(victim);
            // If the room still falls short, the victim must not be first in line to take it back.
            self.queues.put_behind(self.sequences[&victim].queue, head);
        }
        Some(head.request)
    }

    /// Among the queues that `may_lose`, takes the tenant with the largest share of slots or of KV, then its queue
    /// with the largest, then that queue's newest request. The oldest running request is never taken, so there is
    /// always progress.
    fn victim(&self, may_lose: impl Fn(QueueId) -> bool) -> Option<RequestId> {
        let mut queues = BTreeMap::<QueueId, Holding>::new();
        let mut tenants = BTreeMap::<TenantId, Holding>::new();
        for (&id, seat) in &self.seats {
            let queue = self.sequences[&id].queue;
            for holding in [queues.entry(queue).or_default(), tenants.entry(queue.tenant).or_default()] {
                holding.requests += 1;
                holding.blocks += seat.blocks.count();
                holding.newest = Some(id);
            }
        }
        let (slots, blocks) = (u64::from(self.config.slots), u64::from(self.memory.max_blocks(0)));
        let share = |holding: &Holding| match holding.requests {
            // A single request is within anyone's share. Among those, the newest has the least to lose.
            1 => 0,
            _ => (u64::from(holding.requests) * blocks).max(u64::from(holding.blocks) * slots),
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
        self.unseat(id, Move::Preempt);
    }
}
