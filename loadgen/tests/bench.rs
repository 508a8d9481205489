//! The load generator against a fake server on loopback, which records what it is sent.

use std::collections::HashSet;
use std::convert::Infallible;
use std::io::{Read, Write};
use std::path::PathBuf;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use axum::body::Body;
use axum::extract::State;
use axum::http::{HeaderMap, StatusCode};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Json, Router};
use clap::Parser;
use futures_util::StreamExt;
use serde_json::{Value, json};

#[derive(Parser)]
struct Cli {
    #[command(flatten)]
    args: lorax_loadgen::Args,
}

#[derive(Default)]
struct Seen {
    bodies: Mutex<Vec<Value>>,
    running: AtomicUsize,
    most_running: AtomicUsize,
}

struct Fake {
    url: String,
    seen: Arc<Seen>,
    json: PathBuf,
}

impl Fake {
    /// A server that, like most, lists its models and says nothing more of itself.
    async fn start() -> Self {
        let models = json!({"data": [{"id": "sql", "parent": "llama"}, {"id": "llama", "parent": null}]});
        Self::serving(Router::new().route("/v1/models", get(async || Json(models)))).await
    }

    async fn serving(routes: Router<Arc<Seen>>) -> Self {
        let seen = Arc::<Seen>::default();
        let app = routes.route("/v1/completions", post(complete)).with_state(seen.clone());
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap();
        tokio::spawn(async { axum::serve(listener, app).await });
        let json = PathBuf::from(format!("{}/bench-{}.json", env!("CARGO_TARGET_TMPDIR"), address.port()));
        Self { url: format!("http://{address}/v1/"), seen, json }
    }

    async fn bench(&self, flags: &str) -> Result<Value, String> {
        let fixed = ["bench", "--url", &self.url, "--json", self.json.to_str().unwrap()];
        let cli = Cli::try_parse_from(fixed.into_iter().chain(flags.split_whitespace())).map_err(|e| e.to_string())?;
        tokio::spawn(lorax_loadgen::run(cli.args)).await.unwrap().map_err(|error| format!("{error:#}"))?;
        Ok(self.report())
    }

    fn report(&self) -> Value {
        serde_json::from_slice(&std::fs::read(&self.json).unwrap()).unwrap()
    }

    fn prompts(&self) -> Vec<Vec<u32>> {
        let bodies = self.seen.bodies.lock().unwrap();
        let prompts = bodies.iter().map(|body| serde_json::from_value::<Vec<u32>>(body["prompt"].clone()).unwrap());
        prompts.filter(|prompt| prompt.len() != 8).collect()
    }

    /// Each timed request's model, prompt tokens and new tokens. Those that load adapters have 8 prompt tokens.
    fn timed(&self) -> Vec<(String, usize, u64)> {
        let bodies = self.seen.bodies.lock().unwrap();
        let summary = |body: &Value| {
            let prompt = body["prompt"].as_array().unwrap().len();
            (body["model"].as_str().unwrap().to_owned(), prompt, body["max_tokens"].as_u64().unwrap())
        };
        bodies.iter().map(summary).filter(|(_, prompt, _)| *prompt != 8).collect()
    }
}

impl Drop for Fake {
    fn drop(&mut self) {
        let _ = std::fs::remove_file(&self.json);
    }
}

