//! The table of routes, which is also the OpenAPI document, and the page that shows it.
//!
//! Nothing in the document is written a second time. A route is described by the call that adds it, a body by its
//! parser (`notes`), and an answer by the type that is serialised.

mod notes;
mod operation;

use std::sync::Arc;

use axum::Router;
use axum::body::Bytes;
use axum::handler::Handler;
use axum::http::{Method, header};
use axum::routing::{MethodRouter, get, on};
use schemars::SchemaGenerator;
use schemars::generate::SchemaSettings;
use serde_json::{Value, json};

pub use self::notes::{Notes, schema_of};
pub use self::operation::Operation;
use crate::http::App;
use crate::http::failure::Api;

/// Path, type and content.
const PAGE: [(&str, &str, &[u8]); 3] = [
    ("/docs", "text/html; charset=utf-8", include_bytes!("docs.html")),
    (
        "/docs/ui.js",
        "text/javascript; charset=utf-8",
        include_bytes!(concat!(env!("OUT_DIR"), "/swagger-ui-bundle.js")),
    ),
    ("/docs/ui.css", "text/css; charset=utf-8", include_bytes!(concat!(env!("OUT_DIR"), "/swagger-ui.css"))),
];

pub struct Routes {
    router: Router<Arc<App>>,
    paths: Value,
    schemas: SchemaGenerator,
}

impl Routes {
    pub fn new() -> Self {
        let settings = SchemaSettings::draft2020_12().for_serialize();
        let settings = settings.with(|settings| settings.definitions_path = "/components/schemas".into());
        Self { router: Router::new(), paths: json!({}), schemas: settings.into_generator() }
    }

    pub fn add<T: 'static>(
        &mut self,
        method: Method,
        path: &str,
        handler: impl Handler<T, Arc<App>>,
        about: Operation,
    ) {
        // `{*name}` is a parameter that may hold slashes.
        self.paths[path.replace("{*", "{")][method.as_str().to_lowercase()] =
            about.write(Api::of_path(path), &mut self.schemas);
        self.add_undescribed(path, on(method.try_into().expect("a standard method"), handler));
    }

    /// For what is no part of the API, such as a page.
    pub fn add_undescribed(&mut self, path: &str, methods: MethodRouter<Arc<App>>) {
        self.router = std::mem::take(&mut self.router).route(path, methods);
    }

    pub fn into_router(mut self) -> Router<Arc<App>> {
        let document = ("/api-doc/openapi.json", "application/json", Bytes::from(self.document().to_string()));
        let page = PAGE.map(|(path, kind, content)| (path, kind, Bytes::from_static(content)));
        for (path, kind, content) in page.into_iter().chain([document]) {
            self.add_undescribed(path, get(([(header::CONTENT_TYPE, kind)], content)));
        }
        self.router
    }

    fn document(&mut self) -> Value {
        json!({
            "openapi": "3.1.0",
            "info": {
                "title": "lorax-server",
                "version": env!("CARGO_PKG_VERSION"),
                "description": "One base model and any number of LoRA adapters, through LoRAX's API and OpenAI's. \
                                In a request, a null is the same as leaving the field out, unless its description \
                                says otherwise.",
            },
            "paths": self.paths.take(),
            "components": {
                "schemas": self.schemas.take_definitions(true),
                "securitySchemes": {
                    "key": {"type": "http", "scheme": "bearer", "description": "Your key, if the server has keys."},
                    "key_header": {"type": "apiKey", "in": "header", "name": "x-api-key", "description": "The same key."},
                },
            },
            "security": [{}, {"key": []}, {"key_header": []}],
        })
    }
}
