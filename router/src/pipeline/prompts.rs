//! Tokenises a request's prompts and checks them, in the order that finds a fault soonest.

use std::sync::Arc;

use bytesize::ByteSize;
use futures_util::stream::{self, StreamExt, TryStreamExt};

use super::Service;
use super::request::{Prompt, check_token_ids};
use crate::caller::Tenant;
use crate::error::{Error, Result};
use crate::fairness::Party;
use crate::text::{Encoded, Overflow, Text};

/// Counting the tokens of more than this is not worth it for an error's message alone.
const COUNTED_BYTES: usize = 1024;
/// A list goes to the workers in parts of this size. They share it, and other requests pass between its parts.
const PART_BYTES: usize = 256 << 10;
/// More than a tokenizer puts around a text.
const SPECIAL_TOKENS: usize = 8;
const WHOSE_LIMIT: &str = "The limit is the model's context, unless `--max-total-tokens` or memory lowers it";

/// With its place in the request's list.
type Placed = (usize, Prompt);

/// The order in which a list is read.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Turn {
    /// It needs no tokenising.
    Free,
    MayBeTooLong,
    Fits,
}

pub struct Encoder {
    pub tenant: Tenant,
    pub service: Arc<Service>,
    pub text: Arc<Text>,
    /// Each prompt keeps this many of its last tokens.
    pub truncate: Option<u32>,
    pub max_new_tokens: Option<u32>,
}

impl Encoder {
    pub async fn one(self, prompt: Prompt) -> Result<Arc<[u32]>> {
        Ok(self.all(vec![prompt], |_| Ok(())).await?.remove(0))
    }

    /// `check_total` is given the number of tokens so far, again and again, and last that of all.
    pub async fn all(self, prompts: Vec<Prompt>, check_total: impl Fn(usize) -> Result<()>) -> Result<Vec<Arc<[u32]>>> {
        let (size, limit) = (prompts.iter().map(cost).sum(), self.service.shard.max_total_tokens);
        if let Some(new) = self.max_new_tokens.filter(|&new| new >= limit && size > COUNTED_BYTES) {
            return Err(Error::invalid(format!(
                "the request is too long: {new} new tokens leave no room for a prompt within the limit of {limit}; \
                 ask for fewer. {WHOSE_LIMIT}"
            )));
        }
        let is_list = prompts.len() > 1;
        if is_list {
            self.check_doubtful_text(&prompts, &check_total)?;
        }
        let (mut encoded, mut total) = (vec![Arc::default(); prompts.len()], 0);
        let mut prompts: Vec<_> = prompts.into_iter().enumerate().collect();
        prompts.sort_by_key(|(_, prompt)| self.turn(prompt));
        let encoder = Arc::new(self);
        let encode = |part| encoder.work(size, move |encoder| encoder.encode_part(part, is_list));
        let mut parts = stream::iter(parts(prompts)).map(encode).buffered(encoder.service.workers.count());
        while let Some(part) = parts.try_next().await? {
            for (place, tokens) in part {
                total += tokens.len();
                encoded[place] = tokens;
            }
            check_total(total)?;
        }
        Ok(encoded)
    }

