//! Plants one fault at a time between the scheduler and the shard, to show that the simulation notices.

use lorax_scheduler::{Action, AdapterHandle, CacheGroup, Config, Step};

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

/// Frees the cached block 0 of a window of 8, and resumes at `position`. Row 10 is the last that reads the block.
fn free_first_window_block_before(position: u32) {
    let mut sim = Sim::new(Config { cache_groups: vec![CacheGroup::Window { pages: 1, window: 8 }], ..roomy() });
    sim.serve(request(None, prompt(0, position + 1), 1));
    sim.inject(Action::PagesFreed(vec![sim.steps[0].block_pages[0]]));
    sim.submit(request(None, prompt(0, position + 1), 1));
    while sim.advance(u64::MAX) {}
}

#[test]
fn a_page_behind_the_window_is_not_missed() {
    free_first_window_block_before(12);
}

#[test]
#[should_panic(expected = "lacks rows")]
fn a_cached_window_page_that_was_freed_is_caught() {
    free_first_window_block_before(8);
}

#[test]
#[should_panic(expected = "while a step in flight names it")]
fn a_window_page_freed_one_block_early_is_caught() {
    let window = CacheGroup::Window { pages: 1, window: 8 };
    let mut sim = Sim::new(Config { cache_groups: vec![CacheGroup::Full { pages: 1 }, window], ..roomy() });
    let mut pages = Vec::<u32>::new();
    sim.tamper = Box::new(move |action| match action {
        Action::Step(step) => {
            pages.extend(step.block_groups.iter().zip(&step.block_pages).filter(|it| *it.0 == 1).map(|it| it.1));
        }
        Action::PagesFreed(freed) if freed[..] == pages[..1] => freed.push(pages[1]),
        _ => {}
    });
    sim.serve(request(None, prompt(0, 2), 30));
}

/// Two prompts leave snapshots at 8 and at 16 each, and the second is then asked again.
fn restore_from(snapshot: usize) {
    let mut sim = Sim::new(Config { cache_groups: vec![CacheGroup::State { pages: 3 }], chunk_grid: 8, ..roomy() });
    for topic in [0, 1] {
        sim.serve(request(None, prompt(topic, 18), 1));
    }
    let pages = sim.steps.iter().flat_map(|step| &step.snapshots).nth(snapshot).unwrap().pages.clone();
    sim.tamper = Box::new(move |action| {
        if let Action::Step(step) = action {
            step.restores[0].pages.clone_from(&pages);
        }
    });
    sim.serve(request(None, prompt(1, 18), 1));
}

#[test]
fn the_right_snapshot_passes() {
    restore_from(3);
}

#[test]
#[should_panic(expected = "the wrong snapshot")]
fn a_snapshot_of_another_position_is_caught() {
    restore_from(2);
}

#[test]
#[should_panic(expected = "wrong token")]
fn a_snapshot_of_another_prompt_is_caught() {
    restore_from(1);
}
