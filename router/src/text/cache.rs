//! Builds adapters' `Text` from the files in their packed files, once for each content.
//!
//! A parsed tokenizer takes tens of megabytes, so adapters share one wherever they can, and the cache is bounded by
//! memory. One tokenizer is built at a time; an adapter that brings none waits for none.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::hash::{BuildHasher, RandomState};
use std::os::unix::fs::FileExt;
use std::panic::AssertUnwindSafe;
use std::sync::{Arc, Mutex, Weak};

use futures_util::FutureExt;
use lru::LruCache;

use super::added::additions;
use super::files::{self, BrokenFile, CONFIG_FILES, Files, TOKENIZER};
use super::{Base, Templates, Text, Tokenizer};
use crate::adapters::PackedAdapter;
use crate::blocking::{self, Workers};
use crate::caller::Tenant;
use crate::error::Quoted;
use crate::fairness::{Flights, Line, Party};
use crate::pb;

/// An estimate, which leaves out what only running requests hold.
const CACHE_BYTES: u64 = 1 << 30;
/// A tokenizer's tables, for each token of its vocabulary.
const BYTES_PER_TOKEN: u64 = 400;
/// What any entry is counted as, besides its files.
const ENTRY_BYTES: u64 = 256 << 10;
/// For an adapter that brings a whole vocabulary. Gemma 3's, among the largest, has 32 MiB.
const MAX_TOKENIZER_BYTES: u64 = 64 << 20;
const BUILDS_AT_ONCE: usize = 4;
const MAX_CONFIG_BYTES: u64 = 16 << 20;

#[derive(Clone, Debug)]
pub enum Fault {
    /// The adapter's own file is at fault.
    Broken(BrokenFile),
    /// The packed adapter does not hold what the loader wrote.
    Damaged,
}

impl From<BrokenFile> for Fault {
    fn from(file: BrokenFile) -> Self {
        Self::Broken(file)
    }
}

type Outcome = Result<Arc<Text>, Fault>;

/// The size of the vocabulary, and each file's name and hash.
type Key = (u32, Vec<(String, String)>);

struct Entry {
    /// The last to use it.
    tenant: Tenant,
    outcome: Outcome,
    config_bytes: u64,
    tokenizer_bytes: u64,
}

pub struct Texts {
    base: Base,
    entries: Mutex<LruCache<Key, Entry>>,
    tokenizers: Mutex<HashMap<String, Weak<Tokenizer>>>,
    builds: Flights<Key, Outcome>,
    /// The builds of adapters that bring a tokenizer.json, and of the rest.
    with_tokenizer: Line,
    without_tokenizer: Line,
    building_tokenizer: Line,
    /// Secret, so that nobody can write added tokens whose key is another adapter's.
    hasher: RandomState,
    workers: Workers,
}

impl Texts {
    pub fn new(base: Base, workers: Workers) -> Arc<Self> {
        Arc::new(Self {
            base,
            entries: Mutex::new(LruCache::unbounded()),
            tokenizers: Mutex::default(),
            builds: Flights::new(),
            with_tokenizer: Line::new(BUILDS_AT_ONCE),
            without_tokenizer: Line::new(BUILDS_AT_ONCE),
            building_tokenizer: Line::new(1),
            hasher: RandomState::new(),
            workers,
        })
    }

    pub fn of_base(&self) -> &Arc<Text> {
        &self.base.text
    }

    pub async fn of(self: &Arc<Self>, tenant: Tenant, packed: &Arc<PackedAdapter>) -> Outcome {
        let (files, base) = (&packed.version.text_files, &self.base.text);
        let vocab_size = Some(packed.version.vocab_size).filter(|&size| size > 0).unwrap_or(base.vocab_size);
        if files.is_empty() && vocab_size == base.vocab_size {
            return Ok(base.clone());
        }
        let key: Key = (vocab_size, files.iter().map(|file| (file.name.clone(), file.hash.clone())).collect());
        if let Some(entry) = self.entries.lock().unwrap().get_mut(&key) {
            entry.tenant = tenant;
            return entry.outcome.clone();
        }
        let brings_tokenizer = files.iter().any(|file| file.name == TOKENIZER);
        let line = if brings_tokenizer { &self.with_tokenizer } else { &self.without_tokenizer };
        let party = Party::new(tenant, &packed.version.hash);
        self.builds
            .share(key.clone(), line, party, self.clone().build_and_keep(party, key, packed.clone()).boxed())
            .await
    }

