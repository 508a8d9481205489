//! LoRAX's generation routes, used as intended.

use serde_json::{Value, json};

use crate::harness::{EOS, Harness, UNSPELT, native};

fn token(id: u32, text: &str, special: bool) -> Value {
    json!({"id": id, "text": text, "logprob": -0.5, "special": special, "skipped": false})
}

#[tokio::test]
async fn an_answer_has_its_details_and_headers() {
    let harness = Harness::ready().await;
    let reply = harness.generate("aé</s>", json!({"details": true})).await;
    let tokens = [token(97, "a", false), token(0xc3, "", false), token(0xa9, "é", false), token(EOS, "</s>", true)];
    let details = json!({
        "finish_reason": "eos_token", "prompt_tokens": 5, "generated_tokens": 4, "skipped_tokens": 0, "seed": null,
        "prefill": [], "tokens": tokens,
    });
    assert_eq!(reply.body, json!({"generated_text": "aé", "details": details}));
    for (name, value) in [
        ("model-id", "org/base"),
        ("compute-type", "gpu+optimized"),
        ("compute-characters", "6"),
        ("prompt-tokens", "5"),
        ("generated-tokens", "4"),
        ("skipped-tokens", "0"),
        ("total-tokens", "9"),
    ] {
        assert_eq!(reply.header(&format!("x-{name}")), value);
    }
    let milliseconds = |name: &str| reply.header(&format!("x-{name}")).parse::<u64>().unwrap();
    let parts = milliseconds("validation-time") + milliseconds("queue-time") + milliseconds("inference-time");
    assert!(parts <= milliseconds("total-time"));
    assert_eq!(milliseconds("compute-time"), milliseconds("total-time"));
    for part in ["time-per-token", "time-to-first-token", "time-per-output-token"] {
        assert!(milliseconds(part) <= milliseconds("inference-time"));
    }
    assert!(!reply.headers.contains_key("x-adapter-id"));
}

#[tokio::test]
async fn the_body_that_lorax_client_sends_by_default_works_on_the_root() {
    let harness = Harness::ready().await;
    let mut body = json!({"inputs": "hi</s>", "stream": false, "parameters": {
        "adapter_id": null, "adapter_source": null, "merged_adapters": null, "api_token": null, "do_sample": false,
        "max_new_tokens": null, "ignore_eos_token": false, "repetition_penalty": null, "return_full_text": false,
        "stop": [], "seed": null, "temperature": null, "top_k": null, "top_p": null, "truncate": null,
        "typical_p": null, "best_of": null, "watermark": false, "details": true, "decoder_input_details": false,
        "return_k_alternatives": null, "response_format": null,
    }});
    for path in ["/", "/invocations"] {
        assert_eq!(harness.post(path, body.clone()).await.body[0]["generated_text"], "hi");
    }
    body["stream"] = true.into();
    let events = harness.stream("/", body).await;
    assert_eq!(events.response.headers()["x-accel-buffering"], "no");
    let details = json!({"finish_reason": "eos_token", "prompt_tokens": 4, "generated_tokens": 3, "seed": null});
    let expected = [
        json!({"token": token(104, "h", false), "generated_text": null, "details": null}),
        json!({"token": token(105, "i", false), "generated_text": null, "details": null}),
        json!({"token": token(EOS, "</s>", true), "generated_text": "hi", "details": details}),
    ];
    assert_eq!(events.rest().await, expected);
}

#[tokio::test]
async fn a_streams_pieces_join_to_the_unstreamed_text_at_every_length() {
    let harness = Harness::ready().await;
    let prompt = "a🦜日本";
    for length in 1..=prompt.len() {
        let body = native(prompt, json!({"max_new_tokens": length}));
        let events = harness.stream("/generate_stream", body.clone()).await.rest().await;
        let joined: String = events.iter().map(|event| event["token"]["text"].as_str().unwrap()).collect();
        let whole_characters = (0..=length).rev().find_map(|end| prompt.get(..end)).unwrap();
        assert_eq!(joined, whole_characters);
        assert_eq!(events[length - 1]["generated_text"], joined);
        assert_eq!(harness.post("/generate", body).await.text(), joined);
    }
}

