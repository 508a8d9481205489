//! `prediction`, and how drafts are reported.

use lorax_router::{CostModel, KeyFlags, Keys, Secret, Settings, pb};
use serde_json::{Value, json};

use crate::harness::{EOS, Harness, Reply, native};

/// The fake model repeats its prompt, so a request can draft from that once it has found its place there.
const TEXT: &str = "xAxBxCxDxExFxGxHxIxJxKxLxMxNxOxPxQxRxSxTxUxVxWxXxYxZ";

async fn speculating(adjust: impl FnOnce(&mut Settings, &mut pb::ShardInfo)) -> Harness {
    let mut harness = Harness::unattached(|settings, info| {
        info.max_step_sampled_tokens = 32;
        adjust(settings, info);
    })
    .await;
    harness.cost_model = CostModel { step_seconds: 1.0, info: harness.info.clone(), ..CostModel::default() };
    harness.cost_model.info.weight_bytes = 1 << 40;
    harness.attach().await.unwrap();
    harness
}

/// Gives the text, and the drafts that were accepted and rejected.
async fn complete(harness: &Harness, key: &str, mut body: Value) -> (String, u64, u64) {
    (body["prompt"], body["max_tokens"]) = (TEXT.into(), TEXT.len().into());
    let reply = Reply::to(harness.client.post(harness.url("/v1/completions")).bearer_auth(key).json(&body)).await;
    let details = &reply.body["usage"]["completion_tokens_details"];
    let [accepted, rejected] = ["accepted", "rejected"].map(|it| details[format!("{it}_prediction_tokens")].as_u64());
    (reply.body["choices"][0]["text"].as_str().unwrap().to_owned(), accepted.unwrap(), rejected.unwrap())
}

fn predicting(content: impl Into<Value>) -> Value {
    json!({"prediction": {"type": "content", "content": content.into()}})
}

#[tokio::test]
async fn a_prediction_in_any_form_saves_steps_and_changes_nothing() {
    let harness = speculating(|settings, _| settings.prefix_caching = false).await;
    let (text, unaided, _) = complete(&harness, "", json!({})).await;
    assert_eq!(text, TEXT);
    let parts = json!([{"type": "text", "text": &TEXT[..9]}, {"type": "text", "text": &TEXT[9..]}]);
    for content in [json!(TEXT), parts, json!(TEXT.as_bytes()), json!(TEXT.to_owned() + &"é".repeat(140_000))] {
        let (text, accepted, rejected) = complete(&harness, "", predicting(content)).await;
        assert!(text == TEXT && accepted >= 42 && accepted > unaided && rejected == 0, "{accepted} and {rejected}");
    }
    let (text, _, rejected) = complete(&harness, "", predicting(TEXT.replace(['F', 'P'], "-"))).await;
    assert!(text == TEXT && rejected > 0);
    assert_eq!(complete(&harness, "", predicting("")).await.0, TEXT);
}

#[tokio::test]
async fn a_token_that_the_tokenizer_has_and_the_model_lacks_is_never_drafted() {
    let harness = speculating(|_, info| info.vocab_size = EOS).await;
    let (text, accepted, rejected) = complete(&harness, "", predicting(TEXT.replace('P', "P</s>"))).await;
    assert!(text == TEXT && accepted >= 42 && rejected == 0, "{accepted} and {rejected}");
}

#[tokio::test]
async fn a_stop_string_among_accepted_drafts_ends_the_answer_there() {
    let (harness, mut body) = (speculating(|_, _| {}).await, predicting(TEXT));
    body["stop"] = "xG".into();
    let (text, accepted, _) = complete(&harness, "", body).await;
    assert!(text == TEXT[..12] && (1..14).contains(&accepted), "{text} with {accepted}");
}

#[tokio::test]
async fn a_malformed_prediction_is_refused_and_with_speculation_off_a_good_one_is_ignored() {
    let harness = speculating(|settings, _| settings.speculative_tokens = 0).await;
    assert_eq!(complete(&harness, "", predicting(TEXT)).await, (TEXT.to_owned(), 0, 0));
    for (prediction, words) in [
        (json!("text"), "`prediction` must be an object whose `type` is `content`"),
        (json!({"type": "content", "content": [{"type": "image"}]}), "`prediction` must be"),
        (json!({"type": "content", "content": [5000]}), "`prediction` has token id 5000"),
    ] {
        let reply = harness.post("/v1/completions", json!({"prompt": "a", "prediction": prediction})).await;
        assert!(reply.status == 400 && reply.body.to_string().contains(words), "{}", reply.body);
    }
}

#[tokio::test]
async fn drafts_are_counted_in_details_headers_and_metrics() {
    let harness = speculating(|_, _| {}).await;
    let body = native("abc", json!({"adapter_id": "org/A", "max_new_tokens": 60, "details": true}));
    let reply = harness.post("/generate", body).await;
    let details = &reply.body["details"];
    let skipped = details["tokens"].as_array().unwrap().iter().filter(|token| token["skipped"] == true).count();
    assert!(reply.body["generated_text"] == "abc".repeat(20) && skipped > 30, "{}", reply.body);
    assert_eq!(details["skipped_tokens"], skipped);
    assert_eq!(reply.headers["x-skipped-tokens"], skipped.to_string());
    harness.until_metric("lorax_request_skipped_tokens_sum", skipped as f64).await;
    assert_eq!(harness.metric(r#"lorax_adapter_accepted_draft_tokens_total{adapter="org/A"}"#).await, skipped as f64);
    assert_eq!(harness.metric("lorax_steps_total").await, (60 - skipped) as f64);

    let (_, _, rejected) = complete(&harness, "", predicting(TEXT.replace('P', "-"))).await;
    let series = r#"lorax_adapter_rejected_draft_tokens_total{adapter="__base_model__"}"#;
    assert!(rejected > 0 && harness.metric(series).await == rejected as f64);
}

#[tokio::test]
async fn what_an_adapter_wrote_is_drafted_only_for_the_same_key_and_salt() {
    let api = vec![Secret::new("first"), Secret::new("second")];
    let keys = Keys::new(KeyFlags { api, admin: None, metrics: None, file: None }).unwrap();
    let (harness, body) = (speculating(|settings, _| settings.keys = keys).await, json!({"model": "org/A"}));
    let unaided = complete(&harness, "first", body.clone()).await;
    assert!(complete(&harness, "first", body.clone()).await.1 > unaided.1);
    assert_eq!(complete(&harness, "second", body).await, unaided);
    assert_eq!(complete(&harness, "first", json!({"model": "org/A", "cache_salt": "mine"})).await, unaided);
    assert_eq!(complete(&harness, "first", json!({"model": "org/B"})).await, unaided);
}
