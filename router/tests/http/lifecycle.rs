//! Starting, overload, clients that leave, a shard that dies, and stopping.

use std::time::Duration;

use lorax_router::OperatorAdapter;
use serde_json::{Value, json};
use tokio::io::AsyncWriteExt;
use tokio::net::{TcpSocket, TcpStream};

use crate::harness::{Gate, Harness, Reply, native, until};

fn long() -> Value {
    native("ab", json!({"max_new_tokens": 200}))
}

#[tokio::test]
async fn the_port_answers_with_the_phase_before_the_model_is_ready() {
    let mut harness = Harness::unattached(|_, _| {}).await;
    harness.server.set_phase("loading weights");
    assert_eq!(harness.get("/live").await.status(), 200);
    assert_eq!(harness.metric("lorax_steps_total").await, 0.0);
    for path in ["/health", "/", "/ping", "/info"] {
        Reply::of(harness.get(path).await).await.assert_error(503, "loading weights");
    }
    harness.post("/generate", long()).await.assert_error(503, "loading weights");

    harness.attach().await.unwrap();
    assert_eq!(harness.get("/health").await.status(), 200);
    let info = Reply::of(harness.get("/info").await).await.body;
    let expected = json!({
        "model_id": "org/base", "max_input_length": 255, "max_total_tokens": 256, "deterministic": true,
        "pool_bytes": 256 << 20, "page_bytes": 1 << 20, "weight_bytes": 5000, "kv_bytes_per_token": 1 << 16,
        "device_name": "Fake",
    });
    for (name, value) in expected.as_object().unwrap() {
        assert_eq!(&info[name], value, "{name}");
    }
}

#[tokio::test]
async fn a_model_without_a_readable_tokenizer_stops_the_start() {
    let mut harness = Harness::unattached(|_, _| {}).await;
    harness.write("tokenizer.json", "version https://git-lfs");
    assert!(harness.attach().await.unwrap_err().to_string().contains("tokenizer.json"));
}

