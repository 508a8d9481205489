//! Plants one fault at a time between the scheduler and the shard, to show that the simulation notices.

use lorax_scheduler::{Action, AdapterHandle, Config, Step};

use crate::sim::{Sim, adapter, prompt, request, roomy};

fn run_with(tamper: impl FnMut(&mut Action) + 'static) {
    let mut sim = Sim::new(Config { device_pages: 40, ..roomy() });
    sim.serve(request(adapter(1, 2), prompt(0, 1), 1));
    sim.serve(request(adapter(2, 2), prompt(0, 1), 1));
    sim.tamper = Box::new(tamper);
    for id in [1, 2] {
        sim.submit(request(adapter(id, 2), prompt(0, 10), 20));
    }
    sim.finish();
}

fn run_with_steps(mut tamper: impl FnMut(&mut Step) + 'static) {
    run_with(move |action| {
        if let Action::Step(step) = action {
            tamper(step);
        }
    });
}

#[test]
fn the_scene_passes_without_a_fault() {
    run_with(|_| {});
}

#[test]
#[should_panic(expected = "has two owners")]
fn a_page_given_to_two_requests_is_caught() {
    run_with_steps(|step| {
        if let [first, .., last] = step.block_pages.as_mut_slice() {
            *last = *first;
        }
    });
}

#[test]
#[should_panic(expected = "wrong token")]
fn a_wrong_placeholder_is_caught() {
    run_with_steps(|step| {
        if step.admissions.len() == 2 {
            step.tokens[3] = Step::LAST_SAMPLED;
        }
    });
}

#[test]
#[should_panic(expected = "wrong token")]
fn the_wrong_adapter_is_caught() {
    run_with_steps(|step| step.admissions.iter_mut().for_each(|admission| admission.adapter = Some(AdapterHandle(1))));
}

#[test]
#[should_panic(expected = "while a step in flight names it")]
fn a_page_freed_under_a_step_in_flight_is_caught() {
    let mut named = Vec::new();
    run_with(move |action| match action {
        Action::Step(step) => named.extend(&step.block_pages),
        Action::Token { .. } => *action = Action::PagesFreed(named.clone()),
        _ => {}
    });
}

#[test]
#[should_panic(expected = "leaked")]
fn a_leaked_page_is_caught() {
    run_with(|action| {
        if let Action::PagesFreed(pages) = action {
            pages.pop();
        }
    });
}
