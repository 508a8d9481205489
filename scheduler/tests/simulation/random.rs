//! Seeded random servers and traffic: arrivals, cancels, slow and failed loads, full memory and shared prefixes.

use std::sync::Arc;

use lorax_scheduler::{
    AdapterHandle, CacheGroup, CacheSalt, Config, CopyError, Counters, Event, Failure, Generate, Pause, Prediction,
    Refusal, Request, Speculation, Task, TenantId,
};

use crate::sim::{Outcome, Rng, Sim, adapter, request, roomy, speculation};

fn random_config(rng: &mut Rng) -> Config {
    let slots = rng.pick(&[1, 2, 4, 8, 16]);
    let block_tokens = rng.pick(&[1, 2, 4, 4, 8]);
    Config {
        block_tokens,
        device_pages: rng.between(60, 240) / block_tokens + 6,
        host_pages: rng.pick(&[0, 3, 8, 40]),
        slots,
        max_step_tokens: rng.pick(&[3, 16, 64]),
        max_step_tokens_while_streaming: rng.pick(&[1, 5, 16]),
        double_cost_position: rng.pick(&[4, 40, u32::MAX]),
        replay_double_cost_position: rng.pick(&[2, 20, u32::MAX]),
        max_step_generated_tokens: slots + rng.pick(&[0, 3, 20]),
        max_concurrent_requests: rng.pick(&[6, 30, 1000]),
        prefix_cache: !rng.one_in(5),
        max_kv_tokens: rng.one_in(5).then(|| rng.between(40, 100)),
        short_positions: rng.pick(&[None, None, Some(17)]),
        ..roomy()
    }
}

/// Any mix of groups but a lone full one, in a pool of a few requests.
fn random_groups(rng: &mut Rng) -> Config {
    let mut config = random_config(rng);
    let (has_full, windows, has_state) = loop {
        let mix = (rng.one_in(2), rng.between(0, 2), rng.one_in(2));
        if mix.1 > 0 || mix.2 {
            break mix;
        }
    };
    let mut groups = Vec::from_iter(has_full.then(|| CacheGroup::Full { pages: rng.between(1, 2) }));
    groups.extend((0..windows).map(|_| CacheGroup::Window { pages: rng.between(1, 3), window: rng.between(2, 20) }));
    config.device_pages *= groups.iter().map(|group| group.pages()).sum::<u32>().max(1);
    config.device_pages /= if has_full { 1 } else { rng.between(1, 2) };
    if has_state {
        let pages = rng.between(1, 9);
        groups.insert(rng.between(0, groups.len() as u32) as usize, CacheGroup::State { pages });
        config.device_pages += pages * rng.between(1, 6);
        config.chunk_grid = rng.pick(&[2, 4, 8]);
        config.max_step_tokens = config.max_step_tokens.max(config.chunk_grid);
    }
    Config { cache_groups: groups, max_total_tokens: 300, ..config }
}

fn random_speculation(rng: &mut Rng) -> Config {
    let config = if rng.one_in(2) { random_config(rng) } else { random_groups(rng) };
    let (max_sampled_rows, round_trip) = (config.slots + rng.pick(&[2, 40]), rng.pick(&[0.0, 1_000.0, 20_000.0]));
    Config {
        speculation: speculation(rng.pick(&[1, 3, 15])).map(|it| Speculation { max_sampled_rows, round_trip, ..it }),
        max_step_generated_tokens: config.max_step_generated_tokens + rng.pick(&[1, 30]),
        ..config
    }
}

/// Gives it a prediction that is right, wrong, or right in part.
fn predict(rng: &mut Rng, sim: &Sim, request: &mut Request) {
    let odds = rng.pick(&[1, 4, 1000, 1000]);
    let tokens: Vec<_> = sim.answer(request).into_iter().map(|token| token ^ u32::from(rng.one_in(odds))).collect();
    if let Task::Generate(generate) = &mut request.task {
        generate.prediction = Some(Arc::new(Prediction::new(&tokens)));
    }
}

