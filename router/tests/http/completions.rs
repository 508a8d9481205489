//! `/v1/completions`.

use serde_json::{Value, json};

use crate::harness::{BOS, Harness};

const PATH: &str = "/v1/completions";

fn column(items: &[Value], pointer: &str) -> Value {
    items.iter().map(|item| item.pointer(pointer).cloned().unwrap_or_default()).collect()
}

#[tokio::test]
async fn a_completion_has_openais_envelope_and_the_adapter_in_model() {
    let harness = Harness::ready().await;
    let body =
        json!({"model": "org/A", "prompt": "*b", "max_tokens": 2, "seed": 0, "logprobs": 0, "return_token_ids": true});
    let mut reply = harness.post(PATH, body).await;
    assert_eq!(reply.header("x-adapter-version"), "v-A");
    assert!(reply.body["id"].take().as_str().unwrap().starts_with("cmpl-"));
    assert!(reply.body["created"].take().as_u64().unwrap() > 1_700_000_000);
    let logprobs = json!({
        "tokens": ["A", "b"], "token_logprobs": [-0.5, -0.5], "top_logprobs": [{"A": -0.5}, {"b": -0.5}],
        "text_offset": [0, 1],
    });
    let expected = json!({
        "id": null, "created": null, "object": "text_completion", "model": "org/A",
        "choices": [{
            "index": 0, "text": "Ab", "logprobs": logprobs, "finish_reason": "length", "token_ids": [65, 98],
            "prompt_token_ids": [BOS, 42, 98],
        }],
        "usage": {"prompt_tokens": 3, "completion_tokens": 2, "total_tokens": 5,
                  "prompt_tokens_details": {"cached_tokens": 0},
                  "completion_tokens_details": {"accepted_prediction_tokens": 0, "rejected_prediction_tokens": 0}},
    });
    assert_eq!(reply.body, expected);
}

#[tokio::test]
async fn the_base_model_answers_to_its_names() {
    let harness = Harness::with(|settings, _| settings.served_model_names = vec!["chat".to_owned()]).await;
    for (model, named) in [(Some("org/base"), "org/base"), (Some("chat"), "chat"), (Some(""), "chat"), (None, "chat")] {
        let reply = harness.post(PATH, json!({"model": model, "prompt": "*</s>", "user": "me"})).await;
        assert_eq!((reply.text(), &reply.body["model"]), ("*", &json!(named)));
        assert_eq!(reply.body["choices"][0]["finish_reason"], "stop");
    }
}

#[tokio::test]
async fn max_tokens_is_sixteen_if_absent_and_the_whole_context_if_null() {
    let harness = Harness::ready().await;
    assert_eq!(harness.post(PATH, json!({"prompt": "a</s>", "ignore_eos": true})).await.text().len(), 8);
    assert_eq!(harness.post(PATH, json!({"prompt": [97], "max_tokens": null})).await.text().len(), 255);
}

#[tokio::test]
async fn choices_are_ordered_by_prompt_then_sample_and_samples_have_their_own_seeds() {
    let harness = Harness::ready().await;
    let reply = harness.post(PATH, json!({"prompt": ["a", [98, 99]], "n": 2, "max_tokens": 2, "seed": 7})).await;
    let choices = reply.body["choices"].as_array().unwrap();
    assert_eq!(column(choices, "/text"), json!(["aa", "aa", "bc", "bc"]));
    assert_eq!(column(choices, "/index"), json!([0, 1, 2, 3]));
    assert_eq!(
        reply.body["usage"],
        json!({"prompt_tokens": 4, "completion_tokens": 8, "total_tokens": 12,
               "prompt_tokens_details": {"cached_tokens": 0},
               "completion_tokens_details": {"accepted_prediction_tokens": 0, "rejected_prediction_tokens": 0}})
    );
    let seeds: Vec<_> =
        harness.shard.admissions().iter().map(|admission| admission.sampling.as_ref().unwrap().seed).collect();
    assert_eq!(seeds, [7, 8, 7, 8]);
}

#[tokio::test]
async fn a_list_longer_than_the_admission_limit_is_fed_in_gradually() {
    let harness = Harness::with(|settings, _| settings.max_concurrent_requests = 8).await;
    let prompts: Vec<_> = (100..200).map(|number| number.to_string()).collect();
    let reply = harness.post(PATH, json!({"prompt": prompts, "max_tokens": 3})).await;
    assert_eq!(column(reply.body["choices"].as_array().unwrap(), "/text"), json!(prompts));
}

#[tokio::test]
async fn an_admitted_list_waits_for_room_where_a_new_request_is_refused() {
    let harness = Harness::with(|settings, _| settings.max_concurrent_requests = 8).await;
    harness.shard.allow_steps(0);
    let others: Vec<_> = (0..7).map(|_| harness.post_in_background(PATH, json!({"prompt": "x"}))).collect();
    harness.until_metric("lorax_request_count", 7.0).await;
    let list = harness.post_in_background(PATH, json!({"prompt": ["a", "b"], "max_tokens": 1}));
    harness.until_metric("lorax_request_count", 8.0).await;
    harness.post(PATH, json!({"prompt": ["c", "d"]})).await.assert_error(429, "`--max-concurrent-requests`");
    harness.shard.open();
    assert_eq!(column(list.await.unwrap().body["choices"].as_array().unwrap(), "/text"), json!(["a", "b"]));
    for other in others {
        assert_eq!(other.await.unwrap().status, 200);
    }
}

