//! The routes that list and change adapters: ours here, and vLLM's and OpenAI's in modules of their own.

mod models;
mod upload;
mod vllm;

use std::collections::HashMap;
use std::sync::Arc;

use axum::body::BodyDataStream;
use axum::extract::{Request, State};
use axum::http::request::Parts;
use axum::http::{HeaderMap, Method, Uri};
use axum::response::{IntoResponse, Response};
use axum::{Extension, Json};
use lorax_scheduler::Tier;
use percent_encoding::percent_decode_str;
use schemars::JsonSchema;
use serde::Serialize;

use self::upload::Upload;
use super::access;
use super::schema::openapi::{Operation, Routes};
use super::transport::body;
use crate::adapters::{Checked, IfTaken, Listed};
use crate::blocking;
use crate::caller::Caller;
use crate::error::{Error, Result};
use crate::fairness::Party;
use crate::http::App;
use crate::pipeline::Service;

const NAME: &str = "Any text of up to 4,096 bytes, percent-encoded.";

#[derive(Serialize, JsonSchema)]
struct AdapterList {
    adapters: Vec<AdapterEntry>,
}

#[derive(Serialize, JsonSchema)]
struct AdapterEntry {
    id: String,
    /// The hash of its content.
    version: String,
    /// The largest of any module.
    rank: u32,
    /// The room that it takes in the pool.
    bytes: u64,
    /// The part of `bytes` that a step reads only for the experts that it chooses. Given once the adapter has been used.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    expert_bytes: Option<u64>,
    tier: AdapterTier,
    /// The base model that its config names, if any. One that names another is served all the same.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    base_model_name: Option<String>,
    /// Only on a merge, whose `id` lists its parts and does not work as an `adapter_id`.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    merged: bool,
}

/// The fastest place that holds an adapter.
#[derive(Serialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
enum AdapterTier {
    Device,
    Host,
    Disk,
}

#[derive(Serialize, JsonSchema)]
struct PushedAdapter {
    name: String,
    /// The hash of its content, as `x-adapter-version` will give it.
    version: String,
}

#[derive(Serialize, JsonSchema)]
struct DeletedAdapter {
    name: String,
}

pub fn routes(routes: &mut Routes) {
    let about = Operation::new("list_adapters", "The stored adapters, and those in use or cached");
    routes.add(Method::GET, "/adapters", list, about.answers::<AdapterList>());
    let about = Operation::new("push_adapter", "Store an adapter under a name, or replace it")
        .path_parameter("name", NAME)
        .multipart(&upload::REQUIRED, &upload::optional());
    routes.add(Method::PUT, "/adapters/{*name}", push, about.answers::<PushedAdapter>());
    let about = Operation::new("delete_adapter", "Remove a stored adapter").path_parameter("name", NAME);
    routes.add(Method::DELETE, "/adapters/{*name}", delete, about.answers::<DeletedAdapter>());
    vllm::routes(routes);
    models::routes(routes);
}

async fn list(State(app): State<Arc<App>>, Extension(caller): Extension<Caller>) -> Result<Json<AdapterList>> {
    let service = app.service()?;
    let tiers: HashMap<_, _> =
        service.engine.adapters().await.iter().filter_map(|it| Some((it.handle, it.tier?))).collect();
    let listed = blocking::run(move || service.adapters.list(&caller, &tiers)).await?;
    let entry = |Listed { name, version, rank, bytes, expert_bytes, base_model_name, tier, is_merge }| {
        let tier = match tier {
            Some(Tier::Device) => AdapterTier::Device,
            Some(Tier::Host) => AdapterTier::Host,
            None => AdapterTier::Disk,
        };
        AdapterEntry { id: name, version, rank, bytes, expert_bytes, tier, base_model_name, merged: is_merge }
    };
    Ok(Json(AdapterList { adapters: listed.into_iter().map(entry).collect() }))
}

async fn push(State(app): State<Arc<App>>, request: Request) -> Response {
    let (head, body) = request.into_parts();
    let mut chunks = body.into_data_stream();
    let pushed = receive_push(&app, &head, &mut chunks).await;
    body::discard(chunks);
    pushed.map(Json).into_response()
}

async fn receive_push(app: &App, head: &Parts, body: &mut BodyDataStream) -> Result<PushedAdapter> {
    let (uri, headers, caller) = (&head.uri, &head.headers, access::caller(&head.extensions));
    access::check_may_update(&app.settings, &caller, headers)?;
    let name = rest_of_path(uri, "/adapters/")?;
    access::check_may_update_name(&caller, &name)?;
    let upload = Upload::begin(headers, body, &app.settings)?;
    let (service, _in_flight) = app.accept(&caller)?;
    let check = async {
        let draft = service.adapters.draft(name.clone(), IfTaken::Replace).await?;
        upload.write(body, &draft).await?;
        service.adapters.check(caller.tenant, draft).await
    };
    let version = publish(&service, &caller, check, IfTaken::Replace).await?;
    Ok(PushedAdapter { name, version })
}

async fn delete(
    State(app): State<Arc<App>>,
    Extension(caller): Extension<Caller>,
    uri: Uri,
    headers: HeaderMap,
) -> Result<Json<DeletedAdapter>> {
    access::check_may_update(&app.settings, &caller, &headers)?;
    let name = rest_of_path(&uri, "/adapters/")?;
    access::check_may_update_name(&caller, &name)?;
    let (service, _in_flight) = app.accept(&caller)?;
    service.adapters.delete(name.clone()).await?;
    Ok(Json(DeletedAdapter { name }))
}

/// Returns the version. The loader does not read an adapter's text files as a request will, so that is done here.
async fn publish(
    service: &Arc<Service>,
    caller: &Caller,
    check: impl Future<Output = Result<Checked>>,
    if_taken: IfTaken,
) -> Result<String> {
    let _turn = service.updates.turn(Party::new(caller.tenant, ())).await;
    let checked = service.engine.unless_ended(check).await?;
    service.text(caller.tenant, &mut Some(checked.lease.clone())).await?;
    checked.publish(if_taken).await
}

/// axum's `Path` would refuse bad UTF-8 in plain text.
fn rest_of_path(uri: &Uri, route: &str) -> Result<String> {
    let name = percent_decode_str(uri.path().strip_prefix(route).unwrap_or_default()).decode_utf8();
    name.map(String::from).map_err(|_| Error::invalid("the name in the path must be percent-encoded UTF-8"))
}
