//! How each API shows an error.

use axum::Json;
use axum::http::{HeaderValue, StatusCode, Uri, header};
use axum::response::{IntoResponse, Response};
use schemars::JsonSchema;
use serde::Serialize;
use serde_json::{Value, json};

use crate::error::{Error, Kind};

const RETRY_SECONDS: u16 = 1;
/// Those outside `/v1` whose errors have OpenAI's form.
const VLLM_ROUTES: [&str; 9] = [
    "/detokenize",
    "/inference/v1/generate",
    "/is_paused",
    "/load_lora_adapter",
    "/pause",
    "/reset_prefix_cache",
    "/resume",
    "/server_info",
    "/version",
];

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Api {
    Native,
    OpenAi,
    Anthropic,
}

impl Api {
    pub fn of(uri: &Uri) -> Self {
        Self::of_path(uri.path())
    }

    pub fn of_path(path: &str) -> Self {
        match path {
            _ if path.starts_with("/v1/messages") => Self::Anthropic,
            _ if path.starts_with("/v1/") || VLLM_ROUTES.contains(&path) => Self::OpenAi,
            _ => Self::Native,
        }
    }

    pub fn respond(self, error: &Error) -> Response {
        let mut response = (self.status(error.kind), Json(self.body(error))).into_response();
        if error.may_pass || matches!(error.kind, Kind::Overloaded | Kind::Unavailable) {
            response.headers_mut().insert(header::RETRY_AFTER, RETRY_SECONDS.into());
        }
        if error.kind == Kind::Unauthorized {
            response.headers_mut().insert(header::WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"));
        }
        response
    }

    /// Also the last event of a stream that fails.
    pub fn body(self, error: &Error) -> Value {
        match self {
            Self::Native => json!(NativeError { error: &error.message, error_type: native_type(error.kind) }),
            Self::OpenAi => {
                let status = self.status(error.kind);
                let (message, r#type) = (&error.message, openai_type(status));
                json!(OpenAiError { error: Cause { message, r#type, param: (), code: status.as_u16() } })
            }
            Self::Anthropic => {
                let details =
                    (error.kind == Kind::NeedsState).then(|| json!({"error_code": "thread_unsupported_request"}));
                let cause = AnthropicCause {
                    r#type: anthropic_type(self.status(error.kind)),
                    message: &error.message,
                    details,
                };
                json!(AnthropicError { r#type: "error", error: cause })
            }
        }
    }

    fn status(self, kind: Kind) -> StatusCode {
        match (kind, self) {
            (_, Self::Anthropic) => Self::OpenAi.status(kind),
            (Kind::Malformed | Kind::NeedsState, _) | (Kind::Invalid, Self::OpenAi) => StatusCode::BAD_REQUEST,
            (Kind::Unauthorized, _) => StatusCode::UNAUTHORIZED,
            (Kind::AdapterDenied | Kind::Forbidden, _) => StatusCode::FORBIDDEN,
            (Kind::NoRoute | Kind::NoSuchName, _) | (Kind::AdapterNotFound, Self::OpenAi) => StatusCode::NOT_FOUND,
            (Kind::WrongMethod, _) => StatusCode::METHOD_NOT_ALLOWED,
            (Kind::TimedOut, _) => StatusCode::REQUEST_TIMEOUT,
            (Kind::BodyTooLarge, _) => StatusCode::PAYLOAD_TOO_LARGE,
            (Kind::WrongContentType, _) => StatusCode::UNSUPPORTED_MEDIA_TYPE,
            (Kind::Invalid, Self::Native) => StatusCode::UNPROCESSABLE_ENTITY,
            (Kind::ShardFailed, Self::OpenAi) | (Kind::StorageFailed, _) => StatusCode::INTERNAL_SERVER_ERROR,
            (Kind::StorageFull, _) => StatusCode::INSUFFICIENT_STORAGE,
            (Kind::AdapterNotFound | Kind::AdapterFailed | Kind::ShardFailed, _) => StatusCode::FAILED_DEPENDENCY,
            (Kind::Overloaded, _) => StatusCode::TOO_MANY_REQUESTS,
            (Kind::Unavailable, _) => StatusCode::SERVICE_UNAVAILABLE,
        }
    }
}

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "Error")]
pub struct NativeError<'a> {
    error: &'a str,
    error_type: &'static str,
}

#[derive(Serialize, JsonSchema)]
pub struct OpenAiError<'a> {
    error: Cause<'a>,
}

#[derive(Serialize, JsonSchema)]
#[schemars(inline)]
struct Cause<'a> {
    message: &'a str,
    r#type: &'static str,
    param: (),
    /// The HTTP status.
    code: u16,
}

#[derive(Serialize, JsonSchema)]
pub struct AnthropicError<'a> {
    r#type: &'static str,
    error: AnthropicCause<'a>,
}

#[derive(Serialize, JsonSchema)]
#[schemars(inline)]
struct AnthropicCause<'a> {
    r#type: &'static str,
    message: &'a str,
    /// For a `thread`. On this code, Anthropic's tool runner sends the whole conversation instead.
    #[serde(skip_serializing_if = "Option::is_none")]
    details: Option<Value>,
}

