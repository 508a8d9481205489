//! The one task that drives the scheduler and the shard's `Run` stream, and the handle by which requests reach it.

mod calibration;
mod copies;
mod cost_model;
mod driver;
mod grammars;
mod log;
mod outbox;
mod sampling;
mod shards;
mod slowness;
mod step_stats;
mod wire;

use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::Instant;

use lorax_scheduler::{
    AdapterHandle, AdapterStatus, CacheSalt, Config, Counters, Drafts, Failure, FinishReason, Gauges, Pause,
    Prediction, Refusal, RequestId, Scored,
};
use tokio::sync::{mpsc, oneshot};

use self::copies::CopyTotals;
pub use self::cost_model::CostModel;
pub use self::grammars::Grammar;
use self::grammars::Grammars;
use self::log::Log;
use self::outbox::{Counted, Outbox};
pub use self::sampling::Sampling;
pub use self::slowness::Slowness;
pub use self::step_stats::Method;
use self::step_stats::StepTotals;
pub use self::wire::config as shard_limits;
use crate::adapters::PackedAdapter;
use crate::caller::Tenant;
use crate::error::{Error, Kind, Result};
use crate::fairness::{Memory, Party};
use crate::text::Text;
use crate::tools::grammar::Source;
use crate::{ShardClient, pb};

pub struct Submission {
    pub tenant: Tenant,
    /// Whether the adapter is a merge.
    pub merged: bool,
    pub prompt: Vec<u32>,
    pub task: Task,
    pub cache_salt: Option<CacheSalt>,
    pub priority: i64,
    pub packed: Option<Arc<PackedAdapter>>,
}

pub enum Task {
    Generate(Generate),
    /// These two sample nothing, and end with [`Progress::PromptRead`].
    Score {
        prompt_logprobs: Option<u32>,
    },
    Pool(pb::Pooling),
}

pub struct Generate {
    /// `None`: as many as fit.
    pub max_new_tokens: Option<u32>,
    pub end_tokens: Vec<u32>,
    pub sampling: Sampling,
    /// Its vocabulary's end tokens end the request, even if `end_tokens` lacks them: nothing else could follow.
    pub grammar: Option<Arc<Grammar>>,
    /// Asks for [`Progress::Prompt`], with this many alternatives for each token.
    pub prompt_logprobs: Option<u32>,
    pub prediction: Option<Arc<Prediction>>,
}

/// What becomes of a submission.
pub enum Update {
    Progress(Progress),
    Refused(Refusal),
    Failed(Failure),
}

/// Times are the engine's, so a slow reader does not distort them.
pub enum Progress {
    /// It comes first, and once for each submission, however often that is preempted.
    Started {
        at: Instant,
        cached_tokens: u32,
    },
    /// Every prompt token but the first, going by the raw logits. It comes just before the first token or `PromptRead`.
    Prompt(Vec<Scored>),
    Token {
        scored: Scored,
        finish: Option<FinishReason>,
        drafts: Drafts,
        at: Instant,
    },
    PromptRead {
        pooled: Vec<f32>,
        at: Instant,
    },
}

#[derive(Clone, Debug)]
pub enum Ending {
    Stopped,
    ShardFailed(String),
}

impl From<Ending> for Error {
    fn from(ending: Ending) -> Self {
        match ending {
            Ending::Stopped => Self::new(Kind::Unavailable, "the server shut down before the request finished; retry"),
            Ending::ShardFailed(why) => Self::new(Kind::ShardFailed, format!("the shard failed: {why}")),
        }
    }
}

#[derive(Default)]
pub struct Stats {
    pub counters: Counters,
    pub gauges: Gauges,
    pub steps: StepTotals,
    pub copies: CopyTotals,
}

/// Filled in by the engine. Messages keep their order, so a cancel always finds the id of a queued request.
type SharedId = Arc<OnceLock<RequestId>>;

enum Message {
    Submit(Box<Submission>, SharedId, Outbox),
    Cancel(SharedId),
    Stats(oneshot::Sender<Stats>),
    Adapters(oneshot::Sender<Vec<AdapterStatus>>),
    /// Nothing needs this vocabulary or grammar any more.
    Forget(u64),
    Retire(AdapterHandle),
    /// Answered once the pause has taken effect, or has been lifted.
    Pause(Pause, oneshot::Sender<bool>),
    Resume,
    IsPaused(oneshot::Sender<bool>),
    ResetPrefixCache,
    End(Ending),
}

#[derive(Clone)]
pub struct Engine {
    pub shard_count: usize,
    inbox: mpsc::UnboundedSender<Message>,
    ending: Arc<OnceLock<Ending>>,
    grammars: Arc<Grammars>,
    log: Arc<Mutex<Log>>,
}

