//! `bad_words`, from texts to the runs of tokens that the shard rules out.

use std::sync::Arc;

use crate::caller::Tenant;
use crate::error::{Error, Quoted, Result};
use crate::fairness::Party;
use crate::http::schema::fields::Fields;
use crate::pipeline::Service;
use crate::text::{Encoded, Input, Overflow, Text};

/// The shard looks through them at every token.
const MAX_WORDS: usize = 128;
const MAX_BYTES: usize = 256;

pub fn parse(fields: &mut Fields) -> Result<Vec<String>> {
    let about = "The tokens of each, with or without a space before it, never follow each other in the output.";
    let words: Vec<String> = fields.list("bad_words", 0..=MAX_WORDS, "strings", about)?.unwrap_or_default();
    if words.iter().any(|word| word.trim_start_matches(' ').is_empty() || word.len() > MAX_BYTES) {
        let expected = format!("a list of strings that have at most {MAX_BYTES} bytes, and more than spaces");
        return Err(fields.must_be("bad_words", &expected));
    }
    Ok(words)
}

pub async fn encode(service: &Service, tenant: Tenant, text: &Text, words: Vec<String>) -> Result<Arc<[Vec<u32>]>> {
    if words.is_empty() {
        return Ok(Arc::default());
    }
    let (size, tokenizer) = (2 * words.iter().map(String::len).sum::<usize>(), text.tokenizer.clone());
    let encode = move |word: String| match tokenizer.encode(&Input::raw(&*word, false), 2 * MAX_BYTES, Overflow::Refuse)
    {
        Ok(Encoded::Tokens(tokens)) if !tokens.is_empty() => Ok(tokens),
        _ => Err(Error::invalid(format!("`bad_words` has {}, which cannot be tokenised; leave it out", Quoted(&word)))),
    };
    let work = move || {
        let bare = words.iter().map(|word| word.trim_start_matches(' '));
        bare.flat_map(|word| [word.to_owned(), format!(" {word}")]).map(encode).collect()
    };
    service.workers.run(Party::new(tenant, "bad words"), size, work).await
}
