//! Removes the folders that were overwritten or deleted, and those that a failed or killed update left. Any replica may
//! sweep at any time. Files that this module did not name are never touched.
//!
//! A folder is not removed merely because no record names it, since records may be lost or not yet restored. It must
//! have been replaced, or be marked. A draft is marked until it is published, and a delete marks a folder again.

use std::collections::HashSet;
use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use rustix::fs::FlockOperation;

use super::{KEY_DIGITS, Store, UPDATE_DIGITS, entries, is_hex, sync_folder};
use crate::adapters::files::{lock, unless_missing};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Standing {
    /// By a record, or perhaps by one that cannot be read.
    Named,
    Unwanted,
    /// Nothing shows why no record names it.
    Stray,
}

/// It counts only while no record names the folder.
pub(super) fn mark_unwanted(folder: &Path) -> io::Result<()> {
    File::options().append(true).create(true).open(folder.with_extension("json")).map(drop)
}

/// Keeps a folder from being swept while the loader reads it. If that fails, so will the read, with a better message.
pub fn hold(folder: &Path) -> Option<File> {
    let file = File::open(folder.with_extension("lock")).ok()?;
    lock(&file, FlockOperation::LockShared).ok().map(|()| file)
}

impl Store {
    /// Differs after any replica has begun, published, deleted or swept an update.
    pub fn last_changes(&self) -> [Option<SystemTime>; 2] {
        [self.names(), self.folders()].map(|folder| File::open(folder).ok()?.metadata().ok()?.modified().ok())
    }

    /// Every update of which anything is left.
    pub fn all_folders(&self) -> io::Result<HashSet<PathBuf>> {
        let paths = entries(&self.folders())?.into_iter().map(|entry| self.folders().join(entry));
        let is_ours = |path: &PathBuf| path.extension().is_none_or(|ending| ending == "lock" || ending == "json");
        let folders = paths.filter(is_ours).map(|path| path.with_extension(""));
        Ok(folders.filter(|folder| key_and_update(folder).is_some()).collect())
    }

    pub fn standing(&self, folder: &Path) -> Standing {
        let Some((key, update)) = key_and_update(folder) else { return Standing::Named };
        let is_replaced = match self.record_at(key) {
            Ok(None) => false,
            // A record whose own folder has gone is from an older backup.
            Ok(Some(record)) if record.update != update => self.folder_of(&record).exists(),
            Ok(Some(_)) | Err(_) => return Standing::Named,
        };
        let is_empty = || entries(folder).is_ok_and(|files| files.is_empty());
        if is_replaced || folder.with_extension("json").exists() || is_empty() {
            Standing::Unwanted
        } else {
            Standing::Stray
        }
    }

    /// Comes before the record is removed, and covers older updates that are still being read. Returns the folders
    /// that could not be marked, since a full disk must not stop a delete.
    pub(super) fn mark_deleted(&self, key: &str) -> io::Result<Vec<PathBuf>> {
        let is_its_own = |folder: &PathBuf| key_and_update(folder).is_some_and(|(other, _)| other == key);
        Ok(self.all_folders()?.into_iter().filter(is_its_own).filter(|folder| mark_unwanted(folder).is_err()).collect())
    }

    /// Returns whether it is gone, which it is not while it is being written or read.
    pub fn sweep(&self, folder: &Path) -> io::Result<bool> {
        let lock_path = folder.with_extension("lock");
        let file = File::options().append(true).create(true).open(&lock_path)?;
        match lock(&file, FlockOperation::NonBlockingLockExclusive) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => return Ok(false),
            locked => locked?,
        }
        // Its writer may have published it just before letting go.
        if self.standing(folder) != Standing::Unwanted {
            return Ok(false);
        }
        // Or else a power cut could bring back a record that names it.
        sync_folder(&self.names())?;
        unless_missing(fs::remove_dir_all(folder))?;
        unless_missing(fs::remove_file(folder.with_extension("json")))?;
        unless_missing(fs::remove_file(lock_path))?;
        Ok(true)
    }
}

pub(super) fn key_and_update(folder: &Path) -> Option<(&str, &str)> {
    let parts = folder.file_name()?.to_str()?.split_once('-');
    parts.filter(|(key, update)| is_hex(key, KEY_DIGITS) && is_hex(update, UPDATE_DIGITS))
}
