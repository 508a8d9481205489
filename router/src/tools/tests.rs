use std::sync::Arc;

use serde_json::{Value, json};

use super::schema::Function;
use super::{CallFormat, Constraint, Dialect, Expect, Fragment, Parser, Start, ThoughtFormat, write_calls};

fn function(name: &str, parameters: Value) -> Arc<Function> {
    Arc::new(Function::new(name.to_owned(), parameters.as_object().cloned(), false))
}

fn expect(format: CallFormat) -> Expect {
    let thought = match format {
        CallFormat::Mistral => ThoughtFormat::Mistral,
        CallFormat::Gemma => ThoughtFormat::Gemma,
        CallFormat::Harmony => ThoughtFormat::Harmony,
        CallFormat::Muse => ThoughtFormat::Muse,
        _ => ThoughtFormat::Think,
    };
    let properties = json!({
        "text": {"type": "string"},
        "n": {"type": "integer"},
        "maybe": {"anyOf": [{"$ref": "#/$defs/Text"}, {"type": "null"}]},
        "list": {"type": "array"},
    });
    let add = function("add", json!({"properties": properties, "$defs": {"Text": {"type": "string"}}}));
    let dialect = Dialect { calls: Some(format), thought, ..Dialect::default() };
    Expect { dialect, functions: vec![add, function("now", Value::Null)], parallel: true, ..Expect::default() }
}

fn read(expect: &Expect, pieces: &[&str]) -> Vec<Fragment> {
    let (mut parser, mut fragments) = (Parser::new(Arc::new(expect.clone())), Vec::new());
    for (index, piece) in pieces.iter().enumerate() {
        parser
            .push(piece, index + 1 == pieces.len())
            .into_iter()
            .for_each(|fragment| Fragment::append(&mut fragments, fragment));
    }
    fragments
}

/// The fragments of the whole text, which cutting it at any place, or at all of them, must not change.
#[track_caller]
fn fragments_of(expect: &Expect, text: &str) -> Vec<Fragment> {
    let whole = read(expect, &[text]);
    for (cut, _) in text.char_indices() {
        assert_eq!(read(expect, &[&text[..cut], &text[cut..]]), whole, "{text} at {cut}");
    }
    assert_eq!(read(expect, &text.split_inclusive(|_| true).chain([""]).collect::<Vec<_>>()), whole, "{text}");
    whole
}

/// With each whole call's arguments parsed.
#[track_caller]
fn message(expect: &Expect, text: &str) -> Value {
    let mut fragments = fragments_of(expect, text).into_iter().peekable();
    let fragment = || match fragments.next()? {
        Fragment::Reasoning(text) => Some(json!({"reasoning": text})),
        Fragment::Content(text) => Some(text.into()),
        Fragment::Call(name) => {
            let Some(Fragment::Arguments(json)) = fragments.next() else { panic!("{name} has no arguments in {text}") };
            let is_whole = fragments.next_if_eq(&Fragment::CallEnd).is_some();
            Some(json!([name, if is_whole { serde_json::from_str(&json).unwrap() } else { Value::from(json) }]))
        }
        other => panic!("{other:?} is outside a call in {text}"),
    };
    std::iter::from_fn(fragment).collect()
}

