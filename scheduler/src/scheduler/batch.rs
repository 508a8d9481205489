//! Builds a step: a row for every stream, then chunks of prompts, or of KV to recompute, up to the budget.

use super::budget::Budget;
use super::{Scheduler, StepInFlight};
use crate::queue::{Lane, Move};
use crate::{Action, RequestId, Step};

#[derive(Default)]
struct Batch {
    step: Step,
    samples: Vec<(RequestId, u32)>,
    scorings: Vec<(RequestId, usize)>,
    /// Requests whose last token this step samples.
    finishing: Vec<RequestId>,
}

impl Scheduler {
    /// Returns whether there was anything to run.
    pub(super) fn send_step(&mut self) -> bool {
        let id = self.last_step_sent() + 1;
        let mut batch = Batch { step: Step { id, ..Step::default() }, ..Batch::default() };
        let mut budget = Budget::new(&self.config);
        let (streams, prefills): (Vec<_>, Vec<_>) = self.seats.keys().partition(|&id| self.seats[id].decoding);
        for request in streams {
            self.add_stream(request, &mut budget, &mut batch);
        }
        for request in self.in_prefill_order(prefills) {
            self.add_prefill(request, &mut budget, &mut batch);
        }
        if batch.step.chunk_slots.is_empty() {
            return false;
        }

        self.out.counters.steps = id;
        self.out.push(Action::Step(batch.step));
        self.in_flight.push_back(StepInFlight { id, samples: batch.samples, scorings: batch.scorings });
        for request in batch.finishing {
            self.unseat(request, Move::Vacate);
        }
        true
    }

    /// Tenants take turns at the budget, and so do a tenant's queues, so a flood's backlog of prompts costs others
    /// one step at most. Within a queue the oldest goes first. Requests whose adapter is on its way are left out.
    fn in_prefill_order(&self, mut requests: Vec<RequestId>) -> Vec<RequestId> {
        requests.retain(|id| self.memory.lane(self.sequences[id].handle()) == Some(Lane::Device));
        requests.sort_by_cached_key(|id| {
            let queue = self.sequences[id].queue;
            let of_tenant = self.queues.tenant(queue.tenant).map(|tenant| tenant.prefill_turn);
            (of_tenant, self.queues.get(queue).map(|queue| queue.prefill_turn), *id)
        });
        requests
    }

    fn add_stream(&mut self, id: RequestId, budget: &mut Budget, batch: &mut Batch) {
        let sequence = &self.sequences[&id];
        if sequence.has_just_grown_long() {
            return; // it starts over once that token is reported
        }
        budget.spend_on_stream(sequence);
        let queue = sequence.queue;
        if self.add_chunk(id, 1, batch) > 0 {
            self.queues.charge(queue, 1);
        }
    }

    fn add_prefill(&mut self, id: RequestId, budget: &mut Budget, batch: &mut Batch) {
        let step = batch.step.id;
        let seat = self.seats.get_mut(&id).expect("the request is running");
        if !self.memory.skip_computed(&seat.blocks, &mut seat.position, step) {
            return;
        }
        let start = seat.position;
        let rows = match budget.allowance(&self.sequences[&id], start) {
            0 => return,
            allowance => self.add_chunk(id, allowance, batch),
        };
        if rows > 0 {
            let sequence = &self.sequences[&id];
            budget.spend_on_prefill(sequence, start, rows);
            self.queues.take_prefill_turn(sequence.queue, step, step);
        }
    }

    /// Adds up to `rows` rows of a request, and returns how many. It is fewer when the pages reserved for them are
    /// still named by a step in flight.
    fn add_chunk(&mut self, id: RequestId, rows: u32, batch: &mut Batch) -> u32 {
        let size = self.config.block_tokens;
        let seat = self.seats.get_mut(&id).expect("the request is running");
        let sequence = self.sequences.get_mut(&id).expect("a running request is live");
        let (step, start) = (&mut batch.step, seat.position);

        let wanted = seat.blocks_sent..(start + rows).div_ceil(size).min(seat.blocks.count());
        let pages: Vec<_> =
            wanted.map_while(|index| self.memory.page(&mut seat.blocks, index, &mut self.out)).collect();
        let end = (start + rows).min((seat.blocks_sent + pages.len() as u32) * size);
        if end <= start {
            return 0;
        }

        if !sequence.has_started() {
            self.out.push(Action::Started { request: id, cached_tokens: start });
        }
        if seat.last_step.is_none() {
            step.admissions.push(sequence.admission(seat.slot));
        }
        for page in pages {
            step.block_slots.push(seat.slot);
            step.block_indices.push(seat.blocks_sent);
            step.block_pages.push(page);
            seat.blocks_sent += 1;
        }
        let samples = end == sequence.length();
        step.chunk_slots.push(seat.slot);
        step.chunk_starts.push(start);
        step.chunk_lengths.push(end - start);
        step.chunk_samples.push(samples);
        let token = |position| sequence.tokens.get(position as usize).map_or(Step::LAST_SAMPLED, |&token| token as i32);
        step.tokens.extend((start..end).map(token));
        if let Some(scoring) = sequence.take_scoring(seat.slot, end) {
            batch.scorings.push((id, scoring.targets.len()));
            step.scorings.push(scoring);
        }

        self.memory.mark_computed(&seat.blocks, start..end, step.id);
        self.out.counters.prefix_hit_tokens += u64::from(start.saturating_sub(sequence.reached));
        self.out.counters.recomputed_tokens += u64::from(end.min(sequence.reached).saturating_sub(start));
        sequence.reached = sequence.reached.max(end);
        seat.position = end;
        seat.last_step = Some(step.id);
        seat.decoding = samples;
        if samples {
            sequence.unreported += 1;
            batch.samples.push((id, sequence.epoch));
            if sequence.length() == sequence.max_tokens {
                batch.finishing.push(id);
            }
        }
        end - start
    }
}
