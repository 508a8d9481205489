//! One streamed `/v1/completions` request: its body, its raw answer, and what the answer shows.
//!
//! While the clock runs, bytes are only stamped and kept. They are parsed and checked afterwards, unless a
//! conversation needs the answer for its next turn.

use std::time::Instant;

use anyhow::{Context, Result, bail, ensure};
use bytes::Bytes;
use http_body_util::BodyExt;
use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};

use crate::http::{Connection, Endpoint, error_message};

#[derive(Clone, Copy, Debug, Serialize)]
pub struct Sampling {
    pub temperature: f64,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub top_k: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub top_p: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub logprobs: Option<u32>,
}

pub struct Request {
    pub model: String,
    prompt: Vec<u32>,
    new_tokens: u32,
    sampling: Sampling,
    /// In a conversation, what the client says after this answer and after each later one.
    later_messages: Vec<Vec<u32>>,
    body: Bytes,
}

/// An answer as it arrived.
pub struct Recording {
    sent: Instant,
    frames: Vec<(Instant, Bytes)>,
}

/// A checked answer.
pub struct Stream {
    pub sent: Instant,
    /// When each event with tokens arrived. Never empty; shorter than `tokens` if the server bundles them.
    pub arrivals: Vec<Instant>,
    pub ended: Instant,
    pub tokens: u32,
    /// Empty unless the request asked for them.
    pub token_ids: Vec<u32>,
}

#[derive(Deserialize)]
struct Event {
    model: Option<String>,
    choices: Option<Vec<Choice>>,
    usage: Option<Usage>,
    error: Option<IgnoredAny>,
}

#[derive(Deserialize)]
struct Choice {
    token_ids: Option<Vec<u32>>,
}

#[derive(Deserialize)]
struct Usage {
    prompt_tokens: u32,
    completion_tokens: u32,
}

impl Request {
    pub fn new(
        model: &str,
        prompt: Vec<u32>,
        new_tokens: u32,
        sampling: Sampling,
        later_messages: Vec<Vec<u32>>,
    ) -> Self {
        #[derive(Serialize)]
        struct Body<'a> {
            model: &'a str,
            prompt: &'a [u32],
            max_tokens: u32,
            ignore_eos: bool,
            stream: bool,
            stream_options: serde_json::Value,
            #[serde(skip_serializing_if = "std::ops::Not::not")]
            return_token_ids: bool,
            #[serde(flatten)]
            sampling: Sampling,
        }
        let body = Body {
            model,
            prompt: &prompt,
            max_tokens: new_tokens,
            ignore_eos: true,
            stream: true,
            stream_options: serde_json::json!({"include_usage": true}),
            return_token_ids: !later_messages.is_empty(),
            sampling,
        };
        let body = serde_json::to_vec(&body).expect("the body is plain data").into();
        Self { model: model.into(), prompt, new_tokens, sampling, later_messages, body }
    }

    pub fn first_token_only(&self) -> Self {
        Self::new(&self.model, self.prompt.clone(), 1, self.sampling, Vec::new())
    }

    /// The request that goes on from this one's answer, if the conversation has another turn.
    pub fn next_turn(&self, answer: &Recording, base: &str) -> Result<Option<Self>> {
        let Some((message, later)) = self.later_messages.split_first() else { return Ok(None) };
        let said = self.check(answer, base)?.token_ids;
        ensure!(
            said.len() == self.new_tokens as usize,
            "the answer lacks its token ids; for the chat workload, the server must support `return_token_ids`"
        );
        let prompt = [&self.prompt[..], &said, message].concat();
        Ok(Some(Self::new(&self.model, prompt, self.new_tokens, self.sampling, later.to_vec())))
    }

    pub async fn send(&self, endpoint: &Endpoint, connection: &mut Connection) -> Result<Recording> {
        let record = async {
            let mut frames = Vec::with_capacity(self.new_tokens as usize + 2);
            let sent = Instant::now();
            let mut body = endpoint.post(connection, "/v1/completions", self.body.clone()).await?;
            while let Some(frame) = body.frame().await {
                if let Ok(bytes) = frame.context("the answer broke off; see the server's log")?.into_data() {
                    frames.push((Instant::now(), bytes));
                }
            }
            Ok(Recording { sent, frames })
        };
        let Ok(recording) = tokio::time::timeout(endpoint.timeout, record).await else {
            bail!("the answer took over {:?}; see the server's log, or raise `--timeout`", endpoint.timeout);
        };
        recording
    }

    /// Fails unless the server did all the work that was asked for: doing less would look like speed.
    pub fn check(&self, recording: &Recording, base: &str) -> Result<Stream> {
        let (mut arrivals, mut usage, mut pending) = (Vec::new(), None, Vec::new());
        let (mut ended, mut token_ids) = (recording.sent, Vec::new());
        for (arrived, bytes) in &recording.frames {
            pending.extend_from_slice(bytes);
            let whole = pending.iter().rposition(|&byte| byte == b'\n').map_or(0, |last| last + 1);
            for line in pending[..whole].split(|&byte| byte == b'\n') {
                let Some(data) = line.strip_prefix(b"data:").map(<[u8]>::trim_ascii) else { continue };
                if data == b"[DONE]" {
                    continue;
                }
                let event: Event = serde_json::from_slice(data)
                    .with_context(|| format!("this is no completion event: {}", error_message(data)))?;
                ensure!(event.error.is_none(), "the stream ended in an error: {}", error_message(data));
                ensure!(
                    self.model == base || event.model.as_deref() != Some(base),
                    "the base model answered; name an adapter that the server has, and takes in `model`"
                );
                if let Some(choice) = event.choices.into_iter().flatten().next() {
                    arrivals.push(*arrived);
                    token_ids.extend(choice.token_ids.into_iter().flatten());
                }
                usage = event.usage.or(usage);
            }
            pending.drain(..whole);
            ended = *arrived;
        }
        ensure!(!arrivals.is_empty(), "the answer holds no streamed tokens; the server must support `stream`");
        let usage = usage.context("the stream reports no usage; the server must support `include_usage`")?;
        let (prompt, new) = (self.prompt.len() as u32, self.new_tokens);
        ensure!(
            usage.completion_tokens == new,
            "asked for {new} tokens and got {}; the server must honour `ignore_eos` and have room in its context",
            usage.completion_tokens
        );
        ensure!(
            usage.prompt_tokens == prompt,
            "sent {prompt} prompt tokens and the server counted {}; it must take token ids as they are",
            usage.prompt_tokens
        );
        arrivals.truncate(new as usize); // some servers send the finish reason in an event of its own
        Ok(Stream { sent: recording.sent, arrivals, ended, tokens: new, token_ids })
    }
}
