//! Everything that serving needs once a shard is attached.

use std::path::PathBuf;
use std::sync::Arc;

use futures_util::{FutureExt, StreamExt, TryStreamExt, stream};
use lorax_scheduler::Config;

use crate::adapters::{AdapterChoice, Adapters, Lease, Reference, Store};
use crate::blocking::{self, Workers};
use crate::caller::{Caller, Tenant};
use crate::engine::{CostModel, Engine, Grammar};
use crate::error::{Error, Kind, Quoted, Result};
use crate::fairness::{Line, Party};
use crate::text::{Base, ChatDefaults, Fault, Renderer, Text, Texts};
use crate::tools::grammar::Source;
use crate::{LoaderClient, OperatorAdapter, Secret, Settings, ShardClient, pb};

/// Enough to overlap the waits for the Hub and for buckets.
const PRELOADS_AT_ONCE: usize = 4;
/// Each holds a few megabytes of its upload, and a share of the disk's speed.
const UPDATES_AT_ONCE: usize = 16;

/// A started shard and a configured loader.
pub struct Backend {
    /// Its `path` holds tokenizer.json and the configs.
    pub model: pb::FetchedModel,
    pub device: pb::Device,
    pub info: pb::ShardInfo,
    pub cost_model: CostModel,
    /// In tensor-parallel order.
    pub shards: Vec<ShardClient>,
    pub loader: LoaderClient,
}

pub struct Service {
    pub settings: Arc<Settings>,
    pub model: pb::FetchedModel,
    pub(super) base_head: Arc<pb::Head>,
    pub device: pb::Device,
    pub shard: pb::ShardInfo,
    pub cost_model: CostModel,
    pub max_input_length: u32,
    pub texts: Arc<Texts>,
    pub renderer: Renderer,
    pub adapters: Arc<Adapters>,
    pub engine: Engine,
    pub workers: Workers,
    /// For pushes and loads, from their first byte until they are published.
    pub updates: Line,
}

impl Service {
    pub async fn start(
        settings: Arc<Settings>,
        backend: Backend,
        workers: Workers,
        store: Option<Store>,
    ) -> Result<Self, String> {
        let Backend { mut model, device, info, cost_model, shards, loader } = backend;
        let longest_prompt = info.max_total_tokens.saturating_sub(1);
        let max_input_length = settings.max_input_length.unwrap_or(longest_prompt);
        if max_input_length > longest_prompt {
            return Err(format!(
                "`--max-input-length` is {max_input_length}, which leaves no room for output within {} total \
                 tokens; lower it, or leave it out",
                info.max_total_tokens
            ));
        }
        let (folder, config_path) = (PathBuf::from(&model.path), settings.tokenizer_config_path.clone());
        let template = settings.chat_template.clone();
        let built = model.tokenizer.take().unwrap_or_default();
        let base = blocking::run(move || Base::read(&folder, built, config_path.as_deref(), template, info.vocab_size))
            .await?;
        base.announce(settings.follows_generation_config);

        let adapters = Adapters::new(settings.clone(), loader, info.clone(), store);
        let engine = Engine::spawn(scheduler_config(&settings, &info, &cost_model), shards, cost_model.clone());
        let (retiring, watched) = (engine.clone(), engine.clone());
        let tidy = adapters.clone().keep_tidy(move |adapter| retiring.retire(adapter));
        tokio::spawn(async move { watched.unless_ended(tidy.map(Ok)).await });
        let defaults =
            ChatDefaults { variables: settings.chat_template_kwargs.clone(), call_format: settings.call_format };
        let (texts, renderer) = (Texts::new(base, workers.clone()), Renderer::new(workers.clone(), defaults));
        Ok(Self {
            settings,
            base_head: Arc::new(model.head.take().unwrap_or_default()),
            model,
            device,
            shard: info,
            cost_model,
            max_input_length,
            texts,
            renderer,
            adapters,
            engine,
            workers,
            updates: Line::with_spares(UPDATES_AT_ONCE),
        })
    }

    /// Checks the adapters that flags name, as far as a request for each would get before it is queued.
    pub async fn preload(&self) -> Result<(), String> {
        let preloads: Vec<_> = self.settings.operator_adapters().map(|adapter| self.preload_one(adapter)).collect();
        stream::iter(preloads).buffered(PRELOADS_AT_ONCE.min(self.settings.max_concurrent_requests)).try_collect().await
    }

    async fn preload_one(&self, adapter: &OperatorAdapter) -> Result<(), String> {
        let check = async { self.text(Tenant::KEYLESS, &mut Some(self.adapters.preload(adapter).await?)).await };
        check.await.map(drop).map_err(|error| format!("cannot serve adapter {}: {error}", Quoted(&adapter.name)))
    }

    /// `None` is the base model.
    pub async fn lease(&self, caller: &Caller, choice: AdapterChoice, bearer: Option<Secret>) -> Result<Option<Lease>> {
        self.engine.unless_ended(self.adapters.lease(caller, choice, bearer)).await
    }

    pub async fn resolve(&self, reference: Arc<Reference>) -> Result<Lease> {
        self.engine.unless_ended(self.adapters.resolve(reference)).await
    }

    /// The adapter's own text files over the base's. A damaged packed adapter is rebuilt, and the lease replaced.
    pub async fn text(&self, tenant: Tenant, adapter: &mut Option<Lease>) -> Result<Arc<Text>> {
        let Some(lease) = adapter else { return Ok(self.texts.of_base().clone()) };
        let mut text = self.texts.of(tenant, &lease.packed).await;
        if matches!(text, Err(Fault::Damaged)) {
            tracing::warn!(version = lease.packed.version.hash, "rebuilding an adapter's damaged packed file");
            let packed = lease.packed.clone();
            blocking::run(move || packed.discard()).await;
            *lease = self.resolve(lease.reference.clone()).await?;
            text = self.texts.of(tenant, &lease.packed).await;
        }
        text.map_err(|fault| {
            let cause = match fault {
                Fault::Broken(file) => format!("{file}; repair the file, or remove it to use the base model's"),
                Fault::Damaged => "its packed file is damaged as soon as it is written; check `--cache-dir`".to_owned(),
            };
            Error::new(Kind::AdapterFailed, format!("cannot load adapter {}: {cause}", Quoted(&lease.reference.name)))
        })
    }

    pub async fn grammar(
        &self,
        tenant: Tenant,
        adapter: Option<&Lease>,
        text: &Arc<Text>,
        source: Option<Source>,
    ) -> Result<Option<Arc<Grammar>>> {
        let party = Party::new(tenant, adapter.map(|lease| &lease.packed.version.hash));
        match source {
            Some(source) => self.engine.compile(party, text.clone(), source).await.map(Some),
            None => Ok(None),
        }
    }
}

fn scheduler_config(settings: &Settings, info: &pb::ShardInfo, cost_model: &CostModel) -> Config {
    Config {
        max_concurrent_requests: u32::try_from(settings.max_concurrent_requests).unwrap_or(u32::MAX),
        prefix_cache: settings.prefix_caching,
        speculation: cost_model.speculation(settings.speculative_tokens),
        max_kv_tokens: settings.max_kv_tokens,
        report_freed_pages: settings.poison_freed_pages,
        ..crate::engine::shard_limits(info)
    }
}
