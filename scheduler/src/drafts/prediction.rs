//! What a caller expects the output to be, and how an output is lined up with that.

use super::index::{Context, MAX_TOKENS, ORDERS, SuffixIndex};

/// After one wrong token, a suffix this long moves the cursor. A shorter one may match by chance.
const CONVINCING_TOKENS: usize = 4;

/// Making one takes about a millisecond for the longest, so that is left to the caller, and samples can share it.
#[derive(Debug, PartialEq)]
pub struct Prediction(SuffixIndex);

/// How well an output has been following its prediction.
#[derive(Clone, Copy, Default, PartialEq)]
pub(super) enum Alignment {
    #[default]
    Untried,
    Following,
    /// One token differed, or the cursor has only just been moved.
    Slipped,
    Lost,
}

#[derive(Clone, Copy, Default)]
pub(super) struct Cursor {
    position: usize,
    pub alignment: Alignment,
}

impl Prediction {
    /// Later tokens are left out.
    pub const MAX_TOKENS: usize = MAX_TOKENS;
    /// The most memory that a token takes.
    pub const BYTES_PER_TOKEN: usize = 68;

    pub fn new(tokens: &[u32]) -> Self {
        Self(SuffixIndex::new(&tokens[..tokens.len().min(MAX_TOKENS)]))
    }

    pub(super) fn token_at(&self, cursor: Cursor) -> Option<u32> {
        self.0.tokens().get(cursor.position).copied()
    }

    /// Moves past `token`, with which `context` ends. One that differs is taken to replace the predicted token, until
    /// the output is found elsewhere in the prediction.
    pub(super) fn advance(&self, cursor: Cursor, token: u32, context: &Context) -> Cursor {
        let position = cursor.position + 1;
        if self.token_at(cursor) == Some(token) {
            return Cursor { position, alignment: Alignment::Following };
        }
        let was_following = cursor.alignment == Alignment::Following;
        let matches = self.0.find(context).filter(|it| !was_following || ORDERS[it.order] >= CONVINCING_TOKENS);
        let nearest = matches.and_then(|it| {
            let found = it.positions().iter().map(|&found| found as usize).min_by_key(|found| found.abs_diff(position));
            Some((found?, ORDERS[it.order]))
        });
        match nearest {
            Some((position, 1)) => Cursor { position, alignment: Alignment::Lost },
            Some((position, _)) => Cursor { position, alignment: Alignment::Slipped },
            None => Cursor { position, alignment: if was_following { Alignment::Slipped } else { Alignment::Lost } },
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The tokens of `output` that were not the predicted ones.
    fn surprises(predicted: &str, output: &str) -> String {
        let prediction = Prediction::new(&Vec::from_iter(predicted.chars().map(u32::from)));
        let (mut cursor, mut context) = (Cursor::default(), Context::after(&[]));
        let is_surprise = |&letter: &char| {
            let expected = prediction.token_at(cursor);
            context.push(letter.into());
            cursor = prediction.advance(cursor, letter.into(), &context);
            expected != Some(letter.into())
        };
        output.chars().filter(is_surprise).collect()
    }

    #[test]
    fn the_cursor_finds_its_way_back_after_a_replacement_an_insertion_and_a_deletion() {
        assert_eq!(surprises("abcdefghij", "abXdeYZhij"), "XYZ");
        assert_eq!(surprises("abcdefghij", "abcXYZdefghij"), "XYZd");
        assert_eq!(surprises("abcdefghij", "abfghij"), "fg");
        assert_eq!(surprises("abcdefghij", "XYabcdefghij"), "XYa");
    }
}
