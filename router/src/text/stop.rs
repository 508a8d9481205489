//! Finds stop strings in text that arrives in pieces, in time linear in the text (Knuth-Morris-Pratt).

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

/// Whether the stop string is part of the output.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StopText {
    Keep,
    Drop,
}

pub struct StopStrings {
    patterns: Vec<Pattern>,
    text: StopText,
}

impl StopStrings {
    /// No string may be empty.
    pub fn new(strings: Vec<String>, text: StopText) -> Self {
        Self { patterns: strings.into_iter().map(Pattern::new).collect(), text }
    }
}

struct Pattern {
    bytes: Vec<u8>,
    /// For each count of matched bytes, the next shorter count that the same text also matches.
    fallback: Vec<usize>,
}

impl Pattern {
    fn new(string: String) -> Self {
        let mut pattern = Self { bytes: string.into_bytes(), fallback: vec![0, 0] };
        for index in 1..pattern.bytes.len() {
            pattern.fallback.push(pattern.advance(pattern.fallback[index], pattern.bytes[index]));
        }
        pattern
    }

    fn advance(&self, mut matched: usize, byte: u8) -> usize {
        while matched > 0 && self.bytes.get(matched) != Some(&byte) {
            matched = self.fallback[matched];
        }
        matched + usize::from(self.bytes[matched] == byte)
    }
}

/// One output's progress through the stop strings.
///
/// The output is searched twice: as it is shown, and with the names of its hidden special tokens written in.
/// A name matches only as a whole, so that `end` does not stop at `<|end_header|>`.
pub struct StopMatcher {
    strings: Arc<StopStrings>,
    /// For each pattern, the bytes matched in the shown text, and in the text with names.
    matched: Vec<(usize, usize)>,
    /// The length of the text with names.
    position: usize,
    /// Where the names are in that text, as far back as a match may start.
    names: VecDeque<Range<usize>>,
    /// Text that may yet turn out to start a stop string that is to be dropped.
    held: String,
    /// While false, a stop string passes as ordinary text.
    pub armed: bool,
}

pub struct Released {
    pub text: String,
    /// A stop string is complete, and the output ends here.
    pub stopped: bool,
}

impl StopMatcher {
    pub fn new(strings: Arc<StopStrings>) -> Self {
        let matched = vec![(0, 0); strings.patterns.len()];
        Self { strings, matched, position: 0, names: VecDeque::new(), held: String::new(), armed: true }
    }

    /// Takes the next piece and gives the text that is now certain. The last piece releases whatever was held.
    pub fn push(&mut self, piece: &str, is_last: bool) -> Released {
        for (index, byte) in piece.bytes().enumerate() {
            if let Some(length) = self.advance_shown(byte).max(self.advance_with_names(byte))
                && self.armed
            {
                self.held.push_str(&piece[..=index]);
                return self.release(length, true);
            }
        }
        self.held.push_str(piece);
        let (shown, with_names) = self.matched.iter().fold((0, 0), |most, it| (it.0.max(most.0), it.1.max(most.1)));
        while self.names.front().is_some_and(|name| name.end <= self.position - with_names) {
            self.names.pop_front();
        }
        let in_doubt = shown.max(self.shown_since(self.position - with_names));
        self.release(if is_last { 0 } else { in_doubt }, false)
    }

    /// Takes a special token that adds no text.
    pub fn push_hidden(&mut self, name: &str, is_last: bool) -> Released {
        self.names.push_back(self.position..self.position + name.len());
        match name.bytes().map(|byte| self.advance_with_names(byte)).fold(None, |_, latest| latest) {
            Some(length) if self.armed => self.release(length, true),
            _ => self.push("", is_last),
        }
    }

    /// The place of the longest string that the text now ends with.
    pub fn complete_string(&self) -> Option<usize> {
        let lengths = self.strings.patterns.iter().map(|pattern| pattern.bytes.len()).enumerate();
        let complete = lengths.filter(|&(place, length)| self.matched[place].0.max(self.matched[place].1) == length);
        complete.max_by_key(|&(_, length)| length).map(|(place, _)| place)
    }

    /// The length of the longest stop string that ends at this byte.
    fn advance_shown(&mut self, byte: u8) -> Option<usize> {
        let mut complete = None;
        for (pattern, (matched, _)) in self.strings.patterns.iter().zip(&mut self.matched) {
            *matched = pattern.advance(*matched, byte);
            complete = complete.max((*matched == pattern.bytes.len()).then_some(*matched));
        }
        complete
    }

