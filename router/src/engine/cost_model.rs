//! How long a step should take: its work, by the scheduler's [`Costs`], at the speeds timed at the start.
//!
//! The estimate errs on the long side, since it is there to find steps that are several times too slow.

use std::ops::Range;

use lorax_scheduler::{Costs, Speculation};

use crate::pb;

/// How many times its estimate a step may take. A CPU is shared with other programs, and a GPU is not.
const GPU_TOLERANCE: f64 = 4.0;
const CPU_TOLERANCE: f64 = 20.0;
/// And this much more: on the device, and with all that the host does around it.
const DEVICE_SLACK: f64 = 0.01;
const HOST_SLACK: f64 = 0.25;
const GRAMMAR_SLACK: f64 = 0.01;
/// Filters and alternatives go over a row of float32 logits dozens of times.
const BYTES_PER_LOGIT: f64 = 256.0;
/// LoRA's skinny GEMMs are this many times less efficient than the base model's.
const LORA_PENALTY: f64 = 4.0;

/// What a step does.
#[derive(Clone, Copy, Default)]
pub struct Work {
    pub base: lorax_scheduler::Work,
    pub grammar_chunks: u32,
    pub scored_rows: u32,
    pub drafts: u32,
    /// Of its adapters, each counted once.
    pub adapter_pages: u32,
    /// The same, counted for every row.
    pub row_adapter_pages: f64,
}

impl Work {
    pub fn add_chunk(&mut self, costs: &Costs, rows: Range<u32>, prompt_tokens: u32, adapter_pages: u32) {
        self.row_adapter_pages += rows.len() as f64 * f64::from(adapter_pages);
        costs.add_chunk(&mut self.base, rows, prompt_tokens);
    }
}

/// The default was never timed, and finds nothing slow.
#[derive(Clone, Default)]
pub struct CostModel {
    /// A step of one generated token.
    pub step_seconds: f64,
    /// The memory-bandwidth roofline: the time to read the weights once at the card's peak bandwidth.
    pub floor_seconds: Option<f64>,
    /// A prompt token's share of a step of many.
    pub row_seconds: f64,
    /// How much longer than the device's time it takes to send a step and hear of it.
    pub round_trip_seconds: f64,
    pub on_gpu: bool,
    pub has_graphs: bool,
    pub costs: Costs,
    pub info: pb::ShardInfo,
}

impl CostModel {
    pub fn expected_seconds(&self, work: &Work) -> f64 {
        let info = &self.info;
        let (weight_bytes, page_bytes) = (info.weight_bytes.max(1) as f64, info.page_bytes as f64);
        let sampled = f64::from(work.base.chunks + work.drafts + work.scored_rows);
        // An adapter of a mixture is nearly all on the experts, so it is read in the same shares as they are.
        let (row_share, step_share) = (self.expert_share(1), self.expert_share(work.base.rows));
        let expert_bytes = info.experts.map_or(0.0, |experts| f64::from(experts.count) * experts.bytes_each as f64);
        let bytes = weight_bytes
            + expert_bytes * (step_share - row_share)
            + page_bytes * (step_share * f64::from(work.adapter_pages) + self.costs.pages_moved(&work.base))
            + BYTES_PER_LOGIT * f64::from(info.vocab_size) * sampled;
        let rows = self.costs.arithmetic(&work.base)
            + f64::from(work.scored_rows)
            + LORA_PENALTY * row_share * work.row_adapter_pages * page_bytes / weight_bytes;
        self.healthy_share() * (self.step_seconds * bytes / weight_bytes + self.row_seconds * rows)
    }