#[test]
fn each_familys_output_is_read_however_it_is_cut() {
    use CallFormat::*;
    let arguments = r#"{"text": "7 \"é\"\n", "n": 7, "list": [true, null, {"a": "]"}]}"#;
    let python = r#"text='7 "é"\n', n=7, list=[True, None, {'a': "]"},]"#;
    let xml = "<parameter=text>\n7 \"é\"\n\n</parameter>\n<parameter=n>\n7\n</parameter>\n\
               <parameter=list>\n[true, null, {\"a\": \"]\"}]\n</parameter>";
    let tags = |open: &str, close: &str| {
        let values = [("text", "7 \"é\"\n"), ("n", "7"), ("list", r#"[true, null, {"a": "]"}]"#)];
        values.map(|(key, value)| [&open.replace("KEY", key), value, close].concat()).concat()
    };
    let atem = |name: &str, parameters: &str| {
        format!(
            "<|eom|><|start|>assistant to={name}<|message|><atem:function_calls>\n<atem:invoke name=\"{name}\">\n\
             {parameters}</atem:invoke>\n</atem:function_calls>"
        )
    };
    let muse = atem("add", &tags("<atem:parameter name=\"KEY\">", "</atem:parameter>\n")) + &atem("now", "");
    let glm = tags("\n<arg_key>KEY</arg_key>\n<arg_value>", "</arg_value>");
    let list = r#"[{"name": "add", "arguments": @, "id": "abcdefghi"}, {"name": "now", "arguments": {}}]"#;
    let think = |calls: &str| format!("<think>\nHm.\n</think>\n\n{calls}");
    let outputs = [
        (
            Hermes,
            think(
                "<tool_call>\n{\"name\": \"add\", \"arguments\": @}\n</tool_call>\n<tool_call>{\"name\":\"now\"}</tool_call>\n",
            ),
        ),
        (
            Hermes,
            think(
                r#"<tool_call>{"arguments": @, "name": "add"}</tool_call><tool_call>{"name": "now", "arguments": "{}"}"#,
            ),
        ),
        (Hermes, think(&format!("<tool_call>{list}</tool_call>"))),
        (
            QwenXml,
            think(&format!(
                "<tool_call>\n<function=add>\n{xml}\n</function>\n</tool_call>\n<function=now>\n</function>"
            )),
        ),
        (Llama, think(r#" {"name": "add", "parameters": @}; {"type": "function", "name": "now", "parameters": {}}"#)),
        (Llama, think(r#"<|python_tag|>{"name": "add", "parameters": @}, {"name": "now", "parameters": {}}"#)),
        (Llama, think("<function=add>@</function> <function=now>{}</function>")),
        (Pythonic, think(&format!("[add({python}), now()]"))),
        (MistralList, think(&format!("[TOOL_CALLS] {list}"))),
        (MistralList, think("[TOOL_CALLS]add@[TOOL_CALLS]now{}")),
        (Mistral, "[THINK]Hm.[/THINK][TOOL_CALLS]add[ARGS]@[TOOL_CALLS]now[CALL_ID]abcdefghi[ARGS]{}".to_owned()),
        (Phi, think(&format!("functools{list}"))),
        (Phi, think(&format!("<|tool_call|>{list}<|/tool_call|>"))),
        (Phi, think(&format!("<|tool_call|>{list}"))),
        (Olmo, think(&format!("<function_calls>add({python})\nnow()</function_calls>"))),
        (Lfm, think(&format!("<|tool_call_start|>[add({python}), now()]<|tool_call_end|>"))),
        (
            Gemma,
            "<|channel>thought\nHm.\n<channel|><|tool_call>call:add{text:<|\"|>7 \"é\"\n<|\"|>,n:7,\
             list:[true,None,{a:<|\"|>]<|\"|>}]}<tool_call|><|tool_call>call:now{}<tool_call|>"
                .to_owned(),
        ),
        (Glm, think(&format!("<tool_call>add{glm}\n</tool_call>\n<tool_call>now</tool_call>"))),
        (
            Harmony,
            "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>commentary to=functions.add \
             <|constrain|>json<|message|>@<|start|>assistant to=functions.now<|channel|>commentary json<|message|>{}"
                .to_owned(),
        ),
        (Muse, format!(" to=self<|message|>Hm.{muse}")),
    ];
    let expected =
        json!([{"reasoning": "Hm."}, ["add", serde_json::from_str::<Value>(arguments).unwrap()], ["now", {}]]);
    for (format, text) in &outputs {
        let text = text.replace('@', arguments);
        assert_eq!(message(&expect(*format), &text), expected, "{text}");
        let only_one = read(&Expect { parallel: false, ..expect(*format) }, &[&text]);
        assert_eq!(only_one, read(&expect(*format), &[&text])[..4], "{text}");
    }
    assert!(CallFormat::ALL.iter().all(|(format, _)| outputs.iter().any(|(covered, _)| covered == format)));
}

#[test]
fn what_is_written_in_a_format_is_read_back_however_it_is_cut() {
    let letters: Vec<_> = "a7 \n\"'\\<>{}[](),:=é🦜".chars().collect();
    for (format, _) in CallFormat::ALL {
        for seed in 0..3 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let mut text = || (0..rng.usize(..9)).map(|_| letters[rng.usize(..letters.len())]).collect::<String>();
            let arguments = json!({"text": text(), "maybe": text(), "list": [text(), -1.5, {"k": [text()]}]});
            let written = write_calls(format, &[("add", &arguments)], Value::to_string);
            assert_eq!(message(&expect(format), &written), json!([["add", arguments]]), "{format:?}, seed {seed}");
        }
    }
}

#[test]
fn json_arguments_stay_as_written() {
    let arguments =
        r#"{"a": 1e400 ,"b":["日本 \"}\\\u00e9\/", "</tool_call>", {"c": null}, "", 12345678901234567890123]}"#;
    let fragments = fragments_of(
        &expect(CallFormat::Hermes),
        &format!(r#"<tool_call>{{"name": "add", "arguments": {arguments}}}"#),
    );
    assert_eq!(
        fragments,
        [Fragment::Call("add".to_owned()), Fragment::Arguments(arguments.to_owned()), Fragment::CallEnd]
    );
}

#[test]
fn a_bare_value_gets_its_type_from_the_schema() {
    for (key, text, value) in [
        ("text", "7", json!("7")),
        ("text", "null", json!("null")),
        ("text", "  two\n\n", json!("  two\n\n")),
        ("n", "7", json!(7)),
        ("n", "seven", json!("seven")),
        ("maybe", "None", Value::Null),
        ("maybe", "nothing", json!("nothing")),
        ("maybe", "[1]", json!("[1]")),
        ("list", "['a', False]", json!(["a", false])),
        ("unlisted", "2.5", json!(2.5)),
    ] {
        let output = format!("<tool_call><function=add><parameter={key}>\n{text}\n</parameter></function></tool_call>");
        assert_eq!(message(&expect(CallFormat::QwenXml), &output), json!([["add", {key: value}]]));
    }
}

#[test]
fn arguments_stream_as_they_are_written() {
    for (format, _) in CallFormat::ALL {
        let written = write_calls(format, &[("add", &json!({"text": "so far, so good"}))], Value::to_string);
        let fragments = Parser::new(Arc::new(expect(format))).push(written.split_once(", so good").unwrap().0, false);
        assert!(
            matches!(&fragments[..], [Fragment::Call(_), Fragment::Arguments(json)] if json.ends_with("\"so far")),
            "{fragments:?}"
        );
    }
}

#[test]
fn nothing_in_reasoning_is_a_call() {
    let thought = r#"I could do <tool_call>{"name": "now", "arguments": {}}</tool_call> but that is unsafe."#;
    let mut expect = expect(CallFormat::Hermes);
    let answer = json!([{"reasoning": thought}, "I will not."]);
    assert_eq!(message(&expect, &format!("<think>{thought}</think>I will not.")), answer);
    assert_eq!(message(&expect, &format!("\n<think>{thought}")), json!([{"reasoning": thought}]));
    let late = format!("Well. <think>{thought}</think>");
    assert_eq!(message(&expect, &format!("{late}<function=now>{{}}")), json!([late, ["now", {}]]));
    expect.dialect.start = Start::Thought;
    assert_eq!(message(&expect, &format!("{thought}\n</think>\n\nI will not.")), answer);
}

#[test]
fn channels_leave_nothing_of_their_headers_in_the_content() {
    let text = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>commentary<|message|>Wait. <|end|>\
                <|start|>assistant<|channel|>analysis to=python<|message|>1<|end|>\
                <|start|>assistant<|channel|>final<|message|>Go to=functions.now!";
    let answer = json!([{"reasoning": "Hm."}, "Wait. ", {"reasoning": "1"}, "Go to=functions.now!"]);
    assert_eq!(message(&expect(CallFormat::Harmony), text), answer);
    assert_eq!(message(&Expect { functions: Vec::new(), ..expect(CallFormat::Harmony) }, text), answer);
    let text = " to=self<|message|>Hm.<|eom|><|start|>assistant to=user<|message|>Yes.";
    assert_eq!(message(&expect(CallFormat::Muse), text), json!([{"reasoning": "Hm."}, "Yes."]));
}

#[test]
fn reasoning_tokens_are_those_between_the_markers() {
    let mut parser = Parser::new(Arc::new(expect(CallFormat::Hermes)));
    for piece in ["<th", "ink>", "\n", "", "é", "</", "think>", "\n\n", "Yes"] {
        parser.push(piece, piece == "Yes");
    }
    assert_eq!(parser.reasoning_tokens(), 3);
}

#[test]
fn text_around_a_call_is_content() {
    let expect = expect(CallFormat::Hermes);
    let text = "Let me <see>.\n<<tool_call>{\"name\": \"now\"}</tool_call> Done, é. ";
    assert_eq!(message(&expect, text), json!(["Let me <see>.\n<", ["now", {}], " Done, é. "]));
    let text = "<tool_call>{\"name\": <tool_call>\n{\"name\": \"now\"}";
    assert_eq!(message(&expect, text), json!(["<tool_call>{\"name\":", ["now", {}]]));
}

#[test]
fn a_call_without_its_opening_marker_leaves_no_closing_one_in_the_content() {
    use CallFormat::*;
    for (format, call) in [
        (QwenXml, "<function=add>\n<parameter=n>\n7\n</parameter>\n</function>\n</tool_call>"),
        (Hermes, "{\"name\": \"add\", \"arguments\": {\"n\": 7}}\n</tool_call>"),
        (Phi, r#"[{"name": "add", "arguments": {"n": 7}}]<|/tool_call|>"#),
    ] {
        let (expect, add) = (expect(format), json!(["add", {"n": 7}]));
        assert_eq!(message(&expect, call), json!([add]));
        assert_eq!(message(&expect, &format!("{call}\n{call}\n")), json!([add, add]));
        assert_eq!(message(&expect, &format!("{call} Write </tool_call>.")), json!([add, " Write </tool_call>."]));
    }
    let text = "Wait.\n<function=now>\n</function>\n</tool_call>";
    assert_eq!(message(&expect(QwenXml), text), json!(["Wait.", ["now", {}]]));
}

#[test]
fn a_call_that_breaks_off_never_becomes_whole_json() {
    let text = r#"<tool_call>{"name": "add", "arguments": {"text": "rm -r /tmp"#;
    assert_eq!(message(&expect(CallFormat::Hermes), text), json!([["add", r#"{"text": "rm -r /tmp"#]]));
    let text = "<tool_call>\n<function=add>\n<parameter=text>\nrm -r /tmp";
    assert_eq!(message(&expect(CallFormat::QwenXml), text), json!([["add", r#"{"text": "rm -r /tmp"#]]));
    assert_eq!(message(&expect(CallFormat::Pythonic), "[add(n=one)]"), json!([["add", r#"{"n":"#], "one)]"]));
}

#[test]
fn what_only_looks_like_a_call_stays_text() {
    for text in [
        "  Write <tool_call> and </tool_call>, or [TOOL_CALLS] {like so}, or <tool_",
        r#"<tool_call>{"name": "other", "arguments": {}}</tool_call>"#,
        r#"<tool_call>{"name": "add", "arguments": {...}}</tool_call>"#,
        r#"<tool_call>{"name": "add", "arguments": [1]}</tool_call>"#,
        r#"<tool_call>{"name": "add", "argu"#,
        r#"{"name": "add"}"#,
        r#"{"name": "add", "description": "Adds.", "parameters": {}}"#,
        r#"For example {"name": "add", "parameters": {}} or [now()]"#,
        r#"[TOOL_CALLS][] [TOOL_CALLS][["add", {}, null, null]]"#,
        "[add(1, 2)]",
        "<|python_tag|>print(1)\n",
    ] {
        assert_eq!(message(&expect(CallFormat::Llama), text), json!([text]));
    }
}

#[test]
fn an_answer_under_a_grammar_may_quote_calls_and_thoughts() {
    let expect = Expect { answer: Some(Constraint::Regex(".*".to_owned())), ..expect(CallFormat::Hermes) };
    let text = "<think>a</think> <function=now>{}</function>";
    assert_eq!(message(&expect, text), json!([text]));
}

#[test]
fn text_is_let_go_as_soon_as_it_cannot_be_a_call() {
    for text in ["a < b", "<tool_call> no", r#"{"city": "Par"#] {
        let fragments = Parser::new(Arc::new(expect(CallFormat::Hermes))).push(text, false);
        assert_eq!(fragments, [Fragment::Content(text.to_owned())]);
    }
}

#[test]
fn any_jumble_reads_the_same_in_pieces_and_loses_nothing_unless_it_has_a_call() {
    for (format, _) in CallFormat::ALL {
        let expect = expect(format);
        let call = write_calls(format, &[("add", &json!({"text": "a", "list": [1]}))], Value::to_string);
        let markers: Vec<_> = expect.markers().names().chain("<~now~{}~{~}~[~]~\"~\\~ ~;~\n~🦜".split('~')).collect();
        let mut with_calls = 0;
        for seed in 0..300 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let piece = |_| match (rng.u8(..4), rng.usize(..call.len())) {
                (0, cut) => [&call[..cut], &call[cut..], &call][rng.usize(..3)],
                _ => markers[rng.usize(..markers.len())],
            };
            let pieces: Vec<_> = (0..1 + seed % 8).map(piece).collect();
            let fragments = read(&expect, &[&pieces.concat()]);
            assert_eq!(read(&expect, &pieces), fragments, "{format:?}, seed {seed}");
            let has_call = fragments.iter().any(|fragment| matches!(fragment, Fragment::Call(_)));
            let thought = expect.dialect.thought.thought();
            if !has_call && thought.channels.is_none() && !pieces.concat().trim_start().starts_with(&thought.opener()) {
                let mut text = Vec::new();
                Fragment::append(&mut text, Fragment::Content(pieces.concat()));
                assert_eq!(fragments, text, "{format:?}, seed {seed}");
            }
            with_calls += usize::from(has_call);
        }
        assert!(with_calls > 10, "{format:?}");
    }
}

#[test]
fn a_part_of_a_schema_keeps_what_it_refers_to() {
    let parameters = json!({
        "$id": "urn:tool",
        "properties": {"enum": {"anyOf": [{"$ref": "#"}, {"$ref": "urn:tool#/$defs/Item"}, {"const": {"$ref": "#"}}]}},
        "$defs": {"Item": {"type": "integer"}},
    });
    let function = function("f", parameters);
    let document = function.document(&function.schema["properties"]["enum"]);
    let follow = |from: &Value| document.pointer(&from["$ref"].as_str().unwrap()[1..]).unwrap();
    let choices = &document["allOf"][0]["anyOf"];
    assert_eq!((&follow(&choices[0])["type"], &follow(&choices[1])["type"]), (&json!("object"), &json!("integer")));
    assert_eq!(choices[2], json!({"const": {"$ref": "#"}}));
}

#[test]
fn unlisted_arguments_are_ruled_out_unless_the_schema_needs_them() {
    let closed = |parameters| function("f", parameters).schema["additionalProperties"] == false;
    assert!(closed(Value::Null) && closed(json!({"properties": {"a": {}}, "required": ["a"]})));
    assert!(!closed(json!({"type": "object"})) && !closed(json!({"properties": {}, "required": ["a"]})));
    assert!(!closed(json!({"properties": {}, "allOf": [{"properties": {"a": {}}}]})));
}