#[tokio::test]
async fn metrics_add_up_what_the_shard_reported() {
    let harness = Harness::ready().await;
    let body = native(&"a".repeat(19), json!({"max_new_tokens": 1}));
    harness.post("/generate", body.clone()).await.text();
    harness.post("/generate", body).await.text();
    harness.generate("", Value::Null).await;
    for (series, value) in [
        ("lorax_steps_total", 2.0),
        ("lorax_step_device_seconds_total", 1.0),
        ("lorax_step_idle_seconds_total", 0.5),
        ("lorax_step_tokens_total", 24.0),
        ("lorax_prefix_hit_tokens_total", 16.0),
        ("lorax_preemptions_total", 0.0),
        ("lorax_request_count", 3.0),
        ("lorax_request_success", 2.0),
        (r#"lorax_request_failure{err="validation"}"#, 1.0),
    ] {
        assert_eq!(harness.metric(series).await, value, "{series}");
    }
}

#[tokio::test]
async fn a_full_server_turns_away_the_adapter_with_the_most_requests() {
    let harness = Harness::with(|settings, shard| (settings.max_concurrent_requests, shard.slots) = (4, 1)).await;
    harness.shard.allow_steps(0);
    let flood: Vec<_> = (0..4).map(|_| harness.post_in_background("/generate", long())).collect();
    harness.until_metric("lorax_queue_length", 3.0).await;
    let refused = harness.post("/generate_stream", long()).await;
    refused.assert_error(429, "`--max-concurrent-requests`");
    assert_eq!((refused.header("retry-after"), &refused.body["error_type"]), ("1", &json!("overloaded")));

    let other = harness.post_in_background("/generate", native("*</s>", json!({"adapter_id": "org/A"})));
    harness.until_metric(r#"lorax_request_failure{err="overloaded"}"#, 2.0).await;
    harness.shard.open();
    assert_eq!(other.await.unwrap().text(), "A");
    let mut statuses: Vec<_> =
        futures_util::future::join_all(flood).await.into_iter().map(|it| it.unwrap().status).collect();
    statuses.sort();
    assert_eq!(statuses, [200, 200, 200, 429]);
}

#[tokio::test]
async fn another_adapter_is_answered_within_four_steps_of_a_flood() {
    let harness = Harness::ready().await;
    let light = native("*", json!({"adapter_id": "org/B", "max_new_tokens": 1}));
    harness.post("/generate", light.clone()).await.text();
    harness.shard.allow_steps(5);
    let heavy = native("*", json!({"adapter_id": "org/A", "max_new_tokens": 200}));
    let _flood: Vec<_> = (0..300).map(|_| harness.post_in_background("/generate", heavy.clone())).collect();
    harness.until_metric("lorax_steps_total", 6.0).await;
    harness.until_metric("lorax_queue_length", 284.0).await;

    let light = harness.post_in_background("/generate", light);
    harness.until_metric("lorax_queue_length", 285.0).await;
    harness.shard.allow_steps(4);
    assert_eq!(light.await.unwrap().text(), "B");
}

#[tokio::test]
async fn a_client_that_leaves_cancels_its_request() {
    let harness = Harness::ready().await;
    harness.shard.allow_steps(1);
    let mut streamed = harness.stream("/generate_stream", long()).await;
    streamed.next().await.unwrap();
    let whole = harness.post_in_background("/generate", long());
    let list = harness.post_in_background("/v1/completions", json!({"prompt": "a", "n": 3, "max_tokens": 200}));
    let in_server =
        async || harness.metric("lorax_queue_length").await + harness.metric("lorax_batch_current_size").await;
    until("all have arrived", async || in_server().await == 5.0).await;

    drop(streamed);
    whole.abort();
    list.abort();
    harness.until_metric(r#"lorax_request_failure{err="dropped"}"#, 3.0).await;
    harness.shard.open();
    until("all have left", async || in_server().await == 0.0).await;
    harness.until_metric(r#"lorax_pool_pages{holds="kv"}"#, 0.0).await;
    assert!(harness.metric("lorax_steps_total").await <= 3.0);
}

#[tokio::test]
async fn a_client_that_stops_reading_holds_up_neither_others_nor_the_stop() {
    let harness = Harness::with(|settings, _| settings.max_concurrent_requests = 16).await;
    // Each event repeats the long name, so the socket fills long before the last choice is started.
    let model = format!("{}/A", "x".repeat(4000));
    let body = json!({"model": model, "prompt": "a", "n": 128, "max_tokens": 200, "stream": true}).to_string();
    let socket = TcpSocket::new_v4().unwrap();
    socket.set_recv_buffer_size(4096).unwrap();
    let mut stalled = socket.connect(harness.address).await.unwrap();
    let head = "POST /v1/completions HTTP/1.1\r\nhost: test\r\ncontent-type: application/json";
    stalled.write_all(format!("{head}\r\ncontent-length: {}\r\n\r\n{body}", body.len()).as_bytes()).await.unwrap();
    until("it has started", async || !harness.shard.admissions().is_empty()).await;

    until("its choices are no longer started", async || {
        let before = harness.shard.admissions().len();
        assert_eq!(harness.post("/generate", long()).await.text().len(), 200);
        harness.shard.admissions().len() == before + 1 && harness.metric("lorax_batch_current_size").await == 0.0
    })
    .await;
    assert!(harness.shard.admissions().iter().filter(|admission| admission.adapter.is_some()).count() < 128);
    harness.server.shutdown(Duration::ZERO).await;
}

#[tokio::test]
async fn a_dead_shard_fails_every_request_and_another_can_take_over() {
    let mut harness = Harness::ready().await;
    harness.shard.allow_steps(1);
    harness.loader.stalled.send_replace(true);
    let streamed = harness.stream("/generate_stream", long()).await;
    let queued = harness.post_in_background("/v1/completions", json!({"prompt": "a"}));
    let resolving = harness.post_in_background("/generate", native("a", json!({"adapter_id": "slow/S"})));
    harness.until_metric("lorax_request_count", 3.0).await;

    harness.shard.gate.send_replace(Gate::Dead);
    assert_eq!(harness.server.shard_failure().await, "CUDA error: an illegal memory access");
    let last = streamed.rest().await.pop().unwrap();
    assert_eq!(
        last,
        json!({"error": "the shard failed: CUDA error: an illegal memory access", "error_type": "generation"})
    );
    queued.await.unwrap().assert_error(500, "CUDA error");
    resolving.await.unwrap().assert_error(424, "CUDA error");
    Reply::of(harness.get("/health").await).await.assert_error(503, "the shard failed");
    assert_eq!(harness.get("/live").await.status(), 200);

    harness.attach().await.unwrap();
    assert_eq!(harness.generate("*</s>", json!({"adapter_id": "org/A"})).await.text(), "A");
}

#[tokio::test]
async fn a_preloaded_adapter_that_has_gone_does_not_keep_a_new_shard_from_taking_over() {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("sql");
    std::fs::write(&file, "S").unwrap();
    let adapter = OperatorAdapter { name: "sql".to_owned(), id: file.display().to_string(), source: None };
    let mut harness = Harness::with(|settings, _| settings.preloaded_adapters = vec![adapter]).await;
    std::fs::remove_file(&file).unwrap();
    harness.server.fail_shard("it went away").await;

    harness.attach().await.unwrap();
    assert_eq!(harness.generate("*</s>", json!({"adapter_id": "org/A"})).await.text(), "A");
    harness.generate("*</s>", json!({"adapter_id": "sql"})).await.assert_error(424, "no adapter");
    std::fs::write(&file, "S").unwrap();
    assert_eq!(harness.generate("*</s>", json!({"adapter_id": "sql"})).await.text(), "S");
}

#[tokio::test]
async fn a_drain_refuses_new_requests_lets_running_ones_finish_and_closes_the_port() {
    let harness = Harness::ready().await;
    harness.shard.allow_steps(1);
    let running = harness.stream("/generate_stream", long()).await;
    let server = harness.server.clone();
    let stopped = tokio::spawn(async move { server.shutdown(Duration::from_secs(600)).await });
    until("it is draining", async || harness.get("/health").await.status() == 503).await;
    harness.post("/generate", long()).await.assert_error(503, "draining");

    harness.shard.open();
    assert_eq!(running.rest().await.pop().unwrap()["generated_text"], "ab".repeat(100));
    stopped.await.unwrap();
    assert!(TcpStream::connect(harness.address).await.is_err());
}

#[tokio::test]
async fn requests_that_outlast_the_grace_get_an_error() {
    let harness = Harness::ready().await;
    harness.shard.allow_steps(0);
    let running = harness.post_in_background("/generate", long());
    harness.until_metric("lorax_batch_current_size", 1.0).await;
    harness.server.shutdown(Duration::from_millis(10)).await;
    running.await.unwrap().assert_error(503, "shut down");
}
