//! Series for each adapter. Callers choose the names, so their number and length are bounded here.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use lorax_scheduler::Drafts;

use crate::adapters::{BASE_MODEL, Reference};
use crate::stats::Histogram;
use crate::stats::histogram::{GAPS, WAITS};

const PRIVATE: &str = "__private__";
const MERGED: &str = "__merged__";
const OTHER: &str = "__other__";
const SHARED_LABELS: [&str; 4] = [BASE_MODEL, PRIVATE, MERGED, OTHER];
const MAX_NAMES: usize = 64;
const MAX_NAME_BYTES: usize = 200;
/// Long enough for a name's last counts to have been scraped.
const IDLE: Duration = Duration::from_secs(15 * 60);

/// What metrics, logs and traces call a request's adapter.
pub fn adapter_label(adapter: Option<&Reference>) -> &str {
    match adapter {
        None => BASE_MODEL,
        Some(reference) if reference.has_callers_token() => PRIVATE,
        Some(reference) if reference.is_merge() => MERGED,
        Some(reference) => public_name(reference).unwrap_or(OTHER),
    }
}

/// The same for an adapter that a request has named, and that may not exist.
pub fn asked_label(name: &str, has_token: bool) -> &str {
    match name {
        _ if has_token => PRIVATE,
        _ if name.len() > MAX_NAME_BYTES => OTHER,
        _ => name,
    }
}

/// Its own name, if that may be shown to anyone and is fit for a label.
pub fn public_name(reference: &Reference) -> Option<&str> {
    let name = reference.name.as_str();
    let is_fit = name.len() <= MAX_NAME_BYTES && !name.contains(char::is_control) && !SHARED_LABELS.contains(&name);
    (is_fit && !reference.has_callers_token() && !reference.is_merge()).then_some(name)
}

#[derive(Clone)]
pub struct Series {
    pub successes: u64,
    pub failures: u64,
    pub prompt_tokens: u64,
    pub generated_tokens: u64,
    pub drafts: Drafts,
    pub queue: Histogram,
    pub first_token: Histogram,
    pub between_tokens: Histogram,
}

impl Default for Series {
    fn default() -> Self {
        Self {
            successes: 0,
            failures: 0,
            prompt_tokens: 0,
            generated_tokens: 0,
            drafts: Drafts::default(),
            queue: Histogram::new(&WAITS),
            first_token: Histogram::new(&WAITS),
            between_tokens: Histogram::new(&GAPS),
        }
    }
}

pub struct AdapterTable(Mutex<BTreeMap<String, Entry>>);

struct Entry {
    /// Running requests hold it too.
    series: Arc<Mutex<Series>>,
    last_used: Instant,
}

impl AdapterTable {
    pub fn new() -> Self {
        let entry = || Entry { series: Arc::default(), last_used: Instant::now() };
        Self(Mutex::new(SHARED_LABELS.iter().map(|&label| (label.to_owned(), entry())).collect()))
    }

    pub fn series(&self, label: &str, now: Instant) -> Arc<Mutex<Series>> {
        let mut entries = self.0.lock().unwrap();
        if !entries.contains_key(label) && entries.len() >= SHARED_LABELS.len() + MAX_NAMES {
            let unused = entries.iter().filter(|(name, entry)| {
                !SHARED_LABELS.contains(&name.as_str()) && Arc::strong_count(&entry.series) == 1
            });
            match unused.min_by_key(|(_, entry)| entry.last_used).filter(|(_, entry)| now - entry.last_used >= IDLE) {
                Some((name, _)) => {
                    let name = name.clone();
                    entries.remove(&name);
                }
                None => return entries[OTHER].series.clone(),
            }
        }
        let entry = entries.entry(label.to_owned()).or_insert_with(|| Entry { series: Arc::default(), last_used: now });
        entry.last_used = now;
        entry.series.clone()
    }

    /// A copy of every series, with its label.
    pub fn all(&self) -> Vec<(String, Series)> {
        let copy = |(name, entry): (&String, &Entry)| (name.clone(), entry.series.lock().unwrap().clone());
        self.0.lock().unwrap().iter().map(copy).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_full_table_takes_a_new_name_only_in_the_place_of_a_long_idle_one() {
        let (table, start) = (AdapterTable::new(), Instant::now());
        let _running = table.series("running", start);
        table.series("idle", start);
        for index in 2..MAX_NAMES {
            table.series(&index.to_string(), start + IDLE / 2);
        }
        let other = table.series(OTHER, start);
        let is_other = |name, after| Arc::ptr_eq(&table.series(name, start + after), &other);
        assert!(is_other("new", IDLE / 2));
        assert!(!is_other("new", IDLE));
        assert!(is_other("newer", IDLE) && is_other("idle", IDLE) && !is_other("running", IDLE));
        assert_eq!(table.0.lock().unwrap().len(), SHARED_LABELS.len() + MAX_NAMES);
    }
}
