//! Decides which drafts get a row, and whether the next step waits for them.
//!
//! A stream cannot go on until its drafts are reported, since its next position depends on how many were accepted. If
//! every stream is worth drafting for, the next step waits too: that is *lockstep*, which costs a round trip a step.
//! Otherwise two steps stay in flight, and a stream that has drafts sits out the second.

use super::Scheduler;
use crate::sequence::Sequence;
use crate::{RequestId, Speculation, Work};

/// Lockstep must promise this many times the tokens that the streams get without drafts.
const LOCKSTEP_GAIN: f64 = 1.1;
/// A stream that guesses fewer of its tokens would not win back a GPU's round trip, so it is never made to wait.
const LOCKSTEP_HIT_RATE: f64 = 0.2;
/// Sitting out a step costs a stream one token, so its draft must promise more than this many.
const TOKENS_TO_SIT_OUT: f64 = 1.5;
/// Outside lockstep some stream gains nothing from the others' drafts. They may stretch its step this far.
const MAX_STRETCH: f64 = 1.25;
/// No row is free enough to be worth a smaller chance.
const MIN_CHANCE: f64 = 0.05;
/// Finding forced tokens delays a step's report by a mask for each grammar, so it is asked for only in small steps.
const MAX_LOOK_AHEAD_STREAMS: usize = 8;

/// A drafted token that may get a row.
struct Candidate {
    stream: usize,
    token: u32,
    /// That it is accepted, which is also how many tokens its row is expected to add.
    chance: f64,
    context_cost: f64,
}

impl Scheduler {
    pub(super) fn is_in_lockstep(&self) -> bool {
        let Some(speculation) = &self.config.speculation else { return false };
        let (mut hit_rates, mut context_cost) = (Vec::new(), 0.0);
        for (id, seat) in &self.seats {
            let sequence = &self.sequences[id];
            match &sequence.drafter {
                _ if !self.memory.is_on_device(sequence.handle()) => continue,
                Some(drafter) if seat.decoding && drafter.hit_rate() >= LOCKSTEP_HIT_RATE => {
                    hit_rates.push(drafter.hit_rate());
                }
                _ => return false,
            }
            context_cost += self.context_cost(speculation, sequence);
        }
        let streams = hit_rates.len() as u32;
        let hit_rate = hit_rates.iter().sum::<f64>() / f64::from(streams);
        let cost = |drafts: u32| {
            let rows = 1 + drafts * self.rows_per_draft();
            speculation.step_cost(streams * rows) + f64::from(rows) * context_cost
        };
        let tokens = |drafts: u32| (0..=drafts).map(|accepted| hit_rate.powi(accepted as i32)).sum::<f64>();
        let most = speculation.max_sampled_rows.checked_div(streams).unwrap_or(0).saturating_sub(1);
        (1..=most.min(speculation.max_tokens))
            .any(|drafts| tokens(drafts) / (cost(drafts) + speculation.round_trip) > LOCKSTEP_GAIN / cost(0))
    }

