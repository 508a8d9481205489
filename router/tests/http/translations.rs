//! `/v1/responses` and `/v1/messages`. The model repeats its prompt.

use lorax_router::{KeyFlags, Keys};
use serde_json::{Value, json};

use crate::chat::{LAST_MESSAGE, PATH, last_grammar, with_template};
use crate::harness::{EOS, Harness, Reply};

const RESPONSES: &str = "/v1/responses";
const MESSAGES: &str = "/v1/messages";
const OUTPUT: &str = r#"<think>Hm.</think>Wait.<tool_call>{"name": "add", "arguments": {"a": 1}}</tool_call>"#;

fn merged(mut body: Value, more: Value) -> Value {
    body.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    body
}

fn parameters() -> Value {
    json!({"type": "object", "properties": {"a": {"type": "integer"}}})
}

/// A request in the route's form, which the model answers with `text`.
fn saying(path: &str, text: &str, more: Value) -> Value {
    let text = format!("{text}</s>");
    let body = match path {
        RESPONSES => json!({"input": text, "tools": [{"type": "function", "name": "add", "parameters": parameters()}]}),
        _ => json!({"messages": [{"role": "user", "content": text}], "max_tokens": 200,
                    "tools": [{"name": "add", "input_schema": parameters()}]}),
    };
    merged(merged(body, json!({"split_special_tokens": false})), more)
}

async fn events(harness: &Harness, path: &str, body: Value) -> Vec<Value> {
    harness.stream(path, merged(body, json!({"stream": true}))).await.rest().await
}

fn without_ids(mut items: Value) -> Value {
    for item in items.as_array_mut().unwrap() {
        item.as_object_mut().unwrap().retain(|name, _| !name.ends_with("id"));
    }
    items
}

