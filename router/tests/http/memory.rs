//! Answers count against the memory bound until they have been read.

use std::net::SocketAddr;

use lorax_router::{KeyFlags, Keys, Secret};
use rustix::process::{Resource, Rlimit, setrlimit};
use serde_json::{Value, json};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpSocket, TcpStream};

use crate::harness::{EOS, Harness, native, until};

const MEGABYTE: usize = 1 << 20;
const KEYS: [&str; 2] = ["hoarder", "neighbour"];
/// A token that is this long makes large answers cheap.
const LONG_TOKEN: u32 = EOS + 1;
const LONG_TOKEN_BYTES: usize = 1 << 10;

async fn with_bound(bound: Option<usize>) -> Harness {
    let mut harness = Harness::unattached(|settings, shard| {
        settings.request_memory_bytes = bound;
        settings.keys = Keys::new(KeyFlags { api: KEYS.map(Secret::new).to_vec(), ..Default::default() }).unwrap();
        (shard.max_total_tokens, shard.device_pages) = (1 << 15, 1 << 12);
    })
    .await;
    let saved = std::fs::read(harness.folder.path().join("tokenizer.json")).unwrap();
    let mut tokenizer: Value = serde_json::from_slice(&saved).unwrap();
    let added = tokenizer["added_tokens"].as_array_mut().unwrap();
    let mut long = added[0].clone();
    (long["id"], long["content"], long["special"]) =
        (LONG_TOKEN.into(), "x".repeat(LONG_TOKEN_BYTES).into(), false.into());
    added.push(long);
    harness.write("tokenizer.json", &tokenizer.to_string());
    harness.attach().await.unwrap();
    harness
}

fn detokenize(megabytes: usize) -> Value {
    json!({"tokens": vec![LONG_TOKEN; megabytes * MEGABYTE / LONG_TOKEN_BYTES]})
}

/// Reads the answer's status, and nothing after it.
async fn leave_unread(address: SocketAddr, path: &str, body: &Value) -> (u16, TcpStream) {
    let socket = TcpSocket::new_v4().unwrap();
    socket.set_recv_buffer_size(4096).unwrap();
    let mut stream = socket.connect(address).await.unwrap();
    let (key, body) = (KEYS[0], body.to_string());
    let head = format!("POST {path} HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {key}\r\nConnection: close");
    let request = format!("{head}\r\nContent-Type: application/json\r\nContent-Length: {}\r\n\r\n{body}", body.len());
    stream.write_all(request.as_bytes()).await.unwrap();
    let mut start = [0; "HTTP/1.1 200".len()];
    stream.read_exact(&mut start).await.unwrap();
    (str::from_utf8(&start[9..]).unwrap().parse().unwrap(), stream)
}

/// Leaves answers unread until one is refused.
async fn hoard(harness: &Harness, path: &str, body: &Value, at_most: usize) -> Vec<TcpStream> {
    let mut unread = Vec::new();
    while let (200, stream) = leave_unread(harness.address, path, body).await {
        unread.push(stream);
        assert!(unread.len() <= at_most, "{} answers are held", unread.len());
    }
    assert_eq!(leave_unread(harness.address, path, body).await.0, 429);
    unread
}

async fn status(harness: &Harness, key: &str, path: &str, body: &Value) -> u16 {
    let response = harness.client.post(harness.url(path)).bearer_auth(key).json(body).send().await.unwrap();
    let status = response.status().as_u16();
    response.bytes().await.unwrap();
    status
}

#[tokio::test]
async fn unread_answers_refuse_large_requests_alone_and_only_until_they_are_read() {
    let harness = with_bound(Some(64 * MEGABYTE)).await;
    let mut unread = hoard(&harness, "/detokenize", &detokenize(8), 8).await;
    assert_eq!(status(&harness, KEYS[0], "/generate", &native("a</s>", Value::Null)).await, 200);
    assert_eq!(status(&harness, KEYS[0], "/tokenize", &json!({"inputs": "a".repeat(400_000)})).await, 429);

    let mut answer = Vec::new();
    unread[0].read_to_end(&mut answer).await.unwrap();
    assert!(answer.len() > 8 * MEGABYTE && answer.ends_with(b"x\"}"));
    until("there is room", async || status(&harness, KEYS[0], "/detokenize", &detokenize(8)).await == 200).await;
}

#[tokio::test]
async fn a_text_is_not_tokenised_while_unread_answers_leave_no_room_for_its_own() {
    let harness = with_bound(Some(12 * MEGABYTE)).await;
    let unread = hoard(&harness, "/tokenize", &json!({"inputs": "a".repeat(150_000)}), 1).await;
    assert_eq!(unread.len(), 1);
}

#[tokio::test]
async fn another_tenants_answer_takes_the_place_of_a_hoarders() {
    let harness = with_bound(Some(64 * MEGABYTE)).await;
    let mut unread = hoard(&harness, "/detokenize", &detokenize(8), 8).await;
    assert_eq!(status(&harness, KEYS[1], "/detokenize", &detokenize(8)).await, 200);
    let cut_off = unread.last_mut().unwrap().read_to_end(&mut Vec::new()).await;
    assert_eq!(cut_off.unwrap_err().kind(), std::io::ErrorKind::ConnectionReset);
}

