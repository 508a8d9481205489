//! Steps and memory, as the engine reports them.

use std::collections::{BTreeSet, HashMap};
use std::time::UNIX_EPOCH;

use lorax_scheduler::{AdapterHandle, AdapterStatus, Tier};

use super::View;
use crate::engine::{Method, Stats};
use crate::pipeline::Service;
use crate::pipeline::adapter_series::public_name;
use crate::stats::{Histogram, Page};

const MAX_LISTED: usize = 256;

/// All zero while there is no shard.
#[derive(Default)]
pub struct Snapshot {
    stats: Stats,
    is_paused: bool,
    adapters: Vec<AdapterStatus>,
    /// The public names of those adapters.
    names: Vec<(String, AdapterHandle)>,
    fetches: Histogram,
    block_tokens: u32,
    capacity_tokens: u64,
    device_pages: u32,
    slots: u32,
    startup_seconds: f64,
    floor_seconds: f64,
}

impl Snapshot {
    pub async fn of(service: &Service, view: View) -> Option<Self> {
        let engine = &service.engine;
        let (stats, adapters, is_paused) = tokio::join!(engine.stats(), engine.adapters(), engine.is_paused());
        let known: BTreeSet<_> = adapters.iter().map(|adapter| adapter.handle.0).collect();
        let names = service.adapters.names_of(|id| view >= View::Adapters && known.contains(&id.0));
        let names = names.iter().filter_map(|(reference, id)| Some((public_name(reference)?.to_owned(), *id)));
        Some(Self {
            stats: stats?,
            is_paused: is_paused.ok()?,
            adapters,
            names: names.collect(),
            fetches: service.adapters.fetch_times(),
            block_tokens: service.shard.block_tokens,
            capacity_tokens: service.shard.capacity_tokens(),
            device_pages: service.shard.device_pages,
            slots: service.shard.slots,
            startup_seconds: service.cost_model.step_seconds,
            floor_seconds: service.cost_model.floor_seconds.unwrap_or(0.0),
        })
    }

    pub fn write(&self, page: &mut Page, view: View) {
        self.write_steps(page);
        self.write_memory(page);
        if view >= View::Adapters {
            self.write_hits(page);
        }
        self.write_for_gateway(page);
    }

    fn write_steps(&self, page: &mut Page) {
        let Stats { gauges, steps, .. } = &self.stats;
        page.gauge("lorax_queue_length", "Requests waiting for a slot.").value(gauges.waiting);
        page.gauge("lorax_batch_current_size", "Requests running.").value(gauges.running);
        page.gauge("lorax_paused", "1 from `/pause` until `/resume`.").value(u32::from(self.is_paused));
        page.counter("lorax_steps_total", "Steps finished.").value(steps.finished);
        page.counter("lorax_step_tokens_total", "Tokens in finished steps, prompt and generated.").value(steps.tokens);
        for (name, help, seconds) in [
            ("lorax_step_device_seconds_total", "Time the device spent in steps.", steps.device_seconds),
            ("lorax_step_idle_seconds_total", "Time the device waited between steps.", steps.idle_seconds),
            ("lorax_step_expected_seconds_total", "Time that the steps' work explains.", steps.expected_seconds),
        ] {
            page.counter(name, help).value(seconds);
        }
        page.gauge("lorax_step_startup_seconds", "A one-token step at the start.").value(self.startup_seconds);
        page.gauge("lorax_step_floor_seconds", "Reading the weights at the card's peak.").value(self.floor_seconds);

        page.counter("lorax_batch_inference_count", "Steps sent.");
        for method in Method::ALL {
            page.labelled("method", method.label(), steps.sent[method as usize]);
        }
        page.counter("lorax_batch_inference_success", "Steps finished.");
        for method in Method::ALL {
            page.labelled("method", method.label(), steps.durations[method as usize].count());
        }
        page.histogram("lorax_batch_inference_duration", "A step's time on the device.");
        for method in Method::ALL {
            page.observations(&[("method", method.label())], &steps.durations[method as usize]);
        }
        page.histogram("lorax_batch_next_size", "Requests in a step.").observations(&[], &steps.sizes);
        page.counter("lorax_batch_concat", "Steps with both prompt and generated tokens.");
        page.labelled("reason", "chunking", steps.mixed);
    }

