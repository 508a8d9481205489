//! Checks each command against the shard's contract, keeping its own records from the commands alone.

use std::collections::{HashMap, HashSet};

use lorax_scheduler::{Action, AdapterHandle, Admission, Config, Gauges, PageId, Slot, Step, StepId, Tier};

use super::model::first_read;
use super::shard::{Chunk, Slots, block, chunks};

#[derive(Clone, Copy, Debug, PartialEq)]
enum Owner {
    Nobody,
    Adapter(AdapterHandle),
    /// Several slots may map it, but all as the same entry of the same adapter, and each row is written once.
    Kv {
        adapter: Option<AdapterHandle>,
        group: u32,
        entry: u32,
        rows: u32,
    },
    State(Slot),
    Snapshot {
        position: u32,
        taken_in: StepId,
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
    /// By step and slot, for drafts in flight: the position at which each of their pages begins.
    drafted: HashMap<(StepId, Slot), Vec<(PageId, u32)>>,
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
            drafted: HashMap::new(),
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
            Action::Started { .. }
            | Action::PromptScored { .. }
            | Action::PromptRead { .. }
            | Action::Token { .. }
            | Action::Failed { .. } => {}
        }
    }

    /// The KV of accepted drafts counts from now on, unless they must run again to move a state.
    pub fn step_finished(&mut self, step: &Step, accepted: &[u32]) {
        self.finished = step.id;
        let has_state = self.config.cache_groups.iter().any(|group| group.is_state());
        for (index, chunk) in chunks(step).iter().filter(|chunk| chunk.samples).enumerate() {
            let end = chunk.first_draft() + accepted.get(index).copied().filter(|_| !has_state).unwrap_or(0);
            for (page, first) in self.drafted.remove(&(step.id, chunk.slot)).unwrap_or_default() {
                let Owner::Kv { rows, .. } = &mut self.owners[page as usize] else { panic!("page {page} lost its KV") };
                *rows = end.saturating_sub(first).min(self.config.block_tokens);
            }
        }
    }

    pub fn copy_finished(&mut self, adapter: AdapterHandle, tier: Tier, succeeded: bool) {
        self.placements.get_mut(&(adapter, tier)).expect("the copy was placed").copying = false;
        if !succeeded {
            self.remove(adapter, tier);
        }
    }

    /// With nothing in flight, the scheduler's counts must match these.
    pub fn check_at_rest(&self, gauges: Gauges) {
        let on_device = self.placements.iter().filter(|((_, tier), _)| *tier == Tier::Device);
        let adapter_pages = on_device.map(|(_, placement)| placement.pages.len() as u32).sum();
        let is_cached = |owner: &&Owner| match owner {
            Owner::Kv { rows, .. } => *rows == self.config.block_tokens,
            owner => matches!(owner, Owner::Snapshot { .. }),
        };
        let expected = Gauges {
            free_pages: self.config.device_pages - self.owned_pages,
            cached_pages: self.owners.iter().filter(is_cached).count() as u32,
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
        self.slots.apply(step, self.config.cache_groups.len());
        self.block_writes(step);

        let (mut slots, mut kv_pages, mut generated_rows) = (HashSet::new(), HashSet::new(), 0);
        for chunk in chunks(step) {
            assert!(chunk.slot < self.config.slots && slots.insert(chunk.slot), "slot {} is misused", chunk.slot);
            let Admission { adapter, prompt_tokens, .. } = *self.slots.get(chunk.slot).0;
            generated_rows += chunk.end().saturating_sub(chunk.start.max(prompt_tokens));
            if let Some(adapter) = adapter {
                assert!(self.holds(adapter, Tier::Device), "{adapter:?} is not on the device");
                self.placements.entry((adapter, Tier::Device)).and_modify(|placement| placement.last_step = step.id);
            }
            let on_grid = |position: u32| position >= prompt_tokens || position.is_multiple_of(self.config.chunk_grid);
            assert!(on_grid(chunk.start) && on_grid(chunk.end()), "a chunk is off the grid");
            if chunk.drafts > 0 {
                let limits = self.config.speculation.as_ref().expect("speculation is on");
                assert!(chunk.samples && chunk.drafts <= limits.max_tokens, "a draft is out of place");
                let sampled =
                    step.chunk_samples.iter().filter(|&&it| it).count() as u32 + step.chunk_drafts.iter().sum::<u32>();
                assert!(sampled <= limits.max_sampled_rows, "the step samples too many rows");
            }
            let is_new = step.admissions.iter().any(|admission| admission.slot == chunk.slot);
            assert!(
                is_new || !self.drafted.contains_key(&(step.id - 1, chunk.slot)),
                "a chunk follows unreported drafts"
            );
            self.kv(step, &chunk, &mut kv_pages);
            self.state(step, &chunk);
        }
        assert!(
            step.restores.iter().chain(&step.snapshots).all(|it| slots.contains(&it.slot)),
            "a snapshot has no chunk"
        );
        assert!(generated_rows <= self.config.max_step_generated_tokens, "the step has too many generated rows");
        let per_block: u32 = self.config.cache_groups.iter().filter(|it| !it.is_state()).map(|it| it.pages()).sum();
        let cap = self.config.max_kv_tokens.map_or(0, |tokens| tokens.div_ceil(self.config.block_tokens) * per_block);
        assert!(kv_pages.len() <= cap as usize, "the step has more KV than the cap");
    }

    fn block_writes(&mut self, step: &Step) {
        for (i, &page) in step.block_pages.iter().enumerate() {
            let (slot, group, entry) = (step.block_slots[i], step.block_groups[i], step.block_indices[i]);
            let Admission { adapter, prompt_tokens, .. } = *self.slots.get(slot).0;
            let kind = self.config.cache_groups[group as usize];
            let block_end = (entry / kind.pages() + 1) * self.config.block_tokens;
            let may_share = self.config.prefix_cache && block_end < prompt_tokens;
            match self.owners[page as usize] {
                _ if kind.is_state() => self.claim(page, Owner::State(slot)),
                Owner::Kv { adapter: a, group: g, entry: e, .. }
                    if may_share && (a, g, e) == (adapter, group, entry) => {}
                _ => self.claim(page, Owner::Kv { adapter, group, entry, rows: 0 }),
            }
        }
    }

    /// Every block that a row of the chunk reads must still be there, with all the rows before the chunk and no more.
    fn kv(&mut self, step: &Step, chunk: &Chunk, capped: &mut HashSet<PageId>) {
        let size = self.config.block_tokens;
        for (&group, table) in self.config.cache_groups.iter().zip(self.slots.get(chunk.slot).1) {
            let Some(first) = first_read(group, chunk.start) else { continue };
            for index in first / size..chunk.end().div_ceil(size) {
                let rows_before = |position: u32| position.saturating_sub(index * size).min(size);
                for &page in block(table, group, index) {
                    let Some(Owner::Kv { rows, .. }) = self.owners.get_mut(page as usize) else {
                        panic!("page {page} is read, but holds no KV")
                    };
                    assert_eq!(*rows, rows_before(chunk.start), "page {page} has two owners, or lacks rows");
                    *rows = rows_before(chunk.first_draft());
                    if chunk.drafts > 0 {
                        self.drafted.entry((step.id, chunk.slot)).or_default().push((page, index * size));
                    }
                    self.last_named[page as usize] = step.id;
                    if self.config.max_kv_tokens.is_some() {
                        capped.insert(page);
                    }
                }
            }
        }
    }

    fn state(&mut self, step: &Step, chunk: &Chunk) {
        let [restores, snapshots] = [&step.restores, &step.snapshots]
            .map(|all| all.iter().filter(|it| it.slot == chunk.slot).collect::<Vec<_>>());
        let Some(group) = self.config.cache_groups.iter().position(|group| group.is_state()) else {
            return assert!(restores.is_empty() && snapshots.is_empty(), "there is no state to copy");
        };
        let (admission, tables) = self.slots.get(chunk.slot);
        let (prompt_tokens, own) = (admission.prompt_tokens, tables[group].clone());
        let is_first = step.admissions.iter().any(|admission| admission.slot == chunk.slot);
        assert_eq!(restores.len(), usize::from(is_first && chunk.start > 0), "a restore is missing or out of place");
        assert!(snapshots.len() <= 1, "a chunk has several snapshots");
        assert!(own.iter().all(|&page| self.owners[page as usize] == Owner::State(chunk.slot)), "a state is gone");

        for restore in &restores {
            let is_right = |&page: &PageId| {
                matches!(self.owners[page as usize],
                    Owner::Snapshot { position, taken_in } if position == chunk.start && taken_in < step.id)
            };
            assert!(
                restore.position == chunk.start && restore.pages.iter().all(is_right),
                "the wrong snapshot is restored"
            );
        }
        for snapshot in &snapshots {
            let position = snapshot.position;
            let is_aligned =
                [self.config.chunk_grid, self.config.block_tokens].iter().all(|&n| position.is_multiple_of(n));
            let is_inside = chunk.start < position && position <= chunk.end() && position < prompt_tokens;
            assert!(is_aligned && is_inside && self.config.prefix_cache, "a snapshot is out of place");
            snapshot.pages.iter().for_each(|&page| self.claim(page, Owner::Snapshot { position, taken_in: step.id }));
        }
        for pages in restores.iter().chain(&snapshots).map(|it| &it.pages).chain([&own]) {
            assert_eq!(pages.len() as u32, self.config.cache_groups[group].pages());
            pages.iter().for_each(|&page| self.last_named[page as usize] = step.id);
        }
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
            Owner::Kv { .. } | Owner::State(_) | Owner::Snapshot { .. } => {}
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
