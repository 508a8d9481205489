//! Asks the loader about adapters, as seldom as freshness allows.
//!
//! Requests with the same reference share one call, and its answer is reused while the files it was read from are
//! unchanged. No lock is held across a call or a look at the disk, so a slow source delays only its own requests.

use std::collections::HashMap;
use std::num::NonZeroUsize;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::Instant;

use lorax_scheduler::AdapterHandle;
use lru::LruCache;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, watch};
use tonic::{Code, Status};

use super::versions::Versions;
use super::{Lease, PackedAdapter, Reference, Version, store};
use crate::error::{Error, Kind, Quoted, Result};
use crate::stats::Histogram;
use crate::{LoaderClient, blocking, pb};

/// An answer takes about a kilobyte, and one that falls out costs only another call.
const CACHED_ANSWERS: NonZeroUsize = NonZeroUsize::new(16_384).unwrap();
/// One for a shared answer that proves stale, one for an image that is evicted before it is locked, and a last.
const ATTEMPTS: usize = 3;

pub struct Resolver {
    loader: LoaderClient,
    /// Bounds the calls, and the requests that wait for any one of them.
    max_requests: usize,
    /// Twice as many may wait in all, so that a flood on one slow adapter leaves room for the others.
    waiting: Arc<Semaphore>,
    state: Mutex<State>,
}

struct State {
    answers: LruCache<Arc<Reference>, Arc<Answer>>,
    calls: HashMap<Arc<Reference>, Call>,
    versions: Versions,
    /// Versions whose answers were replaced or forgotten.
    orphans: Vec<Arc<Version>>,
    call_times: Histogram,
}

#[derive(Clone)]
struct Call {
    began: Instant,
    waiting: Arc<Semaphore>,
    outcome: watch::Receiver<Option<Result<Arc<Answer>>>>,
}

struct Answer {
    version: Arc<Version>,
    stamps: Vec<pb::FileStamp>,
    asked_at: Instant,
    reuse_seconds: Option<f64>,
}

impl Resolver {
    pub fn new(loader: LoaderClient, max_requests: usize) -> Arc<Self> {
        let answers = LruCache::new(CACHED_ANSWERS);
        let state = State {
            answers,
            calls: HashMap::new(),
            versions: Versions::default(),
            orphans: Vec::new(),
            call_times: Histogram::default(),
        };
        Arc::new(Self {
            loader,
            max_requests,
            waiting: Arc::new(Semaphore::new(2 * max_requests)),
            state: state.into(),
        })
    }

    pub async fn resolve(self: &Arc<Self>, reference: Arc<Reference>) -> Result<Lease> {
        let (packed, _) = self.lock_current(&reference).await?;
        Ok(Lease { reference, packed })
    }

    /// Keeps no answer. Also returns the paths that the loader read.
    pub async fn resolve_once(self: &Arc<Self>, reference: Arc<Reference>) -> Result<(Lease, Vec<PathBuf>)> {
        let (packed, answer) = self.lock_current(&reference).await?;
        self.forget(&reference);
        Ok((Lease { reference, packed }, answer.stamps.iter().map(|stamp| stamp.path.clone().into()).collect()))
    }

    /// The most recently used first.
    pub fn answers(&self) -> Vec<(Arc<Reference>, Arc<Version>)> {
        let state = self.state.lock().unwrap();
        state.answers.iter().map(|(reference, answer)| (reference.clone(), answer.version.clone())).collect()
    }

    pub fn names_of(&self, wanted: impl Fn(AdapterHandle) -> bool) -> Vec<(Arc<Reference>, AdapterHandle)> {
        let state = self.state.lock().unwrap();
        let names = state.answers.iter().map(|(reference, answer)| (reference, answer.version.adapter.handle));
        names.filter(|&(_, id)| wanted(id)).map(|(reference, id)| (reference.clone(), id)).collect()
    }

    pub fn call_times(&self) -> Histogram {
        self.state.lock().unwrap().call_times.clone()
    }

    pub fn forget(&self, reference: &Arc<Reference>) {
        self.state.lock().unwrap().forget(reference);
    }

    /// Versions that have lost a name since the last call. They may have others.
    pub fn take_orphans(&self) -> Vec<Arc<Version>> {
        std::mem::take(&mut self.state.lock().unwrap().orphans)
    }

    async fn lock_current(self: &Arc<Self>, reference: &Arc<Reference>) -> Result<(Arc<PackedAdapter>, Arc<Answer>)> {
        let arrived_at = Instant::now();
        let failed = |cause: String| {
            Error::new(Kind::AdapterFailed, format!("the image of adapter {} {cause}", Quoted(&reference.name)))
        };
        let mut cached = self.state.lock().unwrap().answers.get(reference).cloned();
        for _ in 0..usize::from(cached.is_some()) + ATTEMPTS {
            let answer = match cached.take() {
                Some(answer) => answer,
                None => self.ask(reference, arrived_at).await?,
            };
            let checked = answer.clone();
            let locked = blocking::run(move || checked.lock_if_current(arrived_at)).await;
            if let Some(packed) = locked.map_err(|error| failed(format!("cannot be locked: {error}")))? {
                return Ok((packed, answer));
            }
        }
        Err(failed("left the disk cache as soon as it was written; raise `--disk-cache-size`".to_owned()))
    }

