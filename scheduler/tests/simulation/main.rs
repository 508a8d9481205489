//! The scheduler against a fake shard, through its public interface alone. Every test runs under the whole audit.

mod adapters;
mod audit_can_fail;
mod fairness;
mod memory;
mod pausing;
mod prefix_cache;
mod priority;
mod random;
mod requests;
mod retirement;
mod sim;
mod speculation;
mod state;
mod steps;
mod tenants;
mod throughput;
mod windows;
