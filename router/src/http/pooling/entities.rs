//! LoRAX's `/classify` and `/classify_batch`, which label each token and join the tokens into entities.

use std::sync::Arc;

use schemars::JsonSchema;
use serde::Serialize;

use super::job::Job;
use super::parse::{self, MAX_INPUTS, Options};
use crate::adapters::AdapterChoice;
use crate::error::{Error, Result};
use crate::fairness::Party;
use crate::http::call::{Answer, Call};
use crate::http::choices::window;
use crate::http::failure::Api;
use crate::http::schema::fields::{Fields, refuse_unknown};
use crate::pb::head::Kind;
use crate::pb::{Classifier, Pooling, pooling};
use crate::pipeline::request::Prompt;
use crate::text::{Input, Span};

/// The label of a token that belongs to no entity.
const OUTSIDE: &str = "O";
/// An entity in memory and in JSON, less its two strings.
const BYTES_PER_ENTITY: usize = 160;

pub struct Body {
    texts: Vec<Input>,
    is_list: bool,
    adapter: AdapterChoice,
    options: Options,
}

pub fn parse_one(mut top: Fields) -> Result<Body> {
    let text = parse::one_text(&mut top);
    parse_rest(top, text.map(|text| vec![text]), false)
}

pub fn parse_many(mut top: Fields) -> Result<Body> {
    let texts = top.list::<String>("inputs", 1..=MAX_INPUTS, "strings", "The texts.")?;
    if let Some(index) = texts.iter().flatten().position(String::is_empty) {
        return Err(top.must_be(&format!("inputs[{index}]"), "a string that is not empty"));
    }
    let texts = top.required("inputs", texts, "a list of strings that are not empty");
    parse_rest(top, texts.map(|texts| texts.into_iter().map(|text| Input::raw(text, true)).collect()), true)
}

/// An unknown field is reported first, since missing `texts` are often under another name.
fn parse_rest(mut top: Fields, texts: Result<Vec<Input>>, is_list: bool) -> Result<Body> {
    let mut parameters = top.object("parameters", "Which classifier.")?;
    let (adapter, options) = parse::native(&mut top, &mut parameters)?;
    refuse_unknown(&[&top, &parameters], &[("input", "inputs")])?;
    Ok(Body { texts: texts?, is_list, adapter, options })
}

pub async fn answer(call: Call, Body { texts, is_list, adapter, options }: Body) -> Result<Answer> {
    let mut job = Job::open(call, Api::Native, adapter, options).await?;
    let head = job.head.clone();
    let classifier = match &head.kind {
        Some(Kind::Classifier(classifier)) if classifier.per_token => classifier,
        _ => return Err(job.cannot("label tokens")),
    };
    let tokens = job.encoder(None).all(texts.iter().cloned().map(Prompt::Text).collect(), |_| Ok(())).await?;
    let (texts, size) = (Arc::new(texts), tokens.iter().map(|tokens| tokens.len()).sum::<usize>());
    let text_bytes: usize = texts.iter().map(|input| input.text.len()).sum();
    // The scheduler gathers a text's outputs over its chunks, where nothing else counts them.
    let longest = tokens.iter().map(|tokens| tokens.len()).max().unwrap_or(0);
    let outputs = size.min(longest * window(&job.call.service)) * classifier.labels.len() * size_of::<f32>();
    let _kept = job.call.memory.charge(text_bytes + size * size_of::<Span>() + outputs)?;

    // Only now is it known that no text is too long to tokenise whole.
    let (tokenizer, inputs) = (job.request.text.tokenizer.clone(), texts.clone());
    let party = Party::new(job.call.caller.tenant, tokenizer.key());
    let find = move || inputs.iter().map(|input| tokenizer.spans(input)).collect::<Result<Vec<_>, _>>();
    let spans = job.call.service.workers.run(party, text_bytes, find).await;
    let spans = spans.map_err(|error| Error::invalid(format!("the text cannot be tokenised: {error}")))?;

    let ask = |index: usize| (tokens[index].clone(), Pooling { kind: pooling::Kind::Labels.into(), start: 0 });
    let finish = |index: usize, mut outputs: Vec<f32>| {
        let found = entities(classifier, &texts[index].text, &spans[index], &mut outputs);
        let bytes = found.iter().map(|it| BYTES_PER_ENTITY + 2 * (it.entity_group.len() + it.word.len())).sum();
        (found, bytes)
    };
    let mut found = job.run(&tokens, ask, finish).await?;
    if is_list { job.answer(found).await } else { job.answer(found.remove(0)).await }
}

/// Tokens in a row with one label.
struct Group<'a> {
    name: &'a str,
    start: usize,
    end: usize,
    total_score: f32,
    tokens: f32,
}

/// Joins tokens as transformers' `simple` aggregation does, less the whitespace around each entity.
fn entities(classifier: &Classifier, text: &str, spans: &[Span], outputs: &mut [f32]) -> Vec<Entity> {
    let mut groups: Vec<Group> = Vec::new();
    for (span, row) in spans.iter().zip(outputs.chunks_exact_mut(classifier.labels.len())) {
        let Some((start, end)) = *span else { continue };
        let best = classifier.finish(row, classifier.activation());
        let (begins, name) = match classifier.labels[best].split_once('-') {
            Some(("B" | "S" | "U", name)) => (true, name),
            Some(("I" | "E" | "L", name)) => (false, name),
            _ => (false, classifier.labels[best].as_str()),
        };
        match groups.last_mut().filter(|group| group.name == name && !begins) {
            Some(group) => {
                (group.end, group.total_score, group.tokens) = (end, group.total_score + row[best], group.tokens + 1.0)
            }
            None => groups.push(Group { name, start, end, total_score: row[best], tokens: 1.0 }),
        }
    }
    let letters: Vec<char> = text.chars().collect();
    let entity = |group: Group| {
        let is_shown = |&place: &usize| letters.get(place).is_some_and(|letter| !letter.is_whitespace());
        let (start, last) = ((group.start..group.end).find(is_shown)?, (group.start..group.end).rfind(is_shown)?);
        let word = letters[start..=last].iter().collect::<String>().to_lowercase();
        Some(Entity {
            entity_group: group.name.to_owned(),
            score: group.total_score / group.tokens,
            word,
            start,
            end: last + 1,
        })
    };
    groups.into_iter().filter(|group| group.name != OUTSIDE).filter_map(entity).collect()
}

#[derive(Serialize, JsonSchema)]
pub struct Entity {
    /// Its label, less a prefix such as `B-`.
    entity_group: String,
    /// The mean of its tokens' probabilities.
    score: f32,
    /// In lower case, as LoRAX gives it.
    word: String,
    /// In characters of the text.
    start: usize,
    end: usize,
}
