//! A floor under a text's number of tokens, found in one pass and without tokenising it.
//!
//! A token is no longer than the longest one in the vocabulary that starts with the same two bytes. So the fewest such
//! spans that cover a text are no more than its tokens. Bytes that the tokenizer may drop or rewrite cost nothing.

use serde_json::{Value, json};
use tokenizers::ModelWrapper;

use super::alphabet::{SPACE_MARK, byte_of_letter, fallback_byte};

pub struct Floor {
    /// The most bytes that a token spans, by its first two.
    spans: Vec<usize>,
    longest: usize,
    /// The bytes that are sure to reach a token as they are, or as the mark of a space.
    kept: [bool; 256],
}

impl Floor {
    /// `None` for a tokenizer with a stage that may make any amount of text vanish, or one that is not known here.
    pub fn of(tokenizer: &tokenizers::Tokenizer) -> Option<Self> {
        let ModelWrapper::BPE(model) = tokenizer.get_model() else { return None };
        let affixes = [&model.continuing_subword_prefix, &model.end_of_word_suffix];
        let (normalizers, splitters) = (json!(tokenizer.get_normalizer()), json!(tokenizer.get_pre_tokenizer()));
        let stages = [stages(&normalizers), stages(&splitters)].concat();
        let byte_level = stages.iter().any(|stage| stage["type"] == "ByteLevel");
        if affixes.into_iter().flatten().any(|affix| !affix.is_empty())
            || !(byte_level || model.byte_fallback)
            || !stages.iter().all(|stage| keeps_ascii(stage, byte_level))
        {
            return None;
        }

        let mut floor = Self { spans: vec![1; 1 << 16], longest: 1, kept: [false; 256] };
        for piece in model.get_vocab().into_keys() {
            let bytes = match byte_level {
                true => piece.chars().map(byte_of_letter).collect::<Option<_>>().unwrap_or_default(),
                false => piece.replace(SPACE_MARK, " ").into_bytes(),
            };
            let single =
                if let [byte] = bytes[..] { Some(byte) } else { fallback_byte(&piece).filter(|_| !byte_level) };
            if let Some(byte) = single {
                floor.kept[usize::from(byte)] = true;
            }
            floor.allow(&bytes);
        }
        let added = tokenizer.get_added_tokens_decoder();
        for token in added.values() {
            let spaced = token.content.replace(SPACE_MARK, " ");
            for spelling in [&token.content, &spaced, &format!(" {spaced}")] {
                floor.allow(spelling.as_bytes());
            }
        }
        let swallows_spaces = added.values().any(|token| token.lstrip || token.rstrip);
        if swallows_spaces {
            b"\t\n\x0b\x0c\r ".iter().for_each(|&byte| floor.kept[usize::from(byte)] = false);
        }
        if swallows_spaces || !byte_level || !normalizers.is_null() {
            floor.kept[0x80..].fill(false);
        }
        Some(floor)
    }

    /// The spaces that a token starts with may be the tokenizer's, and not in the text.
    fn allow(&mut self, mut token: &[u8]) {
        self.longest = self.longest.max(token.len());
        while let [first, second, ..] = *token {
            let span = &mut self.spans[pair(first, second)];
            *span = token.len().max(*span);
            token = token.strip_prefix(b" ").unwrap_or_default();
        }
    }

    /// True only if the text has more than `limit` tokens. Reads no further than it must.
    pub fn exceeds(&self, text: &str, limit: usize) -> bool {
        // `count` tokens end at `covered` or before, and one more at `reach` or before.
        let (mut count, mut covered, mut reach) = (0, 2 + self.longest, 0);
        let (mut at, mut rest) = (0, text.as_bytes());
        while let [first, second, third, ..] = *rest {
            reach = reach.max(at + self.spans[pair(first, second)]);
            // An accent changes the letter before it, and with that the pair that ends there.
            if !self.kept[usize::from(third)] {
                covered = at + 3 + self.longest;
            } else if at >= covered {
                (count, covered) = (count + 1, reach);
                if count > limit {
                    return true;
                }
            }
            (at, rest) = (at + 1, &rest[1..]);
        }
        false
    }
}

fn pair(first: u8, second: u8) -> usize {
    usize::from(first) << 8 | usize::from(second)
}

fn stages(stage: &Value) -> Vec<&Value> {
    match stage["normalizers"].as_array().or(stage["pretokenizers"].as_array()) {
        Some(sequence) => sequence.iter().flat_map(stages).collect(),
        None if stage.is_null() => Vec::new(),
        None => vec![stage],
    }
}

fn keeps_ascii(stage: &Value, byte_level: bool) -> bool {
    let marks_spaces = |field: &str| !byte_level && stage[field] == SPACE_MARK;
    match stage["type"].as_str() {
        Some("ByteLevel" | "Digits" | "NFC") => true,
        Some("Split" | "Punctuation") => stage["behavior"] != "Removed",
        Some("Metaspace") => marks_spaces("replacement"),
        Some("Prepend") => marks_spaces("prepend"),
        Some("Replace") => stage["pattern"]["String"] == " " && marks_spaces("content"),
        _ => false,
    }
}
