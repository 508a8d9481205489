//! Shares out whatever a request must wait for before it reaches the scheduler.
//!
//! The rule is the scheduler's: tenants get equal shares, and a tenant's share is split equally among its adapters or
//! kinds of work. A `ledger` keeps the accounts for the two ways to apply it:
//!
//! - A `Line` is for work that takes turns. The party that has the fewest goes next.
//! - A `Room` is for a limit that refuses. When it is full, the party that has the most gives way.
//!
//! `Flights` lets requests share one piece of work, and stops it when the last of them leaves. `Cache` keeps
//! what such work made. `Memory` is a request's account in the room that bounds the router's memory.

mod cache;
mod flights;
mod ledger;
mod line;
mod memory;
mod room;
#[cfg(test)]
mod tests;

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash};

pub use self::cache::Cache;
pub use self::flights::Flights;
pub use self::line::Line;
pub use self::memory::{Charge, Memory, MemoryBound, memory_allowance};
pub use self::room::{Place, Room};
use crate::caller::Tenant;

/// A tenant, and one of its adapters or kinds of work.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Party {
    pub tenant: Tenant,
    work: u64,
}

impl Party {
    /// A tenant's jobs with equal `work` share one queue.
    pub fn new(tenant: Tenant, work: impl Hash) -> Self {
        Self { tenant, work: BuildHasherDefault::<DefaultHasher>::default().hash_one(work) }
    }
}
