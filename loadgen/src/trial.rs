//! Sends a set of requests, so many at a time, and times them.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use tokio::task::JoinSet;

use crate::completion::{Recording, Request, Stream};
use crate::http::{Connection, Endpoint};
use crate::progress::Progress;

pub struct Trial {
    /// From the first request to the end of the last answer.
    pub elapsed: Duration,
    pub streams: Vec<Stream>,
}

struct Queue {
    requests: Vec<Arc<Request>>,
    base: String,
    next: AtomicUsize,
    answered: AtomicUsize,
}

impl Trial {
    pub async fn run(
        endpoint: &Arc<Endpoint>,
        requests: Vec<Arc<Request>>,
        clients: usize,
        base: &str,
        progress: &Progress,
    ) -> Result<Self> {
        let clients = clients.min(requests.len());
        let mut connections = Vec::new();
        while connections.len() < clients {
            // In groups, because a flood of new connections overflows a server's listen queue.
            let group = (0..(clients - connections.len()).min(32)).map(|_| endpoint.connect());
            connections.extend(futures_util::future::try_join_all(group).await?);
        }
        let queue = Arc::new(Queue { requests, base: base.into(), next: clients.into(), answered: 0.into() });

        let started = Instant::now();
        let mut tasks = JoinSet::new();
        for (first, connection) in connections.into_iter().enumerate() {
            tasks.spawn(client(endpoint.clone(), connection, queue.clone(), first));
        }
        let mut recordings = Vec::new();
        let mut tick = tokio::time::interval(Duration::from_millis(200));
        loop {
            tokio::select! {
                finished = tasks.join_next() => match finished {
                    Some(finished) => recordings.extend(finished??),
                    None => break,
                },
                _ = tick.tick() => progress.show(queue.answered.load(Ordering::Relaxed), queue.requests.len()),
            }
        }

        let check = |(request, recording): &(Arc<Request>, Recording)| {
            request.check(recording, base).with_context(|| about(request))
        };
        let streams = recordings.iter().map(check).collect::<Result<Vec<_>>>()?;
        let ended = streams.iter().map(|stream| stream.ended).max().unwrap_or(started);
        Ok(Self { elapsed: ended - started, streams })
    }

    pub fn tokens_per_second(&self) -> f64 {
        self.streams.iter().map(|stream| f64::from(stream.tokens)).sum::<f64>() / self.elapsed.as_secs_f64()
    }

    pub fn first_tokens(&self) -> impl Iterator<Item = Duration> {
        self.streams.iter().map(|stream| stream.arrivals[0] - stream.sent)
    }

    pub fn gaps(&self) -> impl Iterator<Item = Duration> {
        self.neighbours().map(|pair| pair[1] - pair[0])
    }

    /// The gaps after the last stream began and before the first one ended: steps of the full batch alone.
    pub fn full_batch_gaps(&self) -> impl Iterator<Item = Duration> {
        let from = self.streams.iter().filter_map(|stream| stream.arrivals.first()).max();
        let until = self.streams.iter().filter_map(|stream| stream.arrivals.last()).min();
        self.neighbours()
            .filter(move |pair| Some(&pair[0]) >= from && Some(&pair[1]) <= until)
            .map(|pair| pair[1] - pair[0])
    }

    fn neighbours(&self) -> impl Iterator<Item = &[Instant]> {
        self.streams.iter().flat_map(|stream| stream.arrivals.windows(2))
    }
}

/// Sends request `first` and its later turns, then whichever is next, until none is left.
async fn client(
    endpoint: Arc<Endpoint>,
    mut connection: Connection,
    queue: Arc<Queue>,
    first: usize,
) -> Result<Vec<(Arc<Request>, Recording)>> {
    let mut recordings = Vec::new();
    let mut index = first;
    while let Some(request) = queue.requests.get(index) {
        let mut turn = Some(request.clone());
        while let Some(request) = turn {
            let recording = request.send(&endpoint, &mut connection).await.with_context(|| about(&request))?;
            turn = request.next_turn(&recording, &queue.base).with_context(|| about(&request))?.map(Arc::new);
            recordings.push((request, recording));
        }
        queue.answered.fetch_add(1, Ordering::Relaxed);
        index = queue.next.fetch_add(1, Ordering::Relaxed);
    }
    Ok(recordings)
}

fn about(request: &Request) -> String {
    format!("a request for `{}` failed", request.model)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn full_batch_gaps_leave_out_the_ramp_and_the_tail() {
        let sent = Instant::now();
        let stream = |times: &[u64]| {
            let arrivals: Vec<_> = times.iter().map(|&ms| sent + Duration::from_millis(ms)).collect();
            Stream {
                sent,
                ended: arrivals[times.len() - 1],
                tokens: times.len() as u32,
                arrivals,
                token_ids: Vec::new(),
            }
        };
        let streams = vec![stream(&[100, 200, 207, 215]), stream(&[200, 207, 215, 218])];
        let trial = Trial { elapsed: Duration::from_millis(250), streams };
        let ms = |gap: Duration| gap.as_millis();
        assert_eq!(trial.full_batch_gaps().map(ms).collect::<Vec<_>>(), [7, 8, 7, 8]);
        assert_eq!(trial.gaps().map(ms).collect::<Vec<_>>(), [100, 7, 8, 7, 8, 3]);
        assert_eq!(trial.first_tokens().map(ms).collect::<Vec<_>>(), [100, 200]);
        assert_eq!(trial.tokens_per_second(), 32.0);
    }
}
