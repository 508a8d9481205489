//! OpenAI's list of models, with vLLM's extra fields: the base model, then the adapters that `model` may name.

use std::sync::Arc;

use axum::extract::State;
use axum::http::{Method, Uri};
use axum::response::{IntoResponse, Response};
use axum::{Extension, Json};
use schemars::JsonSchema;
use serde::Serialize;
use serde_json::Value;

use crate::blocking;
use crate::caller::Caller;
use crate::error::{Error, Kind, Quoted, Result};
use crate::http::App;
use crate::http::failure::Api;
use crate::http::schema::openapi::{Operation, Routes};

#[derive(Serialize, JsonSchema)]
struct ModelList {
    /// `list`.
    object: &'static str,
    data: Vec<ModelCard>,
}

#[derive(Serialize, JsonSchema)]
struct ModelCard {
    id: String,
    /// `model`.
    object: &'static str,
    /// When it was stored, or else when the server became ready, in seconds since 1970.
    created: u64,
    owned_by: &'static str,
    /// Where it is read from.
    root: String,
    /// The base model, for an adapter.
    parent: Option<String>,
    max_model_len: u32,
    /// Always empty.
    permission: Vec<Value>,
}

pub fn routes(routes: &mut Routes) {
    let about = Operation::new("list_models", "The base model and the adapters that are known by name");
    routes.add(Method::GET, "/v1/models", list, about.answers::<ModelList>());
    let about = Operation::new("get_model", "One entry of that list").path_parameter("id", "Percent-encoded.");
    routes.add(Method::GET, "/v1/models/{*id}", get, about.answers::<ModelCard>());
}

async fn list(State(app): State<Arc<App>>, Extension(caller): Extension<Caller>) -> Response {
    respond(cards(&app, caller).await.map(|data| ModelList { object: "list", data }))
}

async fn get(State(app): State<Arc<App>>, Extension(caller): Extension<Caller>, uri: Uri) -> Response {
    let find = |cards: Vec<ModelCard>| {
        let id = super::rest_of_path(&uri, "/v1/models/")?;
        let unknown = || Error::new(Kind::NoSuchName, format!("there is no model {}; see `/v1/models`", Quoted(&id)));
        cards.into_iter().find(|card| card.id == id).ok_or_else(unknown)
    };
    respond(cards(&app, caller).await.and_then(find))
}

async fn cards(app: &App, caller: Caller) -> Result<Vec<ModelCard>> {
    let service = app.service()?;
    let (settings, max_model_len) = (&app.settings, service.shard.max_total_tokens);
    let card = |id, root, parent, created| ModelCard {
        id,
        object: "model",
        created,
        owned_by: "lorax",
        root,
        parent,
        max_model_len,
        permission: Vec::new(),
    };
    let served = &settings.served_model_names;
    let names = if served.is_empty() { std::slice::from_ref(&settings.model_id) } else { served };
    let started = service.adapters.started;
    let bases = names.iter().map(|name| card(name.clone(), settings.model_id.clone(), None, started));

    let adapters = blocking::run(move || service.adapters.models(&caller)).await?;
    let adapters = adapters.into_iter().filter(|(name, _)| !settings.names_base_model(name));
    let adapters =
        adapters.map(|(name, it)| card(name, it.root, names.first().cloned(), it.created.unwrap_or(started)));
    Ok(bases.chain(adapters).collect())
}

fn respond(outcome: Result<impl Serialize>) -> Response {
    outcome.map_or_else(|error| Api::OpenAi.respond(&error), |body| Json(body).into_response())
}
