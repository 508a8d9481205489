//! Runs a call's samples side by side, a bounded number at a time, and sorts them by logprob.

use std::sync::Arc;
use std::time::Duration;

use futures_util::stream::{self, BoxStream, SelectAll, StreamExt, TryStreamExt};

use crate::error::{Error, Kind, Result};
use crate::pipeline::Service;
use crate::pipeline::generation::{Generation, Token};
use crate::pipeline::prefill::{Prefilled, prefill};
use crate::pipeline::request::Request;

/// The most samples of one prompt.
pub const MAX_N: u32 = 128;
/// One call takes at most a quarter of `--max-concurrent-requests`.
const SHARE: usize = 4;
const WAIT_FOR_ROOM: Duration = Duration::from_millis(100);

/// Tokens with the index of their choice.
pub type Tokens = BoxStream<'static, Result<(usize, Token)>>;

/// Prompts that were only read, with the index of their choice.
pub type Scores = BoxStream<'static, Result<(usize, Arc<Prefilled>)>>;

/// How many of its requests one call may have in the scheduler.
pub fn window(service: &Service) -> usize {
    (service.settings.max_concurrent_requests / SHARE).max(1)
}

pub fn generate(service: Arc<Service>, requests: impl Iterator<Item = Request> + Send + 'static) -> Tokens {
    let window = window(&service);
    let mut waiting = requests.enumerate();
    let mut running = SelectAll::new();
    let mut unfinished = 0;
    stream::poll_fn(move |context| {
        for (index, request) in waiting.by_ref().take(window - unfinished) {
            running.push(choice(service.clone(), index, request));
            unfinished += 1;
        }
        let polled = running.poll_next_unpin(context);
        polled.map_ok(|(index, token): (usize, Token)| {
            unfinished -= usize::from(token.finish.is_some());
            (index, token)
        })
    })
    .boxed()
}

/// Each request runs once, and is the result of `n` choices.
pub fn score(service: Arc<Service>, requests: impl Iterator<Item = Request> + Send + 'static, n: usize) -> Scores {
    let window = window(&service);
    let start = move |(index, request)| {
        let service = service.clone();
        async move { prefill_in_turn(&service, index, request).await.map(|read| (index, Arc::new(read))) }
    };
    let repeat = move |(index, read): (usize, Arc<Prefilled>)| {
        stream::iter(index * n..(index + 1) * n).map(move |choice| Ok((choice, read.clone())))
    };
    stream::iter(requests.enumerate()).map(start).buffer_unordered(window).map_ok(repeat).try_flatten().boxed()
}

/// At `--max-concurrent-requests`, only a call's first prompt or choice fails it with a 429.
fn waits_for_room(error: &Error, index: usize) -> bool {
    error.kind == Kind::Overloaded && index > 0
}

pub async fn prefill_in_turn(service: &Service, index: usize, request: Request) -> Result<Prefilled> {
    loop {
        match prefill(service, request.clone()).await {
            Err(error) if waits_for_room(&error, index) => tokio::time::sleep(WAIT_FOR_ROOM).await,
            outcome => return outcome,
        }
    }
}

/// Each sample with its number, the highest mean logprob first.
pub fn best_first(samples: Vec<Vec<Token>>) -> Vec<(usize, Vec<Token>)> {
    let mean =
        |tokens: &[Token]| tokens.iter().map(|token| f64::from(token.logprob)).sum::<f64>() / tokens.len() as f64;
    let mut sorted: Vec<_> = samples.into_iter().enumerate().map(|sample| (mean(&sample.1), sample)).collect();
    sorted.sort_by(|(one, _), (other, _)| other.total_cmp(one));
    sorted.into_iter().map(|(_, sample)| sample).collect()
}

fn choice(service: Arc<Service>, index: usize, request: Request) -> Tokens {
    let start = move || Generation::start(service.clone(), request.clone()).into_stream().boxed();
    let mut tokens = start();
    let queued = async move {
        loop {
            match tokens.next().await {
                Some(Err(error)) if waits_for_room(&error, index) => {
                    tokio::time::sleep(WAIT_FOR_ROOM).await;
                    tokens = start();
                }
                first => return stream::iter(first).chain(tokens),
            }
        }
    };
    stream::once(queued).flatten().map(move |token| Ok((index, token?))).boxed()
}
