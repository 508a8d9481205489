//! The flags that take effect. Their doc comments are `--help` and docs/flags.md.

use std::path::Path;
use std::time::Duration;

use clap::builder::{BoolishValueParser, NonEmptyStringValueParser as NonEmpty};
use clap::{ArgAction, Args};
use lorax_router::{LogprobsMode, OperatorAdapter, Secret, Settings};
use tracing::Level;

use super::access::Access;
use super::adapters::Adapters;
use super::base_model::BaseModel;
use super::chat::Chat;
use super::lengths::{self, Length};
use super::sharding::Sharding;
use super::task::Task;
use super::values;
use crate::config::{self, Config};
use crate::environment::Environment;
use crate::python::Python;

/// Serves one base model and any number of LoRA adapters over HTTP.
#[derive(Args)]
pub struct Flags {
    #[command(flatten, next_help_heading = "Model")]
    model: Model,
    #[command(flatten, next_help_heading = "Several GPUs")]
    sharding: Sharding,
    #[command(flatten, next_help_heading = "Adapters")]
    adapters: Adapters,
    #[command(flatten, next_help_heading = "Chat")]
    chat: Chat,
    #[command(flatten, next_help_heading = "Limits")]
    limits: Limits,
    #[command(flatten, next_help_heading = "Memory")]
    memory: Memory,
    #[command(flatten, next_help_heading = "Server")]
    server: Server,
    #[command(flatten, next_help_heading = "Access and updates")]
    access: Access,
}

#[derive(Args)]
struct Model {
    #[command(flatten)]
    base: BaseModel,
    /// The Hub token. Prefer the variable HF_TOKEN, since other users of this machine can read a command line
    #[arg(long, value_name = "TOKEN", num_args = 0..=1, default_missing_value = "")]
    hf_token: Option<String>,
    #[command(flatten)]
    task: Task,
    /// More names for the base model in requests
    #[arg(long, value_name = "NAME", num_args = 1.., value_parser = NonEmpty::new())]
    served_model_name: Vec<String>,
    /// Whether logprobs on `/v1` are of the model's logits, or of the distribution that was sampled [default: processed
    /// for a trainer's requests, else raw]
    #[arg(long, value_name = "MODE", value_parser = ["raw_logprobs", "processed_logprobs"])]
    logprobs_mode: Option<String>,
    /// With `vllm`, requests on `/v1` take no sampling defaults from generation_config.json
    #[arg(long, value_name = "SOURCE", default_value = "auto", value_parser = ["auto", "vllm"])]
    generation_config: String,
    /// Where the model runs. With `auto`, a GPU that is present but unusable stops the start
    #[arg(long, default_value = "auto", value_parser = ["auto", "cuda", "cpu"])]
    device: String,
    /// The type of weights and activations. `auto` is 16-bit on a GPU and float32 on a CPU; `half` is float16
    #[arg(long, default_value = "auto", value_parser = ["auto", "bfloat16", "float16", "half", "float32"])]
    dtype: String,
    /// `fp8` and `bitsandbytes-nf4` quantise a 16-bit checkpoint at the start. Quantised checkpoints need no flag, and
    /// for them it is only a check
    #[arg(long, visible_alias = "quantization", value_name = "METHOD", value_parser = values::quantisation)]
    quantize: Option<String>,
    /// The type of cached keys and values. `auto` is that of `--dtype`. `fp8` holds twice the tokens, less exactly
    #[arg(long, default_value = "auto", value_name = "TYPE", value_parser = ["auto", "fp8", "fp8_e4m3"])]
    kv_cache_dtype: String,
    /// Run without CUDA graphs: a quicker start, and slower steps
    #[arg(long, visible_alias = "enforce-eager")]
    eager: bool,
    /// Where the model, and public Hub adapters that flags name, are downloaded to [default: huggingface_hub's]
    #[arg(long, visible_alias = "download-dir", value_name = "DIR", value_parser = NonEmpty::new())]
    huggingface_hub_cache: Option<String>,
    /// A folder with config.json and safetensors weights, to load instead of downloading the model's own
    #[arg(long, value_name = "DIR", value_parser = NonEmpty::new())]
    weights_cache_override: Option<String>,
    /// A tokenizer_config.json whose chat template and special tokens replace the model's
    #[arg(long, value_name = "FILE", value_parser = NonEmpty::new())]
    tokenizer_config_path: Option<String>,
    /// Download the model and exit
    #[arg(long)]
    download_only: bool,
}

