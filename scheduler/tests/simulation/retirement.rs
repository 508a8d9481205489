//! A version that was overwritten or deleted gives back all that it held.

use lorax_scheduler::{AdapterHandle, Event, Tier};

use crate::sim::{Sim, adapter, prompt, request, roomy};

const RETIRE: Event = Event::Retire(AdapterHandle(1));

#[test]
fn its_pages_and_prefixes_come_back_and_no_others() {
    let mut sim = Sim::new(roomy());
    sim.serve(request(adapter(2, 3), prompt(1, 21), 2));
    sim.serve(request(None, prompt(1, 21), 2));
    let before = sim.scheduler.gauges();
    sim.serve(request(adapter(1, 5), prompt(1, 41), 2));
    let held = sim.scheduler.gauges();
    assert_eq!((held.free_pages, held.used_host_pages), (before.free_pages - 15, before.used_host_pages + 5));

    sim.scheduler.handle(RETIRE);
    sim.finish();
    assert_eq!(sim.scheduler.gauges(), before);
    assert_eq!(sim.serve(request(adapter(2, 3), prompt(1, 21), 2)).cached_tokens, 20);
    assert_eq!(sim.serve(request(adapter(1, 5), prompt(1, 41), 2)).cached_tokens, 0);
}

#[test]
fn it_stays_while_a_request_needs_it() {
    let mut sim = Sim::new(roomy());
    let id = sim.submit(request(adapter(1, 5), prompt(1, 9), 20));
    sim.run_until_tokens(id, 3);
    sim.scheduler.handle(RETIRE);
    sim.finish();
    assert!(sim.finished(id));
    assert_eq!(sim.tier(1), Some(Tier::Device));
}

#[test]
fn it_waits_for_the_steps_that_a_cancelled_request_left_in_flight() {
    let mut sim = Sim::new(roomy());
    let id = sim.submit(request(adapter(1, 5), prompt(1, 9), 20));
    sim.run_until_tokens(id, 3);
    sim.cancel(id);
    sim.scheduler.handle(RETIRE);
    sim.poll();
    assert_eq!(sim.tier(1), Some(Tier::Device));
    sim.finish();
    assert_eq!(sim.scheduler.gauges().free_pages, roomy().device_pages);
}
