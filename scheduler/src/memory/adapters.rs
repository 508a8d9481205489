//! Moves adapters between disk, host and device.

use std::collections::{BTreeMap, VecDeque};
use std::mem;

use super::Memory;
use super::pool::{Idle, Worth};
use super::residency::{Demand, Presence, Residency};
use crate::outbox::Outbox;
use crate::queue::Location;
use crate::{Action, Adapter, AdapterHandle, AdapterStatus, StepId, Tier};

/// Copies share a disk or a bus, so more at once would only make each one late. The limits are separate so that a
/// slow disk never delays an adapter that is on the host.
const MAX_COPIES_FROM_DISK: u32 = 4;
const MAX_COPIES_FROM_HOST: u32 = 8;

#[derive(Default)]
pub(super) struct Adapters {
    known: BTreeMap<AdapterHandle, Residency>,
    /// Those that are `Reserved` on the device, oldest first.
    reserved: VecDeque<AdapterHandle>,
    /// Those whose location has changed since the queue was last told.
    moved: Vec<AdapterHandle>,
    /// Those to free once no step in flight names them.
    retired: Vec<AdapterHandle>,
    pub totals: Totals,
}

/// Sums over all known adapters.
#[derive(Default)]
pub(super) struct Totals {
    pub pinned_pages: u32,
    pub device_pages: u32,
    copies_from_disk: u32,
    copies_from_host: u32,
}

impl Totals {
    fn tally(&mut self, adapter: &Residency, apply: fn(u32, u32) -> u32) {
        let source = adapter.copying_from();
        self.pinned_pages = apply(self.pinned_pages, adapter.pinned_device_pages());
        self.device_pages = apply(self.device_pages, adapter.device_pages.len() as u32);
        self.copies_from_disk = apply(self.copies_from_disk, (source == Some(Location::Disk)).into());
        self.copies_from_host = apply(self.copies_from_host, (source == Some(Location::Host)).into());
    }
}

impl Memory {
    pub fn tier(&self, handle: AdapterHandle) -> Option<Tier> {
        self.adapters.known.get(&handle)?.tier()
    }

    pub fn location(&self, handle: Option<AdapterHandle>) -> Option<Location> {
        handle.map_or(Some(Location::Device), |handle| self.adapters.known.get(&handle)?.location())
    }

    pub fn is_on_device(&self, handle: Option<AdapterHandle>) -> bool {
        self.location(handle) == Some(Location::Device)
    }

    /// How many copies may run at once from this source, or `None` if that many do.
    pub fn copy_limit(&self, source: Location) -> Option<u32> {
        let totals = &self.adapters.totals;
        let (running, limit) = match source {
            Location::Device => (0, u32::MAX),
            Location::Host => (totals.copies_from_host, MAX_COPIES_FROM_HOST),
            Location::Disk => (totals.copies_from_disk, MAX_COPIES_FROM_DISK),
        };
        (running < limit).then_some(limit)
    }

    pub fn copying_from(&self, handle: AdapterHandle) -> Option<Location> {
        self.adapters.known.get(&handle)?.copying_from()
    }

    pub fn pop_moved(&mut self) -> Option<AdapterHandle> {
        self.adapters.moved.pop()
    }

    pub fn forget_moves(&mut self) {
        self.adapters.moved.clear();
    }

    pub fn statuses(&self) -> Vec<AdapterStatus> {
        let status = |(&handle, adapter): (&AdapterHandle, &Residency)| {
            let Demand { waiting, live, .. } = adapter.demand;
            AdapterStatus { handle, pages: adapter.pages, tier: adapter.tier(), waiting, running: live - waiting }
        };
        self.adapters.known.iter().map(status).collect()
    }

    /// The pages that running one more request on this adapter would pin.
    pub fn pages_to_pin(&self, handle: AdapterHandle) -> u32 {
        let adapter = &self.adapters.known[&handle];
        adapter.pages - adapter.pinned_device_pages()
    }

    /// Records a change in an adapter's requests, one of which last ran in `last_step`. Its first running request
    /// reserves its pages, and its last releases them.
    pub fn set_demand(&mut self, adapter: Adapter, demand: Demand, last_step: StepId, out: &mut Outbox) {
        self.adapters.known.entry(adapter.handle).or_insert(Residency { pages: adapter.pages, ..Residency::default() });
        self.update(adapter.handle, out, |memory, residency, out| {
            residency.demand = demand;
            residency.last_step = residency.last_step.max(last_step);
            if residency.device == Presence::Absent && demand.running > 0 {
                residency.device = Presence::Reserved;
                memory.adapters.reserved.push_back(adapter.handle);
            } else if residency.device == Presence::Reserved && demand.running == 0 {
                memory.adapters.reserved.retain(|&handle| handle != adapter.handle);
                memory.clear_device(residency, out);
            }
        });
    }

    /// Starts a copy from disk to the host, unless that would push out an adapter that a request waits for.
    pub fn try_stage(&mut self, handle: AdapterHandle, out: &mut Outbox) -> bool {
        let count = self.adapters.known[&handle].pages;
        if !self.host.has_room_for(count) {
            return false;
        }
        let host_pages = loop {
            if let Some(pages) = self.host.take_free(count) {
                break pages;
            }
            let evicted = self.host.least_recently_used().expect("idle adapters make up the room").handle;
            out.counters.host_evictions += 1;
            out.push(Action::Evict { adapter: evicted, tier: Tier::Host });
            self.update(evicted, out, |memory, residency, _| memory.clear_host(residency));
        };
        self.update(handle, out, |_, residency, _| {
            residency.host = Presence::Copying;
            residency.host_pages.clone_from(&host_pages);
        });
        out.push(Action::Stage { adapter: handle, host_pages });
        true
    }

