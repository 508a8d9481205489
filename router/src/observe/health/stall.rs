//! Finds a shard that has stopped finishing its work.
//!
//! Time is counted in looks, so a machine that was paused does not wake to find its shard hung.

use std::time::Duration;

use tokio::time::sleep;

use super::LOOK;
use crate::engine::Engine;

/// A copy may be gigabytes from a network disk.
const COPY_PATIENCE: u64 = 10;

/// Waits until the shard has owed an answer for too long, and says which.
pub async fn stall(engine: &Engine, patience: Duration) -> String {
    let (mut steps, mut copies) = (StallCounter::default(), StallCounter::default());
    loop {
        sleep(LOOK).await;
        let log = engine.log();
        let allowance = log.steps.allowance_seconds();
        let seconds = steps.look(log.steps.totals.finished, allowance.is_some());
        if seconds as f64 > patience.as_secs_f64() + allowance.unwrap_or(0.0) {
            return format!("a step has not ended in {seconds} s");
        }
        let seconds = copies.look(log.copies.ended, log.copies.any_running());
        if seconds > patience.as_secs().saturating_mul(COPY_PATIENCE) {
            return format!("no copy of an adapter has ended in {seconds} s");
        }
    }
}

#[derive(Default)]
struct StallCounter {
    done: u64,
    looks: u64,
}

impl StallCounter {
    /// For how many looks there has been work, and none of it done.
    fn look(&mut self, done: u64, has_work: bool) -> u64 {
        self.looks = if has_work && done == self.done { self.looks + 1 } else { 0 };
        self.done = done;
        self.looks
    }
}
