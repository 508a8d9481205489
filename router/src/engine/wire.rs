//! The scheduler's types to and from the shard's messages.

use std::iter::repeat_n;

use futures_util::stream::{self, BoxStream, StreamExt, TryStreamExt};
use lorax_scheduler::{
    AdapterHandle, Admission, CacheGroup, Config, CopyError, Event, Layout, RequestId, Scored, Scoring, Snapshot, Step,
    Tier,
};
use tokio::sync::mpsc;
use tokio_stream::wrappers::UnboundedReceiverStream;

use super::Sampling;
use crate::pb::command::Command;
use crate::{ShardClient, pb};

pub type Reports = BoxStream<'static, tonic::Result<pb::Report>>;

/// The call is made when `Reports` is first polled. It is not awaited here, since a gRPC server may keep its
/// headers back until its first report, which needs a command.
pub fn open(mut shard: ShardClient) -> (mpsc::UnboundedSender<Command>, Reports) {
    let (commands, outgoing) = mpsc::unbounded_channel();
    let outgoing = UnboundedReceiverStream::new(outgoing).map(|command| pb::Command { command: Some(command) });
    let call = async move { shard.run(outgoing).await.map(tonic::Response::into_inner) };
    (commands, stream::once(call).try_flatten().boxed())
}

/// The shard's limits. The router's own settings are left at their widest.
pub fn config(info: &pb::ShardInfo) -> Config {
    let group = |group: &pb::CacheGroup| match group.kind() {
        pb::cache_group::Kind::Full => CacheGroup::Full { pages: group.pages },
        pb::cache_group::Kind::Window => CacheGroup::Window { pages: group.pages, window: group.window },
        pb::cache_group::Kind::State => CacheGroup::State { pages: group.pages },
    };
    Config {
        block_tokens: info.block_tokens,
        cache_groups: info.cache_groups.iter().map(group).collect(),
        chunk_grid: info.chunk_grid,
        device_pages: info.device_pages,
        host_pages: info.host_pages,
        slots: info.slots,
        max_total_tokens: info.max_total_tokens,
        max_step_tokens: info.max_step_tokens,
        max_step_tokens_while_streaming: info.max_step_tokens_while_streaming,
        double_cost_position: info.double_cost_position,
        replay_double_cost_position: info.replay_double_cost_position,
        max_step_generated_tokens: info.max_step_generated_tokens,
        short_positions: info.short_positions,
        max_concurrent_requests: u32::MAX,
        prefix_cache: true,
        speculation: None,
        max_kv_tokens: None,
        report_freed_pages: false,
    }
}

impl pb::ShardInfo {
    /// What the pool holds of requests of full length. With windows or state, shorter ones take more for each token.
    pub fn capacity_tokens(&self) -> u64 {
        Layout::new(&config(self)).capacity_tokens(self.device_pages, self.max_total_tokens)
    }

    /// How many requests of full length the pool holds.
    pub fn capacity_requests(&self) -> f64 {
        Layout::new(&config(self)).capacity_requests(self.device_pages, self.max_total_tokens)
    }

    /// Of a token that is within every window.
    pub fn kv_bytes_per_token(&self) -> u64 {
        self.page_bytes * u64::from(Layout::new(&config(self)).kv_pages_per_block()) / u64::from(self.block_tokens)
    }
}

/// The part of a request's admissions that the scheduler knows nothing of.
pub fn settings(settings: Sampling, grammar: Option<u64>, end_tokens: &[u32]) -> pb::Admission {
    let end_tokens = if settings.min_tokens > 0 { end_tokens.to_vec() } else { Vec::new() };
    pb::Admission { sampling: Some(sampling(settings)), grammar, end_tokens, ..Default::default() }
}

/// The same for a request that samples nothing.
pub fn reading(pooling: Option<pb::Pooling>) -> pb::Admission {
    pb::Admission { pooling, ..settings(Sampling::default(), None, &[]) }
}

