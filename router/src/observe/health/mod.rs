//! What the server knows of its own state: the doctor's findings, and whether it is as fast as it should be.
//!
//! `watch` hands the engine's figures to `verdicts`, and `stall` finds a shard that has hung.
//! Reading the result here touches neither the GPU nor the engine.

mod findings;
mod stall;
mod verdicts;
mod watch;

use std::collections::{BTreeMap, HashMap};
use std::sync::Mutex;
use std::time::{Duration, Instant};

pub use self::findings::{Diagnosis, Finding, Status};
pub use self::stall::stall;
use self::verdicts::Cause;
pub use self::watch::watch;
use crate::stats::Page;

/// How often a running engine is polled.
const POLL_PERIOD: Duration = Duration::from_secs(1);
/// The log has a line about one trouble at most this often.
const REPEAT: Duration = Duration::from_secs(300);
/// How long a verdict stands.
const DEGRADED: Duration = Duration::from_secs(120);

/// Each replaces its own earlier findings.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Examiner {
    /// The process that reads the state of the GPUs and the host.
    Monitor,
    /// The launcher, about that process.
    Launcher,
    /// The shard, before it loaded the model.
    Probe,
    Calibration,
    KeysFile,
    StateDir,
}

#[derive(Default)]
pub struct Health(Mutex<State>);

#[derive(Default)]
struct State {
    findings: BTreeMap<Examiner, Vec<Finding>>,
    /// These two are by `Cause`.
    verdicts: [Option<(Instant, Finding)>; 3],
    warnings: [u64; 3],
    logged: HashMap<(String, Status), Instant>,
}

impl Health {
    /// Logs a trouble when it begins, and a failure for as long as it lasts.
    pub fn report(&self, examiner: Examiner, findings: Vec<Finding>, now: Instant) {
        let mut state = self.0.lock().unwrap();
        let earlier = state.findings.remove(&examiner).unwrap_or_default();
        // The driver's only warning is that there is no GPU, which the line about the device has said.
        for finding in findings.iter().filter(|it| it.status == Status::Fail || it.check != "driver") {
            let is_new = !earlier.iter().any(|it| (&it.check, it.status) == (&finding.check, finding.status));
            if finding.status == Status::Fail || (finding.status == Status::Warn && is_new) {
                state.log(finding, now);
            }
        }
        state.findings.insert(examiner, findings);
    }

    fn degrade(&self, (cause, finding): (Cause, Finding), now: Instant) {
        let mut state = self.0.lock().unwrap();
        state.warnings[cause as usize] += u64::from(state.log(&finding, now));
        state.verdicts[cause as usize] = Some((now, finding));
    }

    pub fn diagnosis(&self, now: Instant) -> Diagnosis {
        let state = self.0.lock().unwrap();
        let verdicts = Cause::ALL.into_iter().filter_map(|cause| state.verdict(cause, now));
        Diagnosis::new(state.findings.values().flatten().chain(verdicts).cloned().collect())
    }

    pub fn reset_required(&self) -> Option<Finding> {
        self.0.lock().unwrap().findings.values().flatten().find(|finding| finding.asks_for_reset()).cloned()
    }

    pub fn write(&self, page: &mut Page) {
        let now = Instant::now();
        let findings = self.diagnosis(now).findings;
        page.gauge("lorax_gpu_reset_required", "1 while a GPU needs a reset.")
            .value(u8::from(findings.iter().any(Finding::asks_for_reset)));
        page.gauge("lorax_diagnostic_findings", "Findings of /diagnostics.");
        for status in Status::ALL {
            page.labelled("status", status.as_str(), findings.iter().filter(|it| it.status == status).count());
        }
        let state = self.0.lock().unwrap();
        page.gauge("lorax_degraded", "1 for two minutes after this cause of slowness was last seen.");
        for cause in Cause::ALL {
            page.labelled("cause", cause.label(), u8::from(state.verdict(cause, now).is_some()));
        }
        page.counter("lorax_warnings_total", "Warnings logged about slowness.");
        for cause in Cause::ALL {
            page.labelled("cause", cause.label(), state.warnings[cause as usize]);
        }
    }
}

impl State {
    fn verdict(&self, cause: Cause, now: Instant) -> Option<&Finding> {
        let (at, finding) = self.verdicts[cause as usize].as_ref()?;
        (now - *at < DEGRADED).then_some(finding)
    }

    /// Returns false if the finding was logged too recently to be repeated.
    fn log(&mut self, Finding { check, status, detail, remedy }: &Finding, now: Instant) -> bool {
        let key = (check.clone(), *status);
        if self.logged.get(&key).is_some_and(|&at| now - at < REPEAT) {
            return false;
        }
        self.logged.insert(key, now);
        match status {
            Status::Fail => tracing::error!(check, "{detail}. Remedy: {remedy}"),
            _ => tracing::warn!(check, "{detail}. Remedy: {remedy}"),
        }
        true
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_lasting_slowness_is_logged_every_five_minutes_and_forgotten_when_it_ends() {
        let (health, start) = (Health::default(), Instant::now());
        let at = |seconds| start + Duration::from_secs(seconds);
        for seconds in (0..=890).step_by(10) {
            health.degrade((Cause::SlowSteps, Finding::new("slow_steps", Status::Warn, "", "")), at(seconds));
        }
        assert_eq!(health.0.lock().unwrap().warnings, [3, 0, 0]);
        assert_eq!(health.diagnosis(at(1000)).status, Status::Warn);
        assert!(health.diagnosis(at(1010)).findings.is_empty());
    }
}
