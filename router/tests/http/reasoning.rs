//! Reasoning in chat. The model repeats its prompt.

use serde_json::{Value, json};

use crate::chat::{LAST_MESSAGE, PATH, last_grammar, message, prompt_of, saying, tools, with_template};
use crate::harness::Harness;

/// Opens the thought, as Qwen3.5's does. The model's answer is still the last message.
const OPENS: &str = "{{ messages[-1].content }}{% if add_generation_prompt %}<think>\n{% endif %}";
const SWITCHED: &str = "{{ messages[-1].content }}|{% if enable_thinking is false %}<think></think>{% endif %}";

/// The reasoning and its count of tokens, which a stream must add up to under both names.
async fn reasoning(harness: &Harness, mut body: Value) -> (Value, Value) {
    let answer = harness.post(PATH, body.clone()).await.body;
    let whole = &answer["choices"][0]["message"];
    (body["stream"], body["stream_options"]) = (true.into(), json!({"include_usage": true}));
    let chunks = harness.stream(PATH, body).await.rest().await;
    for name in ["reasoning", "reasoning_content"] {
        let joined: String = chunks.iter().filter_map(|chunk| chunk["choices"][0]["delta"][name].as_str()).collect();
        assert_eq!((whole[name].as_str().unwrap_or(""), &whole[name]), (joined.as_str(), &whole["reasoning"]));
    }
    let count = &answer["usage"]["completion_tokens_details"]["reasoning_tokens"];
    assert_eq!(&chunks[chunks.len() - 2]["usage"]["completion_tokens_details"]["reasoning_tokens"], count);
    (whole["reasoning"].clone(), count.clone())
}

#[tokio::test]
async fn a_call_in_reasoning_is_no_call() {
    let thought = r#"I could do <tool_call>{"name": "now"}</tool_call> but that is unsafe."#;
    for (template, opener) in [(LAST_MESSAGE, "<think>"), (OPENS, "")] {
        let harness = with_template(template).await;
        let body = saying(&format!("{opener}{thought}</think>I will not."), json!({"tools": tools()}));
        assert_eq!(message(&harness, body.clone()).await, json!(["I will not.", [], "stop"]));
        assert_eq!(reasoning(&harness, body).await.0, thought);
    }
}

#[tokio::test]
async fn reasoning_is_counted_even_where_it_is_left_out_or_cut_short() {
    let harness = with_template(LAST_MESSAGE).await;
    for (fields, shown, count, content) in [
        (json!({}), json!("Hm."), 3, "Yes"),
        (json!({"include_reasoning": false}), Value::Null, 3, "Yes"),
        (json!({"max_tokens": 9}), json!("Hm"), 2, ""),
    ] {
        let body = saying("<think>Hm.</think>\n\nYes", fields);
        assert_eq!(reasoning(&harness, body.clone()).await, (shown, count.into()));
        assert_eq!(message(&harness, body).await[0], content);
    }
}

#[tokio::test]
async fn the_other_routes_stay_raw() {
    let (harness, text) = (with_template(LAST_MESSAGE).await, "<think>a</think>b");
    let prompt = format!("{text}</s>");
    assert_eq!(harness.post("/v1/completions", json!({"prompt": prompt, "max_tokens": 30})).await.text(), text);
    assert_eq!(harness.generate(text, json!({"apply_chat_template": true, "max_new_tokens": 17})).await.text(), text);
}

#[tokio::test]
async fn a_grammar_starts_after_the_thought_unless_there_can_be_none() {
    let format = json!({"type": "json_object"});
    for (template, mut fields, opener) in [
        (OPENS, json!({}), Some("")),
        (SWITCHED, json!({}), Some("<think>")),
        (SWITCHED, json!({"reasoning_effort": "none"}), None),
        (LAST_MESSAGE, json!({}), None),
    ] {
        let harness = with_template(template).await;
        (fields["response_format"], fields["thinking_token_budget"]) = (format.clone(), 5.into());
        assert_eq!(harness.post(PATH, saying("{}", fields)).await.status, 200);
        let grammar = last_grammar(&harness);
        assert_eq!(grammar.grammars.contains("think>"), opener.is_some());
        let budget = grammar.budget.map(|budget| (budget.tokens, budget.opener, budget.closing_tokens));
        assert_eq!(budget, opener.map(|opener| (5, opener.into(), "</think>".bytes().map(u32::from).collect())));
    }
}

