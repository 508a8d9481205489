//! Counts observations by size.

/// LoRAX's: 0.0001 × 1.5ᵏ for k from 1 to 35, in seconds.
pub const DURATIONS: [f64; 35] = {
    let mut bounds = [0.0001 * 1.5; 35];
    let mut k = 1;
    while k < bounds.len() {
        bounds[k] = bounds[k - 1] * 1.5;
        k += 1;
    }
    bounds
};
/// These two are short, since every adapter has them.
pub const WAITS: [f64; 13] = [0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1., 2.5, 5., 10., 30., 120.];
pub const GAPS: [f64; 13] = [0.0025, 0.005, 0.0075, 0.01, 0.015, 0.025, 0.05, 0.1, 0.25, 0.5, 1., 2.5, 10.];
pub const TOKENS: [f64; 17] = [1., 2., 5., 10., 20., 50., 100., 200., 500., 1e3, 2e3, 5e3, 1e4, 2e4, 5e4, 1e5, 2e5];
pub const BATCHES: [f64; 11] = [1., 2., 4., 8., 16., 32., 64., 128., 256., 512., 1024.];

#[derive(Clone)]
pub struct Histogram {
    bounds: &'static [f64],
    /// For each bound, and then for all that is above them.
    counts: Vec<u64>,
    pub sum: f64,
}

impl Histogram {
    pub fn new(bounds: &'static [f64]) -> Self {
        Self { bounds, counts: vec![0; bounds.len() + 1], sum: 0.0 }
    }

    pub fn observe(&mut self, value: f64) {
        self.counts[self.bounds.partition_point(|&bound| bound < value)] += 1;
        self.sum += value;
    }

    pub fn count(&self) -> u64 {
        self.counts.iter().sum()
    }

    /// Each finite bound, with the observations that are at most that.
    pub fn buckets(&self) -> impl Iterator<Item = (f64, u64)> {
        self.bounds.iter().zip(&self.counts).scan(0, |below, (&bound, count)| {
            *below += count;
            Some((bound, *below))
        })
    }
}

impl Default for Histogram {
    fn default() -> Self {
        Self::new(&DURATIONS)
    }
}