#[derive(Args)]
struct Limits {
    /// The most tokens in a request, prompt plus output [default: the model's context, as memory allows]
    #[arg(long, visible_alias = "max-model-len", value_name = "N", value_parser = lengths::at_least::<2>)]
    #[arg(allow_negative_numbers = true)]
    max_total_tokens: Option<Length>,
    /// The most tokens in a prompt [default: one less than --max-total-tokens]
    #[arg(long, value_name = "N", value_parser = lengths::at_least::<1>)]
    max_input_length: Option<Length>,
    /// The most requests in the server, running or waiting. Beyond it, whoever has more than an equal share gets a 429.
    /// Callers within their share can take the total to twice this
    #[arg(long, value_name = "N", default_value_t = 1024, value_parser = values::positive())]
    max_concurrent_requests: u32,
    /// The most requests running at once; the others wait [default: chosen for the device]
    #[arg(long, value_name = "N", value_parser = values::positive())]
    max_num_seqs: Option<u32>,
    /// An upper bound on the tokens in a step. Longer prompts take several steps [default: chosen for the device]
    #[arg(long, visible_alias = "max-num-batched-tokens", value_name = "N", value_parser = lengths::at_least::<1>)]
    #[arg(allow_negative_numbers = true)]
    max_batch_prefill_tokens: Option<Length>,
    /// An upper bound on the tokens of KV that running requests hold [default: the whole pool]
    #[arg(long, value_name = "N", value_parser = lengths::at_least::<2>)]
    max_batch_total_tokens: Option<Length>,
    /// The most tokens that are drafted for a request in a step, which never changes an answer. 0 turns speculation off
    #[arg(long, value_name = "N", default_value_t = 15)]
    speculative_tokens: u32,
    /// The most text in a list of prompts that must be tokenised to see if it fits
    #[arg(long, value_name = "SIZE", default_value = "1MiB", value_parser = values::size)]
    max_prompt_list_size: u64,
    /// The most `stop` strings in a request
    #[arg(long, value_name = "N", default_value_t = 64)]
    max_stop_sequences: u32,
    /// The most samples from which a request's `best_of` may choose
    #[arg(long, value_name = "N", default_value_t = 2, value_parser = clap::value_parser!(u32).range(1..=128))]
    max_best_of: u32,
}

#[derive(Args)]
struct Memory {
    /// The pool that holds KV and adapters, such as 512MiB or 4GB [default: what the GPU has left; 2GiB on a CPU]
    #[arg(long, value_name = "SIZE", value_parser = values::size)]
    pool_memory: Option<u64>,
    /// The share of the GPU's memory that the server may use
    #[arg(long, visible_alias = "gpu-memory-utilization", value_name = "FRACTION", value_parser = values::fraction)]
    #[arg(default_value = "1.0")]
    cuda_memory_fraction: f64,
    /// Host memory for adapters that are not in the pool [default: a quarter of the memory limit, up to 8GiB, or 1GiB
    /// on a CPU]
    #[arg(long, value_name = "SIZE", value_parser = values::size)]
    host_cache_size: Option<u64>,
    /// Disk space for packed adapters and for what requests download [default: a quarter of the free space]
    #[arg(long, value_name = "SIZE", value_parser = values::size)]
    disk_cache_size: Option<u64>,
    /// Where the disk cache is. Several servers may share it [default: lorax in XDG_CACHE_HOME or ~/.cache]
    #[arg(long, value_name = "DIR", value_parser = NonEmpty::new())]
    cache_dir: Option<String>,
    /// Reuse the KV of prompts that start alike and have the same adapter, and draft from its earlier outputs
    #[arg(long, value_name = "BOOL", action = ArgAction::Set, value_parser = BoolishValueParser::new())]
    #[arg(default_value = "true", num_args = 0..=1, default_missing_value = "true", hide_possible_values = true)]
    prefix_caching: bool,
    /// Fill freed pages with NaN, so that tests see a stale read
    #[arg(long, hide = true)]
    poison_freed_pages: bool,
}

