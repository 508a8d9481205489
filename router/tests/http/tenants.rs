//! The keys file, and what each tenant can see of another.

use lorax_router::{AdapterSource, KeyFlags, Keys, OperatorAdapter, Secret, Settings};
use reqwest::RequestBuilder;
use serde_json::{Value, json};
use tempfile::{TempDir, tempdir};

use crate::harness::{Harness, Reply, native, until};

/// Bob's key is `b`.
const TENANTS: &str = r#"
[alice]
key = "a"
adapters = ["alice/*", "shared/*"]
updates = ["alice/*"]
max_requests = 2

[bob]
sha256 = "3e23e8160039594a33894f6564e1b1348bbd7a0088d42c4acb73eeaed59c009d"
adapters = ["bob/*", "shared/*"]
updates = ["bob/*"]

[carol]
key = "c"
"#;

struct Tenants {
    harness: Harness,
    folder: TempDir,
}

impl Tenants {
    async fn with(adjust: impl FnOnce(&mut Settings)) -> Self {
        let folder = tempdir().unwrap();
        let file = folder.path().join("keys.toml");
        std::fs::write(&file, TENANTS).unwrap();
        let [admin, metrics] = ["admin", "metrics"].map(|key| Some(Secret::new(key)));
        let api = vec![Secret::new("first"), Secret::new("second")];
        let keys = Keys::new(KeyFlags { api, admin, metrics, file: Some(file) }).unwrap();
        let state = folder.path().join("state");
        let harness = Harness::on_state_with(&state, |settings| {
            settings.keys = keys;
            adjust(settings);
        });
        Self { harness: harness.await, folder }
    }

    fn rewrite(&self, text: &str) {
        std::fs::write(self.folder.path().join("keys.toml"), text).unwrap();
    }

    fn post(&self, key: &str, path: &str, body: Value) -> RequestBuilder {
        self.harness.client.post(self.harness.url(path)).bearer_auth(key).json(&body)
    }

    fn get(&self, key: &str, path: &str) -> RequestBuilder {
        self.harness.client.get(self.harness.url(path)).bearer_auth(key)
    }

    async fn ask(&self, key: &str, id: &str) -> Reply {
        Reply::to(self.post(key, "/generate", native("*</s>", json!({"adapter_id": id})))).await
    }

    async fn push(&self, key: &str, name: &str, letter: &str) -> Reply {
        Reply::to(self.harness.upload(name, &[("config", "{}"), ("weights", letter)]).bearer_auth(key)).await
    }

    fn load(&self, key: &str, name: &str, path: &str) -> RequestBuilder {
        self.post(key, "/v1/load_lora_adapter", json!({"lora_name": name, "lora_path": path}))
    }

    /// What each route that takes an adapter's id says to Alice about this one.
    async fn answers_about(&self, id: &str) -> Vec<(u16, String)> {
        let merge = json!({"merged_adapters": {"ids": ["alice/A", id], "weights": [1, 2]}});
        let requests = [
            self.post("a", "/generate", native("*</s>", json!({"adapter_id": id}))),
            self.post("a", "/generate_stream", native("*</s>", json!({"adapter_id": id, "adapter_source": "local"}))),
            self.post("a", "/generate", native("*</s>", merge)),
            self.post("a", "/v1/completions", json!({"model": id, "prompt": "*</s>"})),
            self.post(
                "a",
                "/v1/chat/completions",
                json!({"model": id, "messages": [{"role": "user", "content": "a"}]}),
            ),
            self.post("a", "/v1/embeddings", json!({"input": "a", "model": id})),
            self.post("a", "/classify", json!({"input": "a", "model": id})),
            self.post("a", "/embed", native("a", json!({"adapter_id": id}))),
            self.post("a", "/classify", native("a", json!({"adapter_id": id}))),
            self.post("a", "/classify_batch", json!({"inputs": ["a"], "parameters": {"adapter_id": id}})),
            self.post("a", "/tokenize", json!({"prompt": "a", "model": id})),
            self.post("a", "/detokenize", json!({"tokens": [1], "model": id})),
            self.load("a", "alice/copy", id),
            self.get("a", &format!("/v1/models/{}", id.replace('/', "%2F"))),
            self.post("a", "/v1/unload_lora_adapter", json!({"lora_name": id})),
            self.harness.client.delete(self.harness.adapter_url(id)).bearer_auth("a"),
            self.harness.upload(id, &[("config", "{}"), ("weights", "X")]).bearer_auth("a"),
            self.load("a", id, "alice/A"),
        ];
        let mut answers = Vec::new();
        for request in requests {
            let (status, text) = read(request).await;
            answers.push((status, text.replace(id, "ID")));
        }
        answers
    }
}

