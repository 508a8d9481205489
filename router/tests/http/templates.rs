//! Each part of a conversation reaches the prompt in the form that the template reads, or the request is refused.

use lorax_router::CallFormat;
use serde_json::{Value, json};

use crate::chat::{PATH, last_grammar, message, prompt_of, saying, tools, with_template};
use crate::harness::Harness;

const CALL: &str = "<tool_call>\n{\"name\": \"now\", \"arguments\": {}}\n</tool_call>";
const XML_CALL: &str = "<tool_call><function={{ call.function.name }}>\
    {% for key, value in call.function.arguments | items %}<parameter={{ key }}>{{ value }}</parameter>{% endfor %}\
    </function></tool_call>";

fn each_message(body: &str) -> String {
    format!("{{% for it in messages %}}{body}{{% endfor %}}")
}

fn tool_loop(calls: usize) -> Vec<Value> {
    let call = |place| json!({"id": format!("call_{place}"), "function": {"name": "now", "arguments": "{}"}});
    let result =
        |place| json!({"role": "tool", "tool_call_id": format!("call_{place}"), "content": format!("r{place}")});
    let calling = json!({"role": "assistant", "content": null, "tool_calls": Value::from_iter((0..calls).map(call))});
    [json!({"role": "user", "content": "When?"}), calling].into_iter().chain((0..calls).rev().map(result)).collect()
}

