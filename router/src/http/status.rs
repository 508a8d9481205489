//! The routes that say how the server is doing.

use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::extract::State;
use axum::http::{HeaderMap, Method, StatusCode, Uri, header};
use axum::response::{IntoResponse, Response};
use axum::{Extension, Json};
use futures_util::TryStreamExt;

use super::info::{Info, info};
use super::schema::openapi::{Operation, Routes};
use crate::adapters::AdapterChoice;
use crate::caller::{Caller, Role};
use crate::error::{Kind, Result};
use crate::http::App;
use crate::observe::files::survey_state_dir;
use crate::observe::health::Diagnosis;
use crate::observe::metrics::{self, View};
use crate::pipeline::Service;
use crate::pipeline::generation::Generation;
use crate::pipeline::request::Request;
use crate::stats::Page;

/// A mount that hangs must not take the other findings with it.
const SURVEY_TIMEOUT: Duration = Duration::from_secs(1);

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
    // A probe may have no key, and the trial's errors can name the default adapter.
    if view(&app, &caller) == View::Load {
        return app.healthy().map(IntoResponse::into_response);
    }
    let (service, _in_flight) = app.accept(&caller)?;
    match generate_a_token(service, caller).await {
        Ok(()) => Ok(().into_response()),
        Err(error) if matches!(error.kind, Kind::Overloaded | Kind::Unavailable) => Err(error),
        Err(error) => Ok((StatusCode::INTERNAL_SERVER_ERROR, error).into_response()),
    }
}

/// As a request that names no adapter would.
async fn generate_a_token(service: Arc<Service>, caller: Caller) -> Result<()> {
    let mut adapter = service.lease(&caller, AdapterChoice::default(), None).await?;
    let text = service.text(caller.tenant, &mut adapter).await?;
    let request = Request { prompt: [0].into(), max_new_tokens: Some(1), ..Request::new(caller, adapter, text) };
    Generation::start(service, request).into_stream().try_for_each(async |_| Ok(())).await
}

async fn diagnostics(State(app): State<Arc<App>>) -> Json<Diagnosis> {
    if let Some(store) = app.store.clone() {
        let _ = tokio::time::timeout(SURVEY_TIMEOUT, survey_state_dir(store, &app.health)).await;
    }
    Json(app.health.diagnosis(Instant::now()))
}

fn view(app: &App, caller: &Caller) -> View {
    match caller.role() {
        Some(Role::Admin | Role::Metrics) => View::Tenants,
        Some(Role::Team) => View::Adapters,
        None if !app.settings.keys.are_required() => View::Adapters,
        Some(Role::Tenant) | None => View::Load,
    }
}

async fn metrics(
    State(app): State<Arc<App>>,
    Extension(caller): Extension<Caller>,
    uri: Uri,
    headers: HeaderMap,
) -> impl IntoResponse {
    let accepted = headers.get(header::ACCEPT).and_then(|accept| accept.to_str().ok()).unwrap_or_default();
    // Some HTTP libraries accept both by default, and scrapers never ask for JSON alone.
    let wants_json = accepted.contains("application/json") && !accepted.contains("text/plain");
    let (page, kind) = if wants_json || uri.query() == Some("format=json") {
        (Page::json(), "application/json")
    } else {
        (Page::text(), "text/plain; version=0.0.4; charset=utf-8")
    };
    let (service, is_ready) = (app.service().ok(), app.healthy().is_ok());
    let page =
        metrics::render(&app.metrics, &app.health, service.as_deref(), is_ready, view(&app, &caller), page).await;
    ([(header::CONTENT_TYPE, kind)], page)
}
