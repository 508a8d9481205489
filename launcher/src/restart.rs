//! How long to wait before a restart, and when to give up.

use std::time::Duration;

pub const MOST_FAILURES: u32 = 5;
const FIRST_PAUSE: Duration = Duration::from_millis(500);
const LONGEST_PAUSE: Duration = Duration::from_secs(30);
/// A child that lasts this long has its earlier failures forgotten.
const PROVEN: Duration = Duration::from_secs(10 * 60);

#[derive(Default)]
pub struct Backoff {
    /// Counts consecutive failures.
    pub failures: u32,
}

impl Backoff {
    pub fn served_for(&mut self, time: Duration) {
        if time >= PROVEN {
            self.failures = 0;
        }
    }

    /// Counts a failure, and returns the pause before the next try.
    pub fn fail(&mut self) -> Duration {
        self.failures += 1;
        FIRST_PAUSE.saturating_mul(2_u32.saturating_pow(self.failures - 1)).min(LONGEST_PAUSE)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pauses_double_up_to_a_limit_and_only_long_service_resets_them() {
        let mut backoff = Backoff::default();
        let pauses: Vec<_> = (0..100).map(|_| backoff.fail().as_secs_f64()).collect();
        assert_eq!(pauses[..7], [0.5, 1.0, 2.0, 4.0, 8.0, 16.0, 30.0]);
        backoff.served_for(PROVEN / 2);
        assert_eq!(backoff.fail(), LONGEST_PAUSE);
        backoff.served_for(PROVEN);
        assert_eq!((backoff.fail(), backoff.failures), (FIRST_PAUSE, 1));
    }
}
