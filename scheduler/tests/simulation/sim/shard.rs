//! A fake shard that knows only what the commands tell it.
//!
//! A step runs as late as it could, when it is reported, while pages are overwritten as early as they could be, when
//! the command arrives. So a wrong page, an early reuse or a wrong placeholder gives a wrong token.

use std::collections::HashMap;

use lorax_scheduler::{AdapterHandle, Admission, CacheGroup, Config, Event, PageId, RequestId, Scored, Slot, Step};

use super::model::{attend, kv_row, label, mix, penalise, sample, score, weights_page};

pub struct Chunk<'a> {
    pub slot: Slot,
    pub start: u32,
    pub tokens: &'a [i32],
    pub samples: bool,
    pub drafts: u32,
}

impl Chunk<'_> {
    pub fn end(&self) -> u32 {
        self.start + self.tokens.len() as u32
    }

    pub fn first_draft(&self) -> u32 {
        self.end() - self.drafts
    }
}

pub fn chunks(step: &Step) -> Vec<Chunk<'_>> {
    let mut rest = step.tokens.as_slice();
    let chunk = |i: usize| {
        let tokens = rest.split_off(..step.chunk_lengths[i] as usize).expect("a chunk lacks tokens");
        let drafts = step.chunk_drafts.get(i).copied().unwrap_or(0);
        Chunk { slot: step.chunk_slots[i], start: step.chunk_starts[i], tokens, samples: step.chunk_samples[i], drafts }
    };
    let chunks = (0..step.chunk_slots.len()).map(chunk).collect();
    assert!(rest.is_empty(), "tokens belong to no chunk");
    chunks
}

/// A slot's block table in each group. Entries that were never written hold a page that does not exist.
pub type Tables = Vec<Vec<PageId>>;

#[derive(Default)]
pub struct Slots(HashMap<Slot, (Admission, Tables)>);

impl Slots {
    pub fn apply(&mut self, step: &Step, groups: usize) {
        for admission in &step.admissions {
            self.0.insert(admission.slot, (admission.clone(), vec![Vec::new(); groups]));
        }
        for (i, slot) in step.block_slots.iter().enumerate() {
            let (_, tables) = self.0.get_mut(slot).expect("a block is written to a slot that was never given");
            let (table, entry) = (&mut tables[step.block_groups[i] as usize], step.block_indices[i] as usize);
            assert!(table.is_empty() || entry == table.len(), "blocks are written once, in order");
            table.resize(entry, PageId::MAX);
            table.push(step.block_pages[i]);
        }
    }

    pub fn get(&self, slot: Slot) -> (&Admission, &Tables) {
        let (admission, tables) = &self.0[&slot];
        (admission, tables)
    }
}

/// The pages of one block, or of a state.
pub fn block(table: &[PageId], group: CacheGroup, index: u32) -> &[PageId] {
    &table[(index * group.pages()) as usize..][..group.pages() as usize]
}

/// Makes each page of a block hold something different, so that one cannot stand in for another.
fn tag(group: usize, page_of_block: usize) -> u64 {
    (group << 16 | page_of_block) as u64
}

const POISON: u64 = 0xdead;

pub struct Shard {
    config: Config,
    vocabulary: u32,
    /// A page has a word for each row of KV. A state's page uses its first, and an adapter's page all.
    words: Vec<u64>,
    adapters: HashMap<AdapterHandle, Vec<PageId>>,
    slots: Slots,
    last_sampled: HashMap<Slot, u32>,
    histories: HashMap<Slot, Vec<u32>>,
    /// The sampling settings, which the router would add to each admission.
    pub seeds: HashMap<RequestId, u64>,
    pub pooled_from: HashMap<RequestId, u32>,
    /// Answers that a grammar forces from their first token to their last.
    pub forced: HashMap<RequestId, Vec<u32>>,
    /// Requests with this adapter get logits that are not finite.
    pub diverged: Option<AdapterHandle>,
}

