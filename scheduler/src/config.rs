//! The limits within which the scheduler works.

/// Layers that keep a request's past in the same way. A block of the group, or a state, takes `pages` pages.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CacheGroup {
    /// KV of every position.
    Full { pages: u32 },
    /// KV of the latest positions: a row reads itself and the `window - 1` before it.
    Window { pages: u32, window: u32 },
    /// Recurrent state of a fixed size.
    State { pages: u32 },
}

impl CacheGroup {
    pub fn pages(self) -> u32 {
        let (Self::Full { pages } | Self::Window { pages, .. } | Self::State { pages }) = self;
        pages
    }

    pub fn is_state(self) -> bool {
        matches!(self, Self::State { .. })
    }
}

/// What the shard reported in `ShardInfo`, and the router's own settings.
#[derive(Clone, Debug, PartialEq)]
pub struct Config {
    /// Tokens in a KV block, in every group.
    pub block_tokens: u32,
    /// At least one. At most one of them holds state.
    pub cache_groups: Vec<CacheGroup>,
    /// A chunk with prompt rows starts at a multiple of this, and ends at one unless it reaches the prompt's end.
    pub chunk_grid: u32,
    pub device_pages: u32,
    /// May be zero. An adapter that finds no room on the host is uploaded straight from disk.
    pub host_pages: u32,
    /// Requests that can run at once.
    pub slots: u32,
    /// Prompt plus output, for one request.
    pub max_total_tokens: u32,
    /// Rows in one step.
    pub max_step_tokens: u32,
    /// The smaller budget for prompt tokens in a step that also carries running streams.
    pub max_step_tokens_while_streaming: u32,
    /// A prompt token at this position costs twice what one at the start does, and takes twice as much of that budget.
    /// It is given as if no layer had a window.
    pub double_cost_position: u32,
    /// The same for a generated row that is replayed after a preemption, which reads its whole context by itself.
    pub replay_double_cost_position: u32,
    /// Rows at or past the end of their request's prompt in one step. At least `slots`.
    pub max_step_generated_tokens: u32,
    /// Past this length LongRoPE uses its long factors for every token, so a sequence's KV is computed again.
    pub short_positions: Option<u32>,

    /// Waiting plus running requests. Beyond it, the tenant or the queue with the most loses its newest.
    pub max_concurrent_requests: u32,
    /// Without it requests share nothing: neither KV, nor their outputs as drafts.
    pub prefix_cache: bool,
    /// `None` drafts nothing.
    pub speculation: Option<Speculation>,
    /// A cap on the KV that running requests hold, as tokens in every layer, rounded up to whole blocks. Recurrent
    /// state does not count. `None` allows the whole pool.
    pub max_kv_tokens: Option<u32>,
    /// Whether to emit [`Action::PagesFreed`](crate::Action::PagesFreed).
    pub report_freed_pages: bool,
}

/// The limits on drafts, and what they cost. The costs are times, in any one unit.
#[derive(Clone, Debug, PartialEq)]
pub struct Speculation {
    /// In one draft.
    pub max_tokens: u32,
    /// In one step. Each stream samples after one row, and after each of its drafts.
    pub max_sampled_rows: u32,
    /// Of a step of one generated row, of two, and so on, if they had no past to read. Not empty.
    pub step_costs: Vec<f64>,
    /// Of moving one page of KV or state.
    pub page_cost: f64,
    /// How long the device idles if a step is sent only once the last has been reported.
    pub round_trip: f64,
}

impl Speculation {
    pub(crate) fn step_cost(&self, rows: u32) -> f64 {
        let listed = (rows as usize).clamp(1, self.step_costs.len());
        self.step_costs[listed - 1] * (f64::from(rows) / listed as f64).max(1.0)
    }
}
