//! The routes that say how the server is doing.

use std::sync::Arc;
use std::time::Instant;

use axum::extract::State;
use axum::http::{HeaderMap, Method, StatusCode, Uri, header};
use axum::response::{IntoResponse, Response};
use axum::{Extension, Json};
use futures_util::TryStreamExt;

use super::info::{Info, info};
use super::schema::openapi::{Operation, Routes};
use crate::adapters::AdapterChoice;
use crate::caller::Caller;
use crate::error::{Kind, Result};
use crate::http::App;
use crate::observe::health::Diagnosis;
use crate::observe::metrics;
use crate::pipeline::Service;
use crate::pipeline::generation::Generation;
use crate::pipeline::request::Request;
use crate::stats::Page;

pub fn routes(routes: &mut Routes) {
    routes.add(Method::GET, "/live", async || {}, Operation::new("live", "200 from the moment the port opens"));
    for (path, id) in [("/health", "health"), ("/", "root"), ("/ping", "ping")] {
        routes.add(Method::GET, path, health, Operation::new(id, "200 when ready, else 503 with the phase"));
    }
    routes.add(Method::GET, "/startup", startup, Operation::new("startup", "200 once a trial token is generated"));
    routes.add(Method::GET, "/info", info, Operation::new("info", "The model and the limits").answers::<Info>());
    let about = Operation::new("metrics", "Prometheus metrics, or LoRAX's JSON form of them").answers_text();
    routes.add(Method::GET, "/metrics", metrics, about.answers::<serde_json::Value>());
    let about = Operation::new("diagnostics", "The latest findings about the GPU, the host and the speed");
    routes.add(Method::GET, "/diagnostics", diagnostics, about.answers::<Diagnosis>());
}

async fn health(State(app): State<Arc<App>>) -> Result<()> {
    app.healthy()
}

async fn startup(State(app): State<Arc<App>>, Extension(caller): Extension<Caller>) -> Result<Response> {
    let (service, _in_flight) = app.accept()?;
    match generate_a_token(service, caller).await {
        Ok(()) => Ok(().into_response()),
        Err(error) if matches!(error.kind, Kind::Overloaded | Kind::Unavailable) => Err(error),
        Err(error) => Ok((StatusCode::INTERNAL_SERVER_ERROR, error).into_response()),
    }
}

/// As a request that names no adapter would.
async fn generate_a_token(service: Arc<Service>, caller: Caller) -> Result<()> {
    let mut adapter = service.lease(caller.tenant, AdapterChoice::default(), None).await?;
    let text = service.text(caller.tenant, &mut adapter).await?;
    let request = Request { prompt: [0].into(), max_new_tokens: Some(1), ..Request::new(caller, adapter, text) };
    Generation::start(service, request).into_stream().try_for_each(async |_| Ok(())).await
}

async fn diagnostics(State(app): State<Arc<App>>) -> Json<Diagnosis> {
    Json(app.health.diagnosis(Instant::now()))
}

async fn metrics(State(app): State<Arc<App>>, uri: Uri, headers: HeaderMap) -> impl IntoResponse {
    let accepted = headers.get(header::ACCEPT).and_then(|accept| accept.to_str().ok()).unwrap_or_default();
    // Some HTTP libraries accept both by default, and scrapers never ask for JSON alone.
    let wants_json = accepted.contains("application/json") && !accepted.contains("text/plain");
    let (page, kind) = if wants_json || uri.query() == Some("format=json") {
        (Page::json(), "application/json")
    } else {
        (Page::text(), "text/plain; version=0.0.4; charset=utf-8")
    };
    let (service, is_ready) = (app.service().ok(), app.healthy().is_ok());
    let page = metrics::render(&app.metrics, &app.health, service.as_deref(), is_ready, page).await;
    ([(header::CONTENT_TYPE, kind)], page)
}