#[tokio::test]
async fn a_stop_string_ends_the_answer_stays_in_it_and_frees_the_slot() {
    let harness = Harness::with(|_, shard| shard.max_total_tokens = 4000).await;
    let reply = harness.generate("one two three", json!({"stop": ["three", "e tw"], "details": true})).await;
    assert_eq!((reply.text(), &reply.body["details"]["finish_reason"]), ("one tw", &json!("stop_sequence")));
    harness.until_metric("lorax_batch_current_size", 0.0).await;
    assert!(harness.metric("lorax_steps_total").await < 1000.0);
}

#[tokio::test]
async fn the_name_of_a_special_token_works_as_a_stop_string() {
    let harness = Harness::ready().await;
    let reply = harness.generate("ab<s>c</s>", json!({"stop": ["<s>"], "details": true})).await;
    assert_eq!((reply.text(), &reply.body["details"]["finish_reason"]), ("ab", &json!("stop_sequence")));
    assert_eq!(harness.generate("ab<s>c</s>", json!({"stop": ["s"]})).await.text(), "abc");
    let held_back = json!({"prompt": "ab<s>d</s>", "stop": ["<s>", "bc"]});
    assert_eq!(harness.post("/v1/completions", held_back).await.text(), "ab");
}

#[tokio::test]
async fn an_end_token_in_the_last_place_is_the_length_for_lorax_and_a_stop_for_openai() {
    let harness = Harness::ready().await;
    for (length, reason) in [(2, "length"), (3, "eos_token")] {
        let reply = harness.generate("a</s>", json!({"max_new_tokens": length, "details": true})).await;
        assert_eq!(reply.body["details"]["finish_reason"], reason);
    }
    let reply = harness.post("/v1/completions", json!({"prompt": "a</s>", "max_tokens": 2})).await;
    assert_eq!(reply.body["choices"][0]["finish_reason"], "stop");
}

#[tokio::test]
async fn ignoring_the_end_token_runs_to_the_length() {
    let harness = Harness::ready().await;
    let reply =
        harness.generate("a</s>", json!({"ignore_eos_token": true, "max_new_tokens": 5, "details": true})).await;
    assert_eq!((reply.text(), &reply.body["details"]["finish_reason"]), ("aaa", &json!("length")));
}

#[tokio::test]
async fn with_no_length_an_answer_fills_the_context_or_the_pool() {
    assert_eq!(Harness::ready().await.generate("a", Value::Null).await.header("x-total-tokens"), "256");
    let small = Harness::with(|_, shard| shard.device_pages = 4).await;
    let total: u32 = small.generate("a", Value::Null).await.header("x-total-tokens").parse().unwrap();
    assert!((64..=65).contains(&total), "{total}");
}

#[tokio::test]
async fn truncating_keeps_the_last_tokens_and_comes_before_the_limits() {
    let harness = Harness::ready().await;
    let prompt = "é".repeat(20_000) + "xyz";
    let reply = harness.generate(&prompt, json!({"truncate": 3, "max_new_tokens": 4, "return_full_text": true})).await;
    assert_eq!(reply.text(), prompt + "xyzx");
    assert_eq!(reply.header("x-prompt-tokens"), "3");
}

#[tokio::test]
async fn a_token_that_the_tokenizer_lacks_has_no_text() {
    let reply = Harness::ready().await.generate("a?b", json!({"max_new_tokens": 3, "details": true})).await;
    assert_eq!(reply.text(), "ab");
    assert_eq!(reply.body["details"]["tokens"][1], token(UNSPELT, "", false));
}

#[tokio::test]
async fn sampling_is_on_only_when_asked_for_and_reports_its_seed() {
    let harness = Harness::ready().await;
    let greedy = (0.0, 0, 1.0);
    for (mut parameters, expected) in [
        (json!({}), greedy),
        (json!({"temperature": 1, "top_p": 1, "seed": 3}), greedy),
        (json!({"temperature": 0, "do_sample": true, "top_k": 5}), greedy),
        (json!({"do_sample": true}), (1.0, 0, 1.0)),
        (json!({"temperature": 0.5, "seed": u64::MAX}), (0.5, 0, 1.0)),
        (json!({"top_k": 7}), (1.0, 7, 1.0)),
        (json!({"top_k": 100_000}), (1.0, 0, 1.0)),
        (json!({"top_p": 0.25}), (1.0, 0, 0.25)),
        (json!({"temperature": 1e-300, "top_p": 1e-300}), (1e-6, 0, f32::MIN_POSITIVE)),
    ] {
        (parameters["max_new_tokens"], parameters["details"]) = (1.into(), true.into());
        let reply = harness.generate("a", parameters.clone()).await;
        let sampling = harness.shard.admissions().pop().unwrap().sampling.unwrap();
        assert_eq!((sampling.temperature, sampling.top_k, sampling.top_p), expected, "{parameters}");
        assert!(!sampling.raw_logprobs);
        let reported = reply.body["details"]["seed"].as_u64();
        assert_eq!(reported, (expected != greedy).then_some(sampling.seed));
        assert!(reported.zip(parameters["seed"].as_u64()).is_none_or(|(reported, asked)| reported == asked));
    }
}

