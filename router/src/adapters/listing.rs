//! Says which adapters the server has. Everything here blocks on the file system.

use std::collections::{BTreeMap, HashMap};
use std::path::Path;

use lorax_scheduler::{AdapterHandle, Tier};

use super::naming::Part;
use super::store::Record;
use super::{Adapters, Reference, Version};
use crate::caller::{Caller, Role};
use crate::error::Result;

pub struct Listed {
    pub name: String,
    pub version: String,
    pub rank: u32,
    pub bytes: u64,
    /// `None` if it has none, or has not been read since the start.
    pub expert_bytes: Option<u64>,
    pub base_model_name: Option<String>,
    /// `None` is the disk.
    pub tier: Option<Tier>,
    pub is_merge: bool,
}

/// An adapter that a request can have by its name alone.
pub struct Named {
    /// Its id at its source.
    pub root: String,
    /// In seconds since 1970, if it was stored.
    pub created: Option<u64>,
}

impl Adapters {
    /// The stored adapters, and the others that have been used and are still cached, in order of name. Those that
    /// were fetched with a caller's token are shown to the admin alone.
    pub fn list(&self, caller: &Caller, tiers: &HashMap<AdapterHandle, Tier>) -> Result<Vec<Listed>> {
        let listed = |reference: &Reference, version: &Version| Listed {
            name: reference.name.clone(),
            version: version.hash.clone(),
            rank: version.rank,
            bytes: self.pool_bytes(version),
            expert_bytes: Some((version.expert_pages * self.shard.page_bytes as f64).round() as u64)
                .filter(|&it| it > 0),
            base_model_name: version.base_model_name.clone(),
            tier: tiers.get(&version.adapter.handle).copied(),
            is_merge: reference.is_merge(),
        };
        let records = self.records()?;
        let mut by_folder = HashMap::new();
        let mut entries = BTreeMap::new();
        for (reference, version) in self.resolver.answers() {
            let entry = listed(&reference, &version);
            let is_merge = entry.is_merge;
            if let Some(folder) = reference.stored_folders().next().filter(|_| !is_merge) {
                by_folder.insert(folder.to_owned(), entry);
            } else if (caller.role() == Some(Role::Admin) || !reference.has_callers_token())
                && reference.names().all(|name| caller.may_use(name))
                && (is_merge || !records.contains_key(&reference.name))
                && (entry.tier.is_some() || Path::new(&version.packed_path).exists())
            {
                // Merges of the same parts share a name. Otherwise the latest answer, which comes first, stands.
                let key = (reference.name.clone(), reference.source().as_str(), is_merge.then(|| version.hash.clone()));
                entries.entry(key).or_insert(entry);
            }
        }
        for record in records.into_values().filter(|record| caller.may_use(&record.name)) {
            let live = self.store.as_ref().and_then(|store| by_folder.remove(&store.folder_of(&record)));
            let Record { name, version, rank, bytes, base_model_name, .. } = record;
            let unread = Listed {
                name: name.clone(),
                version,
                rank,
                bytes,
                expert_bytes: None,
                base_model_name,
                tier: None,
                is_merge: false,
            };
            entries.insert((name, "", None), live.unwrap_or(unread));
        }
        Ok(entries.into_values().collect())
    }

    /// The public adapters that have been used, those that flags name, and the stored ones.
    pub fn models(&self, caller: &Caller) -> Result<BTreeMap<String, Named>> {
        let mut models = BTreeMap::new();
        for (reference, _) in self.resolver.answers() {
            if let [part] = &reference.parts[..]
                && !reference.is_merge()
                && *part == Part::of_caller(part.id.clone(), None, None, &self.settings)
                && !self.store.as_ref().is_some_and(|store| store.has_seen(&part.name))
            {
                models.insert(part.name.clone(), Named { root: part.id.clone(), created: None });
            }
        }
        for adapter in self.settings.operator_adapters() {
            models.insert(adapter.name.clone(), Named { root: adapter.id.clone(), created: None });
        }
        for (name, record) in self.records()? {
            let folder = self.store.as_ref().map(|store| store.folder_of(&record).display().to_string());
            let root = record.remote.map(|remote| remote.id).or(folder).unwrap_or_default();
            models.insert(name, Named { root, created: Some(record.created) });
        }
        models.retain(|name, _| caller.may_use(name));
        Ok(models)
    }

    fn records(&self) -> Result<HashMap<String, Record>> {
        let Some(store) = &self.store else { return Ok(HashMap::new()) };
        let records = store.records().map_err(|error| store.failure(&error))?;
        Ok(records.into_iter().map(|record| (record.name.clone(), record)).collect())
    }
}
