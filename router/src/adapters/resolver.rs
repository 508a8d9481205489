//! Asks the loader about adapters, as seldom as freshness allows.
//!
//! Requests with the same reference share one call, which stops if all of them leave. Its answer is reused while the
//! files it was read from are unchanged. No lock is held across a call or a look at the disk, and each
//! tenant has a queue for each kind of call, so a slow source delays only those who ask for it.

use std::collections::HashMap;
use std::num::NonZeroUsize;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};

use lorax_scheduler::AdapterHandle;
use lru::LruCache;
use tonic::{Code, Status};

use super::versions::Versions;
use super::{Lease, PackedAdapter, Reference, Version, store};
use crate::caller::Tenant;
use crate::error::{Error, Kind, Quoted, Result};
use crate::fairness::{Flights, Line, Party, Room};
use crate::stats::Histogram;
use crate::{LoaderClient, blocking, pb};

/// An answer takes about a kilobyte, and one that falls out costs only another call.
const CACHED_ANSWERS: NonZeroUsize = NonZeroUsize::new(16_384).unwrap();
/// One for a shared answer that proves stale, one for a packed adapter that is evicted before it is locked, and a last.
const ATTEMPTS: usize = 3;

/// Calls that the loader has at once, beside a spare for each party. Downloads mostly wait, and merges take the most
/// memory and time.
const REMOTE_CALLS: usize = 32;
const LOCAL_CALLS: usize = 16;
const MERGE_CALLS: usize = 2;
/// Local adapters are built in turn, so that the first of a crowd need not wait for the last. With more than this many
/// cores, one is read while another is written. Further builds would only contend for Python's lock.
const CORES_FOR_A_BUILD: usize = 8;
const MAX_BUILDS: usize = 2;
/// A build that takes longer is large or has a slow disk, and the next one starts beside it.
const USUAL_BUILD: Duration = Duration::from_millis(400);
const TOO_MANY: &str =
    "too many requests are waiting for their adapters; retry later, or raise `--max-concurrent-requests`";

pub struct Resolver {
    loader: LoaderClient,
    /// Bounds the requests that wait for any one adapter.
    max_requests: usize,
    /// Twice as many may wait in all, so that a flood on one slow adapter leaves room for the others.
    waiting: Room,
    remote_calls: Line,
    local_calls: Line,
    merge_calls: Line,
    calls: Flights<Arc<Reference>, Outcome>,
    state: Mutex<State>,
}

struct State {
    answers: LruCache<Arc<Reference>, Arc<Answer>>,
    /// The requests that wait for each adapter.
    waiting: HashMap<Arc<Reference>, Weak<Room>>,
    versions: Versions,
    /// Versions whose answers were replaced or forgotten.
    orphans: Vec<Arc<Version>>,
    call_times: Histogram,
}

