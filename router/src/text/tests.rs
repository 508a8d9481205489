//! Our spelling of tokens and our bounded encoding, against the tokenizers library's reading of the whole.

use std::sync::Arc;

use serde_json::{Map, Value, json};
use tokenizers::AddedToken;
use tokenizers::pre_tokenizers::byte_level::ByteLevel;

use super::{
    Detokenizer, Encoded, Input, Overflow, Reader, Specials, StandIns, StopStrings, StopText, Tokenizer, read_prompt,
};

const SAMPLE: [&str; 12] = ["the", " the", " ", "  ", "\n", "é", "日本", "🦜", "\u{fffd}", "\u{ad}", "\0", "<add ed>"];

fn build(pieces: Vec<String>, merges: &[(&str, &str)], mut config: Value) -> tokenizers::Tokenizer {
    let merged = merges.iter().map(|(left, right)| format!("{left}{right}"));
    let mut vocab = Map::new();
    for piece in pieces.into_iter().chain(merged) {
        let id = vocab.len();
        vocab.entry(piece).or_insert(id.into());
    }
    let spells_bytes = vocab.keys().any(|piece| piece.starts_with("<0x"));
    config["model"] = json!({"type": "BPE", "vocab": vocab, "merges": merges, "byte_fallback": spells_bytes});
    let mut tokenizer: tokenizers::Tokenizer = config.to_string().parse().unwrap();
    tokenizer.add_tokens([AddedToken::from("<add ed>", false).normalized(false)]).unwrap();
    tokenizer
}

/// As GPT-2, Llama 3 and Qwen have. Some merges cross from one character into the next.
pub fn byte_level() -> tokenizers::Tokenizer {
    let mut letters: Vec<_> = ByteLevel::alphabet().into_iter().map(String::from).collect();
    letters.sort();
    let merges = [("t", "h"), ("th", "e"), ("Ġ", "the"), ("Ġ", "æ"), ("¥", "æ"), ("ð", "Ł")];
    let stage = json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false});
    build(letters, &merges, json!({"pre_tokenizer": stage, "decoder": stage}))
}

/// As Llama 2 and Mistral have, with either of the two decoders in use.
fn sentence_piece(decoders: Value) -> tokenizers::Tokenizer {
    let bytes = (0..=255).map(|byte| format!("<0x{byte:02X}>"));
    let pieces = bytes.chain("▁the日".chars().map(String::from)).collect();
    let config = json!({
        "normalizer": {"type": "Replace", "pattern": {"String": " "}, "content": "▁"},
        "decoder": {"type": "Sequence", "decoders": decoders},
    });
    build(pieces, &[("t", "h"), ("th", "e"), ("▁", "the"), ("▁", "▁")], config)
}

fn every_style() -> [tokenizers::Tokenizer; 3] {
    let replace = json!({"type": "Replace", "pattern": {"String": "▁"}, "content": " "});
    let strip = json!({"type": "Strip", "content": " ", "start": 1, "stop": 0});
    let metaspace = json!({"type": "Metaspace", "replacement": "▁", "prepend_scheme": "always"});
    [
        byte_level(),
        sentence_piece(json!([replace, {"type": "ByteFallback"}, {"type": "Fuse"}, strip])),
        sentence_piece(json!([metaspace, {"type": "ByteFallback"}])),
    ]
}

pub fn wrap(library: tokenizers::Tokenizer) -> Tokenizer {
    Tokenizer::new(library, String::new()).unwrap()
}

fn random_text(rng: &mut fastrand::Rng, parts: usize) -> String {
    (0..parts).map(|_| SAMPLE[rng.usize(..SAMPLE.len())]).collect()
}

fn pieces(tokenizer: &Tokenizer, ids: &[u32]) -> Vec<String> {
    let mut detokenizer = Detokenizer::default();
    ids.iter().map(|&id| detokenizer.push(tokenizer, id)).collect()
}

