//! Embeddings and classification. The fake shard's hidden state is `[token, 1, 0, 0]`.

use serde_json::{Value, json};

use crate::harness::{BOS, Harness, Reply, native, until};

const EMBEDDINGS: &str = "/v1/embeddings";
/// The softmax of `[2, 0, 0]`.
const LIKELY: f64 = 0.786_986;

#[track_caller]
fn assert_close(got: &Value, wanted: &[f64]) {
    let got: Vec<f64> = serde_json::from_value(got.clone()).unwrap_or_else(|_| panic!("{got}"));
    let is_close = got.len() == wanted.len() && got.iter().zip(wanted).all(|(a, b)| (a - b).abs() < 1e-4);
    assert!(is_close, "{got:?} is not {wanted:?}");
}

async fn embed(harness: &Harness, mode: &str, mut body: Value) -> Reply {
    body["model"] = format!("embed-{mode}/e").into();
    harness.post(EMBEDDINGS, body).await
}

#[tokio::test]
async fn each_mode_pools_its_own_tokens() {
    for (mode, wanted) in [
        ("mean", [3.0, 1.0]),
        ("mean_sqrt_length", [6.0, 2.0]),
        ("weighted_mean", [3.5, 1.0]),
        ("max", [6.0, 1.0]),
        ("last_token", [3.0 / 10_f64.sqrt(), 1.0 / 10_f64.sqrt()]),
    ] {
        let reply = embed(&Harness::ready().await, mode, json!({"input": [1, 2, 6, 3]})).await;
        assert_close(&reply.body["data"][0]["embedding"], &[wanted[0], wanted[1], 0.0, 0.0]);
    }
}

#[tokio::test]
async fn a_list_is_embedded_in_order_in_either_encoding_and_cut_before_it_is_normalised() {
    let harness = Harness::with(|settings, _| settings.max_concurrent_requests = 8).await;
    let inputs: Vec<_> = (1..=20).map(|token| vec![token; 21 - token]).collect();
    let reply = embed(&harness, "last_token", json!({"input": inputs, "normalize": false})).await;
    assert_eq!(reply.body["usage"], json!({"prompt_tokens": 210, "total_tokens": 210}));
    assert_eq!((&reply.body["object"], reply.header("x-adapter-version")), (&json!("list"), "v-e"));
    for (index, entry) in reply.body["data"].as_array().unwrap().iter().enumerate() {
        let embedding = [index as f32 + 1.0, 1.0, 0.0, 0.0];
        assert_eq!(*entry, json!({"index": index, "object": "embedding", "embedding": embedding}));
    }
    assert_eq!(harness.metric("lorax_pooled_texts_total{task=\"embed\"}").await, 20.0);
    assert_eq!(harness.metric("lorax_request_generated_tokens_count").await, 0.0);

    let short =
        embed(&harness, "last_token", json!({"input": "a", "dimensions": 1, "encoding_format": "base64"})).await;
    assert_eq!(short.body["data"][0]["embedding"], "AACAPw==");
    embed(&harness, "last_token", json!({"input": "a", "dimensions": 5})).await.assert_error(400, "at most 4");
}

#[tokio::test]
async fn a_named_prompt_goes_before_the_text_and_may_be_left_out_of_the_mean() {
    let harness = Harness::ready().await;
    let plain = embed(&harness, "mean", json!({"input": "ac"})).await;
    assert_close(&plain.body["data"][0]["embedding"], &[f64::from(BOS + 97 + 99) / 3.0, 1.0, 0.0, 0.0]);
    let parameters = json!({"adapter_id": "embed-mean/e", "prompt_name": "query"});
    let query = harness.post("/embed", native("ac", parameters)).await;
    assert_eq!((query.header("x-prompt-tokens"), &query.body), ("5", &json!({"embeddings": [98.0, 1.0, 0.0, 0.0]})));
    embed(&harness, "mean", json!({"input": "a", "prompt_name": "q"})).await.assert_error(400, "use `query`");
    embed(&harness, "mean", json!({"input": [1], "prompt_name": "query"})).await.assert_error(400, "only to texts");
}

#[tokio::test]
async fn a_text_beyond_the_models_length_is_refused_unless_it_may_be_cut() {
    let (harness, text) = (Harness::ready().await, format!("b{}", "a".repeat(220) + "z"));
    let refused = embed(&harness, "max", json!({"input": ["a", text]})).await;
    refused.assert_error(400, "`input[1]`: the prompt is too long: it has 223 tokens, and the limit is 200; shorten");
    assert_eq!(harness.shard.admissions(), []);
    for (side, highest) in [("right", 98.0), ("left", 122.0)] {
        let body =
            json!({"input": text, "truncate_prompt_tokens": -1, "truncation_side": side, "add_special_tokens": false});
        let cut = embed(&harness, "max", body).await;
        assert_eq!((cut.header("x-prompt-tokens"), &cut.body["data"][0]["embedding"][0]), ("200", &json!(highest)));
    }
}

