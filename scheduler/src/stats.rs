//! What the scheduler tells metrics and status pages.

use crate::{AdapterHandle, Tier};

/// Totals since the start.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Counters {
    pub steps: u64,
    pub preemptions: u64,
    /// Prompt tokens that a request did not run, because another had.
    pub prefix_hit_tokens: u64,
    /// Rows run again because a preemption had freed their KV.
    pub recomputed_tokens: u64,
    /// Finished copies from disk, to the host or straight to the device.
    pub loads_from_disk: u64,
    /// Finished copies from the host to the device.
    pub loads_from_host: u64,
    pub device_evictions: u64,
    pub host_evictions: u64,
}

/// The state now. The four kinds of device page add up to the pool.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Gauges {
    /// Requests not yet admitted, or preempted.
    pub waiting: u32,
    /// Admitted requests. It can exceed the slots, since a request gives up its slot when its last step is sent.
    pub running: u32,
    pub free_pages: u32,
    /// KV and recurrent state that a request, or a step in flight, holds.
    pub kv_pages: u32,
    /// The tokens of context that those pages stand for.
    pub kv_tokens: u64,
    /// KV and snapshots that only the prefix cache holds.
    pub cached_pages: u32,
    /// Adapters on the device, busy or idle.
    pub adapter_pages: u32,
    pub used_host_pages: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct AdapterStatus {
    pub handle: AdapterHandle,
    pub pages: u32,
    /// The fastest tier that holds all of it. `None` means only the disk.
    pub tier: Option<Tier>,
    pub waiting: u32,
    pub running: u32,
}
