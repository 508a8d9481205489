//! Sliding windows: what they hold, and what the prefix cache can still do with them.

use lorax_scheduler::{CacheGroup, Config, Tier};

use crate::sim::{Sim, adapter, prompt, reference, request, roomy};

const FULL: CacheGroup = CacheGroup::Full { pages: 1 };
const WINDOW: CacheGroup = CacheGroup::Window { pages: 2, window: 16 };

/// As Mistral, as Gemma, and with two sizes of window.
fn layouts() -> [Config; 3] {
    [vec![WINDOW], vec![FULL, WINDOW], vec![WINDOW, FULL, CacheGroup::Window { pages: 1, window: 41 }]]
        .map(|cache_groups| Config { cache_groups, ..roomy() })
}

/// 10 full layers and 52 with a window, five layers to a page.
fn gemma_3_27b() -> Config {
    let cache_groups = vec![CacheGroup::Full { pages: 2 }, CacheGroup::Window { pages: 11, window: 1024 }];
    Config { block_tokens: 32, cache_groups, ..reference() }
}

#[test]
fn a_long_gemma_3_request_holds_little_more_than_its_layers_need() {
    // Unwindowed it would take 13,000 pages.
    let mut sim = Sim::new(Config { device_pages: 2700, ..gemma_3_27b() });
    let id = sim.submit(request(None, prompt(0, 31_900), 150));
    for tokens in 3..140 {
        sim.run_until_tokens(id, tokens);
        let gauges = sim.scheduler.gauges();
        let (held, needed) = (gauges.kv_pages * 5 * 32, 10 * (31_900 + tokens as u32) + 52 * 1024);
        assert!((needed..=needed * 115 / 100).contains(&held), "{held} rows of a layer against {needed}");
        assert!((31_900..=32_050).contains(&gauges.kv_tokens));
    }
    sim.finish();
    assert!(sim.finished(id) && sim.scheduler.counters().preemptions == 0);
}

#[test]
fn a_long_prompt_reserves_a_window_and_a_chunk_and_borrows_room_for_larger_chunks() {
    // 15 rows before a chunk of 32 touch 13 blocks at most.
    let tight = Config { cache_groups: vec![WINDOW], device_pages: 2 * 13, ..roomy() };
    let mut sim = Sim::new(tight.clone());
    assert_eq!(sim.scheduler.longest_sequence(0), 4096);
    assert_eq!(sim.scheduler.longest_sequence(1), 48);
    assert_eq!(sim.serve(request(None, prompt(0, 1000), 40)).token_times.len(), 40);

    let mut sim = Sim::new(Config { device_pages: 600, ..tight });
    sim.serve(request(None, prompt(0, 2048), 1));
    assert!(sim.steps.iter().all(|step| step.tokens.len() == 256));
}

#[test]
fn a_system_prompt_and_the_next_turn_of_a_chat_reuse_the_prefill() {
    for config in layouts() {
        let mut sim = Sim::new(config);
        let chat = |user| [prompt(0, 100), prompt(user, 202)].concat();
        sim.serve(request(None, chat(1), 30));
        assert_eq!(sim.serve(request(None, chat(2), 30)).cached_tokens, 100);
        assert_eq!(sim.serve(request(None, [chat(1), prompt(3, 50)].concat(), 30)).cached_tokens, 300);
    }
}

#[test]
fn samples_of_one_prompt_share_its_prefill_and_its_pages() {
    for config in layouts() {
        let mut sim = Sim::new(Config { device_pages: 400, ..config });
        for seed in 0..8 {
            sim.seed = seed;
            sim.submit(request(None, prompt(0, 1000), 10));
        }
        sim.finish();
        assert_eq!(sim.rows_run(), 1000 + 7 * 4 + 8 * 9);
        assert!(sim.steps.iter().any(|step| step.chunk_slots.len() == 8));
    }
}

#[test]
fn a_request_takes_over_from_a_leader_that_leaves() {
    for config in layouts() {
        let mut sim = Sim::new(config);
        let [first, second] = [0, 1].map(|_| sim.submit(request(None, prompt(0, 1000), 1)));
        sim.cancel(first);
        sim.finish();
        assert_eq!((sim.clients[&second].cached_tokens, sim.rows_run()), (512, 1000));
    }
}

#[test]
fn blocks_far_behind_a_window_are_evicted_first_and_a_match_is_cut_back_to_a_whole_window() {
    let mut sim = Sim::new(Config { cache_groups: vec![FULL, WINDOW], device_pages: 700, ..roomy() });
    sim.serve(request(adapter(1, 4), prompt(9, 1), 1));
    sim.serve(request(None, prompt(0, 101), 1));
    sim.serve(request(None, prompt(0, 401), 1));
    // Its 500 pages behind the window push out those of the others, and nothing else.
    sim.serve(request(None, prompt(1, 1001), 1));
    assert_eq!(sim.tier(1), Some(Tier::Device));

    let mut cached_after =
        |shared, topic| sim.serve(request(None, [prompt(0, shared), prompt(topic, 50)].concat(), 1)).cached_tokens;
    assert_eq!([cached_after(400, 2), cached_after(200, 3)], [400, 100]);
    assert_eq!(cached_after(200, 4), 200, "the branch point is now known");
}

#[test]
fn a_window_makes_rows_deep_in_a_prompt_cheaper() {
    let last_chunks = |cache_groups| {
        let mut sim = Sim::new(Config { cache_groups, double_cost_position: 64, ..roomy() });
        let stream = sim.submit(request(None, prompt(0, 1), 400));
        sim.run_until_tokens(stream, 20);
        sim.serve(request(None, prompt(1, 500), 1));
        let deep = |step: &&lorax_scheduler::Step| step.chunk_starts.get(1).is_some_and(|&start| start >= 448);
        sim.steps.iter().find(deep).unwrap().chunk_lengths[1]
    };
    assert_eq!([last_chunks(vec![FULL]), last_chunks(vec![WINDOW])], [4, 26]);
}
