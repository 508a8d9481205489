//! Pushing, loading and deleting adapters.

use std::fs;

use lorax_router::OperatorAdapter;
use serde_json::{Value, json};
use tempfile::tempdir;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use crate::harness::{Harness, Reply, native, until};
use crate::pushing::{MULTIPART, files_under, multipart};

/// The status and the text of one of vLLM's routes.
async fn vllm(harness: &Harness, route: &str, body: Value) -> (u16, String) {
    let response = harness.client.post(harness.url(&format!("/v1/{route}_lora_adapter"))).json(&body).send().await;
    let response = response.unwrap();
    (response.status().as_u16(), response.text().await.unwrap())
}

async fn load(harness: &Harness, name: &str, path: &str, inplace: bool) -> (u16, String) {
    vllm(harness, "load", json!({"lora_name": name, "lora_path": path, "load_inplace": inplace})).await
}

#[track_caller]
fn assert_says((status, text): (u16, String), expected: u16, words: &str) {
    assert!(status == expected && text.contains(words), "wanted {expected} {words:?}, got {status} {text}");
}

fn save(harness: &Harness, letter: &str) -> String {
    let folder = harness.folder.path().join("out");
    fs::create_dir_all(&folder).unwrap();
    harness.write("out/adapter_config.json", "{}");
    harness.write("out/adapter_model.safetensors", letter);
    harness.write("out/optimizer.pt", "no part of the adapter");
    folder.display().to_string()
}

#[tokio::test]
async fn a_pushed_name_works_everywhere_and_is_read_only_once() {
    let state = tempdir().unwrap();
    let harness = Harness::on_state(state.path()).await;
    harness.push("policy", "A").await;
    let reply = harness.ask("policy").await;
    assert_eq!((reply.text(), reply.header("x-adapter-id"), reply.header("x-adapter-version")), ("A", "policy", "v-A"));
    assert_eq!(harness.post("/v1/completions", json!({"model": "policy", "prompt": "*</s>"})).await.text(), "A");
    assert_eq!(harness.loader.calls().len(), 1);
    let entry = json!({"id": "policy", "version": "v-A", "rank": 8, "bytes": 2 << 20, "tier": "device"});
    assert_eq!(harness.listed().await, json!([entry]));

    let merge = json!({"merged_adapters": {"ids": ["org/Z", "policy"], "weights": [1, 2]}});
    assert_eq!(harness.generate("*</s>", merge.clone()).await.text(), "A");
    harness.push("policy", "B").await;
    assert_eq!([harness.ask("policy").await.text(), harness.generate("*</s>", merge).await.text()], ["B", "B"]);

    assert_eq!(harness.delete("policy").await.body, json!({"name": "policy"}));
    harness.ask("policy").await.assert_error(424, "has been deleted");
    harness.delete("policy").await.assert_error(404, "`policy`");
}

#[tokio::test]
async fn a_pushed_name_hides_a_hub_id_unless_the_request_gives_that_source() {
    let state = tempdir().unwrap();
    let harness = Harness::on_state(state.path()).await;
    assert_eq!(harness.ask("org/H").await.text(), "H");
    harness.push("org/H", "P").await;
    for (source, expected) in [(None, "P"), (Some("local"), "P"), (Some("hub"), "H")] {
        let reply = harness.generate("*</s>", json!({"adapter_id": "org/H", "adapter_source": source})).await;
        assert_eq!(reply.text(), expected);
    }
    assert_eq!(harness.listed().await.as_array().unwrap().len(), 1);
}

