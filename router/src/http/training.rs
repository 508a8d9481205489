//! vLLM's routes by which a trainer inspects and controls the server.

use std::sync::Arc;

use axum::Json;
use axum::body::to_bytes;
use axum::extract::{Request, State};
use axum::http::{Method, Uri};
use axum::response::{IntoResponse, Response};
use axum::routing::any;
use lorax_scheduler::Pause;
use schemars::JsonSchema;
use serde::Serialize;
use tokio::time::timeout;

use super::access;
use super::failure::Api;
use super::schema::openapi::{Operation, Routes};
use super::transport::body;
use crate::error::{Error, Quoted, Result};
use crate::http::App;
use crate::pipeline::Service;
use crate::settings::LogprobsMode;

const EMPTY_BODY_BYTES: usize = 1024;
/// Those by which TRL sends merged weights over NCCL.
const WEIGHT_TRANSFER: [&str; 5] = [
    "/get_world_size",
    "/init_weight_transfer_engine",
    "/start_weight_update",
    "/update_weights",
    "/finish_weight_update",
];

pub fn routes(routes: &mut Routes) {
    let about = Operation::new("version", "This server's version").answers::<Version>();
    routes.add(Method::GET, "/version", async || Json(Version { version: env!("CARGO_PKG_VERSION") }), about);
    let about = Operation::new("server_info", "The settings that trainers check, under vLLM's names");
    routes.add(Method::GET, "/server_info", server_info, about.answers::<ServerInfo>());
    let about = Operation::new("pause", "Stop generating. The query takes `mode` and `clear_cache`");
    routes.add(Method::POST, "/pause", pause, about.answers::<Status>());
    routes.add(Method::POST, "/resume", resume, Operation::new("resume", "End a pause").answers::<Status>());
    let about = Operation::new("is_paused", "Whether the server is paused").answers::<IsPaused>();
    routes.add(Method::GET, "/is_paused", is_paused, about);
    let about = Operation::new("reset_prefix_cache", "Empty the prefix cache").answers::<Success>();
    routes.add(Method::POST, "/reset_prefix_cache", reset_prefix_cache, about);
    for path in WEIGHT_TRANSFER {
        routes.add_undescribed(path, any(refuse_weights));
    }
}

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "ServerVersion")]
struct Version {
    version: &'static str,
}

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "PauseStatus")]
struct Status {
    /// `paused` or `resumed`.
    status: &'static str,
}

#[derive(Serialize, JsonSchema)]
struct IsPaused {
    is_paused: bool,
}

#[derive(Serialize, JsonSchema)]
struct Success {
    success: bool,
}

#[derive(Serialize, JsonSchema)]
struct ServerInfo {
    vllm_config: VllmConfig,
}

#[derive(Serialize, JsonSchema)]
struct VllmConfig {
    model_config: ModelConfig,
    lora_config: LoraConfig,
    parallel_config: ParallelConfig,
    /// Null, since the base model's weights cannot be replaced.
    weight_transfer_config: (),
}

#[derive(Serialize, JsonSchema)]
struct ModelConfig {
    model: String,
    dtype: String,
    max_model_len: u32,
    /// What a trainer's requests get, such as those with `return_tokens_as_token_ids` or on `/inference/v1/generate`.
    logprobs_mode: LogprobsMode,
    /// What other requests on `/v1` get.
    plain_logprobs_mode: LogprobsMode,
    /// False: the tokens that a filter kept are not reported.
    return_sampling_mask: bool,
}

#[derive(Serialize, JsonSchema)]
struct LoraConfig {
    /// The most that the kernels take. An adapter must also fit the pool.
    max_lora_rank: u32,
    /// The most that the pool could hold at once. Any number may be loaded.
    max_loras: u32,
}

#[derive(Serialize, JsonSchema)]
struct ParallelConfig {
    tensor_parallel_size: usize,
    pipeline_parallel_size: usize,
    data_parallel_size: usize,
}

