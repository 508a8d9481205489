//! How many rows a step may give to prefill, once every stream has its one.

use crate::layout::first_failing;
use crate::sequence::Sequence;
use crate::{Config, Costs};

/// A stream with fewer tokens than this has only just begun, most likely in the burst that is still being
/// prefilled. Large steps are more efficient, so short prompts use them until some stream is established.
const ESTABLISHED_TOKENS: u32 = 16;
/// A prompt is short if this many fit in a large step.
const SHORT_PROMPTS_PER_STEP: u32 = 4;
/// The streaming budget stretches by this fraction of itself to finish a prompt, rather than leave a few rows that
/// would hold back its first token by a whole step.
const STRETCH_DIVISOR: u32 = 8;

pub(super) struct Budget {
    rows: u32,
    generated_rows: u32,
    /// In rows at the start of a prompt. Later ones attend to more, and cost more.
    streaming_rows: u32,
    stretch: u32,
    chunk_grid: u32,
    has_prefill: bool,
    short_prompt: u32,
    /// The most tokens that any stream in the step has generated.
    longest_stream: Option<u32>,
}

impl Budget {
    pub fn new(config: &Config) -> Self {
        let streaming_rows = config.max_step_tokens_while_streaming.max(1);
        Self {
            rows: config.max_step_tokens,
            generated_rows: config.max_step_generated_tokens,
            streaming_rows,
            stretch: streaming_rows / STRETCH_DIVISOR,
            chunk_grid: config.chunk_grid.max(1),
            has_prefill: false,
            short_prompt: streaming_rows.max(config.max_step_tokens / SHORT_PROMPTS_PER_STEP),
            longest_stream: None,
        }
    }

    pub fn spend_on_stream(&mut self, sequence: &Sequence) {
        self.rows -= 1;
        self.generated_rows -= 1;
        self.longest_stream = self.longest_stream.max(Some(sequence.length() - sequence.prompt_tokens));
    }

    /// Those that are left.
    pub fn generated_rows(&self) -> u32 {
        self.rows.min(self.generated_rows)
    }

    /// Returns how many of them there was room for.
    pub fn take_generated_rows(&mut self, wanted: u32) -> u32 {
        let rows = wanted.min(self.generated_rows());
        self.rows -= rows;
        self.generated_rows -= rows;
        rows
    }

    /// How many rows a sequence may prefill from `start`.
    pub fn allowance(&self, costs: &Costs, sequence: &Sequence, start: u32) -> u32 {
        let wanted = sequence.length() - start;
        let most = wanted.min(self.rows).min(sequence.prompt_tokens.saturating_sub(start) + self.generated_rows);
        let is_short_prompt = sequence.length() <= self.short_prompt.min(sequence.prompt_tokens);
        let protects_streams =
            self.longest_stream.is_some_and(|tokens| tokens >= ESTABLISHED_TOKENS || !is_short_prompt);
        let cost = |rows| costs.charge(start..start + rows, sequence.prompt_tokens);
        let can_finish =
            most == wanted && self.streaming_rows > 0 && cost(wanted) <= self.streaming_rows + self.stretch;
        if !protects_streams || can_finish {
            return most;
        }
        // The fewest rows that use up the budget. A step's first chunk is never below the grid, so that a sequence
        // moves on however far in it is.
        let least = if self.has_prefill { 0 } else { self.chunk_grid.min(most) };
        first_failing(least..most, |rows| cost(rows) < self.streaming_rows)
    }

    /// Whether the streams leave too few rows for a chunk on the grid, and nothing has been prefilled.
    pub fn is_below_grid(&self) -> bool {
        !self.has_prefill && self.rows < self.chunk_grid
    }

    pub fn spend_on_prefill(&mut self, costs: &Costs, sequence: &Sequence, start: u32, rows: u32) {
        self.has_prefill = true;
        self.rows -= rows;
        self.streaming_rows =
            self.streaming_rows.saturating_sub(costs.charge(start..start + rows, sequence.prompt_tokens));
        self.generated_rows -= (start + rows).saturating_sub(start.max(sequence.prompt_tokens));
    }
}
