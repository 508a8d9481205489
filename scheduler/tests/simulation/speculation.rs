//! Which requests get drafts, from where, and what that gains. The simulation itself checks every token.

use std::sync::Arc;

use lorax_scheduler::{
    AdapterHandle, CacheGroup, CacheSalt, Config, Drafts, Event, Generate, Prediction, Request, RequestId, Task,
    TenantId,
};

use crate::sim::{Micros, Outcome, Rng, Sim, adapter, prompt, reference, request, roomy, speculation};

const NEW_TOKENS: u32 = 128;
/// As odds.
const NEVER: u32 = 1 << 30;

fn sim(config: Config, max_tokens: u32) -> Sim {
    let mut sim = Sim::new(Config { speculation: speculation(max_tokens).filter(|_| max_tokens > 0), ..config });
    sim.round_trip = 1_000;
    sim
}

/// Its prediction is its answer, with one token in `odds` replaced.
fn predicted(sim: &Sim, topic: u32, odds: u32) -> Request {
    let (plain, mut rng) = (request(None, prompt(topic, 20), NEW_TOKENS), Rng(u64::from(topic) << 40));
    let tokens: Vec<_> = sim.answer(&plain).into_iter().map(|token| token + u32::from(rng.one_in(odds))).collect();
    let prediction = Some(Arc::new(Prediction::new(&tokens)));
    Request {
        task: Task::Generate(Generate { max_new_tokens: NEW_TOKENS, prediction, ..Generate::default() }),
        ..plain
    }
}

/// The requests arrive a millisecond apart, so they start out of step.
fn time_of_batch(config: Config, max_tokens: u32, batch: u32, odds: u32) -> (Micros, Sim) {
    let mut sim = sim(config, max_tokens);
    for topic in 0..batch {
        sim.submit(predicted(&sim, topic, odds));
        sim.run_for(if topic < 8 { 1_000 } else { 0 });
    }
    sim.finish();
    (sim.now, sim)
}

fn speed_up(config: Config, batch: u32, odds: u32) -> f64 {
    time_of_batch(config.clone(), 0, batch, odds).0 as f64 / time_of_batch(config, 15, batch, odds).0 as f64
}

fn most_drafts(sim: &Sim) -> u32 {
    sim.steps.iter().flat_map(|step| step.chunk_drafts.iter().copied()).max().unwrap_or(0)
}

#[test]
fn good_predictions_take_several_tokens_a_step_with_any_kind_of_cache() {
    let full = CacheGroup::Full { pages: 1 };
    for other in [None, Some(CacheGroup::Window { pages: 1, window: 8 }), Some(CacheGroup::State { pages: 24 })] {
        let config = Config { cache_groups: [full].into_iter().chain(other).collect(), ..reference() };
        for (batch, odds, least) in [(1, NEVER, 4.0), (1, 5, 2.3), (8, 5, 2.0), (32, 5, 1.5)] {
            let found = speed_up(config.clone(), batch, odds);
            assert!(found > least, "{found} times for a batch of {batch} with {other:?}");
        }
    }
}

#[test]
fn predictions_that_are_all_wrong_change_no_step() {
    for batch in [1, 32] {
        let [(without, _), (with, sim)] = [0, 15].map(|max_tokens| time_of_batch(reference(), max_tokens, batch, 1));
        assert_eq!((with, most_drafts(&sim)), (without, 0));
    }
}

#[test]
fn poor_predictions_lose_next_to_nothing() {
    for batch in [1, 8, 64] {
        assert!(speed_up(reference(), batch, 2) > 0.98, "{batch}");
    }
}

#[test]
fn drafts_keep_to_their_cap_and_shrink_to_none_under_load() {
    assert_eq!(most_drafts(&time_of_batch(reference(), 3, 1, NEVER).1), 3);
    let drafts_of_each = |batch: u32| {
        let sim = time_of_batch(reference(), 15, batch, 5).1;
        let full: Vec<_> = sim.steps.iter().filter(|step| step.chunk_slots.len() as u32 == batch).collect();
        f64::from(full.iter().flat_map(|step| &step.chunk_drafts).sum::<u32>()) / f64::from(batch) / full.len() as f64
    };
    let [few, many, full] = [2, 64, 256].map(drafts_of_each);
    assert!(few > 8.0 && (1.0..3.0).contains(&many) && full == 0.0, "{few}, {many}, {full}");
}

#[test]
fn a_request_without_drafts_keeps_two_steps_in_flight_beside_one_that_has_them() {
    let time_and_drafts = |max_tokens| {
        let mut sim = sim(reference(), max_tokens);
        let (plain, drafting) = (sim.submit(request(None, prompt(9, 20), 40)), sim.submit(predicted(&sim, 0, NEVER)));
        sim.finish();
        (sim.clients[&plain].token_times[39], sim.clients[&drafting].drafts.accepted)
    };
    let ((without, _), (with, accepted)) = (time_and_drafts(0), time_and_drafts(15));
    assert!(with < without + 1_000 && accepted > 100, "{with} against {without}, and {accepted} accepted");
}