#[test]
fn pieces_join_to_the_text_that_was_encoded_leading_space_included() {
    for library in every_style() {
        let ours = wrap(library.clone());
        for seed in 0..200 {
            let text = random_text(&mut fastrand::Rng::with_seed(seed), 12);
            let encoding = library.encode(text.as_str(), false).unwrap();
            assert_eq!(pieces(&ours, encoding.get_ids()).concat(), text, "seed {seed}");
        }
    }
}

#[test]
fn any_ids_at_all_read_as_the_library_decodes_them() {
    let library = byte_level();
    let ours = wrap(library.clone());
    for seed in 0..500 {
        let mut rng = fastrand::Rng::with_seed(seed);
        // Some are beyond the vocabulary. The last ends any character that is under way.
        let ids: Vec<_> = (0..30).map(|_| rng.u32(..280)).chain(library.token_to_id("the")).collect();
        assert_eq!(pieces(&ours, &ids).concat(), library.decode(&ids, false).unwrap(), "seed {seed}");
    }
}

#[test]
fn a_token_gives_the_characters_it_completes_though_it_starts_another() {
    let library = byte_level();
    let encoding = library.encode(" 日本", false).unwrap();
    assert_eq!(pieces(&wrap(library), encoding.get_ids()), [" ", "", "日", "", "本"]);
}

#[test]
fn bytes_that_never_form_a_character_do_not_pile_up() {
    let [_, library, _] = every_style();
    assert_eq!(pieces(&wrap(library), &[0xf0, 0xf0, 0xf0, 0xff]), ["", "�", "�", "��"]);
}

#[test]
fn a_huge_text_keeps_the_same_last_tokens_as_if_all_were_read() {
    for library in every_style() {
        let text = random_text(&mut fastrand::Rng::with_seed(1), 8000);
        let all = library.encode(text.as_str(), true).unwrap().get_ids().to_vec();
        let ours = wrap(library);
        let encode = |limit, overflow| ours.encode(&Input::raw(text.as_str(), true), limit, overflow).unwrap();
        assert_eq!(encode(50, Overflow::KeepLast), Encoded::Tokens(all[all.len() - 50..].to_vec()));
        assert_eq!(encode(50, Overflow::Refuse), Encoded::TooLong(None));
        assert_eq!(encode(all.len() - 1, Overflow::Refuse), Encoded::TooLong(Some(all.len())));
        assert_eq!(encode(all.len(), Overflow::Refuse), Encoded::Tokens(all));
    }
}

#[test]
fn a_text_of_long_tokens_is_read_to_its_end() {
    let mut library = byte_level();
    let word = "w".repeat(500);
    library.add_tokens([AddedToken::from(&word, false)]).unwrap();
    let id = library.token_to_id(&word).unwrap();
    let encoded = wrap(library).encode(&Input::raw(word.repeat(100), true), 100, Overflow::Refuse);
    assert_eq!(encoded.unwrap(), Encoded::Tokens(vec![id; 100]));
}

#[test]
fn no_more_of_a_text_is_read_than_two_mebibytes_or_sixteen_bytes_for_a_token() {
    let runs = [1, 2, 4, 8, 16].map(|length| " ".repeat(length));
    let merges: Vec<_> = runs.iter().map(|run| (run.as_str(), run.as_str())).collect();
    let mut library = build(vec![" ".into(), "e".into()], &merges, json!({}));
    library.add_tokens([AddedToken::from("<strip>", true).rstrip(true)]).unwrap();
    let ids = |text: &str| Encoded::Tokens(library.encode_fast(text, false).unwrap().get_ids().to_vec());
    let ours = wrap(library.clone());
    // However long, it is one token.
    let padded = |bytes: usize| format!("<strip>{}", " ".repeat(bytes - 7));
    let encode = |text: &str, limit, overflow| ours.encode(&Input::raw(text, false), limit, overflow).unwrap();

    assert_eq!(encode(&padded(2 << 20), 9, Overflow::Refuse), ids("<strip>"));
    let over = padded((2 << 20) + 1);
    assert_eq!(encode(&over, 9, Overflow::Refuse), Encoded::TooLarge(2 << 20));
    assert_eq!(encode(&over, (1 << 17) + 1, Overflow::Refuse), ids("<strip>"));
    assert_eq!(encode(&padded(4096).repeat(600), 9, Overflow::KeepLast), Encoded::TooLarge(2 << 20));
    // What truncation leaves out does not count.
    assert_eq!(encode(&(over + &"e".repeat(9000)), 3, Overflow::KeepLast), ids("eee"));
}

