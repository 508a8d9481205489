//! Finding, sharing, holding and replacing adapters.

use std::path::Path;
use std::time::UNIX_EPOCH;

use lorax_router::{AdapterSource, OperatorAdapter, Secret};
use rustix::fs::{FlockOperation, flock};
use serde_json::{Value, json};

use crate::harness::{Harness, Reply, native, until};

/// The answer is the adapter's letter, or `*` from the base model.
fn letter_of(id: impl Into<Value>) -> Value {
    native("*</s>", json!({"adapter_id": id.into()}))
}

async fn letter(harness: &Harness, id: impl Into<Value>) -> String {
    harness.post("/generate", letter_of(id)).await.text().to_owned()
}

fn can_be_evicted(packed: &Path) -> bool {
    flock(std::fs::File::open(packed).unwrap(), FlockOperation::NonBlockingLockExclusive).is_ok()
}

fn operator(name: &str, id: &str) -> OperatorAdapter {
    OperatorAdapter { name: name.to_owned(), id: id.to_owned(), source: None }
}

#[tokio::test]
async fn any_id_is_safe_in_a_header() {
    let harness = Harness::ready().await;
    let reply = harness.post("/generate", letter_of("é, 5%\r\nset-cookie:x/A")).await;
    assert_eq!(reply.text(), "A");
    assert_eq!(reply.header("x-adapter-id"), "%C3%A9%2C%205%25%0D%0Aset-cookie:x/A");
    assert_eq!((reply.header("x-adapter-source"), reply.header("x-adapter-version")), ("hub", "v-A"));
    let events = harness.stream("/generate_stream", letter_of("org/B")).await;
    assert_eq!(events.response.headers()["x-adapter-version"], "v-B");
}

#[tokio::test]
async fn an_adapter_that_cannot_be_served_is_an_error_with_a_real_status() {
    let harness = Harness::ready().await;
    for (id, status, v1_status, words) in [
        ("nothing", 424, 404, "no adapter `nothing`"),
        ("/outside/the/roots", 403, 403, "`--adapter-root`"),
        ("dora/A", 424, 424, "`use_dora`"),
        ("huge/B", 424, 424, "needs 976.6 GiB, but the whole pool is 256.0 MiB"),
        ("org/always-damaged", 424, 424, "checksum"),
    ] {
        for path in ["/generate", "/generate_stream"] {
            let reply = harness.post(path, letter_of(id)).await;
            reply.assert_error(status, words);
            assert_eq!(reply.body["error_type"], "generation");
        }
        let body = json!({"model": id, "prompt": "a", "stream": true});
        harness.post("/v1/completions", body).await.assert_error(v1_status, words);
    }
    assert_eq!(harness.shard.admissions(), []);
}

#[tokio::test]
async fn the_source_is_the_requests_else_the_flags_else_told_from_the_id() {
    for (flag, asked, id, expected) in [
        (None, None, "org/A", "hub"),
        (None, None, "./A", "local"),
        (None, None, "s3://bucket/A", "s3"),
        (None, None, "gs://bucket/A", "gcs"),
        (Some(AdapterSource::S3), None, "bucket/A", "s3"),
        (Some(AdapterSource::S3), Some("LOCAL"), "org/A", "local"),
    ] {
        let harness = Harness::with(|settings, _| settings.default_adapter_source = flag).await;
        harness.generate("</s>", json!({"adapter_id": id, "adapter_source": asked})).await;
        assert_eq!(harness.loader.calls()[0].source, expected);
    }
}

#[tokio::test]
async fn only_a_hub_token_goes_out_and_only_to_the_hub() {
    for (lend, id, api_token, bearer, expected) in [
        (false, "org/A", None, "hf_bearer", Some("hf_bearer")),
        (false, "org/A", None, "sk-openai", None),
        (false, "org/A", Some("explicit"), "hf_bearer", Some("explicit")),
        (false, "s3://bucket/A", Some("hf_explicit"), "hf_bearer", None),
        (true, "org/A", None, "sk-openai", Some("hf_operator")),
        (true, "org/A", None, "hf_bearer", Some("hf_bearer")),
    ] {
        let harness = Harness::with(|settings, _| {
            (settings.hub_token, settings.lend_hub_token) = (Some(Secret::new("hf_operator")), lend);
        })
        .await;
        let body = native("</s>", json!({"adapter_id": id, "api_token": api_token}));
        harness.client.post(harness.url("/generate")).bearer_auth(bearer).json(&body).send().await.unwrap();
        assert_eq!(harness.loader.calls()[0].token.as_deref(), expected);
    }
}

