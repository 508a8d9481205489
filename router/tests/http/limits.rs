//! What one client can make the server hold, and for how long.

use std::time::Duration;

use serde_json::{Value, json};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use crate::harness::{EOS, Harness, Reply, native, until};

const TIMEOUT: Duration = Duration::from_secs(1);

/// All that the server sends until it closes the connection.
async fn send_and_fall_silent(harness: &Harness, request: &str) -> String {
    let mut stream = TcpStream::connect(harness.address).await.unwrap();
    stream.write_all(request.as_bytes()).await.unwrap();
    let mut answer = String::new();
    tokio::time::timeout(60 * TIMEOUT, stream.read_to_string(&mut answer)).await.unwrap().unwrap();
    answer
}

#[tokio::test]
async fn a_silent_connection_is_closed_unless_it_is_waiting_for_its_answer() {
    let harness = Harness::with(|settings, _| settings.client_timeout = TIMEOUT).await;
    harness.shard.allow_steps(0);
    let waiting = harness.post_in_background("/generate", native("a</s>", Value::Null));
    harness.until_metric("lorax_batch_current_size", 1.0).await;

    let short_body = "POST /generate HTTP/1.1\r\nContent-Type: application/json\r\nContent-Length: 9\r\n\r\n{";
    let (unused, half_a_head, idle, half_a_body) = tokio::join!(
        send_and_fall_silent(&harness, ""),
        send_and_fall_silent(&harness, "GET /live HTTP/1.1\r\nAccept: "),
        send_and_fall_silent(&harness, "GET /live HTTP/1.1\r\n\r\n"),
        send_and_fall_silent(&harness, short_body),
    );
    assert_eq!((unused.as_str(), half_a_head.as_str()), ("", ""));
    assert!(idle.starts_with("HTTP/1.1 200"), "{idle}");
    assert!(half_a_body.starts_with("HTTP/1.1 408") && half_a_body.contains("send it again"), "{half_a_body}");

    harness.shard.open();
    assert_eq!(waiting.await.unwrap().text(), "a");
}

#[tokio::test]
async fn a_flood_on_a_slow_adapter_is_bounded_and_shuts_out_nobody_else() {
    let harness = Harness::with(|settings, _| settings.max_concurrent_requests = 4).await;
    harness.loader.stalled.send_replace(true);
    let body = native("*</s>", json!({"adapter_id": "slow/A"}));
    let flood: Vec<_> = (0..20).map(|_| harness.post_in_background("/generate", body.clone())).collect();
    until("all but four are refused", async || flood.iter().filter(|it| it.is_finished()).count() == 16).await;
    assert_eq!(harness.generate("*</s>", json!({"adapter_id": "org/B"})).await.text(), "B");

    harness.loader.stalled.send_replace(false);
    let mut statuses: Vec<_> =
        futures_util::future::try_join_all(flood).await.unwrap().iter().map(|it| it.status).collect();
    statuses.sort();
    assert_eq!(statuses, [[200; 4].as_slice(), &[429; 16]].concat());
}