/// At the context's end the shard has no block table entry for such a row.
#[test]
fn no_draft_runs_past_a_requests_last_row() {
    let mut sim = sim(reference(), 15);
    let mut request = predicted(&sim, 0, NEVER);
    let Task::Generate(generate) = &mut request.task else { unreachable!() };
    generate.max_new_tokens = 30;
    assert!(sim.serve(request).drafts.accepted > 20);
    let ends = sim.steps.iter().map(|step| step.chunk_starts[0] + step.chunk_lengths[0]);
    assert_eq!(ends.max(), Some(20 + 30 - 1));
}

#[test]
fn what_a_grammar_forces_is_drafted() {
    let mut sim = sim(reference(), 15);
    let id = sim.submit(request(None, prompt(0, 20), NEW_TOKENS));
    sim.shard.forced.insert(id, sim.clients[&id].answer.iter().map(|&(token, _)| token).collect());
    sim.finish();
    assert!(sim.clients[&id].drafts.accepted > 110 && sim.clients[&id].drafts.rejected == 0);
}

#[test]
fn an_adapter_drafts_from_what_it_wrote_for_the_same_tenant_and_salt_only() {
    let first = request(adapter(1, 2), prompt(0, 20), NEW_TOKENS);
    let drafts_after = |config: Config, event: Option<Event>, second: Request| {
        let mut sim = sim(config, 15);
        assert_eq!(sim.serve(first.clone()).drafts, Drafts::default());
        event.into_iter().for_each(|event| sim.scheduler.handle(event));
        sim.serve(second).drafts
    };
    assert!(drafts_after(reference(), None, first.clone()).accepted > 100);
    assert!(drafts_after(reference(), Some(Event::Retire(AdapterHandle(2))), first.clone()).accepted > 100);
    let strangers = [
        drafts_after(reference(), None, Request { tenant: TenantId(1), ..first.clone() }),
        drafts_after(reference(), None, Request { cache_salt: Some(CacheSalt([1; 16])), ..first.clone() }),
        drafts_after(reference(), Some(Event::Retire(AdapterHandle(1))), first.clone()),
        drafts_after(reference(), Some(Event::ResetPrefixCache), first.clone()),
        drafts_after(Config { prefix_cache: false, ..reference() }, None, first.clone()),
    ];
    assert_eq!(strangers, [Drafts::default(); 5]);
}

#[test]
fn a_reset_also_forgets_the_output_of_a_request_that_has_started() {
    for (microseconds, is_remembered) in [(None, true), (Some(500_000), false)] {
        let (mut sim, request) = (sim(reference(), 15), request(None, prompt(0, 20), NEW_TOKENS));
        let first = sim.submit(request.clone());
        microseconds.into_iter().for_each(|time| sim.run_for(time));
        assert!(!sim.finished(first));
        sim.scheduler.handle(Event::ResetPrefixCache);
        sim.finish();
        assert_eq!(sim.serve(request).drafts.accepted > 0, is_remembered);
    }
}

#[test]
fn one_tenants_outputs_change_no_step_of_anothers() {
    let steps_after = |earlier_seed| {
        let mut sim = sim(reference(), 15);
        sim.seed = earlier_seed;
        (0..3).for_each(|_| _ = sim.serve(request(None, prompt(0, 20), NEW_TOKENS)));
        let first = sim.steps.len();
        sim.seed = 0;
        sim.serve(Request { tenant: TenantId(1), ..predicted(&sim, 0, 3) });
        sim.steps[first..].iter().map(|step| step.tokens.clone()).collect::<Vec<_>>()
    };
    assert_eq!(steps_after(0), steps_after(1));
}

#[test]
fn a_request_can_be_cancelled_or_preempted_while_its_drafts_are_in_flight() {
    let has_drafts_in_flight = |sim: &Sim| most_drafts(sim) > 0 && sim.steps_finished() < sim.steps.len() as u64;
    let mut cancelling = sim(roomy(), 15);
    let id = cancelling.submit(predicted(&cancelling, 0, NEVER));
    cancelling.run_until(has_drafts_in_flight);
    cancelling.cancel(id);
    cancelling.serve(predicted(&cancelling, 1, 5));
    assert_eq!(cancelling.clients[&id].outcome, Some(Outcome::Cancelled));

    let mut preempting = sim(Config { slots: 2, ..roomy() }, 15);
    let mut ids: Vec<RequestId> = (0..2).map(|topic| preempting.submit(predicted(&preempting, topic, NEVER))).collect();
    preempting.run_until(has_drafts_in_flight);
    ids.push(preempting.submit(Request { tenant: TenantId(1), ..request(None, prompt(2, 5), 5) }));
    preempting.poll();
    assert_eq!(preempting.scheduler.counters().preemptions, 1);
    preempting.finish();
    assert!(ids.into_iter().all(|id| preempting.finished(id)));
}
