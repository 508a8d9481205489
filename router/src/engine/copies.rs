//! Times each copy of an adapter, and counts where requests find theirs.

use std::collections::HashMap;
use std::hash::{BuildHasher, RandomState};
use std::num::NonZeroUsize;
use std::time::Instant;

use lru::LruCache;

use crate::pb::{self, Tier};
use crate::stats::Histogram;

/// How many adapters are remembered as having been on the device.
const REMEMBERED: NonZeroUsize = NonZeroUsize::new(1 << 16).unwrap();

#[derive(Clone, Default)]
pub struct CopyTotals {
    pub device_hits: u64,
    pub host_hits: u64,
    pub disk_hits: u64,
    /// The times of those that succeeded.
    pub from_disk: Histogram,
    pub from_host: Histogram,
    /// Adapters that came back to the device, and their copies' time. More memory would not save a first load.
    pub reloads: u64,
    pub reload_seconds_from_disk: f64,
    pub reload_seconds_from_host: f64,
}

pub struct CopyLog {
    pub totals: CopyTotals,
    /// Also those that failed.
    pub ended: u64,
    /// These two are by adapter and tier.
    running: HashMap<(u64, Tier), SentCopy>,
    held_pages: HashMap<(u64, Tier), u32>,
    /// By a hash of the packed adapter's path, since an adapter that has left every tier may come back with another
    /// handle.
    been_on_device: LruCache<u64, ()>,
    hasher: RandomState,
}

struct SentCopy {
    at: Instant,
    packed: u64,
    pages: u32,
    from_host: bool,
}

impl CopyLog {
    pub fn new() -> Self {
        Self {
            totals: CopyTotals::default(),
            ended: 0,
            running: HashMap::new(),
            held_pages: HashMap::new(),
            been_on_device: LruCache::sparse(REMEMBERED),
            hasher: RandomState::new(),
        }
    }

    /// A request for this adapter has been queued.
    pub fn wanted(&mut self, adapter: u64) {
        match (self.holds(adapter, Tier::Device), self.holds(adapter, Tier::Host)) {
            (true, _) => self.totals.device_hits += 1,
            (false, true) => self.totals.host_hits += 1,
            (false, false) => self.totals.disk_hits += 1,
        }
    }

    pub fn sent(&mut self, adapter: u64, packed_path: &str, to: Tier, pages: &[u32], at: Instant) {
        let packed = self.hasher.hash_one(packed_path);
        let copy = SentCopy { at, packed, pages: pages.len() as u32, from_host: self.holds(adapter, Tier::Host) };
        self.running.insert((adapter, to), copy);
    }

    pub fn finished(&mut self, result: &pb::CopyResult, at: Instant) {
        let key = (result.adapter, result.tier());
        self.ended += 1;
        let Some(copy) = self.running.remove(&key).filter(|_| result.error.is_none()) else { return };
        self.held_pages.insert(key, copy.pages);
        let (totals, seconds) = (&mut self.totals, (at - copy.at).as_secs_f64());
        let (times, reload_seconds) = if copy.from_host {
            (&mut totals.from_host, &mut totals.reload_seconds_from_host)
        } else {
            (&mut totals.from_disk, &mut totals.reload_seconds_from_disk)
        };
        times.observe(seconds);
        if self.been_on_device.contains(&copy.packed) {
            *reload_seconds += seconds;
        }
        if result.tier() == Tier::Device {
            totals.reloads += u64::from(self.been_on_device.put(copy.packed, ()).is_some());
        }
    }

    pub fn evicted(&mut self, adapter: u64, from: Tier) {
        self.held_pages.remove(&(adapter, from));
    }

    pub fn device_pages(&self, adapter: u64) -> u32 {
        self.held_pages.get(&(adapter, Tier::Device)).copied().unwrap_or(0)
    }

    pub fn any_running(&self) -> bool {
        !self.running.is_empty()
    }

    fn holds(&self, adapter: u64, tier: Tier) -> bool {
        self.held_pages.contains_key(&(adapter, tier))
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    /// Three seconds from disk to the host, one from there to the device, and out of both again.
    fn pass_through(log: &mut CopyLog, adapter: u64, packed_path: &str) {
        for (tier, seconds) in [(Tier::Host, 3), (Tier::Device, 1)] {
            let sent = Instant::now();
            log.sent(adapter, packed_path, tier, &[0], sent);
            let result = pb::CopyResult { adapter, tier: tier.into(), ..Default::default() };
            log.finished(&result, sent + Duration::from_secs(seconds));
        }
        log.evicted(adapter, Tier::Device);
        log.evicted(adapter, Tier::Host);
    }

    #[test]
    fn only_an_adapter_that_has_been_on_the_device_is_reloaded_whatever_its_handle_is_now() {
        let reloads = |it: &CopyTotals| (it.reloads, it.reload_seconds_from_disk, it.reload_seconds_from_host);
        let mut log = CopyLog::new();
        (0..1000).for_each(|adapter| pass_through(&mut log, adapter, &adapter.to_string()));
        assert_eq!((reloads(&log.totals), log.totals.from_disk.sum), ((0, 0.0, 0.0), 3000.0));
        pass_through(&mut log, 1000, "7");
        assert_eq!(reloads(&log.totals), (1, 3.0, 1.0));
    }
}
