//! Where a waiting request can resume in the prefix cache, and what it must reserve to start there.
//!
//! A match is cut back to the deepest point from which every group can resume. A full group needs every block before
//! that point, a window group the blocks of its window, and a state group a snapshot.

use super::Memory;
use super::pool::Worth;
use super::prefix::{NodeId, Prefix};
use super::tables::{Table, Tables};
use crate::CacheGroup;
use crate::layout::{Pages, first_failing};

/// A waiting request's match in the prefix cache, when it was last looked up.
#[derive(Default)]
pub(crate) struct Match {
    pub(super) path: Vec<NodeId>,
    /// How many tokens it need not compute.
    pub tokens: u32,
}

/// The pages that admitting a request would newly reserve.
#[derive(Clone, Copy, Default)]
pub(crate) struct Need {
    pub pages: Pages,
    /// Those of the snapshot that it starts from, which it holds only until its first chunk.
    pub snapshot_pages: u32,
}

impl Memory {
    pub fn look_up(&self, prefix: Prefix, matched: &mut Match) {
        self.tree.find(prefix, &mut matched.path);
        let blocks = if self.layout.is_plain() { matched.path.len() as u32 } else { self.resumable(&matched.path) };
        matched.tokens = blocks * self.layout.block_tokens;
    }

    /// For a sequence of `length` tokens that has just been looked up.
    pub fn need(&self, matched: &Match, length: u32) -> Need {
        let hits = &matched.path[..(matched.tokens / self.layout.block_tokens) as usize];
        let mut need = Need::default();
        for (number, &group) in self.layout.groups.iter().enumerate() {
            let is_held = |&node: &NodeId| self.tree.block(node, number).is_some_and(|id| self.blocks[id].holders > 0);
            let blocks = self.layout.blocks_reserved(group, matched.tokens, length);
            let held = if group.is_state() {
                need.snapshot_pages = if hits.last().is_none_or(is_held) { 0 } else { group.pages() };
                0
            } else if self.layout.is_plain() {
                // Whoever holds a block holds all before it.
                hits.partition_point(is_held)
            } else {
                hits[blocks.start as usize..].iter().filter(|node| is_held(node)).count()
            };
            *need.pages.of(group) += (blocks.len() - held) as u32 * group.pages();
        }
        need
    }

    /// Reserves what [`Self::need`] has just counted. Returns the tables, and the position to start from.
    pub fn reserve(&mut self, prefix: Prefix, matched: Match, length: u32) -> (Tables, u32) {
        let Match { mut path, tokens: start } = matched;
        let (size, is_plain) = (self.layout.block_tokens, self.layout.is_plain());
        let checkpoints = self.checkpoints(start, path.len() as u32 * size, prefix.tokens.len() as u32);
        self.tree.hold(prefix, &mut path);
        let hits = &path[..(start / size) as usize];

        let (mut groups, mut snapshot) = (Vec::new(), None);
        for number in 0..self.layout.groups.len() {
            let group = self.layout.groups[number];
            let blocks = self.layout.blocks_reserved(group, start, length);
            let mut table = Table::starting_at(blocks.start);
            if group.is_state() {
                snapshot = hits.last().and_then(|&node| self.tree.block(node, number));
                snapshot.inspect(|&id| self.hold_block(id));
            } else {
                for &node in &hits[blocks.start as usize..] {
                    let id = self.tree.block(node, number).expect("the match has every block that it reads");
                    self.hold_block(id);
                    self.blocks[id].worth = Worth::Normal;
                    table.blocks.push_back(id);
                }
            }
            for index in table.end()..blocks.end {
                let id = self.new_block(number);
                table.blocks.push_back(id);
                if let Some(&node) = path.get(index as usize).filter(|_| is_plain) {
                    self.attach(id, node);
                }
            }
            groups.push(table);
        }
        // A plain match may include blocks that are not computed yet. `skip_computed` passes those that are.
        (Tables::new(&self.layout, path, groups, snapshot, checkpoints), if is_plain { 0 } else { start })
    }

    /// The deepest point from which a waiting request could resume once a running one has computed its prompt.
    pub fn shared_tokens(&self, matched: &Match, running: &Tables) -> u32 {
        let (one, other) = (&matched.path, &running.path);
        let is_shared = |index: u32| one[index as usize] == other[index as usize];
        let blocks = first_failing(0..one.len().min(other.len()) as u32, is_shared);
        self.layout.resume_point(blocks * self.layout.block_tokens)
    }

    /// How many blocks of `path` can be skipped.
    fn resumable(&self, path: &[NodeId]) -> u32 {
        // For each group, where the run of blocks that reaches the present node begins.
        let mut runs = vec![0; self.layout.groups.len()];
        let mut deepest = 0;
        for (count, &node) in (1..).zip(path) {
            let position = count * self.layout.block_tokens;
            let mut resumes = position.is_multiple_of(self.layout.chunk_grid);
            for (number, (&group, run)) in self.layout.groups.iter().zip(&mut runs).enumerate() {
                if self.tree.block(node, number).is_none() {
                    *run = count;
                }
                resumes &= match group {
                    CacheGroup::Full { .. } if *run > 0 => return deepest,
                    CacheGroup::State { .. } => *run < count,
                    _ => *run <= self.layout.blocks_used(group, position..position).start,
                };
            }
            if resumes {
                deepest = count;
            }
        }
        deepest
    }
}