async fn read(request: RequestBuilder) -> (u16, String) {
    let response = request.send().await.unwrap();
    (response.status().as_u16(), response.text().await.unwrap())
}

#[tokio::test]
async fn another_tenants_adapter_looks_like_one_that_does_not_exist_by_every_route() {
    let flagged = OperatorAdapter { name: "bob/flagged".into(), id: "org/F".into(), source: None };
    let tenants = Tenants::with(|settings| settings.preloaded_adapters = vec![flagged]).await;
    assert_eq!(tenants.push("b", "bob/pushed", "P").await.status, 200);
    let models = Reply::to(tenants.get("b", "/v1/models/bob/pushed")).await.body;
    let folder = tenants.harness.write("bobs-file", "L");
    assert_eq!([tenants.ask("b", "bob/H").await.text(), tenants.ask("c", &folder).await.text()], ["H", "L"]);

    let calls = tenants.harness.loader.calls().len();
    let missing = tenants.answers_about("nobody").await;
    let statuses: Vec<_> = missing.iter().map(|(status, _)| *status).collect();
    assert_eq!(statuses, [424, 424, 424, 404, 404, 404, 404, 424, 424, 424, 404, 404, 404, 404, 403, 403, 403, 403]);
    let stored_path = models["root"].as_str().unwrap();
    for id in ["bob/pushed", "bob/flagged", "org/F", "bob/H", &folder, stored_path, "alice/../bob/H"] {
        assert_eq!(tenants.answers_about(id).await, missing, "{id}");
    }
    assert_eq!(tenants.harness.loader.calls().len(), calls);
    assert_eq!(tenants.ask("b", "bob/pushed").await.text(), "P");
}

#[tokio::test]
async fn each_key_lists_only_what_it_may_use() {
    let tenants = Tenants::with(|_| {}).await;
    tenants.push("a", "alice/pushed", "A").await;
    tenants.push("b", "bob/pushed", "B").await;
    tenants.ask("b", "shared/S").await.text();
    let merge = json!({"merged_adapters": {"ids": ["shared/S", "bob/M"], "weights": [1, 2]}});
    Reply::to(tenants.post("b", "/generate", native("*</s>", merge))).await.text();

    let ids = async |key, path, list: &str| {
        let body = Reply::to(tenants.get(key, path)).await.body;
        body[list].as_array().unwrap().iter().map(|entry| entry["id"].as_str().unwrap()).collect::<Vec<_>>().join(" ")
    };
    assert_eq!(ids("a", "/adapters", "adapters").await, "alice/pushed shared/S");
    assert_eq!(ids("a", "/v1/models", "data").await, "org/base alice/pushed shared/S");
    assert_eq!(ids("b", "/adapters", "adapters").await, "bob/pushed shared/S shared/S,bob/M");
    for key in ["c", "first", "admin"] {
        assert_eq!(ids(key, "/v1/models", "data").await, "org/base alice/pushed bob/pushed shared/S");
    }
}

#[tokio::test]
async fn a_tenant_changes_only_its_own_names_and_by_default_none() {
    let tenants = Tenants::with(|_| {}).await;
    assert_eq!(read(tenants.load("a", "alice/sql", "shared/S")).await.0, 200);
    assert_eq!(tenants.ask("a", "alice/sql").await.text(), "S");
    tenants.push("a", "shared/sql", "X").await.assert_error(403, "`alice/*`");
    tenants.push("c", "carol/sql", "X").await.assert_error(403, "`updates`");
    assert_eq!(read(tenants.post("a", "/v1/unload_lora_adapter", json!({"lora_name": "alice/sql"}))).await.0, 200);
}

#[tokio::test]
async fn a_default_adapter_is_not_a_way_to_another_tenants() {
    let default = OperatorAdapter { name: "bob/D".into(), id: "bob/D".into(), source: None };
    let tenants = Tenants::with(|settings| settings.default_adapter = Some(default)).await;
    assert_eq!(tenants.ask("b", "").await.text(), "D");
    let refused = tenants.ask("a", "").await;
    refused.assert_error(403, "`__base_model__`");
    assert!(!refused.body.to_string().contains("bob"));
    assert_eq!(tenants.ask("a", "__base_model__").await.text(), "*");
}