async fn server_info(State(app): State<Arc<App>>) -> Response {
    let describe = |service: Arc<Service>| {
        let (settings, shard) = (&service.settings, &service.shard);
        let vllm_config = VllmConfig {
            model_config: ModelConfig {
                model: settings.model_id.clone(),
                dtype: format!("torch.{}", shard.dtype),
                max_model_len: shard.max_total_tokens,
                logprobs_mode: settings.default_logprobs_mode(true),
                plain_logprobs_mode: settings.default_logprobs_mode(false),
                return_sampling_mask: false,
            },
            lora_config: LoraConfig { max_lora_rank: shard.max_adapter_rank, max_loras: shard.device_pages },
            parallel_config: ParallelConfig {
                tensor_parallel_size: service.engine.shard_count,
                pipeline_parallel_size: 1,
                data_parallel_size: 1,
            },
            weight_transfer_config: (),
        };
        ServerInfo { vllm_config }
    };
    respond(app.service().map(describe))
}

async fn pause(State(app): State<Arc<App>>, request: Request) -> Response {
    let query = request.uri().query().unwrap_or_default().to_owned();
    let paused = async {
        let engine = &controlled(&app, request).await?.engine;
        let (mode, clears_cache) = parse_pause(&query)?;
        tracing::info!("generation is paused until `/resume` is called");
        if !engine.pause(mode).await? {
            return Err(Error::invalid("`/resume` was called before the pause took effect; pause again"));
        }
        if clears_cache {
            engine.reset_prefix_cache();
        }
        Ok(Status { status: "paused" })
    };
    respond(paused.await)
}

/// The mode, and whether to empty the prefix cache. The defaults are vLLM's.
fn parse_pause(query: &str) -> Result<(Pause, bool)> {
    let (mut mode, mut waits, mut clears_cache) = (None, false, true);
    for pair in query.split('&').filter(|pair| !pair.is_empty()) {
        match pair.to_ascii_lowercase().split_once('=') {
            Some(("mode", "keep")) => mode = Some(Pause::Keep),
            Some(("mode", "wait")) => mode = Some(Pause::Wait),
            Some(("mode", "abort")) => mode = Some(Pause::Abort),
            Some(("clear_cache", value @ ("true" | "false"))) => clears_cache = value == "true",
            Some(("wait_for_inflight_requests", value @ ("true" | "false"))) => waits = value == "true",
            _ => {
                return Err(Error::invalid(format!(
                    "`/pause` does not take {}; give `mode` as `keep`, `wait` or `abort`, and `clear_cache` as \
                     `true` or `false`",
                    Quoted(pair)
                )));
            }
        }
    }
    Ok((mode.unwrap_or(if waits { Pause::Wait } else { Pause::Abort }), clears_cache))
}

async fn resume(State(app): State<Arc<App>>, request: Request) -> Response {
    respond(controlled(&app, request).await.map(|service| {
        tracing::info!("generation is resumed");
        service.engine.resume();
        Status { status: "resumed" }
    }))
}

async fn is_paused(State(app): State<Arc<App>>) -> Response {
    respond(async { Ok(IsPaused { is_paused: app.service()?.engine.is_paused().await? }) }.await)
}

async fn reset_prefix_cache(State(app): State<Arc<App>>, request: Request) -> Response {
    respond(controlled(&app, request).await.map(|service| {
        service.engine.reset_prefix_cache();
        Success { success: true }
    }))
}

/// The service, if the caller may act on the whole of it.
///
/// A setting in the body is refused. If it were lost, a pause that was meant to keep requests would abort them.
async fn controlled(app: &App, request: Request) -> Result<Arc<Service>> {
    let (head, body) = request.into_parts();
    let body = timeout(app.settings.client_timeout, to_bytes(body, EMPTY_BODY_BYTES)).await;
    access::check_may_control(&app.settings, &access::caller(&head.extensions), &head.headers)?;
    if !matches!(body, Ok(Ok(bytes)) if matches!(bytes.trim_ascii(), b"" | b"{}" | b"null")) {
        return Err(Error::invalid(format!(
            "`{}` takes no body; send none, and put any settings in the query, as in `/pause?mode=keep`",
            head.uri.path()
        )));
    }
    app.ready()
}

async fn refuse_weights(uri: Uri, request: Request) -> Response {
    body::discard(request.into_body().into_data_stream());
    Api::OpenAi.respond(&Error::invalid(format!(
        "`{}` is for sending merged weights over NCCL, which this server does not take; train a LoRA adapter that the \
         trainer syncs by path (in TRL, one without DoRA, saved modules, or LoRA on experts or the head), or push any \
         adapter with `PUT /adapters/NAME`",
        uri.path()
    )))
}

fn respond(outcome: Result<impl Serialize>) -> Response {
    outcome.map_or_else(|error| Api::OpenAi.respond(&error), |body| Json(body).into_response())
}