#[tokio::test]
async fn a_text_is_classified_at_its_last_token_that_is_not_padding() {
    let harness = Harness::ready().await;
    let reply = harness.post("/classify", json!({"model": "classes/c", "input": ["aB", "a1__", "Ba"]})).await;
    let data = reply.body["data"].as_array().unwrap();
    assert_eq!(data.iter().map(|it| it["label"].clone()).collect::<Vec<_>>(), ["capital", "digit", "other"]);
    assert_close(&data[0]["probs"], &[(1.0 - LIKELY) / 2.0, LIKELY, (1.0 - LIKELY) / 2.0]);
    assert_eq!((&data[2]["num_classes"], &reply.body["model"]), (&json!(3), &json!("classes/c")));
    assert_eq!(harness.metric("lorax_pooled_texts_total{task=\"classify\"}").await, 3.0);

    for (body, wanted) in [
        (json!({"model": "classes/c", "input": "B", "use_activation": false}), [0.0, 2.0, 0.0]),
        (json!({"model": "values/v", "input": "B"}), [0.5, 1.0, 0.0]),
    ] {
        assert_close(&harness.post("/classify", body).await.body["data"][0]["probs"], &wanted);
    }
    harness.post("/classify", json!({"model": "classes/c", "input": "a!"})).await.assert_error(500, "not finite");
}

#[tokio::test]
async fn tokens_are_joined_into_entities_across_chunks() {
    let (harness, parameters) = (Harness::ready().await, json!({"adapter_id": "entities/n"}));
    let text = format!("é{}ADA 42", " ".repeat(123));
    let one = harness.post("/classify", native(&text, parameters.clone())).await.body;
    let found: Vec<_> = one
        .as_array()
        .unwrap()
        .iter()
        .map(|it| json!([it["entity_group"], it["word"], it["start"], it["end"]]))
        .collect();
    assert_eq!(
        found,
        [json!(["NAME", "ada", 124, 127]), json!(["DIGIT", "4", 128, 129]), json!(["DIGIT", "2", 129, 130])]
    );
    assert_close(&json!([one[0]["score"]]), &[LIKELY]);
    let many = harness.post("/classify_batch", json!({"inputs": ["a", text], "parameters": parameters})).await;
    assert_eq!(many.body, json!([[], one]));
}

#[tokio::test]
async fn a_model_that_is_asked_for_another_task_says_where_it_belongs() {
    let harness = Harness::ready().await;
    for (path, body, status, words) in [
        (
            "/v1/completions",
            json!({"model": "classes/c", "prompt": "a"}),
            400,
            "send `input` and `model` to `/classify`",
        ),
        ("/generate", native("a", json!({"adapter_id": "embed-mean/e"})), 422, "send texts to `/v1/embeddings`"),
        ("/classify", json!({"model": "entities/n", "input": "a"}), 400, "send `inputs` and `parameters.adapter_id`"),
        ("/classify", native("a", json!({"adapter_id": "classes/c"})), 422, "is a SEQ_CLS adapter"),
        ("/classify", json!({"input": "a"}), 400, "the base model has no classifier's head"),
        ("/classify", json!({"model": "classes/c"}), 400, "send it in `input`"),
        ("/classify_batch", json!({"inputs": "a"}), 422, "`inputs` must be a list"),
        ("/embed", json!({"input": "a"}), 422, "did you mean `inputs`?"),
        (EMBEDDINGS, json!({"model": "org/g", "input": "a"}), 400, "adapter `org/g` was not made for embeddings"),
        (EMBEDDINGS, json!({"model": "embed-dense/d", "input": "a"}), 400, "it has a Dense; drop that"),
        (EMBEDDINGS, json!({"model": "embed-mean/e", "input": ["a", ""]}), 400, "`input[1]` must be"),
        (EMBEDDINGS, json!({"model": "embed-mean/e", "input": [[]]}), 400, "`input[0]` must be"),
        ("/classify", json!({"model": "classes/c", "input": ["a", "b", null]}), 400, "`input[2]` must be"),
        ("/classify_batch", json!({"inputs": ["a", ""]}), 422, "`inputs[1]` must be a string that is not empty"),
        (EMBEDDINGS, json!({"model": "embed-mean/e", "input": []}), 400, "not empty, or a list of 1 to 8192"),
        (EMBEDDINGS, json!({"model": "embed-mean/e", "input": [[1000]]}), 400, "token id 1000"),
    ] {
        harness.post(path, body).await.assert_error(status, words);
    }
    assert_eq!(harness.shard.admissions(), []);

    let headless = Harness::with(|_, info| info.headless = true).await;
    headless.generate("a", Value::Null).await.assert_error(422, "the base model has no language-model head");
}

#[tokio::test]
async fn a_client_that_leaves_takes_its_texts_out_of_the_queue() {
    let harness = Harness::ready().await;
    harness.shard.allow_steps(0);
    let call =
        harness.post_in_background("/classify", json!({"model": "classes/c", "input": vec!["a".repeat(100); 40]}));
    until("they wait", async || harness.metric("lorax_queue_length").await > 0.0).await;
    call.abort();
    harness.until_metric("lorax_queue_length", 0.0).await;
}
