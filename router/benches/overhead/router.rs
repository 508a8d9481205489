//! The router in a process of its own, so that the processor time that it takes can be read.

use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use lorax_router::{Backend, Server, Settings, connect_loader, connect_shard, pb};

pub const ARGUMENT: &str = "--be-the-router";
pub const STREAMS: usize = 256;
pub const MAX_TOTAL_TOKENS: usize = 8192;
pub const LONG_CONTEXT: usize = 131_072;

/// It ends when this is dropped, which closes its standard input.
pub struct Router {
    process: Child,
    pub url: String,
}

impl Router {
    /// `folder` holds the tokenizer and the fakes' sockets. Blocks until the router is ready.
    pub fn spawn(folder: &Path, context: usize) -> Self {
        let mut command = Command::new(std::env::current_exe().unwrap());
        command.arg(ARGUMENT).arg(folder).arg(context.to_string());
        let mut process = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let url = BufReader::new(process.stdout.take().unwrap()).lines().next().expect("the router starts").unwrap();
        Self { process, url }
    }

    /// Of all its threads, in user space and in the kernel.
    pub fn processor_time(&self) -> Duration {
        let stat = std::fs::read_to_string(format!("/proc/{}/stat", self.process.id())).unwrap();
        let ticks = stat.rsplit_once(") ").unwrap().1.split(' ').skip(11).take(2);
        Duration::from_millis(10 * ticks.map(|ticks| ticks.parse::<u64>().unwrap()).sum::<u64>())
    }
}

impl Drop for Router {
    fn drop(&mut self) {
        let _ = self.process.wait();
    }
}

/// On the runtime that the launcher uses.
pub fn serve(folder: &Path, context: u32) {
    let runtime = tokio::runtime::Runtime::new().unwrap();
    let _server = runtime.block_on(async {
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap();
        let server = Server::start(listener, Settings { max_stop_sequences: 40, ..Settings::new("base") });
        let backend = Backend {
            model: pb::FetchedModel { path: folder.display().to_string(), ..Default::default() },
            device: pb::Device::default(),
            info: shard_info(context),
            cost_model: Default::default(),
            shards: vec![connect_shard(&folder.join("shard.sock")).await.unwrap()],
            loader: connect_loader(&folder.join("loader.sock")).await.unwrap(),
        };
        server.attach(backend).await.unwrap();
        println!("http://{address}");
        server
    });
    std::io::stdin().lines().for_each(drop);
    runtime.shutdown_background();
}

/// An 8B model on an 80 GB card.
fn shard_info(context: u32) -> pb::ShardInfo {
    pb::ShardInfo {
        vocab_size: 1 << 18,
        max_total_tokens: context,
        block_tokens: 16,
        cache_groups: vec![pb::CacheGroup { pages: 1, ..Default::default() }],
        chunk_grid: 1,
        page_bytes: 2 << 20,
        device_pages: 28_000,
        host_pages: 1000,
        slots: STREAMS as u32,
        max_step_tokens: 8192,
        max_step_tokens_while_streaming: 1024,
        double_cost_position: u32::MAX,
        replay_double_cost_position: u32::MAX,
        max_step_generated_tokens: STREAMS as u32,
        ..Default::default()
    }
}
