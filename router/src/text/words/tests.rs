//! The short way, against the library's own.

use serde_json::{Value, json};
use tokenizers::pre_tokenizers::byte_level::ByteLevel;
use tokenizers::{AddedToken, Model, ModelWrapper};

use super::Words;
use super::byte_level::{PATTERNS, SPACES};
use super::pieces::{PIECE_BYTES, Pieces};
use crate::text::tests::{SAMPLE, build, with_runs, wrap};
use crate::text::{Encoded, Overflow};

/// Every pair of the letters tried merges, so a word that is cut in another place has other ids.
fn with_every_pair(config: Value) -> tokenizers::Tokenizer {
    let letters: Vec<_> = ByteLevel::alphabet().into_iter().map(String::from).collect();
    let paired: Vec<_> = "ĠĊčĉ'sStrelLdaA12/.!ÂÃâãÙ¿łģĢĥ©£".chars().map(String::from).collect();
    let pairs = paired.iter().flat_map(|left| paired.iter().map(move |right| (left.as_str(), right.as_str())));
    // No merge makes this token.
    build([letters.clone(), vec!["aaa".into()]].concat(), &pairs.collect::<Vec<_>>(), config)
}

#[test]
fn byte_level_words_have_the_ids_that_the_library_gives() {
    let stage = |use_regex| json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": true, "use_regex": use_regex});
    let sequence = |first, last| json!({"type": "Sequence", "pretokenizers": [first, last]});
    let split = |pattern| {
        let pattern = json!({"Regex": format!("{pattern}{SPACES}")});
        sequence(json!({"type": "Split", "pattern": pattern, "behavior": "Isolated", "invert": false}), stage(false))
    };
    let digits = sequence(json!({"type": "Digits", "individual_digits": true}), stage(true));
    let frame = json!({"type": "BertProcessing", "cls": ["<s>", 1], "sep": ["</s>", 2]});
    let parts: Vec<_> =
        "  | |\n|\r|\t|\u{a0}|\u{2003}|\u{85}|'|'s|'LL|'ſ|aaa|a|A|re|1|22|٣|²|Ⅷ|/|.|!|e\u{301}|É|ǅ|<add ed>|<strip>"
            .split('|')
            .chain(SAMPLE)
            .collect();
    for (style, splitter) in PATTERNS.map(split).into_iter().chain([stage(true), digits]).enumerate() {
        let mut config = json!({"pre_tokenizer": splitter});
        if style % 2 == 0 {
            (config["normalizer"], config["post_processor"]) = (json!({"type": "NFC"}), frame.clone());
        }
        let mut library = with_every_pair(config);
        library.add_tokens([AddedToken::from("<strip>", true).lstrip(true), AddedToken::from("re1", false)]).unwrap();
        let words = Words::of(&library).unwrap();
        for seed in 0..300 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let mut text: String = (0..seed % 30).map(|_| parts[rng.usize(..parts.len())]).collect();
            if seed % 7 == 0 {
                text.extend((0..20).map(|_| rng.char(..'\u{3100}')));
            }
            let framed = rng.bool();
            let expected = library.encode(text.as_str(), framed).unwrap();
            assert_eq!(words.encode(&library, &text, framed).unwrap(), expected.get_ids(), "style {style}: {text:?}");
        }
    }
    let unknown = [split("a++"), json!({"type": "ByteLevel", "add_prefix_space": true, "trim_offsets": true})];
    for splitter in unknown {
        assert!(Words::of(&build(vec![], &[], json!({"pre_tokenizer": splitter}))).is_none());
    }
}

fn metaspace(scheme: &str, split: bool) -> Value {
    json!({"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": split})
}

/// The stages that Llama 2, Mistral, Phi-3 and Gemma have been published with.
fn sentence_piece_stages() -> Vec<Value> {
    let replace = json!({"type": "Replace", "pattern": {"String": " "}, "content": "▁"});
    let prepend = json!({"type": "Sequence", "normalizers": [{"type": "Prepend", "prepend": "▁"}, replace]});
    let split = json!({"type": "Split", "pattern": {"String": " "}, "behavior": "MergedWithPrevious", "invert": false});
    let mut stages = vec![
        json!({"normalizer": prepend}),
        json!({"normalizer": replace}),
        json!({"normalizer": replace, "pre_tokenizer": split}),
    ];
    stages.extend(["first", "always", "never"].map(|scheme| json!({"pre_tokenizer": metaspace(scheme, false)})));
    stages
}

