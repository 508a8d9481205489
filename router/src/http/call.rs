//! What every route that runs the model does around its own work: accept, parse, stream, and count the outcome.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Instant;

use axum::extract::Request;
use axum::http::{HeaderMap, Uri};
use axum::response::sse::{Event, KeepAlive, Sse};
use axum::response::{IntoResponse, Response};
use futures_util::stream::{self, BoxStream, StreamExt};
use serde::Serialize;
use serde_json::Value;

use super::access::{self, bearer};
use super::app_state::{App, InFlight};
use super::failure::Api;
use super::schema::fields::{Fields, looks_like_adapter};
use super::transport::{body, json, memory};
use crate::caller::Caller;
use crate::error::{Error, Quoted, Result};
use crate::fairness::{Memory, Party};
use crate::observe::metrics::Outcome;
use crate::observe::{REQUEST_ID, Tracker};
use crate::pipeline::Service;
use crate::pipeline::adapter_series::asked_label;
use crate::pipeline::backlog::Share;
use crate::pipeline::request_log::RequestLog;
use crate::{Secret, blocking};

/// Parsing this much takes a few hundred microseconds; anything longer goes to a worker.
const INLINE_BODY_BYTES: usize = 64 << 10;
/// And so does writing this many tokens with their logprobs.
const INLINE_ENTRIES: usize = 512;

/// What a route has besides its body.
pub struct Call {
    pub service: Arc<Service>,
    pub caller: Caller,
    pub bearer: Option<Secret>,
    pub arrived: Instant,
    /// To be dropped or told once the request goes to the scheduler.
    pub share: Share,
    /// For whatever else grows with the request or its answer.
    pub memory: Memory,
    /// `None` on a route that does not run the model.
    pub log: Option<Arc<RequestLog>>,
}

pub enum Answer {
    Whole(Response),
    /// An error ends the stream.
    Events(HeaderMap, BoxStream<'static, Result<Event>>),
}

/// The tracker is dropped first, so that a drain waits for the call's log line and trace.
struct OpenCall {
    tracker: Tracker,
    in_flight: Option<InFlight>,
}

pub async fn serve<Parsed: Send + 'static, Answering: Future<Output = Result<Answer>>>(
    app: Arc<App>,
    request: Request,
    parse: fn(Fields) -> Result<Parsed>,
    answer: impl FnOnce(Call, Parsed) -> Answering,
) -> Response {
    let api = Api::of(request.uri());
    serve_as(move || api, app, request, parse, answer).await
}

/// For a route whose body says which API's errors it gets. `api` is asked once the answer has begun or failed.
pub async fn serve_as<Parsed: Send + 'static, Answering: Future<Output = Result<Answer>>>(
    api: impl FnOnce() -> Api,
    app: Arc<App>,
    mut request: Request,
    parse: fn(Fields) -> Result<Parsed>,
    answer: impl FnOnce(Call, Parsed) -> Answering,
) -> Response {
    let tracker = Tracker::begin(
        app.metrics.clone(),
        app.exporter.clone(),
        access::caller(request.extensions()),
        request.uri().path(),
        request.headers(),
    );
    let id = [(REQUEST_ID, tracker.id())];
    request.extensions_mut().insert(tracker.log.clone());
    let mut open = OpenCall { tracker, in_flight: None };
    let memory = memory::account(request.extensions());
    let answered = async {
        let (call, in_flight, parsed) = receive(&app, request, parse).await?;
        open.in_flight = Some(in_flight);
        match answer(call, parsed).await? {
            // The status waits for the first event, so that a request that never starts gets a real one.
            Answer::Events(headers, mut events) => {
                let first = events.next().await.transpose()?;
                Ok(Answer::Events(headers, stream::iter(first.map(Ok)).chain(events).boxed()))
            }
            whole => Ok(whole),
        }
    };
    match memory.notice().unless_given(answered).await {
        Ok(Answer::Whole(response)) => {
            open.tracker.outcome = Outcome::Success;
            (id, response).into_response()
        }
        Ok(Answer::Events(headers, events)) => (id, headers, event_stream(api(), events, open)).into_response(),
        Err(error) => {
            open.tracker.fail(&error);
            (id, api().respond(&error)).into_response()
        }
    }
}

