//! How adapters move between disk, host and device.

use lorax_scheduler::{Action, AdapterHandle, Config, CopyError, Failure, Tier};

use crate::sim::{Outcome, Sim, adapter, prompt, request, roomy};

fn loads(sim: &Sim) -> (u64, u64) {
    (sim.scheduler.counters().loads_from_disk, sim.scheduler.counters().loads_from_host)
}

#[test]
fn a_cold_adapter_delays_nobody_else() {
    let mut sim = Sim::new(Config { slots: 1, ..roomy() });
    sim.slow.insert(AdapterHandle(1), 10_000_000);
    let ids = [adapter(1, 4), None, adapter(2, 4)].map(|adapter| sim.submit(request(adapter, prompt(0, 8), 8)));
    sim.run_for(150_000);
    assert_eq!(ids.map(|id| sim.finished(id)), [false, true, true]);
    sim.finish();
    assert!(sim.finished(ids[0]));
}

#[test]
fn a_stuck_disk_does_not_delay_an_adapter_on_the_host() {
    let mut sim = Sim::new(Config { device_pages: 40, ..roomy() });
    sim.serve(request(adapter(0, 4), prompt(0, 8), 1));
    sim.serve(request(None, prompt(0, 159), 1));
    for id in 1..20 {
        sim.slow.insert(AdapterHandle(id), 10_000_000);
        sim.submit(request(adapter(id, 2), prompt(0, 8), 1));
    }
    assert_eq!(sim.tier(0), Some(Tier::Host));
    let staged = sim.submit(request(adapter(0, 4), prompt(0, 8), 1));
    sim.run_for(10_000);
    assert!(sim.finished(staged));
    sim.finish();
}

#[test]
fn a_waiting_request_brings_its_adapter_only_as_far_as_the_host() {
    let mut sim = Sim::new(Config { slots: 1, ..roomy() });
    let running = sim.submit(request(None, prompt(0, 8), 50));
    sim.submit(request(adapter(1, 4), prompt(0, 8), 8));
    sim.run_until_tokens(running, 40);
    assert_eq!(sim.tier(1), Some(Tier::Host));
    assert_eq!(sim.scheduler.gauges().adapter_pages, 0);
    sim.finish();
    assert_eq!(sim.tier(1), Some(Tier::Device));
}

#[test]
fn one_load_serves_every_request_for_an_adapter() {
    let mut sim = Sim::new(roomy());
    for topic in 0..40 {
        sim.submit(request(adapter(1, 4), prompt(topic, 8), 8));
    }
    sim.finish();
    assert_eq!(loads(&sim), (1, 1));
}

#[test]
fn an_adapter_that_the_host_cannot_hold_is_uploaded_straight_from_disk() {
    for host_pages in [0, 3] {
        let mut sim = Sim::new(Config { host_pages, ..roomy() });
        assert_eq!(sim.serve(request(adapter(1, 4), prompt(0, 8), 8)).token_times.len(), 8);
        assert_eq!(loads(&sim), (1, 0));
    }
}

#[test]
fn a_queue_of_more_adapters_than_the_host_holds_reads_each_from_disk_once() {
    let mut sim = Sim::new(Config { slots: 2, device_pages: 20, host_pages: 12, ..roomy() });
    for id in 0..50 {
        sim.submit(request(adapter(id, 4), prompt(0, 8), 8));
    }
    sim.finish();
    assert_eq!(sim.scheduler.counters().loads_from_disk, 50);
    assert!(sim.scheduler.counters().host_evictions > 40);
}

#[test]
fn a_failed_load_fails_the_requests_of_that_adapter_and_the_next_one_tries_again() {
    for host_pages in [0, 64] {
        let mut sim = Sim::new(Config { host_pages, ..roomy() });
        let error = CopyError { message: "the file is cut short".into(), damaged: true };
        sim.failing.insert(AdapterHandle(1), error.clone());
        let [first, second, other] = [1, 1, 2].map(|id| sim.submit(request(adapter(id, 4), prompt(0, 8), 8)));
        sim.finish();
        for id in [first, second] {
            assert_eq!(sim.clients[&id].outcome, Some(Outcome::Failed(Failure::LoadFailed(error.clone()))));
        }
        assert!(sim.finished(other));
        assert_eq!(sim.serve(request(adapter(1, 4), prompt(0, 8), 8)).token_times.len(), 8);
    }
}

#[test]
fn an_upload_keeps_its_pages_after_its_request_has_left() {
    let mut sim = Sim::new(Config { device_pages: 10, host_pages: 0, ..roomy() });
    sim.slow.insert(AdapterHandle(1), 1_000_000);
    let stream = sim.submit(request(None, prompt(0, 4), 30));
    let cold = sim.submit(request(adapter(1, 6), prompt(0, 4), 1));
    sim.cancel(cold);
    sim.run_for(900_000);
    assert_eq!(sim.clients[&stream].token_times.len(), 13);
    sim.finish();
    assert!(sim.finished(stream));
}

#[test]
fn an_adapter_is_forgotten_once_no_tier_holds_it() {
    let mut sim = Sim::new(Config { device_pages: 10, host_pages: 0, ..roomy() });
    sim.serve(request(adapter(1, 6), prompt(0, 4), 1));
    sim.scheduler.submit(request(None, prompt(0, 30), 1)).unwrap();
    let actions: Vec<_> = std::iter::from_fn(|| sim.scheduler.poll_action()).collect();
    assert!(actions.contains(&Action::AdapterForgotten(AdapterHandle(1))));
    assert_eq!(sim.scheduler.adapters(), []);
}

#[test]
fn an_adapter_that_is_wanted_again_before_the_next_poll_is_not_reported_unused() {
    let mut sim = Sim::new(roomy());
    let first = sim.submit(request(adapter(1, 4), prompt(0, 8), 50));
    sim.run_until_tokens(first, 1);
    sim.cancel(first);
    let second = sim.submit(request(adapter(1, 4), prompt(0, 8), 8));
    sim.finish();
    assert!(sim.finished(second));
}
