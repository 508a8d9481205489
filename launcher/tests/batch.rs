//! `run-batch --url` against a fake server on loopback, which answers with the body that it was sent.

use std::collections::HashSet;
use std::fs;
use std::process::{Command, Stdio};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use axum::extract::State;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use axum::routing::{MethodRouter, get, post};
use axum::{Json, Router};
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::sync::Semaphore;

const HUNG: Duration = Duration::from_secs(60);

type Seen = Arc<Mutex<Vec<Value>>>;

struct Batch {
    folder: TempDir,
    url: String,
    seen: Seen,
    _runtime: tokio::runtime::Runtime,
}

/// The prompt chooses the fault.
async fn complete(State(seen): State<Seen>, Json(body): Json<Value>) -> (StatusCode, String) {
    let is_first_try = !seen.lock().unwrap().contains(&body);
    seen.lock().unwrap().push(body.clone());
    let status = match body["prompt"].as_str().unwrap_or_default() {
        "hang" if is_first_try => std::future::pending().await,
        "full" if is_first_try => 429,
        "crash" if is_first_try => 500,
        "crash, as LoRAX says it" if is_first_try => 424,
        "revoked" if is_first_try => 401,
        "down" => 503,
        "unfit" => 424,
        "invalid" => return (StatusCode::BAD_REQUEST, json!({"error": {"message": "too long"}}).to_string()),
        _ => 200,
    };
    (StatusCode::from_u16(status).unwrap(), format!("{body:#}"))
}

fn out_of_reach() -> Response {
    let body = Json(json!({"error": {"message": "no verdict"}}));
    (StatusCode::FAILED_DEPENDENCY, [("retry-after", "1")], body).into_response()
}

fn answered() -> Response {
    "{}".into_response()
}

fn request(id: &str, model: &str, prompt: &str) -> String {
    let body = json!({"model": model, "prompt": prompt});
    json!({"custom_id": id, "method": "POST", "url": "/v1/completions", "body": body}).to_string()
}

impl Batch {
    fn of(input: &str) -> Self {
        Self::served_by(post(complete), input)
    }

    /// `count` lines for each model, whose ids and prompts are the model and a number.
    fn of_models(models: &[&str], count: usize, handler: MethodRouter<Seen>) -> Self {
        let line = |model, id: String| request(&id, model, &id) + "\n";
        let lines = (0..count).flat_map(|n| models.iter().map(move |model| line(model, format!("{model} {n}"))));
        Self::served_by(handler, &lines.collect::<String>())
    }

    fn served_by(handler: MethodRouter<Seen>, input: &str) -> Self {
        let (runtime, seen) = (tokio::runtime::Runtime::new().unwrap(), Seen::default());
        let routes = Router::new().route("/v1/models", get("{}")).route("/v1/completions", handler.clone());
        let app = routes.route("/embed", handler).with_state(seen.clone());
        let listener = runtime.block_on(tokio::net::TcpListener::bind("127.0.0.1:0")).unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        runtime.spawn(async { axum::serve(listener, app).await });
        let batch = Self { folder: TempDir::new().unwrap(), url, seen, _runtime: runtime };
        batch.write("in", input);
        batch
    }

    fn of_prompts(prompts: &[&str]) -> Self {
        Self::of(&prompts.iter().map(|prompt| request(prompt, "base", prompt) + "\n").collect::<String>())
    }

    fn write(&self, name: &str, text: &str) {
        fs::write(self.folder.path().join(name), text).unwrap();
    }

    fn read(&self, name: &str) -> String {
        fs::read_to_string(self.folder.path().join(name)).unwrap()
    }

    fn command(&self, flags: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_lorax-launcher"));
        command.env_clear().current_dir(&self.folder);
        command.args(["run-batch", "-i", "in", "-o", "out", "--concurrency", "1", "--url", &self.url]);
        command.args(flags.split_whitespace());
        command
    }

    #[track_caller]
    fn run(&self, flags: &str, status: i32, words: &str) {
        let output = self.command(flags).output().unwrap();
        let text = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
        assert!(output.status.code() == Some(status) && text.contains(words), "{text}");
    }

    fn results(&self) -> Vec<Value> {
        self.read("out").lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }

    fn ids(&self) -> Vec<String> {
        self.results().iter().map(|result| result["custom_id"].as_str().unwrap().to_owned()).collect()
    }

    #[track_caller]
    fn assert_successes(&self, count: usize) {
        assert_eq!((self.ids().len(), HashSet::<String>::from_iter(self.ids()).len()), (count, count));
        assert!(self.results().iter().all(|result| result["error"].is_null()));
    }
}

