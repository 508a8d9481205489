//! On every API and with both kinds of tokenizer, a stream's pieces join to the text of the whole answer.

use serde_json::{Map, Value, json};

use crate::harness::{BOS, EOS, Harness};

const PARTS: [&str; 10] = ["the", " the", " ", "\n", "é", "日本", "本日", "🦜", "👩‍🔬", "<s>"];

/// Ids below 256 are bytes, as the fake shard expects.
fn tokenizer(bytes: Vec<String>, letters: &str, merges: &[(&str, &str)], mut config: Value) -> Value {
    let pieces = bytes.into_iter().chain(["<s>", "</s>"].map(String::from)).chain(letters.chars().map(String::from));
    let pieces = pieces.chain(merges.iter().map(|(left, right)| format!("{left}{right}")));
    let vocab: Map<_, _> = pieces.enumerate().map(|(id, piece)| (piece, id.into())).collect();
    config["model"] = json!({"type": "BPE", "vocab": vocab, "merges": merges, "byte_fallback": true});
    config
}

/// Some merges cross from one character into the next.
fn byte_level() -> Value {
    let mut spare = '\u{100}'..;
    let letter = |byte| {
        if matches!(byte, 0x21..=0x7e | 0xa1..=0xac | 0xae..) { char::from(byte) } else { spare.next().unwrap() }
    };
    let merges = [("t", "h"), ("th", "e"), ("Ġ", "the"), ("Ġ", "æ"), ("¥", "æ"), ("ð", "Ł")];
    let stage = json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false});
    let bytes = (0..=255u8).map(letter).map(String::from).collect();
    tokenizer(bytes, "", &merges, json!({"pre_tokenizer": stage, "decoder": stage}))
}

fn sentence_piece() -> Value {
    let replace = |from, to| json!({"type": "Replace", "pattern": {"String": from}, "content": to});
    let strip = json!({"type": "Strip", "content": " ", "start": 1, "stop": 0});
    let decoders = json!([replace("▁", " "), {"type": "ByteFallback"}, {"type": "Fuse"}, strip]);
    let config = json!({"normalizer": replace(" ", "▁"), "decoder": {"type": "Sequence", "decoders": decoders}});
    let bytes = (0..=255).map(|byte| format!("<0x{byte:02X}>")).collect();
    tokenizer(bytes, "▁the日", &[("t", "h"), ("th", "e"), ("▁", "the"), ("▁", "日")], config)
}

async fn assert_pieces_join(tokenizer: Value) {
    let mut harness = Harness::unattached(|_, _| {}).await;
    let special = |content| json!({"content": content, "special": true});
    let added = json!({BOS.to_string(): special("<s>"), EOS.to_string(): special("</s>")});
    let config = json!({"added_tokens_decoder": added, "chat_template": "{{ messages[0].content }}"});
    harness.write("tokenizer.json", &tokenizer.to_string());
    harness.write("tokenizer_config.json", &config.to_string());
    harness.attach().await.unwrap();

    let mut with_names = 0;
    for seed in 0..40 {
        let mut rng = fastrand::Rng::with_seed(seed);
        // The model skips a BOS that comes first.
        let parts: Vec<_> = (0..10).map(|place| PARTS[rng.usize(..PARTS.len() - usize::from(place == 0))]).collect();
        let prompt = parts.concat() + "</s>";
        // From inside one part to inside a later one, but never inside a special token's name.
        let units = |part: &&str| {
            if *part == "<s>" { vec![part.to_string()] } else { part.chars().map(String::from).collect() }
        };
        let units: Vec<_> = parts.iter().flat_map(units).collect();
        let start = rng.usize(..units.len() - 4);
        let stop = if seed % 4 == 0 { "never".to_owned() } else { units[start..start + rng.usize(2..5)].concat() };
        with_names += usize::from(stop.contains("<s>"));

        let searched = if stop.contains("<s>") { parts.concat() } else { parts.concat().replace("<s>", "") };
        let (before, kept) = searched.split_once(&stop).map_or((&*searched, ""), |(before, _)| (before, &stop));
        let (dropped, kept) = (before.replace("<s>", ""), format!("{before}{kept}").replace("<s>", ""));
        let native = json!({"inputs": prompt, "parameters": {"stop": [stop]}});
        let completion = json!({"prompt": prompt, "stop": stop, "max_tokens": 150});
        let chat =
            json!({"messages": [{"role": "user", "content": prompt}], "stop": stop, "split_special_tokens": false});
        for (path, mut body, whole_at, piece_at, expected) in [
            ("/", native, "/0/generated_text", "/token/text", &kept),
            ("/v1/completions", completion, "/choices/0/text", "/choices/0/text", &dropped),
            ("/v1/chat/completions", chat, "/choices/0/message/content", "/choices/0/delta/content", &dropped),
        ] {
            let whole = harness.post(path, body.clone()).await.body;
            assert_eq!(whole.pointer(whole_at), Some(&json!(expected)), "seed {seed}, {path}: {whole}");
            body["stream"] = true.into();
            let events = harness.stream(path, body).await.rest().await;
            let shown = events.iter().filter(|event| event["token"]["special"] != true);
            let joined: String = shown.filter_map(|event| event.pointer(piece_at)?.as_str()).collect();
            assert_eq!(joined, *expected, "seed {seed}, {path}");
        }
    }
    assert!(with_names > 0);
}

#[tokio::test]
async fn with_a_byte_level_tokenizer() {
    assert_pieces_join(byte_level()).await;
}

#[tokio::test]
async fn with_a_sentence_piece_tokenizer() {
    assert_pieces_join(sentence_piece()).await;
}
