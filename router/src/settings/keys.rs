//! The server's own keys: those in flags, and those in the keys file.

use std::collections::HashMap;
use std::fmt;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, RwLock};

use super::{Secret, keys_file};
use crate::caller::{Account, Caller, Patterns, Role, sha256};

/// By the key's hash, so that the time of a look-up tells nothing about how much of a guess was right.
type Accounts = HashMap<[u8; 32], Arc<Account>>;

/// What the flags say.
#[derive(Default)]
pub struct KeyFlags {
    pub api: Vec<Secret>,
    pub admin: Option<Secret>,
    pub metrics: Option<Secret>,
    pub file: Option<PathBuf>,
}

/// Clones share the tenants.
#[derive(Clone, Default)]
pub struct Keys {
    in_flags: Accounts,
    is_required: bool,
    file: Option<Arc<KeysFile>>,
}

struct KeysFile {
    path: PathBuf,
    tenants: RwLock<Accounts>,
    last_read: Mutex<Reading>,
}

struct Reading {
    text: Result<String, String>,
    /// Whether `text` has yet to be put in force or refused.
    is_pending: bool,
    was_refused: bool,
}

impl Keys {
    /// Reads the keys file, if there is one.
    pub fn new(flags: KeyFlags) -> Result<Self, String> {
        let account = |key: &Secret, name: String, role, may_update: bool| {
            let key_digest = sha256(key.expose());
            let updates = if may_update { Patterns::all() } else { Patterns::default() };
            let (adapters, open_requests) = (Patterns::all(), Arc::default());
            let account = Account { name, role, key_digest, adapters, updates, max_requests: None, open_requests };
            (key_digest, Arc::new(account))
        };
        let metrics = flags.metrics.iter().map(|key| account(key, "__metrics__".to_owned(), Role::Metrics, false));
        let team = flags.api.iter().zip(1..);
        let team = team.map(|(key, n)| account(key, format!("__api_key_{n}__"), Role::Team, flags.admin.is_none()));
        let admin = flags.admin.iter().map(|key| account(key, "__admin__".to_owned(), Role::Admin, true));
        // A key that is given twice gets the later role, which allows more.
        let in_flags: Accounts = metrics.chain(team).chain(admin).collect();

        let is_required = !flags.api.is_empty() || flags.file.is_some();
        let file = flags.file.map(|path| KeysFile::open(path, &in_flags).map(Arc::new)).transpose()?;
        Ok(Self { in_flags, is_required, file })
    }

    /// Whether generating and listing need a key.
    pub fn are_required(&self) -> bool {
        self.is_required
    }

    /// Whether updates need a key.
    pub fn guard_updates(&self) -> bool {
        self.is_required || self.in_flags.values().any(|account| account.role == Role::Admin)
    }

    pub fn contains(&self, given: &Secret) -> bool {
        self.identify(given).is_some()
    }

    pub(crate) fn identify(&self, given: &Secret) -> Option<Caller> {
        let digest = sha256(given.expose());
        let tenant = || self.file.as_ref()?.tenants.read().unwrap().get(&digest).cloned();
        self.in_flags.get(&digest).cloned().or_else(tenant).map(Caller::from)
    }

    /// To be called at intervals. Returns false while the keys file is unusable, and the last good one is in force.
    /// Blocks on the file system.
    pub(crate) fn reread(&self) -> bool {
        let Some(file) = &self.file else { return true };
        let text = std::fs::read_to_string(&file.path).map_err(|error| error.to_string());
        let mut last = file.last_read.lock().unwrap();
        if text != last.text {
            // It may be half-written, and a table that lacks its `adapters` line allows every adapter.
            (last.text, last.is_pending) = (text, true);
        } else if std::mem::take(&mut last.is_pending) {
            let applied = file.apply(&text, &self.in_flags);
            last.was_refused = applied.inspect_err(|error| tracing::error!("{error}")).is_err();
            if !last.was_refused {
                tracing::info!(tenants = file.tenants.read().unwrap().len(), "reread the keys file");
            }
        }
        !last.was_refused
    }
}

impl KeysFile {
    fn open(path: PathBuf, in_flags: &Accounts) -> Result<Self, String> {
        let text = std::fs::read_to_string(&path).map_err(|error| error.to_string());
        let last_read = Mutex::new(Reading { text: text.clone(), is_pending: false, was_refused: false });
        let file = Self { path, tenants: RwLock::default(), last_read };
        file.apply(&text, in_flags).map(|()| file)
    }

    fn apply(&self, text: &Result<String, String>, in_flags: &Accounts) -> Result<(), String> {
        let refusal = |cause: String| format!("cannot use the `--keys-file` {}: {cause}", self.path.display());
        let parsed = text.clone().and_then(|text| keys_file::parse(&text)).map_err(refusal)?;
        let old = self.tenants.read().unwrap().clone();
        let counts: HashMap<_, _> = old.values().map(|account| (&account.name, &account.open_requests)).collect();
        let mut tenants = Accounts::new();
        for mut account in parsed {
            if let Some(other) = in_flags.get(&account.key_digest).or(tenants.get(&account.key_digest)) {
                let (one, other) = (&account.name, &other.name);
                return Err(refusal(format!("[{one}] has the same key as [{other}]; give each a key of its own")));
            }
            if let Some(&count) = counts.get(&account.name) {
                account.open_requests = count.clone();
            }
            tenants.insert(account.key_digest, Arc::new(account));
        }
        *self.tenants.write().unwrap() = tenants;
        Ok(())
    }
}

impl fmt::Debug for Keys {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let file = self.file.as_ref().map(|file| &file.path);
        f.debug_struct("Keys").field("in_flags", &self.in_flags.len()).field("file", &file).finish()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_that_is_caught_half_written_is_not_put_in_force() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let keys = Keys::new(KeyFlags { file: Some(file.path().to_owned()), ..Default::default() }).unwrap();
        let whole = "[alice]\nkey = 'a'\nadapters = ['alice/*']";
        for text in [&whole[..18], whole] {
            std::fs::write(&file, text).unwrap();
            assert!(keys.reread() && !keys.contains(&Secret::new("a")));
        }
        assert!(keys.reread());
        assert!(!keys.identify(&Secret::new("a")).unwrap().may_use("bob/a"));
    }
}