    async fn build_and_keep(self: Arc<Self>, party: Party, key: Key, packed: Arc<PackedAdapter>) -> Outcome {
        let bytes = |tokenizer: bool| {
            let files = packed.version.text_files.iter().filter(|file| (file.name == TOKENIZER) == tokenizer);
            files.map(|file| file.length).sum()
        };
        let (config_bytes, tokenizer_bytes) = (bytes(false), bytes(true));
        let built = AssertUnwindSafe(self.build(party, packed, key.0, config_bytes)).catch_unwind().await;
        let outcome =
            built.unwrap_or_else(|_| Err(BrokenFile::new(TOKENIZER, "the tokenizers library failed on it").into()));
        if !matches!(outcome, Err(Fault::Damaged)) {
            let mut entries = self.entries.lock().unwrap();
            entries.put(key, Entry { tenant: party.tenant, outcome: outcome.clone(), config_bytes, tokenizer_bytes });
            let evicted = evict(&mut entries, &self.base.text.tokenizer, CACHE_BYTES);
            // Freeing a tokenizer takes tens of milliseconds.
            tokio::task::spawn_blocking(move || drop(evicted));
        }
        outcome
    }

    async fn build(
        self: &Arc<Self>,
        party: Party,
        packed: Arc<PackedAdapter>,
        vocab_size: u32,
        config_bytes: u64,
    ) -> Outcome {
        let held = packed.clone();
        let mut own = self.workers.run(party, config_bytes as usize, move || read_files(&held)).await?;
        // Trainers save a copy of the base's template, which is not to undo `--tokenizer-config-path`.
        own.templates.take_if(|it| self.base.shipped_templates.as_ref().is_some_and(|base| it.reads_as(base)));

        let own = Arc::new(own);
        let tokenizer = self.tokenizer(party, packed, &own).await?;
        let end_tokens = own.end_tokens().unwrap_or_else(|| self.base.text.end_tokens.clone());
        if let Some(name) = own.eos_token().filter(|name| tokenizer.id_of(name).is_none()) {
            let cause = format!("its `eos_token`, {}, is not a token of its {TOKENIZER}", Quoted(name));
            return Err(BrokenFile::new(files::TOKENIZER_CONFIG, cause).into());
        }
        let templates = own.templates.as_ref().map(|sources| Arc::new(Templates::of_adapter(sources)));
        let templates = templates.unwrap_or_else(|| self.base.text.templates.clone());
        let files = self.base.files.under(&own);
        let new_text = move || Arc::new(Text::new(tokenizer, end_tokens, vocab_size, templates, &files));
        Ok(self.workers.run(party, config_bytes as usize, new_text).await)
    }

    async fn tokenizer(
        &self,
        party: Party,
        packed: Arc<PackedAdapter>,
        own: &Arc<Files>,
    ) -> Result<Arc<Tokenizer>, Fault> {
        let plain = match packed.version.text_files.iter().find(|file| file.name == TOKENIZER).cloned() {
            None => self.base.text.tokenizer.clone(),
            Some(file) => {
                let (key, base) = (file.hash.clone(), self.base.text.tokenizer.clone());
                let parse = move |key| {
                    let json = read(&packed, &file, MAX_TOKENIZER_BYTES)?;
                    Ok(base.with_own(&json, key).map_err(|error| BrokenFile::new(TOKENIZER, error))?)
                };
                self.share(party, key, parse).await?
            }
        };
        let (tokenizer, files, hasher) = (plain.clone(), own.clone(), self.hasher.clone());
        let compare = move || {
            let additions = additions(&tokenizer, &files);
            (format!("{}+{:016x}", tokenizer.key(), hasher.hash_one(format!("{additions:?}"))), additions)
        };
        let (key, additions) = blocking::run(compare).await;
        if additions.is_empty() {
            return Ok(plain);
        }
        let file = if own.described_tokens.is_empty() { files::ADDED_TOKENS } else { files::TOKENIZER_CONFIG };
        let extend = move |key| {
            let misfit = |error| BrokenFile::new(file, format!("its added tokens do not fit {TOKENIZER}: {error}"));
            Ok(plain.with(additions, key).map_err(misfit)?)
        };
        self.share(party, key, extend).await
    }

