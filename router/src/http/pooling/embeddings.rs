//! OpenAI's `/v1/embeddings`, and LoRAX's `/embed`.

use std::mem;
use std::sync::Arc;

use base64::prelude::{BASE64_STANDARD, Engine};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::job::{BYTES_PER_NUMBER, Job};
use super::parse::{self, Inputs, Options, Source};
use crate::error::{Error, Quoted, Result};
use crate::http::call::{Answer, Call};
use crate::http::failure::Api;
use crate::http::schema::fields::{FieldType, Fields, Neutral, refuse_unknown};
use crate::pb::Embedder;
use crate::pb::head::Kind;
use crate::pipeline::prompts::{Encoder, Whole};
use crate::pipeline::request::Prompt;
use crate::text::{Chat, Input, Overflow};

/// Two texts that end in different tokens. They are those that sentence-transformers finds a template's ending with.
const FILLERS: [&str; 2] = ["0", "1 2 3 4"];

pub struct Body {
    inputs: Inputs,
    shape: Shape,
    base64: bool,
}

struct Shape {
    dimensions: Option<u32>,
    normalise: Option<bool>,
    prompt_name: Option<String>,
}

#[derive(PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
enum Format {
    Float,
    Base64,
}

impl FieldType for Format {
    const EXPECTED: &'static str = "`float` or `base64`";
}

pub fn parse(mut fields: Fields) -> Result<Body> {
    let mut shape = shape(&mut fields)?;
    shape.normalise = shape.normalise.or(fields.take("use_activation", "vLLM's name for `normalize`.")?);
    let format = fields.take("encoding_format", "With `base64`, each is a string of little-endian float32.")?;
    fields.refuse_unsupported(&[("embed_dtype", Neutral::Word("float32"))])?;
    if fields.take::<String>("endianness", "`little`, or `native`, which is the same.")?.is_some_and(|it| it == "big") {
        return Err(fields.must_be("endianness", "`little` or left out"));
    }
    Ok(Body { inputs: parse::openai(fields)?, shape, base64: format == Some(Format::Base64) })
}

pub fn parse_native(mut top: Fields) -> Result<Body> {
    let (text, mut parameters) = (parse::one_text(&mut top), top.object("parameters", "How to embed.")?);
    let (adapter, options) = parse::native(&mut top, &mut parameters)?;
    let truncate = parameters.count("truncate", "Cut the text to this many tokens, on the tokenizer's side.")?;
    let options = Options { truncate, remedy: "shorten it, or set `parameters.truncate`", ..options };
    let shape = shape(&mut parameters)?;
    refuse_unknown(&[&top, &parameters], &[("input", "inputs")])?;
    let inputs = Inputs { adapter, source: Source::Prompts(vec![Prompt::Text(text?)]), options };
    Ok(Body { inputs, shape, base64: false })
}

fn shape(fields: &mut Fields) -> Result<Shape> {
    let prompt = "Put this one of the model's sentence-transformers prompts, such as `query`, before each text.";
    Ok(Shape {
        dimensions: fields.count("dimensions", "Keep this many numbers, before normalising.")?,
        normalise: fields
            .take("normalize", "Give each embedding unit length. By default, as the model's files say.")?,
        prompt_name: fields.take("prompt_name", prompt)?,
    })
}

pub async fn answer(call: Call, Body { inputs, shape, base64 }: Body) -> Result<Answer> {
    let (job, vectors) = embed(call, Api::OpenAi, inputs, shape).await?;
    let entry = |(index, numbers)| Embedding { index, object: "embedding", embedding: Vector { numbers, base64 } };
    let list = job.list("embd", vectors.into_iter().enumerate().map(entry).collect());
    job.answer(list).await
}

pub async fn answer_native(call: Call, body: Body) -> Result<Answer> {
    let (job, mut vectors) = embed(call, Api::Native, body.inputs, body.shape).await?;
    job.answer(Embedded { embeddings: vectors.remove(0) }).await
}