/// The model's name chooses the fault.
async fn complete(State(seen): State<Arc<Seen>>, headers: HeaderMap, Json(body): Json<Value>) -> Response {
    seen.bodies.lock().unwrap().push(body.clone());
    let model = body["model"].as_str().unwrap();
    let (mut prompt, mut new) = (body["prompt"].as_array().unwrap().len(), body["max_tokens"].as_u64().unwrap());
    let refuse = |status, message| (status, Json(json!({"error": {"message": message}}))).into_response();
    match model {
        "unknown" => return refuse(StatusCode::NOT_FOUND, "no such\u{1b}adapter"),
        "private" if headers.get("authorization").is_none_or(|key| key != "Bearer sesame") => {
            return refuse(StatusCode::UNAUTHORIZED, "no key");
        }
        "small" => return refuse(StatusCode::BAD_REQUEST, "invalid tokens"),
        "silent" => std::future::pending().await,
        "stops-early" => new -= 1,
        "truncates" => prompt -= 1,
        _ => {}
    }
    let answering = if model == "ignored" { "llama" } else { model };
    let ids = (body["return_token_ids"] == true && model != "no-ids").then_some([7]);
    let token = json!({"model": answering, "choices": [{"text": "é", "token_ids": ids}], "usage": null});
    let mut events = vec![token; if model == "bundles" { new.div_ceil(2) } else { new } as usize];
    match model {
        "no-usage" => {}
        "fails-under-load" if prompt != 8 => events.push(json!({"error": {"message": "the shard died"}})),
        _ => events.push(json!({"choices": [], "usage": {"prompt_tokens": prompt, "completion_tokens": new}})),
    }
    let events: String = events.iter().map(|event| format!("data: {event}\r\n\r\n")).collect();
    let text = format!(": keep-alive\n\n{events}data: [DONE]\n\n");

    seen.most_running.fetch_max(seen.running.fetch_add(1, SeqCst) + 1, SeqCst);
    tokio::time::sleep(Duration::from_millis(5)).await;
    seen.running.fetch_sub(1, SeqCst);
    // Frames end anywhere, as they do behind a proxy.
    let frames: Vec<_> = text.as_bytes().chunks(if new > 20 { 997 } else { 7 }).map(<[u8]>::to_vec).collect();
    let connection = [("connection", if model == "hangs-up" { "close" } else { "keep-alive" })];
    (connection, Body::from_stream(futures_util::stream::iter(frames).map(Ok::<_, Infallible>))).into_response()
}

fn count(requests: &[(String, usize, u64)], model: &str, prompt: usize, new: u64) -> usize {
    requests.iter().filter(|request| **request == (model.into(), prompt, new)).count()
}

const SMALL: &str = "--workloads burst --requests 4 --prompt-tokens 20 --new-tokens 4 --repeats 1";

#[tokio::test]
async fn the_default_workloads_are_the_reference_ones() {
    let fake = Fake::start().await;
    let report = fake.bench("--workloads prefill,decode,burst").await.unwrap();
    let timed = fake.timed();
    assert_eq!(count(&timed, "llama", 512, 1), 3 * (32 + 1 + 32));
    assert_eq!(count(&timed, "llama", 512, 65), 3 * (1 + 32));
    assert_eq!(count(&timed, "llama", 512, 128), 3 * 64);
    assert_eq!(timed.len(), 3 * (65 + 33 + 64));
    assert_eq!(report["complete"], true);
    for row in report["rows"].as_array().unwrap() {
        let mut trials: Vec<_> = row["trials"].as_array().unwrap().iter().map(|one| one.as_f64().unwrap()).collect();
        trials.sort_by(f64::total_cmp);
        assert_eq!((trials.len(), trials[1]), (3, row["figure"].as_f64().unwrap()));
        assert_eq!(row["floor"], Value::Null);
    }
}

#[tokio::test]
async fn steady_requests_vary_in_length_and_take_adapters_in_turn() {
    let fake = Fake::start().await;
    fake.bench("--workloads steady --repeats 1 --clients 5 --no-base --mix a,b,c").await.unwrap();
    let expected: HashSet<_> = (0..256)
        .map(|i| (["a", "b", "c"][i % 3].to_owned(), 128 + 389 * i % 769, (32 + 101 * i % 193) as u64))
        .collect();
    assert_eq!(fake.timed().len(), 256);
    assert_eq!(fake.timed().into_iter().collect::<HashSet<_>>(), expected);
    assert!((2..=5).contains(&fake.seen.most_running.load(SeqCst)));
}

#[tokio::test]
async fn a_crowd_has_more_requests_with_shorter_prompts() {
    let fake = Fake::start().await;
    let report = fake.bench("--workloads crowd --repeats 1").await.unwrap();
    let mut lengths: Vec<_> = fake.timed().into_iter().map(|(_, prompt, new)| (prompt, new as usize)).collect();
    let mut expected: Vec<_> = (0..512).map(|i| (64 + 389 * i % 257, 64 + 101 * i % 129)).collect();
    lengths.sort_unstable();
    expected.sort_unstable();
    assert_eq!(lengths, expected);
    assert_eq!(report["rows"][0]["clients"], 256);
}