#[tokio::test]
async fn a_resident_private_adapter_still_needs_each_callers_token_and_is_not_listed() {
    let harness = Harness::ready().await;
    let with = |token: Option<&str>| json!({"adapter_id": "private/P", "api_token": token});
    assert_eq!(harness.generate("*</s>", with(Some("hf_right"))).await.text(), "P");
    harness.generate("*</s>", with(Some("hf_wrong"))).await.assert_error(424, "no adapter");
    harness.generate("*</s>", with(None)).await.assert_error(424, "no adapter");
    assert_eq!(Reply::of(harness.get("/adapters").await).await.body, json!({"adapters": []}));
}

#[tokio::test]
async fn the_operators_adapters_are_trusted_and_answer_to_their_names() {
    let outside = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&outside, "S").unwrap();
    let path = outside.path().to_str().unwrap();
    let harness = Harness::with(|settings, _| {
        settings.hub_token = Some(Secret::new("hf_right"));
        settings.default_adapter = Some(operator("private/D", "private/D"));
        settings.preloaded_adapters = vec![operator("sql", path)];
    })
    .await;
    assert_eq!(harness.loader.calls().len(), 2);
    for (id, expected) in [(None, "D"), (Some(""), "D"), (Some("__base_model__"), "*"), (Some("sql"), "S")] {
        assert_eq!(letter(&harness, id).await, expected);
    }
    assert_eq!(letter(&harness, path).await, "S");
    harness.post("/generate", letter_of("private/E")).await.assert_error(424, "no adapter");
}

#[tokio::test]
async fn an_operators_adapter_that_cannot_be_served_stops_the_start() {
    for (id, words) in [("dora/A", "`use_dora`"), ("huge/A", "`--pool-memory`")] {
        let mut harness = Harness::unattached(|settings, _| settings.default_adapter = Some(operator(id, id))).await;
        let message = harness.attach().await.unwrap_err().to_string();
        assert!(message.contains(id) && message.contains(words), "{message}");
    }
}

#[tokio::test]
async fn requests_share_one_slow_resolve_which_delays_nobody_else() {
    let harness = Harness::ready().await;
    harness.loader.stalled.send_replace(true);
    let waiting: Vec<_> = (0..8).map(|_| harness.post_in_background("/generate", letter_of("slow/S"))).collect();
    harness.until_metric("lorax_request_count", 8.0).await;
    assert_eq!(letter(&harness, "org/A").await, "A");

    // The one that started the call may leave without harm to the rest.
    waiting[0].abort();
    harness.loader.stalled.send_replace(false);
    for request in waiting.into_iter().skip(1) {
        assert_eq!(request.await.unwrap().text(), "S");
    }
    assert_eq!(harness.loader.calls().len(), 2);
}

#[tokio::test]
async fn an_answer_is_reused_until_its_files_change_or_its_time_is_up() {
    let harness = Harness::ready().await;
    let path = harness.write("adapter", "A");
    assert_eq!([letter(&harness, &*path).await, letter(&harness, &*path).await], ["A", "A"]);
    assert_eq!(harness.loader.calls().len(), 1);
    harness.write("adapter", "B");
    assert_eq!(letter(&harness, &*path).await, "B");
    std::fs::remove_file(&path).unwrap();
    harness.post("/generate", letter_of(path)).await.assert_error(424, "no adapter");

    let before = harness.loader.calls().len();
    assert_eq!([letter(&harness, "moving/M").await, letter(&harness, "moving/M").await], ["M", "M"]);
    assert_eq!(harness.loader.calls().len(), before + 2);
}

#[tokio::test]
async fn a_request_sent_after_a_change_does_not_take_the_answer_of_a_call_from_before_it() {
    let harness = Harness::ready().await;
    harness.loader.stalled.send_replace(true);
    let path = harness.write("slow", "A");
    let early = harness.post_in_background("/generate", letter_of(&*path));
    until("the loader has read the file", async || harness.loader.calls().len() == 1).await;
    harness.write("slow", "B");
    let late = harness.post_in_background("/generate", letter_of(path));
    harness.until_metric("lorax_request_count", 2.0).await;
    harness.loader.stalled.send_replace(false);
    assert_eq!((early.await.unwrap().text(), late.await.unwrap().text()), ("A", "B"));
}

