//! What the operator chose, parsed once by the launcher.

mod cors;
mod keys;
mod keys_file;

use std::fmt;
use std::path::PathBuf;
use std::str::FromStr;
use std::time::Duration;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

pub use self::cors::{Cors, CorsFlags};
pub use self::keys::{KeyFlags, Keys};

/// The id that asks for the base model, even when there is a default adapter.
pub const BASE_MODEL: &str = "__base_model__";

/// Above the minute for which most proxies keep an idle connection, since a request that meets our closing it fails.
const CLIENT_TIMEOUT: Duration = Duration::from_secs(75);

#[derive(Clone, Debug)]
pub struct Settings {
    /// The base model as the operator named it.
    pub model_id: String,
    /// More names for the base model on `/v1`.
    pub served_model_names: Vec<String>,
    /// A tokenizer_config.json whose chat template and special tokens replace the base model's.
    pub tokenizer_config_path: Option<PathBuf>,
    /// The text of a chat template that replaces both of those.
    pub chat_template: Option<String>,
    /// For the template's variables that a request leaves out.
    pub chat_template_kwargs: serde_json::Map<String, serde_json::Value>,
    /// For a template that shows no known format of calls.
    pub call_format: Option<crate::tools::CallFormat>,

    /// For requests that set none, outside LoRAX's routes. `None`: see `default_logprobs_mode`.
    pub logprobs_mode: Option<LogprobsMode>,
    /// Whether requests on `/v1` take their sampling defaults from `generation_config.json`.
    pub follows_generation_config: bool,

    /// Requests in the server at once, running or waiting. Beyond it, the longest queue gets a 429.
    pub max_concurrent_requests: usize,
    /// The memory that large requests and unread answers may hold. `None`: 1 GiB, or less under a memory limit.
    pub request_memory_bytes: Option<usize>,
    /// The longest prompt. `None`: one token short of the shard's `max_total_tokens`.
    pub max_input_length: Option<u32>,
    /// The text in a list that only tokenising shows to be within the limits.
    pub max_prompt_list_bytes: u64,
    pub max_stop_sequences: usize,
    pub max_best_of: usize,
    /// How long a connection may go without a request's head, how long a JSON body may take after that, and how
    /// long a client may leave its answer unread.
    pub client_timeout: Duration,
    /// An upper bound on the tokens of KV that requests hold. `None`: the whole pool.
    pub max_kv_tokens: Option<u32>,
    pub prefix_caching: bool,
    /// The most tokens that are drafted for a request in a step.
    pub speculative_tokens: u32,
    /// Has the shard fill freed pages with NaN, so that tests see a stale read.
    pub poison_freed_pages: bool,

    /// Serves requests that name no adapter. It is checked before the server is ready.
    pub default_adapter: Option<OperatorAdapter>,
    /// Checked before the server is ready. Requests may then use their names.
    pub preloaded_adapters: Vec<OperatorAdapter>,
    /// The source of a request's adapter when it gives none. `None`: told from the id's form.
    pub default_adapter_source: Option<AdapterSource>,
    /// Where a request may have an adapter fetched from, beyond those that are stored or in flags. `None`: anywhere.
    pub allowed_adapter_sources: Option<Vec<AdapterSource>>,
    /// The operator's Hub token, for the adapters that the operator named.
    pub hub_token: Option<Secret>,
    /// Lends `hub_token` to requests that bring no token.
    pub lend_hub_token: bool,

    pub keys: Keys,
    pub cors: Cors,
    /// The names, in lower case, that a request without a key may give as `Host`, besides `localhost` and addresses.
    /// `None`: any.
    pub allowed_hosts: Option<Vec<String>>,
    /// Holds pushed and loaded adapters. It is only read, unless updates are allowed.
    pub state_dir: Option<PathBuf>,
    /// The disk cache's folder, where the stored names are noted in case the state directory is lost.
    pub cache_dir: Option<PathBuf>,
    pub allow_adapter_updates: bool,
    pub max_upload_bytes: u64,

    /// The gRPC address of an OpenTelemetry collector.
    pub otlp_endpoint: Option<String>,
}

