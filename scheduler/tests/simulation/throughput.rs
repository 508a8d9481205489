//! Scheduling targets at full scale, in simulated time. They measure the policy, on `step_time`'s model of a GPU.

use lorax_scheduler::{Adapter, Config, Request};

use crate::sim::{Micros, Rng, Sim, adapter, prompt, reference, request};

/// Tokens generated per second while `clients` clients each send their next request as soon as the last one ends.
/// It is taken once a fifth of the requests have ended, until the last is sent, to leave out both ramps.
fn throughput(config: Config, clients: usize, requests: u32, mut nth: impl FnMut(u32) -> Request) -> f64 {
    let mut sim = Sim::new(config);
    let mut start = 0;
    for i in 0..requests + clients as u32 {
        sim.run_until(|sim| sim.live.len() < clients);
        if i == clients as u32 + requests / 5 {
            start = sim.now;
        }
        sim.submit(nth(i));
    }
    let tokens = sim.clients.values().flat_map(|client| &client.token_times).filter(|&&time| time > start).count();
    let rate = tokens as f64 * 1e6 / (sim.now - start) as f64;
    println!("{clients} clients: {rate:.0} tokens/s, {:?}", sim.scheduler.counters());
    rate
}

/// Request `i` of the steady workload: about 512 tokens in and 128 out.
fn steady(i: u32, adapter: Option<Adapter>) -> Request {
    request(adapter, prompt(i, 128 + 389 * i % 769), 32 + 101 * i % 193)
}

/// Draws from 0..n, with k in proportion to 1 / (k + 1).
fn zipf(n: u32) -> impl FnMut() -> u64 {
    let mut total = 0;
    let bounds: Vec<u32> = (1..=n)
        .map(|k| {
            total += 1_000_000 / k;
            total
        })
        .collect();
    let mut rng = Rng(0);
    move || {
        let draw = rng.between(1, total);
        bounds.partition_point(|&bound| bound < draw) as u64
    }
}

/// The load that just fits is 32 requests at their mean final length, with their adapters.
fn assert_oversubscription_is_cheap(pages: u32, mut nth: impl FnMut(u32) -> Request) {
    let config = Config { device_pages: pages, ..reference() };
    let fits = throughput(config.clone(), 32, 300, &mut nth);
    let oversubscribed = throughput(config, 128, 300, &mut nth);
    assert!(oversubscribed >= 0.9 * fits, "{oversubscribed:.0} tokens/s against {fits:.0}");
}

#[test]
fn four_times_the_kv_of_the_pool_keeps_nine_tenths_of_the_throughput() {
    assert_oversubscription_is_cheap(32 * 40, |i| steady(i, None));
    assert_oversubscription_is_cheap(32 * 40, |i| request(None, prompt(i, 512), 128));
}

#[test]
fn oversubscription_is_cheap_when_requests_grow_far_beyond_their_prompts() {
    assert_oversubscription_is_cheap(32 * 32, |i| request(None, prompt(i, 64), 448));
}

#[test]
fn oversubscription_is_cheap_across_many_adapters() {
    assert_oversubscription_is_cheap(32 * (40 + 7), |i| steady(i, adapter((i % 32).into(), 7)));
    let mut popular = zipf(1000);
    assert_oversubscription_is_cheap(32 * 40 + 26 * 7, |i| steady(i, adapter(popular(), 7)));
}

#[test]
fn a_thousand_adapters_keep_nine_tenths_of_the_throughput_of_32() {
    let config = Config { device_pages: 4096, ..reference() };
    let resident = throughput(config.clone(), 64, 600, |i| steady(i, adapter((i % 32).into(), 7)));
    let mut popular = zipf(1000);
    let churning = throughput(config, 64, 1200, |i| steady(i, adapter(popular(), 7)));
    assert!(churning >= 0.9 * resident, "{churning:.0} tokens/s against {resident:.0}");
}

#[test]
fn throughput_rises_up_to_batch_256() {
    let rates = [64, 128, 256].map(|clients| throughput(reference(), clients, 400, |i| steady(i, None)));
    assert!(rates[0] < rates[1] && rates[1] < rates[2], "{rates:?}");
}

#[test]
fn a_burst_that_trickles_in_is_prefilled_in_large_steps() {
    let time_for_burst = |spacing: Micros| {
        let mut sim = Sim::new(reference());
        for i in 0..64 {
            sim.submit(request(None, prompt(i, 512), 128));
            if spacing > 0 {
                sim.run_for(spacing);
            }
        }
        sim.finish();
        (sim.now, sim.steps.iter().filter(|step| step.tokens.len() > 64).count())
    };
    let ((together, _), (trickled, prefill_steps)) = (time_for_burst(0), time_for_burst(100));
    assert!(prefill_steps <= 6, "{prefill_steps} steps");
    assert!(trickled as f64 <= 1.01 * together as f64, "{trickled} µs against {together}");
}

#[test]
fn a_long_prompt_keeps_the_gaps_of_streams_under_six_steps() {
    for tokens_before in [2, 40] {
        let mut sim = Sim::new(reference());
        let streams: Vec<_> = (0..16).map(|i| sim.submit(request(None, prompt(i, 512), 128))).collect();
        sim.run_until_tokens(streams[15], tokens_before);
        let usual = sim.last_step_time;
        sim.serve(request(None, prompt(99, 20_000), 4));
        let gaps = streams.iter().flat_map(|id| sim.clients[id].token_times.windows(2).map(|pair| pair[1] - pair[0]));
        let longest = gaps.max().unwrap();
        assert!(longest < 6 * usual, "{longest} µs against {usual}");
    }
}

#[test]
fn a_replay_of_8000_generated_tokens_keeps_the_gaps_of_streams_under_six_steps() {
    // Growing past the short positions makes it start over, as a preemption does. 1,500 is short enough to pass for
    // a prompt of a burst, beside streams that have only just begun.
    for (generated, tokens_before) in [(8000, 40), (8000, 2), (1500, 2)] {
        let mut sim = Sim::new(Config { short_positions: Some(100 + generated), ..reference() });
        let long = sim.submit(request(None, prompt(99, 100), generated + 4));
        sim.run_until_tokens(long, (generated - tokens_before - 2) as usize);
        let streams: Vec<_> = (0..16).map(|i| sim.submit(request(None, prompt(i, 64), 300))).collect();
        sim.run_until_tokens(streams[15], 1);
        let usual = sim.last_step_time;
        sim.finish();
        assert_eq!(sim.scheduler.counters().recomputed_tokens, u64::from(100 + generated));
        let gaps = streams.iter().flat_map(|id| sim.clients[id].token_times.windows(2).map(|pair| pair[1] - pair[0]));
        let longest = gaps.max().unwrap();
        println!("{generated} generated: {longest} µs against {usual}");
        assert!(usual < 7_000 && longest < 4 * usual, "{longest} µs against {usual}");
    }
}

#[test]
fn eight_samples_of_one_long_prompt_prefill_it_once() {
    // The pool has room for one copy of the prompt, not two.
    let mut sim = Sim::new(Config { device_pages: 1200, ..reference() });
    for seed in 0..8 {
        sim.seed = seed;
        sim.submit(request(adapter(1, 40), prompt(0, 16_000), 10));
    }
    sim.finish();
    assert_eq!(sim.rows_run(), 16_000 + 7 * 16 + 8 * 9);
    assert!(sim.steps.iter().any(|step| step.chunk_slots.len() == 8));
}
