//! The words of byte-level tokenizers, which a pattern cuts.

use std::sync::OnceLock;

use regex_automata::meta::{Cache, Regex};
use regex_automata::util::pool::Pool;
use regex_automata::{Anchored, Input};
use tokenizers::models::bpe::BPE;
use tokenizers::pre_tokenizers::split::SplitPattern;
use tokenizers::{Model, PreTokenizerWrapper, SplitDelimiterBehavior, Tokenizer};

use crate::text::alphabet::letter_of_byte;

/// What makes a word for GPT-2, Llama 3, Qwen and Mistral's Tekken, each without the `SPACES` that it ends in.
///
/// Each then matches wherever it is tried, and means the same to our engine as to the library's. Others may not.
pub const PATTERNS: [&str; 4] = [
    r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+",
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+",
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+",
    concat!(
        r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+|",
        r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|",
        r"\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+",
    ),
];
/// A run of spaces leaves its last one to the word after it. That look ahead makes the library's engine backtrack.
pub const SPACES: &str = r"|\s+(?!\S)|\s+";

pub struct ByteLevel {
    pattern: &'static Pattern,
    /// Each digit is a word, whatever the pattern says.
    splits_digits: bool,
    /// By byte: merging would leave it out. SmolLM2 has no token for some.
    dropped: Box<[bool; 256]>,
}

struct Pattern {
    /// Its first pattern is one of `PATTERNS`, and its second a run of spaces.
    regex: Regex,
    /// Taken once for a text. The regex would take one of its own for each word, under a lock.
    caches: Pool<Cache, Box<dyn Fn() -> Cache + Send + Sync>>,
}

impl ByteLevel {
    pub fn of(library: &Tokenizer, model: &BPE) -> Option<Self> {
        let (pattern, splits_digits) = pattern_of(library.get_pre_tokenizer()?)?;
        let drops = model.unk_token.is_none() && !model.byte_fallback && !model.ignore_merges;
        let lacks = |byte| model.token_to_id(&letter_of_byte(byte).to_string()).is_none();
        let dropped = Box::new(std::array::from_fn(|byte| drops && lacks(byte as u8)));
        Some(Self { pattern: Pattern::compiled(pattern), splits_digits, dropped })
    }

    /// Gives each word in the vocabulary's letters.
    pub fn cut(&self, text: &str, mut take: impl FnMut(&str) -> tokenizers::Result<()>) -> tokenizers::Result<()> {
        let (mut cache, mut letters) = (self.pattern.caches.get(), String::new());
        for mut run in self.runs(text) {
            while let Some(word) = self.pattern.first_word(&mut cache, run) {
                letters.clear();
                letters.extend(word.bytes().filter(|&byte| !self.dropped[usize::from(byte)]).map(letter_of_byte));
                take(&letters)?;
                run = &run[word.len()..];
            }
        }
        Ok(())
    }

    /// The stretches that the pattern is run on.
    fn runs<'a>(&self, mut rest: &'a str) -> impl Iterator<Item = &'a str> {
        std::iter::from_fn(move || {
            let first = rest.chars().next()?;
            let digit = if self.splits_digits { rest.find(char::is_numeric) } else { None };
            let run;
            (run, rest) = rest.split_at(digit.unwrap_or(rest.len()).max(first.len_utf8()));
            Some(run)
        })
    }
}

impl Pattern {
    fn compiled(index: usize) -> &'static Self {
        static COMPILED: [OnceLock<Pattern>; PATTERNS.len()] = [const { OnceLock::new() }; PATTERNS.len()];
        COMPILED[index].get_or_init(|| {
            let regex = Regex::new_many(&[PATTERNS[index], r"\s+"]).expect("the patterns are fixed");
            Self { regex: regex.clone(), caches: Pool::new(Box::new(move || regex.create_cache())) }
        })
    }

    /// `None` only for an empty text.
    fn first_word<'a>(&self, cache: &mut Cache, text: &'a str) -> Option<&'a str> {
        let found = self.regex.search_half_with(cache, &Input::new(text).anchored(Anchored::Yes))?;
        let word = &text[..found.offset()];
        let is_spaces_before_more = found.pattern().as_usize() == 1 && word.len() < text.len();
        match word.char_indices().next_back() {
            Some((last @ 1.., _)) if is_spaces_before_more => Some(&word[..last]),
            _ => Some(word),
        }
    }
}

/// Its place in `PATTERNS`, and whether digits are split off first.
fn pattern_of(splitter: &PreTokenizerWrapper) -> Option<(usize, bool)> {
    use PreTokenizerWrapper::{ByteLevel, Digits, Sequence, Split};
    let stages = if let Sequence(stages) = splitter { stages.as_ref() } else { std::slice::from_ref(splitter) };
    let [before @ .., ByteLevel(last)] = stages else { return None };
    match (before, last.use_regex) {
        _ if last.add_prefix_space => None,
        ([], true) => Some((0, false)),
        ([Digits(digits)], true) if digits.individual_digits => Some((0, true)),
        ([Split(split)], false) if split.behavior == SplitDelimiterBehavior::Isolated && !split.invert => {
            let SplitPattern::Regex(pattern) = &split.pattern else { return None };
            Some((PATTERNS.iter().position(|&known| pattern.strip_suffix(SPACES) == Some(known))?, false))
        }
        _ => None,
    }
}
