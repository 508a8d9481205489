//! A cache in which one tenant's flood of new entries evicts that tenant's own.

use std::collections::HashMap;
use std::hash::Hash;
use std::sync::{Arc, Mutex};

use lru::LruCache;

use super::{Flights, Line, Party};
use crate::caller::Tenant;
use crate::error::Result;

/// Only finished values take room. A failure is not kept.
pub struct Cache<K, V> {
    capacity: usize,
    entries: Arc<Mutex<Entries<K, V>>>,
    making: Flights<K, Result<Arc<V>>>,
}

/// Each value counts against the tenant that used it last.
type Entries<K, V> = LruCache<K, (Tenant, Arc<V>)>;

impl<K: Clone + Eq + Hash + Send + 'static, V: Send + Sync + 'static> Cache<K, V> {
    /// An eviction reads every entry, so keep `capacity` in the hundreds.
    pub fn new(capacity: usize) -> Self {
        Self { capacity, entries: Arc::new(Mutex::new(LruCache::unbounded())), making: Flights::new() }
    }

    pub fn find(&self, party: Party, key: &K) -> Option<Arc<V>> {
        let mut entries = self.entries.lock().unwrap();
        let (tenant, value) = entries.get_mut(key)?;
        *tenant = party.tenant;
        Some(value.clone())
    }

    /// If the value is missing, it is made on a turn in `line`, once for all who ask meanwhile.
    pub async fn get(
        &self,
        party: Party,
        key: K,
        line: &Line,
        make: impl Future<Output = Result<V>> + Send + 'static,
    ) -> Result<Arc<V>> {
        if let Some(value) = self.find(party, &key) {
            return Ok(value);
        }
        let (entries, capacity, new_key) = (self.entries.clone(), self.capacity, key.clone());
        let make_and_keep = async move {
            let value = Arc::new(make.await?);
            let mut entries = entries.lock().unwrap();
            entries.put(new_key, (party.tenant, value.clone()));
            if entries.len() > capacity {
                evict(&mut entries);
            }
            Ok(value)
        };
        self.making.share(key, line, party, make_and_keep).await
    }
}

/// Removes the least recently used entry of the tenant that has the most.
fn evict<K: Clone + Eq + Hash, V>(entries: &mut Entries<K, V>) {
    let mut counts = HashMap::<Tenant, usize>::new();
    entries.iter().for_each(|(_, (tenant, _))| *counts.entry(*tenant).or_default() += 1);
    // Entries come newest first, and `max_by_key` gives the last of equals.
    if let Some(key) = entries.iter().max_by_key(|(_, (tenant, _))| counts[tenant]).map(|(key, _)| key.clone()) {
        entries.pop(&key);
    }
}