    fn write_memory(&self, page: &mut Page) {
        let Stats { counters, gauges, copies, .. } = &self.stats;
        page.gauge("lorax_pool_pages", "Pages of the pool, by what they hold.")
            .labelled("holds", "nothing", gauges.free_pages)
            .labelled("holds", "kv", gauges.kv_pages)
            .labelled("holds", "cached_prefix", gauges.cached_pages)
            .labelled("holds", "adapter", gauges.adapter_pages);
        page.gauge("lorax_host_cache_pages", "Pages of the host cache that hold an adapter.")
            .value(gauges.used_host_pages);
        page.gauge("lorax_batch_current_max_tokens", "Tokens that the running requests' pages have room for.")
            .value(gauges.kv_tokens);
        for (name, help, count) in [
            ("lorax_preemptions_total", "Times a running request lost its KV.", counters.preemptions),
            ("lorax_recomputed_tokens_total", "Tokens run again after a preemption.", counters.recomputed_tokens),
        ] {
            page.counter(name, help).value(count);
        }
        page.gauge("lorax_adapters", "Adapters, by the highest tier that holds them.")
            .labelled("tier", "device", self.in_tier(Tier::Device).count())
            .labelled("tier", "host", self.in_tier(Tier::Host).count());
        page.counter("lorax_adapter_loads_total", "Copies of adapters finished, by the tier they read.")
            .labelled("from", "disk", counters.loads_from_disk)
            .labelled("from", "host", counters.loads_from_host);
        page.histogram("lorax_adapter_load_seconds", "Time to copy an adapter, or to fetch it from its source.")
            .observations(&[("from", "source")], &self.fetches)
            .observations(&[("from", "disk")], &copies.from_disk)
            .observations(&[("from", "host")], &copies.from_host);
        page.counter("lorax_adapter_evictions_total", "Adapters evicted, by the tier they left.")
            .labelled("tier", "device", counters.device_evictions)
            .labelled("tier", "host", counters.host_evictions);
    }

    fn write_hits(&self, page: &mut Page) {
        let Stats { counters, copies, .. } = &self.stats;
        page.counter("lorax_prefix_hit_tokens_total", "Prompt tokens found in the prefix cache.")
            .value(counters.prefix_hit_tokens);
        page.counter("lorax_adapter_hits_total", "Requests, by the tier in which they found their adapter.")
            .labelled("tier", "device", copies.device_hits)
            .labelled("tier", "host", copies.host_hits)
            .labelled("tier", "disk", copies.disk_hits);
    }

    /// Under vLLM's names, which the Kubernetes endpoint picker reads by default.
    fn write_for_gateway(&self, page: &mut Page) {
        let gauges = &self.stats.gauges;
        let busy_pages: u32 = self.in_tier(Tier::Device).filter(|it| it.running > 0).map(|it| it.pages).sum();
        page.gauge("vllm:num_requests_waiting", "Requests waiting for a slot.").value(gauges.waiting);
        page.gauge("vllm:num_requests_running", "Requests running.").value(gauges.running);
        page.gauge("vllm:kv_cache_usage_perc", "The pool's share that running requests and their adapters hold.")
            .value(f64::from(gauges.kv_pages + busy_pages) / f64::from(self.device_pages.max(1)));
        let blocks = self.capacity_tokens / u64::from(self.block_tokens.max(1));
        let (block_size, blocks) = (self.block_tokens.to_string(), blocks.to_string());
        page.gauge("vllm:cache_config_info", "The shape of the pool.")
            .series(&[("block_size", &block_size), ("num_gpu_blocks", &blocks)], 1_u8);

        let resident = self.list(|it| it.tier == Some(Tier::Device));
        let queued = self.list(|it| it.tier != Some(Tier::Device) && it.waiting > 0);
        // There are no adapter slots. The picker only asks whether the lists are shorter than this.
        let room = match gauges.adapter_pages.checked_div(self.in_tier(Tier::Device).count() as u32) {
            Some(mean_pages) => (gauges.free_pages + gauges.cached_pages) / mean_pages.max(1),
            None => self.slots,
        };
        let labels = [
            ("max_lora", &*(resident.len() + room as usize).to_string()),
            ("running_lora_adapters", &resident.join(",")),
            ("waiting_lora_adapters", &queued.join(",")),
        ];
        page.gauge("vllm:lora_requests_info", "Adapters on the device, and queued for it. The value is the time.")
            .series(&labels, UNIX_EPOCH.elapsed().unwrap_or_default().as_secs_f64());
    }

    fn in_tier(&self, tier: Tier) -> impl Iterator<Item = &AdapterStatus> {
        self.adapters.iter().filter(move |adapter| adapter.tier == Some(tier))
    }

    /// The most recently used names, sorted so that the label changes only when they do.
    fn list(&self, wanted: impl Fn(&AdapterStatus) -> bool) -> Vec<&str> {
        let by_handle: HashMap<_, _> = self.adapters.iter().map(|adapter| (adapter.handle, adapter)).collect();
        let names = self.names.iter().filter(|(name, handle)| wanted(by_handle[handle]) && !name.contains(','));
        BTreeSet::from_iter(names.map(|(name, _)| name.as_str()).take(MAX_LISTED)).into_iter().collect()
    }
}