#[tokio::test]
async fn each_turn_of_a_chat_holds_the_answers_so_far() {
    let fake = Fake::start().await;
    fake.bench("--workloads chat --requests 1 --repeats 1").await.unwrap();
    let turns = fake.prompts();
    assert_eq!(turns.iter().map(Vec::len).collect::<Vec<_>>(), [256, 416, 576, 736]);
    for pair in turns.windows(2) {
        assert!(pair[1].starts_with(&[&pair[0][..], &[7; 128]].concat()));
    }
    let error = fake.bench("--workloads chat --requests 1 --no-base --mix no-ids").await.unwrap_err();
    assert!(error.contains("return_token_ids"), "{error}");
}

#[tokio::test]
async fn a_rollout_samples_each_prompt_eight_times_on_one_adapter() {
    let fake = Fake::start().await;
    fake.bench("--workloads rollout --requests 32 --repeats 1 --no-base --mix a,b,c").await.unwrap();
    let bodies = fake.seen.bodies.lock().unwrap().split_off(3);
    assert_eq!((bodies.len(), bodies.iter().collect::<HashSet<_>>().len()), (32, 4));
    for body in &bodies {
        assert_eq!(bodies.iter().filter(|other| *other == body).count(), 8);
        assert_eq!(json!([body["temperature"], body["logprobs"], body["max_tokens"]]), json!([1.0, 0, 256]));
    }
}

#[tokio::test]
async fn cached_prompts_are_sent_once_before_they_are_timed() {
    for (flag, distinct, new_tokens) in [("", 2, &[1, 65][..]), ("--cached-prompts", 1, &[1, 1, 65])] {
        let fake = Fake::start().await;
        fake.bench(&format!("--workloads decode --batch-sizes 1 --repeats 1 {flag}")).await.unwrap();
        assert_eq!(fake.timed().iter().map(|request| request.2).collect::<Vec<_>>(), new_tokens);
        assert_eq!(fake.prompts().iter().collect::<HashSet<_>>().len(), distinct);
    }
}

#[tokio::test]
async fn no_prompt_is_repeated_even_by_a_later_run() {
    let fake = Fake::start().await;
    for _ in 0..2 {
        fake.bench(&format!("{SMALL} --mix a --vocab-size 100")).await.unwrap();
    }
    let bodies = fake.seen.bodies.lock().unwrap();
    let prompts: Vec<_> = bodies.iter().map(|body| body["prompt"].as_array().unwrap()).collect();
    assert_eq!(prompts.iter().map(|prompt| &prompt[..8]).collect::<HashSet<_>>().len(), bodies.len());
    assert!(prompts.into_iter().flatten().all(|token| token.as_u64().unwrap() < 100));
}

#[tokio::test]
async fn every_adapter_is_loaded_before_the_first_timed_request() {
    let fake = Fake::start().await;
    fake.bench(&format!("{SMALL} --no-base --mix a,b,c")).await.unwrap();
    let bodies = fake.seen.bodies.lock().unwrap();
    assert!(bodies[..3].iter().all(|body| body["prompt"].as_array().unwrap().len() == 8));
    assert_eq!(bodies[..3].iter().map(|body| &body["model"]).collect::<HashSet<_>>().len(), 3);
}

#[tokio::test]
async fn requests_are_greedy_unless_sampling_is_asked_for() {
    let fake = Fake::start().await;
    let last = || {
        let body = fake.seen.bodies.lock().unwrap().pop().unwrap();
        json!([body["temperature"], body["top_k"], body["top_p"], body["logprobs"], body["ignore_eos"]])
    };
    fake.bench(SMALL).await.unwrap();
    assert_eq!(last(), json!([0.0, null, null, null, true]));
    fake.bench(&format!("{SMALL} --temperature 0.8 --top-k 50 --top-p 0.9 --logprobs 0")).await.unwrap();
    assert_eq!(last(), json!([0.8, 50, 0.9, 0, true]));
    assert!(fake.bench("--top-k 50").await.unwrap_err().contains("--temperature"));
}

