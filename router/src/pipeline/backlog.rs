//! Bounds the requests that have not yet reached the scheduler, in number and in memory.
//!
//! They may be arriving, or waiting for a worker, an adapter or a grammar.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::error::{Error, Kind, Result};

const TOTAL_BYTES: usize = 1 << 30;
/// Each request has this much for nothing, so that large ones can never shut out ordinary ones.
const FREE_BYTES: usize = 256 << 10;
/// For each request that the scheduler takes. Those that wait for the loader can have only half of them.
const PLACES_EACH: usize = 4;
const LEAST_PLACES: usize = 256;

pub struct Backlog {
    taken: Arc<AtomicUsize>,
    places: Arc<Semaphore>,
}

/// One request's part of the backlog, given back when this is dropped.
pub struct Share {
    taken: Arc<AtomicUsize>,
    bytes: usize,
    places: Arc<Semaphore>,
    place: Option<OwnedSemaphorePermit>,
}

impl Backlog {
    pub fn new(max_concurrent_requests: usize) -> Self {
        let places = (PLACES_EACH * max_concurrent_requests).max(LEAST_PLACES);
        Self { taken: Arc::default(), places: Arc::new(Semaphore::new(places)) }
    }

    pub fn share(&self) -> Share {
        Share { taken: self.taken.clone(), bytes: 0, places: self.places.clone(), place: None }
    }
}

impl Share {
    /// Not before the body has arrived, so that slow senders hold no place.
    pub fn take_place(&mut self) -> Result<()> {
        let message = "too many requests are waiting to start; retry later, or raise `--max-concurrent-requests`";
        self.place = Some(self.places.clone().try_acquire_owned().map_err(|_| Error::new(Kind::Overloaded, message))?);
        Ok(())
    }

    /// The request goes to the scheduler, but for this many bytes of it.
    pub fn hand_over(&mut self, bytes: usize) -> Result<()> {
        self.place = None;
        self.resize(bytes)
    }

    /// Says how much the request holds now.
    pub fn resize(&mut self, bytes: usize) -> Result<()> {
        let bytes = bytes.saturating_sub(FREE_BYTES);
        let resized = |taken: usize| Some(taken - self.bytes + bytes).filter(|&taken| taken <= TOTAL_BYTES);
        if bytes != self.bytes && self.taken.fetch_update(Relaxed, Relaxed, resized).is_err() {
            let limit = TOTAL_BYTES >> 30;
            let message = format!("large requests that are waiting fill the limit of {limit} GiB; retry later");
            return Err(Error::new(Kind::Overloaded, message));
        }
        self.bytes = bytes;
        Ok(())
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        self.taken.fetch_sub(self.bytes, Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_place_is_free_again_once_its_request_is_handed_over_or_ends() {
        let backlog = Backlog::new(1);
        let mut shares: Vec<_> = (0..LEAST_PLACES).map(|_| backlog.share()).collect();
        shares.iter_mut().for_each(|share| share.take_place().unwrap());
        let mut late = [backlog.share(), backlog.share()];
        assert_eq!(late[0].take_place().unwrap_err().kind, Kind::Overloaded);
        shares[0].hand_over(0).unwrap();
        shares.pop();
        late.iter_mut().for_each(|share| share.take_place().unwrap());
        assert!(backlog.share().take_place().is_err());
    }

    #[test]
    fn a_full_backlog_refuses_large_requests_alone_and_only_until_one_shrinks_or_ends() {
        let backlog = Backlog::new(1);
        let (mut first, mut second) = (backlog.share(), backlog.share());
        first.resize(FREE_BYTES + TOTAL_BYTES).unwrap();
        second.resize(FREE_BYTES).unwrap();
        assert_eq!(second.resize(FREE_BYTES + 1).unwrap_err().kind, Kind::Overloaded);
        first.resize(FREE_BYTES + TOTAL_BYTES - 1).unwrap();
        second.resize(FREE_BYTES + 1).unwrap();
        drop(first);
        second.resize(FREE_BYTES + TOTAL_BYTES).unwrap();
    }
}
