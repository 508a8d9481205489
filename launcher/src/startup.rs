//! The calls that take two fresh children to a backend that can serve.
//!
//! Quick checks come before slow work: the device before the download, the download before the load.

use std::error::Error;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{anyhow, bail};
use bytesize::ByteSize;
use futures_util::future::try_join_all;
use lorax_router::pb::{fetch_model_event, start_event};
use lorax_router::{Backend, CostModel, Finding, LoaderClient, ShardClient, connect_loader, connect_shard, pb};

use crate::config::Config;
use crate::console::Console;

pub struct Startup<'a> {
    pub config: &'a Config,
    pub console: &'a Console,
    /// Hears what the server is waiting for.
    pub set_phase: &'a dyn Fn(&str),
}

pub struct Probed {
    shards: Vec<(ShardClient, pb::Placement)>,
    pub device: pb::Device,
    pub findings: Vec<Finding>,
}

/// The connection to a child broke. How the child died will say more than this does.
#[derive(Debug)]
pub struct ConnectionLost(pub String);

impl std::fmt::Display for ConnectionLost {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.0)
    }
}

impl Error for ConnectionLost {}

impl Startup<'_> {
    /// Returns the first shard's device, with the GPU ids and the findings of all shards.
    pub async fn probe(&self, places: Vec<(PathBuf, pb::Placement)>) -> anyhow::Result<Probed> {
        (self.set_phase)("checking the device");
        let probe = async |(socket, place): (PathBuf, pb::Placement)| {
            let mut shard = once_listening(|| connect_shard(&socket)).await;
            let device = shard.probe(self.config.probe_request(&place)).await.map_err(failed)?.into_inner();
            tracing::info!("Device: {} ({}, {})", device.name, device.kind, ByteSize(device.memory_bytes));
            anyhow::Ok(((shard, place), device))
        };
        let (shards, devices): (Vec<_>, Vec<_>) =
            try_join_all(places.into_iter().map(probe)).await?.into_iter().unzip();
        let findings =
            devices.iter().flat_map(|it| Finding::parse_all(&it.findings_json).unwrap_or_default()).collect();
        let gpu_uuids = devices.iter().flat_map(|it| it.gpu_uuids.clone()).collect();
        let device = pb::Device { gpu_uuids, ..devices[0].clone() };
        Ok(Probed { shards, device, findings })
    }

    pub async fn load(
        &self,
        probed: Probed,
        model: &pb::FetchedModel,
        loader: &LoaderClient,
    ) -> anyhow::Result<Backend> {
        let Probed { shards, device, .. } = probed;
        (self.set_phase)("loading the model");
        let infos =
            try_join_all(shards.iter().map(|(shard, place)| self.start_shard(shard.clone(), place, model))).await?;
        let mut info = infos.into_iter().reduce(least_of).expect("there is a shard");
        if let Some(cap) = self.config.router.max_kv_tokens.filter(|&cap| cap < info.max_total_tokens) {
            let wanted = std::mem::replace(&mut info.max_total_tokens, cap);
            tracing::warn!(
                "`--max-batch-total-tokens` limits requests to {cap} tokens, not {wanted}; remove it for more"
            );
        }
        log_capacity(&info);
        (self.set_phase)("timing a step");
        let shards: Vec<_> = shards.into_iter().map(|(shard, _)| shard).collect();
        let cost_model = CostModel::measure(&shards, &device, &info, self.config.shard.eager).await.map_err(failed)?;
        log_speed(&cost_model, &device);
        Ok(Backend { model: model.clone(), device, info, cost_model, shards, loader: loader.clone() })
    }

    pub async fn fetch_model(
        &self,
        loader_socket: &Path,
        probed: Option<&Probed>,
    ) -> anyhow::Result<(LoaderClient, pb::FetchedModel)> {
        (self.set_phase)("finding the model");
        let mut loader = once_listening(|| connect_loader(loader_socket)).await;
        let request = self.config.fetch_model_request(probed.map(|it| (&it.shards[0].1, &it.device)));
        let mut events = loader.fetch_model(request).await.map_err(failed)?.into_inner();
        let mut progress = self.console.progress();
        while let Some(message) = events.message().await.map_err(failed)? {
            match message.event {
                Some(fetch_model_event::Event::Progress(update)) => {
                    (self.set_phase)(&update.phase);
                    progress.update(&update);
                }
                Some(fetch_model_event::Event::Ready(model)) => return Ok((loader, model)),
                None => {}
            }
        }
        bail!("the loader stopped answering before the model was fetched")
    }

    pub async fn build_tokenizer(
        &self,
        model: &pb::FetchedModel,
        mut loader: LoaderClient,
    ) -> anyhow::Result<pb::BuiltTokenizer> {
        let (model_path, model_id) = (model.path.clone(), self.config.model.id.clone());
        Ok(loader
            .build_tokenizer(pb::BuildTokenizerRequest { model_path, model_id })
            .await
            .map_err(failed)?
            .into_inner())
    }

    /// The shards move in step, so only the first one's progress and notices are shown.
    async fn start_shard(
        &self,
        mut shard: ShardClient,
        place: &pb::Placement,
        model: &pb::FetchedModel,
    ) -> anyhow::Result<pb::ShardInfo> {
        let mut events = shard.start(self.config.start_request(model, place)).await.map_err(failed)?.into_inner();
        let mut progress = self.console.progress();
        while let Some(message) = events.message().await.map_err(failed)? {
            match message.event {
                Some(start_event::Event::Ready(info)) => return Ok(info),
                Some(start_event::Event::Progress(update)) if place.index == 0 => {
                    (self.set_phase)(&update.phase);
                    progress.update(&update);
                }
                Some(start_event::Event::Notice(notice)) if place.index == 0 => tracing::warn!("{notice}"),
                _ => {}
            }
        }
        bail!("the shard stopped answering before the model was loaded")
    }
}