impl Shard {
    pub fn new(config: &Config, vocabulary: u32) -> Self {
        Self {
            config: config.clone(),
            seeds: HashMap::new(),
            pooled_from: HashMap::new(),
            forced: HashMap::new(),
            vocabulary,
            words: vec![POISON; (config.device_pages * config.block_tokens) as usize],
            adapters: HashMap::new(),
            slots: Slots::default(),
            last_sampled: HashMap::new(),
            histories: HashMap::new(),
            diverged: None,
        }
    }

    pub fn poison(&mut self, pages: &[PageId]) {
        for &page in pages {
            self.fill(page, POISON);
        }
    }

    pub fn begin_upload(&mut self, adapter: AdapterHandle, pages: &[PageId]) {
        self.poison(pages);
        self.adapters.insert(adapter, pages.to_vec());
    }

    pub fn finish_upload(&mut self, adapter: AdapterHandle) {
        for (index, page) in self.adapters[&adapter].clone().into_iter().enumerate() {
            self.fill(page, weights_page(adapter, index));
        }
    }

    /// No chunk sees what another chunk of the same step writes.
    pub fn run(&mut self, step: &Step) -> Event {
        self.slots.apply(step, self.config.cache_groups.len());
        self.histories.extend(step.admissions.iter().map(|admission| (admission.slot, admission.history.clone())));
        let (mut writes, mut samples, mut scores, mut pooled) = (Vec::new(), Vec::new(), Vec::new(), Vec::new());
        let (mut accepted, mut forced) = (Vec::new(), HashMap::new());
        for chunk in chunks(step) {
            let rows = self.forward(step, &chunk);
            self.store(step, &chunk, &rows, &mut writes);
            for scoring in step.scorings.iter().filter(|scoring| scoring.slot == chunk.slot) {
                let rows = &rows[(scoring.start - chunk.start) as usize..];
                scores.extend(rows.iter().zip(&scoring.targets).map(|(&row, &target)| score(row, target)));
            }
            if step.pooled_slots.contains(&chunk.slot) {
                pooled.push(self.pool(&chunk, &rows));
            }
            if chunk.samples {
                let mut position = chunk.first_draft();
                samples.push(self.sample(&chunk, &rows, position));
                while chunk.tokens.get((position - chunk.start) as usize)
                    == Some(&(self.last_sampled[&chunk.slot] as i32))
                {
                    position += 1;
                    samples.push(self.sample(&chunk, &rows, position));
                }
                accepted.push(position - chunk.first_draft());
                let Admission { request, prompt_tokens, .. } = self.slots.get(chunk.slot).0;
                if let Some(answer) = self.forced.get(request) {
                    let ahead =
                        answer.iter().skip((position + 1 - prompt_tokens) as usize).take(step.look_ahead as usize);
                    forced.insert(samples.len() as u32 - 1, ahead.copied().collect());
                }
            }
        }
        for (word, content) in writes {
            self.words[word] = content;
        }
        if accepted.iter().all(|&count| count == 0) {
            accepted.clear();
        }
        let entries = samples.into_iter().chain(scores).map(Ok).collect();
        Event::StepFinished { id: step.id, entries, pooled, accepted, forced }
    }

    /// The chunk's rows. They follow from the row before it, on which every group must agree.
    fn forward(&self, step: &Step, chunk: &Chunk) -> Vec<u64> {
        let (admission, tables) = self.slots.get(chunk.slot);
        let weight_pages = admission.adapter.iter().flat_map(|adapter| &self.adapters[adapter]);
        let weights = weight_pages.map(|&page| self.words[self.word(page, 0)]).fold(0, mix);
        let weights = mix(weights, admission.long_rope.into());

        let restored = step.restores.iter().find(|restore| restore.slot == chunk.slot);
        let previous = self.config.cache_groups.iter().enumerate().map(|(number, group)| match chunk.start {
            0 => 0,
            _ if group.is_state() => self.read(number, restored.map_or(&tables[number], |it| &it.pages), 0),
            start => self.read_kv(tables, number, start - 1),
        });
        let mut row = previous.reduce(|one, other| if one == other { one } else { POISON }).expect("there is a group");
        let next = |(position, &token): (u32, &i32)| {
            let token = if token == Step::LAST_SAMPLED { self.last_sampled[&chunk.slot] } else { token as u32 };
            row = kv_row(row, token, weights, position >= admission.prompt_tokens);
            row
        };
        (chunk.start..).zip(chunk.tokens).map(next).collect()
    }