#[tokio::test]
async fn an_id_that_fails_is_told_what_else_it_names() {
    let (state, file) = (tempdir().unwrap(), tempfile::NamedTempFile::new().unwrap());
    fs::write(&file, "F").unwrap();
    let flagged = OperatorAdapter { name: "flagged".into(), id: file.path().display().to_string(), source: None };
    let harness = Harness::on_state_with(state.path(), |settings| {
        (settings.preloaded_adapters, settings.served_model_names) = (vec![flagged], vec!["base".into()]);
    })
    .await;
    harness.push("pushed", "P").await;
    for (id, source, ending) in [
        ("flagged", Some("hub"), "leave out `adapter_source`"),
        ("pushed", Some("hub"), "leave out `adapter_source`"),
        ("other", Some("hub"), "no adapter `other`"),
        ("other", None, "stored under that name either. The base model is `base`"),
        ("puhsed", None, "Did you mean `pushed`?"),
        ("Flagged", None, "Did you mean `flagged`?"),
        ("base", None, "`__base_model__`"),
    ] {
        let reply = harness.generate("*</s>", json!({"adapter_id": id, "adapter_source": source})).await;
        assert!(reply.status == 424 && reply.body["error"].as_str().unwrap().ends_with(ending), "{}", reply.body);
    }
}

