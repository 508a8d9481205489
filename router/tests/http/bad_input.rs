//! Every refusal is JSON, names its cause, and never reaches the shard.

use serde_json::{Value, json};

use crate::harness::{Harness, Reply, native};

#[tokio::test]
async fn an_unknown_field_is_refused_with_the_one_that_was_meant() {
    let harness = Harness::ready().await;
    for (body, words) in [
        (native("a", json!({"adapter_ids": ["x"]})), "`parameters.adapter_ids`; did you mean `parameters.adapter_id`?"),
        (native("a", json!({"adapterId": "x"})), "did you mean `parameters.adapter_id`?"),
        (native("a", json!({"lora": "x"})), "did you mean `parameters.adapter_id`?"),
        (native("a", json!({"adapter_sorce": "x"})), "did you mean `parameters.adapter_source`?"),
        (native("a", json!({"max_tokens": 1})), "did you mean `parameters.max_new_tokens`?"),
        (native("a", json!({"temprature": 1})), "did you mean `parameters.temperature`?"),
        (native("a", json!({"stream": true})), "did you mean `stream`?"),
        (native("a", json!({"colour": 1})), "`parameters.colour`; leave it out"),
        (json!({"inputs": "a", "adapter_id": "x"}), "field `adapter_id`; did you mean `parameters.adapter_id`?"),
        (json!({"inputs": "a", "model": "x"}), "did you mean `parameters.adapter_id`?"),
        (json!({"inputs": "a", "paramters": {"adapter_id": "x"}}), "did you mean `parameters`?"),
        (json!({"prompt": "a"}), "did you mean `inputs`?"),
    ] {
        for path in ["/generate", "/generate_stream", "/"] {
            let reply = harness.post(path, body.clone()).await;
            reply.assert_error(422, words);
            assert_eq!(reply.body["error_type"], "validation");
        }
    }
    harness.post("/generate?adapter_id=x", native("a", Value::Null)).await.assert_error(422, "in the body");
    assert_eq!(harness.shard.admissions(), []);
    assert_eq!(harness.generate("a</s>", json!({"adapter_ids": null})).await.text(), "a");
}

#[tokio::test]
async fn what_is_not_built_is_refused_by_name() {
    let harness = Harness::ready().await;
    harness.generate("a", json!({"watermark": true})).await.assert_error(422, "watermark` is not supported");
    assert_eq!(harness.generate("a</s>", json!({"watermark": false})).await.text(), "a");
}

#[tokio::test]
async fn a_value_out_of_range_or_of_the_wrong_type_names_its_field() {
    let harness = Harness::ready().await;
    for (name, value) in [
        ("max_new_tokens", json!(0)),
        ("max_new_tokens", json!(-1)),
        ("max_new_tokens", json!(1u64 << 32)),
        ("max_new_tokens", json!("5")),
        ("temperature", json!(-0.1)),
        ("top_k", json!(0)),
        ("top_p", json!(0)),
        ("top_p", json!(1.5)),
        ("typical_p", json!(0)),
        ("repetition_penalty", json!(0)),
        ("frequency_penalty", json!(2.5)),
        ("presence_penalty", json!(-2.5)),
        ("best_of", json!(0)),
        ("return_k_alternatives", json!(33)),
        ("response_format", json!("json")),
        ("seed", json!(-1)),
        ("stop", json!("x")),
        ("stop", json!([""])),
        ("stop", json!(vec!["a"; 65])),
        ("truncate", json!(0)),
        ("truncate", json!(256)),
        ("details", json!(1)),
        ("adapter_id", json!(["org/A"])),
        ("adapter_source", json!("ftp")),
    ] {
        harness.generate("a", json!({name: value})).await.assert_error(422, &format!("{name}`"));
    }
    harness.generate("", Value::Null).await.assert_error(422, "`inputs`");
    harness.generate("a", json!([])).await.assert_error(422, "`parameters` must be an object");
    harness.generate("a", json!({"adapter_id": "x".repeat(4097)})).await.assert_error(422, "4096");
    harness.post("/generate", json!({"inputs": "a", "stream": true})).await.assert_error(422, "`/generate_stream`");
    harness.post("/generate", json!([])).await.assert_error(422, "JSON object");
    assert_eq!(harness.shard.admissions(), []);
}

