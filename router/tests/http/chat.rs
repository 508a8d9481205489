//! `/v1/chat/completions`. The model repeats its prompt, and the template is the last message alone.

use serde_json::{Value, json};

use crate::harness::{BOS, EOS, Harness};

pub const PATH: &str = "/v1/chat/completions";
pub const LAST_MESSAGE: &str = "{{ bos_token }}{{ messages[-1].content }}";
const MARKERS: [&str; 5] = ["<tool_call>", "</tool_call>", "[TOOL_CALLS]", "[ARGS]", "<|python_tag|>"];

pub async fn with_template(template: &str) -> Harness {
    let mut harness = Harness::unattached(|_, info| (info.max_total_tokens, info.device_pages) = (1024, 1024)).await;
    let added = (EOS + 1..).zip(MARKERS).map(|(id, it)| (id.to_string(), json!({"content": it, "special": true})));
    let config =
        json!({"bos_token": "<s>", "chat_template": template, "added_tokens_decoder": Value::from_iter(added)});
    harness.write("tokenizer_config.json", &config.to_string());
    harness.attach().await.unwrap();
    harness
}

pub fn saying(answer: &str, mut body: Value) -> Value {
    body["messages"] = json!([{"role": "user", "content": format!("{answer}</s>")}]);
    body["split_special_tokens"] = false.into();
    body
}

pub fn tools() -> Value {
    let add = json!({"name": "add", "parameters": {"type": "object", "properties": {"a": {"type": "integer"}}}});
    json!([{"type": "function", "function": add}, {"type": "function", "function": {"name": "now"}}])
}

/// Content, calls and finish reason, which a stream must add up to as well.
pub async fn message(harness: &Harness, mut body: Value) -> Value {
    let reply = harness.post(PATH, body.clone()).await;
    assert_eq!(reply.status, 200, "{}", reply.body);
    let choice = &reply.body["choices"][0];
    let mut whole = (choice["message"]["content"].as_str().map(str::to_owned), Vec::new());
    add_calls(&mut whole.1, &choice["message"]);

    body["stream"] = true.into();
    let mut chunks = harness.stream(PATH, body).await.rest().await;
    assert_eq!(chunks.pop().unwrap(), "[DONE]");
    let mut streamed = (None::<String>, Vec::new());
    for delta in chunks.iter().map(|chunk| &chunk["choices"][0]["delta"]) {
        if let Some(piece) = delta["content"].as_str() {
            *streamed.0.get_or_insert_default() += piece;
        }
        add_calls(&mut streamed.1, delta);
    }
    assert_eq!(streamed, whole);
    assert_eq!(chunks.last().unwrap()["choices"][0]["finish_reason"], choice["finish_reason"]);
    json!([whole.0, whole.1, choice["finish_reason"]])
}

fn add_calls(calls: &mut Vec<(String, String)>, message: &Value) {
    for call in message["tool_calls"].as_array().into_iter().flatten() {
        if let Some(name) = call["function"]["name"].as_str() {
            assert_eq!((call["id"].as_str().unwrap().len(), &call["type"]), (9, &json!("function")));
            calls.push((name.to_owned(), String::new()));
        }
        let index = call["index"].as_u64().map_or(calls.len() - 1, |index| index as usize);
        calls[index].1 += call["function"]["arguments"].as_str().unwrap();
    }
}

pub fn last_grammar(harness: &Harness) -> lorax_router::pb::Grammar {
    let handle = harness.shard.admissions().last().unwrap().grammar.unwrap();
    harness.shard.state.lock().unwrap().grammars[&handle].clone()
}

pub async fn prompt_of(harness: &Harness, body: Value) -> String {
    let tokens = harness.post("/tokenize", body).await;
    assert_eq!(tokens.status, 200, "{}", tokens.body);
    let text = harness.post("/detokenize", json!({"tokens": tokens.body["tokens"]})).await;
    text.body["prompt"].as_str().unwrap().to_owned()
}

#[tokio::test]
async fn an_answer_has_openais_shape_and_one_bos() {
    let harness = with_template(LAST_MESSAGE).await;
    let options = json!({"model": "org/Q", "temperature": 0, "return_token_ids": true, "logprobs": true, "n": 2});
    let mut answer = harness.post(PATH, saying("*é", options)).await.body;
    assert!(answer["id"].take().as_str().unwrap().starts_with("chatcmpl-") && answer["created"].take().is_u64());

    let entry = |token, bytes: &[u8]| json!({"token": token, "logprob": -0.5, "bytes": bytes, "top_logprobs": []});
    let entries = [entry("Q", b"Q"), entry("�", b"\xc3"), entry("�", b"\xa9"), entry("</s>", b"</s>")];
    let choice = |index| {
        json!({"index": index, "message": {"role": "assistant", "content": "Qé"}, "logprobs": {"content": entries},
               "finish_reason": "stop", "token_ids": [b'Q', 0xc3, 0xa9, EOS]})
    };
    let expected = json!({
        "id": null, "created": null, "object": "chat.completion", "model": "org/Q", "choices": [choice(0), choice(1)],
        "usage": {"prompt_tokens": 5, "completion_tokens": 8, "total_tokens": 13,
                  "prompt_tokens_details": {"cached_tokens": 0},
                  "completion_tokens_details":
                      {"reasoning_tokens": 0, "accepted_prediction_tokens": 0, "rejected_prediction_tokens": 0}},
        "prompt_token_ids": [BOS, b'*', 0xc3, 0xa9, EOS],
    });
    assert_eq!(answer, expected);
}