#[tokio::test]
async fn what_would_take_too_much_memory_is_refused_before_any_of_it_runs() {
    let harness = Harness::ready().await;
    let scores = json!({"prompt": vec!["a".repeat(200); 10], "n": 128, "echo": true, "logprobs": 32});
    harness.post("/v1/completions", scores).await.assert_error(400, "limit of 8388608 tokens and alternatives");
    // Neither body is closed, so the limit is met before the end.
    let many_lists = format!("[{}0],", "0,".repeat(1 << 19)).repeat(8);
    for (ids, words) in [("0,".repeat(1 << 22), "limit of 1048576 items"), (many_lists, "limit of 4194304 items")] {
        let request = harness.client.post(harness.url("/v1/completions")).header("content-type", "application/json");
        let response = request.body(format!(r#"{{"prompt": [{ids}"#)).send().await.unwrap();
        Reply::of(response).await.assert_error(400, words);
    }
    assert_eq!(harness.shard.admissions(), []);
}

#[tokio::test]
async fn a_list_that_is_tokenised_in_parts_keeps_its_order_and_is_refused_for_any_one_prompt() {
    let harness = Harness::with(|_, shard| shard.max_total_tokens = 1 << 15).await;
    // Cut to their ends, they are quick to run.
    let ends: Vec<_> = (10..30).map(|number| number.to_string()).collect();
    let mut prompts: Vec<_> = (0..).zip(&ends).map(|(it, end)| json!("a".repeat(33_000 + it * 7 % 11) + end)).collect();
    let body = json!({"prompt": prompts, "truncate_prompt_tokens": 2, "echo": true, "max_tokens": 0});
    let choices = harness.post("/v1/completions", body).await.body["choices"].take();
    assert_eq!(choices.as_array().unwrap().iter().map(|it| it["text"].as_str().unwrap()).collect::<Vec<_>>(), ends);

    // Token ids are checked before any text.
    prompts.push(json!([999]));
    harness
        .post("/v1/completions", json!({"prompt": prompts}))
        .await
        .assert_error(400, "`prompt[20]`: the prompt has token id 999");
    let cut = json!({"prompt": "a".repeat(1 << 17), "truncate_prompt_tokens": 32_760});
    harness.post("/v1/completions", cut).await.assert_error(400, "32760 prompt tokens plus 16 new tokens");
}

#[tokio::test]
async fn only_text_that_may_be_past_a_limit_counts_against_a_lists_size() {
    let harness = Harness::with(|settings, _| {
        (settings.max_prompt_list_bytes, settings.max_input_length) = (200, Some(100));
    })
    .await;
    let ask = async |prompt: Value, mut body: Value| {
        (body["prompt"], body["max_tokens"]) = (prompt, 1.into());
        harness.post("/v1/completions", body).await
    };
    // Each `</s>` is one token.
    let (short, long, too_much) = ("a".repeat(90), "</s>".repeat(30), "raise `--max-prompt-list-size`");
    assert_eq!(ask(json!([short, short, short, long, vec![97; 100]]), json!({})).await.status, 200);
    assert_eq!(ask(json!(["</s>".repeat(60)]), json!({})).await.status, 200);
    assert_eq!(ask(json!([long, long]), json!({"truncate_prompt_tokens": 100})).await.status, 200);
    ask(json!([long, long]), json!({})).await.assert_error(400, too_much);
    ask(json!([short, "a".repeat(101)]), json!({})).await.assert_error(400, "`prompt[1]`: the prompt is too long");
    let scores = json!({"n": 128, "echo": true, "logprobs": 32});
    ask(json!(vec![&short; 25]), scores).await.assert_error(400, "tokens and alternatives");
}

#[tokio::test]
async fn a_text_with_too_many_bytes_for_its_tokens_is_refused_for_its_size() {
    let mut harness = Harness::unattached(|_, _| {}).await;
    let swallows_spaces = json!({"content": "</s>", "special": true, "rstrip": true});
    let config = json!({"added_tokens_decoder": {EOS.to_string(): swallows_spaces}});
    harness.write("tokenizer_config.json", &config.to_string());
    harness.attach().await.unwrap();
    let ask = async |spaces: usize| {
        harness
            .post("/v1/completions", json!({"prompt": format!("a</s>{}", " ".repeat(spaces)), "max_tokens": 1}))
            .await
    };
    assert_eq!(ask(1 << 16).await.body["usage"]["prompt_tokens"], 3);
    ask(2 << 20).await.assert_error(400, "than the limit of 2.0 MiB; shorten it, or send token ids");
}

#[tokio::test]
async fn ten_times_the_prompt_or_the_samples_is_at_most_ten_times_the_rows() {
    let rows = async |length: usize, n: usize| {
        let harness = Harness::with(|_, shard| shard.max_total_tokens = 1024).await;
        harness.post("/v1/completions", json!({"prompt": vec![97; length], "n": n, "max_tokens": 8})).await.text();
        harness.metric("lorax_step_tokens_total").await
    };
    let usual = rows(40, 4).await;
    for tenfold in [rows(400, 4).await, rows(40, 40).await] {
        assert!(usual < tenfold && tenfold <= 10.0 * usual, "{usual} became {tenfold}");
    }
}
