//! The cost model: the arithmetic and the memory traffic of a step's rows.
//!
//! The step budget charges chunks by it, and the router multiplies it by measured speeds to tell a slow step.

use std::ops::Range;

use crate::{CacheGroup, Config, Layout};

/// What the chunks of a step add up to.
#[derive(Clone, Copy, Debug, Default)]
pub struct Work {
    pub chunks: u32,
    pub rows: u32,
    pub prompt_rows: u32,
    /// The keys that prompt rows attend to, and those that generated rows do. See [`Costs::keys`].
    prompt_keys: f64,
    generated_keys: f64,
}

#[derive(Clone, Debug, Default)]
pub struct Costs {
    layout: Layout,
    double_cost_position: u32,
    replay_double_cost_position: u32,
}

impl Costs {
    pub fn new(config: &Config) -> Self {
        let Config { double_cost_position, replay_double_cost_position, .. } = *config;
        Self { layout: Layout::new(config), double_cost_position, replay_double_cost_position }
    }

    pub fn add_chunk(&self, work: &mut Work, rows: Range<u32>, prompt_tokens: u32) {
        let (prompt, generated) = split(rows.clone(), prompt_tokens);
        work.chunks += 1;
        work.rows += rows.len() as u32;
        work.prompt_rows += prompt.len() as u32;
        work.prompt_keys += self.keys(prompt);
        work.generated_keys += self.keys(generated);
    }

    /// The arithmetic of the linears and of prompt attention. The unit is a row at the start of a prompt.
    pub fn arithmetic(&self, work: &Work) -> f64 {
        f64::from(work.rows) + work.prompt_keys / f64::from(self.double_cost_position.max(1))
    }

    /// The pages that move through memory: each generated row reads its context, and each chunk reads and writes its
    /// state.
    pub fn pages_moved(&self, work: &Work) -> f64 {
        let pages_per_key = f64::from(self.layout.kv_pages_per_block()) / f64::from(self.layout.block_tokens.max(1));
        work.generated_keys * pages_per_key + 2.0 * f64::from(work.chunks) * f64::from(self.layout.state_pages())
    }

    /// What a chunk takes of the streaming budget, in the unit of [`Self::arithmetic`].
    ///
    /// Prompt rows all pay the price of the first, so that a prompt's first chunk is exactly the budget, which is a
    /// size that the shard has a graph for. Replayed rows get dearer too fast for that.
    pub(crate) fn charge(&self, rows: Range<u32>, prompt_tokens: u32) -> u32 {
        let (prompt, generated) = split(rows.clone(), prompt_tokens);
        let prompt_keys = prompt.len() as f64 * self.keys(rows.start..rows.start + 1);
        let attention = prompt_keys / f64::from(self.double_cost_position.max(1))
            + self.keys(generated) / f64::from(self.replay_double_cost_position.max(1));
        (rows.len() as u32).saturating_add(attention as u32)
    }

    /// How many earlier positions these rows attend to in all, averaged over the attention layers by their KV's size.
    fn keys(&self, rows: Range<u32>) -> f64 {
        let within = |window: u32| {
            let (growing, capped) = split(rows.clone(), window);
            growing.len() as f64 * (f64::from(growing.start) + f64::from(growing.end) - 1.0) / 2.0
                + capped.len() as f64 * f64::from(window)
        };
        let weighted = self.layout.groups.iter().map(|&group| match group {
            CacheGroup::Full { pages } => f64::from(pages) * within(u32::MAX),
            CacheGroup::Window { pages, window } => f64::from(pages) * within(window),
            CacheGroup::State { .. } => 0.0,
        });
        weighted.sum::<f64>() / f64::from(self.layout.kv_pages_per_block().max(1))
    }
}

/// The rows before `position`, and the rest.
fn split(rows: Range<u32>, position: u32) -> (Range<u32>, Range<u32>) {
    let middle = position.clamp(rows.start, rows.end);
    (rows.start..middle, middle..rows.end)
}
