//! Tells lasting slowness from a passing stall. `cost_model` has its tests, which run on measured steps.

use super::cost_model::{CostModel, Work};

/// A run of slow steps. Steps of normal speed are subtracted from it, so stalls that come and go never add up.
#[derive(Clone, Copy, Default)]
pub struct Slowness {
    /// What is left of the run's time.
    balance: f64,
    pub steps: u32,
    pub seconds: f64,
    pub device_seconds: f64,
    pub expected_seconds: f64,
    pub grammar_steps: u32,
}

impl Slowness {
    const SECONDS: f64 = 10.0;
    const STEPS: u32 = 5;

    pub fn add(&mut self, cost_model: &CostModel, work: &Work, seconds: f64, device_seconds: f64) {
        if cost_model.is_slow(work, seconds, device_seconds) {
            // One long pause, such as a snapshot of the machine, is soon forgotten.
            self.balance += seconds.min(Self::SECONDS / f64::from(Self::STEPS));
            self.steps += 1;
            self.seconds += seconds;
            self.device_seconds += device_seconds;
            self.expected_seconds += cost_model.expected_seconds(work);
            self.grammar_steps += u32::from(work.grammar_chunks > 0);
        } else if self.balance > seconds {
            self.balance -= seconds;
        } else {
            *self = Self::default();
        }
    }

    /// Takes the run once it is long enough to report, and starts a new one.
    pub fn take_if_lasting(&mut self) -> Option<Self> {
        (self.balance >= Self::SECONDS).then(|| std::mem::take(self))
    }
}
