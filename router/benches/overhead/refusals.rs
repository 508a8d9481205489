//! The largest input of each kind that is past a limit.

use serde_json::{Value, json};
use tokenizers::Tokenizer;

use super::router::MAX_TOTAL_TOKENS;
use super::{COMPLETIONS, prose};

/// The bytes that a body has room for, beside its few small fields.
const MOST: usize = (16 << 20) - 200;
const CHAT: &str = "/v1/chat/completions";
const TOO_LONG: &str = "too long";
const LIMIT: &str = "limit";

pub struct Refusal<'a> {
    pub name: &'static str,
    pub path: &'static str,
    pub body: Box<dyn Fn() -> String + Send + 'a>,
    pub status: u16,
    /// Words of the error, which show that it is the limit meant.
    pub cause: &'static str,
}

pub fn all(tokenizer: &Tokenizer) -> Vec<Refusal<'_>> {
    [of_bodies(), of_one_prompt(), of_lists(tokenizer), of_chats()].into_iter().flatten().collect()
}

fn case<'a, B: ToString>(name: &'static str, cause: &'static str, body: impl Fn() -> B + Send + 'a) -> Refusal<'a> {
    Refusal { name, path: COMPLETIONS, body: Box::new(move || body().to_string()), status: 400, cause }
}

fn of_bodies() -> Vec<Refusal<'static>> {
    vec![
        Refusal { status: 413, ..case("a body of 17 MiB", "16 MiB", || " ".repeat(17 << 20)) },
        case("16 MiB of `[`", "depth", || "[".repeat(MOST)),
        case("16 MiB of `{}`", "objects", || format!("[{}0]", "{},".repeat(MOST / 3))),
        case("a million stop strings", "`stop`", || json!({"prompt": "a", "stop": vec!["the end"; 1 << 20]})),
        case("an adapter id of 16 MiB", "bytes", || json!({"prompt": "a", "model": "a".repeat(MOST)})),
    ]
}

fn of_one_prompt() -> Vec<Refusal<'static>> {
    let spaces = || " ".repeat(MOST);
    vec![
        case("a prompt of 15 MiB of prose", TOO_LONG, || json!({"prompt": prose(15 << 20)})),
        case("a prompt of 16 MiB of spaces", TOO_LONG, move || json!({"prompt": spaces()})),
        case("a prompt of 16 MiB of one letter", TOO_LONG, || json!({"prompt": "a".repeat(MOST)})),
        case("a prompt of 4 million token ids", "items", || format!(r#"{{"prompt": [{}0]}}"#, "100,".repeat(MOST / 4))),
        case(
            "16 MiB of spaces, truncated to too many tokens",
            TOO_LONG,
            move || json!({"prompt": spaces(), "truncate_prompt_tokens": MAX_TOTAL_TOKENS - 1}),
        ),
    ]
}

/// Only tokenising shows what is wrong with these. Which of the two sizes is read depends on the tokenizer.
fn of_lists(tokenizer: &Tokenizer) -> Vec<Refusal<'_>> {
    let noise = |bytes| (0..bytes).map(|_| fastrand::alphanumeric()).collect::<String>();
    let first_tokens = move |tokens: usize, text: String| {
        let end = tokenizer.encode(text.as_str(), false).unwrap().get_offsets()[tokens].0;
        Value::from(&text[..end])
    };
    let barely = move |bytes, text: fn(usize) -> String| {
        let (fits, over) = (MAX_TOTAL_TOKENS - 50, MAX_TOTAL_TOKENS + 50);
        json!({"prompt": list(bytes, || first_tokens(fits, text(60_000)), first_tokens(over, text(60_000)))})
    };
    let echoes = move |bytes, n: usize| json!({"prompt": list(bytes, || noise(8000).into(), "a".into()), "echo": true, "logprobs": 2, "n": n});
    vec![
        case(
            "16,000 short prompts, then one too long",
            TOO_LONG,
            move || json!({"prompt": list(MOST, || prose(1050).into(), prose(100_000).into())}),
        ),
        case(
            "16 MiB of prompts, the last an unknown token id",
            "vocabulary",
            move || json!({"prompt": list(MOST, || prose(4000).into(), json!([u32::MAX]))}),
        ),
        case("1 MiB of prompts that barely fit, the last barely too long", TOO_LONG, move || barely(1 << 20, prose)),
        case("the same of random letters", TOO_LONG, move || barely(1 << 20, noise)),
        case("4 MiB of those", LIMIT, move || barely(4 << 20, noise)),
        case("16 MiB of those", "--max-prompt-list-size", move || barely(MOST, noise)),
        case("1 MiB of random letters, too many tokens to echo", "the answer", move || echoes(1 << 20, 4)),
        case("4 MiB of those", LIMIT, move || echoes(4 << 20, 1)),
    ]
}

fn of_chats() -> Vec<Refusal<'static>> {
    let message = |bytes| json!({"role": "user", "content": prose(bytes)});
    let tool =
        |number| json!({"function": {"name": format!("f{number}"), "description": prose(750), "parameters": {}}});
    let cases = [
        case("a message of 15 MiB", TOO_LONG, move || json!({"messages": [message(15 << 20)]})),
        case("30,000 messages", TOO_LONG, move || json!({"messages": vec![message(480); 30_000]})),
        case(
            "14,000 tools",
            LIMIT,
            move || json!({"messages": [message(10)], "tools": (0..14_000).map(tool).collect::<Value>()}),
        ),
    ];
    cases.into_iter().map(|case| Refusal { path: CHAT, ..case }).collect()
}

/// Fills so many bytes with prompts, and ends with `last`.
fn list(bytes: usize, prompt: impl Fn() -> Value, last: Value) -> Value {
    let size = |prompt: &Value| prompt.to_string().len() + 1;
    let kinds: Vec<_> = (0..16).map(|_| prompt()).collect();
    let count = (bytes - size(&last)) / kinds.iter().map(size).max().unwrap();
    kinds.into_iter().cycle().take(count).chain([last]).collect()
}
