//! Checks each command against the shard's contract, keeping its own books from the commands alone.

use std::collections::{HashMap, HashSet};

use lorax_scheduler::{Action, AdapterHandle, Admission, Config, Gauges, PageId, Step, StepId, Tier};

use super::shard::{Slots, chunks};

#[derive(Clone, Copy, Debug, PartialEq)]
enum Owner {
    Nobody,
    Adapter(AdapterHandle),
    /// Several slots may map it, but all as the same block of the same adapter, and each row is written once.
    Kv {
        adapter: Option<AdapterHandle>,
        index: u32,
        rows: u32,
    },
}

struct Placement {
    pages: Vec<PageId>,
    copying: bool,
    last_step: StepId,
}

pub struct Audit {
    config: Config,
    owners: Vec<Owner>,
    last_named: Vec<StepId>,
    owned_pages: u32,
    host_pages: HashSet<PageId>,
    placements: HashMap<(AdapterHandle, Tier), Placement>,
    slots: Slots,
    sent: StepId,
    finished: StepId,
}

impl Audit {
    pub fn new(config: &Config) -> Self {
        Self {
            config: config.clone(),
            owners: vec![Owner::Nobody; config.device_pages as usize],
            last_named: vec![0; config.device_pages as usize],
            owned_pages: 0,
            host_pages: HashSet::new(),
            placements: HashMap::new(),
            slots: Slots::default(),
            sent: 0,
            finished: 0,
        }
    }

    pub fn holds(&self, adapter: AdapterHandle, tier: Tier) -> bool {
        self.placements.get(&(adapter, tier)).is_some_and(|placement| !placement.copying)
    }

    fn copying(&self, adapter: AdapterHandle, tier: Tier) -> bool {
        self.placements.get(&(adapter, tier)).is_some_and(|placement| placement.copying)
    }

    pub fn action(&mut self, action: &Action) {
        match action {
            Action::Step(step) => self.step(step),
            Action::Stage { adapter, host_pages } => {
                for &page in host_pages {
                    assert!(page < self.config.host_pages, "host page {page} does not exist");
                    assert!(self.host_pages.insert(page), "host page {page} has two owners");
                }
                self.place(*adapter, Tier::Host, host_pages);
            }
            Action::Upload { adapter, device_pages } => {
                for &page in device_pages {
                    self.claim(page, Owner::Adapter(*adapter));
                }
                self.place(*adapter, Tier::Device, device_pages);
            }
            &Action::Evict { adapter, tier } => {
                assert!(self.holds(adapter, tier), "{adapter:?} is evicted from {tier:?}, where it is not");
                assert!(!self.copying(adapter, Tier::Device), "{adapter:?} is evicted during its upload");
                self.remove(adapter, tier);
            }
            Action::PagesFreed(pages) => pages.iter().for_each(|&page| self.free(page)),
            &Action::AdapterUnused(adapter) => {
                assert!(!self.copying(adapter, Tier::Host) && !self.copying(adapter, Tier::Device), "a copy reads it");
            }
            &Action::AdapterForgotten(adapter) => {
                assert!(!self.holds(adapter, Tier::Host) && !self.holds(adapter, Tier::Device), "a tier holds it");
            }
            Action::Started { .. } | Action::PromptScored { .. } | Action::Token { .. } | Action::Failed { .. } => {}
        }
    }

    pub fn step_finished(&mut self, step: StepId) {
        self.finished = step;
    }

    pub fn copy_finished(&mut self, adapter: AdapterHandle, tier: Tier, succeeded: bool) {
        self.placements.get_mut(&(adapter, tier)).expect("the copy was placed").copying = false;
        if !succeeded {
            self.remove(adapter, tier);
        }
    }

    /// With nothing in flight, the scheduler's books must match these.
    pub fn check_at_rest(&self, gauges: Gauges) {
        let on_device = self.placements.iter().filter(|((_, tier), _)| *tier == Tier::Device);
        let adapter_pages = on_device.map(|(_, placement)| placement.pages.len() as u32).sum();
        let full_block = |owner: &&Owner| matches!(owner, Owner::Kv { rows, .. } if *rows == self.config.block_tokens);
        let expected = Gauges {
            free_pages: self.config.device_pages - self.owned_pages,
            cached_pages: self.owners.iter().filter(full_block).count() as u32,
            adapter_pages,
            used_host_pages: self.host_pages.len() as u32,
            ..Gauges::default()
        };
        assert_eq!(gauges, expected, "something leaked");
    }

