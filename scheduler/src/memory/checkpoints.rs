//! Checkpoints: the places in a prompt from which a later request is likely to resume.
//!
//! A state group takes a snapshot at each. A window group keeps the window before each as any cached prefix is kept,
//! while the rest of the blocks that it leaves behind are the first to be evicted.

use super::Memory;
use super::pool::Worth;
use super::tables::Tables;
use crate::outbox::Outbox;
use crate::{PageId, StepId};

/// A long prompt that is edited or preempted recomputes about this much of what it had.
const SNAPSHOT_INTERVAL: u32 = 4096;
/// A chat template may end a prompt with a few tokens that it leaves out of the next turn's history, such as those
/// that open a thinking block.
const DROPPED_TOKENS: u32 = 8;

impl Memory {
    /// For a prompt that starts at `start`, matches another up to `branch`, and may share `shared` tokens.
    pub(super) fn checkpoints(&self, start: u32, branch: u32, shared: u32) -> Vec<u32> {
        if self.layout.is_plain() {
            return Vec::new();
        }
        let mut places = vec![start, branch, shared.saturating_sub(DROPPED_TOKENS), shared];
        if self.layout.state_group().is_some() {
            let end = shared.saturating_sub(SNAPSHOT_INTERVAL / 4);
            places.extend((0..end).step_by(SNAPSHOT_INTERVAL as usize).filter(|&place| place > start));
        }
        places.iter_mut().for_each(|place| *place = self.layout.resume_point(*place));
        places.retain(|&place| place > 0);
        places.sort_unstable();
        places.dedup();
        places
    }

    /// The checkpoints after `start`, up to `end`, that lack a snapshot. None if there is no room for one.
    pub fn snapshots_due(&self, tables: &Tables, start: u32, end: u32) -> impl Iterator<Item = u32> {
        let group = self.layout.state_group().filter(|_| self.has_room_for_snapshot());
        tables.checkpoints.iter().copied().filter(move |&place| {
            let node = tables.path[(place / self.layout.block_tokens - 1) as usize];
            start < place && place <= end && group.is_some_and(|group| self.tree.block(node, group).is_none())
        })
    }

    /// The pages into which `step` is to copy the state at a checkpoint, if they can be had now. Nobody holds a
    /// snapshot, so it can be evicted as soon as the step has ended.
    pub fn take_snapshot(
        &mut self,
        tables: &Tables,
        place: u32,
        step: StepId,
        out: &mut Outbox,
    ) -> Option<Vec<PageId>> {
        let node = tables.path[(place / self.layout.block_tokens - 1) as usize];
        self.snapshots_due(tables, place - 1, place).next().filter(|_| self.tree.is_valid(node))?;
        let id = self.new_block(self.layout.state_group()?);
        if !self.fill_block(id, out) {
            self.release_block(id, 0, out);
            return None;
        }
        self.attach(id, node);
        let block = &mut self.blocks[id];
        (block.rows, block.worth) = (self.layout.block_tokens, Worth::Normal);
        let pages = block.pages.clone();
        self.release_block(id, step, out);
        self.snapshots_in_flight.push(step);
        Some(pages)
    }

    /// Whether a block of this group is needed to resume at one of the checkpoints.
    pub(super) fn serves_checkpoint(&self, tables: &Tables, group: usize, index: u32) -> bool {
        let (group, size) = (self.layout.groups[group], self.layout.block_tokens);
        // Of the checkpoints after the block, the first reaches back furthest.
        let next = tables.checkpoints.get(tables.checkpoints.partition_point(|&place| place <= index * size));
        next.is_some_and(|&place| match group.is_state() {
            true => place == (index + 1) * size,
            false => self.layout.blocks_used(group, place..place).start <= index,
        })
    }

    /// Snapshots that are still being written cannot be evicted, so they get at most half of the spare pages. The
    /// rest is there for whatever is admitted or grows meanwhile.
    fn has_room_for_snapshot(&self) -> bool {
        2 * (self.snapshots_in_flight.len() as u32 + 1) * self.layout.state_pages() <= self.spare_pages()
    }
}
