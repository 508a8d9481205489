//! Owns every page id, on the device and on the host. The shard holds the tensors.
//!
//! Reserving comes before taking. Admission and growth only count pages, against [`Memory::spare_pages`]; a page
//! gets its id when a step or an upload first needs it. So reserved room can still hold cached prefixes, and room
//! can be promised while a step in flight names it. Taking a reserved page fails only until that step finishes.

mod adapters;
mod blocks;
mod host;
mod pool;
mod prefix;
mod residency;

pub(crate) use blocks::Blocks;
pub(crate) use prefix::{NodeId, Prefix, Root};
pub(crate) use residency::Demand;

use crate::outbox::Outbox;
use crate::{Config, Gauges, PageId, StepId};
use adapters::Adapters;
use host::HostCache;
use pool::{Idle, Pool};
use prefix::PrefixCache;

pub(crate) struct Memory {
    block_tokens: u32,
    device_pages: u32,
    max_blocks: u32,
    pool: Pool,
    host: HostCache,
    prefixes: PrefixCache,
    adapters: Adapters,
    /// Blocks reserved outside the prefix cache.
    private_blocks: u32,
}

impl Memory {
    pub fn new(config: &Config) -> Self {
        let cap = config.max_kv_tokens.map_or(u32::MAX, |tokens| tokens.div_ceil(config.block_tokens));
        Self {
            block_tokens: config.block_tokens,
            device_pages: config.device_pages,
            max_blocks: cap.min(config.device_pages),
            pool: Pool::new(config.device_pages),
            host: HostCache::new(config.host_pages),
            prefixes: PrefixCache::new(config.block_tokens),
            adapters: Adapters::default(),
            private_blocks: 0,
        }
    }

    /// The most KV blocks that can be held beside an adapter of this size.
    pub fn max_blocks(&self, adapter_pages: u32) -> u32 {
        self.max_blocks.min(self.device_pages.saturating_sub(adapter_pages))
    }

    /// Whether this much more can be reserved without a preemption.
    pub fn has_room_for(&self, blocks: u32, adapter_pages: u32) -> bool {
        self.reserved_blocks() + blocks <= self.max_blocks && blocks + adapter_pages <= self.spare_pages()
    }

    pub fn step_finished(&mut self, step: StepId, out: &mut Outbox) {
        self.pool.step_finished(step, out);
    }

    /// With only the counts of pages filled in.
    pub fn gauges(&self) -> Gauges {
        let free_pages = self.pool.free_pages();
        let cached_pages = self.prefixes.idle_blocks();
        let adapter_pages = self.adapters.totals.device_pages;
        Gauges {
            free_pages,
            kv_pages: self.device_pages - free_pages - cached_pages - adapter_pages,
            cached_pages,
            adapter_pages,
            used_host_pages: self.host.used_pages(),
            ..Gauges::default()
        }
    }

    fn reserved_blocks(&self) -> u32 {
        self.private_blocks + self.prefixes.held_blocks()
    }

    fn spare_pages(&self) -> u32 {
        self.device_pages - self.reserved_blocks() - self.adapters.totals.pinned_pages
    }

    /// Takes a reserved page, evicting what was least recently used if none is free.
    fn take_page(&mut self, out: &mut Outbox) -> Option<PageId> {
        loop {
            if let Some(page) = self.pool.take_free() {
                return Some(page);
            }
            match self.pool.take_idle()? {
                Idle::Block(node) => self.prefixes.evict(node, &mut self.pool, out),
                Idle::Adapter(adapter) => self.evict_from_device(adapter, out),
            }
        }
    }
}
