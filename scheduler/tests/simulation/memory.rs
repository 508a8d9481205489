//! What gives way when the pool is full.

use lorax_scheduler::{Config, Tier};

use crate::sim::{Sim, adapter, prompt, request, roomy};

#[test]
fn cached_prefixes_and_idle_adapters_give_way_least_recently_used_first() {
    let mut sim = Sim::new(Config { device_pages: 20, ..roomy() });
    sim.serve(request(adapter(1, 4), prompt(0, 1), 1));
    sim.serve(request(None, prompt(1, 17), 1));
    sim.serve(request(adapter(2, 4), prompt(0, 1), 1));
    let state = |sim: &Sim| {
        let on_device = |id| sim.tier(id) == Some(Tier::Device);
        (on_device(1), sim.scheduler.gauges().cached_pages, on_device(2))
    };
    assert_eq!(state(&sim), (true, 4, true));

    for (pages, left) in [(12, (false, 4, true)), (15, (false, 1, true)), (17, (false, 0, false))] {
        sim.serve(request(None, prompt(2, 1), 4 * pages - 1));
        assert_eq!(state(&sim), left);
    }
    assert_eq!(sim.scheduler.counters().preemptions, 0);
}

#[test]
fn when_memory_runs_out_the_newest_request_is_preempted_and_the_oldest_never_pauses() {
    let mut sim = Sim::new(Config { device_pages: 30, max_step_generated_tokens: 20, ..roomy() });
    let [oldest, newest] = [0, 1].map(|topic| sim.submit(request(None, prompt(topic, 4), 100)));
    sim.finish();
    let pause = |id| sim.clients[&id].token_times.windows(2).map(|pair| pair[1] - pair[0]).max().unwrap();
    assert!(pause(oldest) < 7_000 && pause(newest) > 100_000);

    // It had half the pool, and recomputes that many rows a step.
    let counters = sim.scheduler.counters();
    assert_eq!((counters.preemptions, counters.recomputed_tokens), (1, 60));
    assert_eq!(sim.steps.iter().filter(|step| step.tokens.len() >= 16).count(), 3);
}

#[test]
fn the_adapter_with_the_largest_share_is_preempted_though_another_request_is_newer() {
    let mut sim = Sim::new(Config { device_pages: 40, ..roomy() });
    let heavy = [0, 1, 2].map(|topic| sim.submit(request(None, prompt(topic, 4), 60)));
    let light = sim.submit(request(adapter(1, 1), prompt(0, 4), 60));
    sim.run_until(|sim| sim.scheduler.counters().preemptions == 1);
    let tokens = |sim: &Sim| [heavy[0], heavy[1], heavy[2], light].map(|id| sim.clients[&id].token_times.len());
    let before = tokens(&sim);
    sim.run_for(30_000);
    let moved: Vec<_> = before.iter().zip(tokens(&sim)).map(|(&before, after)| after > before).collect();
    assert_eq!(moved, [true, true, false, true]);
    sim.finish();
}

#[test]
fn admission_leaves_running_requests_room_to_grow() {
    // Five prompts would fill the pool, and leave none of them a block for its output.
    let mut sim = Sim::new(Config { device_pages: 50, ..roomy() });
    for topic in 0..5 {
        sim.submit(request(None, prompt(topic, 40), 8));
    }
    sim.poll();
    assert_eq!((sim.scheduler.gauges().running, sim.scheduler.gauges().waiting), (4, 1));
    sim.finish();
    assert_eq!(sim.scheduler.counters().preemptions, 0);
}

#[test]
fn a_load_that_exactly_fits_runs_together() {
    let mut sim = Sim::new(Config { device_pages: 60, ..roomy() });
    let ids = [0, 1, 2, 3, 4].map(|topic| sim.submit(request(None, prompt(topic, 40), 8)));
    sim.finish();
    assert!(ids.iter().all(|id| sim.clients[id].first_step == Some(1)));
    assert_eq!(sim.scheduler.counters().preemptions, 0);
}

#[test]
fn the_cap_on_kv_holds_requests_back_while_the_pool_has_room() {
    let mut sim = Sim::new(Config { max_kv_tokens: Some(100), ..roomy() });
    for topic in 0..5 {
        sim.submit(request(None, prompt(topic, 40), 8));
    }
    sim.finish();
    assert_eq!(sim.steps.iter().map(|step| step.chunk_slots.len()).max(), Some(2));
}