#[test]
fn each_adapters_lines_are_sent_together_and_each_gets_its_own_answer() {
    let lines: Vec<_> = (0..30).map(|n| request(&format!("é{n}"), &format!("m{}", n % 3), &format!("é{n}"))).collect();
    let batch = Batch::of(&format!("\u{feff}{}", lines.join("\r\n\r\n")));
    batch.run("", 0, "each of the 30 lines");
    let mut models: Vec<_> = batch.seen.lock().unwrap().iter().map(|body| body["model"].clone()).collect();
    models.dedup();
    assert_eq!((models.len(), batch.results().len()), (3, 30));
    for result in batch.results() {
        assert_eq!(result["custom_id"], result["response"]["body"]["prompt"]);
        assert_eq!((&result["response"]["status_code"], &result["error"]), (&json!(200), &Value::Null));
    }
}

#[test]
fn a_bad_line_gets_its_own_error_once() {
    let with = |id: &str, from: &str, to: &str| request(id, "base", "x").replace(from, to);
    let lines = [
        (request("a", "base", "x"), json!("a"), ""),
        ("{\"custom_id\": ".to_owned(), Value::Null, "not a JSON object"),
        (with("b", "custom_id", "id"), Value::Null, "give the line a `custom_id`"),
        (with("a", "\"a\"", "\"\\u0061\""), Value::Null, "line 1 has the `custom_id`"),
        (with("c", "completions", "rerank"), json!("c"), "/v1/embeddings, /classify"),
        (with("d", "/v1/completions", "/adapters/a"), json!("d"), "`url` must be one of"),
        (with("e", "completions", "load_lora_adapter"), json!("e"), "`url` must be one of"),
        (with("f", "POST", "DELETE"), json!("f"), "must be POST"),
        (with("g", "body", "params"), json!("g"), "`body` must be"),
        (with("h", "\"prompt\"", "\"stream\": true, \"prompt\""), json!("h"), "leave out `stream`"),
        (request("i", "base", "invalid"), json!("i"), "400: too long"),
        (with("j", "\"j\"", "7"), json!(7), ""),
    ];
    let batch = Batch::of(&lines.iter().map(|(line, ..)| format!("{line}\n")).collect::<String>());
    for _ in 0..2 {
        batch.run("", 0, "10 failed");
    }
    let results = batch.results();
    assert_eq!((results.len(), batch.seen.lock().unwrap().len()), (lines.len(), 3));
    for ((_, id, words), number) in lines.iter().zip(1..) {
        let result = results.iter().find(|it| it["id"].as_str().unwrap().contains(&format!("_{number}_"))).unwrap();
        assert_eq!((&result["custom_id"], result["error"].is_null()), (id, words.is_empty()), "{result}");
        assert!(result["error"].to_string().contains(words), "{result}");
    }
}

#[test]
fn a_killed_run_is_resumed_and_none_may_run_beside_it() {
    let batch = Batch::of_prompts(&["a", "hang", "c"]);
    let mut first = batch.command("").stdout(Stdio::null()).spawn().unwrap();
    while batch.seen.lock().unwrap().len() < 2 {
        assert!(first.try_wait().unwrap().is_none());
        std::thread::sleep(Duration::from_millis(10));
    }
    batch.run("", 1, "another run is writing");
    first.kill().unwrap();
    first.wait().unwrap();
    batch.run("", 0, "the results of 1 of the 3 lines");
    assert_eq!(batch.ids(), ["a", "hang", "c"]);
}

#[test]
fn an_output_that_is_cut_anywhere_is_completed() {
    let batch = Batch::of_prompts(&["a", "b"]);
    batch.run("", 0, "");
    let whole = batch.read("out");
    let first = whole.find('\n').unwrap();
    for end in [3, first - 1, first, first + 1, first + 40, whole.len() - 1] {
        batch.write("out", &whole[..end]);
        batch.run("", 0, "");
        assert_eq!(batch.read("out"), whole, "cut at {end}");
    }
}

#[test]
fn a_fault_of_the_server_is_not_a_lines_result() {
    let batch = Batch::of_prompts(&["full", "crash", "revoked", "last"]);
    batch.run("", 1, "`--api-key`");
    batch.run("", 0, "");
    assert_eq!(batch.ids(), ["full", "crash", "revoked", "last"]);
    assert!(batch.results().iter().all(|result| result["error"].is_null()));

    let batch = Batch::of(&request("a", "base", "crash, as LoRAX says it").replace("/v1/completions", "/embed"));
    batch.run("", 0, "");
    assert_eq!(batch.results()[0]["response"]["status_code"], 200);

    let batch = Batch::of_prompts(&["down"]);
    batch.run("--timeout 1", 1, "no line was answered");
    batch.run(&format!("--url {}/elsewhere", batch.url), 1, "check `--url`");
    assert_eq!(batch.read("out"), "");
}

