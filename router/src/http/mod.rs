//! The routes. Each API has a module; the rest is what they share.

mod access;
mod adapters;
mod anthropic;
mod app_state;
mod call;
mod choices;
mod cross_site;
mod failure;
mod headers;
mod info;
mod native;
mod openai;
mod playground;
mod pooling;
mod schema;
mod status;
mod tokens;
mod training;
mod transport;

use std::sync::Arc;

use axum::Router;
use axum::extract::Request;
use axum::http::{Method, Uri};
use axum::middleware::{from_fn_with_state, map_request};
use axum::response::Response;

pub use self::app_state::App;
use self::failure::Api;
use self::schema::openapi::Routes;
use self::transport::memory;
pub use self::transport::serve;
use crate::error::{Error, Kind, Quoted};

pub fn routes(app: Arc<App>) -> Router {
    let mut routes = Routes::new();
    native::routes(&mut routes);
    openai::routes(&mut routes);
    anthropic::routes(&mut routes);
    pooling::routes(&mut routes);
    tokens::routes(&mut routes);
    adapters::routes(&mut routes);
    training::routes(&mut routes);
    status::routes(&mut routes);
    playground::routes(&mut routes);
    let (key, cors) = (from_fn_with_state(app.clone(), access::require_key), app.settings.cors.layer());
    let memory = from_fn_with_state(app.clone(), memory::count);
    let routes = routes.into_router().fallback(no_route).method_not_allowed_fallback(wrong_method).with_state(app);
    // A router's own layers run after its routing, so the path is tidied by one around it. The last layer
    // is the outermost: a browser's preflight request brings no key.
    let routes = Router::new().fallback_service(routes).layer(memory).layer(key).layer(map_request(tidy_path));
    match cors {
        Some(cors) => routes.layer(cors),
        None => routes,
    }
}

/// A base URL that ends in a slash, joined to a route, gives `//generate`.
async fn tidy_path(mut request: Request) -> Request {
    let uri = request.uri();
    if uri.path().contains("//") || (uri.path().len() > 1 && uri.path().ends_with('/')) {
        let segments: Vec<_> = uri.path().split('/').filter(|segment| !segment.is_empty()).collect();
        let query = uri.query().map(|query| format!("?{query}")).unwrap_or_default();
        if let Ok(uri) = format!("/{}{query}", segments.join("/")).parse() {
            *request.uri_mut() = uri;
        }
    }
    request
}

async fn no_route(uri: Uri) -> Response {
    let message = format!("this server has no route {}; `/docs` lists its routes", Quoted(uri.path()));
    Api::of(&uri).respond(&Error::new(Kind::NoRoute, message))
}

async fn wrong_method(method: Method, uri: Uri) -> Response {
    let (path, method) = (Quoted(uri.path()), Quoted(method.as_str()));
    let message = format!("{path} does not take {method}; the `Allow` header lists what it takes");
    Api::of(&uri).respond(&Error::new(Kind::WrongMethod, message))
}