#[tokio::test]
async fn an_effort_of_none_turns_thinking_off_whether_or_not_the_template_has_a_switch() {
    let asking = |effort: &str| json!({"messages": [{"role": "user", "content": "Hi"}], "reasoning_effort": effort});
    let strips = "{% for it in messages %}{{ it.content.split('</think>')[-1] }}|{% endfor %}";
    for (template, thinking, not_thinking) in [
        (SWITCHED, "Hi|", "Hi|<think></think>"),
        (OPENS, "Hi<think>\n", "Hi<think>\n\n</think>\n\n"),
        (strips, "Hi|", "Hi|<think>\n\n</think>\n\n"),
        (LAST_MESSAGE, "<s>Hi", "<s>Hi"),
    ] {
        let harness = with_template(template).await;
        assert_eq!(prompt_of(&harness, asking("high")).await, thinking);
        assert_eq!(prompt_of(&harness, asking("none")).await, not_thinking);
    }
}

#[tokio::test]
async fn the_operators_template_and_variables_give_way_to_the_requests_variables() {
    let harness = Harness::with(|settings, _| {
        settings.chat_template = Some(SWITCHED.to_owned());
        settings.chat_template_kwargs.insert("enable_thinking".to_owned(), false.into());
    })
    .await;
    for (mut body, prompt) in [
        (json!({}), "Hi|<think></think>"),
        (json!({"reasoning_effort": "low"}), "Hi|"),
        (json!({"reasoning_effort": "none", "chat_template_kwargs": {"enable_thinking": true}}), "Hi|"),
    ] {
        body["messages"] = json!([{"role": "user", "content": "Hi"}]);
        assert_eq!(prompt_of(&harness, body).await, prompt);
    }
}

#[tokio::test]
async fn an_effort_of_none_wins_over_the_operators_switch_where_the_template_has_none() {
    let harness = Harness::with(|settings, _| {
        settings.chat_template = Some(OPENS.to_owned());
        settings.chat_template_kwargs.insert("enable_thinking".to_owned(), true.into());
    })
    .await;
    let body = json!({"messages": [{"role": "user", "content": "Hi"}], "reasoning_effort": "none"});
    assert_eq!(prompt_of(&harness, body).await, "Hi<think>\n\n</think>\n\n");
}

#[tokio::test]
async fn an_empty_name_for_reasoning_does_not_hide_another() {
    let harness = with_template("{{ messages[-1].reasoning_content }} {{ messages[-1].thinking }}").await;
    let messages = json!([{"role": "assistant", "reasoning_content": "", "thinking": "", "reasoning": "b"}]);
    assert_eq!(prompt_of(&harness, json!({"messages": messages})).await, "b b");
}

#[tokio::test]
async fn reasoning_is_accepted_back_under_either_name() {
    let harness =
        with_template("{% for it in messages %}{{ it.reasoning_content }}:{{ it.content }} {% endfor %}").await;
    for name in ["reasoning", "reasoning_content"] {
        let messages = json!([{"role": "user", "content": "a"}, {"role": "assistant", name: "b", "content": "c"}]);
        assert_eq!(prompt_of(&harness, json!({"messages": messages})).await, ":a b:c ");
    }
}

#[tokio::test]
async fn a_continued_message_goes_on_where_it_left_off() {
    let harness = with_template("b</think>c</s>{{ messages[-1].content }}").await;
    for (begun, thought, content) in [("<think>a", json!("b"), "c"), ("<think>a</think>So", Value::Null, "b</think>c")]
    {
        let body = json!({"messages": [{"role": "assistant", "content": begun}], "continue_final_message": true});
        assert_eq!(reasoning(&harness, body.clone()).await.0, thought);
        assert_eq!(message(&harness, body).await[0], content);
    }
}
