//! Shares the copies of adapters among tenants, and stages the adapters of waiting requests.

use super::Scheduler;
use crate::queue::{Head, Location};
use crate::{AdapterHandle, TenantId};

/// Which tenants may start one more copy, from each source.
///
/// Tokens served cannot decide this alone: a tenant that the disk holds back is always the one served least, and
/// would take every copy. So the tenants that wait for a source split its limit equally.
pub(super) struct CopyShares {
    /// By location, the copies that one tenant may have under way. Zero if copies from there are at their limit.
    shares: [u32; Location::COUNT],
    copies: Vec<(TenantId, Location)>,
}

impl CopyShares {
    pub fn admits(&self, tenant: TenantId, location: Location) -> bool {
        (self.copies.iter().filter(|&&copy| copy == (tenant, location)).count() as u32) < self.shares[location as usize]
    }
}

impl Scheduler {
    pub(super) fn copy_shares(&self) -> CopyShares {
        let share = |location| match self.memory.copy_limit(location) {
            Some(limit) => (limit / self.queues.tenants_at(location).max(1)).max(1),
            None => 0,
        };
        let copy = |&(adapter, tenant)| Some((tenant, self.memory.copying_from(adapter)?));
        CopyShares {
            shares: [u32::MAX, share(Location::Host), share(Location::Disk)],
            copies: self.copies.iter().filter_map(copy).collect(),
        }
    }

    /// The waiting request whose turn it is, among those that `accept` takes and that no limit on copies holds back.
    pub(super) fn next_waiting(&self, accept: impl Fn(&Head) -> bool) -> Option<Head> {
        let open = self.copy_shares();
        self.queues.next(|tenant, location| open.admits(tenant, location), accept)
    }

    /// Brings the adapters of waiting requests as far as the host. One that finds no room there stays on the disk,
    /// and is uploaded straight from there if its turn comes first.
    pub(super) fn stage_waiting(&mut self) {
        loop {
            self.update_locations();
            let open = self.copy_shares();
            let next = self
                .queues
                .next(|tenant, location| location == Location::Disk && open.admits(tenant, location), |_| true);
            let Some(head) = next else { return };
            let adapter = self.sequences[&head.request].handle().expect("the base model is never on disk");
            if !self.memory.try_stage(adapter, &mut self.out) {
                return;
            }
            self.count_copy(adapter, head.queue.tenant);
        }
    }

    /// Counts a copy that has just begun, or is about to, against the tenant whose request caused it.
    pub(super) fn count_copy(&mut self, adapter: AdapterHandle, tenant: TenantId) {
        self.copies.retain(|&(other, _)| other != adapter && self.memory.copying_from(other).is_some());
        self.copies.push((adapter, tenant));
    }

    fn update_locations(&mut self) {
        while let Some(adapter) = self.memory.pop_moved() {
            let waiting = self.users.get(&adapter).into_iter().flat_map(|users| &users.waiting);
            for id in waiting.filter(|id| !self.followers.contains_key(id)).copied().collect::<Vec<_>>() {
                self.put_in_line(id);
            }
        }
    }
}
