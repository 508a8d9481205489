//! The state directory: the adapters that were pushed or loaded, kept for restarts and for other replicas.
//!
//! ```text
//! format.json
//! names/KEY.json          a record: which update of that name is current
//! names/KEY.deleted       a tombstone: the name has been deleted, and counts as that while it has no record
//! folders/KEY-UPDATE/     a PEFT folder, never changed once a record names it
//! folders/KEY-UPDATE.lock locked by whoever writes or reads that folder
//! folders/KEY-UPDATE.json the record to come, or empty: the folder is a draft, or its name is being deleted
//! ```
//!
//! KEY is the hash of the name, so no name is ever part of a path. An update takes effect in one rename of its
//! record. The layout is a promise to users (docs/updates.md): a change that this code would misread needs a new
//! `FORMAT`, and the old one must still be read. Everything here blocks on the file system.

mod draft;
mod history;
mod sweep;

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::sync::Notify;

pub use self::draft::{Draft, IfTaken};
pub use self::history::Entry;
use self::history::Seen;
pub use self::sweep::{Standing, hold};
use super::files::unless_missing;
use crate::error::{Error, Kind};

const FORMAT: u32 = 1;
const KEY_DIGITS: usize = 64;
const UPDATE_DIGITS: usize = 16;

#[derive(Clone)]
pub struct Store {
    root: Arc<Path>,
    /// Told when this process may have left something to sweep.
    pub changed: Arc<Notify>,
    seen: Arc<Mutex<Seen>>,
    /// A folder outside the directory, with an empty file for each name that has been seen.
    notes: Option<Arc<Path>>,
}

#[derive(Serialize, Deserialize)]
pub struct Record {
    pub name: String,
    /// Random, so that no two updates share a folder or a cached answer.
    pub update: String,
    /// In seconds since 1970.
    pub created: u64,
    /// The folder is served only while its content has this hash.
    pub version: String,
    /// These three are as they were at the update, for listing an adapter without reading it.
    pub rank: u32,
    pub bytes: u64,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub base_model_name: Option<String>,
    /// If set, the folder is empty.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub remote: Option<Remote>,
}

/// An adapter that stays at its source.
#[derive(Clone, Serialize, Deserialize)]
pub struct Remote {
    pub source: String,
    pub id: String,
}

/// Each file says its format, since a newer replica may write to the directory while this one runs.
#[derive(Serialize, Deserialize)]
struct Versioned<T> {
    format: u32,
    #[serde(flatten)]
    content: T,
}

#[derive(Serialize, Deserialize)]
struct Nothing {}

impl Store {
    /// Touches nothing, and a directory that is not there counts as empty.
    pub fn at(path: &Path) -> Self {
        Self {
            root: std::path::absolute(path).unwrap_or_else(|_| path.to_owned()).into(),
            changed: Arc::default(),
            seen: Arc::default(),
            notes: None,
        }
    }

    /// Checks the directory's format. If `writable`, it also creates the directory and tries it.
    pub fn prepare(&self, writable: bool) -> Result<(), String> {
        let prepare = || {
            let marker = self.root.join("format.json");
            let is_new = read_json::<Nothing>(&marker)?.is_none();
            if !writable {
                return Ok(());
            }
            fs::create_dir_all(self.names())?;
            fs::create_dir_all(self.folders())?;
            // Also shows, before anyone pushes, that the directory takes files and locks.
            match self.draft("") {
                Ok(draft) if is_new => {
                    fs::rename(draft.write_json(Nothing {})?, marker)?;
                    sync_folder(&self.root)?;
                    // The server may be unable to read the folder above, and then it did not create this one.
                    let _ = self.root.parent().map(sync_folder);
                }
                Ok(_) => {}
                // What is stored can still be served, and deleted to make room.
                Err(error) if !is_new && is_full(&error) => tracing::warn!("{}", self.failure(&error)),
                Err(error) => return Err(error),
            }
            Ok(())
        };
        prepare().map_err(|error: io::Error| {
            // Our own errors end in their remedy.
            let remedy =
                error.raw_os_error().map_or("", |_| "; point `--state-dir` at a folder that the server may use");
            format!("cannot use the state directory {}: {error}{remedy}", self.root.display())
        })
    }

    pub fn record(&self, name: &str) -> io::Result<Option<Record>> {
        self.record_at(&key_of(name))
    }

    /// One that cannot be read is left out. A request for it gets the error.
    pub fn records(&self) -> io::Result<Vec<Record>> {
        self.check_present()?;
        let files = entries(&self.names())?;
        let keys = files.iter().filter_map(|file| file.strip_suffix(".json"));
        Ok(keys.filter_map(|key| self.record_at(key).ok().flatten()).collect())
    }