#[tokio::test]
async fn end_tokens_come_from_the_other_configs_when_generation_config_has_none() {
    for (file, content, expected) in [
        ("config.json", json!({"eos_token_id": 98}), "ab"),
        ("config.json", json!({"eos_token_id": null, "text_config": {"eos_token_id": 98}}), "ab"),
        ("tokenizer_config.json", json!({"eos_token": "</s>"}), "abc"),
        ("tokenizer_config.json", json!({"eos_token": {"content": "</s>"}}), "abc"),
    ] {
        let mut harness = Harness::unattached(|_, _| {}).await;
        harness.write("generation_config.json", "{}");
        harness.write(file, &content.to_string());
        harness.attach().await.unwrap();
        assert_eq!(harness.generate("abc</s>", Value::Null).await.text(), expected);
    }
}

#[tokio::test]
async fn extra_slashes_in_the_path_do_no_harm() {
    let harness = Harness::ready().await;
    for path in ["//generate", "/generate/", "///generate?trace=1"] {
        assert_eq!(harness.post(path, native("a</s>", Value::Null)).await.text(), "a");
    }
}

#[tokio::test]
async fn many_adapters_through_a_small_poisoned_pool_each_get_their_own_answer() {
    let harness = Harness::with(|settings, shard| {
        settings.poison_freed_pages = true;
        (shard.device_pages, shard.host_pages, shard.max_step_tokens) = (24, 4, 32);
        shard.max_step_tokens_while_streaming = 16;
    })
    .await;
    let requests: Vec<_> = ('A'..='Z')
        .map(|letter| {
            let prompt = format!("the same first block, * and {}; ", u32::from(letter));
            let parameters = json!({"adapter_id": format!("org/{letter}"), "max_new_tokens": 4 * prompt.len()});
            let expected = prompt.replace('*', &letter.to_string()).repeat(4);
            (harness.post_in_background("/generate", native(&prompt, parameters)), expected)
        })
        .collect();
    for (request, expected) in requests {
        assert_eq!(request.await.unwrap().text(), expected);
    }
    assert!(harness.metric(r#"lorax_adapter_evictions_total{tier="device"}"#).await > 0.0);
    assert!(harness.metric(r#"lorax_adapter_loads_total{from="disk"}"#).await >= 26.0);
    assert!(harness.shard.state.lock().unwrap().poisoned_pages > 0);
}

#[tokio::test]
async fn a_model_with_a_window_and_a_state_resumes_from_a_snapshot_and_reports_its_pool() {
    use lorax_router::pb::{CacheGroup, cache_group::Kind};
    let harness = Harness::with(|_, shard| {
        let group = |kind: Kind, pages, window| CacheGroup { kind: kind.into(), pages, window };
        shard.cache_groups = vec![group(Kind::Full, 1, 0), group(Kind::Window, 3, 17), group(Kind::State, 30, 0)];
        shard.chunk_grid = 64;
    })
    .await;
    let body = native(&"abcde".repeat(30), json!({"max_new_tokens": 7}));
    for _ in 0..2 {
        assert_eq!(harness.post("/generate", body.clone()).await.text(), "abcdeab");
    }
    assert_eq!(harness.shard.state.lock().unwrap().restores, [128]);

    // A request of 256 tokens takes 16 full blocks, 6 for its window and a chunk, and a state: 64 of the 256 pages.
    let info = harness.get("/info").await.json::<serde_json::Value>().await.unwrap();
    assert_eq!((&info["max_batch_total_tokens"], &info["kv_bytes_per_token"]), (&json!(4 * 256), &json!(4 << 16)));
    assert_eq!(harness.metric(r#"lorax_pool_pages{holds="cached_prefix"}"#).await, f64::from(9 * 4 + 30));
}