#[derive(Args)]
struct Server {
    /// The address to listen on. 0.0.0.0 lets other machines reach the server
    #[arg(long, visible_alias = "host", value_name = "ADDRESS", default_value = "127.0.0.1")]
    hostname: String,
    /// The port to listen on; 0 picks a free one
    #[arg(long, short, default_value_t = 3000)]
    port: u16,
    /// Write logs as JSON lines
    #[arg(long)]
    json_output: bool,
    /// Send a trace of each request to this OpenTelemetry collector, over gRPC: `http://collector:4317`
    #[arg(long, value_name = "URL", value_parser = values::otlp_endpoint)]
    otlp_endpoint: Option<String>,
    /// Restart a shard or loader that has not answered for this long, beyond the time that its step may need
    #[arg(long, value_name = "SECONDS", default_value_t = 60, value_parser = values::positive())]
    hang_timeout: u32,
    /// Log the versions of Python, its packages and the GPU driver before starting
    #[arg(long, short)]
    env: bool,
    /// Stop when standard input closes, so that a program that starts the server cannot leave it behind
    #[arg(long, hide = true)]
    stop_with_stdin: bool,
    /// The prompt in the `curl` lines that are printed when the server is ready. `\n` is a line break
    #[arg(long, hide = true, default_value = "The capital of France is")]
    example_prompt: String,
}

impl Flags {
    /// Checks the flags against each other and fills in what depends on the environment.
    pub fn into_config(self, environment: &Environment, mut notices: Vec<String>) -> Result<Config, String> {
        let typed_token = self.model.hf_token.as_deref().map(str::trim).filter(|token| !token.is_empty());
        let hub_token = typed_token.map(Secret::new).or_else(|| environment.hub_token());
        let (id, revision) = self.model.base.id_and_revision()?;
        if revision.is_some() && Path::new(&id).is_dir() {
            notices.push("`--revision` has no effect: `--model-id` is a folder, which is served as it is".to_owned());
        }
        let router = self.router_settings(&id, hub_token.clone(), environment)?;
        let Self { model, sharding, adapters, limits, memory, server, access, .. } = self;
        let address = config::Address::new(server.hostname, server.port);
        let router = access.apply(router, &address, environment, &mut notices)?;
        if model.download_only && router.operator_adapters().next().is_some() {
            notices.push("`--download-only` fetches no adapters: they are fetched when the server starts".to_owned());
        }
        let shard_count = sharding.count(&model.device, environment)?;
        Ok(Config {
            address,
            model: config::Model {
                id,
                revision,
                source: model.base.source(),
                hub_cache: model.huggingface_hub_cache,
                hub_token,
                weights_override: model.weights_cache_override,
                embeds: model.task.embeds(&mut notices),
            },
            shard: config::Shard {
                device: model.device,
                dtype: values::dtype(&model.dtype),
                max_total_tokens: limits.max_total_tokens.flatten(),
                max_step_tokens: limits.max_batch_prefill_tokens.flatten(),
                max_running_requests: limits.max_num_seqs,
                pool_bytes: memory.pool_memory,
                host_cache_bytes: memory.host_cache_size,
                cuda_memory_fraction: memory.cuda_memory_fraction,
                eager: model.eager || (shard_count > 1 && sharding.uses_gloo()),
                quantisation: model.quantize,
                fp8_kv: model.kv_cache_dtype != "auto",
                count: shard_count,
                gloo: sharding.uses_gloo(),
            },
            loader: config::Loader {
                cache_dir: memory.cache_dir.map_or_else(|| default_cache_dir(environment), Ok)?,
                disk_cache_bytes: memory.disk_cache_size,
                adapter_roots: adapters.adapter_root,
            },
            router,
            python: Python::find(environment),
            log: config::Log { level: log_level(environment, &mut notices), json: server.json_output },
            hang_timeout: Duration::from_secs(server.hang_timeout.into()),
            download_only: model.download_only,
            stop_with_stdin: server.stop_with_stdin,
            describe_environment: server.env,
            example_prompt: server.example_prompt.replace(r"\n", "\n"),
            notices,
        })
    }

