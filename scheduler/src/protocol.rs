//! What goes into the scheduler and what comes out. The shard's part mirrors `proto/shard.proto`.

use std::collections::HashMap;
use std::ops::AddAssign;

use crate::{AdapterHandle, Failure, FinishReason, RequestId};

// These are bare integers so that the arrays of a step move into its message without a copy.
pub type PageId = u32;
pub type Slot = u32;
pub type StepId = u64;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Tier {
    Host,
    Device,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CopyError {
    pub message: String,
    /// The packed adapter was missing or corrupt, and is now gone.
    pub damaged: bool,
}

/// A token, sampled or from a prompt, and how likely it was.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Scored {
    pub token: u32,
    pub logprob: f32,
    /// The likeliest tokens in its place, likeliest first. Those that had no chance are left out.
    pub alternatives: Vec<(u32, f32)>,
    /// Of a prompt's token: 1 if it was the likeliest.
    pub rank: Option<u32>,
}

/// Drafted tokens, by what became of them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Drafts {
    pub accepted: u64,
    pub rejected: u64,
}

impl AddAssign for Drafts {
    fn add_assign(&mut self, other: Self) {
        self.accepted += other.accepted;
        self.rejected += other.rejected;
    }
}

#[derive(Clone, Debug, PartialEq)]
pub enum Event {
    /// The shard's `StepResult`: an entry for each sampled chunk and each accepted draft, and then for each target of the
    /// step's scorings. An error says why a grammar could not go on. Steps finish in the order sent.
    StepFinished {
        id: StepId,
        entries: Vec<Result<Scored, String>>,
        /// For each of the step's `pooled_slots`.
        pooled: Vec<Vec<f32>>,
        /// How many drafts of each sampled chunk. It may be empty if none was.
        accepted: Vec<u32>,
        /// By a chunk's last entry, the tokens that spell what its grammar forces next.
        forced: HashMap<u32, Vec<u32>>,
    },
    /// The shard's `CopyResult`, which ends a stage (host) or an upload (device).
    CopyFinished {
        adapter: AdapterHandle,
        tier: Tier,
        error: Option<CopyError>,
    },
    /// The client left or a stop string matched. Harmless if the request has ended. Actions for it that were
    /// already waiting to be polled still come out.
    Cancel(RequestId),
    /// No name leads to this version any more, so its pages, cached prefixes and drafts are freed at once.
    /// Ignored while a request needs it.
    Retire(AdapterHandle),
    /// Requests that are submitted from now on wait for `Resume`.
    Pause(Pause),
    Resume,
    /// No request that is admitted from now on reads a prefix that was cached before. Earlier outputs go too.
    ResetPrefixCache,
}

/// What a pause does with the requests that are live when it begins.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pause {
    /// They stop where they are, and go on afterwards.
    Keep,
    /// They run to their end.
    Wait,
    /// They fail.
    Abort,
}

/// The driver's next job. Commands must reach the shard in the order polled.
#[derive(Clone, Debug, PartialEq)]
#[expect(clippy::large_enum_variant, reason = "an action lives only until it is polled")]
pub enum Action {
    Step(Step),
    Stage {
        adapter: AdapterHandle,
        host_pages: Vec<PageId>,
    },
    Upload {
        adapter: AdapterHandle,
        device_pages: Vec<PageId>,
    },
    Evict {
        adapter: AdapterHandle,
        tier: Tier,
    },
    /// Device pages that nothing reads any more, ahead of any command that reuses them: send `Poison`.
    PagesFreed(Vec<PageId>),

    /// The request's queue time is over: the next step holds its first chunk. Not repeated after a preemption.
    Started {
        request: RequestId,
        cached_tokens: u32,
    },
    /// Every prompt token but the first, if the request asked. Its first token, or `PromptRead`, follows at once.
    PromptScored {
        request: RequestId,
        scores: Vec<Scored>,
    },
    /// The request's next token, end tokens included. With `finish`, it is the request's last action.
    Token {
        request: RequestId,
        scored: Scored,
        finish: Option<FinishReason>,
        /// Whether it is an accepted draft, or else how many drafts it refutes.
        drafts: Drafts,
    },
    /// The last action of a request that samples nothing. `pooled` joins what the shard made of its chunks.
    PromptRead {
        request: RequestId,
        pooled: Vec<f32>,
    },
    /// The request's last action.
    Failed {
        request: RequestId,
        failure: Failure,
    },

    /// No request or copy needs the packed adapter until it is submitted again, so it may leave the disk.
    AdapterUnused(AdapterHandle),
    /// The adapter is unused and in no tier, so the router may drop its record. Its cached prefixes can outlive
    /// this, and are found again if the same version comes back under the same handle.
    AdapterForgotten(AdapterHandle),
}

/// One forward pass, field for field the shard's `Step`.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Step {
    pub id: StepId,
    pub admissions: Vec<Admission>,
    pub block_groups: Vec<u32>,
    pub block_slots: Vec<Slot>,
    pub block_indices: Vec<u32>,
    pub block_pages: Vec<PageId>,
    pub chunk_slots: Vec<Slot>,
    pub chunk_starts: Vec<u32>,
    pub chunk_lengths: Vec<u32>,
    pub chunk_samples: Vec<bool>,
    pub chunk_drafts: Vec<u32>,
    pub look_ahead: u32,
    pub tokens: Vec<i32>,
    pub scorings: Vec<Scoring>,
    pub pooled_slots: Vec<Slot>,
    pub restores: Vec<Snapshot>,
    pub snapshots: Vec<Snapshot>,
}

impl Step {
    /// In `tokens`, stands for the token that the slot sampled last.
    pub const LAST_SAMPLED: i32 = -1;
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Admission {
    /// Whose sampling settings the driver is to add.
    pub request: RequestId,
    pub slot: Slot,
    pub adapter: Option<AdapterHandle>,
    pub prompt_tokens: u32,
    /// Whether the sequence is past [`Config::short_positions`](crate::Config::short_positions).
    pub long_rope: bool,
    /// The prompt and the output so far, if the request needs them.
    pub history: Vec<u32>,
}

/// A copy of a slot's recurrent state, as it is after `position` prompt tokens.
#[derive(Clone, Debug, PartialEq)]
pub struct Snapshot {
    pub slot: Slot,
    pub position: u32,
    pub pages: Vec<PageId>,
}

/// Rows of a chunk, from position `start`, and the prompt token that follows each.
#[derive(Clone, Debug, PartialEq)]
pub struct Scoring {
    pub slot: Slot,
    pub start: u32,
    pub targets: Vec<u32>,
    pub alternatives: u32,
}