async fn embed(call: Call, api: Api, inputs: Inputs, shape: Shape) -> Result<(Job, Vec<Vec<f32>>)> {
    let mut job = Job::open(call, api, inputs.adapter, inputs.options).await?;
    let head = job.head.clone();
    let Some(Kind::Embedder(embedder)) = &head.kind else { return Err(job.cannot("embed")) };
    if shape.dimensions.is_some_and(|dimensions| dimensions > embedder.width) {
        return Err(Error::invalid(format!("`dimensions` must be at most {}, the model's width", embedder.width)));
    }
    let is_text = |prompt: &Prompt| matches!(prompt, Prompt::Text(_));
    let takes_prompt: Vec<_> = match &inputs.source {
        Source::Prompts(prompts) => prompts.iter().map(is_text).collect(),
        Source::Chat { .. } => vec![false],
    };
    let mut source = inputs.source;
    let conversation = match &mut source {
        Source::Chat { chat, add_special_tokens } if embedder.as_chat => Some((chat.as_mut(), *add_special_tokens)),
        _ => None,
    };
    let prompt = match &shape.prompt_name {
        Some(_) if takes_prompt.contains(&false) && conversation.is_none() => {
            return Err(Error::invalid(
                "`prompt_name` applies only to texts, and to `messages` for a model that was saved with a chat \
                 template; leave it out, or send texts",
            ));
        }
        Some(name) => embedder.prompts.get(name).ok_or_else(|| no_such_prompt(embedder, name))?,
        None => &embedder.default_prompt,
    };

    let _prompts = job.call.memory.charge(prompt.len() * takes_prompt.len())?;
    let conversation = conversation.map(|(chat, add_special_tokens)| {
        *chat = after_prompt(mem::take(chat), prompt);
        (chat.filled_with(""), add_special_tokens)
    });
    let mut texts = Vec::with_capacity(takes_prompt.len());
    for (text, &takes_prompt) in job.prompts(source).await?.into_iter().zip(&takes_prompt) {
        texts.push(match text {
            Prompt::Text(input) if takes_prompt => Prompt::Text(with_prompt(&job, embedder, prompt, input).await?),
            other => other,
        });
    }
    let skipped = excluded_tokens(&job, embedder, prompt).await?;
    let encoder = job.encoder(embedder.max_tokens);
    let full = encoder.truncate.or(embedder.max_tokens).filter(|_| embedder.as_chat);
    let mut tokens = encoder.all(texts, |_| Ok(())).await?;

    // As in sentence-transformers, a text that fills the limit gets the template's ending in place of its last tokens.
    let is_rendered = |index: usize| takes_prompt[index] || conversation.is_some();
    let cut: Vec<_> =
        (0..tokens.len()).filter(|&it| is_rendered(it) && Some(tokens[it].len() as u32) == full).collect();
    if let Some(full) = full.filter(|_| !cut.is_empty()) {
        let filled = async |filler| match &conversation {
            Some((chat, add_special_tokens)) => job.render(chat.filled_with(filler), *add_special_tokens).await,
            None => with_prompt(&job, embedder, prompt, Input::raw(filler, false)).await,
        };
        let ending = shared_ending(&job, filled(FILLERS[0]).await?, filled(FILLERS[1]).await?, full).await?;
        for index in cut {
            Arc::make_mut(&mut tokens[index])[full as usize - ending.len()..].copy_from_slice(&ending);
        }
    }

    let pooling = |index: usize| embedder.pooling(tokens[index].len(), if takes_prompt[index] { skipped } else { 0 });
    let finish = |index: usize, mut pooled: Vec<f32>| {
        let rows = pooling(index).start..tokens[index].len() as u32;
        embedder.finish(&mut pooled, rows, shape.dimensions, shape.normalise.unwrap_or(embedder.normalise));
        pooled.shrink_to_fit();
        let bytes = pooled.len() * BYTES_PER_NUMBER;
        (pooled, bytes)
    };
    let vectors = job.run(&tokens, |index| (tokens[index].clone(), pooling(index)), finish).await?;
    Ok((job, vectors))
}