#[tokio::test]
async fn a_request_that_is_too_long_is_told_its_size_and_the_limit() {
    let harness = Harness::with(|settings, _| settings.max_input_length = Some(100)).await;
    harness.generate(&"a".repeat(100), Value::Null).await.assert_error(422, "has 101 tokens, and the limit is 100");
    harness.generate(&"a".repeat(4 << 20), Value::Null).await.assert_error(422, "has more than 100 tokens");
    let no_room = json!({"truncate": 10, "max_new_tokens": 5000});
    harness.generate(&"a".repeat(4 << 20), no_room).await.assert_error(422, "5000 new tokens leave no room");
    let too_many = harness.generate("a", json!({"max_new_tokens": u32::MAX})).await;
    too_many.assert_error(422, "2 prompt tokens plus 4294967295 new tokens is over the limit of 256");
    assert_eq!(harness.generate(&"a".repeat(99), json!({"max_new_tokens": 156})).await.text().len(), 156);

    let small = Harness::with(|_, shard| shard.device_pages = 4).await;
    small.generate("a", json!({"max_new_tokens": 200})).await.assert_error(422, "`--pool-memory`");
    small.generate(&"a".repeat(200), Value::Null).await.assert_error(422, "`--pool-memory`");
}

#[tokio::test]
async fn errors_below_the_api_are_json_too() {
    let harness = Harness::ready().await;
    let send = async |content_type: &str, body: String| {
        let request = harness.client.post(harness.url("/generate")).header("content-type", content_type);
        Reply::of(request.body(body).send().await.unwrap()).await
    };
    let json = "application/json";
    send(json, "{".to_owned()).await.assert_error(400, "not valid JSON");
    send(json, "[".repeat(65) + &"]".repeat(65)).await.assert_error(400, "depth limit of 64");
    send(json, "[".repeat(100_000)).await.assert_error(400, "depth limit of 64");
    send(json, "{} {}".to_owned()).await.assert_error(400, "not valid JSON");
    send(json, format!("[{}0]", r#"{"a":0},"#.repeat(50_000))).await.assert_error(400, "limit of 100000 lists");
    let twice = r#"{"inputs": "a", "parameters": {"adapter_id": "org/A"}, "parameters": {"details": true}}"#;
    send(json, twice.to_owned()).await.assert_error(400, "`parameters` is given twice");
    send(json, " ".repeat((16 << 20) + 1)).await.assert_error(413, "16 MiB");
    send("application/x-www-form-urlencoded", "{}".to_owned()).await.assert_error(415, "Content-Type");
    let marked = "\u{feff}{\"inputs\": \"a</s>\"}".to_owned();
    assert_eq!(send("Application/JSON; charset=utf-8", marked).await.text(), "a");

    harness.post("/other", json!({})).await.assert_error(404, "`/other`");
    assert_eq!(harness.post("/v1/other", json!({})).await.body["error"]["code"], 404);
    let wrong_method = Reply::of(harness.get("/generate").await).await;
    wrong_method.assert_error(405, "`GET`");
    assert_eq!(wrong_method.header("allow"), "POST");
}

#[tokio::test]
async fn logits_that_are_not_finite_fail_that_request_alone() {
    let harness = Harness::ready().await;
    let neighbour = harness.post_in_background("/generate", native("ab", json!({"max_new_tokens": 200})));
    let events = harness.stream("/generate_stream", native("a!", Value::Null)).await.rest().await;
    assert_eq!(events.len(), 2);
    assert_eq!(events[1]["error_type"], "generation");
    harness.generate("!", Value::Null).await.assert_error(424, "not finite");
    assert_eq!(neighbour.await.unwrap().text(), "ab".repeat(100));
}

#[tokio::test]
async fn on_v1_a_setting_under_another_routes_name_is_refused_unless_it_also_has_ours() {
    let harness = Harness::ready().await;
    let (completions, chat) = ("/v1/completions", "/v1/chat/completions");
    for (path, theirs, value, ours, our_value) in [
        (completions, "max_new_tokens", json!(2), "max_tokens", json!(2)),
        (completions, "max_completion_tokens", json!(2), "max_tokens", json!(2)),
        (completions, "stop_sequences", json!(["x"]), "stop", json!(["x"])),
        (completions, "truncate", json!(1), "truncate_prompt_tokens", json!(1)),
        (completions, "do_sample", json!(false), "temperature", json!(0)),
        (completions, "return_full_text", json!(true), "echo", json!(true)),
        (chat, "max_new_tokens", json!(2), "max_completion_tokens", json!(2)),
        (chat, "stop_sequences", json!(["x"]), "stop", json!(["x"])),
    ] {
        let mut body = json!({"prompt": "a", "messages": [{"role": "user", "content": "a"}], theirs: value});
        let words = format!("`{theirs}` does nothing on this route; use `{ours}`");
        harness.post(path, body.clone()).await.assert_error(400, &words);
        body[ours] = our_value;
        let reply = harness.post(path, body).await;
        match path == chat {
            true => reply.assert_error(400, "chat template"),
            false => assert_eq!(reply.status, 200, "{theirs}"),
        }
    }
    let neutral = json!({"prompt": "a", "do_sample": true, "stop_sequences": [], "max_new_tokens": null});
    assert_eq!(harness.post(completions, neutral).await.status, 200);
    let templated = json!({"prompt": "a", "apply_chat_template": true});
    harness.post(completions, templated).await.assert_error(400, "`apply_chat_template` is not supported");
}

async fn with_a_template() -> Harness {
    let mut harness = Harness::unattached(|_, _| {}).await;
    harness.write("chat_template.jinja", "{{ messages[0].content }}");
    harness.attach().await.unwrap();
    harness
}

fn for_both_routes(mut fields: Value) -> Value {
    (fields["prompt"], fields["messages"]) = ("a".into(), json!([{"role": "user", "content": "a"}]));
    fields
}

#[tokio::test]
async fn on_v1_a_near_miss_or_another_servers_setting_is_refused_with_our_name_for_it() {
    let harness = with_a_template().await;
    for (name, value, words) in [
        ("temprature", json!(0), "did you mean `temperature`?"),
        ("maxTokens", json!(2), "did you mean `max_tokens`?"),
        ("TopP", json!(0.5), "did you mean `top_p`?"),
        ("sead", json!(1), "did you mean `seed`?"),
        ("max_output_tokens", json!(2), "use `max_"),
        ("maxOutputTokens", json!(2), "use `max_"),
        ("n_predict", json!(2), "use `max_"),
        ("repeat_penalty", json!(1.1), "use `repetition_penalty`"),
        ("json_schema", json!({}), "use `response_format`"),
        ("format", json!("json"), "use `response_format`"),
        ("regex", json!("a+"), "`regex`"),
        ("enable_thinking", json!(false), "`enable_thinking`"),
        ("num_beams", json!(4), "`num_beams` is not supported"),
        ("top_a", json!(0.2), "`top_a` is not supported"),
        ("options", json!({"temperature": 0}), "at the top of the body"),
    ] {
        for path in ["/v1/completions", "/v1/chat/completions"] {
            harness.post(path, for_both_routes(json!({name: value}))).await.assert_error(400, words);
        }
    }
    let thinking = json!({"messages": [{"role": "user", "content": "a"}], "enable_thinking": false});
    harness.post("/tokenize", thinking).await.assert_error(400, "use `chat_template_kwargs.enable_thinking`");
    let window = json!({"prompt": "a", "repetition_penalty": 1.1, "repeat_last_n": 64});
    harness.post("/v1/completions", window).await.assert_error(400, "`repeat_last_n` is not supported");
    assert_eq!(harness.shard.admissions(), []);
}

#[tokio::test]
async fn on_v1_fields_that_change_nothing_pass() {
    let harness = with_a_template().await;
    let body = for_both_routes(json!({
        "max_tokens": 1, "maxTokens": 1, "mode": "chat", "metadata": {"a": 1}, "store": false, "message_id": "m",
        "prompt_cache_key": "k", "service_tier": "auto", "users": 1, "keep_alive": "5m", "cache_prompt": true,
        "num_beams": 1, "top_n_sigma": -1, "mirostat": 0, "mirostat_tau": 5.0, "repeat_last_n": 64, "lora": [],
    }));
    for path in ["/v1/completions", "/v1/chat/completions"] {
        let reply = harness.post(path, body.clone()).await;
        assert_eq!(reply.status, 200, "{}", reply.body);
    }
    let whole_request = json!({"prompt": "a", "temperature": 0, "num_beams": 4, "max_tokens": 1});
    assert_eq!(harness.post("/tokenize", whole_request).await.status, 200);
}

#[tokio::test]
async fn a_whole_number_may_be_written_with_a_point() {
    let harness = Harness::ready().await;
    let body = json!({"prompt": [[97.0, 98]], "max_tokens": 8.0, "n": 1.0, "top_k": 2.0, "seed": 7.0, "logprobs": 1.0,
                      "min_tokens": 1.0, "stop_token_ids": [99.0], "truncate_prompt_tokens": -1.0});
    assert_eq!(harness.post("/v1/completions", body).await.body["usage"]["completion_tokens"], 8);
    let sampling = harness.shard.admissions().pop().unwrap().sampling.unwrap();
    assert_eq!((sampling.top_k, sampling.seed), (2, 7));
    assert_eq!(harness.generate("ab", json!({"max_new_tokens": 3.0, "truncate": 2.0})).await.text(), "aba");
    assert_eq!(harness.post("/detokenize", json!({"tokens": [97.0]})).await.body["prompt"], "a");
    harness.generate("a", json!({"max_new_tokens": 2.5})).await.assert_error(422, "whole number");
}
