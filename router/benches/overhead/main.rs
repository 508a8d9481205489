//! What the router costs: its share of a request, the tokens that one core streams, how its work grows with the
//! input, and how soon it refuses. Shard and loader are fakes, and the tokenizer is real. See benchmarks/README.md.

#[allow(dead_code)]
#[path = "../../tests/http/harness/loader.rs"]
mod loader;
mod refusals;
mod router;
mod shard;

use std::path::Path;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use futures_util::future::join_all;
use lorax_router::pb::{loader_server::LoaderServer, shard_server::ShardServer};
use serde_json::{Value, json};
use tokenizers::Tokenizer;
use tokio::net::UnixListener;
use tokio_stream::wrappers::UnixListenerStream;
use tonic::transport::Server as Grpc;

use self::loader::FakeLoader;
use self::refusals::Refusal;
use self::router::{LONG_CONTEXT, MAX_TOTAL_TOKENS, Router, STREAMS};
use self::shard::{IdleShard, PACE};

/// For each row. Processor time is counted in steps of 10 ms.
const TRIAL: Duration = Duration::from_secs(2);
const STREAMED_TOKENS: usize = 400;
const PROSE: &str = include_str!("../../../ARCHITECTURE.md");
const COMPLETIONS: &str = "/v1/completions";
const TEMPLATE: &str = "{% for tool in tools or [] %}{{ tool | tojson }}\n{% endfor %}\
                        {% for message in messages %}<{{ message.role }}>{{ message.content | trim }}\n{% endfor %}";

fn main() {
    let arguments: Vec<_> = std::env::args().skip(1).filter(|argument| argument != "--bench").collect();
    match arguments.as_slice() {
        [flag, folder, context] if flag == router::ARGUMENT => {
            router::serve(Path::new(folder), context.parse().unwrap())
        }
        [tokenizer] => measure(Path::new(tokenizer)),
        _ => eprintln!("usage: cargo bench -p lorax-router --bench overhead -- /PATH/TO/tokenizer.json"),
    }
}

fn measure(tokenizer: &Path) {
    let folder = tempfile::tempdir().unwrap();
    std::fs::copy(tokenizer, folder.path().join("tokenizer.json")).expect("the whole path of a tokenizer.json");
    std::fs::write(folder.path().join("chat_template.jinja"), TEMPLATE).unwrap();
    let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap();
    let _context = runtime.enter();
    let listen = |name| UnixListenerStream::new(UnixListener::bind(folder.path().join(name)).unwrap());
    let (shard, loader) = (IdleShard::default(), FakeLoader::new(folder.path().to_owned()));
    tokio::spawn(Grpc::builder().serve_with_incoming(ShardServer::new(shard.clone()), listen("shard.sock")));
    tokio::spawn(Grpc::builder().serve_with_incoming(LoaderServer::new(loader), listen("loader.sock")));

    let client = reqwest::Client::builder().no_proxy().build().unwrap();
    let tokenizer = Tokenizer::from_file(tokenizer).unwrap();
    let [bench, long] = [MAX_TOTAL_TOKENS, LONG_CONTEXT].map(|context| Bench {
        router: Router::spawn(folder.path(), context),
        client: client.clone(),
        shard: shard.clone(),
    });
    // On the worker, beside the fakes and the connections, so that the client adds no waking of threads.
    let work = tokio::spawn(async move {
        bench.requests().await;
        bench.streams().await;
        bench.growth().await;
        bench.refusals("Input past a limit", refusals::all(&tokenizer)).await;
        long.refusals(&format!("A prompt past {LONG_CONTEXT} tokens"), refusals::of_a_long_context(&tokenizer)).await;
    });
    runtime.block_on(work).unwrap();
}

struct Bench {
    router: Router,
    client: reqwest::Client,
    shard: IdleShard,
}

struct Cost {
    median: Duration,
    p99: Duration,
    processor: Duration,
    prompt_tokens: u64,
}

impl Bench {
    async fn requests(&self) {
        println!("\nOne request at a time, for one token. The round trip includes the client and the fake shard.\n");
        println!("| Request | Prompt tokens | Median round trip, ms | 99th percentile | Router's processor time, ms |");
        println!("|---|---|---|---|---|");
        let ids = || (0..512).map(|_| fastrand::u32(1000..20_000)).collect::<Value>();
        let rows: [(_, &(dyn Fn() -> Value + Sync)); 4] = [
            ("short text", &|| json!({"prompt": prose(250), "max_tokens": 1})),
            ("short text, adapter", &|| json!({"prompt": prose(250), "max_tokens": 1, "model": "org/A"})),
            ("token ids, adapter", &|| json!({"prompt": ids(), "max_tokens": 1, "model": "org/A"})),
            ("long text, adapter", &|| json!({"prompt": prose(2000), "max_tokens": 1, "model": "org/A"})),
        ];
        for (name, body) in rows {
            let cost = self.cost(body).await;
            let [median, p99, processor] = [cost.median, cost.p99, cost.processor].map(milliseconds);
            println!("| {name} | {} | {median:.3} | {p99:.3} | {processor:.3} |", cost.prompt_tokens);
        }
    }

