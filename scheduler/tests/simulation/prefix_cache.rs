//! Which KV is shared, and with whom.

use lorax_scheduler::{AdapterHandle, CacheSalt, Config, Failure, Request, Task};

use crate::sim::{Outcome, Sim, adapter, prompt, request, roomy};

#[test]
fn a_hit_covers_whole_blocks_up_to_the_first_difference() {
    let mut sim = Sim::new(roomy());
    sim.serve(request(None, prompt(0, 30), 2));
    let mut edited = prompt(0, 30);
    edited[14] += 1;
    assert_eq!(sim.serve(request(None, edited, 2)).cached_tokens, 12);
    assert_eq!(sim.serve(request(None, prompt(0, 50), 2)).cached_tokens, 28);
    assert_eq!(sim.scheduler.counters().prefix_hit_tokens, 40);
}

#[test]
fn a_full_hit_recomputes_its_last_block() {
    let mut sim = Sim::new(roomy());
    sim.serve(request(None, prompt(0, 30), 2));
    assert_eq!(sim.serve(request(None, prompt(0, 16), 2)).cached_tokens, 12);
}

#[test]
fn adapters_never_share_kv() {
    let mut sim = Sim::new(roomy());
    for cached_tokens in [0, 28] {
        for adapter in [None, adapter(1, 2), adapter(2, 2)] {
            assert_eq!(sim.serve(request(adapter, prompt(0, 30), 2)).cached_tokens, cached_tokens);
        }
    }
}

#[test]
fn a_sequence_that_grows_long_starts_over_and_shares_kv_only_with_long_ones() {
    let mut sim = Sim::new(Config { short_positions: Some(20), ..roomy() });
    assert_eq!(sim.serve(request(None, prompt(0, 18), 8)).answer.len(), 8);
    let admissions = sim.steps.iter().flat_map(|step| &step.admissions);
    assert_eq!(admissions.map(|admission| admission.long_rope).collect::<Vec<_>>(), [false, true]);
    assert_eq!(sim.rows_run(), 20 + 25);

    sim.serve(request(None, prompt(1, 18), 2));
    assert_eq!(sim.serve(request(None, prompt(1, 30), 2)).cached_tokens, 0);
    assert_eq!(sim.serve(request(None, prompt(0, 30), 2)).cached_tokens, 16);
}

#[test]
fn generated_tokens_never_enter_the_cache() {
    let mut sim = Sim::new(roomy());
    let mut conversation = prompt(0, 10);
    conversation.extend(sim.serve(request(None, prompt(0, 10), 20)).answer.iter().map(|&(token, _)| token));
    assert_eq!(sim.serve(request(None, conversation, 2)).cached_tokens, 8);
}

#[test]
fn the_cache_can_be_off() {
    let mut sim = Sim::new(Config { prefix_cache: false, ..roomy() });
    sim.serve(request(None, prompt(0, 30), 1));
    sim.serve(request(None, prompt(0, 30), 1));
    assert_eq!(sim.rows_run(), 60);
}

#[test]
fn only_requests_with_the_same_salt_share_a_prefix() {
    let mut sim = Sim::new(roomy());
    let hits = [Some(1), None, Some(2), Some(1), None].map(|salt| {
        let cache_salt = salt.map(|byte| CacheSalt([byte; 16]));
        sim.serve(Request { cache_salt, ..request(None, prompt(0, 30), 1) }).cached_tokens > 0
    });
    assert_eq!(hits, [false, false, false, true, true]);
}

#[test]
fn a_shared_prefill_is_taken_over_when_its_request_leaves() {
    // A budget that is no multiple of the block makes the handover fall inside one.
    let mut sim = Sim::new(Config { max_step_tokens: 25, ..roomy() });
    let [first, second] = [0, 1].map(|_| sim.submit(request(None, prompt(0, 200), 1)));
    sim.cancel(first);
    sim.finish();
    assert_eq!(sim.clients[&second].cached_tokens, 50);
    assert_eq!(sim.rows_run(), 200);
}

#[test]
fn a_prefix_is_evicted_from_its_end() {
    let mut sim = Sim::new(Config { device_pages: 10, ..roomy() });
    sim.serve(request(None, prompt(0, 33), 1));
    sim.serve(request(None, prompt(1, 1), 19));
    assert_eq!(sim.serve(request(None, prompt(0, 33), 1)).cached_tokens, 20);
}

#[test]
fn a_prompt_that_is_scored_runs_whole() {
    let mut sim = Sim::new(Config { max_step_tokens: 7, ..roomy() });
    sim.serve(request(None, prompt(0, 30), 1));
    for tokens in [1, 30] {
        let scored = Request { task: Task::Score { prompt_logprobs: Some(0) }, ..request(None, prompt(0, tokens), 1) };
        assert_eq!(sim.serve(scored).cached_tokens, 0);
    }
    assert_eq!(sim.steps.iter().flat_map(|step| &step.scorings).map(|it| it.targets.len()).sum::<usize>(), 29);
}

#[test]
fn only_the_rows_before_those_that_are_pooled_come_from_the_cache() {
    let mut sim = Sim::new(Config { max_step_tokens: 7, ..roomy() });
    let pool = |start| Request { task: Task::Pool { start }, ..request(None, prompt(0, 30), 1) };
    assert_eq!([29, 29, 10, 0].map(|start| sim.serve(pool(start)).cached_tokens), [0, 28, 8, 0]);
    assert!(sim.clients.values().all(|client| client.outcome == Some(Outcome::Read)));
    assert!(!sim.steps.iter().any(|step| step.chunk_samples.contains(&true)));
}

#[test]
fn the_blocks_of_a_request_with_non_finite_logits_leave_the_cache() {
    // With one new token it has let go of its blocks before it is known to have failed.
    for new_tokens in [1, 5] {
        let mut sim = Sim::new(roomy());
        let of_topic = |topic| request(adapter(1, 2), prompt(topic, 30), new_tokens);
        sim.serve(of_topic(1));
        sim.shard.diverged = Some(AdapterHandle(1));
        assert_eq!(sim.serve(of_topic(0)).outcome, Some(Outcome::Failed(Failure::NonFiniteLogits)));
        assert_eq!(sim.scheduler.gauges().cached_pages, 7);
        sim.shard.diverged = None;
        assert_eq!([0, 0, 1].map(|topic| sim.serve(of_topic(topic)).cached_tokens), [0, 28, 28]);
    }
}