/// The text as sentence-transformers would give it to the tokenizer.
async fn with_prompt(job: &Job, embedder: &Embedder, prompt: &str, mut input: Input) -> Result<Input> {
    if embedder.as_chat {
        let chat = after_prompt(Chat::of_user(&input.text), prompt);
        let chat = Chat { add_generation_prompt: embedder.add_generation_prompt, trusts_special_tokens: true, ..chat };
        input = job.render(chat, false).await?;
    } else if !prompt.is_empty() {
        input.text = format!("{prompt}{}", input.text).into();
    }
    if embedder.lower_case {
        input.text = input.text.chars().flat_map(char::to_lowercase).collect::<String>().into();
    }
    Ok(input)
}

/// sentence-transformers makes the prompt a system message, also before one that is there already.
fn after_prompt(chat: Chat, prompt: &str) -> Chat {
    chat.after_system(Some(prompt).filter(|prompt| !prompt.is_empty()))
}

/// Up to `most` tokens that both end with. Equal texts have none, since nothing shows where their ending starts.
async fn shared_ending(job: &Job, one: Input, other: Input, most: u32) -> Result<Vec<u32>> {
    if one.text == other.text {
        return Ok(Vec::new());
    }
    let last_tokens = |input| {
        let encoder = job.encoder(None);
        let whole = encoder.whole.map(|whole| Whole { keeps: Overflow::KeepLast, ..whole });
        Encoder { truncate: Some(most), whole, ..encoder }.one(Prompt::Text(input))
    };
    let (one, other) = (last_tokens(one).await?, last_tokens(other).await?);
    let shared = one.iter().rev().zip(other.iter().rev()).take_while(|(one, other)| one == other).count();
    Ok(one[one.len() - shared..].to_vec())
}

/// As sentence-transformers counts them: the prompt is tokenised alone, and a special token at its end is not counted.
async fn excluded_tokens(job: &Job, embedder: &Embedder, prompt: &str) -> Result<usize> {
    if !embedder.excludes_prompt || embedder.as_chat || prompt.is_empty() {
        return Ok(0);
    }
    let alone = with_prompt(job, embedder, "", Input::raw(prompt, true)).await?;
    let tokens = job.encoder(embedder.max_tokens).one(Prompt::Text(alone)).await?;
    Ok(tokens.len() - usize::from(job.request.text.tokenizer.special_name(tokens[tokens.len() - 1]).is_some()))
}

fn no_such_prompt(embedder: &Embedder, name: &str) -> Error {
    let mut names: Vec<_> = embedder.prompts.keys().map(|name| Quoted(name).to_string()).collect();
    names.sort();
    let remedy = if names.is_empty() { "leave it out".to_owned() } else { format!("use {}", names.join(" or ")) };
    Error::invalid(format!("`prompt_name` is {}, which the model has no prompt for; {remedy}", Quoted(name)))
}

#[derive(Serialize, JsonSchema)]
pub struct Embedding {
    index: usize,
    object: &'static str,
    #[schemars(with = "Encoded")]
    embedding: Vector,
}

/// It is encoded as it is written, which for a long list is off the serving threads.
struct Vector {
    numbers: Vec<f32>,
    base64: bool,
}

#[derive(Serialize, JsonSchema)]
#[serde(untagged)]
#[schemars(inline)]
enum Encoded<'a> {
    Float(&'a [f32]),
    Base64(String),
}

impl Serialize for Vector {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let bytes = || self.numbers.iter().flat_map(|number| number.to_le_bytes()).collect::<Vec<_>>();
        if self.base64 { Encoded::Base64(BASE64_STANDARD.encode(bytes())) } else { Encoded::Float(&self.numbers) }
            .serialize(serializer)
    }
}

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "EmbedResponse")]
pub struct Embedded {
    embeddings: Vec<f32>,
}
