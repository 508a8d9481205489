//! The blocks of every cache group, counted by their holders.
//!
//! A block that running requests hold is reserved, whether or not it has its pages yet. When the last one lets go, it
//! stays cached if it is complete and in the prefix tree, and is freed otherwise.

use std::ops::{Index, IndexMut};

use super::Memory;
use super::pool::{Idle, Recency, Worth};
use super::prefix::{NodeId, Prefix};
use crate::outbox::Outbox;
use crate::{AdapterHandle, PageId, StepId};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct BlockId(u32);

#[derive(Default)]
pub(super) struct Block {
    group: usize,
    /// Those taken so far.
    pub pages: Vec<PageId>,
    pub holders: u32,
    pub node: Option<NodeId>,
    parked: Option<Recency>,
    pub worth: Worth,
    /// The last step in which a former holder ran.
    last_step: StepId,
    /// How many of its rows the steps sent so far write, and the last step that writes any. Only for shared blocks.
    pub rows: u32,
    pub written_in: StepId,
}

#[derive(Default)]
pub(super) struct Blocks {
    all: Vec<Block>,
    vacant: Vec<BlockId>,
}

impl Index<BlockId> for Blocks {
    type Output = Block;

    fn index(&self, id: BlockId) -> &Block {
        &self.all[id.0 as usize]
    }
}

impl IndexMut<BlockId> for Blocks {
    fn index_mut(&mut self, id: BlockId) -> &mut Block {
        &mut self.all[id.0 as usize]
    }
}

impl Memory {
    /// No later request reads what is cached of this prefix. Those that are running keep what they hold.
    pub fn invalidate_prefix(&mut self, prefix: Prefix, out: &mut Outbox) {
        let blocks = self.tree.invalidate(prefix);
        self.uncache(blocks, out);
    }

    pub fn invalidate_all_prefixes(&mut self, out: &mut Outbox) {
        let blocks = self.tree.invalidate_all();
        self.uncache(blocks, out);
    }

    /// A block that requests hold stays theirs until they end.
    fn uncache(&mut self, blocks: Vec<BlockId>, out: &mut Outbox) {
        for id in blocks {
            if self.blocks[id].holders == 0 { self.free_block(id, out) } else { self.detach(id) }
        }
    }

    /// Frees the cached blocks of an adapter that no request holds.
    pub(super) fn free_prefixes_of(&mut self, adapter: AdapterHandle, out: &mut Outbox) {
        for id in self.tree.blocks_of(adapter) {
            self.free_block(id, out);
        }
    }

    /// Reserves a block, which the caller then holds.
    pub(super) fn new_block(&mut self, group: usize) -> BlockId {
        let id = self.blocks.vacant.pop().unwrap_or_else(|| {
            self.blocks.all.push(Block::default());
            BlockId(self.blocks.all.len() as u32 - 1)
        });
        self.blocks[id].group = group;
        self.hold_block(id);
        id
    }

    pub(super) fn hold_block(&mut self, id: BlockId) {
        self.unpark(id);
        let block = &mut self.blocks[id];
        block.holders += 1;
        if block.holders == 1 {
            let group = self.layout.groups[block.group];
            *self.reserved.of(group) += group.pages();
        }
    }

    pub(super) fn release_block(&mut self, id: BlockId, last_step: StepId, out: &mut Outbox) {
        let block = &mut self.blocks[id];
        block.holders -= 1;
        block.last_step = block.last_step.max(last_step);
        if block.holders > 0 {
            return;
        }
        let group = self.layout.groups[block.group];
        *self.reserved.of(group) -= group.pages();
        if block.node.is_some() && block.rows == self.layout.block_tokens {
            block.parked = Some(self.pool.park(Idle::Block(id), block.worth, block.last_step));
            self.cached_pages += group.pages();
        } else {
            self.free_block(id, out);
        }
    }

    /// Gives a block the pages that it lacks. It fails while steps in flight still name the room reserved for them.
    pub(super) fn fill_block(&mut self, id: BlockId, out: &mut Outbox) -> bool {
        while self.blocks[id].pages.len() < self.layout.groups[self.blocks[id].group].pages() as usize {
            let Some(page) = self.take_page(out) else { return false };
            self.blocks[id].pages.push(page);
        }
        true
    }

    /// Puts a held block in the prefix tree, in the place of a cached copy if there is one. It stays private if
    /// another request holds that copy.
    pub(super) fn publish(&mut self, id: BlockId, node: NodeId, out: &mut Outbox) {
        let group = self.blocks[id].group;
        match self.tree.block(node, group) {
            _ if !self.tree.is_valid(node) => return,
            Some(copy) if self.blocks[copy].holders > 0 => return,
            Some(copy) => {
                self.blocks[id].worth = self.blocks[id].worth.max(self.blocks[copy].worth);
                self.free_block(copy, out);
            }
            None => {}
        }
        self.attach(id, node);
    }

    pub(super) fn attach(&mut self, id: BlockId, node: NodeId) {
        self.blocks[id].node = Some(node);
        self.tree.attach(node, self.blocks[id].group, id);
    }

    /// Drops a block that nobody holds.
    pub(super) fn free_block(&mut self, id: BlockId, out: &mut Outbox) {
        self.unpark(id);
        self.detach(id);
        let block = &mut self.blocks[id];
        self.pool.free_after(block.last_step, &block.pages, out);
        // The list keeps its allocation for the next block.
        block.pages.clear();
        *block = Block { pages: std::mem::take(&mut block.pages), ..Block::default() };
        self.blocks.vacant.push(id);
    }

    fn detach(&mut self, id: BlockId) {
        if let Some(node) = self.blocks[id].node.take() {
            self.tree.detach(node, self.blocks[id].group);
        }
    }

    fn unpark(&mut self, id: BlockId) {
        if let Some(recency) = self.blocks[id].parked.take() {
            self.pool.unpark(recency);
            self.cached_pages -= self.blocks[id].pages.len() as u32;
        }
    }
}
