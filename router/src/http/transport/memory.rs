//! Opens a memory account for every request, and counts its answer until the last byte has left for the socket.

use std::sync::Arc;

use axum::body::{Body, Bytes, HttpBody, to_bytes};
use axum::extract::{Request, State};
use axum::http::{Extensions, Method};
use axum::middleware::Next;
use axum::response::Response;
use futures_util::{FutureExt, StreamExt};

use super::connections::HangUp;
use crate::error::Result;
use crate::fairness::{Charge, Memory, Party, memory_allowance};
use crate::http::failure::Api;
use crate::http::{App, access};

const MAX_BOUND: usize = 1 << 30;

pub fn default_bound() -> usize {
    memory_allowance().min(MAX_BOUND)
}

/// The account of a request that has passed `count`.
pub fn account(extensions: &Extensions) -> Memory {
    extensions.get().cloned().expect("`count` lies around all routes")
}

/// A request that is displaced gets a 429, or loses its connection if its answer has begun.
pub async fn count(State(app): State<Arc<App>>, mut request: Request, next: Next) -> Response {
    // Reads are a party of their own, so that `/metrics` answers while generations fill the bound.
    let party = Party::new(access::caller(request.extensions()).tenant, request.method() == Method::GET);
    let (memory, api) = (app.memory.account(party), Api::of(request.uri()));
    let hang_up = request.extensions().get::<HangUp>().cloned().unwrap_or_default();
    request.extensions_mut().insert(memory.clone());
    let answer = async {
        let (head, body) = next.run(request).await.into_parts();
        Ok(Response::from_parts(head, counted(body, memory.clone()).await?))
    };
    let answer = memory.notice().unless_given(answer).await;
    let response = match (answer, memory.notice().given().now_or_never().flatten()) {
        (Ok(response), None) => response,
        // The route has written the refusal itself.
        (Ok(response), Some(_)) if !response.status().is_success() => return response,
        (Err(error), _) | (_, Some(error)) => return api.respond(&error),
    };
    // A body is not polled while its client reads nothing, so it cannot end itself.
    let displaced = memory.notice().given();
    tokio::spawn(async move { displaced.await.map(|_| hang_up.now()) });
    response
}

async fn counted(body: Body, memory: Memory) -> Result<Body> {
    let count = move |chunk: Result<Bytes, axum::Error>| {
        let bytes = chunk.expect("the router's own bodies do not fail");
        memory.charge(bytes.len()).map(|charge| Bytes::from_owner(Counted { bytes, _charge: charge }))
    };
    if body.size_hint().exact().is_some() {
        return count(to_bytes(body, usize::MAX).await).map(Body::from);
    }
    Ok(Body::from_stream(body.into_data_stream().map(count)))
}

/// hyper drops it once the bytes are written, or the connection has ended.
struct Counted {
    bytes: Bytes,
    _charge: Charge,
}

impl AsRef<[u8]> for Counted {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}