/// Reads, accepts and parses a request with a JSON body.
pub async fn receive<Parsed: Send + 'static>(
    app: &App,
    request: Request,
    parse: fn(Fields) -> Result<Parsed>,
) -> Result<(Call, InFlight, Parsed)> {
    let arrived = Instant::now();
    let (head, body) = request.into_parts();
    let caller = access::caller(&head.extensions);
    let memory = memory::account(&head.extensions);
    let mut share = app.backlog.share(caller.tenant, &memory);
    let bytes = body::read(&head.headers, body, &mut share, app.settings.client_timeout).await?;
    let (service, in_flight) = app.accept(&caller)?;
    refuse_adapter_in_query(&head.uri)?;
    share.take_place()?;

    let size = bytes.len();
    let (bearer, log) = (bearer(&head.headers), head.extensions.get::<Arc<RequestLog>>().cloned());
    let (noting, has_token) = (log.clone(), bearer.as_ref().is_some_and(|it| it.expose().starts_with("hf_")));
    let work = move || {
        let (tree, tree_bytes) = json::parse(&bytes)?;
        if let Some((log, adapter)) = noting.zip(asked_adapter(&tree, has_token)) {
            log.asked.get_or_init(|| adapter.to_owned());
        }
        share.resize(size + tree_bytes)?;
        Ok::<_, Error>((parse(Fields::of_body(tree)?)?, share))
    };
    let party = Party::new(caller.tenant, "parse");
    let (parsed, share) = if size <= INLINE_BODY_BYTES { work() } else { app.workers.run(party, size, work).await }?;
    Ok((Call { service, caller, bearer, arrived, share, memory, log }, in_flight, parsed))
}

/// Read before the body is parsed, so that the log can name the adapter of a request that is refused.
fn asked_adapter(body: &Value, has_token: bool) -> Option<&str> {
    let fields = body.get("parameters").unwrap_or(body);
    let name = fields["adapter_id"].as_str().or(body["model"].as_str())?;
    Some(asked_label(name, has_token || fields["api_token"].is_string() || body["api_token"].is_string()))
}

/// Does the work of writing an answer with this many tokens and alternatives, where it holds up no other.
pub async fn write<T: Send + 'static>(entries: usize, work: impl FnOnce() -> T + Send + 'static) -> T {
    if entries <= INLINE_ENTRIES { work() } else { blocking::run(work).await }
}

pub fn event(data: &impl Serialize) -> Event {
    Event::default().json_data(data).expect("events are plain data")
}

fn event_stream(api: Api, events: BoxStream<'static, Result<Event>>, open: OpenCall) -> impl IntoResponse {
    let events = stream::unfold(Some((events, open)), move |state| async move {
        let (mut events, mut open) = state?;
        match events.next().await {
            Some(Ok(event)) => Some((event, Some((events, open)))),
            Some(Err(error)) => {
                open.tracker.fail(&error);
                let data = event(&api.body(&error));
                Some((if api == Api::Anthropic { data.event("error") } else { data }, None))
            }
            None => {
                open.tracker.outcome = Outcome::Success;
                None
            }
        }
    });
    ([("x-accel-buffering", "no")], Sse::new(events.map(Ok::<_, Infallible>)).keep_alive(KeepAlive::new()))
}

/// The query string is not read, so such a request would be answered by the base model.
fn refuse_adapter_in_query(uri: &Uri) -> Result<()> {
    let mut names = uri.query().unwrap_or("").split('&').filter_map(|pair| pair.split('=').next());
    match names.find(|name| looks_like_adapter(name)) {
        Some(name) => Err(Error::invalid(format!("{} is in the URL; name the adapter in the body", Quoted(name)))),
        None => Ok(()),
    }
}
