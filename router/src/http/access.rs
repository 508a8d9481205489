//! Who may call what.

use std::sync::Arc;

use axum::extract::{Request, State};
use axum::http::{Extensions, HeaderMap, Method, Uri, header};
use axum::middleware::Next;
use axum::response::Response;
use percent_encoding::percent_decode_str;

use super::cross_site;
use super::failure::Api;
use super::transport::body;
use crate::caller::{Caller, Role};
use crate::error::{Error, Kind, Quoted, Result};
use crate::http::App;
use crate::{Secret, Settings};

/// None of these may name an adapter, count cache hits or generate for a caller without a key.
const PROBES: [&str; 6] = ["/", "/health", "/ping", "/live", "/startup", "/metrics"];
/// Each with all that is below it.
const STATIC_PAGES: [&str; 3] = ["/docs", "/api-doc", "/ui"];

/// Lies around all routes, so that a new one needs the key unless it is listed here.
pub async fn require_key(State(app): State<Arc<App>>, mut request: Request, next: Next) -> Response {
    let in_path = take_key_from_path(&mut request);
    let given = in_path.into_iter().chain(given_keys(request.headers()));
    let caller = given.filter_map(|key| app.settings.keys.identify(&key)).next().unwrap_or_default();
    if let Err(error) = check(&app.settings, &caller, &request) {
        return refuse(request, &error);
    }
    request.extensions_mut().insert(caller);
    next.run(request).await
}

/// Who sent a request that has passed `require_key`. A handler may take `Extension<Caller>` instead.
pub fn caller(extensions: &Extensions) -> Caller {
    extensions.get().cloned().expect("`require_key` lies around all routes")
}

pub fn bearer(headers: &HeaderMap) -> Option<Secret> {
    let (scheme, token) = headers.get(header::AUTHORIZATION)?.to_str().ok()?.split_once(' ')?;
    scheme.eq_ignore_ascii_case("bearer").then(|| Secret::new(token.trim()))
}

/// Whether the caller may change any adapter at all. It needs no body, so a refusal can come before an upload.
pub fn check_may_update(settings: &Settings, caller: &Caller, headers: &HeaderMap) -> Result<()> {
    let forbidden = |message| Err(Error::new(Kind::Forbidden, message));
    match caller.updates() {
        _ if !settings.allow_adapter_updates => {
            forbidden("adapters cannot be changed on this server; start it with `--allow-adapter-updates`")
        }
        _ if !settings.keys.guard_updates() => Ok(()),
        None => Err(unauthorized(headers, "the server's `--admin-key`")),
        Some(updates) if !updates.is_empty() => Ok(()),
        Some(_) if caller.role() == Some(Role::Tenant) => {
            forbidden("this key does not allow changing adapters; it needs `updates` in the server's keys file")
        }
        Some(_) => forbidden("this key does not allow changing adapters; send the `--admin-key`"),
    }
}

/// Follows `check_may_update`. The answer is the same whether or not the name exists.
pub fn check_may_update_name(caller: &Caller, name: &str) -> Result<()> {
    match caller.updates().filter(|_| caller.role() == Some(Role::Tenant)) {
        Some(updates) if !updates.matches(name) => {
            let message =
                format!("this key may not change {}; use a name like `{}`", Quoted(name), updates.0.join("`, `"));
            Err(Error::new(Kind::Forbidden, message))
        }
        _ => Ok(()),
    }
}

/// For what affects every caller, such as a pause.
pub fn check_may_control(settings: &Settings, caller: &Caller, headers: &HeaderMap) -> Result<()> {
    if caller.role() == Some(Role::Tenant) {
        let message = "this route acts on the whole server, so a tenant's key may not call it; send the `--admin-key`";
        return Err(Error::new(Kind::Forbidden, message));
    }
    check_may_update(settings, caller, headers)
}

/// Answers a request whose body has not been read.
pub fn refuse(request: Request, error: &Error) -> Response {
    let response = Api::of(request.uri()).respond(error);
    body::discard(request.into_body().into_data_stream());
    response
}

fn check(settings: &Settings, caller: &Caller, request: &Request) -> Result<()> {
    if caller.role().is_none() {
        cross_site::check(settings, request)?;
    }
    match caller.role() {
        _ if !settings.keys.are_required() || is_open(request) => Ok(()),
        None => Err(unauthorized(request.headers(), "your API key")),
        Some(Role::Metrics) => Err(Error::new(Kind::Forbidden, "this key only reads `/metrics`; send an API key")),
        Some(_) => Ok(()),
    }
}

/// With the key in `x-api-key`, the bearer value is free to be a Hub token.
fn given_keys(headers: &HeaderMap) -> impl Iterator<Item = Secret> {
    let api_key = headers.get("x-api-key").and_then(|key| Secret::key(key.to_str().ok()?));
    api_key.into_iter().chain(bearer(headers))
}

/// Turns `/metrics/KEY` into `/metrics`. The Kubernetes endpoint picker can be given a path, but no header.
fn take_key_from_path(request: &mut Request) -> Option<Secret> {
    let key = Secret::key(&percent_decode_str(request.uri().path().strip_prefix("/metrics/")?).decode_utf8().ok()?)?;
    *request.uri_mut() = Uri::from_static("/metrics");
    Some(key)
}

fn is_open(request: &Request) -> bool {
    let path = request.uri().path();
    let is_under = |page: &&str| path.strip_prefix(page).is_some_and(|rest| rest.is_empty() || rest.starts_with('/'));
    [Method::GET, Method::HEAD].contains(request.method())
        && (PROBES.contains(&path) || STATIC_PAGES.iter().any(is_under))
}

fn unauthorized(headers: &HeaderMap, key: &str) -> Error {
    let cause = if given_keys(headers).next().is_some() { "the key is wrong" } else { "a key is needed" };
    Error::new(Kind::Unauthorized, format!("{cause}; send {key} as `Authorization: Bearer KEY`, or in `x-api-key`"))
}
