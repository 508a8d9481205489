//! The limits within which the scheduler works.

/// What the shard reported in `ShardInfo`, and the router's own settings.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Config {
    /// Tokens in a KV block, which takes one page.
    pub block_tokens: u32,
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
    pub double_cost_position: u32,
    /// The same for a generated row that is replayed after a preemption, which reads its whole context by itself.
    pub replay_double_cost_position: u32,
    /// Rows at or past the end of their request's prompt in one step. At least `slots`.
    pub max_step_generated_tokens: u32,
    /// A sequence longer than this turns all its tokens by other angles, so its KV is computed anew as it passes here.
    pub short_positions: Option<u32>,

    /// Waiting plus running requests. Beyond it, the tenant or the queue with the most loses its newest.
    pub max_concurrent_requests: u32,
    pub prefix_cache: bool,
    /// A cap on the KV that running requests hold, rounded up to whole blocks. `None` allows the whole pool.
    pub max_kv_tokens: Option<u32>,
    /// Whether to emit [`Action::PagesFreed`](crate::Action::PagesFreed).
    pub report_freed_pages: bool,
}
