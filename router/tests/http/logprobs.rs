//! `echo`, `logprobs` and `best_of` on `/v1/completions`.

use serde_json::{Value, json};

use crate::harness::{BOS, Harness};

const PATH: &str = "/v1/completions";

#[tokio::test]
async fn echo_gives_an_entry_for_each_prompt_token_and_then_the_new_one() {
    let harness = Harness::ready().await;
    let body = json!({"prompt": "aé", "echo": true, "logprobs": 2, "max_tokens": 1, "temperature": 0});
    let choice = harness.post(PATH, body).await.body["choices"][0].take();
    let expected = json!({
        "tokens": ["<s>", "a", r"bytes:\xc3", r"bytes:\xa9", "a"],
        "token_logprobs": [null, -1.5, -1.5, -1.5, -0.5],
        "top_logprobs": [
            null,
            {"a": -1.5, "b": -2.5},
            {r"bytes:\xc3": -1.5, r"bytes:\xc4": -2.5},
            {r"bytes:\xa9": -1.5, r"bytes:\xaa": -2.5},
            {"a": -0.5, "b": -1.5},
        ],
        "text_offset": [0, 0, 1, 1, 2],
    });
    assert_eq!((&choice["text"], &choice["logprobs"]), (&json!("aéa"), &expected));
}

#[tokio::test]
async fn no_new_tokens_scores_the_prompt_alone() {
    let harness = Harness::ready().await;
    let mut body =
        json!({"prompt": [[BOS, 97], [98]], "echo": true, "logprobs": 0, "max_tokens": 0, "return_token_ids": true});
    let reply = harness.post(PATH, body.clone()).await;
    let expected = json!([
        {"index": 0, "text": "<s>a", "finish_reason": "length", "token_ids": [], "prompt_token_ids": [BOS, 97], "logprobs":
            {"tokens": ["<s>", "a"], "token_logprobs": [null, -1.5], "top_logprobs": [null, {"a": -1.5}], "text_offset": [0, 3]}},
        {"index": 1, "text": "b", "finish_reason": "length", "token_ids": [], "prompt_token_ids": [98], "logprobs":
            {"tokens": ["b"], "token_logprobs": [null], "top_logprobs": [null], "text_offset": [0]}},
    ]);
    let usage = json!({"prompt_tokens": 3, "completion_tokens": 0, "total_tokens": 3,
                       "prompt_tokens_details": {"cached_tokens": 0},
                       "completion_tokens_details": {"accepted_prediction_tokens": 0, "rejected_prediction_tokens": 0}});
    assert_eq!((&reply.body["choices"], &reply.body["usage"]), (&expected, &usage));

    (body["stream"], body["stream_options"]) = (true.into(), json!({"include_usage": true}));
    let events = harness.stream(PATH, body).await.rest().await;
    for event in &events[..2] {
        let choice = &event["choices"][0];
        assert_eq!(*choice, expected[choice["index"].as_u64().unwrap() as usize]);
    }
    assert_eq!((&events[2]["usage"], events.len()), (&usage, 4));

    let before = harness.shard.admissions().len();
    let body = json!({"prompt": [[BOS, 97], [98]], "echo": true, "logprobs": 0, "max_tokens": 0, "n": 2});
    let reply = harness.post(PATH, body).await;
    for (index, choice) in reply.body["choices"].as_array().unwrap().iter().enumerate() {
        assert_eq!((&choice["index"], &choice["logprobs"]), (&json!(index), &expected[index / 2]["logprobs"]));
    }
    assert_eq!((&reply.body["choices"][3]["text"], &reply.body["usage"]), (&json!("b"), &usage));
    assert_eq!(harness.shard.admissions().len() - before, 2, "each prompt runs once");
}

#[tokio::test]
async fn the_echo_is_the_prompt_as_written_unless_it_was_cut() {
    let harness = Harness::ready().await;
    for (prompt, truncate, expected) in [
        (json!("abc"), json!(null), "abcab"),
        (json!("abc"), json!(5), "abcab"),
        (json!("abc"), json!(2), "bcbc"),
        (json!([97, 98, 99]), json!(2), "bcbc"),
    ] {
        let body = json!({"prompt": prompt, "echo": true, "max_tokens": 2, "truncate_prompt_tokens": truncate});
        assert_eq!(harness.post(PATH, body).await.text(), expected);
    }
}

/// Adds a chunk's choice to what has come of it so far.
fn join(whole: &mut Value, part: &Value) {
    match (whole, part) {
        (_, Value::Null) => {}
        (Value::String(whole), Value::String(part)) => whole.push_str(part),
        (Value::Array(whole), Value::Array(part)) => whole.extend(part.iter().cloned()),
        (whole @ Value::Object(_), Value::Object(part)) => {
            part.iter().for_each(|(name, it)| join(&mut whole[name], it))
        }
        (whole, part) => *whole = part.clone(),
    }
}

#[tokio::test]
async fn a_streams_chunks_join_to_the_whole_answer() {
    let harness = Harness::ready().await;
    for seed in 0..32 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let mut body = json!({
            "prompt": ["a🦜<s>日本END", "é".repeat(100) + "</s>"], "n": 2, "seed": seed, "stop": "END",
            "max_tokens": rng.u32(1..20), "echo": rng.bool(), "logprobs": rng.bool().then(|| rng.u32(..9)),
            "skip_special_tokens": rng.bool(), "include_stop_str_in_output": rng.bool(), "return_token_ids": rng.bool(),
        });
        // Or else only the second would count cached tokens.
        body["cache_salt"] = format!("whole {seed}").into();
        let whole = harness.post(PATH, body.clone()).await.body;
        body["cache_salt"] = format!("streamed {seed}").into();
        body["stream"] = true.into();
        body["stream_options"] = json!({"include_usage": true, "continuous_usage_stats": true});
        let events = harness.stream(PATH, body).await.rest().await;

        let [chunks @ .., last, _done] = events.as_slice() else { panic!("seed {seed}") };
        let (mut joined, mut counts) = (json!([null, null, null, null]), [0; 4]);
        for chunk in chunks {
            let index = chunk["choices"][0]["index"].as_u64().unwrap() as usize;
            join(&mut joined[index], &chunk["choices"][0]);
            counts[index] += 1;
            assert_eq!((&chunk["usage"]["completion_tokens"], &chunk["id"]), (&counts[index].into(), &last["id"]));
        }
        assert_eq!((&joined, &last["usage"]), (&whole["choices"], &whole["usage"]), "seed {seed}");
    }
}

#[tokio::test]
async fn best_of_keeps_each_prompts_likeliest_samples_and_counts_all() {
    let harness = Harness::with(|settings, _| settings.max_best_of = 4).await;
    let body = json!({"prompt": ["a", "b"], "n": 2, "best_of": 4, "seed": 2, "max_tokens": 1, "logprobs": 0});
    let reply = harness.post(PATH, body).await;
    let summary = |it: &Value| json!([it["index"], it["text"], it["logprobs"]["token_logprobs"][0]]);
    let choices: Value = reply.body["choices"].as_array().unwrap().iter().map(summary).collect();
    assert_eq!(choices, json!([[0, "a", -0.5], [1, "a", -0.625], [2, "b", -0.5], [3, "b", -0.625]]));
    assert_eq!(reply.body["usage"]["completion_tokens"], 8);

    let openais_default = harness.post(PATH, json!({"prompt": "a", "n": 5, "best_of": 1})).await;
    assert_eq!(openais_default.body["choices"].as_array().unwrap().len(), 5);
}