/// With two tokens in the vocabulary, and most of them 0, prompts share prefixes of every length.
fn random_request(rng: &mut Rng, adapters: u32, tenants: u32) -> Request {
    let id = rng.between(0, adapters).min(rng.between(0, adapters));
    let prompt: Vec<u32> = (0..rng.between(1, 40)).map(|_| rng.one_in(12).into()).collect();
    let adapter = if id == 1 { None } else { adapter(id.into(), 1 + id % 6) };
    let last = prompt.len() as u32 - 1;
    let task = match rng.between(0, 15) {
        0 => Task::Score { prompt_logprobs: rng.pick(&[None, Some(0)]) },
        1 => Task::Pool { start: rng.pick(&[0, last]) },
        2 => Task::Pool { start: rng.between(0, last) },
        _ => Task::Generate(Generate {
            max_new_tokens: rng.between(1, 30),
            end_tokens: if rng.one_in(4) { vec![1] } else { Vec::new() },
            needs_history: rng.one_in(3),
            prompt_logprobs: rng.one_in(8).then_some(0),
            prediction: None,
        }),
    };
    Request {
        task,
        tenant: TenantId(rng.between(1, tenants).into()),
        merged: id % 3 == 2,
        cache_salt: rng.one_in(10).then_some(CacheSalt([1; 16])),
        priority: rng.pick(&[0, 0, 0, 0, -1, 1]),
        ..request(adapter, prompt, 1)
    }
}

fn simulate(seed: u64, random_config: fn(&mut Rng) -> Config) -> Sim {
    println!("seed {seed}");
    let rng = &mut Rng(seed << 32);
    let config = random_config(rng);
    let mut sim = Sim::with_vocabulary(config.clone(), 2);
    let (adapters, pause) = (rng.pick(&[1, 4, 20]), rng.pick(&[2_000, 40_000, 150_000]));
    let (tenants, mut tokens) = (rng.pick(&[1, 1, 2, 5]), 0);
    for _ in 0..100 {
        let mut request = random_request(rng, adapters, tenants);
        let length = request.total_tokens();
        sim.seed = rng.between(0, 3).into();
        if config.speculation.is_some() && !rng.one_in(4) {
            predict(rng, &sim, &mut request);
        }
        match sim.try_submit(request) {
            Ok(_) => tokens += length,
            Err(refusal) => assert!(
                matches!(refusal, Refusal::TooLong { .. } | Refusal::AdapterTooLarge { .. } | Refusal::Overloaded),
                "{refusal:?}"
            ),
        }
        let unlucky = AdapterHandle(rng.between(0, adapters).into());
        match rng.between(0, 29) {
            0 => drop(sim.failing.insert(unlucky, CopyError { message: "no".into(), damaged: rng.one_in(2) })),
            1 => drop(sim.slow.insert(unlucky, rng.pick(&[0, 30_000, 300_000]))),
            2..8 if !sim.live.is_empty() => sim.cancel(rng.pick(&sim.live)),
            8..11 => sim.scheduler.handle(Event::Retire(unlucky)),
            11 => sim.shard.diverged = Some(unlucky),
            12..18 => sim.shard.diverged = None,
            18 if rng.one_in(3) => sim.scheduler.handle(Event::ResetPrefixCache),
            19 if rng.one_in(3) => {
                sim.scheduler.handle(Event::Pause(rng.pick(&[Pause::Keep, Pause::Wait, Pause::Abort])));
            }
            20..26 => sim.scheduler.handle(Event::Resume),
            26.. => {
                let drafting = sim.live.iter().copied().find(|id| sim.clients[id].drafts.accepted > 0);
                drafting.into_iter().for_each(|id| sim.cancel(id));
            }
            _ => {}
        }
        if !rng.one_in(3) {
            sim.run_for(rng.between(0, pause).into());
        }
    }
    sim.scheduler.handle(Event::Resume);
    sim.finish();

    let counters = sim.scheduler.counters();
    let admissions = sim.clients.len() as u64 + counters.preemptions;
    assert!(counters.preemptions <= sim.clients.len() as u64, "{counters:?}");
    assert!(counters.recomputed_tokens <= tokens / 2, "{counters:?} for {tokens} tokens");
    assert!(counters.loads_from_disk <= admissions && counters.loads_from_host <= admissions, "{counters:?}");

    // A leaked reservation would leave no room for this.
    let longest = sim.scheduler.longest_sequence(0);
    let outcome = &sim.serve(request(None, vec![1; longest as usize - 1], 1)).outcome;
    assert!(matches!(outcome, Some(Outcome::Finished(_))));
    sim
}