#[tokio::test]
async fn a_request_sent_after_a_repair_does_not_take_the_error_of_a_call_from_before_it() {
    let harness = Harness::ready().await;
    harness.loader.stalled.send_replace(true);
    let path = harness.folder.path().join("slow").display().to_string();
    let early = harness.post_in_background("/generate", letter_of(&*path));
    until("the loader has missed the file", async || harness.loader.calls().len() == 1).await;
    harness.write("slow", "B");
    let late = harness.post_in_background("/generate", letter_of(path));
    harness.until_metric("lorax_request_count", 2.0).await;
    harness.loader.stalled.send_replace(false);
    early.await.unwrap().assert_error(424, "no adapter");
    assert_eq!(late.await.unwrap().text(), "B");
}

#[tokio::test]
async fn a_flood_on_one_slow_adapter_is_bounded_and_leaves_room_for_others() {
    let harness = Harness::with(|settings, _| settings.max_concurrent_requests = 2).await;
    harness.loader.stalled.send_replace(true);
    let flood: Vec<_> = (0..6).map(|_| harness.post_in_background("/generate", letter_of("slow/S"))).collect();
    harness.until_metric(r#"lorax_request_failure{err="overloaded"}"#, 4.0).await;
    assert_eq!(letter(&harness, "org/A").await, "A");
    harness.loader.stalled.send_replace(false);
    let replies = futures_util::future::try_join_all(flood).await.unwrap();
    assert_eq!(replies.iter().filter(|reply| reply.status == 200).count(), 2);
}

#[tokio::test]
async fn names_for_one_content_share_one_copy() {
    let harness = Harness::ready().await;
    assert_eq!([letter(&harness, "one/A").await, letter(&harness, "two/A").await], ["A", "A"]);
    assert_eq!(harness.metric(r#"lorax_adapter_loads_total{from="disk"}"#).await, 1.0);
    let entry = |id: &str| json!({"id": id, "version": "v-A", "rank": 8, "bytes": 2 << 20, "tier": "device"});
    let listed = Reply::of(harness.get("/adapters").await).await.body;
    assert_eq!(listed, json!({"adapters": [entry("one/A"), entry("two/A")]}));
}

#[tokio::test]
async fn a_packed_adapter_is_locked_while_a_request_lives_and_resolved_again_once_it_has_gone() {
    let harness = Harness::ready().await;
    let packed = harness.loader.packed_path("A");
    harness.shard.allow_steps(0);
    let request = harness.post_in_background("/generate", letter_of("org/A"));
    harness.until_metric("lorax_batch_current_size", 1.0).await;
    assert!(!can_be_evicted(&packed));
    harness.shard.open();
    assert_eq!(request.await.unwrap().text(), "A");
    until("the packed adapter is unlocked", async || can_be_evicted(&packed)).await;

    std::fs::File::open(&packed).unwrap().set_modified(UNIX_EPOCH).unwrap();
    assert_eq!(letter(&harness, "org/A").await, "A");
    assert!(packed.metadata().unwrap().modified().unwrap() > UNIX_EPOCH, "a use must count for the disk cache");

    std::fs::remove_file(&packed).unwrap();
    assert_eq!(letter(&harness, "org/A").await, "A");
    assert!(packed.exists());
}

#[tokio::test]
async fn a_damaged_packed_adapter_is_rebuilt_without_the_client_knowing() {
    let harness = Harness::ready().await;
    harness.write("A.packed", "garbage");
    assert_eq!(letter(&harness, "org/A").await, "A");
    assert_eq!(harness.loader.calls().len(), 2);
}

#[tokio::test]
async fn a_packed_adapter_damaged_while_its_request_is_preempted_costs_no_token() {
    // Either request needs the whole pool by its end, so the second is preempted and loses its adapter.
    let harness = Harness::with(|_, shard| (shard.device_pages, shard.host_pages) = (18, 0)).await;
    let body = |id: &str| native("*bcde", json!({"adapter_id": id, "max_new_tokens": 250}));
    harness.shard.allow_steps(0);
    let first = harness.post_in_background("/generate", body("org/A"));
    harness.until_metric("lorax_batch_current_size", 1.0).await;
    let second = harness.post_in_background("/generate", body("org/B"));
    harness.until_metric("lorax_batch_current_size", 2.0).await;
    harness.shard.allow_steps(20);
    harness.until_metric("lorax_steps_total", 20.0).await;
    assert_eq!(harness.metric(r#"lorax_adapter_loads_total{from="disk"}"#).await, 2.0);

    std::fs::write(harness.loader.packed_path("B"), "garbage").unwrap();
    harness.shard.open();
    assert_eq!(first.await.unwrap().text(), "Abcde".repeat(50));
    assert_eq!(second.await.unwrap().text(), "Bbcde".repeat(50));
    assert_eq!(harness.loader.calls().len(), 3);
}
