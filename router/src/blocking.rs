//! Keeps slow work off the threads that carry steps and tokens.

use crate::fairness::{Line, Party, memory_allowance};

/// Runs `work` on tokio's blocking threads.
pub async fn run<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    match tokio::task::spawn_blocking(work).await.map_err(|error| error.try_into_panic()) {
        Ok(value) => value,
        Err(Ok(panic)) => std::panic::resume_unwind(panic),
        // The runtime is shutting down, and is about to drop the caller too.
        Err(Err(_)) => std::future::pending().await,
    }
}

/// The worst text of this size takes a fraction of a second. One as large as a body may take several seconds.
const LARGE_JOB_BYTES: usize = 256 << 10;
/// What `/tokenize` takes, and the most that is tokenised of a prompt unless the context is very long.
const LARGEST_TEXT_BYTES: usize = 2 << 20;
/// The peak while tokenising, measured on a text that has a token for each byte.
const MEMORY_PER_TEXT_BYTE: usize = 400;

/// Runs parsing and tokenising, a few jobs at a time, so that large inputs cannot take every core or all memory.
///
/// Large jobs have their own line, so an ordinary prompt is never behind them. Clones share the one pool.
#[derive(Clone)]
pub struct Workers {
    count: usize,
    ordinary: Line,
    large: Line,
}

impl Workers {
    pub fn new() -> Self {
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        Self::within(cores, memory_allowance())
    }

    fn within(cores: usize, memory: usize) -> Self {
        let fitting = |input_bytes: usize| memory / (input_bytes * MEMORY_PER_TEXT_BYTE);
        let count = (cores / 2).min(fitting(LARGE_JOB_BYTES)).clamp(2, 16);
        let large = (count / 2).min(fitting(LARGEST_TEXT_BYTES)).max(1);
        Self { count, ordinary: Line::new(count), large: Line::new(large) }
    }

    pub fn count(&self) -> usize {
        self.count
    }

    /// `bytes` is the size of the job's input.
    pub async fn run<T: Send + 'static>(
        &self,
        party: Party,
        bytes: usize,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> T {
        let line = if bytes > LARGE_JOB_BYTES { &self.large } else { &self.ordinary };
        let turn = line.turn(party).await;
        // The job holds the turn, since it runs on even if its client leaves.
        run(move || {
            let _turn = turn;
            work()
        })
        .await
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;
    use std::time::Duration;

    use futures_util::FutureExt;

    use super::*;
    use crate::caller::Tenant;

    #[test]
    fn a_memory_limit_lowers_the_jobs_that_run_at_once() {
        let large_jobs = |memory| {
            let (workers, party) = (Workers::within(64, memory), Party::new(Tenant::KEYLESS, ()));
            std::iter::from_fn(|| workers.large.turn(party).now_or_never()).collect::<Vec<_>>().len()
        };
        assert_eq!([usize::MAX, 2 << 30, 1 << 20].map(large_jobs), [8, 2, 1]);
    }

    #[tokio::test]
    async fn an_ordinary_job_passes_any_number_of_large_ones() {
        let (workers, party) = (Workers::new(), Party::new(Tenant::KEYLESS, ()));
        let mut unfinished = Vec::new();
        for _ in 0..2 * workers.count() {
            let (hold, held) = mpsc::channel::<()>();
            let mut job = Box::pin(workers.run(party, LARGE_JOB_BYTES + 1, move || held.recv()));
            assert!(job.as_mut().now_or_never().is_none());
            unfinished.push((hold, job));
        }
        let ordinary = tokio::time::timeout(Duration::from_secs(60), workers.run(party, LARGE_JOB_BYTES, || "done"));
        assert_eq!(ordinary.await, Ok("done"));
    }
}