    fn store(&self, step: &Step, chunk: &Chunk, rows: &[u64], writes: &mut Vec<(usize, u64)>) {
        let (size, tables) = (self.config.block_tokens, self.slots.get(chunk.slot).1);
        for (number, &group) in self.config.cache_groups.iter().enumerate() {
            let mut write = |pages: &[PageId], offset, position: u32| {
                for (k, &page) in pages.iter().enumerate() {
                    writes.push((self.word(page, offset), rows[(position - chunk.start) as usize] ^ tag(number, k)));
                }
            };
            if group.is_state() {
                write(&tables[number], 0, chunk.first_draft() - 1);
                for snapshot in step.snapshots.iter().filter(|snapshot| snapshot.slot == chunk.slot) {
                    write(&snapshot.pages, 0, snapshot.position - 1);
                }
            } else {
                for position in chunk.start..chunk.end() {
                    write(block(&tables[number], group, position / size), position % size, position);
                }
            }
        }
    }

    fn pool(&self, chunk: &Chunk, rows: &[u64]) -> Vec<f32> {
        let admission = self.slots.get(chunk.slot).0;
        let skipped = self.pooled_from[&admission.request].saturating_sub(chunk.start);
        let diverged = self.diverged.is_some() && self.diverged == admission.adapter;
        rows[skipped as usize..].iter().map(|&row| if diverged { f32::NAN } else { label(row) }).collect()
    }

    /// Draws the token at position `end`.
    fn sample(&mut self, chunk: &Chunk, rows: &[u64], end: u32) -> Scored {
        let (admission, tables) = self.slots.get(chunk.slot);
        let attended = attend(&self.config, end - 1, |group, position| match position.checked_sub(chunk.start) {
            Some(row) => rows[row as usize],
            None => self.read_kv(tables, group, position),
        });
        let (mut seed, history) = (self.seeds[&admission.request], self.histories.entry(chunk.slot).or_default());
        if !admission.history.is_empty() {
            seed = penalise(seed, history.iter().copied());
        }
        let (token, logprob) = sample(attended, rows[(end - 1 - chunk.start) as usize], seed, self.vocabulary);
        history.push(token);
        self.last_sampled.insert(chunk.slot, token);
        let diverged = self.diverged.is_some() && self.diverged == admission.adapter;
        Scored { token, logprob: if diverged { f32::NAN } else { logprob }, alternatives: Vec::new(), rank: None }
    }

    fn read_kv(&self, tables: &Tables, group: usize, position: u32) -> u64 {
        let size = self.config.block_tokens;
        self.read(group, block(&tables[group], self.config.cache_groups[group], position / size), position % size)
    }

    /// The row that these pages hold, if they all hold the same.
    fn read(&self, group: usize, pages: &[PageId], offset: u32) -> u64 {
        let row = |k: usize| self.words[self.word(pages[k], offset)] ^ tag(group, k);
        if pages.len() == 1 || (1..pages.len()).all(|k| row(k) == row(0)) { row(0) } else { POISON }
    }

    fn word(&self, page: PageId, offset: u32) -> usize {
        (page * self.config.block_tokens + offset) as usize
    }

    fn fill(&mut self, page: PageId, content: u64) {
        let first = self.word(page, 0);
        self.words[first..][..self.config.block_tokens as usize].fill(content);
    }
}
