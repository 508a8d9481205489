//! What a model's `generation_config.json` and tokenizer decide for every request.

use serde_json::{Value, json};

use crate::harness::{BOS, EOS, Harness};

async fn with_generation_config(config: Value) -> (Harness, Result<(), String>) {
    let mut harness = Harness::unattached(|_, _| {}).await;
    harness.write("generation_config.json", &config.to_string());
    let attached = harness.attach().await.map_err(|error| error.to_string());
    (harness, attached)
}

#[tokio::test]
async fn generation_configs_values_are_read_as_they_were_meant() {
    for (config, expected) in [
        (json!({"top_k": 1.0}), (1.0, 1, 1.0, 0.0)),
        (
            json!({"top_k": "20", "temperature": " 0.5", "typical_p": 0.25, "presence_penalty": 1.5}),
            (0.5, 20, 0.25, 1.5),
        ),
        (json!({"temperature": "0"}), (0.0, 0, 1.0, 0.0)),
        (json!({"do_sample": false, "temperature": 0.5}), (0.0, 0, 1.0, 0.0)),
        (json!({"do_sample": "False"}), (0.0, 0, 1.0, 0.0)),
        (json!({"do_sample": true, "top_k": -1, "top_p": null}), (1.0, 0, 1.0, 0.0)),
    ] {
        let (harness, _) = with_generation_config(config.clone()).await;
        harness.post("/v1/completions", json!({"prompt": "a", "max_tokens": 1})).await.text();
        let it = harness.shard.admissions().pop().unwrap().sampling.unwrap();
        assert_eq!((it.temperature, it.top_k, it.typical_p, it.presence_penalty), expected, "{config}");
    }
    let (harness, _) = with_generation_config(json!({"eos_token_id": [98.0, "99"], "do_sample": false})).await;
    assert_eq!(harness.generate("acb", json!({"max_new_tokens": 9})).await.text(), "ac");
    harness.post("/v1/completions", json!({"prompt": "a", "max_tokens": 1, "temperature": 0.5})).await.text();
    assert_eq!(harness.shard.admissions().pop().unwrap().sampling.unwrap().temperature, 0.5);
}

#[tokio::test]
async fn a_value_that_cannot_be_read_stops_the_start_by_its_name() {
    for (name, value) in [
        ("temperature", json!("warm")),
        ("temperature", json!(-1)),
        ("top_k", json!(1.5)),
        ("top_p", json!(95)),
        ("repetition_penalty", json!(0)),
        ("do_sample", json!("maybe")),
        ("eos_token_id", json!([2, "</s>"])),
    ] {
        let error = with_generation_config(json!({name: value})).await.1.unwrap_err();
        assert!(error.contains(&format!("generation_config.json: `{name}` must be")), "{error}");
    }
}

#[tokio::test]
async fn the_tokenizers_end_token_stops_an_answer_as_those_of_generation_config_do() {
    let mut harness = Harness::unattached(|_, _| {}).await;
    harness.write("generation_config.json", &json!({"eos_token_id": b'$'}).to_string());
    harness.write("tokenizer_config.json", r#"{"eos_token": "</s>"}"#);
    harness.attach().await.unwrap();
    for (prompt, answer) in [("a</s>b$", "a"), ("a$b</s>", "a$")] {
        assert_eq!(harness.generate(prompt, json!({"max_new_tokens": 9})).await.text(), answer);
    }
}

#[tokio::test]
async fn no_end_token_is_put_after_a_prompt() {
    let mut harness = Harness::unattached(|_, _| {}).await;
    let saved = std::fs::read(harness.folder.path().join("tokenizer.json")).unwrap();
    let mut tokenizer: Value = serde_json::from_slice(&saved).unwrap();
    let processor = &mut tokenizer["post_processor"];
    processor["single"].as_array_mut().unwrap().push(json!({"SpecialToken": {"id": "</s>", "type_id": 0}}));
    processor["special_tokens"]["</s>"] = json!({"id": "</s>", "ids": [EOS], "tokens": ["</s>"]});
    harness.write("tokenizer.json", &tokenizer.to_string());
    harness.attach().await.unwrap();
    let reply = harness.post("/v1/completions", json!({"prompt": "a", "return_token_ids": true})).await;
    assert_eq!(reply.body["choices"][0]["prompt_token_ids"], json!([BOS, 97]));
    assert_eq!(harness.post("/tokenize", json!({"prompt": "a"})).await.body["tokens"], json!([BOS, 97]));
}

#[tokio::test]
async fn the_bases_suppressed_tokens_are_barred_on_every_api() {
    let (harness, _) = with_generation_config(json!({"suppress_tokens": [99, 98, 1_000_000]})).await;
    let native = ("/generate", json!({"inputs": "a", "parameters": {"max_new_tokens": 1}}));
    for (path, body) in [native, ("/v1/completions", json!({"prompt": "a", "max_tokens": 1}))] {
        assert_eq!(harness.post(path, body).await.status, 200);
        let sampling = harness.shard.admissions().pop().unwrap().sampling.unwrap();
        assert_eq!(sampling.bias_tokens, [98, 99]);
        assert!(sampling.bias_values.iter().all(|&bias| bias < -100.0));
    }
}
