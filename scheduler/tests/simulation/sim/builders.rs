//! Short ways to write a configuration or a request.

use lorax_scheduler::{Adapter, AdapterHandle, CacheGroup, Config, Generate, Request, Speculation, Task, TenantId};

use super::Rng;

/// Small, but with room for all that a test does not mean to run out of.
pub fn roomy() -> Config {
    Config {
        block_tokens: 4,
        cache_groups: vec![CacheGroup::Full { pages: 1 }],
        chunk_grid: 1,
        device_pages: 4096,
        host_pages: 64,
        slots: 16,
        max_total_tokens: 4096,
        max_step_tokens: 256,
        max_step_tokens_while_streaming: 32,
        double_cost_position: u32::MAX,
        replay_double_cost_position: u32::MAX,
        max_step_generated_tokens: 32,
        short_positions: None,
        max_concurrent_requests: 1024,
        prefix_cache: true,
        speculation: None,
        max_kv_tokens: None,
        report_freed_pages: true,
    }
}

/// An 8B model on an 80 GB card, with pages of 2 MiB.
pub fn reference() -> Config {
    Config {
        block_tokens: 16,
        device_pages: 30_000,
        host_pages: 2048,
        slots: 256,
        max_total_tokens: 32_768,
        max_step_tokens: 8192,
        max_step_tokens_while_streaming: 768,
        double_cost_position: 13_000,
        replay_double_cost_position: 430,
        max_step_generated_tokens: 512,
        ..roomy()
    }
}

/// With the costs of the simulated clock, in microseconds.
pub fn speculation(max_tokens: u32) -> Option<Speculation> {
    let step_costs = (1..=512).map(|rows| f64::from(1_200 + 22 * rows).max(6_000.0)).collect();
    Some(Speculation { max_tokens, max_sampled_rows: 256, step_costs, page_cost: 0.8, round_trip: 1_000.0 })
}

pub fn adapter(id: u64, pages: u32) -> Option<Adapter> {
    Some(Adapter { handle: AdapterHandle(id), pages })
}

/// Prompts of one `topic` begin alike. Those of different topics do not.
pub fn prompt(topic: u32, tokens: u32) -> Vec<u32> {
    let mut rng = Rng(u64::from(topic) << 32);
    (0..tokens).map(|_| rng.between(0, 49_999)).collect()
}

pub fn generate(max_new_tokens: u32) -> Task {
    Task::Generate(Generate { max_new_tokens, ..Generate::default() })
}

pub fn request(adapter: Option<Adapter>, prompt: Vec<u32>, max_new_tokens: u32) -> Request {
    Request {
        tenant: TenantId::default(),
        merged: false,
        prompt,
        task: generate(max_new_tokens),
        adapter,
        cache_salt: None,
        priority: 0,
    }
}
