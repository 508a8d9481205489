//! Where one adapter is, and what follows from that and from the requests that want it.

use super::host::HostRecency;
use super::pool::Recency;
use crate::queue::Location;
use crate::{PageId, StepId, Tier};

/// An adapter's state in one tier.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum Presence {
    #[default]
    Absent,
    /// Device only: a request was admitted, and the upload waits for pages that steps in flight still name.
    Reserved,
    Copying,
    Present,
}

/// How many requests of an adapter, a queue or a tenant are in each state.
#[derive(Clone, Copy, Default)]
pub(crate) struct Demand {
    pub waiting: u32,
    pub running: u32,
    /// Those above, and those whose last token is in flight.
    pub live: u32,
}

#[derive(Default)]
pub(super) struct Residency {
    pub pages: u32,
    pub demand: Demand,
    pub last_step: StepId,

    pub device: Presence,
    pub device_pages: Vec<PageId>,
    pub device_recency: Option<Recency>,

    pub host: Presence,
    pub host_pages: Vec<PageId>,
    pub host_recency: Option<HostRecency>,
}

impl Residency {
    pub fn tier(&self) -> Option<Tier> {
        match (self.device, self.host) {
            (Presence::Present, _) => Some(Tier::Device),
            (_, Presence::Present) => Some(Tier::Host),
            _ => None,
        }
    }

    /// `None` during a copy, so that other requests can pass those that wait for it.
    pub fn location(&self) -> Option<Location> {
        match (self.device, self.host) {
            (Presence::Present, _) => Some(Location::Device),
            (Presence::Absent, Presence::Present) => Some(Location::Host),
            (Presence::Absent, Presence::Absent) => Some(Location::Disk),
            _ => None,
        }
    }

    /// The source of the copy that is under way.
    pub fn copying_from(&self) -> Option<Location> {
        self.location().is_none().then_some(if self.host == Presence::Present {
            Location::Host
        } else {
            Location::Disk
        })
    }

    pub fn in_use(&self) -> bool {
        self.demand.live > 0 || self.copying_from().is_some()
    }

    pub fn idle_on_device(&self) -> bool {
        self.device == Presence::Present && self.demand.running == 0
    }

    pub fn pinned_device_pages(&self) -> u32 {
        if self.device == Presence::Absent || self.idle_on_device() { 0 } else { self.pages }
    }

    /// A copy staged for a waiting request stays until it is uploaded, so a long queue cannot churn the host.
    pub fn idle_on_host(&self) -> bool {
        let needed = match self.device {
            Presence::Absent => self.demand.waiting > 0,
            Presence::Reserved | Presence::Copying => true,
            Presence::Present => false,
        };
        self.host == Presence::Present && !needed
    }
}