impl Settings {
    /// The defaults, for this base model.
    pub fn new(model_id: impl Into<String>) -> Self {
        Self {
            model_id: model_id.into(),
            served_model_names: Vec::new(),
            tokenizer_config_path: None,
            chat_template: None,
            chat_template_kwargs: serde_json::Map::new(),
            call_format: None,
            logprobs_mode: None,
            follows_generation_config: true,
            max_concurrent_requests: 1024,
            request_memory_bytes: None,
            max_input_length: None,
            max_prompt_list_bytes: 1 << 20,
            max_stop_sequences: 64,
            max_best_of: 2,
            client_timeout: CLIENT_TIMEOUT,
            max_kv_tokens: None,
            prefix_caching: true,
            speculative_tokens: 15,
            poison_freed_pages: false,
            default_adapter: None,
            preloaded_adapters: Vec::new(),
            default_adapter_source: None,
            allowed_adapter_sources: None,
            hub_token: None,
            lend_hub_token: false,
            keys: Keys::default(),
            cors: Cors::default(),
            allowed_hosts: Some(Vec::new()),
            state_dir: None,
            cache_dir: None,
            allow_adapter_updates: false,
            max_upload_bytes: 16 << 30,
            otlp_endpoint: None,
        }
    }

    /// Those that flags name.
    pub fn operator_adapters(&self) -> impl Iterator<Item = &OperatorAdapter> {
        self.default_adapter.iter().chain(&self.preloaded_adapters)
    }

    /// A trainer divides its own probabilities by the sampler's, so raw logprobs would bias it at any temperature but 1.
    pub fn default_logprobs_mode(&self, is_rollout: bool) -> LogprobsMode {
        self.logprobs_mode.unwrap_or(if is_rollout { LogprobsMode::Processed } else { LogprobsMode::Raw })
    }

    /// Whether `model` on `/v1` means the base model.
    pub fn names_base_model(&self, name: &str) -> bool {
        name == BASE_MODEL || name == self.model_id || self.served_model_names.iter().any(|served| served == name)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize, JsonSchema)]
pub enum LogprobsMode {
    // Of the logits as the model gave them.
    #[serde(rename = "raw_logprobs")]
    Raw,
    // Of the distribution that the token was drawn from.
    #[serde(rename = "processed_logprobs")]
    Processed,
}

/// An adapter named in a flag, to which the adapter roots do not apply.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct OperatorAdapter {
    /// What requests call it: the id itself, unless the flag gave a name.
    pub name: String,
    pub id: String,
    /// `None`: told from the id's form.
    pub source: Option<AdapterSource>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum AdapterSource {
    Hub,
    Local,
    S3,
    Gcs,
    Pbase,
}

impl AdapterSource {
    const ALL: [Self; 5] = [Self::Hub, Self::Local, Self::S3, Self::Gcs, Self::Pbase];

    /// The source that an id's form suggests.
    pub fn of(id: &str) -> Self {
        if id.starts_with("s3://") {
            Self::S3
        } else if id.starts_with("gs://") {
            Self::Gcs
        } else if id.starts_with(['/', '.']) {
            Self::Local
        } else {
            Self::Hub
        }
    }

    pub fn as_str(self) -> &'static str {
        match self {
            Self::Hub => "hub",
            Self::Local => "local",
            Self::S3 => "s3",
            Self::Gcs => "gcs",
            Self::Pbase => "pbase",
        }
    }
}

impl FromStr for AdapterSource {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        Self::ALL
            .into_iter()
            .find(|source| source.as_str().eq_ignore_ascii_case(name))
            .ok_or_else(|| "unknown adapter source; use `hub`, `local`, `s3` or `gcs`".to_owned())
    }
}

/// A token, which `Debug` does not show.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Secret(String);

impl Secret {
    pub fn new(value: impl Into<String>) -> Self {
        Self(value.into())
    }

    /// `None` for text that is empty or cannot be sent in a header.
    pub fn key(text: &str) -> Option<Self> {
        // A key that was put in a Secret with `echo` ends in a newline.
        let key = text.trim();
        (!key.is_empty() && key.bytes().all(|byte| byte == b' ' || byte.is_ascii_graphic())).then(|| Self::new(key))
    }

    pub fn expose(&self) -> &str {
        &self.0
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Secret(..)")
    }
}