/// Its merges come in a random order. Some reach over a space: from `a`, from `>`, and from the byte of a line break.
fn sentence_piece(stages: &Value, settings: &Value, rng: &mut fastrand::Rng) -> tokenizers::Tokenizer {
    let letters = ["▁", "a", "b", "c", ">", "日", "<0x0A>", "<unk>"];
    let mut merges = vec![("a", "▁"), ("a", "▁b"), ("ba", "▁"), (">", "▁"), ("<0x0A>", "▁"), ("▁", "▁"), ("▁▁", "▁")];
    merges.extend([("▁", "a"), ("▁", "b"), ("▁", "日"), ("b", "a"), ("b", "c"), ("▁b", "c"), ("▁▁", "c"), ("c", "c")]);
    rng.shuffle(&mut merges);
    let pieces = letters.into_iter().chain(["▁cab"]).map(String::from).collect();
    let mut config = stages.clone();
    config["post_processor"] = json!({"type": "BertProcessing", "cls": ["<s>", 1], "sep": ["</s>", 2]});
    with_settings(build(pieces, &merges, config), settings)
}

fn with_settings(library: tokenizers::Tokenizer, settings: &Value) -> tokenizers::Tokenizer {
    let mut config = serde_json::to_value(library).unwrap();
    config["model"].as_object_mut().unwrap().extend(settings.as_object().unwrap().clone());
    config.to_string().parse().unwrap()
}

#[test]
fn sentence_piece_words_have_the_ids_that_the_library_gives() {
    let parts: Vec<_> = " | | |  |▁|a|b|c|cab|>|日|\n|é|<add ed>|<strip>|<normal>".split('|').collect();
    // An `é` is dropped or unknown, and so is a line break without its byte.
    let settings = [json!({}), json!({"unk_token": "<unk>", "fuse_unk": true}), json!({"byte_fallback": false})];
    let strip = AddedToken::from("<strip>", true).lstrip(true).rstrip(true);
    let normalised = [None, Some("<normal>"), Some(" c"), Some("▁日")];
    for (seed, stages) in sentence_piece_stages().iter().enumerate() {
        let mut rng = fastrand::Rng::with_seed(seed as u64);
        for (settings, added) in settings.iter().flat_map(|settings| normalised.map(|added| (settings, added))) {
            let mut library = sentence_piece(stages, settings, &mut rng);
            library
                .add_tokens(added.map(|name| AddedToken::from(name, false)).into_iter().chain([strip.clone()]))
                .unwrap();
            let words = Words::of(&library).unwrap();
            for length in 0..100 {
                let text: String = (0..length % 20).map(|_| parts[rng.usize(..parts.len())]).collect();
                let framed = rng.bool();
                let expected = library.encode(text.as_str(), framed).unwrap();
                let ids = words.encode(&library, &text, framed).unwrap();
                assert_eq!(ids, expected.get_ids(), "{stages} {settings} {added:?}: {text:?}");
            }
        }
    }
}

#[test]
fn a_text_is_cut_before_each_space_that_no_token_reaches_over() {
    let library = sentence_piece(&sentence_piece_stages()[0], &json!({}), &mut fastrand::Rng::with_seed(0));
    let super::Style::SentencePiece(style) = Words::of(&library).unwrap().style else { panic!("it is byte-level") };
    let mut words = Vec::new();
    let keep = |word: &str| {
        words.push(word.to_owned());
        Ok(())
    };
    style.cut("b c   日 a b\n c", true, keep).unwrap();
    assert_eq!(words, ["▁b", "▁c", "▁▁▁日", "▁a▁b\n▁c"]);
}

#[test]
fn a_text_stays_whole_where_a_cut_could_change_its_ids() {
    let mut rng = fastrand::Rng::with_seed(0);
    let usual = json!({"pre_tokenizer": metaspace("first", false)});
    let no_mark = json!({"vocab": {"a": 0}, "merges": []});
    let prefix = json!({"continuing_subword_prefix": "##", "merges": []});
    for settings in [json!({"ignore_merges": true}), json!({"end_of_word_suffix": "</w>"}), prefix, no_mark] {
        assert!(Words::of(&sentence_piece(&usual, &settings, &mut rng)).is_none(), "{settings}");
    }
    for stages in [
        json!({"pre_tokenizer": metaspace("first", true)}),
        json!({"pre_tokenizer": metaspace("first", false), "normalizer": {"type": "Lowercase"}}),
        json!({"normalizer": {"type": "Replace", "pattern": {"Regex": " +"}, "content": "▁"}}),
        json!({}),
    ] {
        assert!(Words::of(&sentence_piece(&stages, &json!({}), &mut rng)).is_none(), "{stages}");
    }
}

