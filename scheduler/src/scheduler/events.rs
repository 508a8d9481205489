//! Records what the shard and the clients report.

use std::collections::HashMap;

use super::{Sample, Scheduler};
use crate::drafts::Histories;
use crate::{Action, AdapterHandle, CopyError, Drafts, Event, Failure, RequestId, Scored, StepId, Tier};

impl Scheduler {
    /// Records a fact: a step finished, a copy finished, a client left.
    ///
    /// # Panics
    ///
    /// If a result matches no command in flight. The shard's memory is then unknown, so no answer could be trusted.
    pub fn handle(&mut self, event: Event) {
        match event {
            Event::StepFinished { id, entries, pooled, accepted, forced } => {
                self.step_finished(id, entries, pooled, &accepted, forced)
            }
            Event::CopyFinished { adapter, tier, error } => self.copy_finished(adapter, tier, error),
            Event::Cancel(request) if self.sequences.contains_key(&request) => self.end(request),
            Event::Cancel(_) => return,
            Event::Retire(adapter) => {
                if !self.users.contains_key(&adapter) {
                    self.histories.forget(adapter);
                }
                self.memory.retire(adapter);
            }
            Event::Pause(mode) => self.pause(mode),
            Event::Resume => self.resume(),
            Event::ResetPrefixCache => {
                self.histories = Histories::default();
                self.sequences.values_mut().filter(|it| it.has_started()).for_each(|it| it.is_remembered = false);
                self.memory.invalidate_all_prefixes(&mut self.out);
            }
        }
        self.memory.free_retired(&mut self.out);
        self.stale = true;
    }

    fn step_finished(
        &mut self,
        id: StepId,
        mut entries: Vec<Result<Scored, String>>,
        pooled: Vec<Vec<f32>>,
        accepted: &[u32],
        mut forced: HashMap<u32, Vec<u32>>,
    ) {
        let step = self.in_flight.pop_front().filter(|step| step.id == id);
        let step = step.unwrap_or_else(|| panic!("the shard reported step {id} out of turn"));
        let sampled = step.samples.len() + accepted.iter().sum::<u32>() as usize;
        let rows = sampled + step.scorings.iter().map(|(_, rows)| rows).sum::<usize>();
        assert_eq!(entries.len(), rows, "the shard reported another number of rows than step {id} asked for");
        assert_eq!(pooled.len(), step.pooled.len(), "the shard pooled other chunks than step {id} asked for");
        self.memory.step_finished(id, &mut self.out);

        let mut scores = entries.split_off(sampled).into_iter();
        for (request, rows) in step.scorings {
            self.prompt_scored(request, scores.by_ref().take(rows).flatten().collect());
        }
        let mut entries = (0..).zip(entries);
        for (index, sample) in step.samples.iter().enumerate() {
            let accepted = accepted.get(index).copied().unwrap_or(0);
            assert!(accepted <= sample.drafts, "the shard accepted more drafts than step {id} had");
            self.chunk_sampled(sample, accepted);
            for (place, (number, entry)) in (0..=accepted).zip(&mut entries) {
                let rejected = if place < accepted { 0 } else { sample.drafts - accepted };
                let drafts = Drafts { accepted: (place < accepted).into(), rejected: rejected.into() };
                self.token_sampled(sample, entry, drafts, forced.remove(&number));
            }
        }
        // A window that has jumped must let go of what it left behind before it can be sure of room to grow.
        if !accepted.is_empty() {
            self.slide_windows();
        }
        for ((request, epoch), values) in step.pooled.into_iter().zip(pooled) {
            self.chunk_pooled(request, epoch, values);
        }
        step.read.into_iter().for_each(|request| self.prompt_read(request));
    }

    fn chunk_pooled(&mut self, request: RequestId, epoch: u32, values: Vec<f32>) {
        let Some(sequence) = self.sequences.get_mut(&request).filter(|sequence| sequence.epoch == epoch) else {
            return;
        };
        if !values.iter().all(|value| value.is_finite()) {
            return self.diverged(request);
        }
        sequence.pooled.extend(values);
    }