#[tokio::test]
async fn a_stream_never_shows_the_stop_string_and_ends_with_usage_and_done() {
    let harness = Harness::ready().await;
    let mut body = json!({"prompt": "aEbEND", "stop": "END", "max_tokens": 6});
    assert_eq!(harness.post(PATH, body.clone()).await.text(), "aEb");

    (body["stream"], body["stream_options"]) = (true.into(), json!({"include_usage": true}));
    let events = harness.stream(PATH, body).await.rest().await;
    assert_eq!(column(&events[..6], "/choices/0/text"), json!(["a", "", "Eb", "", "", ""]));
    assert_eq!(column(&events[..6], "/choices/0/finish_reason"), json!([null, null, null, null, null, "stop"]));
    assert_eq!((&events[6]["choices"], &events[6]["usage"]["completion_tokens"]), (&json!([]), &json!(6)));
    assert_eq!(events[7..], ["[DONE]"]);
}

#[tokio::test]
async fn text_held_back_for_a_stop_string_comes_out_when_the_answer_ends() {
    let harness = Harness::ready().await;
    assert_eq!(harness.post(PATH, json!({"prompt": "aEN</s>", "stop": ["END"]})).await.text(), "aEN");
    assert_eq!(harness.post(PATH, json!({"prompt": "aEND", "stop": ["END"], "max_tokens": 3})).await.text(), "aEN");
}