#[tokio::test]
async fn overhead_is_time_over_the_bases_for_the_same_work() {
    let fake = Fake::start().await;
    let report = fake.bench(&format!("{SMALL} --workloads prefill --mix sql")).await.unwrap();
    let cell = |row: usize, name: &str| report["rows"][row][name].as_f64().unwrap();
    assert!((cell(1, "over_base") - cell(0, "figure") / cell(1, "figure")).abs() < 1e-9, "burst is in tokens/s");
    assert!((cell(3, "over_base") - cell(3, "figure") / cell(2, "figure")).abs() < 1e-9, "prefill is in ms");
}

#[tokio::test]
async fn the_floor_counts_weights_kv_and_each_distinct_adapter_once() {
    let info = json!({
        "model_id": "llama", "device_name": "NVIDIA H200", "weight_bytes": 4_000_000, "kv_bytes_per_token": 10_000,
    });
    let adapters = json!({"adapters": [
        {"id": "a", "version": "1", "bytes": 480_000},
        {"id": "copy-of-a", "version": "1", "bytes": 480_000},
        {"id": "b", "version": "2", "bytes": 720_000},
    ]});
    let routes =
        Router::new().route("/info", get(async || Json(info))).route("/adapters", get(async || Json(adapters)));
    let fake = Fake::serving(routes).await;
    let flags = "--workloads decode --batch-sizes 4 --prompt-tokens 18 --new-tokens 4 --repeats 1";
    let report = fake.bench(&format!("{flags} --mix a,copy-of-a,b --mix a,unlisted")).await.unwrap();
    assert_eq!(report["rows"][0]["floor"], json!({"bytes": 4_800_000, "over_base": 1.0, "ms": 0.001}));
    assert_eq!(report["rows"][1]["floor"], json!({"bytes": 6_000_000, "over_base": 1.25, "ms": 0.00125}));
    assert_eq!(report["rows"][2]["floor"], Value::Null);
}

#[tokio::test]
async fn the_floor_of_a_mixture_counts_the_experts_that_a_step_reads() {
    let experts = json!({"count": 16, "top_k": 8, "bytes_each": 1000});
    let info = json!({"model_id": "moe", "weight_bytes": 9000, "kv_bytes_per_token": 0, "experts": experts});
    let adapters = json!({"adapters": [
        {"id": "a", "bytes": 1600, "expert_bytes": 1600},
        {"id": "b", "bytes": 1700, "expert_bytes": 1600},
        {"id": "attention", "bytes": 1600},
    ]});
    let routes =
        Router::new().route("/info", get(async || Json(info))).route("/adapters", get(async || Json(adapters)));
    let fake = Fake::serving(routes).await;
    let flags = "--workloads decode --batch-sizes 4 --prompt-tokens 18 --new-tokens 4 --repeats 1";
    let report = fake.bench(&format!("{flags} --mix a --mix a,b --mix attention")).await.unwrap();
    // Four tokens choose 15 of the 16 experts, and two choose 12.
    for (row, bytes) in [16_000, 16_000 + 1500, 16_000 + 2 * 1200 + 100, 16_000 + 1600].into_iter().enumerate() {
        assert_eq!(report["rows"][row]["floor"]["bytes"], bytes);
    }
}

#[tokio::test]
async fn a_server_that_does_less_than_it_was_asked_fails_the_run() {
    let fake = Fake::start().await;
    for (model, cause) in [
        ("unknown", "404 Not Found: no such adapter"),
        ("private", "--api-key"),
        ("small", "--vocab-size"),
        ("ignored", "the base model answered"),
        ("stops-early", "asked for 2 tokens and got 1"),
        ("truncates", "sent 8 prompt tokens and the server counted 7"),
        ("no-usage", "include_usage"),
    ] {
        let error = fake.bench(&format!("{SMALL} --mix {model}")).await.unwrap_err();
        assert!(error.contains(model) && error.contains(cause), "{error}");
    }
    assert_eq!(fake.timed(), [], "these are found before anything is timed");
    let error = fake.bench(&format!("{SMALL} --no-base --mix silent --timeout 1")).await.unwrap_err();
    assert!(error.contains("--timeout"), "{error}");
}

