//! A bounded suffix index: finds where a text has had the same last few tokens before, and what came next there.
//!
//! It keeps hash chains, as an LZ77 match finder does. A look-up walks only a few links, so collisions cost no time.

/// The lengths of suffix that are indexed.
pub(super) const ORDERS: [usize; 4] = [1, 2, 4, 8];
/// When an index has this many tokens, it forgets the older half.
pub(super) const MAX_TOKENS: usize = 1 << 16;
/// Ends a text. No token has this id.
pub(super) const BREAK: u32 = u32::MAX;
const CONTEXT_TOKENS: usize = ORDERS[ORDERS.len() - 1];
const MAX_LINKS: usize = 8;

/// The last tokens of a text, oldest first.
#[derive(Clone, Copy)]
pub(super) struct Context(pub [u32; CONTEXT_TOKENS]);

impl Context {
    pub fn after(tokens: &[u32]) -> Self {
        let (mut context, kept) = ([BREAK; CONTEXT_TOKENS], tokens.len().min(CONTEXT_TOKENS));
        context[CONTEXT_TOKENS - kept..].copy_from_slice(&tokens[tokens.len() - kept..]);
        Self(context)
    }

    pub fn push(&mut self, token: u32) {
        self.0.copy_within(1.., 0);
        self.0[CONTEXT_TOKENS - 1] = token;
    }

    /// Where each of its suffixes belongs in a table with a power of two of places.
    fn places(&self, table: usize) -> [usize; ORDERS.len()] {
        let (mut hash, mut hashed) = (0_u64, 0);
        ORDERS.map(|order| {
            for &token in self.0[CONTEXT_TOKENS - order..CONTEXT_TOKENS - hashed].iter().rev() {
                hash = (hash.rotate_left(26) ^ u64::from(token)).wrapping_mul(0x9e37_79b9_7f4a_7c15);
            }
            hashed = order;
            (hash >> 40) as usize & (table - 1)
        })
    }
}

/// The latest positions that follow the longest suffix which was found, newest first.
pub(super) struct Matches {
    /// Its place in [`ORDERS`].
    pub order: usize,
    positions: [u32; MAX_LINKS],
    count: usize,
}

impl Matches {
    pub fn positions(&self) -> &[u32] {
        &self.positions[..self.count]
    }
}

/// How many of the matches go on with the same token.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Support {
    Minority,
    Majority,
    OnlyMatch,
    Unanimous,
}

/// Position 0 follows nothing, so in the tables it stands for none.
#[derive(Debug, Default, PartialEq)]
pub(super) struct SuffixIndex {
    tokens: Vec<u32>,
    /// By hash and order: the latest position that follows such a suffix.
    heads: Vec<[u32; ORDERS.len()]>,
    /// By position and order: the one before it in its chain.
    links: Vec<[u32; ORDERS.len()]>,
}

impl SuffixIndex {
    pub fn new(tokens: &[u32]) -> Self {
        let mut index = Self::default();
        index.extend(tokens);
        index
    }

    pub fn tokens(&self) -> &[u32] {
        &self.tokens
    }

    pub fn extend(&mut self, tokens: &[u32]) {
        let tokens = &tokens[tokens.len().saturating_sub(MAX_TOKENS)..];
        if self.tokens.len() + tokens.len() > MAX_TOKENS {
            let kept = (MAX_TOKENS / 2).saturating_sub(tokens.len());
            self.tokens.drain(..self.tokens.len() - kept);
            self.heads.clear();
        }
        self.tokens.extend(tokens);
        if self.tokens.len() > self.heads.len() {
            self.heads = vec![[0; ORDERS.len()]; self.tokens.len().next_power_of_two()];
            self.links = Vec::with_capacity(self.heads.len());
        }
        for position in self.links.len()..self.tokens.len() {
            let (places, mut links) = (Context::after(&self.tokens[..position]).places(self.heads.len()), [0; 4]);
            if self.tokens[position] != BREAK {
                for (order, place) in places.into_iter().enumerate() {
                    links[order] = std::mem::replace(&mut self.heads[place][order], position as u32);
                }
            }
            self.links.push(links);
        }
    }

    pub fn find(&self, context: &Context) -> Option<Matches> {
        if self.heads.is_empty() {
            return None;
        }
        context.places(self.heads.len()).into_iter().enumerate().rev().find_map(|(order, place)| {
            let suffix = &context.0[CONTEXT_TOKENS - ORDERS[order]..];
            let chain =
                std::iter::successors(Some(self.heads[place][order]), |&at| Some(self.links[at as usize][order]));
            let mut matches = Matches { order, positions: [0; MAX_LINKS], count: 0 };
            for position in chain.take(MAX_LINKS).take_while(|&position| position > 0) {
                if self.tokens[..position as usize].ends_with(suffix) {
                    matches.positions[matches.count] = position;
                    matches.count += 1;
                }
            }
            (matches.count > 0).then_some(matches)
        })
    }

    /// The token that most of the matches go on with. Of equals, the newest wins.
    pub fn vote(&self, matches: &Matches) -> (u32, Support) {
        let tokens = || matches.positions().iter().map(|&position| self.tokens[position as usize]);
        let votes = tokens().rev().map(|token| (token, tokens().filter(|&other| other == token).count()));
        let (token, votes) = votes.max_by_key(|&(_, votes)| votes).expect("there is a match");
        let support = match matches.count {
            1 => Support::OnlyMatch,
            all if votes == all => Support::Unanimous,
            all if 2 * votes > all => Support::Majority,
            _ => Support::Minority,
        };
        (token, support)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn next(index: &SuffixIndex, context: &[u32]) -> Option<(usize, u32, Support)> {
        let matches = index.find(&Context::after(context))?;
        let (token, support) = index.vote(&matches);
        Some((ORDERS[matches.order], token, support))
    }

    #[test]
    fn the_longest_suffix_decides_and_then_the_most_votes() {
        let index = SuffixIndex::new(&[1, 2, 3, 4, 50, 9, 4, 60, 8, 4, 60, 7, 4, 70, 5, BREAK]);
        assert_eq!(next(&index, &[0, 1, 2, 3, 4]), Some((4, 50, Support::OnlyMatch)));
        assert_eq!(next(&index, &[0, 4]), Some((1, 60, Support::Minority)));
        assert_eq!(next(&index, &[4, 60]), Some((2, 7, Support::Minority)));
        assert_eq!([next(&index, &[5]), next(&index, &[0]), next(&SuffixIndex::default(), &[1])], [None; 3]);
    }

    #[test]
    fn a_full_index_forgets_its_oldest_tokens_and_finds_the_rest() {
        let (mut index, end) = (SuffixIndex::default(), MAX_TOKENS as u32 + 1000);
        for first in (0..end).step_by(100) {
            index.extend(&Vec::from_iter(first..first + 100));
            assert!(index.tokens.len() <= MAX_TOKENS);
        }
        assert_eq!(next(&index, &[1000, 1001]), None);
        assert!((40_000..end).step_by(97).all(|it| next(&index, &[it - 2, it - 1]).is_some_and(|found| found.1 == it)));
    }
}
