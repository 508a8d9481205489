//! `/info`.

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use schemars::JsonSchema;
use serde::Serialize;

use crate::error::Result;
use crate::http::App;

#[derive(Serialize, JsonSchema)]
pub struct Info {
    model_id: String,
    model_sha: Option<String>,
    model_dtype: String,
    model_device_type: String,
    model_pipeline_tag: Option<String>,
    max_concurrent_requests: usize,
    max_best_of: usize,
    max_stop_sequences: usize,
    max_input_length: u32,
    max_total_tokens: u32,
    /// The tokens of KV that running requests may hold together.
    max_batch_total_tokens: u64,
    validation_workers: usize,
    /// With the next two, LoRAX's way to say that a prompt never waits for running requests.
    waiting_served_ratio: f64,
    max_waiting_tokens: u32,
    eager_prefill: bool,
    version: &'static str,
    sha: (),
    docker_label: (),
    request_logger_url: (),
    /// Whether an answer is bit-identical under any load.
    deterministic: bool,
    /// Whether the base model has one. An adapter may bring its own.
    has_chat_template: bool,
    device_name: String,
    /// The pool that KV and adapters share.
    pool_bytes: u64,
    page_bytes: u64,
    /// What a step of one token reads of the base model.
    weight_bytes: u64,
    kv_bytes_per_token: u64,
    /// Null for a dense model.
    experts: Option<Experts>,
}

#[derive(Serialize, JsonSchema)]
struct Experts {
    /// In a layer.
    count: u32,
    /// How many a token chooses.
    top_k: u32,
    /// Of one expert in every layer.
    bytes_each: u64,
}

pub async fn info(State(app): State<Arc<App>>) -> Result<Json<Info>> {
    let service = app.service()?;
    let (settings, shard) = (&service.settings, &service.shard);
    let pool_tokens = shard.capacity_tokens();
    Ok(Json(Info {
        model_id: settings.model_id.clone(),
        model_sha: service.model.sha.clone(),
        model_dtype: format!("torch.{}", shard.dtype),
        model_device_type: service.device.kind.clone(),
        model_pipeline_tag: service.model.pipeline_tag.clone(),
        max_concurrent_requests: settings.max_concurrent_requests,
        max_best_of: settings.max_best_of,
        max_stop_sequences: settings.max_stop_sequences,
        max_input_length: service.max_input_length,
        max_total_tokens: shard.max_total_tokens,
        max_batch_total_tokens: settings.max_kv_tokens.map_or(pool_tokens, |cap| pool_tokens.min(cap.into())),
        validation_workers: app.workers.count(),
        waiting_served_ratio: 0.0,
        max_waiting_tokens: 0,
        eager_prefill: true,
        version: env!("CARGO_PKG_VERSION"),
        sha: (),
        docker_label: (),
        request_logger_url: (),
        deterministic: shard.deterministic,
        has_chat_template: service.texts.of_base().has_chat_template(),
        device_name: service.device.name.clone(),
        pool_bytes: u64::from(shard.device_pages) * shard.page_bytes,
        page_bytes: shard.page_bytes,
        weight_bytes: shard.weight_bytes,
        kv_bytes_per_token: shard.kv_bytes_per_token(),
        experts: shard.experts.map(|it| Experts { count: it.count, top_k: it.top_k, bytes_each: it.bytes_each }),
    }))
}