/// Tells a loader about the base model, after which it can resolve adapters.
pub async fn configure_loader(socket: &Path, request: &pb::ConfigureRequest) -> anyhow::Result<()> {
    let mut loader = once_listening(|| connect_loader(socket)).await;
    loader.configure(request.clone()).await.map(drop).map_err(failed)
}

/// Has no deadline, since importing torch from a network disk can take minutes. The caller watches for a death.
async fn once_listening<C, E, F: Future<Output = Result<C, E>>>(connect: impl Fn() -> F) -> C {
    loop {
        match connect().await {
            Ok(client) => return client,
            Err(_) => tokio::time::sleep(Duration::from_millis(20)).await,
        }
    }
}

/// A status that a child sent is fit to show as it is. One with a source arose in the transport.
fn failed(status: tonic::Status) -> anyhow::Error {
    match status.source() {
        None => anyhow!("{}", status.message()),
        Some(_) => ConnectionLost(format!("the connection to a child process broke: {}", status.message())).into(),
    }
}

/// GPUs may differ in how much they have free, and a page id must be good on all.
fn least_of(one: pb::ShardInfo, other: pb::ShardInfo) -> pb::ShardInfo {
    pb::ShardInfo {
        device_pages: one.device_pages.min(other.device_pages),
        host_pages: one.host_pages.min(other.host_pages),
        max_total_tokens: one.max_total_tokens.min(other.max_total_tokens),
        deterministic: one.deterministic && other.deterministic,
        ..one
    }
}

fn log_capacity(info: &pb::ShardInfo) {
    tracing::info!(
        "Loaded in {}. Requests may have {} tokens. The pool has {} for adapters and KV",
        info.dtype,
        info.max_total_tokens,
        ByteSize(u64::from(info.device_pages) * info.page_bytes),
    );
}

fn log_speed(CostModel { step_seconds, floor_seconds, info, .. }: &CostModel, device: &pb::Device) {
    let weights = ByteSize(info.weight_bytes);
    let floor = match floor_seconds {
        Some(floor) => format!(
            "the floor for this model and card is {:.2} ms ({weights} of weights at {:.0} GB/s)",
            floor * 1e3,
            device.peak_bytes_per_second / 1e9
        ),
        None => format!("it reads {weights} of weights, and this device's floor is not known"),
    };
    let tokens = info.capacity_tokens();
    tracing::info!(
        "A one-token step takes {:.2} ms; {floor}. KV capacity: {tokens} tokens, or {:.1} requests of full length",
        step_seconds * 1e3,
        info.capacity_requests(),
    );
}
