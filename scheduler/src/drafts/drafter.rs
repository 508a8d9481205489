//! One request's drafts. Each source guesses the next token, the likeliest guess is taken, and so on from there.
//!
//! So one draft can take a schema from the adapter's history, and go on with a span of the prompt.

use std::sync::Arc;

use super::chances::{Chances, Kind};
use super::history::History;
use super::index::{Context, SuffixIndex};
use super::prediction::{Cursor, Prediction};

/// A guess that is less likely than this would seldom get a row, so it does not count towards [`Drafter::hit_rate`].
const LIKELY: f32 = 0.25;

/// The end of a text, real or drafted, in each source's terms.
#[derive(Clone, Copy)]
struct Place {
    context: Context,
    cursor: Cursor,
    /// Into `Drafter::forced`, until the text leaves those tokens.
    forced: Option<usize>,
}

pub(crate) struct Drafter {
    /// The prompt and the output.
    own: SuffixIndex,
    prediction: Option<Arc<Prediction>>,
    forced: Vec<u32>,
    place: Place,
    pub(super) chances: Chances,
}

impl Drafter {
    pub fn new(prompt: &[u32], prediction: Option<Arc<Prediction>>, history: Option<&History>) -> Self {
        Self {
            own: SuffixIndex::new(prompt),
            prediction,
            forced: Vec::new(),
            place: Place { context: Context::after(prompt), cursor: Cursor::default(), forced: None },
            chances: history.map(|history| history.chances.clone()).unwrap_or_default(),
        }
    }

    /// Takes the output's next token, and scores the guesses at it.
    pub fn follow(&mut self, token: u32, history: Option<&History>) {
        let guesses = self.guesses(&self.place, history);
        let is_hit = self.likeliest(guesses).is_some_and(|(guess, chance)| guess == token && chance >= LIKELY);
        self.chances.count(Kind::Best, is_hit);
        for (guess, kind) in guesses.into_iter().flatten() {
            self.chances.count(kind, guess == token);
        }
        self.place = self.after(self.place, token);
        self.own.extend(&[token]);
    }

    /// Takes the tokens that spell what its grammar forces next.
    pub fn set_forced(&mut self, tokens: Vec<u32>) {
        (self.forced, self.place.forced) = (tokens, Some(0));
    }

    /// The share of its latest tokens that it guessed.
    pub fn hit_rate(&self) -> f64 {
        self.chances.of(Kind::Best).into()
    }

    /// The tokens that it expects next, each with the chance that it and all before it are right.
    pub fn draft<'a>(&'a self, history: Option<&'a History>) -> impl Iterator<Item = (u32, f64)> + 'a {
        let (mut place, mut so_far) = (self.place, 1.0);
        std::iter::from_fn(move || {
            let (token, chance) = self.likeliest(self.guesses(&place, history))?;
            (place, so_far) = (self.after(place, token), so_far * f64::from(chance));
            Some((token, so_far))
        })
    }

    fn guesses(&self, place: &Place, history: Option<&History>) -> [Option<(u32, Kind)>; 4] {
        let look_up = |index: &SuffixIndex| index.find(&place.context).map(|it| (it.order, index.vote(&it)));
        let predicted = self.prediction.as_ref().and_then(|prediction| prediction.token_at(place.cursor));
        let recalled = history.and_then(|history| look_up(&history.index));
        [
            look_up(&self.own).map(|(order, (token, support))| (token, Kind::Own { order, support })),
            recalled.map(|(order, (token, support))| (token, Kind::History { order, support })),
            predicted.map(|token| (token, Kind::Prediction(place.cursor.alignment))),
            place.forced.and_then(|next| self.forced.get(next)).map(|&token| (token, Kind::Forced)),
        ]
    }

    fn likeliest(&self, guesses: [Option<(u32, Kind)>; 4]) -> Option<(u32, f32)> {
        let chances = guesses.into_iter().flatten().map(|(token, kind)| (token, self.chances.of(kind)));
        chances.max_by(|one, other| one.1.total_cmp(&other.1))
    }

    fn after(&self, Place { mut context, cursor, forced }: Place, token: u32) -> Place {
        context.push(token);
        Place {
            cursor: self.prediction.as_ref().map_or(cursor, |prediction| prediction.advance(cursor, token, &context)),
            forced: forced.filter(|&next| self.forced.get(next) == Some(&token)).map(|next| next + 1),
            context,
        }
    }
}
