//! Which web pages may call the server.

use std::str::FromStr;

use axum::http::{HeaderName, HeaderValue, Method};
use tower_http::cors::{AllowHeaders, AllowMethods, AllowOrigin, Any, CorsLayer, ExposeHeaders};

/// What the `--cors-*` flags say. An empty list means its default, and `*` in one means anything.
#[derive(Default)]
pub struct CorsFlags {
    pub origins: Vec<String>,
    pub methods: Vec<String>,
    pub headers: Vec<String>,
    pub exposed_headers: Vec<String>,
    pub credentials: bool,
}

/// The default allows no page.
#[derive(Clone, Debug, Default)]
pub struct Cors(Option<Allowed>);

#[derive(Clone, Debug)]
struct Allowed {
    /// `None` is any.
    origins: Option<Vec<HeaderValue>>,
    layer: CorsLayer,
}

impl Cors {
    pub fn new(flags: &CorsFlags) -> Result<Self, String> {
        let origins = flags.list("allow-origin", &flags.origins, &[], "https://app.example.com", origin)?;
        if flags.credentials && flags.origins.is_empty() {
            return Err("`--cors-allow-credentials` needs origins; list each one in `--cors-allow-origin`".to_owned());
        }
        let methods = flags.list("allow-method", &flags.methods, &["GET", "POST"], "PUT", method)?;
        // Without `authorization`, no page could send a key.
        let defaults = ["content-type", "authorization", "x-api-key"];
        let headers = flags.list("allow-header", &flags.headers, &defaults, "x-request-id", header)?;
        let exposed = flags.list("expose-header", &flags.exposed_headers, &[], "x-adapter-version", header)?;
        let layer = CorsLayer::new()
            .allow_origin(origins.clone().map_or(Any.into(), AllowOrigin::list))
            .allow_methods(methods.map_or(Any.into(), AllowMethods::list))
            // To a browser, `*` leaves out `authorization`.
            .allow_headers(headers.map_or_else(AllowHeaders::mirror_request, Into::into))
            .expose_headers(exposed.map_or(Any.into(), ExposeHeaders::list))
            .allow_credentials(flags.credentials);
        Ok(Self((!flags.origins.is_empty()).then_some(Allowed { origins, layer })))
    }

    pub(crate) fn allows(&self, origin: &HeaderValue) -> bool {
        self.0.as_ref().is_some_and(|allowed| allowed.origins.as_ref().is_none_or(|origins| origins.contains(origin)))
    }

    pub(crate) fn layer(&self) -> Option<CorsLayer> {
        self.0.as_ref().map(|allowed| allowed.layer.clone())
    }
}

impl CorsFlags {
    /// `None` is anything.
    fn list<T>(
        &self,
        flag: &str,
        given: &[String],
        default: &[&str],
        example: &str,
        parse: fn(&str) -> Option<T>,
    ) -> Result<Option<Vec<T>>, String> {
        let values = if given.is_empty() { default.to_vec() } else { given.iter().map(|it| it.trim()).collect() };
        if !values.contains(&"*") {
            let invalid = |value| format!("`--cors-{flag}` cannot be `{value}`; write one such as {example}, or *");
            let parsed = values.into_iter().map(|value| parse(value).ok_or_else(|| invalid(value)));
            return parsed.collect::<Result<_, _>>().map(Some);
        }
        if self.credentials {
            return Err(format!(
                "browsers refuse `--cors-allow-credentials` while `--cors-{flag}` is *; list each one, such as {example}"
            ));
        }
        Ok(None)
    }
}

/// As a browser writes it, or it would never match: in lower case, with no path and no default port.
fn origin(text: &str) -> Option<HeaderValue> {
    let text = text.trim_end_matches('/').to_ascii_lowercase();
    let (scheme, host) = text.split_once("://")?;
    let default_port = [("http", ":80"), ("https", ":443")].into_iter().find(|&(known, _)| known == scheme);
    let host = default_port.and_then(|(_, port)| host.strip_suffix(port)).unwrap_or(host);
    let is_host = !host.is_empty() && host.bytes().all(|byte| byte.is_ascii_graphic() && !b"/*".contains(&byte));
    is_host.then(|| format!("{scheme}://{host}").parse().ok())?
}

fn method(text: &str) -> Option<Method> {
    Method::from_str(&text.to_ascii_uppercase()).ok()
}

fn header(text: &str) -> Option<HeaderName> {
    HeaderName::from_str(text).ok()
}
