//! Shares out whatever a request must wait for before it reaches the scheduler.
//!
//! The rule is the scheduler's: tenants get equal shares, and a tenant's share is split equally among its adapters or
//! kinds of work.

mod ledger;
mod line;

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash};

pub use self::line::Line;
use crate::caller::Tenant;

/// A tenant, and one of its adapters or kinds of work.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Party {
    tenant: Tenant,
    work: u64,
}

impl Party {
    /// A tenant's jobs with equal `work` share one queue.
    pub fn new(tenant: Tenant, work: impl Hash) -> Self {
        Self { tenant, work: BuildHasherDefault::<DefaultHasher>::default().hash_one(work) }
    }
}
