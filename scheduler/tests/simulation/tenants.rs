//! How tenants share a server, and what a flood of adapters or merges leaves the others.

use lorax_scheduler::{AdapterHandle, Config, Request, RequestId, TenantId};

use crate::sim::{Outcome, Sim, adapter, generate, prompt, request, roomy};

fn of_tenant(tenant: u64, request: Request) -> Request {
    Request { tenant: TenantId(tenant), ..request }
}

/// Request `i` of a flood that goes round 1,000 adapters or merges.
fn flooding(tenant: u64, merged: bool, i: u32) -> Request {
    Request { merged, ..of_tenant(tenant, request(adapter((1 + i % 1000).into(), 2), prompt(i, 12), 10 + i % 21)) }
}

fn modest(tenant: u64, i: u32) -> Request {
    of_tenant(tenant, request(adapter(0, 2), prompt(i, 12), 10 + i % 21))
}

#[derive(Debug, Default)]
struct Served {
    tokens: usize,
    /// At once, or by being displaced.
    refusals: usize,
}

/// Runs two crowds of clients. Each client asks again as soon as it has an answer or a refusal, the first crowd's
/// before the second's. The first has the server to itself at the start, and that time is not counted.
fn contend(config: Config, crowds: [(usize, &dyn Fn(u32) -> Request); 2]) -> [Served; 2] {
    const ALONE: u64 = 200_000;
    let mut sim = Sim::new(config);
    let mut served = [Served::default(), Served::default()];
    let (mut live, mut sent) = ([Vec::<RequestId>::new(), Vec::new()], [Vec::new(), Vec::new()]);
    while sim.now < 3_000_000 {
        for (crowd, (clients, nth)) in crowds.iter().enumerate().take(if sim.now < ALONE { 1 } else { 2 }) {
            live[crowd].retain(|id| sim.clients[id].outcome.is_none());
            while live[crowd].len() < *clients {
                let Ok(id) = sim.try_submit(nth(sent[crowd].len() as u32)) else {
                    served[crowd].refusals += 1;
                    break;
                };
                live[crowd].push(id);
                sent[crowd].push(id);
            }
        }
        assert!(sim.advance(u64::MAX));
    }
    for (served, sent) in served.iter_mut().zip(sent) {
        for client in sent.iter().map(|id| &sim.clients[id]) {
            served.tokens += client.token_times.iter().filter(|&&time| time > ALONE).count();
            served.refusals += usize::from(matches!(client.outcome, Some(Outcome::Failed(_))));
        }
    }
    println!("{served:?}");
    served
}

fn wide() -> Config {
    Config { slots: 128, max_step_generated_tokens: 128, max_step_tokens_while_streaming: 128, ..roomy() }
}

#[test]
fn a_flood_of_a_thousand_adapters_or_merges_leaves_another_tenant_two_fifths_of_the_tokens_and_no_refusal() {
    let short_of_slots = Config { max_concurrent_requests: 128, ..roomy() };
    let short_of_pages = Config { device_pages: 150, max_concurrent_requests: 128, ..wide() };
    let short_of_places = Config { max_concurrent_requests: 64, ..wide() };
    for config in [short_of_slots, short_of_pages, short_of_places] {
        for merged in [false, true] {
            let [flood, other] =
                contend(config.clone(), [(1000, &|i| flooding(1, merged, i)), (32, &|i| modest(2, i))]);
            assert!(flood.refusals > 0 && other.refusals == 0, "{other:?} under {config:?}");
            let share = other.tokens as f64 / (flood.tokens + other.tokens) as f64;
            assert!((0.4..0.6).contains(&share), "{share} under {config:?}");
        }
    }
}

#[test]
fn eighty_clients_with_a_merge_each_leave_eight_on_an_adapter_their_share_at_a_limit_of_64() {
    for tenant in [1, 2] {
        for config in [wide(), roomy()] {
            let config = Config { max_concurrent_requests: 64, ..config };
            let eight = (8, &(|i| modest(tenant, i)) as &dyn Fn(u32) -> Request);
            let [_, alone] = contend(config.clone(), [(1, &|i| flooding(1, true, i)), eight]);
            let [merges, beside] = contend(config, [(80, &|i| flooding(1, true, i)), eight]);
            assert!(merges.refusals > 0 && beside.refusals == 0, "{beside:?}");
            assert!(beside.tokens * 10 >= alone.tokens * 8, "{beside:?} against {alone:?}");
        }
    }
}

#[test]
fn a_tenant_that_the_disk_holds_back_does_not_take_every_copy() {
    for host_pages in [0, 4096] {
        let mut sim = Sim::new(Config { host_pages, ..wide() });
        for i in 0..8 {
            sim.submit(of_tenant(2, request(None, prompt(i, 12), 300)));
        }
        for i in 0..200 {
            sim.slow.insert(AdapterHandle(u64::from(1 + i)), 100_000);
            sim.submit(flooding(1, false, i));
        }
        sim.run_for(450_000);
        let cold = sim.submit(modest(2, 0));
        sim.run_for(130_000);
        assert!(!sim.clients[&cold].token_times.is_empty());
    }
}

#[test]
fn a_tenant_that_runs_one_request_on_each_of_many_adapters_is_preempted_for_another() {
    let mut sim = Sim::new(roomy());
    for i in 0..40 {
        sim.submit(Request { task: generate(500), ..flooding(1, false, i) });
    }
    sim.run_for(100_000);
    let finished = sim.steps_finished();
    let id = sim.submit(of_tenant(2, request(None, prompt(0, 8), 2)));
    sim.run_until(|sim| sim.finished(id));
    assert!(sim.clients[&id].first_step.unwrap() - finished <= 4);
    assert_eq!(sim.scheduler.counters().preemptions, 1);
}

#[test]
fn tenants_share_an_adapter_but_never_a_prefix() {
    let mut sim = Sim::new(roomy());
    let hits = [1, 2, 1, 2].map(|id| sim.serve(of_tenant(id, request(adapter(1, 2), prompt(0, 30), 1))).cached_tokens);
    assert_eq!(hits, [0, 0, 28, 28]);
    assert_eq!(sim.scheduler.counters().loads_from_disk, 1);
}