/// `SCHEDULER_SEEDS=100000` makes a soak of it. Returns the share of the runs that are `notable`.
fn assert_random_traffic_passes(random_config: fn(&mut Rng) -> Config, notable: fn(&Sim) -> bool) -> f64 {
    let seeds = std::env::var("SCHEDULER_SEEDS").map_or(300, |seeds| seeds.parse().expect("a number of seeds"));
    let (mut counters, mut outcomes, mut noted) = (Vec::new(), Vec::new(), 0);
    for sim in (0..seeds).map(|seed| simulate(seed, random_config)) {
        noted += u32::from(notable(&sim));
        counters.push(sim.scheduler.counters());
        for outcome in sim.clients.into_values().map(|client| client.outcome.expect("every request ends")) {
            if !outcomes.contains(&outcome) {
                outcomes.push(outcome);
            }
        }
    }

    // The audit proves little unless the hard things happened, often.
    let runs_with = |count: fn(&Counters) -> u64| counters.iter().filter(|counters| count(counters) > 0).count() as u64;
    assert!(runs_with(|counters| counters.preemptions) > seeds / 4);
    assert!(runs_with(|counters| counters.prefix_hit_tokens) > seeds / 4);
    assert!(runs_with(|counters| counters.device_evictions) > seeds / 4);
    assert!(runs_with(|counters| counters.host_evictions) > seeds / 10);
    assert!(outcomes.contains(&Outcome::Cancelled) && outcomes.contains(&Outcome::Failed(Failure::Displaced)));
    assert!(outcomes.contains(&Outcome::Read) && outcomes.contains(&Outcome::Failed(Failure::Aborted)));
    assert!(outcomes.contains(&Outcome::Failed(Failure::NonFiniteLogits)));
    assert!(outcomes.iter().any(|outcome| matches!(outcome, Outcome::Failed(Failure::LoadFailed(_)))));
    f64::from(noted) / seeds as f64
}

#[test]
fn random_traffic_passes_the_audit_and_wastes_little() {
    assert_random_traffic_passes(random_config, |_| true);
}

#[test]
fn random_traffic_passes_the_audit_with_any_mix_of_cache_groups() {
    let restores = |sim: &Sim| sim.steps.iter().any(|step| !step.restores.is_empty());
    assert!(assert_random_traffic_passes(random_groups, restores) > 0.25);
}

#[test]
fn random_traffic_passes_the_audit_with_drafts() {
    let mixes_everything = |sim: &Sim| {
        let mut clients = sim.clients.values().filter(|client| client.drafts.accepted > 0);
        clients.clone().any(|client| client.drafts.rejected > 0)
            && clients.any(|client| client.outcome == Some(Outcome::Cancelled))
            && sim.scheduler.counters().preemptions > 0
    };
    assert!(assert_random_traffic_passes(random_speculation, mixes_everything) > 0.25);
}

#[test]
fn the_same_inputs_give_the_same_steps() {
    for seed in 0..10 {
        let config = [random_config, random_groups, random_speculation][seed as usize % 3];
        assert_eq!(simulate(seed, config).steps, simulate(seed, config).steps);
    }
}