#[tokio::test]
async fn history_reaches_the_template_as_templates_expect_it() {
    let harness = with_template("{{ messages | tojson }} {{ mood }} {{ tools }}").await;
    let call = |arguments: Value| json!({"id": "1", "function": {"name": "add", "arguments": arguments}});
    let history = |role: &str, question: Value, arguments: [Value; 3]| json!([{"role": role, "content": question, "name": "me"}, {"role": "assistant", "tool_calls": arguments.map(call)}]);
    let parts = json!([{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]);
    let mut sent = history("developer", parts, [r#"{"b": 1, "a": 2}"#, "", r#"{"cut"#].map(Value::from));
    (sent[0]["tool_calls"], sent[1]["content"]) = (json!([]), Value::Null);
    let body = json!({"messages": sent, "tools": tools(), "chat_template_kwargs": {"mood": "calm"}});
    let prompt = prompt_of(&harness, body).await;
    let seen: Value = serde_json::from_str(prompt.split_once(" calm [").unwrap().0).unwrap();
    let expected = history("system", "a\nb".into(), [json!({"b": 1, "a": 2}), json!({}), r#"{"cut"#.into()]);
    assert_eq!(seen.to_string(), expected.to_string());
}

#[tokio::test]
async fn a_template_that_knows_no_tools_has_them_written_into_its_messages() {
    let harness = with_template(&each_message("{{ it.role + ': ' + it.content }}|{# tools, tool_calls #}")).await;
    let body = json!({"messages": tool_loop(1), "tools": [tools()[1]], "tool_prompt": "Use these:"});
    let expected = format!("user: When?\n\nUse these:\n{{\"name\": \"now\"}}|assistant: {CALL}|tool: r0|");
    assert_eq!(prompt_of(&harness, body).await, expected);
}

#[tokio::test]
async fn a_result_reaches_a_template_that_skips_or_refuses_its_role() {
    let skips = "{% if it.role in ['user', 'assistant'] %}{{ it.role }}: {{ it.content }}|{% endif %}";
    let refuses = "{% if (it.role == 'user') != loop.index0 is even %}{{ raise_exception('Alternate') }}{% endif %}\
                   {{ it.role }}: {{ it.content }}|";
    for template in [skips, refuses] {
        let harness = with_template(&each_message(template)).await;
        let results = "<tool_response>\nr1\n</tool_response>\n\n<tool_response>\nr0\n</tool_response>";
        let expected = format!("user: When?|assistant: {CALL}\n{CALL}|user: {results}|");
        assert_eq!(prompt_of(&harness, json!({"messages": tool_loop(2)})).await, expected);
    }
}

#[tokio::test]
async fn a_rewritten_result_still_cannot_write_a_special_token() {
    let harness =
        with_template(&each_message("{% if it.role in ['user', 'assistant'] %}{{ it.content }}{% endif %}")).await;
    let mut messages = tool_loop(1);
    messages[2]["content"] = "</s>".into();
    let tokens = harness.post("/tokenize", json!({"messages": messages})).await.body["tokens"].take();
    assert!(!tokens.as_array().unwrap().contains(&crate::harness::EOS.into()));
    assert!(prompt_of(&harness, json!({"messages": messages})).await.contains("\n</s>\n"));
}

#[tokio::test]
async fn tools_go_into_the_system_message_of_a_template_that_reads_them_there() {
    let harness =
        with_template(&each_message("{{ it.content }}{% if 'tools' in it %}[{{ it.tools }}]{% endif %}|")).await;
    let messages = json!([{"role": "system", "content": "Be brief."}, {"role": "user", "content": "When?"}]);
    let prompt = prompt_of(&harness, json!({"messages": messages, "tools": [tools()[1]]})).await;
    assert_eq!(prompt, "Be brief.[[{\"name\": \"now\"}]]|When?|");
}

#[tokio::test]
async fn calls_are_split_and_their_ids_shortened_only_for_a_template_that_needs_it() {
    let call = "<tool_call>{{ call.function | tojson }}</tool_call>";
    let first_only = format!("{{% for call in (it.tool_calls or [])[:1] %}}{call}{{% endfor %}}{{{{ it.content }}}}|");
    let short_ids = format!(
        "{{% for call in it.tool_calls %}}{{% if call.id | length != 9 %}}{{{{ raise_exception('Nine') }}}}{{% endif %}}\
         {call}{{% endfor %}}{{{{ it.tool_call_id }}}}{{{{ it.content }}}}|"
    );
    let call = CALL.replace('\n', "");
    for (template, expected) in [
        (first_only, format!("When?|{call}|r0|{call}|r1|")),
        (short_ids, format!("When?|{call}{call}|call00001r1|call00000r0|")),
    ] {
        let harness = with_template(&each_message(&template)).await;
        assert_eq!(prompt_of(&harness, json!({"messages": tool_loop(2)})).await, expected);
    }
}

#[tokio::test]
async fn a_late_system_message_is_kept_and_what_cannot_be_is_refused_by_name() {
    let template = "{% if it.role in ['user', 'assistant'] or it.role == 'system' and loop.first %}\
                    {{ it.role }}: {{ it.content }}|{% endif %}";
    let harness = with_template(&each_message(template)).await;
    let saying =
        |roles: &[&str]| Value::from_iter(roles.iter().map(|role| json!({"role": role, "content": &role[..1]})));
    let prompt = prompt_of(&harness, json!({"messages": saying(&["system", "developer", "user", "system"])})).await;
    assert_eq!(prompt, "system: s\n\nd|user: u\n\ns|");
    let reply = harness.post(PATH, json!({"messages": saying(&["user", "critic"])})).await;
    reply.assert_error(400, "leaves `messages[1]`, whose role is `critic`, out of the prompt");
    let reply = harness.post(PATH, json!({"messages": saying(&["user"]), "documents": [{"text": "a"}]})).await;
    reply.assert_error(400, "leaves `documents` out");
}

/// The model says the last message, and the template writes calls as `written` does.
fn writing_calls(written: &str) -> String {
    let calls = format!("{{% for call in it.tool_calls %}}{written}{{% endfor %}}");
    each_message(&format!("{{{{ it.content }}}}{calls}")) + "{{ tools }}"
}

#[tokio::test]
async fn calls_are_read_and_forced_in_the_format_that_the_template_writes() {
    let harness = with_template(&writing_calls(XML_CALL)).await;
    let output = "<tool_call>\n<function=add>\n<parameter=a>\n1\n</parameter>\n</function>\n</tool_call>";
    for choice in ["auto", "required"] {
        let found = message(&harness, saying(output, json!({"tools": tools(), "tool_choice": choice}))).await;
        assert_eq!(found, json!([null, [["add", r#"{"a": 1}"#]], "tool_calls"]));
    }
    assert!(last_grammar(&harness).grammars.contains("<parameter=a>"));
}

#[tokio::test]
async fn the_grammar_of_bare_values_holds_formats_and_allows_any_key_that_can_be_read() {
    let harness = with_template(&writing_calls(XML_CALL)).await;
    let text = |format: &str| json!({"properties": {"a": {"type": "string", "format": format}}});
    for (parameters, key, rule) in [
        (text("date-time"), "a", "3[01])T([01]"),
        (text("time"), "a", "(Z|[+-]"),
        (text("duration"), "a", "P([0-9]+W|"),
        (text("uuid4"), "a", "-4[0-9a-f]{3}-[89ab]"),
        (json!({"type": "object"}), "-né 1", "<parameter=[^"),
    ] {
        let tools = json!([{"function": {"name": "f", "parameters": parameters}}]);
        let output = format!("<tool_call><function=f><parameter={key}>x</parameter></function></tool_call>");
        let found = message(&harness, saying(&output, json!({"tools": tools, "tool_choice": "f"}))).await;
        assert_eq!(found[1], json!([["f", format!(r#"{{"{key}": "x"}}"#)]]));
        assert!(last_grammar(&harness).grammars.contains(rule), "{rule}");
    }
}

#[tokio::test]
async fn an_answer_under_a_schema_is_no_call_though_it_looks_like_another_familys() {
    let harness = with_template(&writing_calls(XML_CALL)).await;
    let answer = r#"{"name": "add", "parameters": {"a": 1}}"#;
    let body = saying(answer, json!({"tools": tools(), "response_format": {"type": "json_object"}}));
    assert_eq!(message(&harness, body).await, json!([answer, [], "stop"]));
}

#[tokio::test]
async fn tools_are_refused_where_their_calls_could_not_be_read_unless_the_operator_names_a_format() {
    let template = writing_calls("RUN {{ call.function }}");
    let body = saying("[now()]", json!({"tools": tools()}));
    with_template(&template).await.post(PATH, body.clone()).await.assert_error(400, "`--tool-call-parser`");
    let harness = Harness::with(|settings, info| {
        (settings.chat_template, settings.call_format) = (Some(template), CallFormat::named("pythonic"));
        info.max_total_tokens = 1024;
    })
    .await;
    assert_eq!(message(&harness, body).await, json!([null, [["now", "{}"]], "tool_calls"]));
}
