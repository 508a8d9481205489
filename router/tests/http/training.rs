//! What trainers send: their fields, their route for sampling, and the routes that control the server.

use lorax_router::LogprobsMode;
use serde_json::{Value, json};
use tempfile::tempdir;

use crate::harness::{BOS, Harness, Reply};

const COMPLETIONS: &str = "/v1/completions";
const GENERATE: &str = "/inference/v1/generate";

async fn get(harness: &Harness, path: &str) -> Value {
    Reply::of(harness.get(path).await).await.body
}

async fn gets_raw(harness: &Harness, path: &str, body: &Value) -> bool {
    assert_eq!(harness.post(path, body.clone()).await.status, 200, "{body}");
    harness.shard.admissions().pop().unwrap().sampling.unwrap().raw_logprobs
}

#[tokio::test]
async fn each_client_gets_the_kind_of_logprobs_that_the_server_reports() {
    let plain = json!({"prompt": "a", "logprobs": 0, "return_token_ids": true});
    let trl = json!({"prompt": "a", "logprobs": 0, "return_tokens_as_token_ids": true});
    let skyrl = json!({"prompt": "a", "logprobs": true, "return_token_ids": true});
    let verifiers = json!({"token_ids": [97], "sampling_params": {"logprobs": 1, "max_tokens": 1}});
    for (flag, plain_is_raw, rollout_is_raw) in
        [(None, true, false), (Some(LogprobsMode::Raw), true, true), (Some(LogprobsMode::Processed), false, false)]
    {
        let harness = Harness::with(|settings, _| settings.logprobs_mode = flag).await;
        assert_eq!(gets_raw(&harness, COMPLETIONS, &plain).await, plain_is_raw);
        for (path, body) in [(COMPLETIONS, &trl), (COMPLETIONS, &skyrl), (GENERATE, &verifiers)] {
            assert_eq!(gets_raw(&harness, path, body).await, rollout_is_raw, "{flag:?} {body}");
        }
        let reported = &get(&harness, "/server_info?config_format=json").await["vllm_config"]["model_config"];
        assert_eq!(reported["logprobs_mode"] == "raw_logprobs", rollout_is_raw);
        assert_eq!(reported["plain_logprobs_mode"] == "raw_logprobs", plain_is_raw);
        for (mode, mut body) in [("raw_logprobs", trl.clone()), ("processed_logprobs", plain.clone())] {
            body["logprobs_mode"] = mode.into();
            assert_eq!(gets_raw(&harness, COMPLETIONS, &body).await, mode == "raw_logprobs");
        }
    }
}

