//! Finds a shard that has stopped finishing its work.
//!
//! Time is counted in polls, not by the clock, so a pause of the whole machine is not taken for a hang.

use std::time::Duration;

use tokio::time::sleep;

use super::POLL_PERIOD;
use crate::engine::Engine;

/// A copy may be gigabytes from a network disk.
const COPY_PATIENCE: u64 = 10;

/// Waits until the shard has owed an answer for too long, and says which.
pub async fn stall(engine: &Engine, patience: Duration) -> String {
    let (mut steps, mut copies) = (StallCounter::default(), StallCounter::default());
    loop {
        sleep(POLL_PERIOD).await;
        let log = engine.log();
        let allowance = log.steps.allowance_seconds();
        let seconds = steps.poll(log.steps.totals.finished, allowance.is_some());
        if seconds as f64 > patience.as_secs_f64() + allowance.unwrap_or(0.0) {
            return format!("a step has not ended in {seconds} s");
        }
        let seconds = copies.poll(log.copies.ended, log.copies.any_running());
        if seconds > patience.as_secs().saturating_mul(COPY_PATIENCE) {
            return format!("no copy of an adapter has ended in {seconds} s");
        }
    }
}

#[derive(Default)]
struct StallCounter {
    done: u64,
    polls: u64,
}

impl StallCounter {
    /// For how many polls in a row there has been work, and none of it has finished.
    fn poll(&mut self, done: u64, has_work: bool) -> u64 {
        self.polls = if has_work && done == self.done { self.polls + 1 } else { 0 };
        self.done = done;
        self.polls
    }
}
