//! Pauses, and emptying the prefix cache.

use lorax_scheduler::{Event, Failure, Pause, RequestId};

use crate::sim::{Outcome, Sim, adapter, prompt, request, roomy};

const LONG_ENOUGH: u64 = 10_000_000;

/// Pauses in the middle of one request, and then submits another.
fn paused(mode: Pause) -> (Sim, RequestId, RequestId) {
    let mut sim = Sim::new(roomy());
    let running = sim.submit(request(None, prompt(0, 10), 20));
    sim.run_until_tokens(running, 2);
    sim.scheduler.handle(Event::Pause(mode));
    assert!(sim.scheduler.is_pausing());
    let late = sim.submit(request(adapter(1, 1), prompt(1, 10), 2));
    sim.run_for(LONG_ENOUGH);
    assert!(sim.scheduler.is_paused() && !sim.scheduler.is_pausing() && !sim.finished(late));
    (sim, running, late)
}

#[test]
fn each_mode_holds_new_requests_and_keeps_finishes_or_fails_the_running_one() {
    for mode in [Pause::Keep, Pause::Wait, Pause::Abort] {
        let (mut sim, running, late) = paused(mode);
        assert_eq!(sim.finished(running), mode == Pause::Wait, "{mode:?}");
        sim.scheduler.handle(Event::Resume);
        sim.finish();
        let was_aborted = sim.clients[&running].outcome == Some(Outcome::Failed(Failure::Aborted));
        assert_eq!((was_aborted, sim.finished(running)), (mode == Pause::Abort, mode != Pause::Abort));
        assert!(sim.finished(late));
    }
}

#[test]
fn a_reset_frees_the_cache_and_spares_running_requests() {
    let mut sim = Sim::new(roomy());
    sim.serve(request(None, prompt(0, 30), 1));
    let running = sim.submit(request(None, prompt(0, 14), 20));
    sim.run_until_tokens(running, 2);
    sim.scheduler.handle(Event::ResetPrefixCache);
    let hits = [(); 2].map(|()| sim.serve(request(None, prompt(0, 30), 1)).cached_tokens);
    sim.finish();
    assert_eq!((hits, sim.finished(running)), ([0, 28], true));
}