    /// `size` is that of the whole request, so that the parts of a large one stay out of ordinary prompts' way.
    async fn work<T: Send + 'static>(
        self: &Arc<Self>,
        size: usize,
        job: impl FnOnce(&Self) -> T + Send + 'static,
    ) -> T {
        if size <= self.text.tokenizer.quick_bytes() {
            return job(self);
        }
        let encoder = self.clone();
        self.service.workers.run(Party::new(self.tenant, self.text.tokenizer.key()), size, move || job(&encoder)).await
    }

    /// Bounds the tokenising that may come before a refusal. A text has hardly more tokens than bytes, so only those
    /// that would be past a limit at a token for each byte are in doubt.
    fn check_doubtful_text(&self, prompts: &[Prompt], check_total: impl Fn(usize) -> Result<()>) -> Result<()> {
        let all_are_doubtful = check_total(prompts.iter().map(length).sum()).is_err();
        let texts = prompts.iter().filter(|prompt| matches!(prompt, Prompt::Text { .. }));
        let doubtful = texts.filter(|text| all_are_doubtful || self.turn(text) == Turn::MayBeTooLong);
        let bytes = doubtful.map(length).sum::<usize>() as u64;
        let limit = self.service.settings.max_prompt_list_bytes;
        if bytes <= limit {
            return Ok(());
        }
        Err(Error::invalid(format!(
            "the list of prompts has {} of text that must be tokenised to see if it fits, and the limit is {}; \
             split the list, send token ids, or raise `--max-prompt-list-size`",
            ByteSize(bytes),
            ByteSize(limit)
        )))
    }

    fn turn(&self, prompt: &Prompt) -> Turn {
        let most = (length(prompt) + SPECIAL_TOKENS).min(self.truncate.map_or(usize::MAX, |kept| kept as usize));
        match prompt {
            Prompt::Tokens(_) => Turn::Free,
            Prompt::Text { text, .. } if text.is_empty() => Turn::Free,
            _ if most > self.room().min(self.service.max_input_length as usize) => Turn::MayBeTooLong,
            _ => Turn::Fits,
        }
    }

    fn encode_part(&self, part: Vec<Placed>, is_list: bool) -> Result<Vec<(usize, Arc<[u32]>)>> {
        let encode = |(place, prompt)| match self.encode(prompt) {
            Err(error) if is_list => Err(Error::new(error.kind, format!("`prompt[{place}]`: {error}"))),
            tokens => Ok((place, tokens?)),
        };
        part.into_iter().map(encode).collect()
    }

    fn encode(&self, mut prompt: Prompt) -> Result<Arc<[u32]>> {
        match (&mut prompt, self.truncate.map(|kept| kept as usize)) {
            (Prompt::Tokens(tokens), Some(kept)) => drop(tokens.drain(..tokens.len().saturating_sub(kept))),
            // If it is sure to be cut, its length is known, and finding the last tokens of a huge text can be slow.
            (Prompt::Text { text, .. }, Some(kept))
                if kept > self.room() && self.text.tokenizer.plainly_exceeds(text, kept) =>
            {
                return Err(self.no_room(kept));
            }
            _ => {}
        }
        let limit = self.service.max_input_length as usize;
        let encoded = match prompt {
            Prompt::Tokens(tokens) if tokens.len() > limit => Encoded::TooLong(Some(tokens.len())),
            Prompt::Tokens(tokens) => Encoded::Tokens(tokens),
            Prompt::Text { text, add_special_tokens } => {
                let (limit, overflow) =
                    self.truncate.map_or((limit, Overflow::Refuse), |n| (n as usize, Overflow::KeepLast));
                let encoded = self.text.tokenizer.encode(&text, add_special_tokens, limit, overflow);
                encoded.map_err(|error| Error::invalid(format!("the prompt cannot be tokenised: {error}")))?
            }
        };
        let tokens = match encoded {
            Encoded::Tokens(tokens) if tokens.is_empty() => return Err(empty_prompt()),
            Encoded::Tokens(tokens) => tokens,
            Encoded::TooLong(count) => {
                let count = count.map_or_else(|| format!("more than {limit}"), |count| count.to_string());
                return Err(Error::invalid(format!(
                    "the prompt is too long: it has {count} tokens, and the limit is {limit}; shorten it, or raise \
                     `--max-input-length` and `--max-total-tokens`"
                )));
            }
            Encoded::TooLarge(most) => {
                return Err(Error::invalid(format!(
                    "the prompt is too long: more of its text would have to be tokenised than the limit of {}; \
                     shorten it, or send token ids",
                    ByteSize(most as u64)
                )));
            }
        };
        check_token_ids("the prompt", &tokens, &self.text)?;
        // The scheduler checks this too. Asking first refuses a list of prompts before any of it has run.
        if tokens.len() > self.room() {
            return Err(self.no_room(tokens.len()));
        }
        Ok(tokens.into())
    }

    /// The tokens that the output leaves to a prompt.
    fn room(&self) -> usize {
        self.service.shard.max_total_tokens.saturating_sub(self.max_new_tokens.unwrap_or(1)) as usize
    }

    fn no_room(&self, prompt: usize) -> Error {
        let (new, limit) = (self.max_new_tokens.unwrap_or(1), self.service.shard.max_total_tokens);
        Error::invalid(format!(
            "the request is too long: {prompt} prompt tokens plus {new} new tokens is over the limit of {limit}; \
             ask for fewer, or shorten the prompt. {WHOSE_LIMIT}"
        ))
    }
}

/// In bytes or tokens.
fn length(prompt: &Prompt) -> usize {
    match prompt {
        Prompt::Text { text, .. } => text.len(),
        Prompt::Tokens(tokens) => tokens.len(),
    }
}

/// As bytes of text that take as long.
fn cost(prompt: &Prompt) -> usize {
    match prompt {
        Prompt::Text { text, .. } => text.len() + 16,
        Prompt::Tokens(tokens) => tokens.len() / 64 + 1,
    }
}

fn parts(prompts: Vec<Placed>) -> Vec<Vec<Placed>> {
    let (mut parts, mut part, mut size) = (Vec::new(), Vec::new(), 0);
    for placed in prompts {
        if size >= PART_BYTES {
            parts.push(std::mem::take(&mut part));
            size = 0;
        }
        size += cost(&placed.1);
        part.push(placed);
    }
    parts.push(part);
    parts
}

pub fn empty_prompt() -> Error {
    Error::invalid("the prompt is empty; it needs at least one token")
}
