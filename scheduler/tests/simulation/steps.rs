//! What goes into a step.

use lorax_scheduler::{Action, Admission, Config, Scheduler, Step};

use crate::sim::{Sim, prompt, request, roomy};

#[test]
fn an_idle_shard_gets_two_steps_at_once_and_the_second_uses_the_placeholder() {
    let mut scheduler = Scheduler::new(roomy());
    let request = scheduler.submit(request(None, vec![7, 8, 9, 10], 5)).unwrap();
    let prefill = Step {
        id: 1,
        admissions: vec![Admission { request, prompt_tokens: 4, ..Admission::default() }],
        block_groups: vec![0],
        block_slots: vec![0],
        block_indices: vec![0],
        block_pages: vec![0],
        chunk_slots: vec![0],
        chunk_starts: vec![0],
        chunk_lengths: vec![4],
        chunk_samples: vec![true],
        tokens: vec![7, 8, 9, 10],
        ..Step::default()
    };
    let decode = Step {
        id: 2,
        admissions: Vec::new(),
        block_indices: vec![1],
        block_pages: vec![1],
        chunk_starts: vec![4],
        chunk_lengths: vec![1],
        tokens: vec![Step::LAST_SAMPLED],
        ..prefill.clone()
    };
    let actions: Vec<_> = std::iter::from_fn(|| scheduler.poll_action()).collect();
    assert_eq!(actions, [Action::Started { request, cached_tokens: 0 }, Action::Step(prefill), Action::Step(decode)]);
}

/// The chunks that a prompt is cut into when it arrives beside a stream of so many tokens, or beside none.
fn chunks_of(prompt_tokens: u32, stream_tokens: Option<usize>) -> Vec<u32> {
    let mut sim = Sim::new(roomy());
    if let Some(tokens) = stream_tokens {
        let stream = sim.submit(request(None, prompt(0, 1), 100));
        sim.run_until_tokens(stream, tokens);
    }
    sim.serve(request(None, prompt(1, prompt_tokens), 1));
    sim.steps.iter().flat_map(|step| step.chunk_lengths.clone()).filter(|&length| length > 1).collect()
}

#[test]
fn prompts_use_the_large_budget_when_nothing_streams() {
    assert_eq!(chunks_of(600, None), [256, 256, 88]);
}

#[test]
fn an_established_stream_holds_prompts_to_the_small_budget() {
    assert_eq!(chunks_of(60, Some(20)), [32, 28]);
}

#[test]
fn a_stream_that_has_just_begun_holds_back_only_long_prompts() {
    assert_eq!(chunks_of(60, Some(1)), [60]);
    assert_eq!(chunks_of(80, Some(1)), [32, 32, 16]);
}

#[test]
fn the_small_budget_stretches_rather_than_leave_a_tiny_remainder() {
    assert_eq!(chunks_of(67, Some(20)), [32, 35]);
}

#[test]
fn a_slot_is_given_away_as_soon_as_its_last_step_is_sent() {
    let mut sim = Sim::new(Config { slots: 1, ..roomy() });
    let [_, second] = [0, 1].map(|topic| sim.submit(request(None, prompt(topic, 8), 1)));
    sim.poll();
    assert_eq!(sim.clients[&second].first_step, Some(2));
    sim.finish();
}
