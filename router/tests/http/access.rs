//! Keys, and what a web page can make a browser send.

use lorax_router::{Cors, CorsFlags, KeyFlags, Keys, Secret, Settings};
use reqwest::{Method, RequestBuilder};
use serde_json::json;
use tempfile::tempdir;

use crate::harness::{Harness, Reply, native};

fn keys(api: &[&str], admin: Option<&str>) -> Keys {
    let api = api.iter().copied().map(Secret::new).collect();
    Keys::new(KeyFlags { api, admin: admin.map(Secret::new), ..Default::default() }).unwrap()
}

fn with_key(request: RequestBuilder, key: Option<&str>) -> RequestBuilder {
    key.into_iter().fold(request, RequestBuilder::bearer_auth)
}

async fn status(request: RequestBuilder) -> u16 {
    request.send().await.unwrap().status().as_u16()
}

#[tokio::test]
async fn every_route_needs_the_key_but_for_probes_metrics_and_pages() {
    let harness = Harness::with(|settings, _| settings.keys = keys(&["right"], None)).await;
    let open = ["/", "/health", "/ping", "/live", "/startup", "/metrics", "/docs", "/api-doc/openapi.json", "/ui"];
    for path in open.into_iter().chain(["//health/"]) {
        assert_ne!(harness.get(path).await.status(), 401, "{path}");
    }
    let document = Reply::of(harness.get("/api-doc/openapi.json").await).await.body;
    let mut closed = 0;
    for (path, methods) in document["paths"].as_object().unwrap() {
        for method in methods.as_object().unwrap().keys().filter(|method| *method != "get" || !open.contains(&&**path))
        {
            let reply =
                Reply::to(harness.client.request(method.to_uppercase().parse().unwrap(), harness.url(path))).await;
            reply.assert_error(401, "a key is needed");
            assert_eq!(reply.header("www-authenticate"), "Bearer");
            closed += 1;
        }
    }
    assert!(closed >= 12, "{closed}");
    assert_eq!(harness.get("/uix").await.status(), 401);
}

#[tokio::test]
async fn only_a_whole_key_will_do() {
    let harness = Harness::with(|settings, _| settings.keys = keys(&["first", "second"], Some("admin"))).await;
    for (header, expected) in [
        ("Bearer first", 200),
        ("bearer  second", 200),
        ("Bearer admin", 200),
        ("Bearer firs", 401),
        ("Bearer firstx", 401),
        ("Bearer FIRST", 401),
        ("Bearer", 401),
        ("Basic first", 401),
        ("first", 401),
    ] {
        assert_eq!(
            status(harness.client.get(harness.url("/info")).header("authorization", header)).await,
            expected,
            "{header}"
        );
    }
    let large = native(&"a".repeat(8 << 20), json!({}));
    let reply = Reply::to(harness.client.post(harness.url("/v1/completions")).bearer_auth("wrong").json(&large)).await;
    reply.assert_error(401, "the key is wrong");
    assert_eq!(reply.body["error"]["type"], "authentication_error");
}

#[tokio::test]
async fn updates_need_the_flag_and_then_the_admin_key_if_there_is_one_else_the_api_key() {
    let (open, by_api, by_admin) = ([200; 3], [401, 200, 401], [401, 403, 200]);
    for (allowed, keys, expected) in [
        (false, keys(&[], None), [403; 3]),
        (false, keys(&["api"], Some("admin")), [401, 403, 403]),
        (true, keys(&[], None), open),
        (true, keys(&["api"], None), by_api),
        (true, keys(&["api"], Some("admin")), by_admin),
        (true, keys(&[], Some("admin")), [401, 401, 200]),
    ] {
        let state = tempdir().unwrap();
        let adjust = |it: &mut Settings| (it.allow_adapter_updates, it.keys) = (allowed, keys);
        let harness = Harness::on_state_with(state.path(), adjust).await;
        let post = |path, body| harness.client.post(harness.url(path)).json(&body);
        for (key, expected) in [None, Some("api"), Some("admin")].into_iter().zip(expected) {
            for request in [
                harness.upload("a", &[("config", "{}"), ("weights", "A")]),
                harness.client.delete(harness.adapter_url("a")),
                post("/v1/load_lora_adapter", json!({"lora_name": "a", "lora_path": "org/A"})),
                post("/v1/unload_lora_adapter", json!({"lora_name": "a"})),
            ] {
                assert_eq!(status(with_key(request, key)).await, expected, "{allowed} {key:?}");
            }
        }
    }
}

#[tokio::test]
async fn the_servers_own_keys_never_go_to_the_hub() {
    let harness = Harness::with(|settings, _| settings.keys = keys(&["hf_api"], Some("hf_admin"))).await;
    for (id, bearer, api_token, expected) in [
        ("org/A", "hf_api", None, None),
        ("org/B", "hf_admin", Some("hf_api"), None),
        ("org/C", "hf_api", Some("hf_mine"), Some("hf_mine")),
    ] {
        let body = native("</s>", json!({"adapter_id": id, "api_token": api_token}));
        assert_eq!(status(harness.client.post(harness.url("/generate")).bearer_auth(bearer).json(&body)).await, 200);
        assert_eq!(harness.loader.calls().last().unwrap().token.as_deref(), expected);
    }
}