/// When a call began, and what came of it.
type Outcome = (Instant, Result<Arc<Answer>>);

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
            waiting: HashMap::new(),
            versions: Versions::default(),
            orphans: Vec::new(),
            call_times: Histogram::default(),
        };
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        let builds = cores.div_ceil(CORES_FOR_A_BUILD).min(MAX_BUILDS);
        Arc::new(Self {
            loader,
            max_requests,
            waiting: Room::new(2 * max_requests, TOO_MANY),
            remote_calls: Line::with_spares(REMOTE_CALLS),
            local_calls: Line::with_spares(LOCAL_CALLS).paced(builds, USUAL_BUILD),
            merge_calls: Line::with_spares(MERGE_CALLS),
            calls: Flights::new(),
            state: state.into(),
        })
    }

    pub async fn resolve(self: &Arc<Self>, tenant: Tenant, reference: Arc<Reference>) -> Result<Lease> {
        let (packed, _) = self.lock_current(tenant, &reference).await?;
        Ok(Lease { reference, packed })
    }

    /// Keeps no answer. Also returns the paths that the loader read.
    pub async fn resolve_once(
        self: &Arc<Self>,
        tenant: Tenant,
        reference: Arc<Reference>,
    ) -> Result<(Lease, Vec<PathBuf>)> {
        let (packed, answer) = self.lock_current(tenant, &reference).await?;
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

    async fn lock_current(
        self: &Arc<Self>,
        tenant: Tenant,
        reference: &Arc<Reference>,
    ) -> Result<(Arc<PackedAdapter>, Arc<Answer>)> {
        let arrived_at = Instant::now();
        let failed = |cause: String| {
            Error::adapter_out_of_reach(format!("the packed file of adapter {} {cause}", Quoted(&reference.name)))
        };
        let mut cached = self.state.lock().unwrap().answers.get(reference).cloned();
        let is_known = cached.is_some();
        for _ in 0..usize::from(is_known) + ATTEMPTS {
            let answer = match cached.take() {
                Some(answer) => answer,
                None => self.ask(tenant, reference, is_known, arrived_at).await?,
            };
            let checked = answer.clone();
            let locked = blocking::run(move || checked.lock_if_current(arrived_at)).await;
            if let Some(packed) = locked.map_err(|error| failed(format!("cannot be locked: {error}")))? {
                return Ok((packed, answer));
            }
        }
        Err(failed("left the disk cache as soon as it was written; raise `--disk-cache-size`".to_owned()))
    }

    /// `is_known`: the loader has answered for this adapter before, so it most likely has only to check it.
    async fn ask(
        self: &Arc<Self>,
        tenant: Tenant,
        reference: &Arc<Reference>,
        is_known: bool,
        arrived_at: Instant,
    ) -> Result<Arc<Answer>> {
        let party = Party::new(tenant, (reference.is_merge(), reference.is_local(), reference.source(), is_known));
        let line = match (reference.is_merge(), reference.is_local()) {
            (true, _) => &self.merge_calls,
            (false, true) => &self.local_calls,
            (false, false) => &self.remote_calls,
        };
        let answer = async {
            loop {
                let (resolver, asked) = (self.clone(), reference.clone());
                let call = async move { (Instant::now(), resolver.call(asked).await) };
                match self.calls.share(reference.clone(), line, party, call).await {
                    // A file that an earlier call found half-written may have been whole when this request was sent.
                    (began, Err(_)) if began < arrived_at && reference.is_local() => {}
                    (_, outcome) => return outcome,
                }
            }
        };
        let room = self.room_for(reference);
        room.wait_for(Party::new(tenant, ()), self.waiting.wait_for(party, answer)).await
    }

    fn room_for(&self, reference: &Arc<Reference>) -> Arc<Room> {
        let mut state = self.state.lock().unwrap();
        if let Some(room) = state.waiting.get(reference).and_then(Weak::upgrade) {
            return room;
        }
        if state.waiting.len() >= 4 * self.max_requests {
            state.waiting.retain(|_, room| room.strong_count() > 0);
        }
        let room = Arc::new(Room::new(self.max_requests, TOO_MANY));
        state.waiting.insert(reference.clone(), Arc::downgrade(&room));
        room
    }

    /// Dropping it cancels the gRPC call, at which the loader stops its work.
    async fn call(&self, reference: Arc<Reference>) -> Result<Arc<Answer>> {
        let stored = reference.clone();
        let _holds: Vec<_> = blocking::run(move || stored.stored_folders().filter_map(store::hold).collect()).await;
        let asked_at = Instant::now();
        let response = self.loader.clone().resolve(reference.request()).await;

        let mut state = self.state.lock().unwrap();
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
        return Error::adapter_out_of_reach(format!("the loader stopped before it had adapter {name}; retry"));
    }
    let message = reference.with_names(status.message());
    match status.code() {
        Code::PermissionDenied => Error::new(Kind::AdapterDenied, message),
        Code::NotFound => Error::new(Kind::AdapterNotFound, message),
        // The source is down, or the loader is starting, short of memory or stopping.
        Code::Aborted | Code::ResourceExhausted | Code::Unavailable | Code::Cancelled => {
            Error::adapter_out_of_reach(message)
        }
        _ => Error::new(Kind::AdapterFailed, message),
    }
}
