//! How requests are refused, and how they end.

use lorax_scheduler::{AdapterHandle, Config, Failure, FinishReason, Generate, Refusal, Request, Task};

use crate::sim::{Outcome, Sim, adapter, prompt, request, roomy};

#[test]
fn a_request_ends_at_its_length_and_runs_no_row_past_it() {
    for new_tokens in 1..5 {
        let mut sim = Sim::new(roomy());
        let client = sim.serve(request(None, prompt(0, 10), new_tokens));
        assert_eq!(client.outcome, Some(Outcome::Finished(FinishReason::Length)));
        assert_eq!(sim.rows_run(), 10 + new_tokens as usize - 1);
    }
}

#[test]
fn an_end_token_ends_a_request_even_as_its_last_allowed_token() {
    let mut sim = Sim::new(roomy());
    let third = sim.serve(request(None, prompt(0, 10), 8)).answer[2].0;
    for new_tokens in [3, 8] {
        let task =
            Task::Generate(Generate { max_new_tokens: new_tokens, end_tokens: vec![third], ..Generate::default() });
        let client = sim.serve(Request { task, ..request(None, prompt(0, 10), new_tokens) });
        assert_eq!(client.outcome, Some(Outcome::Finished(FinishReason::EndToken)));
        assert_eq!(client.token_times.len(), 3);
    }
}

#[test]
fn a_cancelled_request_gets_no_more_tokens_and_frees_its_slot() {
    let mut sim = Sim::new(Config { slots: 1, ..roomy() });
    let [first, second] = [0, 1].map(|topic| sim.submit(request(None, prompt(topic, 10), 100)));
    sim.run_until_tokens(first, 3);
    let sent = sim.steps.len() as u64;
    sim.cancel(first);
    sim.cancel(first);
    sim.finish();
    assert_eq!(sim.clients[&first].token_times.len(), 3);
    assert_eq!(sim.clients[&second].first_step, Some(sent + 1));
}

#[test]
fn non_finite_logits_fail_that_request_alone() {
    let mut sim = Sim::new(roomy());
    sim.shard.diverged = Some(AdapterHandle(1));
    let [bad, good] = [1, 2].map(|id| sim.submit(request(adapter(id, 2), prompt(0, 10), 10)));
    sim.finish();
    assert_eq!(sim.clients[&bad].outcome, Some(Outcome::Failed(Failure::NonFiniteLogits)));
    assert!(sim.finished(good));
}

#[test]
fn what_could_never_run_is_refused_at_once() {
    let mut sim = Sim::new(Config { device_pages: 10, ..roomy() });
    let mut refusal = |adapter, tokens, new| sim.try_submit(request(adapter, prompt(0, tokens), new)).unwrap_err();
    assert_eq!(refusal(None, 0, 1), Refusal::EmptyPrompt);
    assert_eq!(refusal(None, 1, 0), Refusal::NoNewTokens);
    assert_eq!(refusal(adapter(1, 10), 1, 1), Refusal::AdapterTooLarge { pages: 10 });
    assert_eq!(refusal(adapter(1, 3), 20, 9), Refusal::TooLong { tokens: 29, limit: 28 });
    assert_eq!(refusal(None, 1, u32::MAX), Refusal::TooLong { tokens: 1 << 32, limit: 40 });
    assert_eq!(sim.scheduler.poll_action(), None);
}

#[test]
fn the_longest_sequence_that_is_offered_can_run() {
    let small = Config { device_pages: 10, ..roomy() };
    let capped = Config { max_kv_tokens: Some(18), ..small.clone() };
    let short_context = Config { max_total_tokens: 13, ..small.clone() };
    for (config, longest) in [(small, 28), (capped, 20), (short_context, 13)] {
        let mut sim = Sim::new(config);
        assert_eq!(sim.scheduler.longest_sequence(3), longest);
        assert_eq!(sim.serve(request(adapter(1, 3), prompt(0, 5), longest - 5)).token_times.len() as u32, longest - 5);
    }
}

#[test]
fn at_the_admission_limit_the_longest_queue_loses_its_newest_request() {
    let mut sim = Sim::new(Config { slots: 2, max_concurrent_requests: 5, ..roomy() });
    let flood: Vec<_> = (0..5).map(|topic| sim.submit(request(None, prompt(topic, 8), 8))).collect();
    sim.poll();
    assert_eq!(sim.try_submit(request(None, prompt(9, 8), 8)), Err(Refusal::Overloaded));

    let others = [0, 1].map(|topic| sim.submit(request(adapter(1, 2), prompt(topic, 8), 8)));
    assert_eq!(sim.try_submit(request(adapter(1, 2), prompt(9, 8), 8)), Err(Refusal::Overloaded));
    sim.finish();
    assert!(flood[..3].iter().chain(&others).all(|&id| sim.finished(id)));
    assert!(flood[3..].iter().all(|id| sim.clients[id].outcome == Some(Outcome::Failed(Failure::Displaced))));
}

#[test]
fn a_request_that_has_started_is_never_displaced() {
    let mut sim = Sim::new(Config { max_concurrent_requests: 3, ..roomy() });
    for topic in 0..3 {
        sim.submit(request(None, prompt(topic, 8), 8));
    }
    sim.poll();
    // The other adapter's share of three is one, which it gets over the limit.
    sim.submit(request(adapter(1, 2), prompt(0, 8), 8));
    for adapter in [None, adapter(1, 2), adapter(2, 2)] {
        assert_eq!(sim.try_submit(request(adapter, prompt(0, 8), 8)), Err(Refusal::Overloaded));
    }
    sim.finish();
    assert!(sim.clients.keys().all(|&id| sim.finished(id)));
}