#[tokio::test]
async fn a_trainer_gets_no_filter_that_it_cannot_correct_for() {
    let mut harness = Harness::unattached(|_, _| {}).await;
    harness.write("generation_config.json", r#"{"do_sample": true, "top_k": 20, "min_p": 0.1}"#);
    harness.write("chat_template.jinja", "{{ messages[0].content }}");
    harness.attach().await.unwrap();
    let trl = json!({"prompt": "a", "logprobs": 0, "return_tokens_as_token_ids": true, "top_p": 1.0});
    let skyrl = json!({"prompt": "a", "logprobs": true, "return_token_ids": true});
    for (body, filters) in [(&trl, (0, 0.0)), (&skyrl, (0, 0.0)), (&json!({"prompt": "a"}), (20, 0.1))] {
        harness.post(COMPLETIONS, body.clone()).await.text();
        let sampling = harness.shard.admissions().pop().unwrap().sampling.unwrap();
        assert_eq!((sampling.top_k, sampling.min_p), filters, "{body}");
    }
    let chat = json!({"messages": [{"role": "user", "content": "a"}], "max_tokens": 1, "logprobs": true,
                      "return_tokens_as_token_ids": true});
    let verifiers = json!({"token_ids": [97], "sampling_params": {"logprobs": 1, "max_tokens": 1}});
    let forms = [
        (COMPLETIONS, trl, ""),
        (COMPLETIONS, skyrl, ""),
        ("/v1/chat/completions", chat, ""),
        (GENERATE, verifiers, "/sampling_params"),
    ];
    for (path, form, settings) in forms {
        for (name, value) in [("top_k", 5.0), ("top_p", 0.9), ("min_p", 0.1), ("typical_p", 0.9)] {
            let mut body = form.clone();
            body.pointer_mut(settings).unwrap()[name] = value.into();
            harness.post(path, body.clone()).await.assert_error(400, &format!("`{name}` would bias"));
            body.pointer_mut(settings).unwrap()["logprobs_mode"] = "processed_logprobs".into();
            assert!(!gets_raw(&harness, path, &body).await);
        }
    }
}

#[tokio::test]
async fn tokens_are_named_by_id_and_a_prompt_is_scored() {
    let harness = Harness::ready().await;
    let body = json!({"prompt": "a", "max_tokens": 1, "temperature": 0, "echo": true, "logprobs": 0,
                      "prompt_logprobs": 2, "return_tokens_as_token_ids": true});
    let choice = harness.post(COMPLETIONS, body).await.body["choices"][0].take();
    assert_eq!(choice["logprobs"]["top_logprobs"], json!([null, {"token_id:97": -1.5}, {"token_id:97": -0.5}]));
    let scores = json!([null, {"97": {"logprob": -1.5, "rank": 1, "decoded_token": "a"},
                               "98": {"logprob": -2.5, "rank": 2, "decoded_token": "b"}}]);
    assert_eq!(choice["prompt_logprobs"], scores);
    let body = json!({"prompt": "z", "max_tokens": 0, "echo": true, "prompt_logprobs": 0});
    let scored = harness.post(COMPLETIONS, body).await;
    assert_eq!(scored.body["choices"][0]["prompt_logprobs"][1]["122"]["rank"], 40);

    let params =
        json!({"max_tokens": 1, "temperature": 0, "n": 2, "logprobs": 1, "prompt_logprobs": 2, "output_kind": 2});
    let body = json!({"request_id": "r", "token_ids": [BOS, 97], "features": null, "sampling_params": params});
    let answer = harness.post(GENERATE, body).await.body;
    let chosen = json!({"token": "token_id:97", "token_id": 97, "logprob": -0.5});
    let entry = json!({"token": "token_id:97", "token_id": 97, "logprob": -0.5, "top_logprobs": [chosen]});
    let second = json!({"index": 1, "token_ids": [97], "finish_reason": "length", "logprobs": {"content": [entry]}});
    assert_eq!((&answer["request_id"], &answer["choices"][1]), (&json!("r"), &second));
    assert_eq!(answer["prompt_logprobs"], scores);
}

#[tokio::test]
async fn a_field_that_would_be_lost_is_refused() {
    let harness = Harness::ready().await;
    for (body, words) in [
        (json!({"token_ids": [97], "temperature": 0}), "belongs inside `sampling_params`"),
        (json!({"token_ids": [97], "sampling_params": {"model": "org/A"}}), "belongs beside `sampling_params`"),
        (json!({"token_ids": [97], "sampling_params": {"temprature": 0}}), "did you mean `temperature`"),
        (json!({"token_ids": [97], "sampling_params": {"logprobs_mode": "raw_logits"}}), "`processed_logprobs`"),
        (json!({"token_ids": [97], "sampling_params": {"bad_words": [" "]}}), "more than spaces"),
        (json!({"token_ids": [97], "features": {"mm_hashes": {}}}), "`features` is not supported"),
        (json!({"token_ids": [99_999]}), "vocabulary"),
    ] {
        harness.post(GENERATE, body).await.assert_error(400, words);
    }
    harness.post("/update_weights", json!({})).await.assert_error(400, "over NCCL");
    for path in ["/pause", "/resume", "/reset_prefix_cache", "/load_lora_adapter"] {
        harness.post(path, json!({})).await.assert_error(403, "`--allow-adapter-updates`");
    }
}

#[tokio::test]
async fn bad_words_reach_the_shard_with_and_without_a_space() {
    let harness = Harness::ready().await;
    harness.post(COMPLETIONS, json!({"prompt": "a", "bad_words": [" bc"]})).await.text();
    let admission = harness.shard.admissions().pop().unwrap();
    let words: Vec<_> = admission.sampling.unwrap().bad_words.into_iter().map(|word| word.tokens).collect();
    assert_eq!((words, admission.history), (vec![vec![98, 99], vec![32, 98, 99]], vec![BOS, 97]));
}

#[tokio::test]
async fn a_pause_holds_requests_which_then_start_in_order_of_priority() {
    let state = tempdir().unwrap();
    let harness = Harness::on_state(state.path()).await;
    let load = async |path| harness.post("/load_lora_adapter", json!({"lora_name": "policy", "lora_path": path})).await;
    let ask = |priority: i64, seed: u64| {
        let body = json!({"model": "policy", "prompt": "*", "max_tokens": 1, "priority": priority, "seed": seed});
        harness.post_in_background(COMPLETIONS, body)
    };
    assert_eq!(load("org/A").await.body, json!({"status": "ok"}));
    assert_eq!(ask(0, 0).await.unwrap().text(), "A");
    harness.post("/pause?mode=sleep", json!({})).await.assert_error(400, "`keep`, `wait` or `abort`");
    harness.post("/pause", json!({"mode": "keep"})).await.assert_error(400, "`/pause?mode=keep`");
    assert_eq!(harness.metric("lorax_paused").await, 0.0);
    assert_eq!(harness.post("/pause?mode=keep&clear_cache=false", json!({})).await.body, json!({"status": "paused"}));

    let mut held = Vec::new();
    for (seed, priority) in [(1, 5), (2, -5), (3, 0)] {
        held.push(ask(priority, seed));
        harness.until_metric("vllm:num_requests_waiting", seed as f64).await;
    }
    assert_eq!(load("org/B").await.status, 200);
    assert_eq!((&get(&harness, "/is_paused").await["is_paused"], harness.shard.admissions().len()), (&json!(true), 1));
    assert_eq!(harness.post("/resume", json!({})).await.status, 200);
    for reply in futures_util::future::join_all(held).await {
        assert_eq!(reply.unwrap().text(), "A");
    }
    // Slots are given out from the lowest.
    let mut admissions = harness.shard.admissions().split_off(1);
    admissions.sort_by_key(|admission| admission.slot);
    assert_eq!(admissions.into_iter().map(|it| it.sampling.unwrap().seed).collect::<Vec<_>>(), [2, 3, 1]);
    assert_eq!(ask(0, 0).await.unwrap().text(), "B");
}

#[tokio::test]
async fn a_pause_that_is_resumed_before_it_takes_effect_says_so() {
    let state = tempdir().unwrap();
    let harness = Harness::on_state(state.path()).await;
    harness.shard.allow_steps(0);
    let running = harness.post_in_background(COMPLETIONS, json!({"prompt": "a", "max_tokens": 4}));
    harness.until_metric("lorax_batch_current_size", 1.0).await;
    let pause = harness.post_in_background("/pause?mode=wait", json!({}));
    harness.until_metric("lorax_paused", 1.0).await;
    harness.post("/resume", json!({})).await;
    pause.await.unwrap().assert_error(400, "before the pause took effect");
    harness.shard.open();
    assert_eq!(running.await.unwrap().status, 200);
}

#[tokio::test]
async fn a_reset_empties_the_prefix_cache_and_so_does_a_plain_pause() {
    let state = tempdir().unwrap();
    let harness = Harness::on_state(state.path()).await;
    let hits = async || {
        let reply = harness.post(COMPLETIONS, json!({"prompt": "a".repeat(40), "max_tokens": 1})).await;
        reply.body["usage"]["prompt_tokens_details"]["cached_tokens"].as_u64().unwrap() > 0
    };
    assert!(!hits().await);
    for (path, still_hits) in [("/pause?clear_cache=false", true), ("/pause", false), ("/reset_prefix_cache", false)] {
        assert_eq!(harness.post(path, json!({})).await.status, 200);
        harness.post("/resume", json!({})).await;
        assert_eq!(hits().await, still_hits, "{path}");
    }
}