#[test]
fn a_reserved_token_takes_a_new_name_and_a_new_token_the_next_id() {
    let base = wrap(byte_level());
    let reserved = base.id_of("<add ed>").unwrap();
    let with = |tokens: &[(u32, &str)]| {
        base.with(tokens.iter().map(|&(id, name)| (id, AddedToken::from(name, true))).collect(), String::new())
    };
    let own = with(&[(reserved, "<tool>"), (reserved + 1, "<note>")]).unwrap();
    let encoded = own.encode(&Input::raw("<note><tool>", false), 9, Overflow::Refuse).unwrap();
    assert_eq!((encoded, own.id_of("<add ed>")), (Encoded::Tokens(vec![reserved + 1, reserved]), None));
    assert!(with(&[(reserved + 2, "<gap>")]).is_err() && with(&[(0, "<taken>")]).is_err());
}

#[test]
fn a_file_that_would_panic_at_its_first_prompt_is_refused() {
    let mut config = serde_json::to_value(byte_level()).unwrap();
    let single = json!([{"SpecialToken": {"id": "<s>", "type_id": 0}}]);
    config["post_processor"] =
        json!({"type": "TemplateProcessing", "single": single, "pair": [], "special_tokens": {}});
    let error = Tokenizer::parse(config.to_string().as_bytes(), String::new()).err().unwrap();
    assert_eq!(error.to_string(), "its parts do not fit together");
}

#[test]
fn a_quoted_name_stays_text_in_a_model_that_would_merge_it_into_the_token() {
    let pieces = "<s>a".chars().map(String::from).collect();
    let mut library = build(pieces, &[("<", "s"), ("<s", ">")], json!({}));
    library.add_tokens([AddedToken::from("<s>", true)]).unwrap();
    let ours = wrap(library);
    let stand_ins = StandIns::absent_from("", &ours.special_names).unwrap();
    let text = stand_ins.keep_for_names(&format!("<s>{}", stand_ins.mask("a<s>")), &ours.special_names);
    let tokens = ours.encode_with_offsets(&Input { stand_ins, ..Input::raw(text, false) }).unwrap();
    let found: Vec<_> = tokens.iter().map(|(_, piece, start, stop)| (piece.as_str(), *start, *stop)).collect();
    assert_eq!(found, [("<s>", 0, 3), ("a", 3, 4), ("<", 4, 5), ("s", 5, 6), (">", 6, 7)]);
}

/// Each way in which SentencePiece tokenizers put a space before a first word.
fn with_added_spaces() -> [Arc<Tokenizer>; 3] {
    let marks = json!([
        {"type": "Prepend", "prepend": "▁"},
        {"type": "Replace", "pattern": {"String": " "}, "content": "▁"},
    ]);
    let metaspace = |scheme| json!({"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": false});
    let steps = [
        (json!({"type": "Sequence", "normalizers": marks}), Value::Null),
        (Value::Null, metaspace("always")),
        (Value::Null, metaspace("first")),
    ];
    steps.map(|(normalizer, pre_tokenizer)| {
        let mut config = serde_json::to_value(&every_style()[1]).unwrap();
        (config["normalizer"], config["pre_tokenizer"]) = (normalizer, pre_tokenizer);
        let mut library: tokenizers::Tokenizer = config.to_string().parse().unwrap();
        library.add_tokens([AddedToken::from("<s>", true)]).unwrap();
        Arc::new(wrap(library))
    })
}

