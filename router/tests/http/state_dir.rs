//! The state directory: across restarts, replicas and versions of the server.

use std::fs;
use std::path::Path;
use std::time::Duration;

use lorax_router::{OperatorAdapter, Settings, prepare_state_dir};
use serde_json::{Value, json};
use tempfile::{TempDir, tempdir};

use crate::harness::{Harness, Reply, native, until};
use crate::pushing::{all_files_under, files_under};

fn copy_of_format_1() -> TempDir {
    copy_of("tests/http/state-format-1")
}

/// Users have directories like these, so they must never be edited.
fn copy_of(fixture: &str) -> TempDir {
    let (example, copy) = (Path::new(env!("CARGO_MANIFEST_DIR")).join(fixture), tempdir().unwrap());
    for file in all_files_under(&example) {
        fs::create_dir_all(copy.path().join(&file).parent().unwrap()).unwrap();
        fs::copy(example.join(&file), copy.path().join(&file)).unwrap();
    }
    copy
}

fn record_of(state: &Path, name: &str) -> (std::path::PathBuf, Value) {
    let paths = files_under(&state.join("names")).into_iter().map(|file| state.join("names").join(file));
    let mut records =
        paths.map(|path| (path.clone(), serde_json::from_slice::<Value>(&fs::read(path).unwrap()).unwrap()));
    records.find(|(_, record)| record["name"] == name).unwrap()
}

#[tokio::test]
async fn format_1_is_listed_unread_and_served_and_is_still_what_is_written() {
    let state = copy_of_format_1();
    let harness = Harness::on_state(state.path()).await;
    let entry = |id, version| json!({"id": id, "version": version, "rank": 8, "bytes": 2 << 20, "tier": "disk"});
    assert_eq!(harness.listed().await, json!([entry("sql", "v-S"), entry("team/Policy é", "v-P")]));
    assert_eq!(harness.loader.calls(), []);
    assert_eq!([harness.ask("sql").await.text(), harness.ask("team/Policy é").await.text()], ["S", "P"]);

    let (old_path, old) = record_of(state.path(), "team/Policy é");
    harness.push("team/Policy é", "P").await;
    let (path, mut new) = record_of(state.path(), "team/Policy é");
    (new["update"], new["created"]) = (old["update"].clone(), old["created"].clone());
    assert_eq!((path, new), (old_path, old));
}

#[tokio::test]
async fn a_directory_with_a_tombstone_and_a_named_base_opens_whole() {
    let state = copy_of("../integration-tests/states/with-a-deleted-name");
    let harness = Harness::on_state(state.path()).await;
    let listed = harness.listed().await;
    assert_eq!(
        json!([listed[0]["id"], listed[0]["base_model_name"], listed[1]]),
        json!(["loaded", "bases/llama", null])
    );
    harness.ask("acme/support").await.assert_error(424, "has been deleted");
}