#[tokio::test]
async fn a_response_lists_reasoning_text_and_calls_and_its_stream_adds_up_to_it() {
    let (harness, body) = (with_template(LAST_MESSAGE).await, saying(RESPONSES, OUTPUT, json!({"model": "org/Q"})));
    let mut whole = harness.post(RESPONSES, body.clone()).await.body;
    let output = json!([
        {"type": "reasoning", "status": "completed", "summary": [], "content": [{"type": "reasoning_text", "text": "Hm."}]},
        {"type": "message", "status": "completed", "role": "assistant",
         "content": [{"type": "output_text", "text": "Wait.", "annotations": []}]},
        {"type": "function_call", "status": "completed", "name": "add", "arguments": r#"{"a": 1}"#},
    ]);
    assert_eq!(without_ids(whole["output"].take()), output);
    assert_eq!((&whole["status"], &whole["model"]), (&json!("completed"), &json!("org/Q")));
    assert_eq!(whole["usage"]["output_tokens_details"]["reasoning_tokens"], 3);

    let events = events(&harness, RESPONSES, body).await;
    assert!(events.iter().enumerate().all(|(place, event)| event["sequence_number"] == place));
    let mut kinds: Vec<_> = events.iter().map(|event| &event["type"].as_str().unwrap()["response.".len()..]).collect();
    kinds.dedup();
    let expected = "created in_progress \
        output_item.added content_part.added reasoning_text.delta reasoning_text.done content_part.done output_item.done \
        output_item.added content_part.added output_text.delta output_text.done content_part.done output_item.done \
        output_item.added function_call_arguments.delta function_call_arguments.done output_item.done completed";
    assert_eq!(kinds.join(" "), expected);
    for (index, text) in ["Hm.", "Wait.", r#"{"a": 1}"#].into_iter().enumerate() {
        let own = events.iter().filter(|event| event["output_index"] == index);
        assert_eq!(own.filter_map(|event| event["delta"].as_str()).collect::<String>(), text);
    }
    assert_eq!(without_ids(events.last().unwrap()["response"]["output"].clone()), output);
}

#[tokio::test]
async fn a_message_has_a_block_for_each_and_its_stream_adds_up_to_it() {
    let (harness, body) = (with_template(LAST_MESSAGE).await, saying(MESSAGES, OUTPUT, json!({})));
    let mut whole = harness.post(MESSAGES, body.clone()).await.body;
    let content = json!([
        {"type": "thinking", "thinking": "Hm.", "signature": ""},
        {"type": "text", "text": "Wait."},
        {"type": "tool_use", "name": "add", "input": {"a": 1}},
    ]);
    assert_eq!((without_ids(whole["content"].take()), &whole["stop_reason"]), (content, &json!("tool_use")));
    let count = harness.post("/v1/messages/count_tokens", merged(body.clone(), json!({"max_tokens": null}))).await;
    assert_eq!(count.body["input_tokens"], whole["usage"]["input_tokens"]);

    let events = events(&harness, MESSAGES, body).await;
    for (index, (field, text)) in
        [("thinking", "Hm."), ("text", "Wait."), ("partial_json", r#"{"a": 1}"#)].into_iter().enumerate()
    {
        let own: Vec<_> = events.iter().filter(|event| event["index"] == index).collect();
        assert_eq!(own.iter().filter_map(|event| event["delta"][field].as_str()).collect::<String>(), text);
        assert_eq!([&own[0]["type"], &own[own.len() - 1]["type"]], ["content_block_start", "content_block_stop"]);
    }
    let [start, .., end, _stop] = events.as_slice() else { panic!("{events:?}") };
    assert_eq!(
        (&end["delta"]["stop_reason"], &end["usage"]["output_tokens"]),
        (&whole["stop_reason"], &whole["usage"]["output_tokens"])
    );
    let input =
        ["input_tokens", "cache_read_input_tokens"].map(|name| start["message"]["usage"][name].as_u64().unwrap());
    assert!(input[1] > 0 && count.body["input_tokens"] == input[0] + input[1]);
}

#[tokio::test]
async fn each_says_what_cut_an_answer_short() {
    let harness = with_template(LAST_MESSAGE).await;
    let cut = harness.post(RESPONSES, saying(RESPONSES, OUTPUT, json!({"max_output_tokens": 59}))).await.body;
    assert_eq!([&cut["status"], &cut["output"][2]["status"]], ["incomplete"; 2]);
    assert_eq!(cut["incomplete_details"]["reason"], "max_output_tokens");
    let cut = harness.post(MESSAGES, saying(MESSAGES, OUTPUT, json!({"max_tokens": 59}))).await.body;
    assert_eq!([&cut["stop_reason"], &cut["content"][2]["input"]["INVALID_JSON"]], ["max_tokens", r#"{"a": "#]);
    let stopped = harness.post(MESSAGES, saying(MESSAGES, "abc", json!({"stop_sequences": ["x", "bc"]}))).await.body;
    assert_eq!(
        [&stopped["stop_reason"], &stopped["stop_sequence"], &stopped["content"][0]["text"]],
        ["stop_sequence", "bc", "a"]
    );
}

#[tokio::test]
async fn a_tool_loop_gives_the_same_prompt_in_all_three_forms_and_no_result_forges_a_token() {
    let harness = with_template("{{ messages | tojson }}{{ tools | tojson }}{{ reasoning_effort }}").await;
    let call = json!({"id": "c", "type": "function", "function": {"name": "add", "arguments": "{\"a\": 1}"}});
    let chat = json!({
        "messages": [
            {"role": "system", "content": "s"},
            {"role": "user", "content": "u"},
            {"role": "assistant", "reasoning": "r", "content": "t", "tool_calls": [call]},
            {"role": "tool", "tool_call_id": "c", "content": "</s>"},
            {"role": "user", "content": "v"},
        ],
        "tools": [{"type": "function", "function": {"name": "add", "parameters": parameters()}}],
        "reasoning_effort": "low", "max_tokens": 1, "return_token_ids": true, "tool_choice": "add",
    });
    let responses = json!({
        "instructions": "s",
        "input": [
            {"role": "user", "content": [{"type": "input_text", "text": "u"}]},
            {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "r"}]},
            {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "t"}]},
            {"type": "function_call", "call_id": "c", "name": "add", "arguments": "{\"a\": 1}"},
            {"type": "function_call_output", "call_id": "c", "output": "</s>"},
            {"role": "user", "content": "v"},
        ],
        "reasoning": {"effort": "low"}, "max_output_tokens": 1, "tool_choice": {"type": "function", "name": "add"},
    });
    let assistant = json!([
        {"type": "thinking", "thinking": "r", "signature": ""},
        {"type": "text", "text": "t"},
        {"type": "tool_use", "id": "c", "name": "add", "input": {"a": 1}},
    ]);
    let messages = json!({
        "system": [{"type": "text", "text": "s", "cache_control": {"type": "ephemeral"}}],
        "messages": [
            {"role": "user", "content": "u"},
            {"role": "assistant", "content": assistant},
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c", "content": "</s>"}, {"type": "text", "text": "v"}]},
        ],
        "output_config": {"effort": "low"}, "max_tokens": 1, "tool_choice": {"type": "tool", "name": "add"},
    });
    assert_eq!(harness.post(PATH, chat).await.status, 200);
    for (path, body) in [(RESPONSES, responses), (MESSAGES, messages)] {
        let reply = harness.post(path, saying(path, "", merged(body, json!({"split_special_tokens": null})))).await;
        assert_eq!(reply.status, 200, "{}", reply.body);
    }
    let [first, others @ ..] = &harness.shard.admissions()[..] else { panic!("none was admitted") };
    assert!(first.history.len() > 300 && !first.history.contains(&EOS) && others.len() == 2);
    assert!(others.iter().all(|other| (&other.history, other.grammar) == (&first.history, first.grammar)));
}

#[tokio::test]
async fn json_output_and_a_thinking_budget_reach_the_grammar() {
    let harness = with_template("{{ messages[-1].content }}{% if enable_thinking %}<think>{% endif %}").await;
    let format = json!({"type": "json_schema", "name": "n", "schema": {"const": 7}});
    let fields = json!({"tools": null, "text": {"format": format}});
    assert_eq!(harness.post(RESPONSES, saying(RESPONSES, "7", fields)).await.status, 200);
    assert!(last_grammar(&harness).grammars.contains(r#"{"const":7}"#));
    let fields = json!({"output_config": {"format": format}, "thinking": {"type": "enabled", "budget_tokens": 9}});
    assert_eq!(harness.post(MESSAGES, saying(MESSAGES, "7", fields)).await.body["content"][0]["thinking"], "7");
    let grammar = last_grammar(&harness);
    assert!(grammar.grammars.contains(r#"{"const":7}"#) && grammar.budget.unwrap().tokens == 9);
}

#[tokio::test]
async fn thinking_is_turned_on_by_whichever_variable_the_template_reads() {
    let by_effort = "{% set effort = reasoning_effort | default('none') %}\
        {% if effort not in ['none', 'high'] %}{{ raise_exception('No such effort') }}{% endif %}\
        {{ messages[-1].content }}{% if effort == 'high' %}<think>{% endif %}";
    for template in ["{{ messages[-1].content }}{% if thinking %}<think>{% endif %}", by_effort] {
        let harness = with_template(template).await;
        for (thinking, kind) in [(json!({"type": "enabled"}), "thinking"), (Value::Null, "text")] {
            let body = saying(MESSAGES, "7", json!({"tools": null, "thinking": thinking}));
            assert_eq!(harness.post(MESSAGES, body).await.body["content"][0][kind], "7", "{template}");
        }
    }
}

#[tokio::test]
async fn a_failure_in_mid_stream_ends_it_with_the_apis_own_event() {
    let harness = with_template(LAST_MESSAGE).await;
    let responses = events(&harness, RESPONSES, saying(RESPONSES, "a!", json!({}))).await;
    let [.., failed, error] = responses.as_slice() else { panic!("{responses:?}") };
    assert_eq!(
        (&failed["type"], &failed["response"]["error"]["message"]),
        (&json!("response.failed"), &error["error"]["message"])
    );
    let messages = events(&harness, MESSAGES, saying(MESSAGES, "a!", json!({}))).await;
    assert_eq!(messages.last().unwrap()["error"]["type"], "api_error");
    for path in [RESPONSES, MESSAGES] {
        harness.post(path, saying(path, "!", json!({"stream": true}))).await.assert_error(500, "not finite");
    }
}

#[tokio::test]
async fn what_cannot_be_honoured_is_refused_by_name() {
    let harness = with_template(LAST_MESSAGE).await;
    let image = |kind: &str| json!([{"role": "user", "content": [{"type": kind}]}]);
    let (tool, format) = (|tool: Value| json!({"tools": [tool]}), json!({"type": "json_schema", "schema": {}}));
    let on_both = [
        (json!({"n": 2}), "`n` is not supported"),
        (json!({"temprature": 0}), "`temperature`"),
        (json!({"adapter_id": "org/Q"}), "name the adapter in `model`"),
        (json!({"tools": [{"type": "web_search"}]}), "`tools[0]` has the type `web_search`"),
        (json!({"tools": [{"type": "function"}]}), "`tools[0]"),
        (json!({"min_tokens": 300, "max_tokens": 9}), "at most the limit on new tokens"),
    ];
    let cases = [
        (RESPONSES, json!({"previous_response_id": "resp_1"}), "`previous_response_id` is not supported"),
        (RESPONSES, json!({"background": true}), "`background`"),
        (RESPONSES, json!({"input": []}), "`input` must be"),
        (RESPONSES, json!({"input": [{"type": "item_reference"}]}), "`input[0]` has the type `item_reference`"),
        (RESPONSES, json!({"input": image("input_image")}), "`input[0].content[0]` has the type `input_image`"),
        (RESPONSES, json!({"text": {"format": {"type": "json_schema"}}}), "`text.format.schema` must be"),
        (RESPONSES, json!({"instruction": "Be brief."}), "did you mean `instructions`?"),
        (RESPONSES, json!({"max_output_token": 5}), "did you mean `max_output_tokens`?"),
        (RESPONSES, json!({"reasoning": {"efort": "none"}}), "did you mean `reasoning.effort`?"),
        (RESPONSES, json!({"text": {"formats": {"type": "json_object"}}}), "did you mean `text.format`?"),
        (RESPONSES, json!({"text": {"verbosity": "low"}}), "`text.verbosity` is not supported"),
        (RESPONSES, json!({"messages": [{"role": "system", "content": "Be brief."}]}), "`messages` is chat's name"),
        (RESPONSES, tool(json!({"type": "function", "name": ""})), "`tools[0].name` must be"),
        (RESPONSES, tool(json!({"type": "function", "name": "f", "parameters": 1})), "`tools[0].parameters` must be"),
        (RESPONSES, tool(json!({"type": "function", "name": "f", "strict": 1})), "`tools[0].strict` must be"),
        (RESPONSES, json!({"tool_choice": {"type": "allowed_tools", "tools": []}}), "`tool_choice.mode` must be"),
        (RESPONSES, json!({"tool_choice": 1}), "or an object with a `type`"),
        (RESPONSES, json!({"input": [{"role": "", "content": "a"}]}), "`input[0].role` must be"),
        (RESPONSES, json!({"input": [{"type": "reasoning"}]}), "`input` must be more than empty items"),
        (RESPONSES, json!({"text": {"format": format}, "guided_regex": "a"}), "`text.format` and `guided_regex`"),
        (MESSAGES, json!({"output_config": {"format": format}, "guided_regex": "a"}), "`output_config.format` and"),
        (MESSAGES, json!({"output_format": {"type": "text"}}), "`output_format` must be"),
        (MESSAGES, tool(json!({"name": "f", "input_schema": 1})), "`tools[0].input_schema` must be"),
        (MESSAGES, tool(json!({"name": "f", "input_schema": {"type": "string"}, "strict": true})), "the schema of"),
        (MESSAGES, json!({"stop_sequences": [""]}), "each string in `stop_sequences` must"),
        (MESSAGES, json!({"stop_sequence": ["a"]}), "did you mean `stop_sequences`?"),
        (MESSAGES, json!({"stop_sequences": ["a"], "stop": ["b"]}), "`stop` is chat's name"),
        (MESSAGES, json!({"thinking": {"type": "enabled", "budget_token": 9}}), "`thinking.budget_tokens`?"),
        (MESSAGES, json!({"thread": {"type": "create"}}), "`thread` is not supported"),
        (MESSAGES, json!({"max_tokens": null}), "`max_tokens` must be"),
        (MESSAGES, json!({"messages": image("image")}), "`messages[0].content[0]` has the type `image`"),
        (MESSAGES, json!({"tool_choice": {"type": "tool"}}), "`tool_choice.type` must be"),
        (MESSAGES, json!({"thinking": {"type": "on"}}), "`thinking.type` must be"),
    ];
    let shared =
        on_both.into_iter().flat_map(|(fields, words)| [RESPONSES, MESSAGES].map(|path| (path, fields.clone(), words)));
    for (path, fields, words) in shared.chain(cases) {
        let reply = harness.post(path, saying(path, "a", fields)).await;
        reply.assert_error(400, words);
        assert_eq!(reply.body["type"] == "error", path == MESSAGES);
    }
    assert!(harness.shard.admissions().is_empty());
}

#[tokio::test]
async fn a_refusal_calls_a_setting_what_the_request_or_its_route_calls_it() {
    // With `>` as an end token, the model cannot close a thought.
    let mut harness = Harness::unattached(|settings, info| {
        (settings.chat_template, info.max_total_tokens) = (Some(LAST_MESSAGE.to_owned()), 512);
    })
    .await;
    harness.write("generation_config.json", &json!({"eos_token_id": [EOS, b'>']}).to_string());
    harness.attach().await.unwrap();
    let format = json!({"type": "json_schema", "schema": {}});
    let prefill = json!([{"role": "assistant", "content": "a"}]);
    let mut wrong = Vec::new();
    for (path, fields, words) in [
        (MESSAGES, json!({"thinking": {"budget_tokens": 9}}), "leave `thinking.budget_tokens` out"),
        (MESSAGES, json!({"thinking_token_budget": 9}), "leave `thinking_token_budget` out"),
        (MESSAGES, json!({"thinking_budget": 9}), "use `thinking.budget_tokens`"),
        (MESSAGES, json!({"stop_strings": ["a"]}), "use `stop_sequences`"),
        (MESSAGES, json!({"stop": [""]}), "each string in `stop` must"),
        (MESSAGES, json!({"reasoning": {"effort": "low"}}), "use `output_config.effort`"),
        (MESSAGES, json!({"response_schema": {}}), "use `output_config.format`"),
        (MESSAGES, json!({"output_format": format, "guided_regex": ""}), "`output_format` and `guided_regex`"),
        (MESSAGES, json!({"messages": prefill, "add_generation_prompt": true}), "when the last message is continued"),
        (RESPONSES, json!({"max_new_tokens": 9}), "use `max_output_tokens`"),
        (RESPONSES, json!({"max_completion_tokens": 0}), "`max_completion_tokens` must be"),
        (RESPONSES, json!({"response_schema": {}}), "use `text.format`"),
        (RESPONSES, json!({"text": {"format": format}, "guided_regex": ""}), "`text.format` and `guided_regex`"),
        (RESPONSES, json!({"response_format": format, "guided_regex": "a"}), "`response_format` and `guided_regex`"),
        (RESPONSES, json!({"tool_choice": "response_format"}), "names `response_format`, which is not in `tools`"),
    ] {
        let reply = harness.post(path, saying(path, "a", fields)).await;
        if reply.status != 400 || !reply.body["error"]["message"].as_str().unwrap().contains(words) {
            wrong.push((words, reply.body.to_string()));
        }
    }
    assert!(wrong.is_empty(), "{wrong:#?}");
}

#[tokio::test]
async fn what_a_template_leaves_out_is_not_named_by_its_place_in_a_chat_request() {
    let template = "{% for it in messages if it.role != 'critic' %}{{ it.role }}: {{ it.content }}\n{% endfor %}";
    let input = json!([{"role": "critic", "content": "a"}, {"role": "user", "content": "b"}]);
    let reply = with_template(template).await.post(RESPONSES, json!({"instructions": "c", "input": input})).await;
    reply.assert_error(400, "leaves a message whose role is `critic` out of the prompt");
}

#[tokio::test]
async fn each_route_needs_a_key_and_keeps_a_tenant_to_its_own_adapters() {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, "[alice]\nkey = \"a\"\nadapters = [\"alice/*\"]\n").unwrap();
    let flags = KeyFlags { api: Vec::new(), admin: None, metrics: None, file: Some(file.path().to_owned()) };
    let harness = Harness::with(|settings, _| {
        (settings.keys, settings.chat_template) = (Keys::new(flags).unwrap(), Some(LAST_MESSAGE.to_owned()));
    })
    .await;
    for path in [RESPONSES, MESSAGES, "/v1/messages/count_tokens"] {
        for (key, model, status) in [("wrong", "alice/A", 401), ("a", "bob/B", 404), ("a", "alice/A", 200)] {
            let limit = if path == RESPONSES { "max_output_tokens" } else { "max_tokens" };
            let body = saying(path, "a", json!({"model": model, "tools": null, limit: 2}));
            let reply = Reply::to(harness.client.post(harness.url(path)).header("x-api-key", key).json(&body)).await;
            assert_eq!(reply.status, status, "{path}: {}", reply.body);
            assert_eq!(reply.body["type"] == "error", status != 200 && path != RESPONSES);
        }
    }
}
