//! A router on a loopback port, with its fakes and a model folder.

mod client;
mod loader;
mod shard;

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use lorax_router::{
    AttachError, Backend, CostModel, Server, Settings, connect_loader, connect_shard, pb, prepare_state_dir,
};
use serde_json::{Map, Value, json};
use tempfile::TempDir;
use tokio::net::{TcpListener, UnixListener};
use tokio::task::JoinHandle;
use tokio_stream::wrappers::UnixListenerStream;
use tonic::transport::Server as Grpc;

pub use self::client::{Events, Reply};
use self::loader::FakeLoader;
pub use self::shard::Gate;
use self::shard::{BLOCK_TOKENS, FakeShard};

/// Ids below these are bytes.
pub const BOS: u32 = 256;
pub const EOS: u32 = 257;
/// In the model's padded vocabulary, and not in the tokenizer's.
pub const UNSPELT: u32 = 299;
/// Only ever reached by a test that is failing.
const PATIENCE: Duration = Duration::from_secs(60);

pub struct Harness {
    pub server: Server,
    pub address: SocketAddr,
    pub folder: TempDir,
    pub shard: FakeShard,
    pub loader: FakeLoader,
    pub info: pb::ShardInfo,
    /// The default was never timed, so nothing is drafted.
    pub cost_model: CostModel,
    pub pipeline_tag: Option<String>,
    pub client: reqwest::Client,
}

impl Harness {
    pub async fn ready() -> Self {
        Self::with(|_, _| {}).await
    }

    pub async fn with(adjust: impl FnOnce(&mut Settings, &mut pb::ShardInfo)) -> Self {
        let mut harness = Self::unattached(adjust).await;
        harness.attach().await.unwrap();
        harness
    }

    pub async fn unattached(adjust: impl FnOnce(&mut Settings, &mut pb::ShardInfo)) -> Self {
        // Tests that write a request by hand give any `Host`.
        let mut settings = Settings { allowed_hosts: None, ..Settings::new("org/base") };
        let mut info = pb::ShardInfo {
            dtype: "float32".to_owned(),
            vocab_size: UNSPELT + 1,
            max_total_tokens: 256,
            block_tokens: BLOCK_TOKENS,
            cache_groups: vec![pb::CacheGroup { pages: 1, ..Default::default() }],
            chunk_grid: 1,
            page_bytes: 1 << 20,
            device_pages: 256,
            host_pages: 16,
            slots: 16,
            max_step_tokens: 128,
            max_step_tokens_while_streaming: 64,
            double_cost_position: u32::MAX,
            replay_double_cost_position: u32::MAX,
            max_step_generated_tokens: 32,
            deterministic: true,
            weight_bytes: 5000,
            ..Default::default()
        };
        adjust(&mut settings, &mut info);
        prepare_state_dir(&settings).unwrap();
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let folder = tempfile::Builder::new().prefix("lorax é ").tempdir().unwrap();
        let harness = Self {
            address: listener.local_addr().unwrap(),
            server: Server::start(listener, settings),
            shard: FakeShard::new(),
            loader: FakeLoader::new(folder.path().to_owned()),
            client: reqwest::Client::builder().no_proxy().timeout(PATIENCE).build().unwrap(),
            folder,
            info,
            cost_model: CostModel::default(),
            pipeline_tag: None,
        };
        harness.write("tokenizer.json", &byte_tokenizer().to_string());
        harness.write("generation_config.json", &json!({"eos_token_id": [EOS]}).to_string());
        harness
    }

    /// Starts a new shard each time.
    pub async fn attach(&mut self) -> Result<(), AttachError> {
        let listen = |name: &str| {
            let path = self.folder.path().join(name);
            let _ = std::fs::remove_file(&path);
            (UnixListenerStream::new(UnixListener::bind(&path).unwrap()), path)
        };
        let (shard_calls, shard_socket) = listen("shard.sock");
        let (loader_calls, loader_socket) = listen("loader.sock");
        self.shard = FakeShard::new();
        let shard = pb::shard_server::ShardServer::new(self.shard.clone());
        let loader = pb::loader_server::LoaderServer::new(self.loader.clone());
        tokio::spawn(Grpc::builder().serve_with_incoming(shard, shard_calls));
        tokio::spawn(Grpc::builder().serve_with_incoming(loader, loader_calls));
        let backend = Backend {
            model: pb::FetchedModel {
                path: self.folder.path().display().to_string(),
                pipeline_tag: self.pipeline_tag.clone(),
                ..Default::default()
            },
            device: pb::Device { kind: "cpu".to_owned(), name: "Fake".to_owned(), ..Default::default() },
            info: self.info.clone(),
            cost_model: self.cost_model.clone(),
            shards: vec![connect_shard(&shard_socket).await.unwrap()],
            loader: connect_loader(&loader_socket).await.unwrap(),
        };
        self.server.attach(backend).await
    }

