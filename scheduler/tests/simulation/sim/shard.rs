//! A fake shard that knows only what the commands tell it.
//!
//! A step runs as late as it could, when it is reported, while pages are overwritten as early as they could be, when
//! the command arrives. So a wrong page, an early reuse or a wrong placeholder gives a wrong token.

use std::collections::HashMap;

use lorax_scheduler::{AdapterHandle, Admission, Event, PageId, Scored, Slot, Step};

use super::model::{kv_row, mix, penalise, sample, score, weights_page};

pub struct Chunk<'a> {
    pub slot: Slot,
    pub start: u32,
    pub tokens: &'a [i32],
    pub samples: bool,
}

impl Chunk<'_> {
    pub fn end(&self) -> u32 {
        self.start + self.tokens.len() as u32
    }
}

pub fn chunks(step: &Step) -> Vec<Chunk<'_>> {
    let mut rest = step.tokens.as_slice();
    let chunk = |i: usize| {
        let tokens = rest.split_off(..step.chunk_lengths[i] as usize).expect("a chunk lacks tokens");
        Chunk { slot: step.chunk_slots[i], start: step.chunk_starts[i], tokens, samples: step.chunk_samples[i] }
    };
    let chunks = (0..step.chunk_slots.len()).map(chunk).collect();
    assert!(rest.is_empty(), "tokens belong to no chunk");
    chunks
}

/// The slots and their block tables.
#[derive(Default)]
pub struct Slots(HashMap<Slot, (Admission, Vec<PageId>)>);

impl Slots {
    pub fn apply(&mut self, step: &Step) {
        for admission in &step.admissions {
            self.0.insert(admission.slot, (admission.clone(), Vec::new()));
        }
        for ((slot, &index), &page) in step.block_slots.iter().zip(&step.block_indices).zip(&step.block_pages) {
            let (_, table) = self.0.get_mut(slot).expect("a block is written to a slot that was never given");
            assert_eq!(index as usize, table.len(), "blocks are written once, in order");
            table.push(page);
        }
    }

    pub fn get(&self, slot: Slot) -> (&Admission, &[PageId]) {
        let (admission, table) = &self.0[&slot];
        (admission, table)
    }
}

const POISON: u64 = 0xdead;

pub struct Shard {
    block_tokens: usize,
    vocabulary: u32,
    /// A page has a word for each row of KV. An adapter's page has its content in every word.
    words: Vec<u64>,
    adapters: HashMap<AdapterHandle, Vec<PageId>>,
    slots: Slots,
    last_sampled: HashMap<Slot, u32>,
    histories: HashMap<Slot, Vec<u32>>,
    /// Requests with this adapter get logits that are not finite.
    pub diverged: Option<AdapterHandle>,
}

impl Shard {
    pub fn new(pages: u32, block_tokens: u32, vocabulary: u32) -> Self {
        Self {
            block_tokens: block_tokens as usize,
            vocabulary,
            words: vec![POISON; (pages * block_tokens) as usize],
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
        self.slots.apply(step);
        self.histories.extend(step.admissions.iter().map(|admission| (admission.slot, admission.history.clone())));
        let size = self.block_tokens;
        let (mut writes, mut samples, mut scores) = (Vec::new(), Vec::new(), Vec::new());
        for chunk in chunks(step) {
            let (admission, table) = self.slots.get(chunk.slot);
            let word = |position: usize| table[position / size] as usize * size + position % size;
            let weight_pages = admission.adapter.iter().flat_map(|adapter| &self.adapters[adapter]);
            let weights = weight_pages.map(|&page| self.words[page as usize * size]).fold(0, mix);
            let weights = mix(weights, admission.long_rope.into());

            let start = chunk.start as usize;
            let block_ends = (size - 1..start.saturating_sub(1)).step_by(size);
            let mut earlier_blocks = block_ends.map(|position| self.words[word(position)]).fold(0, mix);
            let mut row = if start == 0 { 0 } else { self.words[word(start - 1)] };
            let scoring = step.scorings.iter().find(|scoring| scoring.slot == chunk.slot);
            for (position, &token) in (start..).zip(chunk.tokens) {
                if position > 0 && position % size == 0 {
                    earlier_blocks = mix(earlier_blocks, row);
                }
                let token = if token == Step::LAST_SAMPLED { self.last_sampled[&chunk.slot] } else { token as u32 };
                row = kv_row(row, token, weights);
                writes.push((word(position), row));
                let target = scoring.and_then(|it| it.targets.get(position.checked_sub(it.start as usize)?));
                scores.extend(target.map(|&target| score(row, target)));
            }
            if chunk.samples {
                let (mut seed, history) = (admission.sampling.seed, self.histories.entry(chunk.slot).or_default());
                if admission.sampling.presence_penalty != 0.0 {
                    seed = penalise(seed, history.iter().copied());
                }
                let (token, logprob) = sample(earlier_blocks, row, seed, self.vocabulary);
                history.push(token);
                let diverged = self.diverged.is_some() && self.diverged == admission.adapter;
                self.last_sampled.insert(chunk.slot, token);
                let logprob = if diverged { f32::NAN } else { logprob };
                samples.push(Scored { token, logprob, alternatives: Vec::new() });
            }
        }
        for (word, row) in writes {
            self.words[word] = row;
        }
        Event::StepFinished { id: step.id, entries: samples.into_iter().chain(scores).map(Ok).collect() }
    }

    fn fill(&mut self, page: PageId, word: u64) {
        self.words[page as usize * self.block_tokens..][..self.block_tokens].fill(word);
    }
}