#[tokio::test]
async fn a_stream_gives_each_choice_its_role_first_and_the_usage_last() {
    let harness = with_template(LAST_MESSAGE).await;
    let options = json!({"stream": true, "stream_options": {"include_usage": true}, "n": 2, "temperature": 0,
                         "max_tokens": 9, "max_completion_tokens": 2, "logprobs": true, "top_logprobs": 2});
    let chunks = harness.stream(PATH, saying("abc", options)).await.rest().await;
    let [tokens @ .., usage, _done] = chunks.as_slice() else { panic!("{chunks:?}") };
    assert_eq!((&usage["choices"], &usage["usage"]["completion_tokens"]), (&json!([]), &json!(4)));
    assert!(tokens.iter().all(|chunk| chunk["object"] == "chat.completion.chunk"));
    for index in 0..2 {
        let own: Vec<_> = tokens.iter().map(|chunk| &chunk["choices"][0]).filter(|it| it["index"] == index).collect();
        let deltas: Value = own.iter().map(|choice| json!([choice["delta"], choice["finish_reason"]])).collect();
        assert_eq!(deltas, json!([[{"role": "assistant", "content": "a"}, null], [{"content": "b"}, "length"]]));
        let top =
            json!([{"token": "b", "logprob": -0.5, "bytes": [98]}, {"token": "c", "logprob": -1.5, "bytes": [99]}]);
        assert_eq!(own[1]["logprobs"]["content"][0]["top_logprobs"], top);
    }
}

