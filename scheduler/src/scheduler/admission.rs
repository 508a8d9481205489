//! Gives waiting requests a slot and their memory, in fair order.

use std::mem;

use super::Scheduler;
use crate::RequestId;
use crate::queue::{Head, Lane, Move, Queue, QueueId};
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
        if self.queues.tenants().all(|tenant| tenant.demand.waiting == 0) {
            return self.memory.forget_moves();
        }
        loop {
            self.stage_waiting();
            let Some(head) = self.next_waiting(|_| true) else { break };
            if self.fits_with_headroom(head.request) {
                self.seat(head.request);
            } else if let Some(starved) = self.make_room_for_starved(head) {
                self.seat(starved);
                self.last_starved = Some(starved);
            } else if let Some(unserved) = self.unserved_behind(head).filter(|&id| self.fits_with_headroom(id)) {
                self.seat(unserved);
            } else {
                break;
            }
        }
        let open = self.open_lanes();
        self.queues.drop_credit_of_stalled(|tenant, lane| open.admits(tenant, lane));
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
            let is_sibling = head.queue.tenant == blocked.queue.tenant;
            its_tenant.running == 0 || (is_sibling && queue.running > 0 && its_queue.running == 0)
        };
        self.next_waiting(unserved).map(|head| head.request)
    }

    fn fits_with_headroom(&mut self, id: RequestId) -> bool {
        self.fits(id, 0) && self.fits(id, self.headroom(id))
    }

    /// Whether there is a slot for the request, and room for its adapter, its tokens and `headroom` more blocks.
    pub(super) fn fits(&mut self, id: RequestId, headroom: u32) -> bool {
        if self.free_slots.is_empty() {
            return false;
        }
        let sequence = self.sequences.get_mut(&id).expect("a waiting request is live");
        let mut matched = mem::take(&mut sequence.matched);
        let blocks = self.memory.blocks_to_reserve(sequence.prefix(), sequence.length(), &mut matched);
        sequence.matched = matched;
        let adapter_pages = sequence.handle().map_or(0, |adapter| self.memory.pages_to_pin(adapter));
        self.memory.has_room_for(blocks + headroom, adapter_pages)
    }

    /// The blocks to leave spare when admitting this request.
    fn headroom(&self, id: RequestId) -> u32 {
        if self.seats.is_empty() {
            return 0;
        }
        let size = self.config.block_tokens;
        let sequence = &self.sequences[&id];
        let own = (sequence.max_tokens - 1).div_ceil(size) - sequence.length().div_ceil(size);
        let growth = self.seats.values().map(|seat| seat.final_blocks - seat.blocks.count()).chain([own]);
        let wanted: u32 = growth.map(|blocks| blocks.min(HEADROOM_TOKENS.div_ceil(size))).sum();
        wanted.min(self.memory.max_blocks(0) / HEADROOM_DIVISOR)
    }

    /// Admits a request that [`Self::fits`] has just passed. Its queue pays now for the rows that it must prefill,
    /// so that one queue cannot take every slot before its first step.
    fn seat(&mut self, id: RequestId) {
        let size = self.config.block_tokens;
        let sequence = self.sequences.get_mut(&id).expect("a waiting request is live");
        let matched = mem::take(&mut sequence.matched);
        self.queues.charge(sequence.queue, sequence.length() - matched.len() as u32 * size);
        let seat = Seat {
            slot: self.free_slots.pop().expect("the request fits"),
            blocks: self.memory.reserve_blocks(sequence.prefix(), sequence.length(), matched),
            blocks_sent: 0,
            position: 0,
            last_step: None,
            decoding: false,
            // The last token is sampled but never run, so it takes no KV.
            final_blocks: (sequence.max_tokens - 1).div_ceil(size),
        };

        let (queue, adapter) = (sequence.queue, sequence.handle());
        if let Some(adapter) = adapter.filter(|_| matches!(self.memory.lane(adapter), Some(Lane::Host | Lane::Disk))) {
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
