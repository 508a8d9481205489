//! Why a request failed. Each API maps the kind to its own status and body.

use std::fmt;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// The body is not JSON.
    Malformed,
    BodyTooLarge,
    /// The body stopped coming.
    TimedOut,
    WrongContentType,
    NoRoute,
    WrongMethod,
    /// The request is understood, and cannot be served as written.
    Invalid,
    /// The request wants the server to remember its conversation, and the server stores none.
    NeedsState,
    /// The key is missing or wrong.
    Unauthorized,
    Forbidden,
    /// There is nothing of that name to delete or describe.
    NoSuchName,
    /// The state directory cannot be used, or has no room.
    StorageFailed,
    StorageFull,
    AdapterDenied,
    AdapterNotFound,
    AdapterFailed,
    Overloaded,
    /// The server is starting or stopping.
    Unavailable,
    /// The shard failed while it had the request.
    ShardFailed,
}

/// The message gives the cause, then the remedy.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    pub kind: Kind,
    pub message: String,
    /// Its kind is usually final, but this time the same request may succeed later.
    pub may_pass: bool,
}

pub type Result<T, E = Error> = std::result::Result<T, E>;

impl Error {
    pub fn new(kind: Kind, message: impl Into<String>) -> Self {
        Self { kind, message: message.into(), may_pass: false }
    }

    /// The loader or the adapter's source gave no verdict on the adapter.
    pub fn adapter_out_of_reach(message: impl Into<String>) -> Self {
        Self { may_pass: true, ..Self::new(Kind::AdapterFailed, message) }
    }

    pub fn invalid(message: impl Into<String>) -> Self {
        Self::new(Kind::Invalid, message)
    }
}

/// A user's text inside a message: in backticks, and short however long it was.
pub struct Quoted<'a>(pub &'a str);

impl fmt::Display for Quoted<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0.char_indices().nth(200) {
            Some((end, _)) => write!(f, "`{}…`", &self.0[..end]),
            None => write!(f, "`{}`", self.0),
        }
    }
}
