//! The largest input of each kind that is past a limit.

use serde_json::{Value, json};
use tokenizers::Tokenizer;

use super::router::{LONG_CONTEXT, MAX_TOTAL_TOKENS};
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

/// Only tokenising shows what is wrong with these.
fn of_lists(tokenizer: &Tokenizer) -> Vec<Refusal<'_>> {
    let ends_badly = move |bytes, prompt: &dyn Fn() -> Value| json!({"prompt": list(bytes, prompt, first_tokens(tokenizer, MAX_TOTAL_TOKENS + 50, prose))});
    let barely = move |bytes, text| ends_badly(bytes, &|| first_tokens(tokenizer, MAX_TOTAL_TOKENS - 50, text));
    let echoes =
        || json!({"prompt": list(1 << 20, || noise(8000).into(), "a".into()), "echo": true, "logprobs": 2, "n": 4});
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
        case("the same of prose with no spaces", TOO_LONG, move || barely(1 << 20, unbroken)),
        case("the same of runs of spaces", TOO_LONG, move || ends_badly(1 << 20, &|| runs(60_000).into())),
        case("16 MiB of such prompts", "--max-prompt-list-size", move || barely(MOST, noise)),
        case("1 MiB of random letters, too many tokens to echo", "the answer", echoes),
    ]
}

/// The most that must be tokenised grows with the context.
pub fn of_a_long_context(tokenizer: &Tokenizer) -> Vec<Refusal<'_>> {
    let past = move |tokens, text| json!({"prompt": first_tokens(tokenizer, tokens, text)});
    // Some vocabularies drop the last, and some spell the others in bytes.
    let rare = |text: String| json!({"prompt": "𠀀".repeat(300) + "\u{4}" + &text});
    vec![
        case("15 MiB of prose", TOO_LONG, || json!({"prompt": prose(15 << 20)})),
        case("prose, barely", TOO_LONG, move || past(LONG_CONTEXT + 50, prose)),
        case("random letters, three times over", TOO_LONG, move || past(3 * LONG_CONTEXT, noise)),
        case("prose with no spaces, three times over", TOO_LONG, move || past(3 * LONG_CONTEXT, unbroken)),
        case("runs of spaces, barely", TOO_LONG, move || past(LONG_CONTEXT + 50, runs)),
        case("2 MiB of words of one character", TOO_LONG, || json!({"prompt": "a.".repeat(1 << 20)})),
        case("2 MiB of runs of signs", TOO_LONG, || json!({"prompt": signs(2 << 20)})),
        case("2 MiB of one word that starts with rare letters", TOO_LONG, move || rare(unbroken((2 << 20) - 2000))),
        case("9 MiB of one sign that starts with the same", TOO_LONG, move || rare("#".repeat(9 << 20))),
    ]
}

fn of_chats() -> Vec<Refusal<'static>> {
    let message = |bytes| json!({"role": "user", "content": prose(bytes)});
    let tool =
        |number| json!({"function": {"name": format!("f{number}"), "description": prose(5000), "parameters": {}}});
    let cases = [
        case("a message of 15 MiB", TOO_LONG, move || json!({"messages": [message(15 << 20)]})),
        case(
            "a message of 15 MiB that names special tokens",
            TOO_LONG,
            || json!({"messages": [{"role": "user", "content": "</s> <|im_end|> <|eot_id|> and so ".repeat(460_000)}]}),
        ),
        case("30,000 messages", TOO_LONG, move || json!({"messages": vec![message(480); 30_000]})),
        case(
            "2,000 tools",
            LIMIT,
            move || json!({"messages": [message(10)], "tools": (0..2000).map(tool).collect::<Value>()}),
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

/// `text` makes about so many bytes.
fn first_tokens(tokenizer: &Tokenizer, tokens: usize, text: fn(usize) -> String) -> Value {
    let mut bytes = 5 * tokens;
    loop {
        let text = text(bytes);
        let encoding = tokenizer.encode(text.as_str(), false).unwrap();
        match encoding.get_offsets().get(tokens) {
            Some(&(end, _)) => return text[..end].into(),
            None => bytes *= tokens / encoding.len() + 1,
        }
    }
}

fn noise(bytes: usize) -> String {
    (0..bytes).map(|_| fastrand::alphanumeric()).collect()
}

/// One word, which takes many merges.
fn unbroken(bytes: usize) -> String {
    prose(2 * bytes).chars().filter(char::is_ascii_lowercase).take(bytes).collect()
}

/// Of the longest tokens, in words that seldom repeat.
fn runs(bytes: usize) -> String {
    (0..bytes / 1000).map(|_| " ".repeat(fastrand::usize(..2000)) + "x").collect()
}

/// One word of long tokens, which never repeats.
fn signs(bytes: usize) -> String {
    let run = || std::iter::repeat_n(fastrand::choice(*b"#-=*._/").unwrap(), fastrand::usize(1..30));
    std::iter::repeat_with(run).flatten().take(bytes).map(char::from).collect()
}