    async fn streams(&self) {
        println!("\n{STREAMS} streams, from a shard that waits {PACE:?} in each step.\n");
        println!("| Route | Tokens/s | Cores that the router took | Tokens/s for one core |\n|---|---|---|---|");
        self.shard.paced.store(true, Relaxed);
        let native =
            json!({"inputs": "Once", "parameters": {"max_new_tokens": STREAMED_TOKENS, "ignore_eos_token": true}});
        let openai = json!({"prompt": "Once", "max_tokens": STREAMED_TOKENS, "ignore_eos": true, "stream": true});
        for (path, body, events) in
            [("/generate_stream", native, STREAMED_TOKENS), (COMPLETIONS, openai, STREAMED_TOKENS + 1)]
        {
            let (start, before) = (Instant::now(), self.router.processor_time());
            let answers = join_all((0..STREAMS).map(|_| self.post(path, body.to_string(), 200))).await;
            let (wall, processor) =
                (start.elapsed().as_secs_f64(), (self.router.processor_time() - before).as_secs_f64());
            assert!(
                answers.iter().all(|answer| answer.lines().filter(|line| line.starts_with("data: ")).count() == events)
            );
            let tokens = (STREAMS * STREAMED_TOKENS) as f64;
            println!("| `{path}` | {:.0} | {:.2} | {:.0} |", tokens / wall, processor / wall, tokens / processor);
        }
        self.shard.paced.store(false, Relaxed);
    }

    async fn growth(&self) {
        println!(
            "\nThe router's processor time for a request of 2,000 bytes, 4 stop strings and `n` 4, with 32 new tokens.\n"
        );
        println!("| Ten times the | ms | Over the usual |\n|---|---|---|");
        let mut usual = None;
        for (name, bytes, stops, n) in
            [("(usual)", 2000, 4, 4), ("prompt", 20_000, 4, 4), ("stop list", 2000, 40, 4), ("`n`", 2000, 4, 40)]
        {
            let stop: Vec<_> = (0..stops).map(|number| format!(" the end, number {number}")).collect();
            let body = || json!({"prompt": prose(bytes), "stop": stop, "n": n, "max_tokens": 32, "ignore_eos": true});
            let time = milliseconds(self.cost(&body).await.processor);
            println!("| {name} | {time:.2} | {:.1}× |", time / *usual.get_or_insert(time));
        }
    }

    async fn refusals(&self, title: &str, cases: Vec<Refusal<'_>>) {
        println!("\n| {title} | Body, MiB | ms until it is refused |\n|---|---|---|");
        for Refusal { name, path, body, status, cause } in cases {
            let (body, start) = (body(), Instant::now());
            let mebibytes = body.len() as f64 / f64::from(1 << 20);
            let answer = self.post(path, body, status).await;
            println!("| {name} | {mebibytes:.1} | {:.0} |", milliseconds(start.elapsed()));
            assert!(answer.contains(cause), "{answer}");
        }
    }

    async fn cost(&self, body: &(dyn Fn() -> Value + Sync)) -> Cost {
        let first: Value = serde_json::from_str(&self.post(COMPLETIONS, body().to_string(), 200).await).unwrap();
        let (end, before, mut times) = (Instant::now() + TRIAL, self.router.processor_time(), Vec::new());
        while Instant::now() < end {
            let (body, start) = (body().to_string(), Instant::now());
            self.post(COMPLETIONS, body, 200).await;
            times.push(start.elapsed());
        }
        times.sort();
        Cost {
            median: times[times.len() / 2],
            p99: times[times.len() * 99 / 100],
            processor: (self.router.processor_time() - before) / times.len() as u32,
            prompt_tokens: first["usage"]["prompt_tokens"].as_u64().unwrap(),
        }
    }

    async fn post(&self, path: &str, body: String, status: u16) -> String {
        let request = self.client.post(format!("{}{path}", self.router.url)).header("content-type", "application/json");
        let response = request.body(body).send().await.unwrap();
        let (got, text) = (response.status(), response.text().await.unwrap());
        assert_eq!(got, status, "{text}");
        text
    }
}

/// It starts with a random number, so that the prefix cache does not have it.
fn prose(bytes: usize) -> String {
    let words = PROSE.split_whitespace().cycle().skip(fastrand::usize(..1000));
    let mut text = fastrand::u32(..).to_string();
    for word in words {
        if text.len() >= bytes {
            break;
        }
        text.extend([" ", word]);
    }
    text
}

fn milliseconds(time: Duration) -> f64 {
    time.as_secs_f64() * 1e3
}