    /// The tokenizer with this key, which is built only if nothing holds it.
    async fn share(
        &self,
        party: Party,
        key: String,
        build: impl FnOnce(String) -> Result<Tokenizer, Fault> + Send + 'static,
    ) -> Result<Arc<Tokenizer>, Fault> {
        let held = || self.tokenizers.lock().unwrap().get(&key).and_then(Weak::upgrade);
        if let Some(tokenizer) = held() {
            return Ok(tokenizer);
        }
        let turn = self.building_tokenizer.turn(party).await;
        if let Some(tokenizer) = held() {
            return Ok(tokenizer);
        }
        let name = key.clone();
        // The job holds the turn, since it runs on even if its clients leave.
        let (built, _turn) = blocking::run(move || (build(name), turn)).await;
        let tokenizer = Arc::new(built?);
        let mut tokenizers = self.tokenizers.lock().unwrap();
        tokenizers.retain(|_, tokenizer| tokenizer.strong_count() > 0);
        tokenizers.insert(key, Arc::downgrade(&tokenizer));
        Ok(tokenizer)
    }
}

/// Until the rest fit, removes the oldest entry of the tenant that holds the most. The newest of all always stays.
fn evict(entries: &mut LruCache<Key, Entry>, base: &Arc<Tokenizer>, room: u64) -> Vec<Entry> {
    std::iter::from_fn(|| {
        let held = bytes_by_tenant(entries, base);
        let is_full = held.values().sum::<u64>() > room;
        // Entries come newest first, and `max_by_key` gives the last of equals.
        let (key, _) = is_full.then(|| entries.iter().skip(1).max_by_key(|(_, entry)| held[&entry.tenant]))??;
        entries.pop(&key.clone())
    })
    .collect()
}

/// A shared tokenizer counts once, against the last to use it.
fn bytes_by_tenant(entries: &LruCache<Key, Entry>, base: &Arc<Tokenizer>) -> HashMap<Tenant, u64> {
    let (mut held, mut counted) = (HashMap::new(), HashSet::from([Arc::as_ptr(base)]));
    for (_, entry) in entries {
        let bytes = held.entry(entry.tenant).or_default();
        *bytes += ENTRY_BYTES + entry.config_bytes;
        if let Ok(text) = &entry.outcome
            && counted.insert(Arc::as_ptr(&text.tokenizer))
        {
            *bytes += u64::from(text.vocab_size) * BYTES_PER_TOKEN + 4 * entry.tokenizer_bytes;
        }
    }
    held
}

fn read_files(packed: &PackedAdapter) -> Result<Files, Fault> {
    let mut contents = BTreeMap::new();
    for file in packed.version.text_files.iter().filter(|file| CONFIG_FILES.contains(&file.name.as_str())) {
        contents.insert(file.name.as_str(), read(packed, file, MAX_CONFIG_BYTES)?);
    }
    Ok(Files::parse(&contents)?)
}

fn read(packed: &PackedAdapter, file: &pb::TextFile, limit: u64) -> Result<Vec<u8>, Fault> {
    if file.length > limit {
        return Err(BrokenFile::new(&file.name, format!("it is over the limit of {} MiB", limit >> 20)).into());
    }
    let mut bytes = vec![0; file.length as usize];
    let whole = packed.file().read_exact_at(&mut bytes, file.offset).is_ok();
    if whole && crc32fast::hash(&bytes) == file.checksum { Ok(bytes) } else { Err(Fault::Damaged) }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::text::tests::{byte_level, wrap};

    fn entry(tenant: u64, tokenizer: &Arc<Tokenizer>) -> Entry {
        let text = Arc::new(Text::new(tokenizer.clone(), Vec::new(), 100_000, Arc::default(), &Files::default()));
        Entry { tenant: Tenant(tenant), outcome: Ok(text), config_bytes: 0, tokenizer_bytes: 0 }
    }

    #[test]
    fn a_flood_of_tokenizers_evicts_only_its_own() {
        let (base, mut entries) = (Arc::new(wrap(byte_level())), LruCache::unbounded());
        for (index, tenant) in (0..).zip([1, 2, 2, 2, 2, 2]) {
            entries.put((index, Vec::new()), entry(tenant, &Arc::new(wrap(byte_level()))));
            evict(&mut entries, &base, 350_000 * BYTES_PER_TOKEN);
        }
        assert_eq!(entries.iter().map(|((index, _), _)| *index).collect::<Vec<_>>(), [5, 4, 0]);
    }

    #[test]
    fn the_oldest_entries_go_and_a_shared_tokenizer_counts_once() {
        let [base, shared, first, second] = [(); 4].map(|()| Arc::new(wrap(byte_level())));
        let mut entries = LruCache::unbounded();
        for (index, tokenizer) in [&first, &second, &shared, &base, &shared, &shared].into_iter().enumerate() {
            entries.put((index as u32, Vec::new()), entry(1, tokenizer));
        }
        evict(&mut entries, &base, 250_000 * BYTES_PER_TOKEN);
        assert_eq!((entries.len(), Arc::strong_count(&first), Arc::strong_count(&second)), (5, 1, 2));
    }
}
