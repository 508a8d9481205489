//! How often each kind of guess comes true.
//!
//! Every guess is checked against the token that follows, whether or not it was drafted. So the chances are measured at
//! no cost to the device, and a source that is always wrong never gets a row.

use super::index::{ORDERS, Support};
use super::prediction::Alignment;

/// A request's own counts outweigh what it started from after this many guesses of a kind.
const STARTING_WEIGHT: u8 = 3;
/// A chance is a moving average of about this many guesses.
const WINDOW: u8 = 20;
/// How far a finished request moves its history's chances towards its own.
const LEARNING_RATE: f32 = 0.25;

const MATCH_KINDS: usize = 4 * ORDERS.len();
const KINDS: usize = 2 * MATCH_KINDS + 6;

/// Where a guess came from, and what spoke for it.
#[derive(Clone, Copy)]
pub(super) enum Kind {
    Own {
        order: usize,
        support: Support,
    },
    History {
        order: usize,
        support: Support,
    },
    Prediction(Alignment),
    Forced,
    /// Whichever of the others was likeliest. It counts as wrong where none was likely.
    Best,
}

impl Kind {
    fn index(self) -> usize {
        match self {
            Self::Own { order, support } => 4 * order + support as usize,
            Self::History { order, support } => MATCH_KINDS + 4 * order + support as usize,
            Self::Prediction(alignment) => 2 * MATCH_KINDS + alignment as usize,
            Self::Forced => KINDS - 2,
            Self::Best => KINDS - 1,
        }
    }

    /// Until anything has been measured.
    fn assumed_chance(self) -> f32 {
        match self {
            Self::Own { order, support } | Self::History { order, support } => {
                let alone = [0.15, 0.3, 0.5, 0.75][order];
                match support {
                    Support::Minority => alone / 2.0,
                    Support::Majority | Support::OnlyMatch => alone,
                    Support::Unanimous => 1.0 - 0.7 * (1.0 - alone),
                }
            }
            Self::Prediction(Alignment::Following) | Self::Forced => 0.85,
            Self::Prediction(Alignment::Untried | Alignment::Slipped) => 0.5,
            Self::Prediction(Alignment::Lost) => 0.1,
            Self::Best => 0.0,
        }
    }
}

#[derive(Clone)]
pub(super) struct Chances {
    /// `None` until there has been a guess of the kind.
    measured: [Option<f32>; KINDS],
    weights: [u8; KINDS],
}

impl Default for Chances {
    fn default() -> Self {
        let mut weights = [STARTING_WEIGHT; KINDS];
        weights[Kind::Best.index()] = 1;
        Self { measured: [None; KINDS], weights }
    }
}

impl Chances {
    pub fn of(&self, kind: Kind) -> f32 {
        self.measured[kind.index()].unwrap_or_else(|| kind.assumed_chance())
    }

    pub fn count(&mut self, kind: Kind, came_true: bool) {
        let (chance, weight) = (self.of(kind), &mut self.weights[kind.index()]);
        *weight = WINDOW.min(*weight + 1);
        self.measured[kind.index()] = Some(chance + (f32::from(came_true) - chance) / f32::from(*weight));
    }

    /// A prediction is as good as its caller, so what one request found of its own says nothing of the next.
    pub fn learn_from(&mut self, request: &Self) {
        for index in (0..2 * MATCH_KINDS).chain([Kind::Forced.index(), Kind::Best.index()]) {
            if let Some(new) = request.measured[index] {
                self.measured[index] = Some(self.measured[index].map_or(new, |old| old + LEARNING_RATE * (new - old)));
                self.weights[index] = STARTING_WEIGHT;
            }
        }
    }
}
