//! One caller's flood, of whatever kind, leaves the others their share.

use futures_util::future::try_join_all;
use lorax_router::{KeyFlags, Keys, Secret};
use serde_json::{Value, json};
use tokio::task::JoinHandle;

use crate::harness::{Harness, Reply, native, until};

const LIMIT: usize = 64;
const FLOODER: &str = "flooder";
const NEIGHBOUR: &str = "neighbour";
const REFUSED: &str = r#"lorax_request_failure{err="overloaded"}"#;

async fn with_keys() -> Harness {
    Harness::with(|settings, shard| {
        settings.max_concurrent_requests = LIMIT;
        settings.keys =
            Keys::new(KeyFlags { api: [FLOODER, NEIGHBOUR].map(Secret::new).to_vec(), ..Default::default() }).unwrap();
        shard.slots = 4;
    })
    .await
}

async fn without_keys() -> Harness {
    Harness::with(|settings, shard| (settings.max_concurrent_requests, shard.slots) = (LIMIT, 4)).await
}

/// Aborting the task closes the connection.
fn send(harness: &Harness, key: &str, inputs: &str, mut parameters: Value) -> JoinHandle<Reply> {
    parameters["max_new_tokens"] = 8.into();
    let request = harness.client.post(harness.url("/generate")).bearer_auth(key).json(&native(inputs, parameters));
    tokio::spawn(async move { Reply::of(request.send().await.unwrap()).await })
}

async fn status(harness: &Harness, key: &str, parameters: Value) -> u16 {
    send(harness, key, "a", parameters).await.unwrap().status
}

/// The fake loader's adapters are one letter each, so these have 26 contents among them.
fn adapter(organisation: &str, number: usize) -> Value {
    json!({"adapter_id": format!("{organisation}{number}/{}", char::from(b'a' + (number % 26) as u8))})
}

fn merge(organisation: &str, number: usize) -> Value {
    let heaviest = adapter(organisation, number % 26)["adapter_id"].take();
    json!({"merged_adapters": {"ids": [heaviest, "org/Y"], "weights": [1.0001 + number as f64 / 1e4, 1.0]}})
}

fn schema(title: &str, number: usize) -> Value {
    json!({"response_format": {"type": "json_schema", "schema": {"title": title, "const": number}}})
}

fn finished(requests: &[JoinHandle<Reply>]) -> usize {
    requests.iter().filter(|request| request.is_finished()).count()
}

async fn in_scheduler(harness: &Harness) -> usize {
    (harness.metric("lorax_queue_length").await + harness.metric("lorax_batch_current_size").await) as usize
}

/// Sends `count` requests to a server whose shard is held, and returns once each is refused or in the scheduler.
async fn flood(harness: &Harness, count: usize, parameters: impl Fn(usize) -> Value) -> Vec<JoinHandle<Reply>> {
    let mut requests = Vec::new();
    for number in 0..count {
        requests.push(send(harness, FLOODER, "flood", parameters(number)));
        // In waves, to stay within the usual limit on open files.
        if number % 100 == 99 || number + 1 == count {
            until("the wave has settled", async || finished(&requests) + in_scheduler(harness).await == requests.len())
                .await;
        }
    }
    requests
}

/// The neighbour's share of the tokens, from its arrival at a full server until its last request starts.
async fn neighbours_share(harness: &Harness, flood: Vec<JoinHandle<Reply>>, parameters: fn(usize) -> Value) -> f64 {
    assert!(flood.len() - finished(&flood) >= LIMIT, "the server must be full");
    let before = harness.metric("lorax_batch_current_size").await as usize;
    let mut requests = flood;
    let first = requests.len();
    requests.extend((0..24).map(|number| send(harness, NEIGHBOUR, "n", parameters(number))));
    until("all have settled", async || finished(&requests) + in_scheduler(harness).await == requests.len()).await;
    harness.shard.open();
    let replies = try_join_all(requests).await.unwrap();
    assert!(replies[first..].iter().all(|reply| reply.status == 200), "{:?}", &replies[first..]);

    // Every request generates 8 tokens, and the neighbour's prompts are BOS and one letter.
    let is_neighbours: Vec<_> = harness.shard.admissions().iter().map(|it| it.prompt_tokens == 2).collect();
    24.0 / (is_neighbours.iter().rposition(|&it| it).unwrap() + 1 - before) as f64
}

