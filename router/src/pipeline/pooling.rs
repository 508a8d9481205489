//! What the shard is to pool of a prompt, and how its outputs become an embedding or labels.

use crate::pb::classifier::Activation;
use crate::pb::embedder::Mode;
use crate::pb::pooling::Kind;
use crate::pb::{Classifier, Embedder, Pooling};

/// As in torch's `normalize`.
const LEAST_LENGTH: f64 = 1e-12;

impl Embedder {
    /// `skipped` tokens at the start are left out, though never the last.
    pub fn pooling(&self, tokens: usize, skipped: usize) -> Pooling {
        let (kind, start) = match self.mode() {
            Mode::LastToken => (Kind::Sum, tokens),
            Mode::Mean | Mode::MeanSqrtLength => (Kind::Sum, skipped),
            Mode::WeightedMean => (Kind::WeightedSum, skipped),
            Mode::Max => (Kind::Max, skipped),
        };
        Pooling { kind: kind.into(), start: start.min(tokens - 1) as u32 }
    }

    /// A request's `dimensions` are cut before normalising, as OpenAI does, and the model's own after it, as
    /// sentence-transformers does.
    pub fn finish(&self, pooled: &mut Vec<f32>, rows: std::ops::Range<u32>, dimensions: Option<u32>, normalise: bool) {
        let count = f64::from(rows.end - rows.start);
        pooled.truncate(dimensions.unwrap_or(self.width) as usize);
        let divisor = match self.mode() {
            _ if normalise => pooled.iter().map(|&it| f64::from(it).powi(2)).sum::<f64>().sqrt().max(LEAST_LENGTH),
            Mode::LastToken | Mode::Max => 1.0,
            Mode::Mean => count,
            Mode::MeanSqrtLength => count.sqrt(),
            Mode::WeightedMean => count * f64::from(rows.start + 1 + rows.end) / 2.0,
        };
        pooled.truncate(dimensions.or(self.dimensions).unwrap_or(self.width) as usize);
        pooled.iter_mut().for_each(|value| *value = (f64::from(*value) / divisor) as f32);
    }
}

impl Classifier {
    /// The tokens that a sequence's label depends on. As in transformers, padding at the end is passed over.
    pub fn without_padding<'a>(&self, tokens: &'a [u32]) -> &'a [u32] {
        &tokens[..=tokens.iter().rposition(|&token| Some(token) != self.pad_token).unwrap_or(0)]
    }

    /// Adds the bias to one row's outputs and applies `activation`. Returns the label with the highest output.
    pub fn finish(&self, outputs: &mut [f32], activation: Activation) -> usize {
        outputs.iter_mut().zip(&self.bias).for_each(|(output, bias)| *output += bias);
        let top = outputs.iter().copied().fold(f32::MIN, f32::max);
        let best = outputs.iter().position(|&output| output == top).unwrap_or(0);
        match activation {
            Activation::Softmax => {
                let mass: f64 = outputs.iter().map(|&output| f64::from(output - top).exp()).sum();
                outputs.iter_mut().for_each(|output| *output = (f64::from(*output - top).exp() / mass) as f32);
            }
            Activation::Sigmoid => outputs.iter_mut().for_each(|output| *output = 1.0 / (1.0 + (-*output).exp())),
            Activation::None => {}
        }
        best
    }
}
