//! A call's way from its inputs to what the shard made of each.

use std::sync::Arc;

use axum::Json;
use axum::response::IntoResponse;
use futures_util::stream::{self, StreamExt};
use schemars::JsonSchema;
use serde::Serialize;

use super::parse::{Options, Source};
use crate::adapters::{AdapterChoice, Lease, unix_seconds};
use crate::error::{Error, Result};
use crate::fairness::Charge;
use crate::http::call::{self, Answer, Call};
use crate::http::choices::{prefill_in_turn, window};
use crate::http::failure::Api;
use crate::http::{headers, openai};
use crate::pb;
use crate::pipeline::prompts::{Encoder, Whole};
use crate::pipeline::request::{Prompt, Request};
use crate::text::{Chat, Input};

/// A number as it is kept, and then in the answer's JSON.
pub const BYTES_PER_NUMBER: usize = 20;
/// Writing this many numbers is about the work of one token with its logprob.
const NUMBERS_PER_ENTRY: usize = 8;

pub struct Job {
    pub call: Call,
    pub head: Arc<pb::Head>,
    /// What all inputs share. Its prompt is empty.
    pub request: Request,
    /// What the answer calls the model.
    model: String,
    options: Options,
    prompt_tokens: usize,
    /// The memory of the answer so far.
    kept: Charge,
    kept_bytes: usize,
}

impl Job {
    pub async fn open(mut call: Call, api: Api, choice: AdapterChoice, options: Options) -> Result<Self> {
        call.share.count_against(&choice.id);
        let (service, named) = (&call.service, choice.id.clone());
        let mut adapter = match api {
            Api::Native => service.lease(&call.caller, choice, call.bearer.clone()).await?,
            _ => openai::lease(&call, choice).await?,
        };
        let text = service.text(call.caller.tenant, &mut adapter).await?;
        let (head, model) = (service.head(adapter.as_ref()).clone(), openai::model_name(service, named, &adapter));
        let request = Request {
            max_new_tokens: Some(0),
            cache_salt: options.cache_salt,
            priority: options.priority,
            log: call.log.clone(),
            memory: Some(call.memory.clone()),
            ..Request::new(call.caller.clone(), adapter, text)
        };
        let kept = call.memory.empty_charge();
        Ok(Self { call, head, request, model, options, prompt_tokens: 0, kept, kept_bytes: 0 })
    }

    pub fn adapter(&self) -> Option<&Lease> {
        self.request.adapter.as_ref()
    }

    /// Refuses a task that its model lacks, such as "embed".
    pub fn cannot(&self, task: &str) -> Error {
        self.call.service.wrong_task(self.adapter(), task)
    }

    /// A conversation becomes one text.
    pub async fn prompts(&self, source: Source) -> Result<Vec<Prompt>> {
        match source {
            Source::Prompts(prompts) => Ok(prompts),
            Source::Chat { chat, add_special_tokens } => {
                Ok(vec![Prompt::Text(self.render(*chat, add_special_tokens).await?)])
            }
        }
    }

    pub async fn render(&self, chat: Chat, add_special_tokens: bool) -> Result<Input> {
        let (mut input, _) =
            self.call.service.renderer.render(self.call.caller.tenant, &self.request.text, chat).await?;
        input.add_special_tokens = add_special_tokens;
        Ok(input)
    }

    /// `own_limit` is the longest text that the model was made for.
    pub fn encoder(&self, own_limit: Option<u32>) -> Encoder {
        let Options { field, remedy, truncate, keeps, .. } = self.options;
        let (service, text) = (self.call.service.clone(), self.request.text.clone());
        let limit = service.max_input_length.min(own_limit.unwrap_or(u32::MAX));
        let keeps = keeps.unwrap_or(text.keeps);
        Encoder {
            tenant: self.call.caller.tenant,
            service,
            text,
            truncate: truncate.map(|tokens| tokens.min(limit)),
            max_new_tokens: Some(0),
            whole: Some(Whole { limit, keeps, field, remedy }),
        }
    }

    /// Runs a bounded number at a time. `ask` says what to run of a prompt, and `finish` makes an input's result from
    /// its index and its outputs, and says how many bytes that takes.
    pub async fn run<T>(
        &mut self,
        prompts: &[Arc<[u32]>],
        ask: impl Fn(usize) -> (Arc<[u32]>, pb::Pooling),
        mut finish: impl FnMut(usize, Vec<f32>) -> (T, usize),
    ) -> Result<Vec<T>> {
        self.prompt_tokens = prompts.iter().map(|prompt| prompt.len()).sum();
        // A list is fed in gradually, so its prompts go on waiting.
        self.call.share.hand_over(self.prompt_tokens * size_of::<u32>())?;
        let (service, shared) = (&self.call.service, &self.request);
        let start = |index| {
            let (prompt, pooling) = ask(index);
            prefill_in_turn(service, index, Request { prompt, pooling: Some(pooling), ..shared.clone() })
        };
        let mut running = stream::iter(0..prompts.len()).map(start).buffered(window(service));
        let mut results = Vec::with_capacity(prompts.len());
        while let Some(read) = running.next().await {
            let (result, bytes) = finish(results.len(), read?.pooled);
            self.kept.grow(bytes)?;
            self.kept_bytes += bytes;
            results.push(result);
        }
        Ok(results)
    }

    pub fn list<T>(&self, id_prefix: &str, data: Vec<T>) -> List<T> {
        List {
            id: format!("{id_prefix}-{:032x}", fastrand::u128(..)),
            object: "list",
            created: unix_seconds(),
            model: self.model.clone(),
            data,
            usage: Usage { prompt_tokens: self.prompt_tokens, total_tokens: self.prompt_tokens },
        }
    }

    pub async fn answer(self, body: impl Serialize + Send + 'static) -> Result<Answer> {
        let mut headers = headers::identity(&self.call.service, self.adapter());
        headers.insert("x-prompt-tokens", self.prompt_tokens.into());
        let entries = self.kept_bytes / (BYTES_PER_NUMBER * NUMBERS_PER_ENTRY);
        Ok(Answer::Whole(call::write(entries, move || (headers, Json(body)).into_response()).await))
    }
}

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "{T}List")]
pub struct List<T> {
    id: String,
    object: &'static str,
    created: u64,
    model: String,
    /// In the order of the inputs.
    data: Vec<T>,
    usage: Usage,
}

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "InputUsage")]
struct Usage {
    prompt_tokens: usize,
    total_tokens: usize,
}
