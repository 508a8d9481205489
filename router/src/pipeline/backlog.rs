//! Bounds the number of requests that have not yet reached the scheduler.
//!
//! They may be waiting for a worker, an adapter, a tokenizer, a template or a grammar.

use std::hash::Hash;

use crate::caller::Tenant;
use crate::error::Result;
use crate::fairness::{Charge, Memory, Party, Place, Room};

/// For each request that the scheduler takes. Those that wait for the loader can have half of the places, and those
/// that wait for a grammar a quarter, so the rest are left for requests whose adapter and grammar are cached.
const PLACES_EACH: usize = 4;
const LEAST_PLACES: usize = 256;

pub struct Backlog(Room);

/// One request's place in the backlog, and the memory of its body. Both are given back when this is dropped.
pub struct Share {
    tenant: Tenant,
    place: Place,
    body: Charge,
}

impl Backlog {
    pub fn new(max_concurrent_requests: usize) -> Self {
        let refusal = "too many requests are waiting to start; retry later, or raise `--max-concurrent-requests`";
        Self(Room::new((PLACES_EACH * max_concurrent_requests).max(LEAST_PLACES), refusal))
    }

    /// If the request is displaced from the backlog, the notice of its `memory` is given.
    pub fn share(&self, tenant: Tenant, memory: &Memory) -> Share {
        let place = self.0.place(Party::new(tenant, ()), memory.notice().clone());
        Share { tenant, place, body: memory.empty_charge() }
    }
}

impl Share {
    /// Not before the body has arrived, so that slow senders hold no place.
    pub fn take_place(&mut self) -> Result<()> {
        self.place.resize(1)
    }

    /// Counts the place against this adapter, so that a flood on a slow one displaces only its own requests.
    pub fn count_against(&mut self, adapter: impl Hash) {
        self.place.move_to(Party::new(self.tenant, adapter));
    }

    /// The request goes to the scheduler, and only this many bytes of its body are still held.
    pub fn hand_over(&mut self, bytes: usize) -> Result<()> {
        self.place.resize(0)?;
        self.resize(bytes)
    }

    /// For a call that holds much of its body until it ends.
    pub fn keep_body(&mut self) -> Charge {
        self.body.take()
    }

    /// Says how many bytes the body takes now.
    pub fn resize(&mut self, bytes: usize) -> Result<()> {
        self.body.resize(bytes)
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;
    use crate::fairness::MemoryBound;

    #[test]
    fn a_full_backlog_takes_a_newcomer_only_in_place_of_a_flood_or_of_a_request_that_has_left() {
        let (backlog, bound) = (Backlog::new(1), MemoryBound::new(0));
        let enter = |tenant| {
            let memory = bound.account(Party::new(Tenant(tenant), ()));
            let mut share = backlog.share(Tenant(tenant), &memory);
            share.take_place().ok().map(|()| (share, memory))
        };
        let displaced = |flood: &[(Share, Memory)]| {
            flood.iter().filter(|(_, memory)| memory.notice().given().now_or_never().is_some()).count()
        };
        let mut flood: Vec<_> = (0..2 * LEAST_PLACES).filter_map(|_| enter(1)).collect();
        assert_eq!(flood.len(), LEAST_PLACES);
        flood[0].0.hand_over(0).unwrap();
        flood.push(enter(1).unwrap());
        assert_eq!(displaced(&flood), 0);

        let _other_tenant = enter(2).unwrap();
        assert!(enter(1).is_none());
        flood.iter_mut().for_each(|(share, _)| share.count_against("slow"));
        let _other_adapter = enter(1).unwrap();
        assert_eq!(displaced(&flood), 2);
    }
}
