//! What a server says about itself, and the floor (the memory-bandwidth roofline) that follows from it.

use std::collections::HashSet;

use anyhow::{Context, Result};
use serde::Serialize;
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
}

/// The least that a decode step can cost: it reads the weights, the KV and each distinct adapter once.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Floor {
    pub bytes: u64,
    pub over_base: f64,
    /// At the device's peak bandwidth, if that is known.
    pub ms: Option<f64>,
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
        })
    }

    pub fn floor(&self, decode: &Workload, adapter_bytes: u64) -> Option<Floor> {
        let mean_context = u64::from(decode.prompt_tokens + decode.new_tokens / 2);
        let base = self.weight_bytes? + u64::from(decode.requests) * mean_context * self.kv_bytes_per_token?;
        let bytes = base + adapter_bytes;
        let bandwidth = BANDWIDTHS.iter().find(|(name, _)| Some(*name) == self.device_name.as_deref());
        Some(Floor {
            bytes,
            over_base: bytes as f64 / base as f64,
            ms: bandwidth.map(|(_, gigabytes)| bytes as f64 / gigabytes / 1e6),
        })
    }
}

/// The bytes of the distinct adapters among `models`, if the server lists them all.
pub async fn adapter_bytes(endpoint: &Endpoint, models: &[&str]) -> Result<Option<u64>> {
    let listing = endpoint.get("/adapters").await?.unwrap_or_default();
    let Some(adapters) = listing["adapters"].as_array() else { return Ok(None) };
    let mut versions = HashSet::new();
    let bytes = models.iter().map(|&model| {
        let adapter = adapters.iter().find(|adapter| adapter["id"] == model)?;
        // Two names for the same content are one adapter in memory.
        if versions.insert(adapter["version"].as_str().unwrap_or(model)) { adapter["bytes"].as_u64() } else { Some(0) }
    });
    Ok(bytes.sum())
}