/// Its merges are in no order, so a letter at a word's end can change tokens far before it. `é` is two bytes' tokens.
fn with_random_merges(rng: &mut fastrand::Rng, settings: Value) -> tokenizers::Tokenizer {
    let letters = ["a", "b", "日", "<0x0A>", "<0xC3>", "<0xA9>"].map(String::from);
    // Two merges may make one token, as they do in a vocabulary from SentencePiece.
    let both_ways = [("a", "a"), ("aa", "a"), ("a", "aa"), ("a", "b"), ("aa", "b"), ("a", "ab")];
    let mut merges = both_ways.map(|(left, right)| (left.to_owned(), right.to_owned())).to_vec();
    while merges.len() < 20 {
        let merged = merges.iter().map(|(left, right)| format!("{left}{right}"));
        let tokens: Vec<_> = letters.iter().cloned().chain(merged).collect();
        merges.push([(); 2].map(|()| tokens[rng.usize(..tokens.len())].clone()).into());
    }
    rng.shuffle(&mut merges);
    let merges: Vec<_> = merges.iter().map(|(left, right)| (left.as_str(), right.as_str())).collect();
    with_settings(build([&letters[..], &["<unk>".into(), "ab日ab".into()]].concat(), &merges, json!({})), &settings)
}

#[test]
fn a_word_in_pieces_has_the_ids_that_it_has_whole() {
    let mut in_pieces = 0;
    for seed in 0..150 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let settings =
            json!({"unk_token": rng.bool().then_some("<unk>"), "fuse_unk": rng.bool(), "ignore_merges": rng.bool()});
        let library = with_random_merges(&mut rng, settings);
        let ModelWrapper::BPE(model) = library.get_model() else { panic!("it does not merge") };
        let mut pieces = Pieces::new(model, rng.usize(6..24));
        for _ in 0..40 {
            // No token has the last.
            let parts = &["a", "b", "日", "ab日ab", "\n", "é", "?"][..rng.usize(2..8)];
            let word: String = (0..25).map(|_| parts[rng.usize(..parts.len())].repeat(rng.usize(1..4))).collect();
            if let Some(ids) = pieces.merge(&word) {
                let whole: Vec<_> = model.tokenize(&word).unwrap().iter().map(|token| token.id).collect();
                assert_eq!(ids, whole, "seed {seed}: {word:?}");
                in_pieces += 1;
            }
        }
    }
    assert!((2000..5000).contains(&in_pieces), "{in_pieces} of 6,000 words were merged in pieces");
}

#[test]
fn a_letter_with_no_token_does_not_make_a_long_word_merge_whole() {
    let styles = with_runs();
    for (library, odd) in [(&styles[2], "\0"), (&styles[3], "𠀀")] {
        let ModelWrapper::BPE(model) = library.get_model() else { panic!("it does not merge") };
        let text = format!("{}{}", odd.repeat(600), "-".repeat(3000));
        let mut ids = Vec::new();
        let merge = |word: &str| {
            ids.extend(Pieces::new(model, PIECE_BYTES).merge(word).ok_or("it must be merged whole")?);
            Ok(())
        };
        Words::of(library).unwrap().style.cut(&text, true, merge).unwrap();
        assert_eq!(ids, library.encode_fast(text, false).unwrap().get_ids());
    }
}

#[test]
fn a_byte_with_no_token_is_left_out_only_where_the_library_leaves_it_out() {
    let keeps = [json!({"unk_token": "?"}), json!({"ignore_merges": true}), json!({"byte_fallback": true})];
    for settings in keeps.into_iter().chain([json!({})]) {
        let letters = ByteLevel::alphabet().into_iter().map(String::from).filter(|letter| letter != "Ā");
        let stage = json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": true});
        // No merge makes `--`, and the other two are the bytes of the letter that is missing.
        let more = ["--", "<0xC4>", "<0x80>"].map(String::from);
        let library = build(letters.chain(more).collect(), &[("#", "#")], json!({"pre_tokenizer": stage}));
        let library = with_settings(with_settings(library, &json!({"byte_fallback": false})), &settings);
        for text in ["\0", "#\0#", "-\0-"] {
            let ids = Words::of(&library).unwrap().encode(&library, text, false).unwrap();
            assert_eq!(ids, library.encode_fast(text, false).unwrap().get_ids(), "{settings}: {text:?}");
        }
    }
}

#[test]
fn texts_of_long_words_have_the_ids_that_the_library_gives() {
    let parts = [" ", "K", "the", "\0", "é", "\n"];
    for (style, library) in with_runs().into_iter().enumerate() {
        let ours = wrap(library.clone());
        for seed in 0..6 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let text: String = (0..5).map(|_| parts[rng.usize(..parts.len())].repeat(rng.usize(..2500))).collect();
            let expected = library.encode_fast(text.as_str(), false).unwrap().get_ids().to_vec();
            let encoded = ours.encode(&text, false, expected.len(), Overflow::Refuse).unwrap();
            assert!(encoded == Encoded::Tokens(expected), "style {style}, seed {seed}");
        }
    }
}
