//! A stand-in for the model, in which every token depends on the whole context, on the adapter's weights, and on what
//! each cache group holds.

use lorax_scheduler::{Adapter, AdapterHandle, CacheGroup, Config, Request, Scored, Task};

pub fn mix(a: u64, b: u64) -> u64 {
    let x = (a.rotate_left(23) ^ b).wrapping_add(0x9e37_79b9_7f4a_7c15).wrapping_mul(0xd6e8_feb8_6659_fd93);
    (x ^ (x >> 32)).wrapping_mul(0xd6e8_feb8_6659_fd93)
}

/// The content of one page of an adapter.
pub fn weights_page(adapter: AdapterHandle, index: usize) -> u64 {
    mix(adapter.0, index as u64)
}

/// What a row leaves in the cache, given what the row before it left. Real kernels round prompt rows and generated
/// rows differently, so that counts too.
pub fn kv_row(previous: u64, token: u32, weights: u64, is_generated: bool) -> u64 {
    mix(mix(previous, token.into()), weights ^ u64::from(is_generated))
}

/// The first position that the row at `position` reads in a group. `None` for a state.
pub fn first_read(group: CacheGroup, position: u32) -> Option<u32> {
    match group {
        CacheGroup::Full { .. } => Some(0),
        CacheGroup::Window { window, .. } => Some((position + 1).saturating_sub(window)),
        CacheGroup::State { .. } => None,
    }
}

/// Stands for attention: folds one row from each block that the row at `position` reads, in every KV group.
pub fn attend(config: &Config, position: u32, read: impl Fn(usize, u32) -> u64) -> u64 {
    let (size, mut sum) = (config.block_tokens, 0_u64);
    for (number, &group) in config.cache_groups.iter().enumerate() {
        let Some(first) = first_read(group, position) else { continue };
        let mut earlier = first / size * size + size - 1;
        while earlier < position {
            sum = sum.rotate_left(1) ^ read(number, earlier);
            earlier += size;
        }
    }
    sum
}

/// The logprob carries more of the state than a token of a tiny vocabulary can.
pub fn sample(attended: u64, row: u64, seed: u64, vocabulary: u32) -> (u32, f32) {
    let state = mix(mix(attended, row), seed);
    (((state >> 8) % u64::from(vocabulary)) as u32, -((state >> 44) as f32))
}

/// How likely a row finds the token after it.
pub fn score(row: u64, token: u32) -> Scored {
    Scored { token, logprob: -((mix(row, token.into()) >> 44) as f32), alternatives: Vec::new(), rank: None }
}

/// Stands for a penalty: it makes a draw depend on every token before it.
pub fn penalise(seed: u64, history: impl Iterator<Item = u32>) -> u64 {
    history.map(u64::from).fold(seed, mix)
}

/// Of a sequence of this length. LongRoPE's choice of factors counts as one more weight.
fn weights(request: &Request, length: usize, config: &Config) -> u64 {
    let fold =
        |adapter: Adapter| (0..adapter.pages as usize).map(|index| weights_page(adapter.handle, index)).fold(0, mix);
    let long_rope = config.short_positions.is_some_and(|short| length > short as usize);
    mix(request.adapter.map_or(0, fold), long_rope.into())
}

/// What a classifier makes of a row.
pub fn label(row: u64) -> f32 {
    (row >> 44) as f32
}

/// `None` for a request that generates.
pub fn pooled(request: &Request, config: &Config) -> Option<Vec<f32>> {
    let (weights, mut row) = (weights(request, request.prompt.len(), config), 0);
    let labels = request.prompt.iter().map(|&token| {
        row = kv_row(row, token, weights, false);
        label(row)
    });
    match request.task {
        Task::Generate(_) => None,
        Task::Score { .. } => Some(Vec::new()),
        Task::Pool { start } => Some(labels.collect::<Vec<_>>().split_off(start as usize)),
    }
}

pub fn prompt_scores(request: &Request, config: &Config) -> Option<Vec<Scored>> {
    match &request.task {
        Task::Generate(generate) => generate.prompt_logprobs?,
        Task::Score { prompt_logprobs } => (*prompt_logprobs)?,
        Task::Pool { .. } => return None,
    };
    let (weights, mut row) = (weights(request, request.prompt.len(), config), 0);
    let next = |pair: &[u32]| {
        row = kv_row(row, pair[0], weights, false);
        score(row, pair[1])
    };
    Some(request.prompt.windows(2).map(next).collect())
}

/// The right answer to a request, computed without pages.
pub fn answer(request: &Request, seed: u64, config: &Config, vocabulary: u32) -> Vec<(u32, f32)> {
    let Task::Generate(generate) = &request.task else { return Vec::new() };
    let (mut tokens, mut output, mut rows) = (request.prompt.clone(), Vec::new(), Vec::new());
    loop {
        let (weights, before) = (weights(request, tokens.len(), config), weights(request, rows.len(), config));
        if weights != before {
            rows.clear();
        }
        for (position, &token) in tokens.iter().enumerate().skip(rows.len()) {
            rows.push(kv_row(rows.last().copied().unwrap_or(0), token, weights, position >= request.prompt.len()));
        }
        let attended = attend(config, rows.len() as u32 - 1, |_, position| rows[position as usize]);
        let seed = if generate.needs_history { penalise(seed, tokens.iter().copied()) } else { seed };
        let (token, logprob) = sample(attended, rows[rows.len() - 1], seed, vocabulary);
        tokens.push(token);
        output.push((token, logprob));
        if output.len() == generate.max_new_tokens as usize || generate.end_tokens.contains(&token) {
            return output;
        }
    }
}

/// A seeded random number generator.
pub struct Rng(pub u64);

impl Rng {
    pub fn between(&mut self, low: u32, high: u32) -> u32 {
        self.0 += 1;
        low + ((mix(mix(self.0, 1), 2) >> 16) % u64::from(high - low + 1)) as u32
    }

    pub fn one_in(&mut self, n: u32) -> bool {
        self.between(1, n) == 1
    }

    pub fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.between(0, choices.len() as u32 - 1) as usize]
    }
}
