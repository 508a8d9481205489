//! What the operator asked for, checked and typed. Only `flags` builds it.

use std::net::ToSocketAddrs;
use std::time::Duration;

use lorax_router::{Secret, Settings, pb};
use tracing::Level;

use crate::python::Python;

#[derive(Debug)]
pub struct Config {
    pub address: Address,
    pub model: Model,
    pub shard: Shard,
    pub loader: Loader,
    pub router: Settings,
    pub python: Python,
    pub log: Log,
    /// How long a child may owe an answer before it is restarted.
    pub hang_timeout: Duration,
    pub download_only: bool,
    pub stop_with_stdin: bool,
    pub describe_environment: bool,
    pub example_prompt: String,
    /// One line for each setting that was given and has no effect.
    pub notices: Vec<String>,
}

#[derive(Debug)]
pub struct Address {
    pub hostname: String,
    pub port: u16,
    /// Whether only this machine can reach it.
    pub is_loopback: bool,
}

impl Address {
    pub fn new(hostname: String, port: u16) -> Self {
        let addresses = (hostname.trim_matches(['[', ']']), port).to_socket_addrs();
        let is_loopback = addresses.is_ok_and(|mut all| all.all(|it| it.ip().to_canonical().is_loopback()));
        Self { hostname, port, is_loopback }
    }
}

#[derive(Debug)]
pub struct Model {
    pub id: String,
    pub revision: Option<String>,
    pub source: String,
    pub hub_cache: Option<String>,
    pub hub_token: Option<Secret>,
    pub weights_override: Option<String>,
    /// Whether it must embed, whatever it was made for.
    pub embeds: bool,
}

#[derive(Debug)]
pub struct Shard {
    pub device: String,
    pub dtype: Option<String>,
    pub max_total_tokens: Option<u32>,
    pub max_step_tokens: Option<u32>,
    pub max_running_requests: Option<u32>,
    pub pool_bytes: Option<u64>,
    pub host_cache_bytes: Option<u64>,
    pub cuda_memory_fraction: f64,
    pub eager: bool,
    pub quantisation: Option<String>,
    pub fp8_kv: bool,
    pub count: u32,
    pub gloo: bool,
}

#[derive(Debug)]
pub struct Loader {
    pub cache_dir: String,
    pub disk_cache_bytes: Option<u64>,
    pub adapter_roots: Vec<String>,
}

#[derive(Clone, Copy, Debug)]
pub struct Log {
    pub level: Level,
    pub json: bool,
}

impl Default for Log {
    fn default() -> Self {
        Self { level: Level::INFO, json: false }
    }
}

impl Config {
    pub fn probe_request(&self, place: &pb::Placement) -> pb::ProbeRequest {
        pb::ProbeRequest { device: self.shard.device.clone(), placement: Some(place.clone()) }
    }

    /// `probed` is the first shard's place and device, unless the model is only to be downloaded.
    pub fn fetch_model_request(&self, probed: Option<(&pb::Placement, &pb::Device)>) -> pb::FetchModelRequest {
        let model = &self.model;
        pb::FetchModelRequest {
            model_id: model.id.clone(),
            revision: model.revision.clone(),
            source: model.source.clone(),
            hub_cache: model.hub_cache.clone(),
            token: model.hub_token.as_ref().map(|token| token.expose().to_owned()),
            weights_override: model.weights_override.clone(),
            embeds: model.embeds,
            start: probed.map(|(place, _)| self.start_request(&pb::FetchedModel::default(), place)),
            device: probed.map(|(_, device)| device.clone()),
        }
    }

    pub fn start_request(&self, model: &pb::FetchedModel, place: &pb::Placement) -> pb::StartRequest {
        let shard = &self.shard;
        pb::StartRequest {
            fp8_kv: shard.fp8_kv,
            model_path: self.model.weights_override.as_ref().unwrap_or(&model.path).clone(),
            dtype: shard.dtype.clone(),
            max_total_tokens: shard.max_total_tokens,
            max_step_tokens: shard.max_step_tokens,
            max_running_requests: shard.max_running_requests,
            pool_bytes: shard.pool_bytes,
            host_cache_bytes: shard.host_cache_bytes,
            cuda_memory_fraction: shard.cuda_memory_fraction,
            eager: shard.eager,
            placement: Some(place.clone()),
            quantisation: shard.quantisation.clone(),
        }
    }

    pub fn configure_request(&self, model: &pb::FetchedModel, info: &pb::ShardInfo) -> pb::ConfigureRequest {
        pb::ConfigureRequest {
            model_path: model.path.clone(),
            tokenizer_json: model.tokenizer.as_ref().map(|built| built.json.clone()).unwrap_or_default(),
            weights_path: self.model.weights_override.clone(),
            dtype: info.dtype.clone(),
            shards: self.shard.count,
            quantisation: self.shard.quantisation.clone(),
            cache_dir: self.loader.cache_dir.clone(),
            disk_cache_bytes: self.loader.disk_cache_bytes,
            adapter_roots: self.loader.adapter_roots.clone(),
            named_roots_only: !self.address.is_loopback,
            state_dir: self.router.state_dir.as_ref().map(|folder| folder.display().to_string()),
            hub_cache: self.model.hub_cache.clone(),
            embeds: self.model.embeds,
        }
    }
}