    /// The drafts of each stream that give the most tokens for the step's cost. They take at most `spare_rows`.
    pub(super) fn choose_drafts(&self, streams: &[RequestId], spare_rows: u32, lockstep: bool) -> Vec<Vec<u32>> {
        let mut drafts = vec![Vec::new(); streams.len()];
        let Some(speculation) = &self.config.speculation else { return drafts };
        let room = spare_rows.min(speculation.max_sampled_rows.saturating_sub(streams.len() as u32));
        if room == 0 || streams.is_empty() {
            return drafts;
        }
        let mut rows: u32 = streams.iter().map(|id| self.sequences[id].length() - self.seats[id].position).sum();
        let mut other_costs: f64 = streams.iter().map(|id| self.context_cost(speculation, &self.sequences[id])).sum();
        other_costs += if lockstep { speculation.round_trip } else { 0.0 };
        let (mut tokens, plain_cost) = (streams.len() as f64, speculation.step_cost(rows) + other_costs);
        let most_cost = if lockstep || streams.len() == 1 { f64::INFINITY } else { MAX_STRETCH * plain_cost };

        // Drafting stops well below the chance at which a row pays, so that a loaded server does little of it.
        let row_cost = (speculation.step_cost(rows + room) - speculation.step_cost(rows)) / f64::from(room);
        let least_chance = MIN_CHANCE.max(row_cost * tokens / plain_cost / 2.0);
        let mut candidates = self.candidates(speculation, streams, least_chance, lockstep);
        // The sort is stable, and chances fall along a draft, so each draft stays in order.
        let merit = |it: &Candidate| it.chance / (row_cost + it.context_cost).max(f64::MIN_POSITIVE);
        candidates.sort_by(|one, other| merit(other).total_cmp(&merit(one)));

        // Padding and experts make the cost uneven, so a row that does not pay may lead to some that do.
        let (mut best, mut has_draft) = ((tokens / plain_cost, 0), vec![false; streams.len()]);
        for (count, candidate) in (1..=room as usize).zip(&candidates) {
            let sits_out = !lockstep && !std::mem::replace(&mut has_draft[candidate.stream], true);
            tokens += candidate.chance - f64::from(sits_out);
            rows += self.rows_per_draft();
            other_costs += f64::from(self.rows_per_draft()) * candidate.context_cost;
            let cost = speculation.step_cost(rows) + other_costs;
            if tokens / cost > best.0 && cost <= most_cost {
                best = (tokens / cost, count);
            }
        }
        let mut promised = vec![0.0; streams.len()];
        for candidate in &candidates[..best.1] {
            drafts[candidate.stream].push(candidate.token);
            promised[candidate.stream] += candidate.chance;
        }
        for (draft, promised) in drafts.iter_mut().zip(promised) {
            if !lockstep && promised <= TOKENS_TO_SIT_OUT {
                draft.clear();
            }
        }
        drafts
    }

    fn candidates(
        &self,
        speculation: &Speculation,
        streams: &[RequestId],
        least_chance: f64,
        lockstep: bool,
    ) -> Vec<Candidate> {
        let mut candidates = Vec::new();
        for (stream, id) in streams.iter().enumerate() {
            let sequence = &self.sequences[id];
            let Some(drafter) = &sequence.drafter else { continue };
            let (first, context_cost) = (candidates.len(), self.context_cost(speculation, sequence));
            // A draw needs no draft to end the request. A token in flight has to be guessed too, but takes no row.
            let draft = drafter
                .draft(self.histories.get(sequence.queue.tenant, sequence.history_key()))
                .take_while(|&(token, chance)| chance >= least_chance && !sequence.ends_at(token))
                .skip(sequence.unreported as usize)
                .take(sequence.room_for_drafts().min(speculation.max_tokens) as usize);
            candidates.extend(draft.map(|(token, chance)| Candidate { stream, token, chance, context_cost }));
            if !lockstep && candidates[first..].iter().map(|it| it.chance).sum::<f64>() <= TOKENS_TO_SIT_OUT {
                candidates.truncate(first);
            }
        }
        candidates
    }

    /// How many forced tokens a step of so many chunks is to report for each grammar.
    pub(super) fn look_ahead(&self, chunks: usize) -> u32 {
        self.config.speculation.as_ref().filter(|_| chunks <= MAX_LOOK_AHEAD_STREAMS).map_or(0, |it| it.max_tokens)
    }

    /// Recurrent state is stored as it was before the drafts, so those that are accepted run again in the next step.
    pub(super) fn replays_drafts(&self) -> bool {
        self.memory.layout().state_group().is_some()
    }

    fn rows_per_draft(&self) -> u32 {
        1 + u32::from(self.replays_drafts())
    }

    /// Of one generated row's reading its past.
    fn context_cost(&self, speculation: &Speculation, sequence: &Sequence) -> f64 {
        let mut work = Work::default();
        self.costs.add_chunk(&mut work, sequence.length() - 1..sequence.length(), 0);
        speculation.page_cost * self.costs.pages_moved(&work)
    }
}
