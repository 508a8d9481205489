//! A short way to the library's ids, for the byte-level tokenizers in common use.
//!
//! The library spends most of its time on copies of each word, which track offsets. Here words are slices of the text.
//! Added tokens, normalising and merging are still the library's.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use regex_automata::meta::{Cache, Regex};
use regex_automata::util::pool::Pool;
use regex_automata::{Anchored, Input};
use tokenizers::pre_tokenizers::split::SplitPattern;
use tokenizers::{
    Encoding, Model, ModelWrapper, NormalizerWrapper, OffsetReferential, OffsetType, PreTokenizerWrapper,
    SplitDelimiterBehavior, Token, Tokenizer,
};

use super::alphabet::letter_of_byte;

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

pub struct Words {
    pattern: &'static Pattern,
    /// Each digit is a word, whatever the pattern says.
    splits_digits: bool,
    /// By byte: an added token starts with it.
    opens_added: [bool; 256],
    /// The special tokens that go before and after a text.
    frame: [Vec<u32>; 2],
    /// By id: merging has been seen to make this token of its own letters, which not every vocabulary promises.
    whole: Vec<AtomicBool>,
}

struct Pattern {
    /// Its first pattern is one of `PATTERNS`, and its second a run of spaces.
    regex: Regex,
    /// Taken once for a text. The regex would take one of its own for each word, under a lock.
    caches: Pool<Cache, Box<dyn Fn() -> Cache + Send + Sync>>,
}

impl Words {
    /// `None` for a tokenizer that cuts words in any other way.
    pub fn of(library: &Tokenizer) -> Option<Self> {
        let ModelWrapper::BPE(model) = library.get_model() else { return None };
        let (pattern, splits_digits) = pattern_of(library.get_pre_tokenizer()?).filter(|_| model.dropout.is_none())?;
        let whole = (0..model.get_vocab_size()).map(|_| AtomicBool::new(false)).collect();
        let mut opens_added = [false; 256];
        for token in library.get_added_tokens_decoder().values() {
            // Such a token is looked for as the normaliser spells it.
            if token.normalized && !token.content.is_ascii() && library.get_normalizer().is_some() {
                opens_added.fill(true);
            }
            token.content.bytes().take(1).for_each(|first| opens_added[usize::from(first)] = true);
        }
        Some(Self { pattern: Pattern::compiled(pattern), splits_digits, opens_added, frame: frame_of(library)?, whole })
    }

    /// `library` is the tokenizer that this was made of.
    pub fn encode(&self, library: &Tokenizer, text: &str, add_special_tokens: bool) -> tokenizers::Result<Vec<u32>> {
        let [before, after] = self.frame.each_ref().map(|ids| if add_special_tokens { &ids[..] } else { &[] });
        let mut ids = before.to_vec();
        let normalizer = library.get_normalizer();
        let is_normal = normalizer.is_none_or(|stage| matches!(stage, NormalizerWrapper::NFC(_)) && text.is_ascii());
        if is_normal && !text.bytes().any(|byte| self.opens_added[usize::from(byte)]) {
            self.encode_plain(library.get_model(), text, &mut ids)?;
        } else {
            let parts = library.get_added_vocabulary().extract_and_normalize(normalizer.filter(|_| !is_normal), text);
            for (part, _, added) in parts.get_splits(OffsetReferential::Normalized, OffsetType::None) {
                match added {
                    Some(tokens) => ids.extend(tokens.iter().map(|token| token.id)),
                    None => self.encode_plain(library.get_model(), part, &mut ids)?,
                }
            }
        }
        ids.extend(after);
        Ok(ids)
    }

    /// For a text that is normalised and has no added tokens.
    fn encode_plain(&self, model: &ModelWrapper, text: &str, ids: &mut Vec<u32>) -> tokenizers::Result<()> {
        let (mut cache, mut letters) = (self.pattern.caches.get(), String::new());
        for mut run in self.runs(text) {
            while let Some(word) = self.pattern.first_word(&mut cache, run) {
                letters.clear();
                letters.extend(word.bytes().map(letter_of_byte));
                self.merge(model, &letters, ids)?;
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

    fn merge(&self, model: &ModelWrapper, word: &str, ids: &mut Vec<u32>) -> tokenizers::Result<()> {
        let token = model.token_to_id(word).and_then(|id| Some((id, self.whole.get(id as usize)?)));
        if let Some((id, whole)) = token
            && whole.load(Relaxed)
        {
            ids.push(id);
            return Ok(());
        }
        let start = ids.len();
        ids.extend(model.tokenize(word)?.iter().map(|token| token.id));
        if let Some((id, whole)) = token
            && ids[start..] == [id]
        {
            whole.store(true, Relaxed);
        }
        Ok(())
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

fn frame_of(library: &Tokenizer) -> Option<[Vec<u32>; 2]> {
    const TEXT: u32 = u32::MAX;
    let text = Encoding::from_tokens(vec![Token::new(TEXT, String::new(), (0, 0))], 0);
    let framed = library.post_process(text, None, true).ok()?;
    framed.get_ids().split(|&id| id == TEXT).map(<[u32]>::to_vec).collect::<Vec<_>>().try_into().ok()
}
