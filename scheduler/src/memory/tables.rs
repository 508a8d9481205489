//! A running request's block tables, one for each cache group, from its admission to its release.

use std::collections::VecDeque;
use std::ops::Range;

use super::Memory;
use super::blocks::BlockId;
use super::pool::Worth;
use super::prefix::NodeId;
use crate::layout::Pages;
use crate::outbox::Outbox;
use crate::{CacheGroup, Layout, Slot, Snapshot, Step, StepId};

/// The blocks that a request holds in one group. Those before `first` have left its window.
pub(super) struct Table {
    first: u32,
    pub blocks: VecDeque<BlockId>,
    /// The shard has been sent the pages of the blocks before this one.
    sent: u32,
}

impl Table {
    pub fn starting_at(first: u32) -> Self {
        Self { first, blocks: VecDeque::new(), sent: first }
    }

    pub fn end(&self) -> u32 {
        self.first + self.blocks.len() as u32
    }

    fn get(&self, index: u32) -> Option<BlockId> {
        self.blocks.get(index.checked_sub(self.first)? as usize).copied()
    }
}

pub(crate) struct Tables {
    /// The nodes of its prompt's shared blocks.
    pub(super) path: Vec<NodeId>,
    groups: Vec<Table>,
    /// The state that it starts from, held until its first chunk.
    snapshot: Option<BlockId>,
    /// In rising order.
    pub(super) checkpoints: Vec<u32>,
    /// Rows before this position have a block in every group.
    reserved_tokens: u32,
    /// For rows before this position, the shard has been sent those blocks' pages.
    sent_tokens: u32,
}

impl Tables {
    pub(super) fn new(
        layout: &Layout,
        path: Vec<NodeId>,
        groups: Vec<Table>,
        snapshot: Option<BlockId>,
        checkpoints: Vec<u32>,
    ) -> Self {
        let mut tables = Self { path, groups, snapshot, checkpoints, reserved_tokens: 0, sent_tokens: 0 };
        tables.reserved_tokens = tables.least(layout, Table::end);
        tables
    }

    pub fn reserved_tokens(&self) -> u32 {
        self.reserved_tokens
    }

    pub fn holds_snapshot(&self) -> bool {
        self.snapshot.is_some()
    }

    pub fn add_checkpoint(&mut self, place: u32) {
        if let Err(index) = self.checkpoints.binary_search(&place) {
            self.checkpoints.insert(index, place);
        }
    }

    /// Each group, with the blocks held in it.
    pub fn held<'a>(&'a self, layout: &'a Layout) -> impl Iterator<Item = (CacheGroup, Range<u32>)> + 'a {
        layout.groups.iter().zip(&self.groups).map(|(&group, table)| (group, table.first..table.end()))
    }

    pub fn pages(&self, layout: &Layout) -> u32 {
        self.held(layout).map(|(group, blocks)| group.pages() * blocks.len() as u32).sum()
    }

    /// The least of a count of blocks over the KV groups, in tokens.
    fn least(&self, layout: &Layout, blocks: fn(&Table) -> u32) -> u32 {
        let kv = layout.groups.iter().zip(&self.groups).filter(|(group, _)| !group.is_state());
        kv.map(|(_, table)| blocks(table) * layout.block_tokens).min().unwrap_or(u32::MAX)
    }

    fn pages_lacking(&self, layout: &Layout, end: u32) -> u32 {
        let lacking = |group, held: Range<u32>| layout.blocks_used(group, end..end).end.saturating_sub(held.end);
        self.held(layout).map(|(group, held)| group.pages() * lacking(group, held)).sum()
    }
}

impl Memory {
    /// Reserves the blocks that rows up to `end` lack, if there is room for all of them.
    pub fn grow(&mut self, tables: &mut Tables, end: u32) -> bool {
        if !self.has_room_for(Pages { kv: tables.pages_lacking(&self.layout, end), state: 0 }, 0) {
            return false;
        }
        for (number, table) in tables.groups.iter_mut().enumerate() {
            for _ in table.end()..self.layout.blocks_used(self.layout.groups[number], end..end).end {
                table.blocks.push_back(self.new_block(number));
            }
        }
        tables.reserved_tokens = tables.least(&self.layout, Table::end);
        true
    }

    /// Finds pages for rows up to `end`, and returns how far it got.
    ///
    /// A chunk that outruns a window's reservation borrows up to half of the spare room, which [`Self::slide`] gives
    /// back. Pages can also be short for a moment, while a step in flight names the room reserved for them.
    pub fn take_pages(&mut self, tables: &mut Tables, end: u32, out: &mut Outbox) -> u32 {
        if end <= tables.sent_tokens {
            return end;
        }
        let size = self.layout.block_tokens;
        let untouched = self.spare_kv_pages() / 2;
        while tables.reserved_tokens < end {
            let next = tables.reserved_tokens + 1;
            if untouched + tables.pages_lacking(&self.layout, next) > self.spare_kv_pages() {
                break;
            }
            self.grow(tables, next);
        }
        let mut end = end.min(tables.reserved_tokens);
        for (number, table) in tables.groups.iter().enumerate() {
            let mut unsent = table.sent..self.layout.blocks_used(self.layout.groups[number], end..end).end;
            if let Some(short) = unsent.find(|&index| !table.get(index).is_some_and(|id| self.fill_block(id, out))) {
                end = short * size;
            }
        }
        end
    }