#[tokio::test]
async fn a_server_may_take_no_sampling_defaults_from_generation_config() {
    let mut harness = Harness::unattached(|settings, _| settings.follows_generation_config = false).await;
    harness.write("generation_config.json", r#"{"temperature": 0.5, "top_k": 20}"#);
    harness.attach().await.unwrap();
    harness.post(PATH, json!({"prompt": "a"})).await.text();
    let sampling = harness.shard.admissions().pop().unwrap().sampling.unwrap();
    assert_eq!((sampling.temperature, sampling.top_k), (1.0, 0));
}

#[tokio::test]
async fn omitted_sampling_fields_follow_generation_config() {
    let mut harness = Harness::unattached(|_, _| {}).await;
    harness.write("generation_config.json", r#"{"temperature": 0.5, "top_k": 20, "top_p": 0.75}"#);
    harness.attach().await.unwrap();
    for (body, expected) in [
        (json!({"prompt": "a"}), (0.5, 20, 0.75)),
        (json!({"prompt": "a", "temperature": 2, "top_k": -1}), (2.0, 0, 0.75)),
        (json!({"prompt": "a", "temperature": 0}), (0.0, 0, 1.0)),
    ] {
        harness.post(PATH, body).await.text();
        let sampling = harness.shard.admissions().pop().unwrap().sampling.unwrap();
        assert_eq!((sampling.temperature, sampling.top_k, sampling.top_p), expected);
        assert!(sampling.raw_logprobs);
    }
}

#[tokio::test]
async fn what_would_change_the_output_or_name_an_adapter_is_refused() {
    let harness = Harness::ready().await;
    for (mut body, words) in [
        (json!({"suffix": "b"}), "`suffix` is not supported"),
        (json!({"structural_tag": {}}), "`structural_tag` is not supported"),
        (json!({"max_tokens": 0}), "unless `echo`"),
        (json!({"min_tokens": 17}), "`min_tokens` must be at most the limit on new tokens, which is 16"),
        (json!({"logprobs": 33}), "`logprobs` must be a whole number from 0 to 32"),
        (json!({"logit_bias": {"300": 5}}), "`logit_bias` has token id 300"),
        (json!({"logit_bias": {"a": 5}}), "`logit_bias` must be"),
        (json!({"stop_token_ids": [300]}), "`stop_token_ids` has token id 300"),
        (json!({"stop_token_ids": vec![1; 1025]}), "0 to 1024 token ids"),
        (json!({"truncate_prompt_tokens": 1, "truncation_side": "right"}), "`truncation_side` is not supported"),
        (json!({"logprob_token_ids": [1]}), "`logprob_token_ids` is not supported"),
        (json!({"repetition_detection": {"min_count": 2}}), "`repetition_detection` is not supported"),
        (json!({"structural_tag": "{}"}), "`structural_tag` is not supported"),
        (json!({"thinking_token_budget": 8}), "`thinking_token_budget` is not supported"),
        (json!({"truncate_prompt_tokens": 0}), "`truncate_prompt_tokens`"),
        (json!({"min_p": 1.5}), "`min_p` must be a number of at least 0 and at most 1"),
        (json!({"best_of": 3}), "`--max-best-of`"),
        (json!({"best_of": 2, "n": 3}), "`best_of` must be at least `n`"),
        (json!({"best_of": 2, "stream": true}), "in a stream"),
        (json!({"n": 129}), "`n` must be a whole number from 1 to 128"),
        (json!({"top_k": -2}), "`top_k`"),
        (json!({"adapter_id": "org/A"}), "name the adapter in `model`"),
        (json!({"lora_request": {"name": "A"}}), "name the adapter in `model`"),
        (json!({"modle": "org/A"}), "name the adapter in `model`"),
        (json!({"parameters": {"adapter_id": "org/A"}}), "`parameters`"),
        (json!({"prompt": [1, 300]}), "token id 300"),
        (json!({"prompt": [1, -1]}), "`prompt`"),
        (json!({"prompt": []}), "empty"),
        (json!({"prompt": ["a", "a".repeat(250)]}), "too long"),
        (json!({"prompt": vec!["a"; 129], "n": 128}), "16384"),
    ] {
        body.as_object_mut().unwrap().entry("prompt").or_insert("a".into());
        let reply = harness.post(PATH, body).await;
        reply.assert_error(400, words);
        assert_eq!(reply.body["error"]["type"], "invalid_request_error");
    }
    assert_eq!(harness.shard.admissions(), []);
}

#[tokio::test]
async fn the_samplers_fields_reach_the_shard_over_generation_configs() {
    let mut harness = Harness::unattached(|_, _| {}).await;
    harness.write("generation_config.json", r#"{"eos_token_id": 257, "min_p": 0.25, "repetition_penalty": 1.5}"#);
    harness.attach().await.unwrap();
    let admitted = async |body| {
        harness.post(PATH, body).await.text();
        harness.shard.admissions().pop().unwrap()
    };
    let defaults = admitted(json!({"prompt": "a", "min_p": null})).await.sampling.unwrap();
    assert_eq!((defaults.min_p, defaults.repetition_penalty), (0.25, 1.5));

    let admission = admitted(json!({
        "prompt": "a", "min_p": 0, "repetition_penalty": 1, "frequency_penalty": 0.5, "presence_penalty": -1,
        "logit_bias": {"9": -1e9, "7": 2.5}, "min_tokens": 3, "stop_token_ids": [5],
    }))
    .await;
    let it = admission.sampling.unwrap();
    assert_eq!((it.min_p, it.repetition_penalty, it.frequency_penalty, it.presence_penalty), (0.0, 1.0, 0.5, -1.0));
    assert_eq!((it.bias_tokens, it.bias_values), (vec![7, 9], vec![2.5, -100.0]));
    assert_eq!((it.min_tokens, admission.end_tokens), (3, vec![257, 5]));
}

#[tokio::test]
async fn vllms_extras_shape_the_text() {
    let harness = Harness::ready().await;
    for (body, text, reason) in [
        (json!({"prompt": "abc", "stop_token_ids": [99]}), "ab", "stop"),
        (json!({"prompt": "abc", "stop_token_ids": [99], "include_stop_str_in_output": true}), "abc", "stop"),
        (json!({"prompt": "a</s>bc", "stop_token_ids": [99], "ignore_eos": true}), "ab", "stop"),
        (json!({"prompt": "abc", "stop_token_ids": [99], "stop": "bc"}), "ab", "stop"),
        (json!({"prompt": "a<s>b</s>", "skip_special_tokens": false}), "a<s>b", "stop"),
        (json!({"prompt": "a.", "stop": ".", "min_tokens": 1}), "a", "stop"),
        (json!({"prompt": "a.", "stop": ".", "min_tokens": 2}), "a.a", "stop"),
        (json!({"prompt": "abcd", "truncate_prompt_tokens": 2, "max_tokens": 3}), "cdc", "length"),
        (
            json!({"prompt": "a".repeat(999) + &"b".repeat(253), "truncate_prompt_tokens": -1, "max_tokens": 3}),
            "bbb",
            "length",
        ),
    ] {
        let reply = harness.post(PATH, body.clone()).await;
        assert_eq!((reply.text(), &reply.body["choices"][0]["finish_reason"]), (text, &json!(reason)), "{body}");
    }
    let bare = harness.post(PATH, json!({"prompt": "a", "add_special_tokens": false})).await;
    assert_eq!(bare.body["usage"]["prompt_tokens"], 1);
}

#[tokio::test]
async fn a_failure_in_mid_stream_is_the_last_event_with_the_usual_body() {
    let harness = Harness::ready().await;
    let events = harness.stream(PATH, json!({"prompt": "a!", "stream": true})).await.rest().await;
    assert_eq!((events.len(), &events[1]["error"]["code"]), (2, &json!(500)));
}

#[tokio::test]
async fn a_cached_prefix_is_shared_only_under_the_same_salt() {
    let harness = Harness::ready().await;
    let mut hits = Vec::new();
    for salt in [json!("ours"), json!("theirs"), json!(null), json!("ours")] {
        harness.post("/v1/completions", json!({"prompt": "a".repeat(40), "cache_salt": salt})).await.text();
        hits.push(harness.metric("lorax_prefix_hit_tokens_total").await > 0.0);
    }
    assert_eq!(hits, [false, false, false, true]);
}
