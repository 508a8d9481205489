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

    /// Takes the oldest entry of the party that holds least, and has that party hold one more. Equals take turns.
    pub fn serve_least(&mut self) -> Option<T> {
        self.clock += 1;
        let (tenant, account) = least(&mut self.tenants)?;
        let (work, queue) = least(&mut account.within)?;
        (queue.since, account.since) = (self.clock, self.clock);
        self.edit(Party { tenant, work }, |queue| {
            queue.held += 1;
            queue.within.pop_first().map(|(_, entry)| entry)
        })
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

fn least<K: Copy, W>(accounts: &mut HashMap<K, Account<W>>) -> Option<(K, &mut Account<W>)> {
    let waiting = accounts.iter_mut().filter(|(_, account)| account.entries > 0);
    waiting.min_by_key(|(_, account)| (account.held, account.since)).map(|(&key, account)| (key, account))
}