#[tokio::test]
async fn a_running_request_keeps_its_version_and_then_everything_is_freed() {
    let state = tempdir().unwrap();
    let harness = Harness::on_state(state.path()).await;
    harness.push("policy", "A").await;
    harness.shard.allow_steps(3);
    let body = native(&"*".repeat(40), json!({"adapter_id": "policy", "max_new_tokens": 30}));
    let running = harness.post_in_background("/generate", body);
    harness.until_metric("lorax_steps_total", 3.0).await;

    harness.push("policy", "B").await;
    assert_eq!(harness.delete("policy").await.status, 200);
    until("the idle version has gone", async || !harness.loader.packed_path("B").exists()).await;
    until("the folders have gone", async || files_under(state.path()).len() == 1).await;
    assert!(harness.loader.packed_path("A").exists());
    harness.shard.open();
    assert_eq!(running.await.unwrap().text(), "A".repeat(30));

    harness.until_metric(r#"lorax_pool_pages{holds="nothing"}"#, 256.0).await;
    until("the packed adapter has gone", async || !harness.loader.packed_path("A").exists()).await;
    until("the shard holds nothing", async || harness.shard.copies() == 0).await;
    assert_eq!(harness.listed().await, json!([]));
}

#[tokio::test]
async fn a_packed_adapter_that_is_locked_as_its_version_goes_is_removed_later() {
    let state = tempdir().unwrap();
    let harness = Harness::on_state(state.path()).await;
    let mut locks = Vec::new();
    // The second is retired in a later pass than the first, so by then the first's removal has been tried.
    for letter in ["A", "B"] {
        harness.push("policy", letter).await;
        assert_eq!(harness.ask("policy").await.text(), letter);
        locks.push(fs::File::open(harness.loader.packed_path(letter)).unwrap());
        locks.last().unwrap().lock_shared().unwrap();
        harness.delete("policy").await;
        until("the shard holds nothing", async || harness.shard.copies() == 0).await;
    }
    assert!(harness.loader.packed_path("A").exists());
    drop(locks);
    until("the packed adapter has gone", async || !harness.loader.packed_path("A").exists()).await;
}

#[tokio::test]
async fn a_version_stays_while_another_name_has_it() {
    let state = tempdir().unwrap();
    let harness = Harness::on_state(state.path()).await;
    for (name, letter) in [("best", "A"), ("latest", "A"), ("latest", "B"), ("latest", "C")] {
        harness.push(name, letter).await;
        assert_eq!(harness.ask(name).await.text(), letter);
    }
    until("the version with no name has gone", async || !harness.loader.packed_path("B").exists()).await;
    let listed = harness.listed().await;
    assert_eq!((&listed[0]["id"], &listed[0]["tier"]), (&json!("best"), &json!("device")));
    assert!(harness.loader.packed_path("A").exists());
}

#[tokio::test]
async fn a_folder_that_is_rewritten_in_place_frees_its_old_version() {
    let harness = Harness::ready().await;
    for letter in ["A", "B"] {
        assert_eq!(harness.ask(&harness.write("adapter", letter)).await.text(), letter);
    }
    harness.until_metric(r#"lorax_pool_pages{holds="adapter"}"#, 2.0).await;
}

#[tokio::test]
async fn a_request_that_fails_in_between_does_not_keep_the_old_version() {
    let harness = Harness::ready().await;
    let path = save(&harness, "A");
    assert_eq!(harness.ask(&path).await.text(), "A");
    harness.write("out/adapter_config.json", "dora");
    harness.ask(&path).await.assert_error(424, "`use_dora`");
    assert_eq!(harness.ask(&save(&harness, "B")).await.text(), "B");
    harness.until_metric(r#"lorax_pool_pages{holds="adapter"}"#, 2.0).await;

    fs::remove_dir_all(&path).unwrap();
    harness.ask(&path).await.assert_error(424, "no adapter");
    harness.until_metric(r#"lorax_pool_pages{holds="adapter"}"#, 0.0).await;
}

#[tokio::test]
async fn any_text_is_a_name_and_stays_inside_the_state_directory() {
    let outer = tempdir().unwrap();
    let harness = Harness::on_state(&outer.path().join("a/b/state")).await;
    let long = "長".repeat(1365);
    let names =
        ["../x", "../../../x", "/x", "a//b/", "a/b", "A/B", "é", "e\u{301}", "a\0\r\n", "%2F", " ", "a,b", &long];
    let letters = || names.iter().zip(('A'..='Z').map(String::from));
    for (name, letter) in letters() {
        harness.push(name, &letter).await;
    }
    for (name, letter) in letters() {
        assert_eq!(harness.ask(name).await.text(), letter);
    }
    assert_eq!(harness.listed().await.as_array().unwrap().len(), names.len());
    let files = files_under(outer.path());
    assert!(files.iter().all(|file| file.starts_with("a/b/state") && !file.ends_with("f")), "{files:?}");
    assert_eq!(Reply::to(harness.client.delete(harness.url("/adapters/a/b"))).await.body["name"], "a/b");

    for (name, words) in
        [(&*(long + "xx"), "the limit is 4096"), ("org/base", "the base model"), ("__base_model__", "base")]
    {
        Reply::to(harness.upload(name, &[("config", "{}"), ("weights", "A")])).await.assert_error(422, words);
    }
    Reply::to(harness.client.delete(harness.url("/adapters/%FF"))).await.assert_error(422, "UTF-8");
}

#[tokio::test]
async fn a_faulty_push_says_why_and_changes_nothing() {
    let state = tempdir().unwrap();
    let harness = Harness::on_state_with(state.path(), |settings| settings.max_upload_bytes = 6 << 20).await;
    harness.push("policy", "A").await;
    let (config, weights, large) = (("config", "{}"), ("weights", "B"), " ".repeat(6 << 20));
    for (fields, status, words) in [
        (&[config][..], 422, "`weights` is missing"),
        (&[weights], 422, "`config` is missing"),
        (&[config, weights, weights], 422, "given twice"),
        (&[config, weights, ("../notes", "")], 422, "unknown field `../notes`"),
        (&[config, ("weights", &large)], 413, "`--max-upload-size`"),
        (&[("config", "dora"), weights], 424, "adapter `policy`: `use_dora`"),
        (&[("config", "huge"), ("weights", "H")], 424, "`--pool-memory`"),
    ] {
        Reply::to(harness.upload("policy", fields)).await.assert_error(status, words);
    }
    let put = |kind: &str, body: &str| {
        harness.client.put(harness.adapter_url("policy")).header("content-type", kind).body(body.to_owned())
    };
    let whole = multipart(&[config, weights]);
    Reply::to(put("application/json", "{}")).await.assert_error(415, "multipart/form-data");
    Reply::to(put(MULTIPART, &whole[..whole.len() - 8])).await.assert_error(400, "not whole");
    Reply::to(put(MULTIPART, &large[..5 << 20])).await.assert_error(400, "boundary");

    assert_eq!(harness.ask("policy").await.text(), "A");
    until("only the good push is left", async || files_under(state.path()).len() == 5).await;
    until("the refused packed adapter has gone", async || !harness.loader.packed_path("H").exists()).await;
}

#[tokio::test]
async fn an_upload_goes_to_disk_as_it_comes_and_is_swept_if_it_ends_badly() {
    let state = tempdir().unwrap();
    let harness = Harness::on_state_with(state.path(), |settings| settings.max_upload_bytes = 3 << 20).await;
    let body = multipart(&[("config", "{}"), ("weights", &" ".repeat(2 << 20))]);
    let chunk = format!("{:x}\r\n{}\r\n", 2 << 20, &body[..2 << 20]);
    let on_disk = || {
        files_under(state.path())
            .iter()
            .filter_map(|it| state.path().join(it).metadata().ok())
            .map(|it| it.len())
            .sum::<u64>()
    };
    for passes_the_limit in [false, true] {
        let mut socket = TcpStream::connect(harness.address).await.unwrap();
        let head = format!(
            "PUT /adapters/a HTTP/1.1\r\nHost: a\r\nContent-Type: {MULTIPART}\r\nTransfer-Encoding: chunked\r\n\r\n"
        );
        socket.write_all((head + &chunk).as_bytes()).await.unwrap();
        until("most of it is on disk", async || on_disk() > 1 << 20).await;
        // A sweep passes by an upload that is under way.
        harness.push("other", "O").await;
        harness.delete("other").await;
        // What stays is `format.json`, and the upload's lock, mark and two files.
        until("that has been swept", async || files_under(state.path()).len() == 5).await;
        assert!(on_disk() > 1 << 20);

        if passes_the_limit {
            socket.write_all(format!("{:x}\r\n{}\r\n", 2 << 20, " ".repeat(2 << 20)).as_bytes()).await.unwrap();
            let mut status = [0; 12];
            socket.read_exact(&mut status).await.unwrap();
            assert_eq!(&status, b"HTTP/1.1 413");
        }
        drop(socket);
        until("nothing is left", async || files_under(state.path()).len() == 1).await;
    }
}

#[tokio::test]
async fn text_files_are_stored_beside_the_weights() {
    let state = tempdir().unwrap();
    let harness = Harness::on_state(state.path()).await;
    let tools = "additional_chat_templates/tool_use.jinja";
    let fields = [("chat_template.jinja", "a\r\n--b"), ("weights", "A"), (tools, ""), ("config", "{}")];
    assert_eq!(Reply::to(harness.upload("policy", &fields)).await.status, 200);
    let folder = std::path::PathBuf::from(&harness.loader.calls()[0].id);
    let expected = ["adapter_config.json", "adapter_model.safetensors", tools, "chat_template.jinja"];
    assert_eq!(files_under(&folder), expected.map(std::path::PathBuf::from));
    assert_eq!(fs::read_to_string(folder.join("chat_template.jinja")).unwrap(), "a\r\n--b");
}

#[tokio::test]
async fn a_load_copies_the_folder_so_that_the_trainer_may_reuse_it() {
    let state = tempdir().unwrap();
    let harness = Harness::on_state(state.path()).await;
    let path = save(&harness, "A");
    assert_says(load(&harness, "policy", &path, false).await, 200, "Success");
    assert_eq!(files_under(state.path()).len(), 5);
    save(&harness, "B");
    assert_says(load(&harness, "policy", &path, false).await, 400, "`load_inplace`");
    assert_eq!(harness.ask("policy").await.text(), "A");

    assert_says(load(&harness, "policy", &path, true).await, 200, "Success");
    fs::remove_dir_all(&path).unwrap();
    assert_eq!(harness.ask("policy").await.text(), "B");
    assert_says(load(&harness, "policy", &path, true).await, 404, "no adapter");
    assert_eq!(harness.ask("policy").await.text(), "B");

    assert_says(vllm(&harness, "unload", json!({"lora_name": "policy", "lora_int_id": 3})).await, 200, "Success");
    assert_says(vllm(&harness, "unload", json!({"lora_name": "policy"})).await, 404, "`policy`");
    harness.until_metric(r#"lorax_pool_pages{holds="adapter"}"#, 0.0).await;
}

#[tokio::test]
async fn a_load_is_held_to_the_adapter_roots_and_to_vllms_rules() {
    let state = tempdir().unwrap();
    let harness = Harness::on_state(state.path()).await;
    for (name, path, status, words) in [
        ("", "org/A", 400, "`lora_name`"),
        ("sql", "", 400, "`lora_path`"),
        ("org/base", "org/A", 400, "the base model"),
        ("sql", "/outside/the/roots", 403, "`--adapter-root`"),
        ("sql", "private/P", 404, "no adapter"),
        ("sql", "dora/A", 424, "`use_dora`"),
    ] {
        assert_says(load(&harness, name, path, false).await, status, words);
    }
    assert_eq!(harness.listed().await, json!([]));
}

#[tokio::test]
async fn loading_a_remote_id_again_asks_its_source_again() {
    let state = tempdir().unwrap();
    let harness = Harness::on_state(state.path()).await;
    for loads in 1..=2 {
        assert_says(load(&harness, "sql", "org/S", true).await, 200, "Success");
        let reply = harness.ask("sql").await;
        assert_eq!((reply.text(), reply.header("x-adapter-source")), ("S", "hub"));
        assert_eq!(harness.loader.calls().iter().filter(|call| call.source == "hub").count(), loads);
    }
}

#[tokio::test]
async fn of_two_loads_under_one_new_name_only_one_succeeds() {
    // The fake loader can be held on a path with this word in it.
    let state = tempfile::Builder::new().prefix("slow").tempdir().unwrap();
    let harness = Harness::on_state(state.path()).await;
    let path = save(&harness, "A");
    harness.loader.stalled.send_replace(true);
    let release = async {
        let both = async || harness.loader.calls().iter().filter(|call| call.trusted).count() == 2;
        until("both copies are being checked", both).await;
        harness.loader.stalled.send_replace(false);
    };
    let (a, b, ()) = tokio::join!(load(&harness, "sql", &path, false), load(&harness, "sql", &path, false), release);
    assert_eq!((a.0.min(b.0), a.0.max(b.0)), (200, 400));
}

#[tokio::test]
async fn a_name_from_a_flag_can_be_replaced_but_not_removed() {
    let state = tempdir().unwrap();
    let adapter = OperatorAdapter { name: "policy".to_owned(), id: "org/F".to_owned(), source: None };
    let harness = Harness::on_state_with(state.path(), |settings| settings.default_adapter = Some(adapter)).await;
    harness.delete("policy").await.assert_error(422, "named by a flag");
    assert_says(load(&harness, "policy", "org/L", false).await, 400, "`load_inplace`");
    assert_says(load(&harness, "policy", "org/L", true).await, 200, "Success");
    assert_eq!([harness.ask("policy").await.text(), harness.ask("").await.text()], ["L", "L"]);
    assert_eq!(harness.delete("policy").await.status, 200);
    assert_eq!(harness.ask("policy").await.text(), "F");
}

#[tokio::test]
async fn the_list_of_models_has_the_base_and_then_every_name_that_works_for_anyone() {
    let state = tempdir().unwrap();
    let harness = Harness::on_state_with(state.path(), |settings| {
        settings.served_model_names = vec!["small".to_owned()];
        settings.preloaded_adapters = vec![OperatorAdapter { name: "flag".into(), id: "org/F".into(), source: None }];
    })
    .await;
    harness.push("team/pushed", "P").await;
    load(&harness, "loaded", "org/L", false).await;
    harness.ask("org/U").await;
    harness.generate("</s>", json!({"adapter_id": "private/P", "api_token": "hf_right"})).await;
    harness.generate("</s>", json!({"merged_adapters": {"ids": ["org/A", "org/B"], "weights": [1, 1]}})).await;

    let list = Reply::of(harness.get("/v1/models").await).await.body;
    let cards = list["data"].as_array().unwrap();
    let column = |field: &str| cards.iter().map(|card| card[field].clone()).collect::<Value>();
    assert_eq!(column("id"), json!(["small", "flag", "loaded", "org/U", "team/pushed"]));
    assert_eq!(column("parent"), json!([null, "small", "small", "small", "small"]));
    assert_eq!(column("root"), json!(["org/base", "org/F", "org/L", "org/U", harness.loader.calls()[1].id]));
    assert_eq!(
        (&list["object"], &cards[0]["object"], &cards[0]["max_model_len"]),
        (&json!("list"), &json!("model"), &json!(256))
    );
    assert_eq!(Reply::of(harness.get("/v1/models/team/pushed").await).await.body, cards[4]);
    Reply::of(harness.get("/v1/models/other").await).await.assert_error(404, "no model `other`");
}
