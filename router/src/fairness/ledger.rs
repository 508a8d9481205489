//! Who holds how much of something, and who waits for it. No I/O and no clock.

use std::collections::{BTreeMap, HashMap};

use super::Party;
use crate::caller::Tenant;

/// Numbers rise with time, and each names one entry.
pub type Ticket = u64;

/// A party is listed only while it holds something or has entries, so an idle one saves up no credit.
pub struct Ledger<T> {
    tenants: HashMap<Tenant, Account<Queues<T>>>,
    clock: Ticket,
}

type Queues<T> = HashMap<u64, Account<Entries<T>>>;
type Entries<T> = BTreeMap<Ticket, T>;

struct Account<Within> {
    held: usize,
    entries: usize,
    /// When it was last served, or else when it arrived.
    since: Ticket,
    within: Within,
}

impl<Within: Default> Account<Within> {
    fn new(since: Ticket) -> Self {
        Self { held: 0, entries: 0, since, within: Within::default() }
    }
}

impl<T> Ledger<T> {
    pub fn new() -> Self {
        Self { tenants: HashMap::new(), clock: 0 }
    }

    pub fn push(&mut self, party: Party, entry: T) -> Ticket {
        self.clock += 1;
        let ticket = self.clock;
        self.edit(party, |queue| queue.within.insert(ticket, entry));
        ticket
    }

    pub fn remove(&mut self, party: Party, ticket: Ticket) -> Option<T> {
        self.edit(party, |queue| queue.within.remove(&ticket))
    }

    /// Says that something which `party` holds has gone from one size to another.
    pub fn resize(&mut self, party: Party, from: usize, to: usize) {
        self.edit(party, |queue| queue.held = queue.held - from + to);
    }

    pub fn has(&self, party: Party, ticket: Ticket) -> bool {
        self.queue(party).is_some_and(|queue| queue.within.contains_key(&ticket))
    }

    pub fn held_by(&self, party: Party) -> usize {
        self.queue(party).map_or(0, |queue| queue.held)
    }

    /// Among those that have entries: the tenant that holds least, and its party that holds least. Equals take turns.
    pub fn neediest(&self) -> Option<Party> {
        let (&tenant, account) = with_entries(&self.tenants).min_by_key(|(_, it)| (it.held, it.since))?;
        let (&work, _) = with_entries(&account.within).min_by_key(|(_, it)| (it.held, it.since))?;
        Some(Party { tenant, work })
    }

    /// Takes the party's oldest entry, and has the party hold one more.
    pub fn serve(&mut self, party: Party) -> Option<T> {
        let tenant = self.tenants.get_mut(&party.tenant)?;
        let (_, entry) = tenant.within.get_mut(&party.work)?.within.pop_first()?;
        self.clock += 1;
        let now = self.clock;
        tenant.since = now;
        self.edit(party, |queue| (queue.held, queue.since) = (queue.held + 1, now));
        Some(entry)
    }

    /// The newest entry of whoever must give way for `asker` to hold `more`. That is another tenant, if one holds more
    /// than the asker's then would. Failing that, it is another party of the asker's tenant, by the same rule.
    pub fn must_yield(&self, asker: Party, more: usize) -> Option<(Party, Ticket)> {
        let own = self.tenants.get(&asker.tenant);
        let (&tenant, account, to_beat) = match with_entries(&self.tenants).max_by_key(|(_, it)| it.held)? {
            (other, account) if account.held > own.map_or(0, |own| own.held) + more => (other, account, 0),
            _ => (&asker.tenant, own?, self.held_by(asker) + more),
        };
        let (&work, queue) = with_entries(&account.within).max_by_key(|(_, it)| (it.held, it.since))?;
        let (&ticket, _) = queue.within.last_key_value().filter(|_| queue.held > to_beat)?;
        Some((Party { tenant, work }, ticket))
    }

    fn queue(&self, party: Party) -> Option<&Account<Entries<T>>> {
        self.tenants.get(&party.tenant)?.within.get(&party.work)
    }

    /// Keeps the tenant's sums right, and drops the accounts that end up empty.
    fn edit<R>(&mut self, party: Party, change: impl FnOnce(&mut Account<Entries<T>>) -> R) -> R {
        let tenant = self.tenants.entry(party.tenant).or_insert_with(|| Account::new(self.clock));
        let queue = tenant.within.entry(party.work).or_insert_with(|| Account::new(self.clock));
        tenant.held -= queue.held;
        tenant.entries -= queue.entries;
        let result = change(queue);
        queue.entries = queue.within.len();
        tenant.held += queue.held;
        tenant.entries += queue.entries;
        if queue.held + queue.entries == 0 {
            tenant.within.remove(&party.work);
        }
        if tenant.within.is_empty() {
            self.tenants.remove(&party.tenant);
        }
        result
    }
}

fn with_entries<K, W>(accounts: &HashMap<K, Account<W>>) -> impl Iterator<Item = (&K, &Account<W>)> {
    accounts.iter().filter(|(_, account)| account.entries > 0)
}