#[tokio::test]
async fn an_answer_that_could_never_fit_is_refused_before_it_is_built() {
    let harness = with_bound(Some(MEGABYTE)).await;
    let logprobs = json!({"prompt": "a", "max_tokens": 30_000, "logprobs": 32});
    let details = native("a", json!({"max_new_tokens": 30_000, "details": true, "return_k_alternatives": 32}));
    assert_eq!(status(&harness, KEYS[0], "/v1/completions", &logprobs).await, 400);
    assert_eq!(status(&harness, KEYS[0], "/generate", &details).await, 422);
    assert_eq!(status(&harness, KEYS[0], "/detokenize", &detokenize(2)).await, 400);
    assert!(harness.metric("lorax_steps_total").await < 30_000.0);
}

#[tokio::test]
async fn a_stream_that_is_not_read_is_ended_once_its_tokens_fill_the_bound() {
    let harness = with_bound(Some(MEGABYTE / 4)).await;
    let body = json!({"prompt": [LONG_TOKEN], "n": 16, "max_tokens": 4000, "logprobs": 32, "stream": true});
    let (status, mut stream) = leave_unread(harness.address, "/v1/completions", &body).await;
    assert_eq!(status, 200);
    harness.until_metric("lorax_batch_current_size", 0.0).await;
    assert!(harness.metric("lorax_steps_total").await < 4000.0);
    let mut answer = Vec::new();
    let _reset_or_closed = stream.read_to_end(&mut answer).await;
    assert!(!answer.ends_with(b"\r\n0\r\n\r\n"), "a cut answer must not look whole");
}

/// Runs again in a process of its own, which the cap ends if the answers are not bounded.
#[tokio::test]
async fn under_a_memory_cap_the_default_bound_keeps_the_server_alive() {
    const CAPPED: &str = "LORAX_TEST_IS_CAPPED";
    const CAP_MEGABYTES: usize = 256;
    if std::env::var_os(CAPPED).is_none() {
        let name = "memory::under_a_memory_cap_the_default_bound_keeps_the_server_alive";
        let mut again = tokio::process::Command::new(std::env::current_exe().unwrap());
        let output = again.args(["--exact", name]).env(CAPPED, "1").output().await.unwrap();
        assert!(String::from_utf8_lossy(&output.stdout).contains("1 passed"), "{output:?}");
        return;
    }
    let cap = Some((CAP_MEGABYTES * MEGABYTE) as u64);
    setrlimit(Resource::Data, Rlimit { current: cap, maximum: cap }).unwrap();
    let harness = with_bound(None).await;
    let unread = hoard(&harness, "/detokenize", &detokenize(8), CAP_MEGABYTES).await;
    assert!(!unread.is_empty());
    assert_eq!(status(&harness, KEYS[0], "/generate", &native("a</s>", Value::Null)).await, 200);
}

#[tokio::test]
async fn echoes_that_could_never_fit_are_refused_before_anything_is_generated() {
    let harness = with_bound(Some(MEGABYTE)).await;
    for prompt in [json!(vec![LONG_TOKEN; 100]), json!("x".repeat(100 * LONG_TOKEN_BYTES))] {
        let body = json!({"prompt": prompt, "echo": true, "n": 16, "max_tokens": 1});
        assert_eq!(status(&harness, KEYS[0], "/v1/completions", &body).await, 400);
    }
    assert_eq!(harness.shard.admissions().len(), 0);
}

#[tokio::test]
async fn what_a_running_request_keeps_of_its_body_counts_until_it_ends() {
    let large = "a".repeat(MEGABYTE);
    let tools = json!([{"type": "function", "function": {"name": "f", "parameters": {"title": large}}}]);
    let chat = json!({"messages": [{"role": "user", "content": "a"}], "tools": tools, "truncate_prompt_tokens": 8,
                      "max_tokens": 1});
    let response = json!({"input": "a", "metadata": {"note": large}, "max_output_tokens": 1});
    for (path, body) in [("/v1/responses", response), ("/v1/chat/completions", chat)] {
        let mut harness = with_bound(Some(3 * MEGABYTE)).await;
        harness.write("chat_template.jinja", "{% for m in messages %}{{ m.content }}{% endfor %}");
        harness.server.fail_shard("to read the template").await;
        harness.attach().await.unwrap();
        harness.shard.allow_steps(0);
        let running = tokio::spawn(harness.client.post(harness.url(path)).bearer_auth(KEYS[0]).json(&body).send());
        harness.until_metric("lorax_batch_current_size", 1.0).await;
        assert_eq!(status(&harness, KEYS[0], "/detokenize", &detokenize(1)).await, 429, "{path}");

        harness.shard.open();
        running.await.unwrap().unwrap().error_for_status().unwrap().bytes().await.unwrap();
        until("there is room", async || status(&harness, KEYS[0], "/detokenize", &detokenize(1)).await == 200).await;
    }
}
