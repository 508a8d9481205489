//! What each adapter version has written before, for drafts.
//!
//! Accepted drafts show in a request's timing and in its usage. So histories are kept apart as cached prefixes are: by
//! tenant, version and salt.

use std::collections::{BTreeMap, HashMap};

use super::Drafter;
use super::chances::Chances;
use super::index::{BREAK, Context, SuffixIndex};
use crate::{AdapterHandle, CacheSalt, TenantId};

/// Of all histories together. A token takes 36 to 72 bytes.
const MAX_TOKENS: usize = 1 << 20;
/// What a history counts for besides its tokens, so that their number is bounded too.
const OVERHEAD_TOKENS: usize = 32;

/// Which of a tenant's histories.
type Key = (Option<AdapterHandle>, Option<CacheSalt>);

#[derive(Default)]
pub(crate) struct History {
    pub(super) index: SuffixIndex,
    /// What its next request starts from.
    pub(super) chances: Chances,
    last_written: u64,
}

impl History {
    fn size(&self) -> usize {
        self.index.tokens().len() + OVERHEAD_TOKENS
    }
}

#[derive(Default)]
struct OfTenant {
    histories: HashMap<Key, History>,
    by_age: BTreeMap<u64, Key>,
    size: usize,
}

impl OfTenant {
    fn remove(&mut self, key: Key) -> Option<History> {
        let history = self.histories.remove(&key)?;
        self.by_age.remove(&history.last_written);
        self.size -= history.size();
        Some(history)
    }
}

#[derive(Default)]
pub(crate) struct Histories {
    tenants: BTreeMap<TenantId, OfTenant>,
    writes: u64,
}

impl Histories {
    pub fn get(&self, tenant: TenantId, key: Key) -> Option<&History> {
        self.tenants.get(&tenant)?.histories.get(&key)
    }

    /// Adds an output, after the last few tokens of its prompt, by which the next output's beginning is found.
    pub fn add(&mut self, tenant: TenantId, key: Key, prompt: &[u32], output: &[u32], drafter: &Drafter) {
        let own = self.tenants.entry(tenant).or_default();
        let mut history = own.remove(key).unwrap_or_default();
        history.index.extend(&[&Context::after(prompt).0, output, &[BREAK]].concat());
        history.chances.learn_from(&drafter.chances);
        self.writes += 1;
        history.last_written = self.writes;
        own.by_age.insert(self.writes, key);
        own.size += history.size();
        own.histories.insert(key, history);

        // The tenant that holds the most loses its least recently written, so a flood of salts costs only its sender.
        while self.tenants.values().map(|tenant| tenant.size).sum::<usize>() > MAX_TOKENS {
            let largest = self.tenants.values_mut().max_by_key(|tenant| tenant.size).expect("there is a tenant");
            let (_, &oldest) = largest.by_age.first_key_value().expect("it has a history");
            largest.remove(oldest);
        }
    }

    pub fn forget(&mut self, adapter: AdapterHandle) {
        for tenant in self.tenants.values_mut() {
            let keys: Vec<_> = tenant.histories.keys().copied().filter(|key| key.0 == Some(adapter)).collect();
            keys.into_iter().for_each(|key| drop(tenant.remove(key)));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_tenant_that_floods_the_histories_loses_only_its_own_oldest() {
        let (mut histories, drafter) = (Histories::default(), Drafter::new(&[], None, None));
        let (quiet, flooder, salted) = (TenantId(1), TenantId(2), |n| (None, Some(CacheSalt([n; 16]))));
        histories.add(quiet, salted(0), &[1], &[2, 3], &drafter);
        for n in 0..18 {
            histories.add(flooder, salted(n), &[1], &[7; 60_000], &drafter);
        }
        let kept = [(quiet, 0), (flooder, 0), (flooder, 1)].map(|(who, n)| histories.get(who, salted(n)).is_some());
        assert_eq!(kept, [true, false, true]);
    }
}