#[tokio::test]
async fn private_adapters_are_listed_for_the_admin_key_only() {
    let harness = Harness::with(|settings, _| settings.keys = keys(&["api"], Some("admin"))).await;
    let body = native("</s>", json!({"adapter_id": "private/P", "api_token": "hf_right"}));
    assert_eq!(status(harness.client.post(harness.url("/generate")).bearer_auth("api").json(&body)).await, 200);
    for (key, expected) in [("api", json!(null)), ("admin", json!("private/P"))] {
        let reply = Reply::to(harness.client.get(harness.url("/adapters")).bearer_auth(key)).await;
        assert_eq!((reply.status, &reply.body["adapters"][0]["id"]), (200, &expected));
    }
}

async fn preflight(harness: &Harness, origin: &str) -> reqwest::Response {
    let request = harness.client.request(Method::OPTIONS, harness.url("/generate")).header("origin", origin);
    request.header("access-control-request-method", "POST").send().await.unwrap()
}

#[tokio::test]
async fn by_default_a_foreign_page_can_neither_read_nor_change_anything() {
    let state = tempdir().unwrap();
    let harness = Harness::on_state(state.path()).await;
    harness.push("policy", "A").await;
    let unload = || harness.client.post(harness.url("/v1/unload_lora_adapter")).json(&json!({"lora_name": "policy"}));
    for (origin, site) in [("https://evil.example", None), ("null", None), ("http://127.0.0.1:1", Some("same-site"))] {
        let request = site.into_iter().fold(unload(), |request, site| request.header("sec-fetch-site", site));
        Reply::to(request.header("origin", origin)).await.assert_error(403, "`--cors-allow-origin`");
    }
    let listing = harness.client.get(harness.url("/adapters")).header("origin", "https://evil.example");
    for response in [preflight(&harness, "https://evil.example").await, listing.send().await.unwrap()] {
        assert!(!response.headers().contains_key("access-control-allow-origin"));
    }
    assert_eq!(harness.ask("policy").await.text(), "A");

    // The playground, directly and behind a proxy.
    let generate = || harness.client.post(harness.url("/generate")).json(&native("</s>", json!({})));
    assert_eq!(status(generate().header("origin", harness.url(""))).await, 200);
    assert_eq!(
        status(generate().header("origin", "https://a.example").header("sec-fetch-site", "same-origin")).await,
        200
    );
}

#[tokio::test]
async fn without_a_key_a_foreign_host_is_refused() {
    let harness = Harness::with(|settings, _| {
        settings.keys = keys(&[], Some("admin"));
        settings.allowed_hosts = Some(vec!["llm.example".to_owned()]);
    })
    .await;
    let get = |path, host| harness.client.get(harness.url(path)).header("host", host);
    for host in ["rebound.example", "localhost.rebound.example:3000", "127.0.0.1.rebound.example", "a b"] {
        for path in ["/info", "/metrics", "/v1/models"] {
            Reply::to(get(path, host)).await.assert_error(403, "`--allowed-host`");
        }
    }
    for host in ["localhost", "LOCALHOST.:3000", "a.localhost", "127.0.0.1:1", "[::1]:3000", "llm.example:443"] {
        assert_eq!(status(get("/info", host)).await, 200, "{host}");
    }
    assert_eq!(status(get("/info", "rebound.example").bearer_auth("admin")).await, 200);
}

#[tokio::test]
async fn once_any_page_is_allowed_it_can_read_that_it_needs_a_key() {
    let cors = Cors::new(&CorsFlags { origins: vec!["*".to_owned()], ..Default::default() }).unwrap();
    let harness = Harness::with(|settings, _| (settings.keys, settings.cors) = (keys(&["right"], None), cors)).await;
    let response = preflight(&harness, "https://app.example.com").await;
    assert_eq!(response.status(), 200);
    let allows = |what: &str| response.headers()[&format!("access-control-allow-{what}")].to_str().unwrap();
    assert_eq!(["origin", "methods", "headers"].map(allows), ["*", "GET,POST", "content-type,authorization,x-api-key"]);
    let reply = harness.generate("a", json!({})).await;
    assert_eq!((reply.status, reply.header("access-control-allow-origin")), (401, "*"));
}

#[tokio::test]
async fn the_cors_flags_say_who_may_call_and_how() {
    let list = |items: &[&str]| items.iter().map(ToString::to_string).collect();
    let flags = CorsFlags {
        origins: list(&["HTTPS://App.example.com:443/", "http://localhost:5173"]),
        methods: list(&["put"]),
        headers: list(&["X-Trace"]),
        exposed_headers: list(&["x-adapter-version"]),
        credentials: true,
    };
    let harness = Harness::with(|settings, _| settings.cors = Cors::new(&flags).unwrap()).await;
    let response = preflight(&harness, "https://app.example.com").await;
    let allows = |what: &str| response.headers()[&format!("access-control-allow-{what}")].to_str().unwrap();
    let expected = ["https://app.example.com", "PUT", "x-trace", "true"];
    assert_eq!(["origin", "methods", "headers", "credentials"].map(allows), expected);
    let stranger = preflight(&harness, "https://other.example.com").await;
    assert!(!stranger.headers().contains_key("access-control-allow-origin"));
    let reply = Reply::to(harness.client.get(harness.url("/info")).header("origin", "http://localhost:5173")).await;
    assert_eq!(reply.header("access-control-expose-headers"), "x-adapter-version");
    for (origin, expected) in [("http://localhost:5173", 200), ("https://other.example.com", 403)] {
        let request = harness.client.post(harness.url("/generate")).json(&native("</s>", json!({})));
        assert_eq!(status(request.header("origin", origin)).await, expected);
    }
}