async fn assert_fair_beside_a_thousand(flooders: fn(usize) -> Value, neighbours: fn(usize) -> Value) {
    let harness = with_keys().await;
    harness.shard.allow_steps(0);
    let flood = flood(&harness, 1000, flooders).await;
    let share = neighbours_share(&harness, flood, neighbours).await;
    assert!(share >= 0.4, "the neighbour got {share} of the tokens");
}

#[tokio::test]
async fn a_thousand_adapters_leave_another_tenant_its_share() {
    assert_fair_beside_a_thousand(|number| adapter("org", number), |_| json!({"adapter_id": "own/N"})).await;
}

#[tokio::test]
async fn a_thousand_merges_leave_another_tenant_its_share() {
    assert_fair_beside_a_thousand(|number| merge("org", number), |_| json!({"adapter_id": "own/N"})).await;
}

#[tokio::test]
async fn a_thousand_schemas_leave_another_tenant_its_share() {
    assert_fair_beside_a_thousand(|number| schema("flood", number), |number| schema("own", number)).await;
}

#[tokio::test]
async fn with_no_keys_eighty_merge_weights_count_as_one_adapter() {
    let harness = without_keys().await;
    harness.shard.allow_steps(0);
    let flood = flood(&harness, 80, |number| merge("org", number)).await;
    let share = neighbours_share(&harness, flood, |_| json!({"adapter_id": "own/N"})).await;
    assert!(share >= 0.4, "the other adapter got {share} of the tokens");
}

/// Sends more than may wait, and returns once the rest have been refused.
async fn stalled_flood(harness: &Harness, places: usize, parameters: fn(usize) -> Value) -> Vec<JoinHandle<Reply>> {
    let flood: Vec<_> = (0..places + 8).map(|number| send(harness, FLOODER, "a", parameters(number))).collect();
    until("the flood is being refused", async || finished(&flood) >= 8).await;
    flood
}

#[tokio::test]
async fn a_stalled_hub_holds_up_no_local_adapter_no_known_one_and_no_other_tenant() {
    let harness = with_keys().await;
    let rechecked = json!({"adapter_id": "moving/M"});
    assert_eq!(status(&harness, FLOODER, rechecked.clone()).await, 200);
    harness.loader.stalled.send_replace(true);
    let _flood = stalled_flood(&harness, 2 * LIMIT, |number| adapter("slow", number)).await;

    assert_eq!(status(&harness, FLOODER, json!({"adapter_id": harness.write("local", "L")})).await, 200);
    assert_eq!(status(&harness, FLOODER, rechecked).await, 200);
    assert_eq!(status(&harness, NEIGHBOUR, json!({"adapter_id": "own/N"})).await, 200);
}

#[tokio::test]
async fn new_local_adapters_start_a_few_at_a_time_and_stalled_ones_hold_up_the_next_only_briefly() {
    let harness = with_keys().await;
    harness.loader.stalled.send_replace(true);
    let ids: Vec<_> = (0..5).map(|number| harness.write(&format!("slow-{number}"), "L")).collect();
    let began = std::time::Instant::now();
    let _crowd: Vec<_> = ids.iter().map(|id| send(&harness, FLOODER, "a", json!({"adapter_id": id}))).collect();
    until("all have started", async || harness.loader.stalled.receiver_count() == 5).await;
    assert!(began.elapsed().as_millis() >= 400, "the fifth did not wait for a turn to lapse");
}

