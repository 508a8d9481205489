//! Decides when serving is slower than it should be, and names the likely cause. No I/O and no clock.

use super::{Finding, Status};
use crate::engine::{Slowness, Stats};

/// The share of the work that must be waste before it is worth an operator's time.
const WASTE: f64 = 0.25;
/// Fewer than these in a window are an incident, not a pattern.
const LEAST_PREEMPTIONS: u64 = 8;
const LEAST_RELOADS: u64 = 16;
/// The checks that can explain a slow GPU.
const SUSPECTS: [&str; 7] = ["reset", "ecc", "xid", "throttling", "other_processes", "memory_bandwidth", "matmul"];

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Cause {
    SlowSteps,
    Preemption,
    AdapterThrash,
}

impl Cause {
    pub const ALL: [Self; 3] = [Self::SlowSteps, Self::Preemption, Self::AdapterThrash];

    pub fn label(self) -> &'static str {
        match self {
            Self::SlowSteps => "slow_steps",
            Self::Preemption => "preemption",
            Self::AdapterThrash => "adapter_thrash",
        }
    }

    fn finding(self, detail: String, remedy: &str) -> (Self, Finding) {
        (self, Finding::new(self.label(), Status::Warn, detail, remedy))
    }
}

/// `findings` are the doctor's, the worst first.
pub fn slow_steps(run: &Slowness, on_gpu: bool, findings: &[Finding]) -> (Cause, Finding) {
    let suspect = findings.iter().find(|it| it.status >= Status::Warn && SUSPECTS.contains(&it.check.as_str()));
    let more_cpu = "give the server more CPU, raise or remove its CPU limit, and see that it is not swapping";
    let (cause, remedy) = match suspect {
        Some(finding) => (finding.detail.as_str(), finding.remedy.as_str()),
        None if 2 * run.grammar_steps > run.steps => ("grammars are slow to follow", "simplify the JSON schemas"),
        None if !on_gpu => ("other programs or a limit leave the server little CPU", more_cpu),
        None if run.device_seconds < run.seconds / 2.0 => ("the GPU is waiting for the host", more_cpu),
        None => (
            "the GPU itself is slow, though it reports no fault",
            "run `lorax-launcher doctor`, then reset the GPU or use another node",
        ),
    };
    let mean_ms = |seconds: f64| seconds * 1e3 / f64::from(run.steps);
    let detail = format!(
        "steps are slow: {} took {:.0} ms each, where their work explains {:.1} ms. Likely cause: {cause}",
        run.steps,
        mean_ms(run.seconds),
        mean_ms(run.expected_seconds),
    );
    Cause::SlowSteps.finding(detail, remedy)
}

pub fn preemption(before: &Stats, after: &Stats, seconds: f64) -> Option<(Cause, Finding)> {
    let preemptions = after.counters.preemptions - before.counters.preemptions;
    let again = (after.counters.recomputed_tokens - before.counters.recomputed_tokens) as f64;
    let share = again / (after.steps.tokens - before.steps.tokens).max(1) as f64;
    (preemptions >= LEAST_PREEMPTIONS && share >= WASTE).then(|| {
        let detail = format!(
            "preemption is costing throughput: in {seconds:.0} s requests lost their KV {preemptions} times, and \
             {:.0}% of the tokens were computed again. Likely cause: the running requests outgrow the pool",
            100.0 * share.min(1.0)
        );
        Cause::Preemption.finding(detail, "raise `--pool-memory`, lower `--max-num-seqs`, or add a replica")
    })
}

/// At least one request waits for each copy, so copying is weighed against the time that requests spent running.
pub fn adapter_thrash(before: &Stats, after: &Stats, seconds: f64) -> Option<(Cause, Finding)> {
    let (then, now) = (&before.copies, &after.copies);
    let reloads = now.reloads - then.reloads;
    let from_disk = now.reload_seconds_from_disk - then.reload_seconds_from_disk;
    let copying = from_disk + now.reload_seconds_from_host - then.reload_seconds_from_host;
    let share = copying / (copying + after.steps.request_seconds - before.steps.request_seconds);
    (reloads >= LEAST_RELOADS && copying >= WASTE * seconds && share >= WASTE).then(|| {
        let (tier, remedy) = if from_disk > copying / 2.0 {
            ("the pool or the host cache", "raise `--host-cache-size`, or route each adapter to fewer replicas")
        } else {
            ("the pool", "raise `--pool-memory`, or route each adapter to fewer replicas")
        };
        let detail = format!(
            "adapter thrash is costing throughput: in {seconds:.0} s, evicted adapters were loaded again {reloads} \
             times, which took {:.0}% of the requests' time. Likely cause: the adapters in use do not fit in {tier}",
            100.0 * share
        );
        Cause::AdapterThrash.finding(detail, remedy)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn preemption_is_told_of_only_when_it_is_frequent_and_wasteful() {
        let verdict = |preemptions, recomputed_tokens| {
            let mut after = Stats::default();
            (after.counters.preemptions, after.counters.recomputed_tokens) = (preemptions, recomputed_tokens);
            after.steps.tokens = 100_000;
            preemption(&Stats::default(), &after, 30.0).map(|(_, finding)| finding.detail)
        };
        assert!(verdict(50, 40_000).unwrap().contains("50 times, and 40%"));
        assert_eq!((verdict(50, 5_000), verdict(2, 40_000)), (None, None));
    }

    #[test]
    fn thrash_is_told_of_only_when_requests_spend_much_of_their_time_on_it() {
        let verdict = |reloads, from_disk, from_host, request_seconds| {
            let mut after = Stats::default();
            (after.copies.reloads, after.steps.request_seconds) = (reloads, request_seconds);
            (after.copies.reload_seconds_from_disk, after.copies.reload_seconds_from_host) = (from_disk, from_host);
            adapter_thrash(&Stats::default(), &after, 30.0).map(|(_, finding)| finding.remedy)
        };
        assert!(verdict(200, 20.0, 1.0, 10.0).unwrap().contains("--host-cache-size"));
        assert!(verdict(200, 1.0, 20.0, 10.0).unwrap().contains("--pool-memory"));
        // A long tail beside a full batch, a nearly idle server, and a few large adapters.
        assert_eq!(verdict(900, 15.0, 3.0, 32.0 * 30.0), None);
        assert_eq!(verdict(40, 1.0, 0.5, 0.3), None);
        assert_eq!(verdict(5, 20.0, 1.0, 10.0), None);
    }

    #[test]
    fn slow_steps_are_blamed_on_a_finding_and_else_on_where_the_time_went() {
        let blame = |device_seconds, findings: &[Finding]| {
            let mut run = Slowness::default();
            (run.steps, run.seconds, run.device_seconds) = (8, 10.0, device_seconds);
            slow_steps(&run, true, findings).1.detail
        };
        let [disk, heat] = ["disk", "throttling"].map(|check| Finding::new(check, Status::Warn, check, ""));
        assert!(blame(10.0, &[disk.clone(), heat]).ends_with("Likely cause: throttling"));
        assert!(blame(10.0, &[disk]).contains("the GPU itself is slow"));
        assert!(blame(0.1, &[]).contains("waiting for the host"));
    }
}