#[tokio::test]
async fn a_failure_keeps_the_rows_before_it() {
    let fake = Fake::start().await;
    let error = fake.bench(&format!("{SMALL} --mix fails-under-load")).await.unwrap_err();
    assert!(error.contains("the shard died"), "{error}");
    let report = fake.report();
    assert_eq!((&report["complete"], report["rows"].as_array().unwrap().len()), (&json!(false), 1));
}

#[tokio::test]
async fn keys_bundled_tokens_and_closed_connections_are_handled() {
    let fake = Fake::start().await;
    let flags = format!("{SMALL} --workloads steady --clients 2 --no-base --api-key sesame");
    let report = fake.bench(&format!("{flags} --mix bundles --mix private --mix hangs-up")).await.unwrap();
    assert_eq!(report["rows"][0]["tokens_per_event"], 2.0);
    assert_eq!(report["rows"][1]["tokens_per_event"], 1.0);
    assert_eq!(report["rows"].as_array().unwrap().len(), 6);
}

#[tokio::test]
async fn a_request_is_sent_again_only_if_its_connection_had_been_used() {
    for (answers, passes) in [(1, true), (0, false)] {
        let mut fake = Fake::start().await;
        let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        fake.url = format!("http://{}", listener.local_addr().unwrap());
        let dropped = Arc::new(AtomicUsize::new(0));
        let counter = dropped.clone();
        std::thread::spawn(move || drop_connections(&listener, answers, &counter));
        let flags = "--model llama --workloads steady --requests 3 --clients 1 --prompt-tokens 1 --new-tokens 1";
        assert_eq!(fake.bench(&format!("{flags} --repeats 1")).await.is_ok(), passes);
        assert_eq!(dropped.load(SeqCst), if passes { 2 } else { 1 });
    }
}

/// Answers so many completions on each connection, and closes it when the next arrives.
fn drop_connections(listener: &std::net::TcpListener, answers: usize, dropped: &AtomicUsize) {
    for mut socket in listener.incoming().flatten() {
        let (mut received, mut answered, mut buffer) = (Vec::new(), 0, [0; 4096]);
        while let Ok(count @ 1..) = socket.read(&mut buffer)
            && !buffer.starts_with(b"GET")
        {
            received.extend(&buffer[..count]);
            let start = received.iter().position(|&byte| byte == b'{').unwrap_or(0);
            let Ok(body) = serde_json::from_slice::<Value>(&received[start..]) else { continue };
            if answered == answers {
                dropped.fetch_add(1, SeqCst);
                break;
            }
            let prompt = body["prompt"].as_array().unwrap().len();
            let usage = json!({"prompt_tokens": prompt, "completion_tokens": body["max_tokens"]});
            let event = format!("data: {}\n\n", json!({"choices": [{}], "usage": usage}));
            let response = format!("HTTP/1.1 200 OK\r\ncontent-length: {}\r\n\r\n{event}", event.len());
            socket.write_all(response.as_bytes()).unwrap();
            (received, answered) = (Vec::new(), answered + 1);
        }
    }
}

#[tokio::test]
async fn bad_flags_are_refused_with_their_remedy() {
    let mut fake = Fake::start().await;
    assert!(fake.bench("--mix x=a --mix x=b").await.unwrap_err().contains("`x` is taken"));
    assert!(fake.bench("--mix base=a").await.unwrap_err().contains("`base` is taken"));
    let lone = "--no-base --mix a,b --workloads decode --batch-sizes 1";
    assert!(fake.bench(lone).await.unwrap_err().contains("--batch-sizes"));
    for url in ["127.0.0.1", "ftp://127.0.0.1", "http://127.0.0.1:99999"] {
        fake.url = url.into();
        assert!(fake.bench("").await.unwrap_err().contains("write it like"), "{url}");
    }
    assert!(Fake::serving(Router::new()).await.bench("").await.unwrap_err().contains("--model"));
}
