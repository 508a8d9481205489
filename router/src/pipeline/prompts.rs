//! Tokenises a request's prompts and checks them.

use std::cmp::Reverse;
use std::sync::Arc;

use bytesize::ByteSize;
use futures_util::stream::{self, StreamExt, TryStreamExt};

use super::Service;
use super::request::{Prompt, check_token_ids};
use crate::caller::Tenant;
use crate::error::{Error, Result};
use crate::fairness::Party;
use crate::text::{Encoded, Overflow, Text, Tokenizer};

/// Counting the tokens of more than this is not worth it for an error's message alone.
const COUNTED_BYTES: usize = 1024;
/// Tokenising this much takes a few hundred microseconds, so it is not handed to a worker.
const QUICK_BYTES: usize = 1024;
/// A list is tokenised in batches of this size, so that workers share it and other requests get turns in between.
const BATCH_BYTES: usize = 256 << 10;
/// More than a tokenizer puts around a text.
const SPECIAL_TOKENS: usize = 8;
const WHOSE_LIMIT: &str = "The limit is the model's context, unless `--max-total-tokens` or memory lowers it";

/// With its place in the request's list.
type Placed = (usize, Prompt);

pub struct Encoder {
    pub tenant: Tenant,
    pub service: Arc<Service>,
    pub text: Arc<Text>,
    /// Each prompt keeps this many tokens: its last, unless `whole` says otherwise.
    pub truncate: Option<u32>,
    pub max_new_tokens: Option<u32>,
    pub whole: Option<Whole>,
}

/// For texts that are embedded or classified. They get the tokenizer's closing tokens too, which a cut leaves in place.
pub struct Whole {
    pub limit: u32,
    /// Which tokens `truncate` keeps.
    pub keeps: Overflow,
    /// What holds the texts, and what to do about one that is too long. Both are for messages.
    pub field: &'static str,
    pub remedy: &'static str,
}

impl Encoder {
    pub async fn one(self, prompt: Prompt) -> Result<Arc<[u32]>> {
        Ok(self.all(vec![prompt], |_| Ok(())).await?.remove(0))
    }

    /// `check_total` is called after each batch, with the number of tokens so far.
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
            self.check_list_size(&prompts)?;
        }
        let (mut encoded, mut total) = (vec![Arc::default(); prompts.len()], 0);
        let mut prompts: Vec<_> = prompts.into_iter().enumerate().collect();
        // Token ids, then the longest texts: that order finds a fault soonest.
        prompts.sort_by_key(|(_, prompt)| text_bytes(prompt).map(Reverse));
        let encoder = Arc::new(self);
        let encode = |batch| encoder.work(size, move |encoder| encoder.encode_batch(batch, is_list));
        let mut batches = stream::iter(batches(prompts)).map(encode).buffered(encoder.service.workers.count());
        while let Some(batch) = batches.try_next().await? {
            for (place, tokens) in batch {
                total += tokens.len();
                encoded[place] = tokens;
            }
            check_total(total)?;
        }
        Ok(encoded)
    }

    /// `size` is that of the whole request, so that the batches of a large one stay out of ordinary prompts' way.
    async fn work<T: Send + 'static>(
        self: &Arc<Self>,
        size: usize,
        job: impl FnOnce(&Self) -> T + Send + 'static,
    ) -> T {
        if size <= QUICK_BYTES {
            return job(self);
        }
        let encoder = self.clone();
        self.service.workers.run(Party::new(self.tenant, self.text.tokenizer.key()), size, move || job(&encoder)).await
    }

    /// `--max-prompt-list-size`. A text has hardly more tokens than bytes, so a short one fits and is not counted.
    fn check_list_size(&self, prompts: &[Prompt]) -> Result<()> {
        let room = self.room().min(self.service.max_input_length as usize);
        if self.truncate.is_some_and(|kept| kept as usize <= room) {
            return Ok(());
        }
        let long_texts = prompts.iter().filter_map(text_bytes).filter(|bytes| bytes + SPECIAL_TOKENS > room);
        let bytes = long_texts.sum::<usize>() as u64;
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

    fn encode_batch(&self, batch: Vec<Placed>, is_list: bool) -> Result<Vec<(usize, Arc<[u32]>)>> {
        let field = self.whole.as_ref().map_or("prompt", |whole| whole.field);
        let encode = |(place, prompt)| match self.encode(prompt) {
            Err(error) if is_list => Err(Error::new(error.kind, format!("`{field}[{place}]`: {error}"))),
            tokens => Ok((place, tokens?)),
        };
        batch.into_iter().map(encode).collect()
    }

    fn encode(&self, mut prompt: Prompt) -> Result<Arc<[u32]>> {
        let keeps = self.whole.as_ref().map_or(Overflow::KeepLast, |whole| whole.keeps);
        if let (Prompt::Tokens(tokens), Some(kept)) = (&mut prompt, self.truncate) {
            keeps.cut(tokens, kept as usize);
        }
        let limit = self.whole.as_ref().map_or(self.service.max_input_length, |whole| whole.limit) as usize;
        let encoded = match prompt {
            Prompt::Tokens(tokens) if tokens.len() > limit => Encoded::TooLong(Some(tokens.len())),
            Prompt::Tokens(tokens) => Encoded::Tokens(tokens),
            Prompt::Text(input) => {
                let (limit, overflow) = self.truncate.map_or((limit, Overflow::Refuse), |n| (n as usize, keeps));
                let encode = if self.whole.is_some() { Tokenizer::encode_whole } else { Tokenizer::encode };
                let encoded = encode(&self.text.tokenizer, &input, limit, overflow);
                encoded.map_err(|error| Error::invalid(format!("the prompt cannot be tokenised: {error}")))?
            }
        };
        let tokens = match encoded {
            Encoded::Tokens(tokens) if tokens.is_empty() => return Err(empty_prompt()),
            Encoded::Tokens(tokens) => tokens,
            Encoded::TooLong(count) => {
                let count = count.map_or_else(|| format!("more than {limit}"), |count| count.to_string());
                let raise = "shorten it, or raise `--max-input-length` and `--max-total-tokens`";
                let remedy = self.whole.as_ref().map_or(raise, |whole| whole.remedy);
                return Err(Error::invalid(format!(
                    "the prompt is too long: it has {count} tokens, and the limit is {limit}; {remedy}"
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

fn text_bytes(prompt: &Prompt) -> Option<usize> {
    match prompt {
        Prompt::Text(input) => Some(input.text.len()),
        Prompt::Tokens(_) => None,
    }
}

/// The work that it takes, counted in bytes of text.
fn cost(prompt: &Prompt) -> usize {
    match prompt {
        Prompt::Text(input) => input.text.len() + 16,
        Prompt::Tokens(tokens) => tokens.len() / 64 + 1,
    }
}

fn batches(prompts: Vec<Placed>) -> Vec<Vec<Placed>> {
    let (mut batches, mut batch, mut size) = (Vec::new(), Vec::new(), 0);
    for placed in prompts {
        if size >= BATCH_BYTES {
            batches.push(std::mem::take(&mut batch));
            size = 0;
        }
        size += cost(&placed.1);
        batch.push(placed);
    }
    batches.push(batch);
    batches
}

pub fn empty_prompt() -> Error {
    Error::invalid("the prompt is empty; it needs at least one token")
}