#[test]
fn a_newer_format_stops_the_start_and_is_left_alone() {
    let state = copy_of_format_1();
    fs::write(state.path().join("format.json"), r#"{"format": 2, "more": []}"#).unwrap();
    let before = files_under(state.path());
    let mut settings = Settings::new("org/base");
    (settings.state_dir, settings.allow_adapter_updates) = (Some(state.path().to_owned()), true);
    let message = prepare_state_dir(&settings).unwrap_err();
    assert!(message.contains("has format 2") && message.contains("upgrade"), "{message}");
    assert_eq!(files_under(state.path()), before);
}

#[tokio::test]
async fn a_record_that_cannot_be_read_fails_its_own_name_and_keeps_its_folder() {
    let (path, mut escaping) = record_of(copy_of_format_1().path(), "team/Policy é");
    escaping["update"] = "/../../../x".into();
    for (content, words) in
        [("{", "is damaged"), (r#"{"format": 2}"#, "upgrade"), (&escaping.to_string(), "is damaged")]
    {
        let state = copy_of_format_1();
        fs::write(state.path().join("names").join(path.file_name().unwrap()), content).unwrap();
        fs::write(state.path().join("folders/notes.json"), "the operator's").unwrap();
        let before = files_under(state.path());
        let harness = Harness::on_state(state.path()).await;
        harness.ask("team/Policy é").await.assert_error(424, words);
        assert_eq!(harness.ask("sql").await.text(), "S");
        assert_eq!(harness.listed().await.as_array().unwrap().len(), 1);

        harness.push("other", "O").await;
        harness.delete("other").await;
        until("a sweep has run", async || !harness.loader.packed_path("O").exists()).await;
        assert_eq!(files_under(state.path()), before);
        harness.push("team/Policy é", "N").await;
        assert_eq!(harness.ask("team/Policy é").await.text(), "N");
    }
}

#[tokio::test]
async fn adapters_outlive_a_restore_that_lacks_their_records_or_has_older_ones() {
    for (has_older_records, are_remote) in [(false, false), (true, false), (true, true)] {
        let (state, outside) = (copy_of_format_1(), tempdir().unwrap());
        let (names, backup) = (state.path().join("names"), outside.path().join("names"));
        let (path, mut older) = record_of(state.path(), "team/Policy é");
        fs::rename(&names, &backup).unwrap();
        if has_older_records {
            older["update"] = "0123456789abcdef".into();
            if are_remote {
                older["remote"] = json!({"source": "hub", "id": "org/A"});
            }
            fs::create_dir(&names).unwrap();
            fs::write(path, older.to_string()).unwrap();
        }

        let harness = Harness::on_state(state.path()).await;
        harness.push("other", "O").await;
        harness.delete("other").await;
        until("a sweep has run", async || !harness.loader.packed_path("O").exists()).await;
        let weights = files_under(state.path()).into_iter().filter(|file| file.ends_with("adapter_model.safetensors"));
        assert_eq!(weights.count(), 1);

        files_under(&backup).iter().for_each(|file| fs::rename(backup.join(file), names.join(file)).unwrap());
        assert_eq!([harness.ask("sql").await.text(), harness.ask("team/Policy é").await.text()], ["S", "P"]);
    }
}

#[tokio::test]
async fn a_replica_that_only_reads_follows_each_update_and_frees_memory_unasked() {
    let outer = tempdir().unwrap();
    let state = outer.path().join("state");
    let reader = Harness::with(|settings, _| settings.state_dir = Some(state.clone())).await;
    assert_eq!((reader.listed().await, state.exists()), (json!([]), false));
    let writer = Harness::on_state(&state).await;
    for letter in ["A", "B", "C"] {
        writer.push("policy", letter).await;
        assert_eq!(reader.ask("policy").await.text(), letter);
    }
    reader.delete("policy").await.assert_error(403, "`--allow-adapter-updates`");
    writer.delete("policy").await;
    reader.until_metric(r#"lorax_pool_pages{holds="adapter"}"#, 0.0).await;
    reader.ask("policy").await.assert_error(424, "has been deleted");
}

#[tokio::test]
async fn a_folder_outlives_its_record_while_another_replica_reads_it() {
    // The fake loader can be held on a path with this word in it.
    let state = tempfile::Builder::new().prefix("slow").tempdir().unwrap();
    let (writer, reader) = (Harness::on_state(state.path()).await, Harness::on_state(state.path()).await);
    writer.push("policy", "A").await;
    reader.loader.stalled.send_replace(true);
    let early = reader.post_in_background("/generate", native("*</s>", json!({"adapter_id": "policy"})));
    until("the loader has begun", async || reader.loader.calls().len() == 1).await;
    let folder = reader.loader.calls()[0].id.clone();

    writer.push("policy", "B").await;
    writer.push("policy", "C").await;
    until("a sweep has run", async || !writer.loader.packed_path("B").exists()).await;
    assert!(Path::new(&folder).exists());
    reader.loader.stalled.send_replace(false);
    assert_eq!([early.await.unwrap().text(), reader.ask("policy").await.text()], ["A", "C"]);
    until("it has been swept", async || !Path::new(&folder).exists()).await;
}

#[tokio::test]
async fn a_drain_waits_for_a_push() {
    let state = tempfile::Builder::new().prefix("slow").tempdir().unwrap();
    let first = Harness::on_state(state.path()).await;
    first.loader.stalled.send_replace(true);
    let stop = async {
        until("it is being checked", async || first.loader.calls().len() == 1).await;
        let release = async {
            until("the drain has begun", async || first.get("/health").await.status() == 503).await;
            first.loader.stalled.send_replace(false);
        };
        tokio::join!(first.server.shutdown(Duration::from_secs(60)), release);
    };
    tokio::join!(first.push("policy", "A"), stop);
    assert_eq!(Harness::on_state(state.path()).await.ask("policy").await.text(), "A");
}

#[tokio::test]
async fn a_directory_that_cannot_be_written_fails_the_push_with_the_cause() {
    let state = tempdir().unwrap();
    let harness = Harness::on_state(state.path()).await;
    fs::rename(state.path().join("folders"), state.path().join("moved")).unwrap();
    let reply = Reply::to(harness.upload("policy", &[("config", "{}"), ("weights", "A")])).await;
    reply.assert_error(500, "No such file or directory");
}

#[tokio::test]
async fn a_directory_that_has_failed_does_not_keep_a_new_shard_from_taking_over() {
    let state = tempdir().unwrap();
    let mut harness = Harness::on_state(state.path()).await;
    fs::rename(state.path().join("folders"), state.path().join("moved")).unwrap();
    fs::write(state.path().join("folders"), "").unwrap();
    harness.attach().await.unwrap();
    assert_eq!(harness.ask("org/A").await.text(), "A");
}

async fn beside_a_flags_policy(state: &Path) -> Harness {
    let flagged = OperatorAdapter { name: "policy".into(), id: "org/F".into(), source: None };
    Harness::on_state_with(state, |settings| settings.preloaded_adapters = vec![flagged]).await
}

async fn state_dir_fails(harness: &Harness) -> bool {
    let findings = Reply::of(harness.get("/diagnostics").await).await.body["findings"].take();
    findings.as_array().unwrap().iter().any(|it| it["check"] == "state_dir" && it["status"] == "fail")
}

#[tokio::test]
async fn a_stored_adapter_is_held_to_its_recorded_version_alone_and_in_a_merge() {
    let state = copy_of_format_1();
    let weights = files_under(state.path()).into_iter().find(|file| file.ends_with("adapter_model.safetensors"));
    fs::write(state.path().join(weights.unwrap()), "Z").unwrap();
    let harness = Harness::on_state(state.path()).await;
    harness.ask("team/Policy é").await.assert_error(424, "adapter `team/Policy é`: its files are damaged");
    let merge = json!({"merged_adapters": {"ids": ["org/A", "team/Policy é"], "weights": [1, 2]}});
    harness.generate("*</s>", merge).await.assert_error(424, "damaged");
}

#[tokio::test]
async fn a_deleted_name_means_the_hub_only_if_the_request_says_so_also_after_a_restart() {
    let state = tempdir().unwrap();
    let first = beside_a_flags_policy(state.path()).await;
    for name in ["acme/S", "policy"] {
        first.push(name, "P").await;
        assert_eq!(first.delete(name).await.status, 200);
    }
    for harness in [&first, &beside_a_flags_policy(state.path()).await] {
        harness.ask("acme/S").await.assert_error(424, "has been deleted");
        let merge = json!({"merged_adapters": {"ids": ["org/A", "acme/S"], "weights": [1, 2]}});
        harness.generate("*</s>", merge).await.assert_error(424, "has been deleted");
        assert_eq!(
            harness.generate("*</s>", json!({"adapter_id": "acme/S", "adapter_source": "hub"})).await.text(),
            "S"
        );
        assert_eq!(harness.get("/v1/models/acme/S").await.status(), 404);
        assert_eq!(harness.ask("policy").await.text(), "F");
        assert!(!state_dir_fails(harness).await);
    }
    first.push("acme/S", "N").await;
    assert_eq!(first.ask("acme/S").await.text(), "N");
}

#[tokio::test]
async fn when_the_directory_is_lost_no_other_adapter_answers_for_its_names() {
    let state = tempdir().unwrap();
    let writer = Harness::on_state(state.path()).await;
    writer.push("acme/S", "P").await;
    let mut harness = beside_a_flags_policy(state.path()).await;
    harness.push("policy", "P").await;
    fs::remove_dir_all(state.path()).unwrap();

    assert!(state_dir_fails(&harness).await);
    Reply::of(harness.get("/adapters").await).await.assert_error(500, "has gone");
    harness.server.fail_shard("a test").await;
    harness.attach().await.unwrap();
    // A replica that restarts makes the directory anew.
    for is_recreated in [false, true] {
        if is_recreated {
            Harness::on_state(state.path()).await;
        }
        for name in ["policy", "acme/S"] {
            harness.ask(name).await.assert_error(424, "has lost its record");
        }
        assert!(state_dir_fails(&harness).await);
    }
    assert_eq!(harness.ask("org/A").await.text(), "A");

    harness.push("acme/S", "N").await;
    assert_eq!(harness.delete("policy").await.status, 200);
    assert_eq!([harness.ask("acme/S").await.text(), harness.ask("policy").await.text()], ["N", "F"]);
    until("the finding has gone", async || !state_dir_fails(&harness).await).await;
}

#[tokio::test]
async fn after_a_restart_on_an_empty_directory_its_names_mean_the_hub_only_if_the_request_says_so() {
    let (state, other_state, cache) = (copy_of_format_1(), tempdir().unwrap(), tempdir().unwrap());
    let start = async |state: &TempDir| {
        Harness::on_state_with(state.path(), |settings| settings.cache_dir = Some(cache.path().to_owned())).await
    };
    let first = start(&state).await;
    first.push("acme/S", "P").await;
    assert!(!state_dir_fails(&first).await);
    fs::remove_dir_all(state.path()).unwrap();

    let harness = start(&state).await;
    for name in ["acme/S", "team/Policy é"] {
        harness.ask(name).await.assert_error(424, "the state directory no longer has it");
    }
    assert_eq!(harness.generate("*</s>", json!({"adapter_id": "acme/S", "adapter_source": "hub"})).await.text(), "S");
    assert_eq!(start(&other_state).await.ask("acme/S").await.text(), "S");
    harness.push("acme/S", "N").await;
    assert_eq!(harness.ask("acme/S").await.text(), "N");
}

#[tokio::test]
async fn a_record_that_was_lost_before_the_start_is_known_by_its_folder() {
    let state = copy_of_format_1();
    fs::remove_file(record_of(state.path(), "team/Policy é").0).unwrap();
    let harness = Harness::on_state(state.path()).await;
    harness.ask("team/Policy é").await.assert_error(424, "has lost its record");
    assert!(state_dir_fails(&harness).await);
}

#[tokio::test]
async fn a_bucket_is_held_to_the_roots_when_it_is_loaded_and_not_afterwards() {
    let state = tempdir().unwrap();
    let harness = Harness::on_state(state.path()).await;
    let load = json!({"lora_name": "sql", "lora_path": "s3://bucket/S"});
    harness.client.post(harness.url("/v1/load_lora_adapter")).json(&load).send().await.unwrap();
    assert_eq!(harness.ask("sql").await.text(), "S");
    assert_eq!(harness.loader.calls().iter().map(|call| call.trusted).collect::<Vec<_>>(), [false, true]);
}

#[tokio::test]
async fn the_base_that_an_adapter_names_is_listed_also_before_it_is_read_again() {
    let state = tempdir().unwrap();
    let harness = Harness::on_state(state.path()).await;
    let load = json!({"lora_name": "sql", "lora_path": "other-base/S"});
    harness.client.post(harness.url("/v1/load_lora_adapter")).json(&load).send().await.unwrap();
    assert_eq!(harness.ask("sql").await.text(), "S");
    for harness in [harness, Harness::on_state(state.path()).await] {
        assert_eq!(harness.listed().await[0]["base_model_name"], "org/other");
    }
}