    /// Gathers pages for reserved adapters, and uploads each one that has them all.
    pub fn start_uploads(&mut self, out: &mut Outbox) {
        while let Some(&handle) = self.adapters.reserved.front() {
            let residency = &self.adapters.known[&handle];
            let missing = residency.pages as usize - residency.device_pages.len();
            let pages: Vec<_> = (0..missing).map_while(|_| self.take_page(out)).collect();
            let complete = pages.len() == missing;
            self.update(handle, out, |_, residency, out| {
                residency.device_pages.extend(pages);
                if complete {
                    residency.device = Presence::Copying;
                    residency.device_pages.sort_unstable();
                    out.push(Action::Upload { adapter: handle, device_pages: residency.device_pages.clone() });
                }
            });
            if !complete {
                return;
            }
            self.adapters.reserved.pop_front();
        }
    }

    pub fn is_copying(&self, handle: AdapterHandle, tier: Tier) -> bool {
        let presence = |residency: &Residency| if tier == Tier::Host { residency.host } else { residency.device };
        self.adapters.known.get(&handle).map(presence) == Some(Presence::Copying)
    }

    pub fn copy_succeeded(&mut self, handle: AdapterHandle, tier: Tier, out: &mut Outbox) {
        self.update(handle, out, |_, residency, out| {
            match residency.copying_from() {
                Some(Location::Host) => out.counters.loads_from_host += 1,
                _ => out.counters.loads_from_disk += 1,
            }
            match tier {
                Tier::Host => residency.host = Presence::Present,
                Tier::Device => residency.device = Presence::Present,
            }
        });
    }

    pub fn copy_failed(&mut self, handle: AdapterHandle, tier: Tier, out: &mut Outbox) {
        self.update(handle, out, |memory, residency, out| match tier {
            Tier::Host => memory.clear_host(residency),
            Tier::Device => memory.clear_device(residency, out),
        });
    }

    pub fn retire(&mut self, handle: AdapterHandle) {
        self.adapters.retired.push(handle);
    }

    /// These do not count as evictions, which are a sign of too little memory.
    pub fn free_retired(&mut self, out: &mut Outbox) {
        for handle in mem::take(&mut self.adapters.retired) {
            let (device, host) = match self.adapters.known.get(&handle) {
                Some(residency) if residency.in_use() => continue,
                Some(residency) if !self.pool.has_finished(residency.last_step) => {
                    self.adapters.retired.push(handle);
                    continue;
                }
                Some(residency) => (residency.device, residency.host),
                None => (Presence::Absent, Presence::Absent),
            };
            self.free_prefixes_of(handle, out);
            if device == Presence::Present {
                out.push(Action::Evict { adapter: handle, tier: Tier::Device });
                self.update(handle, out, Self::clear_device);
            }
            if host == Presence::Present {
                out.push(Action::Evict { adapter: handle, tier: Tier::Host });
                self.update(handle, out, |memory, residency, _| memory.clear_host(residency));
            }
        }
    }

    pub(super) fn evict_from_device(&mut self, handle: AdapterHandle, out: &mut Outbox) {
        out.counters.device_evictions += 1;
        out.push(Action::Evict { adapter: handle, tier: Tier::Device });
        self.update(handle, out, Self::clear_device);
    }

    fn clear_device(&mut self, residency: &mut Residency, out: &mut Outbox) {
        residency.device = Presence::Absent;
        self.pool.free(&mem::take(&mut residency.device_pages), out);
    }

    fn clear_host(&mut self, residency: &mut Residency) {
        residency.host = Presence::Absent;
        self.host.free(&mem::take(&mut residency.host_pages));
    }

    /// Every change to an adapter passes through here, so that all that is derived from its state stays true.
    /// A change counts as a use in both tiers.
    fn update(
        &mut self,
        handle: AdapterHandle,
        out: &mut Outbox,
        change: impl FnOnce(&mut Self, &mut Residency, &mut Outbox),
    ) {
        let mut residency = self.adapters.known.remove(&handle).expect("only known adapters change");
        let (location, was_in_use) = (residency.location(), residency.in_use());
        self.adapters.totals.tally(&residency, |total, part| total - part);
        if let Some(recency) = residency.device_recency.take() {
            self.pool.unpark(recency);
        }
        if let Some(recency) = residency.host_recency.take() {
            self.host.unpark(recency);
        }

        change(self, &mut residency, out);

        self.adapters.totals.tally(&residency, |total, part| total + part);
        if residency.idle_on_device() {
            residency.device_recency = Some(self.pool.park(Idle::Adapter(handle), Worth::Normal, residency.last_step));
        }
        if residency.idle_on_host() {
            residency.host_recency = Some(self.host.park(Adapter { handle, pages: residency.pages }));
        }
        if residency.location() != location {
            self.adapters.moved.push(handle);
        }
        if was_in_use && !residency.in_use() {
            out.push(Action::AdapterUnused(handle));
        }
        if residency.in_use() || residency.tier().is_some() {
            self.adapters.known.insert(handle, residency);
        } else {
            out.push(Action::AdapterForgotten(handle));
        }
    }
}