fn ids_of(tokenizer: &Tokenizer, text: &str) -> Vec<u32> {
    let tokens = tokenizer.encode_with_offsets(&Input::raw(text, false)).unwrap();
    tokens.into_iter().map(|(id, ..)| id).collect()
}

#[test]
fn a_text_decodes_without_the_spaces_that_the_tokenizer_added() {
    for (style, tokenizer) in with_added_spaces().iter().enumerate() {
        for text in ["the the", "<s>the the<s>the", "the<add ed> the"] {
            let ids = ids_of(tokenizer, text);
            assert_eq!(tokenizer.decode(&ids), text, "style {style}");
            assert_eq!(read_prompt(tokenizer, &ids).map(|read| read.piece).collect::<String>(), text, "style {style}");
        }
    }
}

#[test]
fn an_outputs_first_word_keeps_its_space_only_if_it_goes_on_from_other_text() {
    let [legacy, _, first] = with_added_spaces();
    let output = |tokenizer: &Arc<Tokenizer>, prompt| {
        let no_stop = Arc::new(StopStrings::new(Vec::new(), StopText::Keep));
        let mut reader = Reader::new(tokenizer.clone(), no_stop, Specials::Skip).after(&ids_of(tokenizer, prompt));
        ids_of(tokenizer, "the the").into_iter().map(|id| reader.push(id, false).text).collect::<String>()
    };
    let prompts = ["", "<s>", "the", "the<s>"];
    assert_eq!(prompts.map(|prompt| output(&legacy, prompt)), ["the the", "the the", " the the", "the the"]);
    assert_eq!(prompts.map(|prompt| output(&first, prompt)), ["the the", "the the", " the the", " the the"]);
}

#[test]
fn an_added_token_is_spelt_as_written_though_its_letters_are_in_the_byte_alphabet() {
    let mut library = byte_level();
    library.add_tokens(["café", "Ġrand"].map(|content| AddedToken::from(content, false))).unwrap();
    let (ours, text) = (wrap(library), "the café é Ġrand");
    let ids = ids_of(&ours, text);
    assert_eq!([ours.decode(&ids), pieces(&ours, &ids).concat()], [text; 2]);
}

#[test]
fn added_tokens_that_would_be_costly_to_build_or_match_are_refused() {
    let base = wrap(byte_level());
    let next = base.id_of("<add ed>").unwrap() + 1;
    let refusal = |tokens: Vec<AddedToken>| base.with((next..).zip(tokens).collect(), String::new()).err().unwrap();
    let numbered = |count, width| (0..count).map(|it| AddedToken::from(format!("{it:0width$}"), false)).collect();
    for (tokens, words) in [
        (numbered((1 << 17) + 1, 6), "131072 tokens"),
        (numbered(5000, 256), "1 MiB in all"),
        (numbered(1, 257), "256 bytes"),
        (vec![AddedToken::from(" ", false).rstrip(true)], "only white space"),
    ] {
        assert!(refusal(tokens).to_string().contains(words), "{words}");
    }
}

#[test]
fn an_adapters_file_brings_tokens_and_never_steps() {
    let base = wrap(byte_level());
    let with = |own: Value| base.with_own(own.to_string().as_bytes(), String::new());
    let own =
        with(json!({"prefix": [3], "model": {"vocab": {"a": 0, "b": 1, "ab": 2, "^": 3}, "merges": [["a", "b"]]}}));
    let encoded = own.unwrap().encode(&Input::raw("abb", true), 9, Overflow::Refuse).unwrap();
    assert_eq!(encoded, Encoded::Tokens(vec![3, 2, 1]));
    assert!(with(json!({"normalizer": {"type": "Lowercase"}})).is_err());
}
