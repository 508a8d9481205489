//! Owns every page id, on the device and on the host. The shard holds the tensors.
//!
//! Reserving comes before taking. Admission and growth only count pages, against [`Memory::spare_pages`]; a page
//! gets its id when a step or an upload first needs it. So reserved room can still hold cached prefixes, and room
//! can be promised while a step in flight names it. Taking a reserved page fails only until that step finishes.

mod adapters;
mod blocks;
mod checkpoints;
mod host;
mod lookup;
mod pool;
mod prefix;
mod residency;
mod tables;

pub(crate) use lookup::{Match, Need};
pub(crate) use prefix::{Prefix, Root};
pub(crate) use residency::Demand;
pub(crate) use tables::Tables;

use crate::layout::Pages;
use crate::outbox::Outbox;
use crate::{Config, Gauges, Layout, PageId, StepId};
use adapters::Adapters;
use blocks::Blocks;
use host::HostCache;
use pool::{Idle, Pool};
use prefix::PrefixTree;

pub(crate) struct Memory {
    layout: Layout,
    device_pages: u32,
    max_kv_pages: u32,
    pool: Pool,
    host: HostCache,
    blocks: Blocks,
    tree: PrefixTree,
    adapters: Adapters,
    /// Of the blocks that running requests hold.
    reserved: Pages,
    /// Of the blocks that only the prefix cache holds.
    cached_pages: u32,
    /// The step of each snapshot that is still being written.
    snapshots_in_flight: Vec<StepId>,
}

impl Memory {
    pub fn new(config: &Config) -> Self {
        let layout = Layout::new(config);
        let cap = config.max_kv_tokens.map(|tokens| layout.blocks(tokens).saturating_mul(layout.kv_pages_per_block()));
        Self {
            device_pages: config.device_pages,
            max_kv_pages: cap.unwrap_or(u32::MAX).min(config.device_pages),
            pool: Pool::new(config.device_pages),
            host: HostCache::new(config.host_pages),
            blocks: Blocks::default(),
            tree: PrefixTree::new(layout.block_tokens, layout.groups.len()),
            adapters: Adapters::default(),
            reserved: Pages::default(),
            cached_pages: 0,
            snapshots_in_flight: Vec::new(),
            layout,
        }
    }

    pub fn layout(&self) -> &Layout {
        &self.layout
    }

    pub fn max_kv_pages(&self) -> u32 {
        self.max_kv_pages
    }

    /// The longest sequence, up to `most` tokens, that the pool holds beside an adapter of this size.
    pub fn longest_sequence(&self, most: u32, adapter_pages: u32) -> u32 {
        let room = self.device_pages.saturating_sub(adapter_pages);
        self.layout.longest_sequence(most, |pages| pages.kv <= self.max_kv_pages && pages.total() <= room)
    }

    /// Whether these pages, and `other_pages` that no cap applies to, can be reserved without a preemption.
    pub fn has_room_for(&self, pages: Pages, other_pages: u32) -> bool {
        pages.kv <= self.spare_kv_pages() && pages.total() + other_pages <= self.spare_pages()
    }

    pub fn step_finished(&mut self, step: StepId, out: &mut Outbox) {
        self.pool.step_finished(step, out);
        self.snapshots_in_flight.retain(|&taken_in| taken_in > step);
    }

    /// With only the counts of pages filled in.
    pub fn gauges(&self) -> Gauges {
        let free_pages = self.pool.free_pages();
        let adapter_pages = self.adapters.totals.device_pages;
        Gauges {
            free_pages,
            kv_pages: self.device_pages - free_pages - self.cached_pages - adapter_pages,
            cached_pages: self.cached_pages,
            adapter_pages,
            used_host_pages: self.host.used_pages(),
            ..Gauges::default()
        }
    }

    fn spare_pages(&self) -> u32 {
        self.device_pages - self.reserved.total() - self.adapters.totals.pinned_pages
    }

    fn spare_kv_pages(&self) -> u32 {
        self.spare_pages().min(self.max_kv_pages - self.reserved.kv)
    }

    /// Takes a reserved page, evicting what was least recently used if none is free.
    fn take_page(&mut self, out: &mut Outbox) -> Option<PageId> {
        loop {
            if let Some(page) = self.pool.take_free() {
                return Some(page);
            }
            match self.pool.next_to_evict()? {
                Idle::Block(block) => self.free_block(block, out),
                Idle::Adapter(adapter) => self.evict_from_device(adapter, out),
            }
        }
    }
}
