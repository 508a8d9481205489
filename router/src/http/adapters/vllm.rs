//! vLLM's routes for loading and unloading adapters. They change the same names as a push and a delete do.

use std::sync::Arc;

use axum::Json;
use axum::extract::{Request, State};
use axum::http::Method;
use axum::response::{IntoResponse, Response};
use schemars::JsonSchema;
use serde::Serialize;
use serde_json::json;

use crate::adapters::IfTaken;
use crate::error::Result;
use crate::http::App;
use crate::http::access;
use crate::http::call::{self, Call};
use crate::http::failure::Api;
use crate::http::schema::fields::Fields;
use crate::http::schema::openapi::{Operation, Routes};

struct Load {
    name: String,
    path: String,
    if_taken: IfTaken,
}

#[derive(Serialize, JsonSchema)]
struct Replaced {
    /// `ok`.
    status: &'static str,
}

pub fn routes(routes: &mut Routes) {
    let example = json!({"lora_name": "pirate", "lora_path": "./examples/adapters/pirate"});
    let about = Operation::new(
        "replace_lora_adapter",
        "Store an adapter under a name, or replace it, as prime-rl asks",
    )
    .body("ReplaceAdapter", parse_replace, example.clone());
    routes.add(Method::POST, "/load_lora_adapter", replace, about.answers::<Replaced>());
    let about = Operation::new("load_lora_adapter", "Store an adapter from a folder, the Hub or a bucket under a name");
    routes.add(
        Method::POST,
        "/v1/load_lora_adapter",
        load,
        about.body("LoadAdapter", parse_load, example).answers_text(),
    );
    let about = Operation::new("unload_lora_adapter", "Remove a stored adapter").body(
        "UnloadAdapter",
        parse_unload,
        json!({"lora_name": "pirate"}),
    );
    routes.add(Method::POST, "/v1/unload_lora_adapter", unload, about.answers_text());
}

async fn load(State(app): State<Arc<App>>, request: Request) -> Response {
    let work = |call, load: Load| async move {
        let done = format!("Success: LoRA adapter '{}' added successfully.", load.name);
        store(call, load).await.map(|()| done)
    };
    serve(&app, request, parse_load, work).await
}

async fn replace(State(app): State<Arc<App>>, request: Request) -> Response {
    let work = |call, load| async move { store(call, load).await.map(|()| Json(Replaced { status: "ok" })) };
    serve(&app, request, parse_replace, work).await
}

async fn store(Call { service, caller, .. }: Call, Load { name, path, if_taken }: Load) -> Result<()> {
    access::check_may_update_name(&caller, &name)?;
    let adapters = &service.adapters;
    let check = async { adapters.import(&caller, adapters.draft(name, if_taken).await?, path).await };
    super::publish(&service, &caller, check, if_taken).await.map(drop)
}

async fn unload(State(app): State<Arc<App>>, request: Request) -> Response {
    let work = |Call { service, caller, .. }, name: String| async move {
        access::check_may_update_name(&caller, &name)?;
        service.adapters.delete(name.clone()).await?;
        Ok(format!("Success: LoRA adapter '{name}' removed successfully."))
    };
    serve(&app, request, parse_unload, work).await
}

async fn serve<Parsed: Send + 'static, Done: IntoResponse, Work: Future<Output = Result<Done>>>(
    app: &App,
    request: Request,
    parse: fn(Fields) -> Result<Parsed>,
    work: impl FnOnce(Call, Parsed) -> Work,
) -> Response {
    if let Err(error) =
        access::check_may_update(&app.settings, &access::caller(request.extensions()), request.headers())
    {
        return access::refuse(request, &error);
    }
    let done = async {
        let (call, _in_flight, parsed) = call::receive(app, request, parse).await?;
        work(call, parsed).await
    };
    done.await.map_or_else(|error| Api::OpenAi.respond(&error), IntoResponse::into_response)
}

fn parse_load(mut fields: Fields) -> Result<Load> {
    let replace = fields.flag("load_inplace", "Replace the adapter that has this name, if there is one.")?;
    Ok(Load { if_taken: if replace { IfTaken::Replace } else { IfTaken::Refuse }, ..parse_replace(fields)? })
}

fn parse_replace(mut fields: Fields) -> Result<Load> {
    let name = text(&mut fields, "lora_name", "What requests will call it.")?;
    let path = text(&mut fields, "lora_path", "A folder within the adapter roots, a Hub id, or a bucket's URL.")?;
    Ok(Load { name, path, if_taken: IfTaken::Replace })
}

fn parse_unload(mut fields: Fields) -> Result<String> {
    text(&mut fields, "lora_name", "The name that it was loaded or pushed under.")
}

fn text(fields: &mut Fields, name: &'static str, about: &str) -> Result<String> {
    let text: String = fields.require(name, about)?;
    if text.is_empty() { Err(fields.must_be(name, "a string that is not empty")) } else { Ok(text) }
}