/// For handlers of native routes.
impl IntoResponse for Error {
    fn into_response(self) -> Response {
        Api::Native.respond(&self)
    }
}

/// LoRAX's client picks its exception by this word.
fn native_type(kind: Kind) -> &'static str {
    match kind {
        Kind::Malformed | Kind::BodyTooLarge | Kind::TimedOut | Kind::WrongContentType | Kind::Invalid => "validation",
        Kind::NeedsState => "validation",
        Kind::Unauthorized => "unauthorized",
        Kind::Forbidden => "forbidden",
        Kind::StorageFailed | Kind::StorageFull => "storage",
        Kind::NoRoute | Kind::NoSuchName => "not_found",
        Kind::WrongMethod => "method_not_allowed",
        Kind::AdapterDenied | Kind::AdapterNotFound | Kind::AdapterFailed | Kind::ShardFailed => "generation",
        Kind::Overloaded => "overloaded",
        Kind::Unavailable => "healthcheck",
    }
}

fn openai_type(status: StatusCode) -> &'static str {
    match status {
        StatusCode::UNAUTHORIZED => "authentication_error",
        StatusCode::FORBIDDEN => "permission_error",
        StatusCode::NOT_FOUND => "not_found_error",
        StatusCode::TOO_MANY_REQUESTS => "rate_limit_error",
        _ if status.is_server_error() => "server_error",
        _ => "invalid_request_error",
    }
}

fn anthropic_type(status: StatusCode) -> &'static str {
    match status {
        StatusCode::PAYLOAD_TOO_LARGE => "request_too_large",
        StatusCode::SERVICE_UNAVAILABLE => "overloaded_error",
        _ if status.is_server_error() => "api_error",
        _ => openai_type(status),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Clients choose their exceptions and their retries by these, so none may change.
    #[test]
    fn each_kind_keeps_its_status_and_its_word() {
        let invalid = "invalid_request_error";
        for (kind, native, openai) in [
            (Kind::Malformed, (400, "validation"), (400, invalid)),
            (Kind::BodyTooLarge, (413, "validation"), (413, invalid)),
            (Kind::TimedOut, (408, "validation"), (408, invalid)),
            (Kind::WrongContentType, (415, "validation"), (415, invalid)),
            (Kind::NoRoute, (404, "not_found"), (404, "not_found_error")),
            (Kind::WrongMethod, (405, "method_not_allowed"), (405, invalid)),
            (Kind::Invalid, (422, "validation"), (400, invalid)),
            (Kind::Unauthorized, (401, "unauthorized"), (401, "authentication_error")),
            (Kind::Forbidden, (403, "forbidden"), (403, "permission_error")),
            (Kind::NoSuchName, (404, "not_found"), (404, "not_found_error")),
            (Kind::StorageFailed, (500, "storage"), (500, "server_error")),
            (Kind::StorageFull, (507, "storage"), (507, "server_error")),
            (Kind::AdapterDenied, (403, "generation"), (403, "permission_error")),
            (Kind::AdapterNotFound, (424, "generation"), (404, "not_found_error")),
            (Kind::AdapterFailed, (424, "generation"), (424, invalid)),
            (Kind::Overloaded, (429, "overloaded"), (429, "rate_limit_error")),
            (Kind::Unavailable, (503, "healthcheck"), (503, "server_error")),
            (Kind::ShardFailed, (424, "generation"), (500, "server_error")),
        ] {
            let error = Error::new(kind, "why");
            let shown = |api: Api| (api.respond(&error).status().as_u16(), api.body(&error));
            assert_eq!(shown(Api::Native), (native.0, json!({"error": "why", "error_type": native.1})), "{kind:?}");
            let cause = json!({"message": "why", "type": openai.1, "param": null, "code": openai.0});
            assert_eq!(shown(Api::OpenAi), (openai.0, json!({"error": cause})), "{kind:?}");
        }
    }

    #[test]
    fn an_adapters_fault_that_may_pass_differs_only_by_saying_when_to_retry() {
        let (lasting, passing) = (Error::new(Kind::AdapterFailed, "why"), Error::adapter_out_of_reach("why"));
        for api in [Api::Native, Api::OpenAi, Api::Anthropic] {
            let head = |error| {
                let response = api.respond(error);
                (response.status().as_u16(), response.headers().get(header::RETRY_AFTER).cloned())
            };
            assert_eq!([head(&lasting), head(&passing)], [(424, None), (424, Some(1.into()))]);
            assert_eq!(api.body(&passing), api.body(&lasting));
        }
    }
}