    fn router_settings(
        &self,
        model_id: &str,
        hub_token: Option<Secret>,
        environment: &Environment,
    ) -> Result<Settings, String> {
        let Self { model, adapters, limits, memory, .. } = self;
        if let Some((input, total)) = limits.max_input_length.flatten().zip(limits.max_total_tokens.flatten())
            && input >= total
        {
            return Err(format!(
                "`--max-input-length` ({input}) leaves no room for output; keep it below `--max-total-tokens` ({total})"
            ));
        }
        let preloaded_adapters = adapters.preloaded()?;
        let settings = Settings {
            served_model_names: model.served_model_name.clone(),
            tokenizer_config_path: model.tokenizer_config_path.as_ref().map(Into::into),
            follows_generation_config: model.generation_config == "auto",
            logprobs_mode: model.logprobs_mode.as_deref().map(|mode| match mode {
                "raw_logprobs" => LogprobsMode::Raw,
                _ => LogprobsMode::Processed,
            }),
            max_concurrent_requests: limits.max_concurrent_requests as usize,
            max_input_length: limits.max_input_length.flatten(),
            max_prompt_list_bytes: limits.max_prompt_list_size,
            max_stop_sequences: limits.max_stop_sequences as usize,
            max_best_of: limits.max_best_of as usize,
            max_kv_tokens: limits.max_batch_total_tokens.flatten(),
            prefix_caching: memory.prefix_caching,
            speculative_tokens: limits.speculative_tokens,
            otlp_endpoint: self.server.otlp_endpoint.clone(),
            poison_freed_pages: memory.poison_freed_pages,
            default_adapter: adapters.default_among(&preloaded_adapters),
            preloaded_adapters,
            default_adapter_source: adapters.source_for_requests(),
            allowed_adapter_sources: adapters.allowed_sources(environment)?,
            cache_dir: memory.cache_dir.clone().or_else(|| default_cache_dir(environment).ok()).map(Into::into),
            hub_token,
            lend_hub_token: environment.is_true("LORAX_USE_GLOBAL_HF_TOKEN"),
            ..Settings::new(model_id)
        };
        // On `/v1` the base model would answer in the adapter's place.
        let clash = settings.operator_adapters().find(|adapter| settings.names_base_model(&adapter.name));
        if let Some(OperatorAdapter { name, .. }) = clash {
            return Err(format!(
                "`{name}` names both an adapter and the base model; change `--served-model-name`, or give the \
                 adapter another name with `--lora-modules`"
            ));
        }
        self.chat.apply(settings)
    }
}

pub fn default_cache_dir(environment: &Environment) -> Result<String, String> {
    environment
        .own_folder("XDG_CACHE_HOME", ".cache")
        .and_then(|folder| folder.into_os_string().into_string().ok())
        .ok_or_else(|| "there is no home folder to keep the disk cache in; set `--cache-dir`".to_owned())
}

/// Other programs read LOG_LEVEL too, so a value that we do not know is no reason to refuse.
fn log_level(environment: &Environment, notices: &mut Vec<String>) -> Level {
    let Some(value) = environment.text("LOG_LEVEL") else { return Level::INFO };
    value.to_lowercase().replace("warning", "warn").parse().unwrap_or_else(|_| {
        notices.push("LOG_LEVEL is ignored: it should be error, warn, info, debug or trace".to_owned());
        Level::INFO
    })
}
