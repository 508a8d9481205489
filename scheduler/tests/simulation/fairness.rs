//! How adapters share a server that cannot serve them all at once.

use lorax_scheduler::{Config, RequestId, Tier};

use crate::sim::{Sim, adapter, prompt, request, roomy};

/// Sends single requests for a second adapter into a flood of 300, at many moments of it. The steps already in
/// flight count among the four.
fn assert_flood_lets_others_in(config: Config, prompt_tokens: u32, new_tokens: u32) -> Sim {
    let mut sim = Sim::new(config);
    sim.serve(request(adapter(2, 2), prompt(0, 4), 1));
    for topic in 0..300 {
        sim.submit(request(adapter(1, 2), prompt(topic, prompt_tokens), new_tokens));
    }
    for probe in 0..20 {
        sim.run_for(20_000 + 3_100 * u64::from(probe));
        assert!(sim.scheduler.gauges().waiting + sim.scheduler.gauges().running > 150, "the flood is over");
        assert!(matches!(sim.tier(2), Some(Tier::Device | Tier::Host)));
        let finished = sim.steps_finished();
        let id = sim.submit(request(adapter(2, 2), prompt(1000 + probe, 20), 3));
        sim.run_until(|sim| sim.finished(id));
        let steps = sim.clients[&id].first_step.unwrap() - finished;
        assert!(steps <= 4, "probe {probe} took {steps} steps");
    }
    sim.finish();
    sim
}

#[test]
fn a_flood_that_has_every_slot_lets_another_adapter_in_within_four_steps() {
    for slots in [2, 16] {
        let sim = assert_flood_lets_others_in(Config { slots, ..roomy() }, 8, 60);
        assert!((1..=20).contains(&sim.scheduler.counters().preemptions));
    }
}

#[test]
fn a_flood_that_has_every_page_lets_another_adapter_in_within_four_steps() {
    let sim = assert_flood_lets_others_in(Config { device_pages: 60, ..roomy() }, 30, 20);
    assert!(sim.scheduler.counters().preemptions > 0);
}

#[test]
fn a_flood_that_has_the_whole_step_budget_lets_another_adapter_in_within_four_steps() {
    let wide = Config { slots: 400, max_step_generated_tokens: 400, device_pages: 40_000, ..roomy() };
    assert_flood_lets_others_in(Config { max_step_tokens: 400, ..wide.clone() }, 500, 2);
    assert_flood_lets_others_in(Config { max_step_tokens: 8, ..wide }, 2, 40);
}

#[test]
fn a_flood_of_prompts_that_fit_only_one_at_a_time_lets_another_adapter_in_within_four_steps() {
    assert_flood_lets_others_in(Config { device_pages: 200, max_step_tokens: 16, ..roomy() }, 500, 2);
}

fn flood(sim: &mut Sim, id: u64, requests: u32, prompt_tokens: u32, new_tokens: u32) -> Vec<RequestId> {
    (0..requests).map(|topic| sim.submit(request(adapter(id, 2), prompt(topic, prompt_tokens), new_tokens))).collect()
}

fn count_finished(sim: &Sim, ids: &[RequestId]) -> usize {
    ids.iter().filter(|&&id| sim.finished(id)).count()
}

#[test]
fn backlogged_adapters_get_equal_tokens_not_equal_requests() {
    let mut sim = Sim::new(Config { slots: 4, ..roomy() });
    let (large, small) = (flood(&mut sim, 1, 100, 90, 10), flood(&mut sim, 2, 300, 15, 10));
    sim.run_until(|sim| count_finished(sim, &large) == 50);
    assert!((185..=215).contains(&count_finished(&sim, &small)), "{}", count_finished(&sim, &small));
}

#[test]
fn neither_idleness_nor_light_use_banks_credit() {
    for has_stream in [false, true] {
        let mut sim = Sim::new(Config { slots: 8, ..roomy() });
        flood(&mut sim, 2, 1, 4, if has_stream { 2000 } else { 1 });
        let early = flood(&mut sim, 1, 300, 20, 10);
        sim.run_until(|sim| count_finished(sim, &early) >= 150);
        let late = flood(&mut sim, 2, 100, 20, 10);
        sim.run_until(|sim| count_finished(sim, &late) >= 50);
        assert!((195..=220).contains(&count_finished(&sim, &early)), "{}", count_finished(&sim, &early));
    }
}

#[test]
fn an_endless_line_of_new_adapters_does_not_starve_an_old_one() {
    let mut sim = Sim::new(Config { slots: 2, ..roomy() });
    let old = flood(&mut sim, 0, 10, 20, 10);
    for id in 1..200 {
        sim.run_until(|sim| sim.live.iter().filter(|id| !old.contains(id)).count() < 6);
        flood(&mut sim, id, 1, 20, 10);
    }
    assert_eq!(count_finished(&sim, &old), 10);
}

#[test]
fn small_requests_do_not_keep_a_large_one_waiting_for_ever() {
    let mut sim = Sim::new(Config { device_pages: 60, ..roomy() });
    let mut large = None;
    for id in 0..100 {
        sim.run_until(|sim| sim.live.len() < 12);
        flood(&mut sim, id, 1, 20, 5 + id as u32 % 7);
        if id == 20 {
            large = Some(sim.submit(request(None, prompt(0, 220), 4)));
        }
    }
    assert!(sim.finished(large.unwrap()));
}

#[test]
fn more_adapters_than_slots_or_memory_take_turns_without_preempting() {
    for config in [Config { slots: 4, ..roomy() }, Config { device_pages: 44, ..roomy() }] {
        let mut sim = Sim::new(config);
        for round in 0..5 {
            for id in 0..20 {
                sim.submit(request(adapter(id, 2), prompt(round, 30), 6));
            }
        }
        sim.finish();
        assert_eq!(sim.scheduler.counters().preemptions, 0);
    }
}
