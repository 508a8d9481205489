//! The playground: static files that call the public routes like any other client.

use std::sync::Arc;

use axum::http::header;
use axum::routing::{MethodRouter, get};

use super::schema::openapi::Routes;
use crate::http::App;

/// Nothing comes from elsewhere, and no string can become markup or code: with Trusted Types required and no policy
/// allowed, `innerHTML` throws.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; \
    base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'; \
    trusted-types 'none'";

const SCRIPT: &str = "text/javascript; charset=utf-8";
const FILES: [(&str, &str, &str); 8] = [
    ("style.css", "text/css; charset=utf-8", include_str!("style.css")),
    ("icon.svg", "image/svg+xml", include_str!("icon.svg")),
    ("main.js", SCRIPT, include_str!("main.js")),
    ("api.js", SCRIPT, include_str!("api.js")),
    ("adapters.js", SCRIPT, include_str!("adapters.js")),
    ("column.js", SCRIPT, include_str!("column.js")),
    ("pool.js", SCRIPT, include_str!("pool.js")),
    ("page.js", SCRIPT, include_str!("page.js")),
];

pub fn routes(routes: &mut Routes) {
    routes.add_undescribed("/ui", file("text/html; charset=utf-8", include_str!("index.html")));
    // Links are relative, to work under a proxy's prefix. From `/ui/`, a browser resolves them one level deeper.
    for folder in ["/ui", "/ui/ui"] {
        for (name, content_type, text) in FILES {
            routes.add_undescribed(&format!("{folder}/{name}"), file(content_type, text));
        }
    }
}

fn file(content_type: &'static str, text: &'static str) -> MethodRouter<Arc<App>> {
    let headers = [
        (header::CONTENT_TYPE, content_type),
        (header::CONTENT_SECURITY_POLICY, POLICY),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (header::CACHE_CONTROL, "no-cache"),
    ];
    get(async move || (headers, text))
}
