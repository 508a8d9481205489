//! The server's own keys.

use ring::digest::{SHA256, digest};
use subtle::ConstantTimeEq;

use super::Secret;
use crate::caller::{Caller, Tenant};

#[derive(Clone, Debug, Default)]
pub struct Keys {
    /// Any one of them opens the API. With none, it is open.
    pub api: Vec<Secret>,
    /// Opens the API too. If set, nothing else allows updates.
    pub admin: Option<Secret>,
}

impl Keys {
    pub(crate) fn is_admin(&self, given: &Secret) -> bool {
        self.admin.as_ref().is_some_and(|key| is_same(key, given))
    }

    /// Each key is a tenant of its own. Everyone who brings none of them is one more.
    pub(crate) fn identify(&self, given: Option<&Secret>) -> Caller {
        let keys = self.api.iter().chain(&self.admin).zip(1..);
        let matching = keys.filter(|(key, _)| given.is_some_and(|given| is_same(key, given)));
        Caller { tenant: matching.map(|(_, number)| Tenant(number)).min().unwrap_or(Tenant::KEYLESS) }
    }

    pub(crate) fn contains(&self, given: &Secret) -> bool {
        self.api.iter().chain(&self.admin).fold(false, |found, key| found | is_same(key, given))
    }
}

/// Compares hashes, so that the time taken tells neither how much of a guess was right nor whether its length was.
fn is_same(key: &Secret, given: &Secret) -> bool {
    let [key, given] = [key, given].map(|secret| digest(&SHA256, secret.expose().as_bytes()));
    key.as_ref().ct_eq(given.as_ref()).into()
}
