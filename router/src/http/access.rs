//! Who may call what.

use std::sync::Arc;

use axum::extract::{Request, State};
use axum::http::{Extensions, HeaderMap, Method, header};
use axum::middleware::Next;
use axum::response::Response;

use super::failure::Api;
use super::transport::body;
use crate::caller::Caller;
use crate::error::{Error, Kind, Result};
use crate::http::App;
use crate::{Secret, Settings};

const PROBES: [&str; 6] = ["/", "/health", "/ping", "/live", "/startup", "/metrics"];
/// Each with all that is below it.
const STATIC_PAGES: [&str; 3] = ["/docs", "/api-doc", "/ui"];

/// Lies around all routes, so that a new one needs the key unless it is listed here.
pub async fn require_key(State(app): State<Arc<App>>, mut request: Request, next: Next) -> Response {
    let keys = &app.settings.keys;
    let caller = keys.identify(bearer(request.headers()).as_ref());
    request.extensions_mut().insert(caller);
    if keys.api.is_empty() || is_open(&request) || bearer(request.headers()).is_some_and(|key| keys.contains(&key)) {
        return next.run(request).await;
    }
    let error = unauthorized(request.headers(), "the server's `--api-key`");
    refuse(request, &error)
}

/// Who sent a request that has passed `require_key`. A handler may take `Extension<Caller>` instead.
pub fn caller(extensions: &Extensions) -> Caller {
    extensions.get().cloned().expect("`require_key` lies around all routes")
}

pub fn bearer(headers: &HeaderMap) -> Option<Secret> {
    let (scheme, token) = headers.get(header::AUTHORIZATION)?.to_str().ok()?.split_once(' ')?;
    scheme.eq_ignore_ascii_case("bearer").then(|| Secret::new(token.trim()))
}

pub fn is_admin(settings: &Settings, headers: &HeaderMap) -> bool {
    bearer(headers).is_some_and(|key| settings.keys.is_admin(&key))
}

/// For a request that has passed `require_key`.
pub fn check_may_update(settings: &Settings, headers: &HeaderMap) -> Result<()> {
    if !settings.allow_adapter_updates {
        let message = "adapters cannot be changed on this server; start it with `--allow-adapter-updates`";
        Err(Error::new(Kind::Forbidden, message))
    } else if settings.keys.admin.is_none() || is_admin(settings, headers) {
        Ok(())
    } else if bearer(headers).is_some_and(|key| settings.keys.contains(&key)) {
        Err(Error::new(Kind::Forbidden, "the API key does not allow changing adapters; send the `--admin-key`"))
    } else {
        Err(unauthorized(headers, "the server's `--admin-key`"))
    }
}

/// Answers a request whose body has not been read.
pub fn refuse(request: Request, error: &Error) -> Response {
    let response = Api::of(request.uri()).respond(error);
    body::discard(request.into_body().into_data_stream());
    response
}

fn is_open(request: &Request) -> bool {
    let path = request.uri().path();
    let is_under = |page: &&str| path.strip_prefix(page).is_some_and(|rest| rest.is_empty() || rest.starts_with('/'));
    [Method::GET, Method::HEAD].contains(request.method())
        && (PROBES.contains(&path) || STATIC_PAGES.iter().any(is_under))
}

fn unauthorized(headers: &HeaderMap, key: &str) -> Error {
    let cause = if bearer(headers).is_some() { "the key is wrong" } else { "a key is needed" };
    Error::new(Kind::Unauthorized, format!("{cause}; send {key} as `Authorization: Bearer KEY`"))
}