    /// Replaces the file as a whole, and returns its path.
    pub fn write(&self, name: &str, content: &str) -> String {
        let (draft, path) = (self.folder.path().join("draft"), self.folder.path().join(name));
        std::fs::write(&draft, content).unwrap();
        std::fs::rename(&draft, &path).unwrap();
        path.display().to_string()
    }

    pub fn url(&self, path: &str) -> String {
        format!("http://{}{path}", self.address)
    }

    pub async fn get(&self, path: &str) -> reqwest::Response {
        self.client.get(self.url(path)).send().await.unwrap()
    }

    pub async fn post(&self, path: &str, body: Value) -> Reply {
        self.post_in_background(path, body).await.unwrap()
    }

    /// Aborting the task closes the connection.
    pub fn post_in_background(&self, path: &str, body: Value) -> JoinHandle<Reply> {
        let request = self.client.post(self.url(path)).json(&body);
        tokio::spawn(async move { Reply::of(request.send().await.unwrap()).await })
    }

    pub async fn generate(&self, inputs: &str, parameters: Value) -> Reply {
        self.post("/generate", native(inputs, parameters)).await
    }

    pub async fn stream(&self, path: &str, body: Value) -> Events {
        Events::of(self.client.post(self.url(path)).json(&body).send().await.unwrap())
    }

    pub async fn metric(&self, series: &str) -> f64 {
        let page = self.get("/metrics").await.text().await.unwrap();
        let value = page.lines().find_map(|line| line.strip_prefix(series)?.strip_prefix(' '));
        value.unwrap_or_else(|| panic!("no {series} in\n{page}")).parse().unwrap()
    }

    pub async fn until_metric(&self, series: &str, value: f64) {
        until(&format!("{series} is {value}"), async || self.metric(series).await == value).await;
    }
}

pub fn native(inputs: &str, parameters: Value) -> Value {
    json!({"inputs": inputs, "parameters": parameters})
}

pub async fn until(what: &str, mut holds: impl AsyncFnMut() -> bool) {
    let deadline = Instant::now() + PATIENCE;
    while !holds().await {
        assert!(Instant::now() < deadline, "gave up waiting until {what}");
        tokio::time::sleep(Duration::from_millis(2)).await;
    }
}

/// One token a byte. It is saved with truncation and padding, as a trainer would leave it.
fn byte_tokenizer() -> Value {
    let vocab: Map<_, _> = (0..=255).map(|byte| (format!("<0x{byte:02X}>"), byte.into())).collect();
    let special = |id: u32, content: &str| {
        json!({"id": id, "content": content, "special": true,
               "single_word": false, "lstrip": false, "rstrip": false, "normalized": false})
    };
    let text = json!({"Sequence": {"id": "A", "type_id": 0}});
    json!({
        "model": {"type": "BPE", "vocab": vocab, "merges": [], "byte_fallback": true},
        "added_tokens": [special(BOS, "<s>"), special(EOS, "</s>")],
        "decoder": {"type": "ByteFallback"},
        "post_processor": {
            "type": "TemplateProcessing",
            "single": [{"SpecialToken": {"id": "<s>", "type_id": 0}}, text],
            "pair": [text, {"Sequence": {"id": "B", "type_id": 1}}],
            "special_tokens": {"<s>": {"id": "<s>", "ids": [BOS], "tokens": ["<s>"]}},
        },
        "truncation": {"direction": "Right", "max_length": 4, "strategy": "LongestFirst", "stride": 0},
        "padding": {
            "strategy": {"Fixed": 32}, "direction": "Left", "pad_id": EOS, "pad_type_id": 0, "pad_token": "</s>",
        },
    })
}