/// `settings_of` gives each admitted request's [`settings`].
pub fn step(step: Step, settings_of: impl Fn(RequestId) -> pb::Admission) -> Command {
    Command::Step(pb::Step {
        id: step.id,
        admissions: step.admissions.into_iter().map(|it| admission(settings_of(it.request), it)).collect(),
        block_groups: step.block_groups,
        block_slots: step.block_slots,
        block_indices: step.block_indices,
        block_pages: step.block_pages,
        chunk_slots: step.chunk_slots,
        chunk_starts: step.chunk_starts,
        chunk_lengths: step.chunk_lengths,
        chunk_samples: step.chunk_samples,
        chunk_drafts: step.chunk_drafts,
        look_ahead: step.look_ahead,
        tokens: step.tokens,
        pooled_slots: step.pooled_slots,
        scorings: step.scorings.into_iter().map(scoring).collect(),
        restores: step.restores.into_iter().map(snapshot).collect(),
        snapshots: step.snapshots.into_iter().map(snapshot).collect(),
    })
}

fn admission(settings: pb::Admission, admission: Admission) -> pb::Admission {
    pb::Admission {
        slot: admission.slot,
        adapter: admission.adapter.map(|adapter| adapter.0),
        prompt_tokens: admission.prompt_tokens,
        history: admission.history,
        long_rope: admission.long_rope,
        ..settings
    }
}

fn sampling(sampling: Sampling) -> pb::Sampling {
    let (bias_tokens, bias_values) = sampling.logit_bias.iter().copied().unzip();
    pb::Sampling {
        temperature: sampling.temperature,
        top_k: sampling.top_k,
        top_p: sampling.top_p,
        min_p: sampling.min_p,
        typical_p: sampling.typical_p,
        seed: sampling.seed,
        repetition_penalty: sampling.repetition_penalty,
        frequency_penalty: sampling.frequency_penalty,
        presence_penalty: sampling.presence_penalty,
        bias_tokens,
        bias_values,
        min_tokens: sampling.min_tokens,
        bad_words: sampling.bad_words.iter().map(|tokens| pb::BadWord { tokens: tokens.clone() }).collect(),
        raw_logprobs: sampling.raw_logprobs,
        alternatives: sampling.alternatives,
    }
}

fn scoring(Scoring { slot, start, targets, alternatives }: Scoring) -> pb::Scoring {
    pb::Scoring { slot, start, targets, alternatives }
}

fn snapshot(Snapshot { slot, position, pages }: Snapshot) -> pb::Snapshot {
    pb::Snapshot { slot, position, pages }
}

pub fn step_finished(result: pb::StepResult) -> Event {
    let mut counts = result.alternative_counts.into_iter();
    let mut alternatives = result.alternative_tokens.into_iter().zip(result.alternative_logprobs);
    let ranks = repeat_n(None, result.tokens.len() - result.ranks.len()).chain(result.ranks.into_iter().map(Some));
    let entry = |((token, logprob), rank)| {
        let count = counts.next().unwrap_or(0) as usize;
        Ok(Scored { token, logprob, alternatives: alternatives.by_ref().take(count).collect(), rank })
    };
    let mut entries: Vec<_> = result.tokens.into_iter().zip(result.logprobs).zip(ranks).map(entry).collect();
    for (index, reason) in result.grammar_errors {
        entries[index as usize] = Err(reason);
    }
    let floats = |bytes: &Vec<u8>| bytes.as_chunks().0.iter().copied().map(f32::from_le_bytes).collect();
    let pooled = result.pooled.iter().map(floats).collect();
    let forced = result.forced.into_iter().map(|(entry, forced)| (entry, forced.tokens)).collect();
    Event::StepFinished { id: result.id, entries, pooled, accepted: result.accepted, forced }
}

pub fn evict(adapter: AdapterHandle, tier: Tier) -> Command {
    let tier = match tier {
        Tier::Host => pb::Tier::Host,
        Tier::Device => pb::Tier::Device,
    };
    Command::Evict(pb::Evict { adapter: adapter.0, tier: tier.into() })
}

pub fn copy_finished(result: pb::CopyResult) -> Event {
    let tier = match result.tier() {
        pb::Tier::Host => Tier::Host,
        pb::Tier::Device => Tier::Device,
    };
    let error = result.error.map(|message| CopyError { message, damaged: result.damaged });
    Event::CopyFinished { adapter: AdapterHandle(result.adapter), tier, error }
}