    /// How much shown text belongs to the longest stop string that ends at this byte.
    fn advance_with_names(&mut self, byte: u8) -> Option<usize> {
        self.position += 1;
        let mut complete = None;
        for (pattern, (_, matched)) in self.strings.patterns.iter().zip(&mut self.matched) {
            *matched = pattern.advance(*matched, byte);
            let start = self.position - *matched;
            let cuts_a_name = |name: &Range<usize>| name.start < start && start < name.end;
            if *matched == pattern.bytes.len() && !self.names.iter().any(cuts_a_name) {
                complete = complete.max(Some(*matched));
            }
        }
        complete.map(|length| self.shown_since(self.position - length))
    }

    fn shown_since(&self, start: usize) -> usize {
        let hidden = self.names.iter().map(|name| name.end.min(self.position).saturating_sub(name.start.max(start)));
        self.position - start - hidden.sum::<usize>()
    }

    /// `stop_bytes` is the end of the text that is, or may become, part of a stop string.
    fn release(&mut self, stop_bytes: usize, stopped: bool) -> Released {
        let all_but = if self.strings.text == StopText::Drop { stop_bytes } else { 0 };
        let rest = self.held.split_off(self.held.len() - all_but);
        Released { text: std::mem::replace(&mut self.held, rest), stopped }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn random_text(rng: &mut fastrand::Rng, lengths: std::ops::Range<usize>) -> String {
        (0..rng.usize(lengths)).map(|_| ['a', 'a', 'b', 'é', 'è'][rng.usize(..5)]).collect()
    }

    /// The stop string that ends first wins, and of two that end together the longer. Pieces are hidden or shown.
    fn search_whole(pieces: &[(String, bool)], stops: &[String], mode: StopText) -> (String, bool) {
        let mut units = Vec::new();
        for (piece, hidden) in pieces {
            units.extend(if *hidden { vec![(piece.clone(), true)] } else { letters(piece) });
        }
        let join = |units: &[(String, bool)], names: bool| -> String {
            units.iter().filter(|(_, hidden)| names || !hidden).map(|(text, _)| text.as_str()).collect()
        };
        let is_stop = |units| stops.contains(&join(units, true)) || stops.contains(&join(units, false));
        let mut spans = (1..=units.len()).flat_map(|end| (0..end).map(move |start| (start, end)));
        let first = spans.find(|&(start, end)| is_stop(&units[start..end]));
        let end = first.map_or(units.len(), |(start, end)| if mode == StopText::Keep { end } else { start });
        (join(&units[..end], false), first.is_some())
    }

    fn letters(text: &str) -> Vec<(String, bool)> {
        text.chars().map(|letter| (letter.into(), false)).collect()
    }

    #[test]
    fn pieces_join_to_what_a_search_of_the_whole_text_gives() {
        for seed in 0..4000 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let stops: Vec<_> = (0..rng.usize(..4)).map(|_| random_text(&mut rng, 1..7)).collect();
            let pieces: Vec<_> = (0..rng.usize(1..12)).map(|_| (random_text(&mut rng, 0..4), rng.u8(..4))).collect();
            let pieces: Vec<_> = pieces.iter().map(|(it, lot)| (it.clone(), *lot == 0 && !it.is_empty())).collect();
            let mode = if rng.bool() { StopText::Keep } else { StopText::Drop };

            let mut matcher = StopMatcher::new(Arc::new(StopStrings::new(stops.clone(), mode)));
            let mut text = String::new();
            let stopped = pieces.iter().enumerate().any(|(index, (piece, hidden))| {
                let is_last = index + 1 == pieces.len();
                let released = if *hidden { matcher.push_hidden(piece, is_last) } else { matcher.push(piece, is_last) };
                text += &released.text;
                released.stopped
            });
            assert_eq!((text, stopped), search_whole(&pieces, &stops, mode), "seed {seed}");
        }
    }

    #[test]
    fn only_text_that_may_start_a_stop_string_is_held_back() {
        let mut matcher = StopMatcher::new(Arc::new(StopStrings::new(vec!["END".into()], StopText::Drop)));
        assert_eq!(matcher.push("the EN", false).text, "the ");
        assert_eq!(matcher.push("TRY", false).text, "ENTRY");
    }
}
