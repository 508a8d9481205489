//! Decides what a shard does next: which requests run, and which page holds what.
//!
//! The [`Scheduler`] is a state machine with no I/O and no clock. Its driver feeds it everything that has
//! arrived, with [`Scheduler::submit`] and [`Scheduler::handle`], and then calls [`Scheduler::poll_action`]
//! until that returns `None`. Steps are planned during polling, so what is fed together can share a step.
//!
//! A request waits in one of its tenant's `queue`s, is admitted to a slot with the `memory` it needs, runs in steps, and
//! may be preempted back to the queue. `scheduler` holds those policies; the other modules record the state.

mod config;
mod cost;
mod drafts;
mod layout;
mod memory;
mod outbox;
mod protocol;
mod queue;
mod request;
mod scheduler;
mod sequence;
mod stats;

pub use config::{CacheGroup, Config, Speculation};
pub use cost::{Costs, Work};
pub use drafts::Prediction;
pub use layout::Layout;
pub use protocol::{
    Action, Admission, CopyError, Drafts, Event, PageId, Pause, Scored, Scoring, Slot, Snapshot, Step, StepId, Tier,
};
pub use request::{
    Adapter, AdapterHandle, CacheSalt, Failure, FinishReason, Generate, Refusal, Request, RequestId, Task, TenantId,
};
pub use scheduler::Scheduler;
pub use stats::{AdapterStatus, Counters, Gauges};