#[test]
fn an_adapter_that_is_out_of_reach_for_a_moment_fails_no_line() {
    static TRIES: AtomicUsize = AtomicUsize::new(0);
    let handler = post(async || if (3..6).contains(&TRIES.fetch_add(1, SeqCst)) { out_of_reach() } else { answered() });
    let batch = Batch::of_models(&["a", "b", "c", "d"], 10, handler);
    batch.run("--concurrency 4", 0, "each of the 40 lines");
    batch.assert_successes(40);
}

#[test]
fn an_adapter_that_cannot_be_served_is_its_lines_result() {
    let batch = Batch::of_prompts(&["unfit"]);
    batch.run("", 0, "1 failed");
    assert_eq!(batch.seen.lock().unwrap().len(), 1);
}

#[test]
fn lines_whose_source_stays_down_hold_up_no_others_and_are_left_for_the_next_run() {
    static IS_BACK: AtomicBool = AtomicBool::new(false);
    static REFUSALS: AtomicUsize = AtomicUsize::new(0);
    let handler = post(async |Json(body): Json<Value>| {
        if IS_BACK.load(SeqCst) || body["model"].as_str().unwrap().starts_with("local") {
            return answered();
        }
        REFUSALS.fetch_add(1, SeqCst);
        out_of_reach()
    });
    let batch = Batch::of_models(&["hub/a", "local-a", "hub/b", "local-b", "local-c"], 50, handler);
    batch.run("--timeout 6", 1, "the adapters of 100 of the lines cannot be fetched, so they have no result");
    batch.assert_successes(150);
    assert!(REFUSALS.load(SeqCst) <= 2 * 3, "each adapter is tried once in each round");
    IS_BACK.store(true, SeqCst);
    batch.run("", 0, "each of the 250 lines");
    batch.assert_successes(250);
}

#[test]
fn an_adapter_that_keeps_stopping_the_loader_does_not_keep_the_others_from_their_results() {
    const ADAPTERS: usize = 3;
    // The first adapter that is asked for stops the loader, which then stays away for the rest of that round.
    let handler = post(async |State(seen): State<Seen>, Json(body): Json<Value>| {
        let mut seen = seen.lock().unwrap();
        seen.push(body);
        let round = seen.chunks(ADAPTERS).last().unwrap();
        if round.contains(&seen[0]) { out_of_reach() } else { answered() }
    });
    let batch = Batch::of_models(&["a", "b", "c"], 1, handler);
    batch.run("--timeout 6", 1, "the adapters of 1 of the lines cannot be fetched");
    batch.assert_successes(ADAPTERS - 1);
}

#[test]
fn a_line_that_found_the_server_full_is_tried_again_whenever_another_finishes() {
    const LINES: usize = 200;
    static REFUSALS: Semaphore = Semaphore::const_new(0);
    static FINISHED: AtomicUsize = AtomicUsize::new(0);
    // Each of the other lines ends only after another try of the first. On a timer, those would take a quarter of an hour.
    let handler = post(async |Json(body): Json<Value>| {
        if body["prompt"] != "a 0" {
            REFUSALS.acquire().await.unwrap().forget();
            FINISHED.fetch_add(1, SeqCst);
        } else if FINISHED.load(SeqCst) < LINES - 1 {
            REFUSALS.add_permits(1);
            return StatusCode::TOO_MANY_REQUESTS.into_response();
        }
        answered()
    });
    let batch = Batch::of_models(&["a"], LINES, handler);
    let (mut run, began) = (batch.command("--concurrency 2").stdout(Stdio::null()).spawn().unwrap(), Instant::now());
    while run.try_wait().unwrap().is_none() {
        if began.elapsed() > HUNG {
            run.kill().unwrap();
        }
        std::thread::sleep(Duration::from_millis(10));
    }
    batch.assert_successes(LINES);
}

#[test]
fn files_that_do_not_belong_together_are_refused_and_left_as_they_are() {
    let batch = Batch::of_prompts(&["a", "b"]);
    batch.run("", 0, "");
    let results = batch.read("out");
    let changed = format!("{}\n{}", request("a", "base", "a"), request("b", "base", "changed"));
    for input in [changed, request("a", "base", "a")] {
        batch.write("in", &input);
        batch.run("", 1, "line 2 of in did not ask for");
        batch.run("-o in", 1, "is not a result");
        assert_eq!((batch.read("in"), &batch.read("out")), (input, &results));
    }
    batch.write("in", "id,prompt\n1,Hello\n");
    batch.run("-o new", 1, "not a batch file");
}
