//! vLLM's `/classify`, which gives each text a label.

use schemars::JsonSchema;
use serde::Serialize;

use super::job::{BYTES_PER_NUMBER, Job};
use super::parse::{self, Inputs};
use crate::error::Result;
use crate::http::call::{Answer, Call};
use crate::http::failure::Api;
use crate::http::schema::fields::Fields;
use crate::pb::classifier::Activation;
use crate::pb::head::Kind;
use crate::pb::{Pooling, pooling};

pub struct Body {
    inputs: Inputs,
    activates: bool,
}

pub fn parse(mut fields: Fields) -> Result<Body> {
    let mut activates = fields.take("use_activation", "With false, `probs` has the logits. True by default.")?;
    for name in ["activation", "softmax"] {
        activates = activates.or(fields.take(name, "An older name for `use_activation`.")?);
    }
    Ok(Body { inputs: parse::openai(fields)?, activates: activates.unwrap_or(true) })
}

pub async fn answer(call: Call, Body { inputs, activates }: Body) -> Result<Answer> {
    let mut job = Job::open(call, Api::OpenAi, inputs.adapter, inputs.options).await?;
    let head = job.head.clone();
    let classifier = match &head.kind {
        Some(Kind::Classifier(classifier)) if !classifier.per_token => classifier,
        _ => return Err(job.cannot("classify a whole text")),
    };
    let prompts = job.prompts(inputs.source).await?;
    let tokens = job.encoder(None).all(prompts, |_| Ok(())).await?;

    let ask = |index: usize| {
        let prompt = classifier.without_padding(&tokens[index]);
        (prompt.into(), Pooling { kind: pooling::Kind::Labels.into(), start: prompt.len() as u32 - 1 })
    };
    let finish = |index, mut probs: Vec<f32>| {
        let best = classifier.finish(&mut probs, if activates { classifier.activation() } else { Activation::None });
        let (label, num_classes) = (classifier.labels[best].clone(), probs.len());
        let bytes = 2 * label.len() + num_classes * BYTES_PER_NUMBER;
        (Classes { index, label, probs, num_classes }, bytes)
    };
    let data = job.run(&tokens, ask, finish).await?;
    let list = job.list("classify", data);
    job.answer(list).await
}

#[derive(Serialize, JsonSchema)]
pub struct Classes {
    index: usize,
    /// The one with the highest output.
    label: String,
    /// For each label: its probability, or a regression's value.
    probs: Vec<f32>,
    num_classes: usize,
}