impl Engine {
    pub fn spawn(config: Config, shards: Vec<ShardClient>, cost_model: CostModel) -> Self {
        let (inbox, messages) = mpsc::unbounded_channel();
        let ending = Arc::new(OnceLock::new());
        let grammars =
            Arc::new(Grammars::new(shards.clone(), inbox.downgrade(), config.max_concurrent_requests as usize));
        let log = Arc::new(Mutex::new(Log::new(cost_model)));
        let shard_count = shards.len();
        tokio::spawn(driver::run(config, shards, messages, ending.clone(), log.clone()));
        Self { shard_count, inbox, ending, grammars, log }
    }

    /// The next step waits for it, so hold it briefly.
    pub fn log(&self) -> MutexGuard<'_, Log> {
        self.log.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The grammar, or why it cannot be compiled. Recent ones are cached.
    pub async fn compile(&self, party: Party, text: Arc<Text>, source: Source) -> Result<Arc<Grammar>> {
        self.unless_ended(self.grammars.compile(party, text, source)).await
    }

    /// What is wrong with `text`, if it does not obey the schema.
    pub async fn check(&self, party: Party, json_schema: String, text: String) -> Result<Option<String>> {
        self.unless_ended(self.grammars.check(party, json_schema, text)).await
    }

    /// Updates that have not been read count against `memory`.
    pub fn submit(&self, submission: Submission, memory: Option<Memory>) -> Ticket {
        let (outbox, updates) = Outbox::new(memory);
        let id = SharedId::default();
        self.send(Message::Submit(Box::new(submission), id.clone(), outbox));
        Ticket { engine: self.clone(), id, updates }
    }

    /// `None` once the engine has ended.
    pub async fn stats(&self) -> Option<Stats> {
        let (reply, answer) = oneshot::channel();
        self.send(Message::Stats(reply));
        answer.await.ok()
    }

    /// The adapters that are in use or in a tier.
    pub async fn adapters(&self) -> Vec<AdapterStatus> {
        let (reply, answer) = oneshot::channel();
        self.send(Message::Adapters(reply));
        answer.await.unwrap_or_default()
    }

    /// Frees the memory of a version that no name leads to and no request holds.
    pub fn retire(&self, adapter: AdapterHandle) {
        self.send(Message::Retire(adapter));
    }

    /// Returns once no step is running, and none will be until `resume`. False if that came first.
    pub async fn pause(&self, mode: Pause) -> Result<bool> {
        self.ask(|reply| Message::Pause(mode, reply)).await
    }

    pub fn resume(&self) {
        self.send(Message::Resume);
    }

    pub async fn is_paused(&self) -> Result<bool> {
        self.ask(Message::IsPaused).await
    }

    pub fn reset_prefix_cache(&self) {
        self.send(Message::ResetPrefixCache);
    }

    async fn ask<T>(&self, message: impl FnOnce(oneshot::Sender<T>) -> Message) -> Result<T> {
        let (reply, answer) = oneshot::channel();
        self.send(message(reply));
        match answer.await {
            Ok(answer) => Ok(answer),
            Err(_) => Err(self.ended().await.into()),
        }
    }

    /// Ends every request and closes the shard's stream.
    pub fn end(&self, ending: Ending) {
        self.send(Message::End(ending));
    }

    pub async fn ended(&self) -> Ending {
        self.inbox.closed().await;
        let panicked = || Ending::ShardFailed("the router's engine panicked".to_owned());
        self.ending.get().cloned().unwrap_or_else(panicked)
    }

    /// Gives up if the engine ends, so that no request outlives it waiting for a download or a grammar.
    pub async fn unless_ended<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        tokio::select! {
            outcome = work => outcome,
            ending = self.ended() => Err(ending.into()),
        }
    }

    /// If the engine has ended, the message is dropped, and its closed reply channel says so.
    fn send(&self, message: Message) {
        let _ = self.inbox.send(message);
    }
}

/// A submitted request. Dropping it cancels the request.
pub struct Ticket {
    engine: Engine,
    id: SharedId,
    updates: mpsc::UnboundedReceiver<Counted>,
}

impl Ticket {
    /// Not to be called after a refusal, a failure, `PromptRead` or the last token.
    pub async fn next(&mut self) -> Result<Update, Ending> {
        match self.updates.recv().await {
            Some((update, _charge)) => Ok(update),
            None => Err(self.engine.ended().await),
        }
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        if !self.updates.is_closed() {
            self.engine.send(Message::Cancel(self.id.clone()));
        }
    }
}
