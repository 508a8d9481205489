//! Builds a step: a row for every stream, then either drafts, or chunks of prompts and of KV to recompute.

use super::budget::Budget;
use super::{Sample, Scheduler, StepInFlight};
use crate::queue::Move;
use crate::{Action, RequestId, Snapshot, Step};

#[derive(Default)]
struct Batch {
    step: Step,
    owed: StepInFlight,
    /// The checkpoints that its chunks pass.
    snapshots: Vec<(RequestId, u32)>,
    /// Requests for which this is the last step.
    finishing: Vec<RequestId>,
}

impl Scheduler {
    /// Returns whether there was anything to run.
    pub(super) fn send_step(&mut self, lockstep: bool) -> bool {
        let id = self.last_step_sent() + 1;
        let mut batch = Batch { step: Step { id, ..Step::default() }, ..Batch::default() };
        let mut budget = Budget::new(&self.config);
        let (mut streams, mut prefills) = (Vec::new(), Vec::new());
        for (&request, seat) in &self.seats {
            // One that has just grown long starts over once that token is reported.
            if !seat.decoding {
                prefills.push(request);
            } else if !seat.verifying && !self.sequences[&request].has_just_grown_long() {
                streams.push(request);
            }
        }
        let prefills = self.in_prefill_order(prefills);
        self.add_streams(&streams, prefills.is_empty(), lockstep, &mut budget, &mut batch);
        for request in prefills {
            self.add_prefill(request, &mut budget, &mut batch);
            // If shorter prompts went ahead, they would become streams, and this one might never find enough rows.
            if budget.is_below_grid() {
                break;
            }
        }
        self.slide_windows();
        if batch.step.chunk_slots.is_empty() {
            return false;
        }

        batch.step.look_ahead = self.look_ahead(batch.step.chunk_slots.len());
        if batch.step.chunk_drafts.iter().all(|&drafts| drafts == 0) {
            batch.step.chunk_drafts.clear();
        }
        // Snapshots come last, so that they take no page that a chunk could have used.
        for (request, position) in batch.snapshots {
            let seat = &self.seats[&request];
            let pages = self.memory.take_snapshot(&seat.tables, position, id, &mut self.out);
            batch.step.snapshots.extend(pages.map(|pages| Snapshot { slot: seat.slot, position, pages }));
        }
        self.out.counters.steps = id;
        self.out.push(Action::Step(batch.step));
        self.in_flight.push_back(StepInFlight { id, ..batch.owed });
        for request in batch.finishing {
            self.unseat(request, Move::Vacate);
        }
        true
    }

    /// It waits until every chunk is in, since the step still reads what the windows leave behind.
    pub(super) fn slide_windows(&mut self) {
        if !self.memory.layout().has_window() {
            return;
        }
        for (id, seat) in &mut self.seats {
            let (length, last_step) = (self.sequences[id].length().min(seat.final_rows), seat.last_step.unwrap_or(0));
            self.memory.slide(&mut seat.tables, seat.position, length, last_step, &mut self.out);
        }
    }

    /// Tenants take turns at the budget, and so do a tenant's queues, so a flood's backlog of prompts costs others
    /// one step at most. Within a queue the oldest goes first. Requests whose adapter is on its way are left out.
    fn in_prefill_order(&self, mut requests: Vec<RequestId>) -> Vec<RequestId> {
        requests.retain(|id| self.memory.is_on_device(self.sequences[id].handle()));
        requests.sort_by_cached_key(|id| {
            let queue = self.sequences[id].queue;
            let of_tenant = self.queues.tenant(queue.tenant).map(|tenant| tenant.prefill_turn);
            (of_tenant, self.queues.get(queue).map(|queue| queue.prefill_turn), *id)
        });
        requests
    }

    /// Drafts only fill rows that cost little. A step with prompts has none, since it is bound by arithmetic.
    fn add_streams(
        &mut self,
        streams: &[RequestId],
        may_draft: bool,
        lockstep: bool,
        budget: &mut Budget,
        batch: &mut Batch,
    ) {
        streams.iter().for_each(|id| budget.spend_on_stream(&self.sequences[id]));
        // With recurrent state, the drafts that were last accepted come first. If they do not fit, they go on as a replay.
        let rows_of = |id| 1 + budget.take_generated_rows(self.sequences[id].length() - 1 - self.seats[id].position);
        let rows: Vec<_> = streams.iter().map(rows_of).collect();
        let drafts = self.choose_drafts(streams, if may_draft { budget.generated_rows() } else { 0 }, lockstep);
        for ((&id, rows), draft) in streams.iter().zip(rows).zip(drafts) {
            let rows = self.add_chunk(id, rows, &draft, batch);
            if rows > 0 {
                self.queues.charge(self.sequences[&id].queue, rows);
            }
        }
    }

