//! What a server says about itself, and the floor (the memory-bandwidth roofline) that follows from it.

use std::collections::HashSet;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::http::Endpoint;
use crate::workload::Workload;

/// Peak memory bandwidth in GB/s, from NVIDIA's data sheets, by the name that the driver gives.
const BANDWIDTHS: [(&str, f64); 9] = [
    ("NVIDIA H200", 4800.0),
    ("NVIDIA H100 80GB HBM3", 3350.0),
    ("NVIDIA H100 PCIe", 2000.0),
    ("NVIDIA A100-SXM4-80GB", 2039.0),
    ("NVIDIA A100-SXM4-40GB", 1555.0),
    ("NVIDIA L40S", 864.0),
    ("NVIDIA A10", 600.0),
    ("NVIDIA L4", 300.0),
    ("Tesla T4", 320.0),
];

/// Only the model's name is known of every server; the rest comes from our `/info`.
#[derive(Clone, Debug, Serialize)]
pub struct Server {
    pub model: String,
    pub device_name: Option<String>,
    weight_bytes: Option<u64>,
    kv_bytes_per_token: Option<u64>,
    experts: Option<Experts>,
}

/// The server's `weight_bytes` counts the `top_k` of them that one token reads.
#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
struct Experts {
    count: u32,
    top_k: u32,
    bytes_each: u64,
}

impl Experts {
    /// The share of them that so many tokens read, if routing is even.
    fn share(self, tokens: f64) -> f64 {
        1.0 - (1.0 - f64::from(self.top_k) / f64::from(self.count)).powf(tokens)
    }
}

/// The least that a decode step can cost: it reads the weights, the KV and each distinct adapter once. Of a
/// mixture and of its adapters, it reads only the experts that its tokens choose.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Floor {
    pub bytes: u64,
    pub over_base: f64,
    /// At the device's peak bandwidth, if that is known.
    pub ms: Option<f64>,
}

/// An adapter, as `/adapters` lists it.
#[derive(Clone, Copy, Debug, Deserialize)]
pub struct AdapterSize {
    bytes: u64,
    /// The part that is read only for the experts that a step chooses.
    #[serde(default)]
    expert_bytes: u64,
}

impl Server {
    pub async fn discover(endpoint: &Endpoint, model: Option<String>) -> Result<Self> {
        let info = endpoint.get("/info").await?.unwrap_or_default();
        let text = |value: &Value| value.as_str().map(String::from);
        let model = match model {
            Some(model) => model,
            None => {
                let listed = endpoint.get("/v1/models").await?.unwrap_or_default();
                let base = listed["data"].as_array().and_then(|all| all.iter().find(|one| one["parent"].is_null()));
                base.and_then(|base| text(&base["id"])).or_else(|| text(&info["model_id"])).context(
                    "the server names no model at /v1/models or /info; wait until it is ready, \
                     check `--url` and `--api-key`, or name the base model with `--model`",
                )?
            }
        };
        Ok(Self {
            model,
            device_name: text(&info["device_name"]),
            weight_bytes: info["weight_bytes"].as_u64(),
            kv_bytes_per_token: info["kv_bytes_per_token"].as_u64(),
            experts: Experts::deserialize(&info["experts"]).ok(),
        })
    }

    pub fn floor(&self, decode: &Workload, adapters: &[AdapterSize]) -> Option<Floor> {
        let (requests, mut expert_bytes, mut adapter_share) = (f64::from(decode.requests), 0.0, 1.0);
        if let Some(experts) = self.experts {
            let read = f64::from(experts.count) * experts.share(requests);
            expert_bytes = (read - f64::from(experts.top_k)) * experts.bytes_each as f64;
            adapter_share = experts.share(requests / adapters.len().max(1) as f64);
        }
        let mean_context = u64::from(decode.prompt_tokens + decode.new_tokens / 2);
        let weights = self.weight_bytes? + expert_bytes.round() as u64;
        let base = weights + u64::from(decode.requests) * mean_context * self.kv_bytes_per_token?;
        let read = |adapter: &AdapterSize| adapter.bytes as f64 - adapter.expert_bytes as f64 * (1.0 - adapter_share);
        let bytes = base + adapters.iter().map(read).sum::<f64>().round() as u64;
        let bandwidth = BANDWIDTHS.iter().find(|(name, _)| Some(*name) == self.device_name.as_deref());
        Some(Floor {
            bytes,
            over_base: bytes as f64 / base as f64,
            ms: bandwidth.map(|(_, gigabytes)| bytes as f64 / gigabytes / 1e6),
        })
    }
}

/// The bytes of each distinct adapter among `models`, if the server lists them all.
pub async fn adapter_bytes(endpoint: &Endpoint, models: &[&str]) -> Result<Option<Vec<AdapterSize>>> {
    let listing = endpoint.get("/adapters").await?.unwrap_or_default();
    let Some(adapters) = listing["adapters"].as_array() else { return Ok(None) };
    let mut versions = HashSet::new();
    let bytes = models.iter().filter_map(|&model| {
        let Some(adapter) = adapters.iter().find(|adapter| adapter["id"] == model) else { return Some(None) };
        // Two names for the same content are one adapter in memory.
        versions.insert(adapter["version"].as_str().unwrap_or(model)).then(|| AdapterSize::deserialize(adapter).ok())
    });
    Ok(bytes.collect())
}
