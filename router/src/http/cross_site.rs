//! Keeps web pages from using a visitor's browser to reach a server that asks for no key.

use std::net::IpAddr;

use axum::extract::Request;
use axum::http::uri::Authority;
use axum::http::{HeaderValue, Method, header};

use crate::Settings;
use crate::error::{Error, Kind, Quoted, Result};

/// For a request that has no valid key.
pub fn check(settings: &Settings, request: &Request) -> Result<()> {
    check_host(settings, request)?;
    check_origin(settings, request)
}

/// In DNS rebinding, a page points its own name at this machine, and the browser then sees one origin.
fn check_host(settings: &Settings, request: &Request) -> Result<()> {
    let (Some(allowed), Some(host)) = (&settings.allowed_hosts, request.headers().get(header::HOST)) else {
        return Ok(());
    };
    let is_allowed = Authority::try_from(host.as_bytes()).is_ok_and(|authority| {
        let name = authority.host().trim_end_matches('.').to_ascii_lowercase();
        let is_address = name.trim_matches(['[', ']']).parse::<IpAddr>().is_ok();
        is_address || name == "localhost" || name.ends_with(".localhost") || allowed.contains(&name)
    });
    if is_allowed {
        return Ok(());
    }
    Err(forbidden("the request is for the host", host, "if that name is this server's, add it with `--allowed-host`"))
}

/// Without CORS headers a page cannot read the answer, but a browser still sends some POSTs without asking first.
fn check_origin(settings: &Settings, request: &Request) -> Result<()> {
    let headers = request.headers();
    let Some(origin) = headers.get(header::ORIGIN) else { return Ok(()) };
    let is_own = match headers.get("sec-fetch-site") {
        // The browser's word holds behind a proxy that rewrites `Host`. Browsers give it over HTTPS and on localhost.
        Some(site) => site == "same-origin",
        None => {
            let authority = origin.to_str().ok().and_then(|origin| origin.split_once("://"));
            authority.zip(headers.get(header::HOST)).is_some_and(|((_, authority), host)| host == authority)
        }
    };
    if is_own || settings.cors.allows(origin) || [Method::GET, Method::HEAD].contains(request.method()) {
        return Ok(());
    }
    Err(forbidden("the request comes from a page of", origin, "to allow that, add it with `--cors-allow-origin`"))
}

fn forbidden(cause: &str, value: &HeaderValue, remedy: &str) -> Error {
    Error::new(Kind::Forbidden, format!("{cause} {}; {remedy}", Quoted(&String::from_utf8_lossy(value.as_bytes()))))
}