    /// Writes into `step` what the shard needs to run a chunk whose pages have been taken, and records the chunk.
    pub fn send_chunk(&mut self, tables: &mut Tables, slot: Slot, rows: Range<u32>, step: &mut Step, out: &mut Outbox) {
        if rows.end > tables.sent_tokens {
            self.send_pages(tables, slot, rows.end, step);
        }
        if let Some(id) = tables.snapshot.take() {
            step.restores.push(Snapshot { slot, position: rows.start, pages: self.blocks[id].pages.clone() });
            self.release_block(id, step.id, out);
        }
        if rows.start < tables.path.len() as u32 * self.layout.block_tokens {
            self.mark_computed(tables, rows, step.id, out);
        }
    }

    /// Moves the windows of a sequence of `length` tokens on to `position`: releases the blocks behind them and any
    /// that were borrowed, and reserves the next ones while the room that this frees is still there. Blocks that were
    /// sent for drafts stay, since the shard has them in its table.
    pub fn slide(&mut self, tables: &mut Tables, position: u32, length: u32, last_step: StepId, out: &mut Outbox) {
        for number in 0..tables.groups.len() {
            let group @ CacheGroup::Window { pages, .. } = self.layout.groups[number] else { continue };
            let wanted = self.layout.blocks_reserved(group, position, length);
            for index in tables.groups[number].first..wanted.start {
                let id = tables.groups[number].blocks.pop_front().expect("computed rows have blocks");
                self.leave_block(tables, number, index, id, last_step, out);
            }
            let table = &mut tables.groups[number];
            table.first = wanted.start;
            while let Some(unsent) =
                (table.end() > wanted.end.max(table.sent)).then(|| table.blocks.pop_back()).flatten()
            {
                self.release_block(unsent, 0, out);
            }
            while table.end() < wanted.end && pages <= self.spare_kv_pages() {
                table.blocks.push_back(self.new_block(number));
            }
            tables.reserved_tokens = tables.least(&self.layout, Table::end);
        }
    }

    /// Lets go of everything. The prefix is parked from its end, so that it is evicted from there.
    pub fn release(&mut self, mut tables: Tables, last_step: StepId, out: &mut Outbox) {
        let (shared, mut private_pages) = (tables.path.len() as u32, Vec::new());
        for (number, table) in tables.groups.iter_mut().enumerate() {
            let kept = if self.layout.groups[number].is_state() { 0 } else { shared.saturating_sub(table.first) };
            for id in table.blocks.drain(table.blocks.len().min(kept as usize)..) {
                private_pages.append(&mut self.blocks[id].pages);
                self.release_block(id, last_step, out);
            }
        }
        self.pool.free_after(last_step, &private_pages, out);
        tables.snapshot.inspect(|&id| self.release_block(id, 0, out));

        for (index, &node) in (0..shared).zip(&tables.path).rev() {
            for (number, table) in tables.groups.iter().enumerate() {
                if let Some(id) = table.get(index) {
                    self.leave_block(&tables, number, index, id, last_step, out);
                } else if let Some(id) = self.tree.block(node, number)
                    && self.serves_checkpoint(&tables, number, index)
                {
                    // It was parked during the prefill, and would be evicted long before the rest of the prefix.
                    self.hold_block(id);
                    self.leave_block(&tables, number, index, id, 0, out);
                }
            }
        }
        self.tree.release(&tables.path);
    }

    /// Moves `position` past the rows that steps before `step` compute for any request. Only a plain layout has such.
    ///
    /// Returns false if another request computes the next rows in `step`. The chunks of one step are in no order,
    /// so this one must then wait for the next.
    pub fn skip_computed(&self, tables: &Tables, position: &mut u32, step: StepId) -> bool {
        let size = self.layout.block_tokens;
        while self.layout.is_plain() && *position / size < tables.path.len() as u32 {
            let block = &self.blocks[tables.groups[0].blocks[(*position / size) as usize]];
            if block.written_in == step {
                return false;
            }
            *position += block.rows - *position % size;
            if block.rows < size {
                break;
            }
        }
        true
    }

    fn send_pages(&self, tables: &mut Tables, slot: Slot, end: u32, step: &mut Step) {
        for (number, (&group, table)) in (0..).zip(self.layout.groups.iter().zip(&mut tables.groups)) {
            for index in table.sent..self.layout.blocks_used(group, end..end).end {
                let id = table.get(index).expect("the chunk's blocks are reserved");
                for (entry, &page) in (index * group.pages()..).zip(&self.blocks[id].pages) {
                    step.block_groups.push(number);
                    step.block_slots.push(slot);
                    step.block_indices.push(entry);
                    step.block_pages.push(page);
                }
                table.sent = index + 1;
            }
        }
        tables.sent_tokens = tables.least(&self.layout, |table| table.sent);
    }

    /// A plain layout's blocks are in the prefix tree from their admission. Others join it as they are completed.
    fn mark_computed(&mut self, tables: &Tables, rows: Range<u32>, step: StepId, out: &mut Outbox) {
        let size = self.layout.block_tokens;
        for (number, table) in tables.groups.iter().enumerate() {
            if self.layout.groups[number].is_state() {
                continue;
            }
            for index in rows.start / size..self.layout.blocks(rows.end).min(tables.path.len() as u32) {
                let id = table.get(index).expect("the chunk's blocks are reserved");
                let block = &mut self.blocks[id];
                (block.rows, block.written_in) = ((rows.end - index * size).min(size), step);
                if block.rows == size && !self.layout.is_plain() {
                    self.publish(id, tables.path[index as usize], out);
                }
            }
        }
    }

    fn leave_block(&mut self, tables: &Tables, group: usize, index: u32, id: BlockId, step: StepId, out: &mut Outbox) {
        if !matches!(self.layout.groups[group], CacheGroup::Window { .. })
            || self.serves_checkpoint(tables, group, index)
        {
            self.blocks[id].worth = Worth::Normal;
        }
        self.release_block(id, step, out);
    }
}
