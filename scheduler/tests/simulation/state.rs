//! Recurrent state: the chunk grid, and the snapshots through which the prefix cache works.

use lorax_scheduler::{CacheGroup, Config};

use crate::sim::{Sim, prompt, reference, request};

const STATE_PAGES: u32 = 100;

/// As Qwen3.5, where one layer in four has attention.
fn hybrid() -> Config {
    let cache_groups = vec![CacheGroup::Full { pages: 1 }, CacheGroup::State { pages: STATE_PAGES }];
    Config { cache_groups, chunk_grid: 64, ..reference() }
}

fn snapshots(sim: &Sim) -> Vec<u32> {
    sim.steps.iter().flat_map(|step| &step.snapshots).map(|snapshot| snapshot.position).collect()
}

#[test]
fn the_snapshot_at_the_end_of_a_prompt_costs_no_step() {
    let mut sim = Sim::new(hybrid());
    sim.serve(request(None, prompt(0, 512), 1));
    assert_eq!((sim.steps.len(), snapshots(&sim)), (1, vec![448]));
}

#[test]
fn a_long_prompt_is_snapshotted_every_few_thousand_tokens() {
    let mut sim = Sim::new(hybrid());
    sim.serve(request(None, prompt(0, 14_000), 1));
    assert_eq!(snapshots(&sim), [4096, 8192, 12_288, 13_952]);
    assert_eq!(sim.serve(request(None, [prompt(0, 10_000), prompt(1, 100)].concat(), 1)).cached_tokens, 8192);
}

#[test]
fn a_turn_of_a_chat_computes_only_the_last_answer_the_new_message_and_64_more_tokens() {
    // The template ends each prompt with four tokens that the next one lacks, or with none. The first lengths put the
    // third prompt's end on every side of the grid.
    for dropped in [0, 4] {
        for first in [7528, 7560, 7561, 7564, 7565, 7569, 7590].map(|tokens| tokens - dropped) {
            let mut sim = Sim::new(hybrid());
            let mut history = prompt(0, first);
            for turn in 1..=4 {
                let asked = [history.clone(), prompt(99, dropped)].concat();
                let client = sim.serve(request(None, asked.clone(), 20));
                let computed = asked.len() as u32 - client.cached_tokens;
                assert!(turn == 1 || computed <= 20 + 200 + dropped + 64, "{computed} in turn {turn} after {first}");
                history.extend(client.answer.iter().map(|&(token, _)| token).chain(prompt(turn, 200)));
            }
        }
    }
}

#[test]
fn a_branch_point_gets_a_snapshot_once_it_is_seen() {
    let mut sim = Sim::new(hybrid());
    let hits =
        [1, 2, 3].map(|user| sim.serve(request(None, [prompt(0, 700), prompt(user, 300)].concat(), 2)).cached_tokens);
    assert_eq!(hits, [0, 0, 640]);
}

#[test]
fn prompts_that_arrive_together_share_one_prefill_of_what_they_have_in_common() {
    for (own, resumed) in [(0, 5952), (300, 5952)] {
        let mut sim = Sim::new(hybrid());
        for seed in 0..8 {
            sim.seed = seed.into();
            sim.submit(request(None, [prompt(99, 6000), prompt(seed, own)].concat(), 10));
        }
        sim.finish();
        assert_eq!(sim.rows_run() as u32, 8 * (6000 + own + 9) - 7 * resumed);
        assert!(sim.steps.iter().any(|step| step.chunk_slots.len() == 8));
    }
}

#[test]
fn snapshots_in_a_full_pool_delay_no_admission_and_force_no_preemption() {
    for device_pages in [140, 300, 420, 700, 1000] {
        let [without, with] = [false, true].map(|prefix_cache| {
            let mut sim = Sim::new(Config { device_pages, prefix_cache, ..hybrid() });
            for topic in 0..30 {
                sim.submit(request(None, prompt(topic, 300), 10 + topic % 7));
            }
            sim.finish();
            let starts: Vec<_> = sim.clients.values().map(|client| client.first_step).collect();
            (starts, sim.scheduler.counters().preemptions)
        });
        assert_eq!(with, without, "with {device_pages} pages");
    }
}

#[test]
fn a_request_that_has_no_room_to_hold_a_snapshot_goes_without_it() {
    let mut sim = Sim::new(Config { device_pages: 4 * STATE_PAGES, ..hybrid() });
    sim.serve(request(None, prompt(0, 300), 1));
    assert_eq!(sim.serve(request(None, prompt(0, 3000), 1)).cached_tokens, 256);
    assert_eq!(sim.serve(request(None, prompt(0, 4700), 1)).cached_tokens, 0);
}

#[test]
fn a_preempted_request_resumes_from_its_snapshot_and_replays_its_output() {
    let mut sim = Sim::new(Config { slots: 2, ..hybrid() });
    let ids = [0, 1].map(|topic| sim.submit(request(None, prompt(topic, 300), 100)));
    sim.run_until_tokens(ids[1], 50);
    sim.serve(request(crate::sim::adapter(1, 2), prompt(2, 10), 2));
    let counters = sim.scheduler.counters();
    assert_eq!(counters.preemptions, 1);
    assert!((44 + 50..44 + 60).contains(&counters.recomputed_tokens), "{counters:?}");
}

#[test]
fn a_prompt_gets_its_turn_when_streams_leave_less_than_the_grid() {
    let mut sim = Sim::new(Config { max_step_tokens: 64, max_step_tokens_while_streaming: 64, ..hybrid() });
    let mut long = None;
    for topic in 0..100 {
        sim.run_until(|sim| sim.live.len() < 6);
        sim.submit(request(None, prompt(topic, 5), 5 + topic % 7));
        if topic == 20 {
            long = Some(sim.submit(request(None, prompt(999, 200), 1)));
        }
    }
    assert!(sim.finished(long.unwrap()));
}
