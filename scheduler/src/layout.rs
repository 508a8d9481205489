//! The block arithmetic: which blocks of each cache group a request needs, and how many pages they take.

use std::ops::Range;

use crate::{CacheGroup, Config};

/// Device pages, split by whether [`Config::max_kv_tokens`] limits them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Pages {
    pub kv: u32,
    pub state: u32,
}

impl Pages {
    pub fn of(&mut self, group: CacheGroup) -> &mut u32 {
        if group.is_state() { &mut self.state } else { &mut self.kv }
    }

    pub fn total(self) -> u32 {
        self.kv.saturating_add(self.state)
    }
}

/// How a model's cache lies in pages. A state counts as the one block of its group.
#[derive(Clone, Debug, Default)]
pub struct Layout {
    pub(crate) block_tokens: u32,
    pub(crate) groups: Vec<CacheGroup>,
    pub(crate) chunk_grid: u32,
    /// The chunk that a window group reserves room for. Larger chunks borrow room for one step.
    reserved_chunk: u32,
}

impl Layout {
    pub fn new(config: &Config) -> Self {
        let chunk_grid = config.chunk_grid.max(1);
        Self {
            block_tokens: config.block_tokens,
            groups: config.cache_groups.clone(),
            chunk_grid,
            reserved_chunk: config.max_step_tokens_while_streaming.max(1).next_multiple_of(chunk_grid),
        }
    }

    /// The pages that one block of tokens takes in all KV groups together.
    pub fn kv_pages_per_block(&self) -> u32 {
        self.groups.iter().filter(|group| !group.is_state()).map(|group| group.pages()).sum()
    }

    pub fn state_pages(&self) -> u32 {
        self.state_group().map_or(0, |group| self.groups[group].pages())
    }

    /// The tokens that `pages` hold, in requests of `length` tokens each.
    pub fn capacity_tokens(&self, pages: u32, length: u32) -> u64 {
        let tokens = u64::from(self.blocks(length)) * u64::from(self.block_tokens);
        u64::from(pages) * tokens / u64::from(self.pages_for(length).total().max(1))
    }

    /// How many requests of `length` tokens `pages` hold. Each takes whole blocks.
    pub fn capacity_requests(&self, pages: u32, length: u32) -> f64 {
        f64::from(pages) / f64::from(self.pages_for(length).total().max(1))
    }

    /// The blocks of a group that these rows read or write.
    pub fn blocks_used(&self, group: CacheGroup, rows: Range<u32>) -> Range<u32> {
        match group {
            CacheGroup::Full { .. } => 0..self.blocks(rows.end),
            CacheGroup::Window { window, .. } => {
                (rows.start + 1).saturating_sub(window) / self.block_tokens..self.blocks(rows.end)
            }
            CacheGroup::State { .. } => 0..1,
        }
    }

    /// The blocks of a group that a sequence of `length` tokens keeps reserved while its next row is `position`.
    pub(crate) fn blocks_reserved(&self, group: CacheGroup, position: u32, length: u32) -> Range<u32> {
        let blocks = self.blocks_used(group, position..length);
        match group {
            CacheGroup::Window { window, .. } => {
                blocks.start..blocks.end.min(blocks.start + self.span(window, self.reserved_chunk))
            }
            _ => blocks,
        }
    }

    /// The most pages that a sequence of this length has reserved at any time.
    pub(crate) fn pages_for(&self, length: u32) -> Pages {
        let mut pages = Pages::default();
        for &group in &self.groups {
            let of_group = self.blocks_reserved(group, 0, length).end.saturating_mul(group.pages());
            *pages.of(group) = pages.of(group).saturating_add(of_group);
        }
        pages
    }

    /// The longest sequence, up to `most` tokens, whose pages `fit`.
    pub(crate) fn longest_sequence(&self, most: u32, fit: impl Fn(Pages) -> bool) -> u32 {
        first_failing(0..most, |length| fit(self.pages_for(length + 1)))
    }

    /// How many more pages a group that holds the blocks `held` takes in its next `tokens` tokens, if the sequence
    /// ends at `final_length`.
    pub(crate) fn growth(&self, group: CacheGroup, held: Range<u32>, tokens: u32, final_length: u32) -> u32 {
        let blocks = self.blocks(tokens).min(self.blocks(final_length).saturating_sub(held.end));
        group.pages()
            * match group {
                CacheGroup::Full { .. } => blocks,
                CacheGroup::Window { window, .. } => blocks.min(self.span(window, 1).saturating_sub(held.len() as u32)),
                CacheGroup::State { .. } => 0,
            }
    }

    /// The last place, up to `end`, at which a chunk may end.
    pub(crate) fn chunk_end(&self, end: u32, prompt_tokens: u32) -> u32 {
        if end < prompt_tokens { end - end % self.chunk_grid } else { end }
    }

    /// The last place, up to `position`, from which a request could resume: the end of a block, on the chunk grid.
    pub(crate) fn resume_point(&self, position: u32) -> u32 {
        let mut step = self.block_tokens;
        while !step.is_multiple_of(self.chunk_grid) {
            step += self.block_tokens;
        }
        position - position % step
    }

    /// Whether the cache is one full group. A prompt can then be taken over at any row, so requests share its blocks
    /// before they are computed.
    pub(crate) fn is_plain(&self) -> bool {
        matches!(self.groups[..], [CacheGroup::Full { .. }]) && self.chunk_grid == 1
    }

    pub(crate) fn has_window(&self) -> bool {
        self.groups.iter().any(|group| matches!(group, CacheGroup::Window { .. }))
    }

    pub(crate) fn state_group(&self) -> Option<usize> {
        self.groups.iter().position(|group| group.is_state())
    }

    pub(crate) fn blocks(&self, tokens: u32) -> u32 {
        tokens.div_ceil(self.block_tokens)
    }

    /// The most blocks that a chunk of `rows` and the window before it can touch.
    fn span(&self, window: u32, rows: u32) -> u32 {
        self.blocks((window - 1).saturating_add(rows)) + 1
    }
}

/// A binary search for the first number that fails `holds`, or the range's end. All later ones must fail too.
pub(crate) fn first_failing(Range { mut start, mut end }: Range<u32>, holds: impl Fn(u32) -> bool) -> u32 {
    while start < end {
        let middle = start.midpoint(end);
        if holds(middle) { start = middle + 1 } else { end = middle }
    }
    start
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn capacity_counts_a_requests_last_block_whole() {
        let layout = Layout { block_tokens: 16, groups: vec![CacheGroup::Full { pages: 2 }], ..Layout::default() };
        assert_eq!([16, 17, 32].map(|length| layout.capacity_requests(40, length)), [20.0, 10.0, 10.0]);
    }
}