    fn step(&mut self, step: &Step) {
        self.sent += 1;
        assert_eq!(step.id, self.sent);
        assert!(self.sent - self.finished <= 2, "more than two steps are in flight");
        assert!((1..=self.config.max_step_tokens as usize).contains(&step.tokens.len()), "the step breaks its budget");
        let size = self.config.block_tokens;
        self.slots.apply(step);
        for ((&slot, &index), &page) in step.block_slots.iter().zip(&step.block_indices).zip(&step.block_pages) {
            let Admission { adapter, prompt_tokens, .. } = *self.slots.get(slot).0;
            let may_share = self.config.prefix_cache && (index + 1) * size < prompt_tokens;
            match self.owners[page as usize] {
                Owner::Kv { adapter: a, index: i, .. } if may_share && (a, i) == (adapter, index) => {}
                _ => self.claim(page, Owner::Kv { adapter, index, rows: 0 }),
            }
        }

        let (mut slots, mut blocks, mut generated_rows) = (HashSet::new(), HashSet::<PageId>::new(), 0);
        for chunk in chunks(step) {
            assert!(chunk.slot < self.config.slots && slots.insert(chunk.slot), "slot {} is misused", chunk.slot);
            let (admission, table) = self.slots.get(chunk.slot);
            generated_rows += chunk.end().saturating_sub(chunk.start.max(admission.prompt_tokens));
            if let Some(adapter) = admission.adapter {
                assert!(self.holds(adapter, Tier::Device), "{adapter:?} is not on the device");
                self.placements.entry((adapter, Tier::Device)).and_modify(|placement| placement.last_step = step.id);
            }
            for (index, &page) in (0..).zip(&table[..chunk.end().div_ceil(size) as usize]) {
                let Owner::Kv { rows, .. } = &mut self.owners[page as usize] else { panic!("page {page} holds no KV") };
                let rows_before = |position: u32| position.saturating_sub(index * size).min(size);
                assert_eq!(*rows, rows_before(chunk.start), "page {page} has two owners, or lacks rows");
                *rows = rows_before(chunk.end());
                self.last_named[page as usize] = step.id;
            }
            if self.config.max_kv_tokens.is_some() {
                blocks.extend(table);
            }
        }
        assert!(generated_rows <= self.config.max_step_generated_tokens, "the step has too many generated rows");
        let cap = self.config.max_kv_tokens.map_or(0, |tokens| tokens.div_ceil(size));
        assert!(blocks.len() <= cap as usize, "the step has more KV than the cap");
    }

    fn claim(&mut self, page: PageId, owner: Owner) {
        assert_eq!(self.owners[page as usize], Owner::Nobody, "page {page} has two owners");
        self.owners[page as usize] = owner;
        self.owned_pages += 1;
    }

    fn free(&mut self, page: PageId) {
        assert!(
            self.last_named[page as usize] <= self.finished,
            "page {page} is freed while a step in flight names it"
        );
        match std::mem::replace(&mut self.owners[page as usize], Owner::Nobody) {
            // It was gathered for an upload that never began.
            Owner::Nobody => return,
            Owner::Adapter(adapter) => {
                assert!(!self.placements.contains_key(&(adapter, Tier::Device)), "page {page} still holds {adapter:?}");
            }
            Owner::Kv { .. } => {}
        }
        self.owned_pages -= 1;
    }

    fn place(&mut self, adapter: AdapterHandle, tier: Tier, pages: &[PageId]) {
        assert!(!self.copying(adapter, Tier::Host) && !self.copying(adapter, Tier::Device), "its copies overlap");
        let placement = Placement { pages: pages.to_vec(), copying: true, last_step: 0 };
        assert!(self.placements.insert((adapter, tier), placement).is_none(), "{adapter:?} is already in {tier:?}");
    }

    fn remove(&mut self, adapter: AdapterHandle, tier: Tier) {
        let placement = self.placements.remove(&(adapter, tier)).expect("the adapter was placed");
        assert!(placement.last_step <= self.finished, "{adapter:?} is evicted while a step in flight names it");
        if tier == Tier::Host {
            self.host_pages.retain(|page| !placement.pages.contains(page));
        }
    }
}
