//! Gives back what an adapter held once it has been overwritten or deleted, here or on another replica.
//!
//! Each stage follows from the one before, so no replica needs to be told: a folder that is unwanted is swept,
//! an answer about a folder that has gone is forgotten, and a version that no answer names and no request holds
//! leaves the device, the host and the disk cache.

use std::collections::{HashMap, HashSet};
use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use lorax_scheduler::AdapterHandle;
use tokio::time::{sleep, timeout};

use super::store::{Standing, Store};
use super::{Adapters, Version};
use crate::blocking;

const PERIOD: Duration = Duration::from_secs(1);
/// Reading every record takes long if there are many, so it is followed by a rest this many times as long.
const REST: u32 = 10;
/// File times are coarse, so a change that comes this soon after another may leave a folder's mtime as it was.
const TICK: Duration = Duration::from_secs(3);

struct Tidier {
    adapters: Arc<Adapters>,
    retire: Box<dyn Fn(AdapterHandle) + Send>,
    /// Versions that have lost a name.
    orphans: HashMap<AdapterHandle, Arc<Version>>,
    /// How the store last looked, and since when.
    seen: ([Option<SystemTime>; 2], Instant),
    /// Whether the store needs no look until it changes.
    settled: bool,
    rest: Duration,
    last_error: Option<String>,
    /// Those that have been reported.
    strays: HashSet<PathBuf>,
}

impl Adapters {
    /// Never returns. `retire` is given each version that should leave the device and the host.
    pub async fn keep_tidy(self: Arc<Self>, retire: impl Fn(AdapterHandle) + Send + 'static) {
        let tidier = Tidier {
            adapters: self,
            retire: Box::new(retire),
            orphans: HashMap::new(),
            seen: ([None; 2], Instant::now()),
            settled: false,
            rest: Duration::ZERO,
            last_error: None,
            strays: HashSet::new(),
        };
        tidier.run().await;
    }
}

impl Tidier {
    async fn run(mut self) {
        let changed = self.adapters.store.as_ref().map(|store| store.changed.clone()).unwrap_or_default();
        loop {
            self = blocking::run(move || {
                self.watch_store();
                self.retire_orphans();
                self
            })
            .await;
            sleep(std::mem::take(&mut self.rest)).await;
            let _ = timeout(PERIOD, changed.notified()).await;
        }
    }

    fn watch_store(&mut self) {
        let Some(store) = self.adapters.store.clone() else { return };
        let changes = store.last_changes();
        if changes != self.seen.0 {
            self.seen = (changes, Instant::now());
        } else if self.settled {
            return;
        }
        let outcome = self.sweep(&store);
        self.settled = matches!(outcome, Ok(true)) && self.seen.1.elapsed() > TICK;
        let error = outcome.err().map(|error| store.failure(&error).message);
        if let Some(error) = error.as_ref().filter(|_| error != self.last_error) {
            tracing::warn!("old adapters cannot be removed: {error}");
        }
        self.last_error = error;
    }

    /// Returns whether all that is unwanted has gone.
    fn sweep(&mut self, store: &Store) -> io::Result<bool> {
        let began = Instant::now();
        // Taken first, so that the folder of a later answer is not thought to have gone.
        let answers = self.adapters.resolver.answers();
        let mut folders = store.all_folders()?;
        let may_write = self.adapters.settings.allow_adapter_updates;
        let (mut unwanted, mut strays) = (Vec::new(), HashSet::new());
        for folder in folders.iter().filter(|_| may_write) {
            match store.standing(folder) {
                Standing::Named => {}
                Standing::Unwanted => unwanted.push(folder.clone()),
                Standing::Stray => drop(strays.insert(folder.clone())),
            }
        }
        self.rest = began.elapsed() * REST;
        self.report(strays);

        let mut outcome = Ok(true);
        for folder in unwanted {
            match store.sweep(&folder) {
                Ok(true) => drop(folders.remove(&folder)),
                left => outcome = outcome.and(left),
            }
        }
        for (reference, _) in answers {
            if reference.stored_folders().any(|folder| !folders.contains(folder)) {
                self.adapters.resolver.forget(&reference);
            }
        }
        outcome
    }

    fn report(&mut self, strays: HashSet<PathBuf>) {
        if let Some(new) = strays.difference(&self.strays).next() {
            tracing::warn!(
                "no record names {} of the state directory's adapters, such as {}; restore its `names` folder to \
                 serve them, or remove them by hand",
                strays.len(),
                new.display()
            );
        }
        self.strays = strays;
    }

    fn retire_orphans(&mut self) {
        let resolver = &self.adapters.resolver;
        self.orphans.extend(resolver.take_orphans().into_iter().map(|version| (version.adapter.handle, version)));
        if self.orphans.is_empty() {
            return;
        }
        let named: HashSet<_> = resolver.answers().iter().map(|(_, version)| version.adapter.handle).collect();
        self.orphans.retain(|id, _| !named.contains(id));
        self.orphans.retain(|&id, version| {
            if version.is_held() {
                return true;
            }
            (self.retire)(id);
            let Err(error) = version.remove_packed() else { return false };
            tracing::debug!(version = version.hash, "an old packed adapter is left in the disk cache: {error}");
            // A request may have locked it just now, or may still be closing it.
            error.kind() == io::ErrorKind::WouldBlock
        });
    }
}
