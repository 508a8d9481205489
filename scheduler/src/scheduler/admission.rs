//! Gives waiting requests a slot and their memory, in fair order.

use std::mem;

use super::Scheduler;
use crate::RequestId;
use crate::layout::Pages;
use crate::memory::Need;
use crate::queue::{Head, Location, Move, Queue, QueueId};
use crate::sequence::Seat;

/// Admission leaves each running request room to grow by this much. `max_new_tokens` is often far above what is
/// generated, so reserving all of it would leave the pool half empty.
const HEADROOM_TOKENS: u32 = 128;
/// All the headroom together is at most this fraction of the pool. Beyond that, the occasional preemption costs
/// less than the smaller batch.
const HEADROOM_DIVISOR: u32 = 10;

impl Scheduler {
    /// A request that does not fit holds up those behind it, or a large one might wait for ever. Only a request that
    /// is starved or unserved passes it.
    pub(super) fn admit_waiting(&mut self) {
        self.wake_followers();
        if self.queues.tenants().all(|tenant| tenant.demand.waiting == 0) {
            return self.memory.forget_moves();
        }
        loop {
            self.stage_waiting();
            let Some(head) = self.next_waiting(|_| true) else { break };
            if self.follow_leader(head.request) {
                continue;
            }
            if self.fits_with_headroom(head.request) {
                self.seat(head.request);
                continue;
            }
            let starved = self.find_starved(head);
            if starved.is_some_and(|starved| self.follow_leader(starved.request)) {
                continue;
            }
            if let Some(starved) = starved.filter(|&starved| self.make_room_for(starved)) {
                self.seat(starved.request);
                self.last_starved = Some(starved.request);
            } else if let Some(unserved) = self.unserved_behind(head).filter(|&id| self.fits_with_headroom(id)) {
                self.seat(unserved);
            } else {
                break;
            }
        }
        let open = self.copy_shares();
        self.queues.drop_credit_of_stalled(|tenant, location| open.admits(tenant, location));
    }

    /// The first in line whose tenant runs nothing while that of `blocked` does. Within one tenant, the same goes
    /// for queues.
    fn unserved_behind(&self, blocked: Head) -> Option<RequestId> {
        let (queue, tenant) = self.queues.demand(blocked.queue);
        if tenant.running == 0 {
            return None;
        }
        let unserved = |head: &Head| {
            let (its_queue, its_tenant) = self.queues.demand(head.queue);
            let is_sibling = head.queue.tenant == blocked.queue.tenant && head.priority <= blocked.priority;
            its_tenant.running == 0 || (is_sibling && queue.running > 0 && its_queue.running == 0)
        };
        self.next_waiting(unserved).map(|head| head.request)
    }

    fn fits_with_headroom(&mut self, id: RequestId) -> bool {
        self.fits(id, 0) && self.fits(id, self.headroom(id))
    }

    /// Whether there is a slot for the request, and room for its adapter, its tokens and `headroom` more pages.
    pub(super) fn fits(&mut self, id: RequestId, headroom: u32) -> bool {
        if self.free_slots.is_empty() {
            return false;
        }
        let sequence = self.sequences.get_mut(&id).expect("a waiting request is live");
        let adapter_pages = sequence.handle().map_or(0, |adapter| self.memory.pages_to_pin(adapter));
        // A snapshot is held only until the first chunk, so the headroom can serve for it.
        let has_room = |Need { pages, snapshot_pages }| {
            let pages = Pages { kv: pages.kv + headroom, ..pages };
            self.memory.has_room_for(pages, adapter_pages + snapshot_pages.saturating_sub(headroom))
        };
        sequence.look_up(&self.memory);
        let need = self.memory.need(&sequence.matched, sequence.length());
        if has_room(need) || need.snapshot_pages == 0 {
            return has_room(need);
        }
        // Rather than wait for room to hold the snapshot, it goes without the hit.
        sequence.matched.tokens = 0;
        has_room(self.memory.need(&sequence.matched, sequence.length()))
    }

    /// The pages to leave spare when admitting this request.
    fn headroom(&self, id: RequestId) -> u32 {
        if self.seats.is_empty() {
            return 0;
        }
        let (layout, sequence) = (self.memory.layout(), &self.sequences[&id]);
        let own = layout.groups.iter().map(|&group| {
            let held = layout.blocks_reserved(group, 0, sequence.length());
            layout.growth(group, held, HEADROOM_TOKENS, sequence.final_rows())
        });
        let others = self.seats.values().flat_map(|seat| {
            seat.tables.held(layout).map(|(group, held)| layout.growth(group, held, HEADROOM_TOKENS, seat.final_rows))
        });
        own.chain(others).sum::<u32>().min(self.memory.max_kv_pages() / HEADROOM_DIVISOR)
    }

    /// Admits a request that [`Self::fits`] has just passed. Its queue pays now for the rows that it must prefill,
    /// so that one queue cannot take every slot before its first step.
    fn seat(&mut self, id: RequestId) {
        let sequence = self.sequences.get_mut(&id).expect("a waiting request is live");
        let matched = mem::take(&mut sequence.matched);
        self.queues.charge(sequence.queue, sequence.length() - matched.tokens);
        let (tables, position) = self.memory.reserve(sequence.prefix(), matched, sequence.length());
        let slot = self.free_slots.pop().expect("the request fits");
        let seat = Seat {
            slot,
            tables,
            position,
            last_step: None,
            decoding: false,
            verifying: false,
            final_rows: sequence.final_rows(),
        };

        let (queue, adapter) = (sequence.queue, sequence.handle());
        if let Some(adapter) =
            adapter.filter(|_| matches!(self.memory.location(adapter), Some(Location::Host | Location::Disk)))
        {
            self.count_copy(adapter, queue.tenant);
        }
        self.join_prefill(queue);
        self.seats.insert(id, seat);
        self.record_move(id, None, Move::Admit);
    }

    /// A queue or a tenant that had no prompt to run takes its turn behind those that the last step passed over.
    fn join_prefill(&mut self, id: QueueId) {
        let only_decodes = |queue: &Queue| queue.members.running.iter().rev().all(|id| self.seats[id].decoding);
        let turn_if = |joins| if joins { self.last_step_sent().saturating_sub(1) } else { 0 };
        let queue_joins = self.queues.get(id).is_some_and(only_decodes);
        let mut prefilling = self.seats.iter().rev().filter(|(_, seat)| !seat.decoding);
        let tenant_joins = queue_joins && prefilling.all(|(other, _)| self.sequences[other].queue.tenant != id.tenant);
        self.queues.take_prefill_turn(id, turn_if(queue_joins), turn_if(tenant_joins));
    }
}
