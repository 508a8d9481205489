//! How many rows a step may give to prefill, once every stream has its one.

use crate::Config;
use crate::sequence::Sequence;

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
    double_cost_position: u64,
    replay_double_cost_position: u64,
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
            double_cost_position: config.double_cost_position.max(1).into(),
            replay_double_cost_position: config.replay_double_cost_position.max(1).into(),
            short_prompt: streaming_rows.max(config.max_step_tokens / SHORT_PROMPTS_PER_STEP),
            longest_stream: None,
        }
    }

    pub fn spend_on_stream(&mut self, sequence: &Sequence) {
        self.rows -= 1;
        self.generated_rows -= 1;
        self.longest_stream = self.longest_stream.max(Some(sequence.length() - sequence.prompt_tokens));
    }

    /// How many rows a sequence may prefill from `start`.
    pub fn allowance(&self, sequence: &Sequence, start: u32) -> u32 {
        let wanted = sequence.length() - start;
        let most = wanted.min(self.rows).min(sequence.prompt_tokens.saturating_sub(start) + self.generated_rows);
        let is_short_prompt = sequence.length() <= self.short_prompt.min(sequence.prompt_tokens);
        let protects_streams =
            self.longest_stream.is_some_and(|tokens| tokens >= ESTABLISHED_TOKENS || !is_short_prompt);
        let cost = |rows| self.cost(sequence, start, rows);
        let can_finish =
            most == wanted && self.streaming_rows > 0 && cost(wanted) <= self.streaming_rows + self.stretch;
        if !protects_streams || can_finish {
            return most;
        }
        // The fewest rows that use up the budget, so that a sequence moves on however far in it is.
        let (mut low, mut high) = (0, most);
        while low < high {
            let middle = low.midpoint(high);
            if cost(middle) < self.streaming_rows { low = middle + 1 } else { high = middle }
        }
        low
    }

    fn cost(&self, sequence: &Sequence, start: u32, rows: u32) -> u32 {
        let prompt_end = sequence.prompt_tokens.clamp(start, start + rows);
        let (start, prompt_end, end) = (u64::from(start), u64::from(prompt_end), u64::from(start + rows));
        let prompt = (prompt_end - start) * start / self.double_cost_position;
        let replay = (end - prompt_end) * (prompt_end + end) / 2 / self.replay_double_cost_position;
        rows.saturating_add((prompt + replay).try_into().unwrap_or(u32::MAX))
    }

    pub fn spend_on_prefill(&mut self, sequence: &Sequence, start: u32, rows: u32) {
        self.rows -= rows;
        self.streaming_rows = self.streaming_rows.saturating_sub(self.cost(sequence, start, rows));
        self.generated_rows -= (start + rows).saturating_sub(start.max(sequence.prompt_tokens));
    }
}
