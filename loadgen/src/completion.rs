//! One streamed `/v1/completions` request: its body, its raw answer, and what the answer shows.
//!
//! While the clock runs, bytes are only stamped and kept. They are parsed and checked afterwards.

use std::time::Instant;

use anyhow::{Context, Result, bail, ensure};
use bytes::Bytes;
use http_body_util::BodyExt;
use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};

use crate::http::{Connection, Endpoint, error_message};
use crate::workload::Lengths;

/// The lowest ids are special tokens in many vocabularies.
const FIRST_TOKEN: u32 = 10;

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

#[derive(Clone)]
pub struct Request {
    pub model: String,
    lengths: Lengths,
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
}

#[derive(Deserialize)]
struct Event {
    model: Option<String>,
    choices: Option<Vec<IgnoredAny>>,
    usage: Option<Usage>,
    error: Option<IgnoredAny>,
}

#[derive(Deserialize)]
struct Usage {
    prompt_tokens: u32,
    completion_tokens: u32,
}

impl Request {
    pub fn random(model: &str, lengths: Lengths, sampling: Sampling, vocab_size: u32, rng: &mut fastrand::Rng) -> Self {
        #[derive(Serialize)]
        struct Body<'a> {
            model: &'a str,
            prompt: Vec<u32>,
            max_tokens: u32,
            ignore_eos: bool,
            stream: bool,
            stream_options: serde_json::Value,
            #[serde(flatten)]
            sampling: Sampling,
        }
        let body = Body {
            model,
            prompt: (0..lengths.prompt).map(|_| rng.u32(FIRST_TOKEN..vocab_size)).collect(),
            max_tokens: lengths.new,
            ignore_eos: true,
            stream: true,
            stream_options: serde_json::json!({"include_usage": true}),
            sampling,
        };
        Self { model: model.into(), lengths, body: serde_json::to_vec(&body).expect("the body is plain data").into() }
    }

    pub async fn send(&self, endpoint: &Endpoint, connection: &mut Connection) -> Result<Recording> {
        let record = async {
            let mut frames = Vec::with_capacity(self.lengths.new as usize + 2);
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
        let mut ended = recording.sent;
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
                if event.choices.is_some_and(|choices| !choices.is_empty()) {
                    arrivals.push(*arrived);
                }
                usage = event.usage.or(usage);
            }
            pending.drain(..whole);
            ended = *arrived;
        }
        ensure!(!arrivals.is_empty(), "the answer holds no streamed tokens; the server must support `stream`");
        let usage = usage.context("the stream reports no usage; the server must support `include_usage`")?;
        let Lengths { prompt, new } = self.lengths;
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
        Ok(Stream { sent: recording.sent, arrivals, ended, tokens: new })
    }
}