    fn add_prefill(&mut self, id: RequestId, budget: &mut Budget, batch: &mut Batch) {
        let step = batch.step.id;
        let seat = self.seats.get_mut(&id).expect("the request is running");
        if !self.memory.skip_computed(&seat.tables, &mut seat.position, step) {
            return;
        }
        let (sequence, start) = (&self.sequences[&id], seat.position);
        let allowed = start + budget.allowance(&self.costs, sequence, start);
        let mut end = self.memory.layout().chunk_end(allowed, sequence.prompt_tokens);
        if end <= start {
            return;
        }
        // A chunk can take one snapshot, so it stops at the first of two.
        let due: Vec<_> = self.memory.snapshots_due(&seat.tables, start, end).take(2).collect();
        if let [first, _] = due[..] {
            end = first;
        }
        let rows = self.add_chunk(id, end - start, &[], batch);
        batch.snapshots.extend(due.first().filter(|&&place| place <= start + rows).map(|&place| (id, place)));
        if rows > 0 {
            let sequence = &self.sequences[&id];
            budget.spend_on_prefill(&self.costs, sequence, start, rows);
            self.queues.take_prefill_turn(sequence.queue, step, step);
        }
    }

    /// Adds up to `rows` rows of a request, and then its drafts, and returns how many rows that makes. It is fewer when
    /// pages are short for the moment.
    fn add_chunk(&mut self, id: RequestId, rows: u32, draft: &[u32], batch: &mut Batch) -> u32 {
        let seat = self.seats.get_mut(&id).expect("the request is running");
        let sequence = self.sequences.get_mut(&id).expect("a running request is live");
        let (step, start) = (&mut batch.step, seat.position);

        let paged = self.memory.take_pages(&mut seat.tables, start + rows + draft.len() as u32, &mut self.out);
        let end = self.memory.layout().chunk_end(paged.min(start + rows), sequence.prompt_tokens);
        if end <= start {
            return 0;
        }
        let drafts = paged.saturating_sub(start + rows);

        if !sequence.has_started() {
            self.out.push(Action::Started { request: id, cached_tokens: start });
        }
        if seat.last_step.is_none() {
            step.admissions.push(sequence.admission(id, seat.slot));
        }
        self.memory.send_chunk(&mut seat.tables, seat.slot, start..end + drafts, step, &mut self.out);
        let samples = end == sequence.length() && sequence.generates();
        step.chunk_slots.push(seat.slot);
        step.chunk_starts.push(start);
        step.chunk_lengths.push(end + drafts - start);
        step.chunk_samples.push(samples);
        step.chunk_drafts.push(drafts);
        let token = |position| sequence.tokens.get(position as usize).map_or(Step::LAST_SAMPLED, |&token| token as i32);
        step.tokens.extend((start..end).map(token).chain(draft[..drafts as usize].iter().map(|&token| token as i32)));
        if let Some(scoring) = sequence.take_scoring(seat.slot, end) {
            batch.owed.scorings.push((id, scoring.targets.len()));
            step.scorings.push(scoring);
        }
        if sequence.pooled_from.is_some_and(|first| first < end) {
            batch.owed.pooled.push((id, sequence.epoch));
            step.pooled_slots.push(seat.slot);
        }

        self.out.counters.prefix_hit_tokens += u64::from(start.saturating_sub(sequence.reached));
        self.out.counters.recomputed_tokens += u64::from(end.min(sequence.reached).saturating_sub(start));
        sequence.reached = sequence.reached.max(end);
        seat.position = end;
        seat.last_step = Some(step.id);
        (seat.decoding, seat.verifying) = (samples, drafts > 0);
        if samples {
            sequence.unreported += 1;
            batch.owed.samples.push(Sample { request: id, epoch: sequence.epoch, drafts });
            if sequence.length() == sequence.max_tokens {
                batch.finishing.push(id);
            }
        } else if end == sequence.length() {
            batch.owed.read.push(id);
            batch.finishing.push(id);
        }
        end + drafts - start
    }
}