    /// It left its seat as its last chunk was sent, so it cannot have been preempted since.
    fn prompt_read(&mut self, request: RequestId) {
        let Some(sequence) = self.sequences.get_mut(&request) else { return };
        if let Some(scores) = sequence.prompt_scores.take() {
            self.out.push(Action::PromptScored { request, scores: scores.reported });
        }
        self.out.push(Action::PromptRead { request, pooled: std::mem::take(&mut sequence.pooled) });
        self.end(request);
    }

    fn prompt_scored(&mut self, request: RequestId, scores: Vec<Scored>) {
        let Some(so_far) = self.sequences.get_mut(&request).and_then(|it| it.prompt_scores.as_mut()) else { return };
        if scores.iter().any(|scored| scored.logprob.is_nan()) {
            return self.diverged(request);
        }
        so_far.reported.extend(scores);
    }

    /// The rows of accepted drafts have been computed. Those of the others are written over by later steps.
    fn chunk_sampled(&mut self, sample: &Sample, accepted: u32) {
        let computed = if self.replays_drafts() { 0 } else { accepted };
        let Some(sequence) = self.sequences.get_mut(&sample.request).filter(|it| it.epoch == sample.epoch) else {
            return;
        };
        sequence.unreported -= 1;
        if let Some(seat) = self.seats.get_mut(&sample.request).filter(|_| sample.drafts > 0) {
            (seat.position, seat.verifying) = (seat.position + computed, false);
            sequence.reached = sequence.reached.max(seat.position);
        }
    }

    fn token_sampled(
        &mut self,
        sample: &Sample,
        entry: Result<Scored, String>,
        drafts: Drafts,
        forced: Option<Vec<u32>>,
    ) {
        let Sample { request, epoch, .. } = *sample;
        let Some(sequence) = self.sequences.get_mut(&request).filter(|sequence| sequence.epoch == epoch) else {
            return;
        };
        let scored = match entry {
            Ok(scored) if scored.logprob.is_nan() => return self.diverged(request),
            Ok(scored) => scored,
            Err(reason) => return self.fail(request, Failure::Grammar(reason)),
        };
        if let Some(scores) = sequence.prompt_scores.take() {
            self.out.push(Action::PromptScored { request, scores: scores.reported });
        }
        if self.config.speculation.is_some() && sequence.max_tokens > sequence.prompt_tokens + 1 {
            sequence.tell_drafter(scored.token, forced, &self.histories);
        }
        let finish = sequence.push(scored.token);
        let stale = sequence.unreported == 0 && sequence.has_just_grown_long();
        self.out.push(Action::Token { request, scored, finish, drafts });
        if finish.is_some() {
            self.end(request);
        } else if stale {
            self.preempt(request);
        }
    }

    /// The fault may lie in its KV, which would then fail every request that began the same way.
    fn diverged(&mut self, request: RequestId) {
        self.memory.invalidate_prefix(self.sequences[&request].prefix(), &mut self.out);
        self.fail(request, Failure::NonFiniteLogits);
    }

    fn copy_finished(&mut self, adapter: AdapterHandle, tier: Tier, error: Option<CopyError>) {
        assert!(self.memory.is_copying(adapter, tier), "the shard reported no known copy: {adapter:?} to {tier:?}");
        let Some(error) = error else {
            return self.memory.copy_succeeded(adapter, tier, &mut self.out);
        };
        let users = self.users.get(&adapter);
        let requests: Vec<_> = users.iter().flat_map(|users| users.running.union(&users.waiting)).copied().collect();
        for request in requests {
            self.fail(request, Failure::LoadFailed(error.clone()));
        }
        self.memory.copy_failed(adapter, tier, &mut self.out);
    }
}
