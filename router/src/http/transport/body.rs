//! Reads the bytes of a JSON body, within the limits on its size and on the time that it takes.

use std::time::Duration;

use axum::body::{Body, BodyDataStream, HttpBody};
use axum::http::{HeaderMap, header};
use futures_util::StreamExt;
use tokio::time::{Instant, timeout_at};

use crate::error::{Error, Kind, Result};
use crate::pipeline::backlog::Share;

const MAX_BYTES: usize = 16 << 20;
const DISCARD_TIME: Duration = Duration::from_secs(5);

pub async fn read(headers: &HeaderMap, body: Body, share: &mut Share, patience: Duration) -> Result<Vec<u8>> {
    let (announced, deadline) = (body.size_hint().lower(), Instant::now() + patience);
    let mut chunks = body.into_data_stream();
    if !is_json(headers) {
        discard(chunks);
        return Err(Error::new(Kind::WrongContentType, "the body must be JSON; send `Content-Type: application/json`"));
    }
    let mut bytes = Vec::new();
    while announced <= MAX_BYTES as u64 && bytes.len() <= MAX_BYTES {
        if let Err(error) = share.resize(bytes.len()) {
            discard(chunks);
            return Err(error);
        }
        let late = |_| Error::new(Kind::TimedOut, format!("the body took over {patience:?} to arrive; send it again"));
        match timeout_at(deadline, chunks.next()).await.map_err(late)? {
            Some(Ok(chunk)) => bytes.extend_from_slice(&chunk),
            Some(Err(error)) => return Err(Error::new(Kind::Malformed, format!("the body broke off: {error}"))),
            None => return Ok(bytes),
        }
    }
    discard(chunks);
    Err(Error::new(Kind::BodyTooLarge, format!("the body is over the limit of {} MiB; send less", MAX_BYTES >> 20)))
}

/// Closing a socket with unread data resets it, and a client that is still sending would never see our error.
pub fn discard(chunks: BodyDataStream) {
    let to_the_end = chunks.all(|chunk| std::future::ready(chunk.is_ok()));
    tokio::spawn(tokio::time::timeout(DISCARD_TIME, to_the_end));
}

fn is_json(headers: &HeaderMap) -> bool {
    let value = headers.get(header::CONTENT_TYPE).and_then(|value| value.to_str().ok()).unwrap_or("");
    let essence = value.split(';').next().unwrap_or("").trim().to_ascii_lowercase();
    essence == "application/json" || (essence.starts_with("application/") && essence.ends_with("+json"))
}
