//! Watches the files that can change under a running server: the keys file and the state directory.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::health::{Examiner, Finding, Health, Status};
use crate::adapters::Store;
use crate::{Keys, blocking};

const PERIOD: Duration = Duration::from_millis(500);
/// Listing a large state directory takes long, so each survey is followed by a rest this many times as long.
const REST: u32 = 20;

/// Never ends. Any tenant can read the finding, so the cause goes only to the log.
pub async fn watch_keys_file(keys: Keys, health: Arc<Health>) {
    let keys = Arc::new(keys);
    loop {
        tokio::time::sleep(PERIOD).await;
        let keys = keys.clone();
        let finding = (!blocking::run(move || keys.reread()).await).then(|| {
            let detail = "the keys file cannot be used, so its last good version is still in force";
            Finding::new("keys_file", Status::Fail, detail, "correct the mistake that the log names")
        });
        health.report(Examiner::KeysFile, Vec::from_iter(finding), Instant::now());
    }
}

/// Never ends.
pub async fn watch_state_dir(store: Store, health: Arc<Health>) {
    loop {
        let began = Instant::now();
        survey_state_dir(store.clone(), &health).await;
        tokio::time::sleep(PERIOD.max(began.elapsed() * REST).min(Duration::from_secs(30))).await;
    }
}

pub async fn survey_state_dir(store: Store, health: &Health) {
    let surveyed = blocking::run(move || store.survey().map_err(|error| store.failure(&error))).await;
    let remedy = "restore it from a backup, or push its adapters again; if it has gone, restart the server first";
    let finding = surveyed.err().map(|error| Finding::new("state_dir", Status::Fail, error.message, remedy));
    health.report(Examiner::StateDir, Vec::from_iter(finding), Instant::now());
}