#[tokio::test]
async fn keys_never_share_cached_prefixes_and_usage_says_what_was_cached() {
    let tenants = Tenants::with(|_| {}).await;
    let prompt = "x".repeat(40);
    let cached = async |key, salt: &str| {
        let body = json!({"prompt": prompt, "max_tokens": 1, "n": 2, "cache_salt": salt});
        let usage = Reply::to(tenants.post(key, "/v1/completions", body)).await.body["usage"].take();
        usage["prompt_tokens_details"]["cached_tokens"].as_u64().unwrap()
    };
    for key in ["a", "b", "first", "second", "admin"] {
        assert_eq!([cached(key, "").await, cached(key, "").await], [0, 32], "{key}");
    }

    let salted = native(&prompt, json!({"max_new_tokens": 1, "cache_salt": "pepper"}));
    Reply::to(tenants.post("a", "/generate", salted)).await.text();
    assert_eq!([cached("a", "pepper").await, cached("a", "other").await, cached("b", "pepper").await], [32, 0, 0]);

    let options = json!({"include_usage": true});
    let stream = json!({"prompt": prompt, "max_tokens": 2, "n": 2, "stream": true, "stream_options": options});
    assert!(read(tenants.post("a", "/v1/completions", stream)).await.1.contains(r#"{"cached_tokens":32}"#));
}

#[tokio::test]
async fn without_a_key_nothing_names_an_adapter_counts_hits_or_generates() {
    let tenants = Tenants::with(|_| {}).await;
    let harness = &tenants.harness;
    assert_eq!(harness.get("/startup").await.status(), 200);
    assert_eq!(harness.metric(r#"lorax_batch_inference_count{method="prefill"}"#).await, 0.0);
    assert_eq!(read(tenants.get("first", "/startup")).await.0, 200);
    assert_eq!(harness.metric(r#"lorax_batch_inference_count{method="prefill"}"#).await, 1.0);

    tenants.ask("b", "bob/H").await.text();
    for key in ["wrong", "a", "c"] {
        for path in ["/metrics", "/metrics?format=json", "/metrics/wrong"] {
            let (status, page) = read(tenants.get(key, path)).await;
            assert!(status == 200 && !page.contains("bob") && !page.contains("_hit"), "{page}");
            assert!(page.contains("vllm:num_requests_waiting") && page.contains("lorax_queue_length"));
        }
    }
    let for_picker = harness.get("/metrics/metrics").await.text().await.unwrap();
    assert!(for_picker.contains(r#"running_lora_adapters="bob/H""#) && for_picker.contains("lorax_prefix_hit"));
    tenants.ask("metrics", "bob/H").await.assert_error(403, "only reads `/metrics`");
}

#[tokio::test]
async fn the_admin_reads_requests_and_tokens_by_tenant() {
    let tenants = Tenants::with(|_| {}).await;
    for key in ["a", "a", "second"] {
        Reply::to(tenants.post(key, "/generate", native("abc", json!({"max_new_tokens": 5})))).await.text();
    }
    tenants.ask("b", "alice/A").await;
    for key in ["admin", "metrics"] {
        let (_, page) = read(tenants.get(key, "/metrics")).await;
        for line in [
            r#"lorax_tenant_requests_total{tenant="alice",outcome="success"} 2"#,
            r#"lorax_tenant_requests_total{tenant="bob",outcome="download_adapter"} 1"#,
            r#"lorax_tenant_prompt_tokens_total{tenant="alice"} 8"#,
            r#"lorax_tenant_generated_tokens_total{tenant="alice"} 10"#,
            r#"lorax_tenant_generated_tokens_total{tenant="__api_key_2__"} 5"#,
        ] {
            assert!(page.lines().any(|it| it == line), "{line}\n{page}");
        }
    }
    assert!(!read(tenants.get("first", "/metrics")).await.1.contains("tenant=\""));
}

#[tokio::test]
async fn beyond_its_max_requests_a_tenant_gets_429_also_across_a_reread() {
    let tenants = Tenants::with(|_| {}).await;
    let (harness, body) = (&tenants.harness, native("a", json!({"max_new_tokens": 1})));
    harness.shard.allow_steps(0);
    let start = |key, path| tokio::spawn(read(tenants.post(key, path, body.clone())));
    let running = [start("a", "/generate"), start("a", "/generate_stream"), start("b", "/generate")];
    let in_server =
        async || harness.metric("lorax_queue_length").await + harness.metric("lorax_batch_current_size").await;
    until("they have arrived", async || in_server().await == 3.0).await;
    tenants.ask("a", "").await.assert_error(429, "`max_requests` of 2");

    tenants.rewrite(&TENANTS.replace(r#"key = "a""#, r#"key = "new""#));
    until("the new key works", async || read(tenants.get("new", "/info")).await.0 == 200).await;
    tenants.ask("new", "").await.assert_error(429, "`max_requests` of 2");
    harness.shard.open();
    for request in running {
        assert_eq!(request.await.unwrap().0, 200);
    }
    assert_eq!([tenants.ask("new", "").await.status, tenants.ask("a", "").await.status], [200, 401]);
}

#[tokio::test]
async fn a_broken_keys_file_leaves_the_last_good_one_in_force_and_an_empty_one_opens_nothing() {
    let tenants = Tenants::with(|_| {}).await;
    let fails = async || read(tenants.get("admin", "/diagnostics")).await.1.contains("keys_file");
    tenants.rewrite(&TENANTS.replace(r#"key = "c""#, r#"key = "a""#));
    until("the fault is reported", fails).await;
    assert_eq!(tenants.ask("c", "").await.status, 200);
    tenants.rewrite("");
    until("the fault has gone", async || !fails().await).await;
    assert_eq!([tenants.ask("c", "").await.status, tenants.harness.ask("").await.status], [401, 401]);
}

#[tokio::test]
async fn a_key_in_x_api_key_leaves_the_bearer_value_for_the_hub() {
    let tenants = Tenants::with(|_| {}).await;
    let request = |key| {
        let body = native("*</s>", json!({"adapter_id": "private/P"}));
        tenants.post("hf_right", "/generate", body).header("x-api-key", key)
    };
    assert_eq!(Reply::to(request("c")).await.text(), "P");
    Reply::to(request("wrong")).await.assert_error(401, "the key is wrong");
}

#[tokio::test]
async fn with_no_allowed_source_only_stored_adapters_and_those_in_flags_are_served() {
    let tenants = Tenants::with(|settings| {
        settings.allowed_adapter_sources = Some(vec![]);
        settings.preloaded_adapters = vec![OperatorAdapter { name: "flag".into(), id: "org/F".into(), source: None }];
    })
    .await;
    tenants.push("a", "alice/pushed", "P").await;
    assert_eq!(read(tenants.load("admin", "loaded", "org/L")).await.0, 200);
    for (id, letter) in [("flag", "F"), ("alice/pushed", "P"), ("loaded", "L")] {
        assert_eq!(tenants.ask("c", id).await.text(), letter);
    }
    let calls = tenants.harness.loader.calls().len();
    for (id, status) in [("org/A", 424), (&tenants.harness.write("file", "X"), 403), ("s3://bucket/A", 403)] {
        tenants.ask("c", id).await.assert_error(status, "`--allowed-adapter-sources`");
    }
    let merge = json!({"merged_adapters": {"ids": ["flag", "org/A"], "weights": [1, 2]}});
    Reply::to(tenants.post("c", "/generate", native("a", merge))).await.assert_error(424, "leaves out `hub`");
    Reply::to(tenants.load("a", "alice/copy", "alice/A")).await.assert_error(404, "leaves out `hub`");
    assert_eq!(tenants.harness.loader.calls().len(), calls);

    let harness = Harness::with(|settings, _| settings.allowed_adapter_sources = Some(vec![AdapterSource::Hub])).await;
    assert_eq!([harness.ask("org/A").await.status, harness.ask(&harness.write("file", "X")).await.status], [200, 403]);
}

#[tokio::test]
async fn only_the_operator_may_act_on_the_whole_server() {
    let tenants = Tenants::with(|_| {}).await;
    let send = async |key, path, body| Reply::of(tenants.post(key, path, body).send().await.unwrap()).await;
    for path in ["/pause", "/resume", "/reset_prefix_cache"] {
        send("a", path, json!({})).await.assert_error(403, "acts on the whole server");
        send("first", path, json!({})).await.assert_error(403, "`--admin-key`");
        assert_eq!(send("wrong", path, json!({})).await.status, 401);
        assert_eq!(send("admin", path, json!({})).await.status, 200);
    }
    let load = json!({"lora_name": "bob/policy", "lora_path": "org/A"});
    send("a", "/load_lora_adapter", load).await.assert_error(403, "may not change");
}