    pub fn folder_of(&self, record: &Record) -> PathBuf {
        self.folder(&record.name, &record.update)
    }

    /// Returns whether there was such a name. One whose record is damaged or lost can be deleted too.
    pub fn remove(&self, name: &str) -> io::Result<bool> {
        self.check_present()?;
        if matches!(self.look_up(name), Ok(Entry::Deleted | Entry::Former | Entry::Unknown)) {
            return Ok(false);
        }
        let key = key_of(name);
        let (record, tombstone) = (self.record_path(&key), self.tombstone_path(&key));
        let unmarked = self.mark_deleted(&key)?;
        match fs::rename(&record, &tombstone) {
            // On a full disk, the record has to make room first.
            Err(error) if error.kind() == ErrorKind::NotFound || is_full(&error) => {
                unless_missing(fs::remove_file(&record))?;
                File::create(&tombstone)?;
            }
            renamed => renamed?,
        }
        // A folder that still gets no mark is reported as a stray.
        unmarked.iter().for_each(|folder| drop(sweep::mark_unwanted(folder)));
        sync_folder(&self.names())?;
        self.changed.notify_one();
        Ok(true)
    }

    pub fn failure(&self, error: &io::Error) -> Error {
        let root = self.root.display();
        if is_full(error) {
            let message = format!("the disk that holds {root} is full; delete some adapters, or free other space");
            return Error::new(Kind::StorageFull, message);
        }
        Error::new(Kind::StorageFailed, format!("the state directory {root} failed: {error}"))
    }

    fn record_at(&self, key: &str) -> io::Result<Option<Record>> {
        // Opening a folder makes an NFS client drop what it remembers of it, if another machine has changed it.
        unless_missing(File::open(self.names()))?;
        let path = self.record_path(key);
        match read_json::<Record>(&path)? {
            Some(record) if key_of(&record.name) != key || !is_hex(&record.update, UPDATE_DIGITS) => {
                Err(damaged(&path, "its `name` or `update` has been changed"))
            }
            record => Ok(record),
        }
    }

    fn record_path(&self, key: &str) -> PathBuf {
        self.names().join(format!("{key}.json"))
    }

    fn folder(&self, name: &str, update: &str) -> PathBuf {
        self.folders().join(format!("{}-{update}", key_of(name)))
    }

    fn names(&self) -> PathBuf {
        self.root.join("names")
    }

    fn folders(&self) -> PathBuf {
        self.root.join("folders")
    }
}

fn is_full(error: &io::Error) -> bool {
    matches!(error.kind(), ErrorKind::StorageFull | ErrorKind::QuotaExceeded)
}

fn key_of(name: &str) -> String {
    let digest = ring::digest::digest(&ring::digest::SHA256, name.as_bytes());
    digest.as_ref().iter().map(|byte| format!("{byte:02x}")).collect()
}

fn is_hex(text: &str, digits: usize) -> bool {
    text.len() == digits && text.bytes().all(|digit| digit.is_ascii_hexdigit())
}

fn read_json<T: DeserializeOwned>(path: &Path) -> io::Result<Option<T>> {
    let Some(bytes) = unless_missing(fs::read(path))? else { return Ok(None) };
    let Versioned { format, content: Nothing {} } =
        serde_json::from_slice(&bytes).map_err(|error| damaged(path, error))?;
    if format > FORMAT {
        return Err(io::Error::other(format!(
            "{} has format {format}, and this server reads up to {FORMAT}; upgrade lorax-server",
            path.display()
        )));
    }
    serde_json::from_slice(&bytes).map(Some).map_err(|error| damaged(path, error))
}

fn damaged(path: &Path, cause: impl std::fmt::Display) -> io::Error {
    io::Error::other(format!("{} is damaged ({cause}); restore or remove that file", path.display()))
}

/// The names in a folder, which may be missing.
fn entries(folder: &Path) -> io::Result<Vec<String>> {
    let listing = unless_missing(fs::read_dir(folder))?.into_iter().flatten();
    listing.map(|entry| Ok(entry?.file_name().to_string_lossy().into_owned())).collect()
}

fn sync_folder(path: &Path) -> io::Result<()> {
    File::open(path)?.sync_all()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_full_disk_is_named_as_the_cause() {
        let store = Store::at(Path::new("/missing/state"));
        let error = store.failure(&rustix::io::Errno::NOSPC.into());
        assert!(error.kind == Kind::StorageFull && error.message.contains("/missing/state is full"), "{error}");
    }
}
