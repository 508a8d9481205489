//! What a caller asks for, and the ways in which a request can end.

use std::sync::Arc;

use crate::{CopyError, Prediction};

/// Issued by [`Scheduler::submit`](crate::Scheduler::submit), in rising order, and never reused.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct RequestId(pub u64);

/// The router's handle for one version of an adapter. A handle must never come to mean other weights.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct AdapterHandle(pub u64);

/// Whoever is owed a fair share of the server. Tenants never share cached prefixes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct TenantId(pub u64);

/// The hash of a secret. It keeps others from guessing a caller's prompts by timing their own.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct CacheSalt(pub [u8; 16]);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Adapter {
    pub handle: AdapterHandle,
    /// Its size, on the device and on the host alike. The same in every request that has this handle.
    pub pages: u32,
}

/// How its tokens are sampled is not the scheduler's concern. The driver keeps those settings, and adds them to each
/// admission that names the request.
#[derive(Clone, Debug, PartialEq)]
pub struct Request {
    pub tenant: TenantId,
    pub prompt: Vec<u32>,
    pub task: Task,
    /// `None` is the base model.
    pub adapter: Option<Adapter>,
    /// Whether the adapter is a merge. All of a tenant's merges share one queue, since anyone can make up more.
    pub merged: bool,
    /// It shares cached prefixes and drafts only with its tenant's requests that have the same salt, or like it none.
    pub cache_salt: Option<CacheSalt>,
    /// Of a tenant's waiting requests, the lowest is admitted first. It has no effect on other tenants.
    pub priority: i64,
}

/// Only `Generate` samples. The others end with their prompt's last chunk.
#[derive(Clone, Debug, PartialEq)]
pub enum Task {
    Generate(Generate),
    /// Reads the prompt, and scores it as [`Generate::prompt_logprobs`] does.
    Score {
        prompt_logprobs: Option<u32>,
    },
    /// Makes an embedding or labels of the prompt's rows from position `start` on. Only the rows before those can come
    /// from the prefix cache.
    Pool {
        start: u32,
    },
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Generate {
    pub max_new_tokens: u32,
    /// Sampling one of these ends the request. Empty to ignore end tokens.
    pub end_tokens: Vec<u32>,
    /// Whether its [`Admission`](crate::Admission) must carry its tokens, as a penalty or a grammar needs.
    pub needs_history: bool,
    /// Whether to score the prompt, and with how many alternatives. It then runs whole, without the prefix cache.
    pub prompt_logprobs: Option<u32>,
    pub prediction: Option<Arc<Prediction>>,
}

impl Request {
    /// What counts against the longest sequence, which has room for a token that is sampled and never run.
    pub fn total_tokens(&self) -> u64 {
        let new_tokens = match &self.task {
            Task::Generate(generate) => generate.max_new_tokens,
            Task::Score { .. } | Task::Pool { .. } => 1,
        };
        self.prompt.len() as u64 + u64::from(new_tokens)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FinishReason {
    Length,
    EndToken,
}

/// Why a request was not queued. The router words it for the user, since it knows the names and the flags.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Refusal {
    /// It has no tokens, or none to pool.
    EmptyPrompt,
    /// `max_new_tokens` is zero.
    NoNewTokens,
    /// The adapter leaves no room in the pool for even one token's cache.
    AdapterTooLarge { pages: u32 },
    /// [`Request::total_tokens`] is above [`Scheduler::longest_sequence`](crate::Scheduler::longest_sequence).
    TooLong { tokens: u64, limit: u32 },
    /// The server is at `max_concurrent_requests`, and its tenant and its queue have their share of them.
    Overloaded,
}

/// Why a queued or running request ended early.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Failure {
    /// Its adapter could not be copied. If the packed adapter was `damaged`, resolve the adapter again and resubmit.
    LoadFailed(CopyError),
    /// It had not started, and gave its place under `max_concurrent_requests` to a tenant or a queue with fewer.
    Displaced,
    /// The scheduler was paused with [`Pause::Abort`](crate::Pause::Abort).
    Aborted,
    /// The model's logits for it were not finite, or what was pooled.
    NonFiniteLogits,
    /// Its grammar could not go on, for this reason.
    Grammar(String),
}