    /// What the scheduler needs to weigh drafts of up to `max_tokens`. `None` if there are to be none.
    pub fn speculation(&self, max_tokens: u32) -> Option<Speculation> {
        let info = &self.info;
        let step_cost = |rows: u32| {
            let mut work = Work::default();
            (work.base.chunks, work.base.rows) = (1, rows);
            work.drafts = rows - 1;
            let padded = info.step_sizes.iter().copied().find(|&size| size >= rows).unwrap_or(rows);
            self.expected_seconds(&work) + self.healthy_share() * self.row_seconds * f64::from(padded - rows)
        };
        let step_pages = info.weight_bytes.max(1) as f64 / info.page_bytes as f64;
        (max_tokens > 0 && self.step_seconds > 0.0).then(|| Speculation {
            // A longer draft fits in no step, and would still be guessed and looked ahead for in each.
            max_tokens: max_tokens.min(info.max_step_sampled_tokens.saturating_sub(1)),
            max_sampled_rows: info.max_step_sampled_tokens,
            step_costs: (1..=info.max_step_generated_tokens.min(info.max_step_tokens)).map(step_cost).collect(),
            page_cost: self.healthy_share() * self.step_seconds / step_pages,
            // On a CPU the host's work takes the same cores as the step's, whether or not the two overlap.
            round_trip: if self.on_gpu { self.round_trip_seconds } else { 0.0 },
        })
    }

    /// The share of a layer's experts that so many rows read if routing is even, which is when they read the most.
    fn expert_share(&self, rows: u32) -> f64 {
        self.info.experts.map_or(1.0, |pb::Experts { count, top_k, .. }| {
            1.0 - (1.0 - f64::from(top_k) / f64::from(count.max(1))).powf(f64::from(rows.max(1)))
        })
    }

    /// For the whole of a step, as the router sees it.
    pub fn allowance_seconds(&self, work: &Work) -> f64 {
        let tolerance = if self.on_gpu { GPU_TOLERANCE } else { CPU_TOLERANCE };
        tolerance * self.expected_seconds(work) + HOST_SLACK + GRAMMAR_SLACK * f64::from(work.grammar_chunks)
    }

    pub(super) fn is_slow(&self, work: &Work, seconds: f64, device_seconds: f64) -> bool {
        let slow_device = device_seconds > GPU_TOLERANCE * self.expected_seconds(work) + DEVICE_SLACK;
        self.step_seconds > 0.0 && (seconds > self.allowance_seconds(work) || (slow_device && self.runs_alone(work)))
    }

    /// Whether the device never waits for the host within the step, so that a busy host cannot lengthen its time.
    fn runs_alone(&self, work: &Work) -> bool {
        self.has_graphs && work.grammar_chunks == 0 && work.scored_rows == 0
    }

    /// The longest that a healthy card takes for the step that was timed.
    fn limit_seconds(&self) -> Option<f64> {
        Some(GPU_TOLERANCE * self.floor_seconds? + if self.has_graphs { DEVICE_SLACK } else { HOST_SLACK })
    }

    /// Scales the estimate down if the card was already slow when it was timed.
    fn healthy_share(&self) -> f64 {
        let exceeded = self.limit_seconds().filter(|&limit| self.step_seconds > limit);
        exceeded.map_or(1.0, |limit| limit / GPU_TOLERANCE / self.step_seconds)
    }