#[tokio::test]
async fn calls_are_found_though_their_markers_are_special_tokens() {
    let harness = with_template(LAST_MESSAGE).await;
    let call = json!([["add", r#"{"a": 1}"#]]);
    for (answer, content) in [
        ("Sure.\n<tool_call>\n{\"name\": \"add\", \"arguments\": {\"a\": 1}}\n</tool_call>", json!("Sure.")),
        (r#"<|python_tag|>{"name": "add", "parameters": {"a": 1}}"#, Value::Null),
        (r#"[TOOL_CALLS][{"name": "add", "arguments": {"a": 1}}]"#, Value::Null),
        (r#"[TOOL_CALLS]add[ARGS]{"a": 1}<s>"#, Value::Null),
    ] {
        let found = message(&harness, saying(answer, json!({"tools": tools()}))).await;
        assert_eq!(found, json!([content, call, "tool_calls"]));
    }
    for answer in ["", "No <tool_call> here", r#"<tool_call>{"name": "add", "argu"#] {
        assert_eq!(message(&harness, saying(answer, json!({"tools": tools()}))).await, json!([answer, [], "stop"]));
    }
    let forbidden = saying(r#"<tool_call>{"name": "now"}"#, json!({"tools": tools(), "tool_choice": "none"}));
    assert_eq!(message(&harness, forbidden).await, json!([r#"{"name": "now"}"#, [], "stop"]));
    assert!(harness.shard.admissions().iter().all(|admission| admission.grammar.is_none()));
}

#[tokio::test]
async fn a_forced_call_runs_under_a_grammar_and_says_when_it_was_cut() {
    let harness = with_template(LAST_MESSAGE).await;
    let add = r#"<tool_call>{"name": "add", "arguments": {"a": 1}}</tool_call>"#;
    let both = format!(r#"<tool_call>{{"name": "now", "arguments": {{}}}}</tool_call>{add}"#);
    let found = message(&harness, saying(&both, json!({"tools": tools(), "tool_choice": "required"}))).await;
    assert_eq!(found, json!([null, [["now", "{}"], ["add", r#"{"a": 1}"#]], "tool_calls"]));
    assert!(last_grammar(&harness).grammars.contains("now"));

    let named = json!({"type": "function", "function": {"name": "add"}});
    let allowed = json!({"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [named]}});
    for choice in [json!("add"), named, allowed] {
        let mut body = saying(add, json!({"tools": tools(), "tool_choice": choice}));
        assert_eq!(message(&harness, body.clone()).await, json!([null, [["add", r#"{"a": 1}"#]], "tool_calls"]));
        let grammars = last_grammar(&harness).grammars;
        assert!(grammars.contains(r#"{"a":{"type":"integer"}}"#) && !grammars.contains("now"));
        body["max_tokens"] = 35.into();
        assert_eq!(message(&harness, body).await, json!([null, [["add", r#"{"a":"#]], "length"]));
    }
}

#[tokio::test]
async fn without_parallel_calls_the_generation_ends_with_the_first() {
    let harness = with_template(LAST_MESSAGE).await;
    let call = r#"<tool_call>{"name": "now"}</tool_call>"#;
    let body = saying(&call.repeat(2), json!({"tools": tools(), "parallel_tool_calls": false}));
    assert_eq!(message(&harness, body.clone()).await, json!([null, [["now", "{}"]], "tool_calls"]));
    assert_eq!(harness.post(PATH, body).await.body["usage"]["completion_tokens"], 17);
}

#[tokio::test]
async fn a_strict_tool_brings_a_grammar_under_auto_and_its_calls_are_checked() {
    let harness = with_template(LAST_MESSAGE).await;
    let mut tools = tools();
    tools[0]["function"]["strict"] = true.into();
    let calling = |name, list| saying(&format!(r#"<function={name}>{{"a": {list}}}"#), json!({"tools": tools}));
    assert_eq!(message(&harness, calling("add", "[1, 2]")).await[2], "tool_calls");
    assert!(last_grammar(&harness).grammars.contains("[lazy]"));
    assert_eq!(message(&harness, calling("now", "[1, 1]")).await[2], "tool_calls");
    harness.post(PATH, calling("add", "[1, 1]")).await.assert_error(400, "the call of `add` that the model wrote");
    harness.post(PATH, calling("add", "one")).await.assert_error(400, "is malformed");
    let unread = saying("<tool_call>", json!({"tools": tools, "tool_choice": "required"}));
    harness.post(PATH, unread).await.assert_error(400, "cannot be read back");
}

#[tokio::test]
async fn a_breach_of_what_no_grammar_holds_is_an_error_on_every_route() {
    let harness = with_template(LAST_MESSAGE).await;
    let format = json!({"type": "json_schema", "schema": {"uniqueItems": true}});
    let ask = async |text: &str| {
        let prompt = format!("{text}</s>");
        let fields =
            json!({"response_format": format, "skip_special_tokens": false, "include_stop_str_in_output": true});
        let mut completion = fields.clone();
        completion["prompt"] = prompt.as_str().into();
        [
            harness.post(PATH, saying(text, fields)).await,
            harness.post("/v1/completions", completion).await,
            harness.generate(&prompt, json!({"response_format": format})).await,
        ]
    };
    assert_eq!(ask("[1, 2]").await.map(|reply| reply.status), [200; 3]);
    assert_eq!(harness.shard.state.lock().unwrap().checked, ["[1, 2]"; 3]);
    for (reply, status) in ask("[1, 1]").await.iter().zip([400, 400, 422]) {
        reply.assert_error(status, "does not obey its JSON Schema: it repeats an item");
    }
    let chunks =
        harness.stream(PATH, saying("[1, 1]", json!({"response_format": format, "stream": true}))).await.rest().await;
    assert_eq!(chunks.last().unwrap()["error"]["code"], 400);
    assert!(chunks.iter().all(|chunk| chunk["choices"][0]["finish_reason"].is_null()));
    let cut = saying("[1, 1]", json!({"response_format": format, "max_tokens": 6}));
    assert_eq!(message(&harness, cut).await, json!(["[1, 1]", [], "length"]));
}

#[tokio::test]
async fn five_stop_strings_are_within_the_default_limit() {
    let stop = ["\nclass", "\ndef", "\n#", "\nif", "\nprint"];
    let harness = with_template(LAST_MESSAGE).await;
    assert_eq!(message(&harness, saying("pass\nprint", json!({"stop": stop}))).await, json!(["pass", [], "stop"]));
}

#[tokio::test]
async fn the_operators_config_replaces_the_template_and_adds_its_end_token() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let config = r#"{"chat_template": "{{ messages[0].content }}{{ eos_token }}x", "eos_token": "<s>", "n": Infinity}"#;
    std::fs::write(&file, config).unwrap();
    let mut harness = Harness::unattached(|it, _| it.tokenizer_config_path = Some(file.path().to_owned())).await;
    harness.write("chat_template.jinja", "the model's own");
    harness.attach().await.unwrap();
    let body = json!({"messages": [{"role": "user", "content": "hi"}], "max_tokens": 9});
    assert_eq!(message(&harness, body).await, json!(["hi", [], "stop"]));

    std::fs::write(&file, "{{ messages }}").unwrap();
    assert!(harness.attach().await.unwrap_err().to_string().contains("`--tokenizer-config-path`"));
}

#[tokio::test]
async fn a_template_that_cannot_answer_says_why() {
    let body = saying("hi", json!({}));
    Harness::ready().await.post(PATH, body.clone()).await.assert_error(400, "has no chat template");
    for (template, words) in [
        (
            "{% macro no() %}{{ raise_exception('Roles must alternate') }}{% endmacro %}{{ no() }}",
            "refuses these messages: Roles must",
        ),
        ("\n{% if %}", "in tokenizer_config.json, cannot be read"),
        ("\n{{ messages[0].a.b }}", "in line 2"),
        (
            "{% set s = namespace(s='x') %}{% for _ in range(99) %}{% set s.s = s.s ~ s.s %}{% endfor %}",
            "time and memory",
        ),
        ("", "the prompt is empty"),
    ] {
        with_template(template).await.post(PATH, body.clone()).await.assert_error(400, words);
    }
}

#[tokio::test]
async fn a_bad_field_is_refused_by_its_name() {
    let harness = with_template(LAST_MESSAGE).await;
    let tool = |function: Value| json!({"tools": [{"type": "function", "function": function}]});
    let only = |message: Value| json!({"messages": [message]});
    let crowded = json!({"function": {"name": "add", "arguments": "[".repeat(200_001)}});
    for (fields, words) in [
        (json!({"messages": null}), "`messages` must be"),
        (json!({"messages": []}), "`messages` must be"),
        (only(json!("hi")), "`messages[0]` must be"),
        (only(json!({"content": "hi"})), "`messages[0].role`"),
        (only(json!({"role": "user", "content": 1})), "`messages[0].content`"),
        (only(json!({"role": "user", "content": [{"type": "image_url"}]})), "of type `image_url`"),
        (only(json!({"role": "assistant", "tool_calls": [1]})), "`messages[0].tool_calls[0].function`"),
        (only(json!({"role": "assistant", "tool_calls": [crowded]})), "the limit of 200000"),
        (tool(json!({})), "`tools[0].function.name`"),
        (tool(json!({"name": "f", "parameters": []})), "`tools[0].function.parameters`"),
        (
            json!({"tools": [{"function": {"name": "f", "parameters": {"type": "dict"}}}], "tool_choice": "f"}),
            "the type `object`",
        ),
        (json!({"tools": [tools()[0], tools()[0]]}), "two functions named `add`"),
        (json!({"tool_choice": "required"}), "`tools` must be"),
        (json!({"tools": tools(), "tool_choice": "other"}), "`other`, which is not in `tools`"),
        (json!({"tools": tools(), "tool_choice": 1}), "`tool_choice` must be"),
        (json!({"tools": tools(), "tool_choice": {"allowed_tools": {"tools": []}}}), "allowed_tools.mode` must be"),
        (json!({"thinking_token_budget": -1}), "`thinking_token_budget` must be"),
        (json!({"structured_outputs": {"regx": "a"}}), "did you mean `structured_outputs.regex`"),
        (json!({"structured_outputs": {"choice": []}}), "`structured_outputs.choice` must be"),
        (json!({"guided_json": "{"}), "`guided_json` must be"),
        (json!({"guided_regex": "a", "response_format": {"type": "json_object"}}), "exclude each other"),
        (json!({"top_logprobs": 1}), "`logprobs` must be true"),
        (json!({"max_completion_tokens": 0}), "`max_completion_tokens`"),
        (json!({"continue_final_message": true, "add_generation_prompt": true}), "`add_generation_prompt`"),
        (json!({"chat_template_kwargs": {"messages": []}}), "`chat_template_kwargs.messages`"),
        (json!({"chat_template": "x"}), "`chat_template` is not supported"),
        (json!({"functions": [{}]}), "`functions` is not supported"),
        (json!({"adapter_id": "org/Q"}), "name the adapter in `model`"),
    ] {
        let mut body = saying("hi", json!({}));
        body.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
        harness.post(PATH, body).await.assert_error(400, words);
    }
    assert!(harness.shard.admissions().is_empty());
}

#[tokio::test]
async fn a_damaged_text_file_is_rebuilt_and_then_read_no_more() {
    let harness = Harness::ready().await;
    let added = r#"{"<new>": 258}"#;
    let body = json!({"model": format!("tokens/{added}"), "prompt": "<new>"});
    for _ in 0..2 {
        std::fs::write(harness.loader.packed_path(added), added.replace("new", "old")).unwrap();
        assert_eq!(harness.post("/tokenize", body.clone()).await.body["tokens"], json!([BOS, 258]));
        assert_eq!(harness.loader.calls().len(), 2);
    }
}
