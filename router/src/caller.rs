//! Who sent a request, and what its key allows.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use ring::digest::{SHA256, digest};

use crate::error::{Error, Kind, Result};

/// Whoever gets one share of the server, and cached prefixes that no other shares.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Tenant(pub u64);

impl Tenant {
    /// Everyone who brings no key, and the server's own requests.
    pub const KEYLESS: Self = Self(0);

    /// Follows the name alone, so that a tenant keeps its place in every line when the keys file is reread.
    fn named(name: &str) -> Self {
        let digest = sha256(name);
        Self(u64::from_le_bytes(std::array::from_fn(|index| digest[index])).max(1))
    }
}

/// `http::access` puts one in each request's extensions. The default is a caller with no key.
#[derive(Clone, Debug, Default)]
pub struct Caller {
    pub tenant: Tenant,
    account: Option<Arc<Account>>,
}

/// Which flag a key came from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Admin,
    /// One of the `--api-key` keys, which share their adapters.
    Team,
    /// A table of the `--keys-file`.
    Tenant,
    /// Reads `/metrics`, and nothing else.
    Metrics,
}

/// What one key allows.
pub struct Account {
    /// What logs and metrics call it.
    pub name: String,
    pub role: Role,
    pub key_digest: [u8; 32],
    /// The adapters that it may use and list.
    pub adapters: Patterns,
    /// The names that it may push, load and delete.
    pub updates: Patterns,
    pub max_requests: Option<usize>,
    /// Carried over when the keys file is reread.
    pub open_requests: Arc<AtomicUsize>,
}

impl std::fmt::Debug for Account {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Account").field("name", &self.name).finish_non_exhaustive()
    }
}

/// Counts against a tenant's `max_requests` for as long as it lives.
pub struct OpenRequest(Arc<AtomicUsize>);

impl Drop for OpenRequest {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Relaxed);
    }
}

impl From<Arc<Account>> for Caller {
    fn from(account: Arc<Account>) -> Self {
        Self { tenant: Tenant::named(&account.name), account: Some(account) }
    }
}

impl Caller {
    /// `None` without a valid key.
    pub fn role(&self) -> Option<Role> {
        self.account.as_ref().map(|account| account.role)
    }

    pub fn name(&self) -> Option<&str> {
        self.account.as_ref().map(|account| account.name.as_str())
    }

    pub fn may_use(&self, adapter: &str) -> bool {
        self.account.as_ref().is_none_or(|account| account.adapters.matches(adapter))
    }

    /// `None` without a valid key.
    pub fn updates(&self) -> Option<&Patterns> {
        self.account.as_ref().map(|account| &account.updates)
    }

    pub fn open_request(&self) -> Result<Option<OpenRequest>> {
        let Some(account) = &self.account else { return Ok(None) };
        let limit = account.max_requests.unwrap_or(usize::MAX);
        match account.open_requests.fetch_update(Relaxed, Relaxed, |open| (open < limit).then_some(open + 1)) {
            Ok(_) => Ok(Some(OpenRequest(account.open_requests.clone()))),
            Err(_) => {
                let message = format!("this key is at its `max_requests` of {limit}; retry when a request has ended");
                Err(Error::new(Kind::Overloaded, message))
            }
        }
    }
}

pub fn sha256(text: &str) -> [u8; 32] {
    digest(&SHA256, text.as_bytes()).as_ref().try_into().expect("SHA-256 has 32 bytes")
}

/// Adapter ids in which `*` stands for any text. The default matches nothing.
#[derive(Clone, Debug, Default)]
pub struct Patterns(pub Vec<String>);

impl Patterns {
    pub fn all() -> Self {
        Self(vec!["*".to_owned()])
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn matches(&self, id: &str) -> bool {
        // As a path, `alice/../bob` starts in one tenant's folder and ends in another's.
        let climbs = id.split(['/', '@']).any(|segment| segment == "..");
        self.0.iter().any(|pattern| pattern == "*" || pattern == id || (!climbs && wildcards_match(pattern, id)))
    }
}

fn wildcards_match(pattern: &str, id: &str) -> bool {
    let Some((first, rest)) = pattern.split_once('*') else { return false };
    let (middle, last) = rest.rsplit_once('*').unwrap_or(("", rest));
    let between = id.strip_prefix(first).and_then(|id| id.strip_suffix(last));
    between.and_then(|id| middle.split('*').try_fold(id, |id, piece| Some(id.split_once(piece)?.1))).is_some()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_star_stands_for_any_text_that_stays_in_the_folder() {
        for (pattern, id, expected) in [
            ("alice/*", "alice/a/b@v2", true),
            ("alice/*", "alice/a..b", true),
            ("alice/*", "alice", false),
            ("alice/*", "alice2/a", false),
            ("alice/*", "Alice/a", false),
            ("alice/*", "x/alice/a", false),
            ("alice/*", "alice/../bob/a", false),
            ("alice/*", "alice/a@../../bob", false),
            ("alice/a", "alice/a", true),
            ("alice/a", "alice/ab", false),
            ("ab*ba", "aba", false),
            ("*/sql-*-é*", "x/sql-2-é", true),
            ("a*b*c*d", "acbd", false),
            ("*", "../a", true),
        ] {
            assert_eq!(Patterns(vec![pattern.to_owned()]).matches(id), expected, "{pattern} {id}");
        }
    }
}