#[tokio::test]
async fn merges_take_turns_hold_up_no_first_load_and_stop_when_their_clients_leave() {
    let harness = with_keys().await;
    harness.loader.stalled.send_replace(true);
    let merges: Vec<_> = (0..12).map(|number| send(&harness, FLOODER, "a", merge("slow", number))).collect();
    harness.until_metric("lorax_request_count", 12.0).await;
    until("the loader is merging", async || harness.loader.stalled.receiver_count() >= 2).await;
    assert_eq!(status(&harness, FLOODER, json!({"adapter_id": "org/A"})).await, 200);
    assert_eq!(status(&harness, NEIGHBOUR, merge("own", 0)).await, 200);
    assert_eq!(harness.loader.stalled.receiver_count(), 2);

    merges.iter().for_each(JoinHandle::abort);
    until("every call is cancelled", async || harness.loader.stalled.receiver_count() == 0).await;
}

#[tokio::test]
async fn a_flood_on_an_adapter_leaves_another_tenant_a_place_to_wait_for_the_same_one() {
    let harness = with_keys().await;
    harness.loader.stalled.send_replace(true);
    let _flood = stalled_flood(&harness, LIMIT, |_| adapter("slow", 0)).await;
    let neighbour = send(&harness, NEIGHBOUR, "a", adapter("slow", 0));
    harness.until_metric(REFUSED, 9.0).await;
    harness.loader.stalled.send_replace(false);
    assert_eq!(neighbour.await.unwrap().status, 200);
    assert_eq!(harness.loader.calls().len(), 1);
}

#[tokio::test]
async fn a_cached_schema_waits_for_no_other_and_compiling_stops_when_its_clients_leave() {
    let harness = without_keys().await;
    assert_eq!(status(&harness, NEIGHBOUR, schema("own", 0)).await, 200);
    harness.shard.slow_compiles.send_replace(0);
    let flood: Vec<_> = (0..70).map(|number| send(&harness, FLOODER, "a", schema("slow", number))).collect();
    harness.until_metric("lorax_request_count", 71.0).await;
    until("the shard is compiling", async || harness.shard.slow_compiles.receiver_count() == 2).await;
    assert_eq!(status(&harness, NEIGHBOUR, schema("own", 0)).await, 200);

    flood.iter().for_each(JoinHandle::abort);
    until("every call is cancelled", async || harness.shard.slow_compiles.receiver_count() == 0).await;
}

#[tokio::test]
async fn another_tenants_new_schema_takes_the_next_turn() {
    let harness = with_keys().await;
    harness.shard.slow_compiles.send_replace(0);
    let _flood = stalled_flood(&harness, LIMIT, |number| schema("slow", number)).await;
    until("the shard is compiling", async || harness.shard.slow_compiles.receiver_count() == 2).await;
    let neighbour = send(&harness, NEIGHBOUR, "a", schema("own", 0));
    harness.until_metric(REFUSED, 9.0).await;
    harness.shard.slow_compiles.send_replace(1);
    assert_eq!(neighbour.await.unwrap().status, 200);
}

#[tokio::test]
async fn a_flood_of_schemas_evicts_only_its_own() {
    let harness = with_keys().await;
    assert_eq!(status(&harness, NEIGHBOUR, schema("own", 0)).await, 200);
    for number in 0..70 {
        assert_eq!(status(&harness, FLOODER, schema("flood", number)).await, 200);
    }
    assert_eq!(status(&harness, NEIGHBOUR, schema("own", 0)).await, 200);
    let admissions = harness.shard.admissions();
    assert_eq!(admissions[0].grammar, admissions[71].grammar);
}

#[tokio::test]
async fn a_tenant_cannot_time_whether_another_has_sent_a_schema() {
    let harness = with_keys().await;
    for key in [NEIGHBOUR, NEIGHBOUR, FLOODER] {
        assert_eq!(status(&harness, key, schema("secret", 0)).await, 200);
    }
    let grammars: Vec<_> = harness.shard.admissions().iter().map(|it| it.grammar).collect();
    assert!(grammars[0] == grammars[1] && grammars[1] != grammars[2], "{grammars:?}");
}
