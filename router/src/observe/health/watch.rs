//! Hands a running engine's figures to `verdicts`: its steps at every poll, and its memory after each window.

use std::sync::Arc;
use std::time::Instant;

use tokio::time::sleep;

use super::{Health, POLL_PERIOD, verdicts};
use crate::engine::{Engine, Stats};

const WINDOW_POLLS: u32 = 30;

/// Returns when the engine has ended.
pub async fn watch(health: Arc<Health>, engine: Engine, on_gpu: bool) {
    let mut before = Stats::default();
    loop {
        for _ in 0..WINDOW_POLLS {
            tokio::select! {
                () = sleep(POLL_PERIOD) => {}
                _ = engine.ended() => return,
            }
            let run = engine.log().steps.slowness.take_if_lasting();
            if let Some(run) = run {
                let now = Instant::now();
                health.degrade(verdicts::slow_steps(&run, on_gpu, &health.diagnosis(now).findings), now);
            }
        }
        let Some(after) = engine.stats().await else { return };
        let seconds = (POLL_PERIOD * WINDOW_POLLS).as_secs_f64();
        let verdicts = [verdicts::preemption, verdicts::adapter_thrash].map(|judge| judge(&before, &after, seconds));
        verdicts.into_iter().flatten().for_each(|verdict| health.degrade(verdict, Instant::now()));
        before = after;
    }
}