    async fn ask(self: &Arc<Self>, reference: &Arc<Reference>, arrived_at: Instant) -> Result<Arc<Answer>> {
        let _in_all = take_place(&self.waiting)?;
        loop {
            let mut call = self.join_or_start_call(reference)?;
            let _in_call = take_place(&call.waiting)?;
            match call.outcome.wait_for(Option::is_some).await.ok().and_then(|outcome| outcome.clone()) {
                // The file that it found half-written may have been whole by the time the request was sent.
                Some(Err(_)) if call.began < arrived_at && reference.is_local() => {}
                Some(outcome) => return outcome,
                None => return Err(Error::new(Kind::Unavailable, "the server is shutting down")),
            }
        }
    }

    fn join_or_start_call(self: &Arc<Self>, reference: &Arc<Reference>) -> Result<Call> {
        let mut state = self.state.lock().unwrap();
        if let Some(call) = state.calls.get(reference) {
            return Ok(call.clone());
        }
        if state.calls.len() >= self.max_requests {
            return Err(overloaded("too many adapters are being fetched"));
        }
        let (sender, outcome) = watch::channel(None);
        let call = Call { began: Instant::now(), waiting: Arc::new(Semaphore::new(self.max_requests)), outcome };
        state.calls.insert(reference.clone(), call.clone());
        // A task of its own, so that a download outlives a client that times out and is there for its retry.
        let (resolver, reference) = (self.clone(), reference.clone());
        tokio::spawn(async move { sender.send_replace(Some(resolver.call(reference).await)) });
        Ok(call)
    }

    async fn call(&self, reference: Arc<Reference>) -> Result<Arc<Answer>> {
        let stored = reference.clone();
        let _holds: Vec<_> = blocking::run(move || stored.stored_folders().filter_map(store::hold).collect()).await;
        let asked_at = Instant::now();
        let response = self.loader.clone().resolve(reference.request()).await;

        let mut state = self.state.lock().unwrap();
        state.calls.remove(&reference);
        let resolved = match response.map_err(|status| explain(&status, &reference)) {
            Ok(resolved) => resolved.into_inner(),
            Err(error) => {
                // Other faults may pass. The old answer is checked before any use, and the next one replaces it.
                if matches!(error.kind, Kind::AdapterNotFound | Kind::AdapterDenied) {
                    state.forget(&reference);
                }
                return Err(error);
            }
        };
        state.call_times.observe(asked_at.elapsed().as_secs_f64());
        let (old, version) = (state.answers.pop(&reference), state.versions.intern(&resolved));
        state.orphans.extend(old.map(|old| old.version.clone()).filter(|old| old.hash != version.hash));
        // The loader does not trust the stamps of files that were written a moment ago, as a push's always are.
        let (stamps, reuse_seconds) =
            if reference.is_immutable() { (Vec::new(), None) } else { (resolved.stamps, resolved.reuse_seconds) };
        let answer = Arc::new(Answer { version, stamps, asked_at, reuse_seconds });
        state.answers.put(reference, answer.clone());
        Ok(answer)
    }
}

impl State {
    fn forget(&mut self, reference: &Arc<Reference>) {
        let forgotten = self.answers.pop(reference);
        self.orphans.extend(forgotten.map(|answer| answer.version.clone()));
    }
}

fn take_place(line: &Arc<Semaphore>) -> Result<OwnedSemaphorePermit> {
    line.clone().try_acquire_owned().map_err(|_| overloaded("too many requests are waiting for their adapters"))
}

fn overloaded(cause: &str) -> Error {
    Error::new(Kind::Overloaded, format!("{cause}; retry later, or raise `--max-concurrent-requests`"))
}

impl Answer {
    /// `None` if the loader must be asked again. Blocks on the file system.
    fn lock_if_current(&self, arrived_at: Instant) -> std::io::Result<Option<Arc<PackedAdapter>>> {
        // A call that began before the request arrived, even one still running then, may have read older files.
        if self.asked_at < arrived_at {
            let age = (arrived_at - self.asked_at).as_secs_f64();
            if self.reuse_seconds.is_some_and(|limit| age > limit) || !self.stamps.iter().all(holds) {
                return Ok(None);
            }
        }
        self.version.lock_packed()
    }
}

fn holds(stamp: &pb::FileStamp) -> bool {
    let nanoseconds = |seconds: i64, rest: i64| i128::from(seconds) * 1_000_000_000 + i128::from(rest);
    std::fs::metadata(&stamp.path).is_ok_and(|now| {
        (now.ino(), now.size()) == (stamp.inode, stamp.size)
            && nanoseconds(now.mtime(), now.mtime_nsec()) == stamp.mtime_ns.into()
            && nanoseconds(now.ctime(), now.ctime_nsec()) == stamp.ctime_ns.into()
    })
}

fn explain(status: &Status, reference: &Reference) -> Error {
    // Only a status made on this side, from a broken connection, has a source. The loader's own are fit to show.
    if std::error::Error::source(status).is_some() {
        let name = Quoted(&reference.name);
        return Error::new(Kind::AdapterFailed, format!("the loader stopped before it had adapter {name}; retry"));
    }
    let kind = match status.code() {
        Code::PermissionDenied => Kind::AdapterDenied,
        Code::NotFound => Kind::AdapterNotFound,
        _ => Kind::AdapterFailed,
    };
    Error::new(kind, reference.with_names(status.message()))
}