    /// Whether the timed step took longer than it would on a healthy card.
    pub fn started_slow(&self) -> bool {
        self.healthy_share() < 1.0
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::engine::{Slowness, wire};
    use crate::pb::cache_group::Kind;

    /// Llama-3-8B on an H100.
    fn h100(step_ms: f64) -> CostModel {
        let info = pb::ShardInfo {
            weight_bytes: 15_010_000_000,
            page_bytes: 2 << 20,
            block_tokens: 16,
            cache_groups: vec![group(Kind::Full, 1, 0)],
            vocab_size: 128_256,
            double_cost_position: 13_312,
            ..Default::default()
        };
        let step_seconds = step_ms / 1e3;
        let row_seconds = 0.376 / 16_384.0 * step_ms / 5.77;
        let costs = Costs::new(&wire::config(&info));
        CostModel {
            costs,
            step_seconds,
            floor_seconds: Some(0.00448),
            row_seconds,
            round_trip_seconds: 0.001,
            on_gpu: true,
            has_graphs: true,
            info,
        }
    }

    fn group(kind: Kind, pages: u32, window: u32) -> pb::CacheGroup {
        pb::CacheGroup { kind: kind.into(), pages, window }
    }

    const RANK_16: u32 = 40;
    const RANK_256: u32 = 640;

    fn decode(batch: u32, position: u32, adapters: u32, pages: u32) -> Work {
        let costs = h100(5.77).costs;
        let mut work = Work { adapter_pages: adapters * pages, ..Work::default() };
        (0..batch).for_each(|_| work.add_chunk(&costs, position..position + 1, 1, pages));
        work
    }

    fn prefill(chunks: u32, positions: Range<u32>, pages: u32) -> Work {
        let costs = h100(5.77).costs;
        let mut work = Work { adapter_pages: pages, ..Work::default() };
        (0..chunks).for_each(|_| work.add_chunk(&costs, positions.clone(), u32::MAX, pages));
        work
    }

    /// After how many seconds of these steps, in turn, there is a verdict. Each has its milliseconds on both clocks.
    fn verdict(cost_model: &CostModel, steps: &[(Work, f64, f64)]) -> Option<f64> {
        let (mut slowness, mut elapsed) = (Slowness::default(), 0.0);
        for (work, ms, device_ms) in steps.iter().cycle() {
            slowness.add(cost_model, work, ms / 1e3, device_ms / 1e3);
            elapsed += ms / 1e3;
            if slowness.take_if_lasting().is_some() || elapsed > 300.0 {
                break;
            }
        }
        (elapsed <= 300.0).then_some(elapsed)
    }

    fn measured() -> Vec<(Work, f64)> {
        vec![
            (decode(1, 512, 0, 0), 5.77),
            (decode(32, 576, 1, RANK_256), 8.38),
            (decode(32, 576, 32, RANK_16), 8.62),
            (decode(256, 300, 1, RANK_16), 13.7),
            (decode(1, 32_000, 1, RANK_16), 7.52),
            (prefill(16, 0..512, 0), 188.0),
            (prefill(16, 0..512, RANK_256), 231.0),
            (prefill(1, 19_700..20_000, 0), 27.0),
        ]
    }

    #[test]
    fn the_estimate_is_near_every_measured_step_so_a_healthy_card_has_room_to_spare() {
        let cost_model = h100(5.77);
        assert!(!cost_model.started_slow());
        for (work, ms) in measured() {
            let ratio = ms / 1e3 / cost_model.expected_seconds(&work);
            assert!((0.5..1.3).contains(&ratio), "{ms} ms is {ratio} times the estimate");
            assert_eq!(verdict(&cost_model, &[(work, 3.0 * ms, 3.0 * ms)]), None);
        }
    }

    #[test]
    fn a_card_that_is_ten_times_too_slow_is_found_within_a_quarter_of_a_minute_under_any_load() {
        for (work, ms) in measured() {
            assert!(
                verdict(&h100(5.77), &[(work, 10.0 * ms, 10.0 * ms)]).is_some_and(|seconds| seconds < 15.0),
                "{ms}"
            );
        }
    }

    #[test]
    fn a_card_that_crawls_from_the_start_is_held_to_its_floor() {
        let cost_model = h100(1250.0);
        assert!(cost_model.started_slow());
        assert!(verdict(&cost_model, &[(decode(1, 512, 0, 0), 1250.0, 1250.0)]).is_some_and(|seconds| seconds < 15.0));
    }

    #[test]
    fn a_window_caps_what_a_row_reads_and_a_state_adds_to_it() {
        let pages_moved = |cache_groups| {
            let costs = Costs::new(&wire::config(&pb::ShardInfo { cache_groups, ..h100(5.77).info }));
            let mut work = Work::default();
            work.add_chunk(&costs, 32_000..32_001, 1, 0);
            costs.pages_moved(&work.base).round()
        };
        let full = group(Kind::Full, 1, 0);
        assert_eq!(pages_moved(vec![full]), 2000.0);
        assert_eq!(pages_moved(vec![full, group(Kind::Window, 5, 1024)]), 2000.0 + 5.0 * 64.0);
        assert_eq!(pages_moved(vec![full, group(Kind::State, 100, 0)]), 2000.0 + 2.0 * 100.0);
    }

    #[test]
    fn a_step_of_a_mixture_is_expected_to_read_the_experts_that_its_rows_choose() {
        let mut cost_model = CostModel { step_seconds: 0.001, row_seconds: 0.0, ..h100(5.77) };
        let experts = Some(pb::Experts { count: 128, top_k: 8, bytes_each: 100_000_000 });
        cost_model.info = pb::ShardInfo { weight_bytes: 1_000_000_000, vocab_size: 0, experts, ..cost_model.info };
        let ms = |batch, pages| (cost_model.expected_seconds(&decode(batch, 0, 1, pages)) * 1e5).round() / 100.0;
        // 32 rows choose 111.8 of the 128 experts, and one row reads a sixteenth of an adapter of 0.84 GB.
        assert_eq!([ms(1, 0), ms(32, 0), ms(1000, 0), ms(1, 400)], [1.0, 11.38, 13.0, 1.05]);
        assert_eq!(verdict(&cost_model, &[(decode(32, 0, 0, 0), 20.0, 20.0)]), None);
        assert!(verdict(&cost_model, &[(decode(1, 0, 0, 0), 20.0, 20.0)]).is_some());
    }

    #[test]
    fn drafts_are_nearly_free_up_to_a_step_size_and_dear_on_a_mixture() {
        let mut cost_model = h100(5.77);
        (cost_model.info.max_step_tokens, cost_model.info.max_step_generated_tokens) = (8192, 512);
        cost_model.info.step_sizes = vec![4, 16, 32, 64, 128];
        let over_one_row = |cost_model: &CostModel| {
            let costs = cost_model.speculation(15).unwrap().step_costs;
            [5, 16, 64, 65].map(|rows| (costs[rows - 1] / costs[0] * 10.0).round() / 10.0)
        };
        assert_eq!(over_one_row(&cost_model), [1.1, 1.1, 1.4, 1.6]);
        cost_model.info.experts = Some(pb::Experts { count: 128, top_k: 8, bytes_each: 1_000_000_000 });
        assert!(over_one_row(&cost_model)[0] > 2.5);
        assert!(cost_model.speculation(0).is_none());
        cost_model.info.max_step_sampled_tokens = 64;
        assert_eq!([15, 100_000].map(|most| cost_model.speculation(most).unwrap().max_tokens), [15, 63]);
    }

    #[test]
    fn a_busy_host_is_tolerated_and_a_stalled_one_is_not() {
        let (cost_model, plain) = (h100(5.77), decode(32, 576, 0, 0));
        let with_grammar = Work { grammar_chunks: 32, ..plain };
        let scored = Work { scored_rows: 512, ..prefill(1, 0..512, 0) };
        for step in [(plain, 200.0, 7.3), (with_grammar, 400.0, 400.0), (scored, 200.0, 200.0)] {
            assert_eq!(verdict(&cost_model, &[step]), None);
        }
        assert!(verdict(&cost_model, &[(plain, 1000.0, 7.3)]).is_some());
    }

    #[test]
    fn pauses_between_good_steps_do_not_add_up() {
        let work = decode(1, 512, 0, 0);
        let mut steps = vec![(work, 6.0, 5.8); 500];
        steps.push((work, 30_000.0, 5.8));
        assert_eq!(verdict(&h100(5.77), &steps), None);
    }
}
