//! Tells a name that was never stored from one that was deleted, and from one whose record has been lost.
//!
//! Only the first may mean something else, such as the Hub repository of that name, which anyone could have made.
//! A delete leaves a tombstone on disk. A loss leaves nothing, so this process remembers every name that it has seen,
//! and notes it in the disk cache for the processes after it.

use std::collections::HashSet;
use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use super::sweep::key_and_update;
use super::{Record, Standing, Store, entries, key_of};

#[derive(Default)]
pub struct Seen {
    directory: bool,
    keys: HashSet<String>,
}

pub enum Entry {
    Stored(Record),
    Deleted,
    Lost,
    /// Only an earlier process saw it. The directory may have been emptied on purpose, so this counts as deleted.
    Former,
    Unknown,
}

impl Store {
    pub fn noting_in(self, cache_dir: Option<&Path>) -> Self {
        let notes = cache_dir.map(|cache| cache.join("stored-names").join(key_of(&self.root.to_string_lossy())).into());
        Self { notes, ..self }
    }

    pub fn look_up(&self, name: &str) -> io::Result<Entry> {
        self.entry_at(&key_of(name))
    }

    /// Answers from memory, so it may not yet know of a name that another replica has just stored.
    pub fn has_seen(&self, name: &str) -> bool {
        self.seen.lock().unwrap().keys.contains(&key_of(name))
    }

    /// Learns the names that other replicas have stored, and fails if the directory or any record has gone.
    pub fn survey(&self) -> io::Result<()> {
        self.check_present()?;
        let files = entries(&self.names())?;
        let listed = files.iter().filter_map(|file| file.strip_suffix(".json").or(file.strip_suffix(".deleted")));
        let listed: HashSet<&str> = listed.collect();
        // A folder that no record names shows a loss from before this process started.
        let folders = self.all_folders()?;
        let strays = folders.iter().filter_map(|folder| {
            let (key, _) = key_and_update(folder)?;
            (!listed.contains(key) && self.standing(folder) == Standing::Stray).then_some(key)
        });
        listed.iter().copied().chain(strays).for_each(|key| self.remember(key));
        let unlisted: Vec<String> =
            self.seen.lock().unwrap().keys.iter().filter(|key| !listed.contains(key.as_str())).cloned().collect();
        // A listing can miss a file that is renamed meanwhile, so each is looked up again.
        match unlisted.iter().filter(|key| matches!(self.entry_at(key), Ok(Entry::Lost))).count() {
            0 => Ok(()),
            lost => Err(io::Error::other(format!("it has lost the records of {lost} stored adapters"))),
        }
    }

    /// A replica that only reads may start before the directory exists, so it is missed only once it has been seen.
    pub(super) fn check_present(&self) -> io::Result<()> {
        let was_seen = self.seen.lock().unwrap().directory;
        if self.names().try_exists()? {
            self.seen.lock().unwrap().directory = true;
        } else if was_seen {
            return Err(io::Error::new(ErrorKind::NotFound, "it has gone, or its `names` folder has"));
        }
        Ok(())
    }

    pub(super) fn remember(&self, key: &str) {
        let is_new = self.seen.lock().unwrap().keys.insert(key.to_owned());
        if let Some(notes) = self.notes.as_ref().filter(|_| is_new) {
            // A full cache must not fail a request or a push.
            let _ = fs::create_dir_all(notes).and_then(|()| File::create(notes.join(key)));
        }
    }

    /// It stays when the name is stored again, since a record comes first. So a look-up never falls between the two.
    pub(super) fn tombstone_path(&self, key: &str) -> PathBuf {
        self.names().join(format!("{key}.deleted"))
    }

    fn entry_at(&self, key: &str) -> io::Result<Entry> {
        // Read before the files, or a name that is stored meanwhile would look lost.
        let was_seen = self.seen.lock().unwrap().keys.contains(key);
        let entry = match self.record_at(key)? {
            Some(record) => Entry::Stored(record),
            None if self.tombstone_path(key).try_exists()? => Entry::Deleted,
            None if was_seen => return Ok(Entry::Lost),
            None if self.notes.as_ref().is_some_and(|notes| notes.join(key).exists()) => {
                // This process may have stored and noted it since the record was looked for.
                return Ok(self.record_at(key)?.map_or(Entry::Former, Entry::Stored));
            }
            None => return Ok(Entry::Unknown),
        };
        if !was_seen {
            self.remember(key);
        }
        Ok(entry)
    }
}
