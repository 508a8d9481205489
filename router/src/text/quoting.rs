//! Quotes the names of special tokens, so that they are tokenised as ordinary text.
//!
//! A name is quoted by replacing its first character, its *opener*, with a *stand-in*: a rare character that the text
//! does not otherwise hold. One character replaces one, so slices and offsets keep their places.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::ops::RangeInclusive;

/// CJK Extension B. These are printable and have no case, so only JSON's `ensure_ascii` writes them another way.
const RARE_CHARACTERS: RangeInclusive<char> = '\u{20000}'..='\u{2a6df}';
/// The length of such a character in JSON's `\ud840\udc00`.
const ESCAPE_BYTES: usize = 12;

pub struct SpecialNames {
    /// Sorted, and none begins with another, so a binary search finds the one that a text begins with.
    names: Vec<String>,
    openers: BTreeSet<char>,
}

impl SpecialNames {
    pub fn new(mut names: Vec<String>) -> Self {
        names.sort();
        names.dedup_by(|later, earlier| later.starts_with(earlier.as_str()));
        Self { openers: names.iter().filter_map(|name| name.chars().next()).collect(), names }
    }

    pub fn has_opener_in(&self, text: &str) -> bool {
        text.contains(|letter| self.openers.contains(&letter))
    }

    /// Every name in the text, in order.
    pub fn all_in<'a>(&'a self, text: &'a str) -> impl Iterator<Item = &'a str> {
        let openers = text.char_indices().filter(|(_, letter)| self.openers.contains(letter));
        openers.filter_map(|(place, _)| self.at_start_of(&text[place..]))
    }

    fn at_start_of(&self, text: &str) -> Option<&str> {
        let before = &self.names[..self.names.partition_point(|name| name.as_str() <= text)];
        before.last().map(String::as_str).filter(|name| text.starts_with(name))
    }
}

#[derive(Clone, Default)]
pub struct StandIns {
    by_opener: BTreeMap<char, char>,
    openers: BTreeMap<char, char>,
}

impl StandIns {
    /// One for each opener. `None` if `text` holds so many of the rare characters that too few are left.
    pub fn absent_from(text: &str, names: &SpecialNames) -> Option<Self> {
        let escaped = text.match_indices("\\ud8").filter_map(|(place, _)| unescape(&text[place..]));
        let present: HashSet<_> = text.chars().chain(escaped).filter(|it| RARE_CHARACTERS.contains(it)).collect();
        let mut absent = RARE_CHARACTERS.filter(|letter| !present.contains(letter));
        let by_opener: BTreeMap<_, _> =
            names.openers.iter().map(|&opener| Some((opener, absent.next()?))).collect::<Option<_>>()?;
        Some(Self { openers: by_opener.iter().map(|(&opener, &stand_in)| (stand_in, opener)).collect(), by_opener })
    }

    pub fn is_empty(&self) -> bool {
        self.openers.is_empty()
    }

    /// The opener that `letter` stands for, if it is a stand-in.
    pub fn original(&self, letter: char) -> Option<char> {
        self.openers.get(&letter).copied()
    }

    /// Replaces every opener, whether or not a name follows it.
    pub fn mask(&self, text: &str) -> String {
        text.chars().map(|letter| *self.by_opener.get(&letter).unwrap_or(&letter)).collect()
    }

    /// Undoes `mask`, except where that would give a name.
    pub fn keep_for_names(&self, masked: &str, names: &SpecialNames) -> String {
        let masked = self.without_escapes(masked);
        let plain: String = masked.chars().map(|letter| self.original(letter).unwrap_or(letter)).collect();
        let choose = |(masked, (place, letter))| match masked != letter && names.at_start_of(&plain[place..]).is_some()
        {
            true => masked,
            false => letter,
        };
        masked.chars().zip(plain.char_indices()).map(choose).collect()
    }

    /// Where a template wrote a stand-in as a JSON escape, it would have written the opener in ASCII.
    fn without_escapes(&self, masked: &str) -> String {
        let (mut out, mut copied) = (String::with_capacity(masked.len()), 0);
        for (place, _) in masked.match_indices("\\ud8") {
            let Some(stand_in) = unescape(&masked[place..]) else { continue };
            let Some(opener) = self.original(stand_in) else { continue };
            out += &masked[copied..place];
            copied = place + ESCAPE_BYTES;
            match opener.is_ascii() {
                true => out.push(stand_in),
                false => out.extend(opener.encode_utf16(&mut [0; 2]).iter().map(|unit| format!("\\u{unit:04x}"))),
            }
        }
        out + &masked[copied..]
    }
}

/// The character whose JSON surrogate pair `text` begins with.
fn unescape(text: &str) -> Option<char> {
    let unit = |place: usize| u16::from_str_radix(text.get(place..place + 6)?.strip_prefix("\\u")?, 16).ok();
    char::decode_utf16([unit(0)?, unit(6)?]).next()?.ok()
}
