//! Counts the memory that each request holds in the router, from its body to its unread answer, against one bound.

use std::fs;
use std::sync::{Arc, Mutex};

use bytesize::ByteSize;
use rustix::process::{Resource, getrlimit};

use super::Party;
use super::room::{Notice, Place, Room};
use crate::error::{Error, Result};

/// Each request has this much for nothing, so that large ones can never shut out ordinary ones.
const FREE_BYTES: usize = 256 << 10;
/// The rest is taken from the bound in steps of this size, so that few tokens need its lock.
const STEP_BYTES: usize = 64 << 10;
const CGROUP_LIMITS: [&str; 2] = ["/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"];

/// What one use of memory may take: a quarter of this process's limit, which the shards and the loader may share.
pub fn memory_allowance() -> usize {
    let cgroup = CGROUP_LIMITS.map(|path| fs::read_to_string(path).ok()?.trim().parse::<u64>().ok());
    let process = [Resource::Data, Resource::As].map(|resource| getrlimit(resource).current);
    cgroup.into_iter().chain(process).flatten().min().map_or(usize::MAX, |limit| (limit / 4) as usize)
}

pub struct MemoryBound {
    bytes: usize,
    room: Room,
}

/// One request's account. Clones share it.
#[derive(Clone)]
pub struct Memory(Arc<Account>);

struct Account {
    bound: usize,
    notice: Notice,
    /// The bytes held, and the place that covers them.
    held: Mutex<(usize, Place)>,
}

/// Counts until it is dropped.
pub struct Charge {
    memory: Memory,
    bytes: usize,
}

impl MemoryBound {
    pub fn new(bytes: usize) -> Self {
        let size = ByteSize(bytes as u64);
        let refusal = format!("large requests and unread answers fill the server's limit of {size}; retry later");
        Self { bytes, room: Room::new(bytes, refusal) }
    }

    pub fn account(&self, party: Party) -> Memory {
        let notice = Notice::default();
        let held = Mutex::new((0, self.room.place(party, notice.clone())));
        Memory(Arc::new(Account { bound: self.bytes, notice, held }))
    }
}

impl Memory {
    pub fn charge(&self, bytes: usize) -> Result<Charge> {
        let mut charge = self.empty_charge();
        charge.resize(bytes).map(|()| charge)
    }

    pub fn empty_charge(&self) -> Charge {
        Charge { memory: self.clone(), bytes: 0 }
    }

    /// Given when the request must end, to make room for a party that holds less.
    pub fn notice(&self) -> &Notice {
        &self.0.notice
    }
}

impl Charge {
    pub fn resize(&mut self, bytes: usize) -> Result<()> {
        let account = &self.memory.0;
        let (held, place) = &mut *account.held.lock().unwrap();
        let total = *held - self.bytes + bytes;
        let counted = total.saturating_sub(FREE_BYTES).next_multiple_of(STEP_BYTES);
        if counted > account.bound {
            return Err(Error::invalid(format!(
                "the request and its answer need more memory than the server's limit of {}; send less, or ask for less",
                ByteSize(account.bound as u64)
            )));
        }
        place.resize(counted)?;
        (*held, self.bytes) = (total, bytes);
        Ok(())
    }

    /// Moves its bytes to a charge that can outlive it.
    pub fn take(&mut self) -> Self {
        Self { memory: self.memory.clone(), bytes: std::mem::take(&mut self.bytes) }
    }

    pub fn grow(&mut self, bytes: usize) -> Result<()> {
        self.resize(self.bytes + bytes)
    }

    pub fn shrink(&mut self, bytes: usize) {
        self.resize(self.bytes - bytes).expect("only growth is refused");
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.shrink(self.bytes);
    }
}
