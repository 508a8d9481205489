//! An update that is being written. Nobody sees it until it is published, and one that never is gets swept.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use rustix::fs::FlockOperation;
use serde::Serialize;

use super::sweep::mark_unwanted;
use super::{FORMAT, Record, Store, UPDATE_DIGITS, Versioned, key_of, sync_folder};
use crate::adapters::files::{leads_to, lock};

pub struct Draft {
    pub store: Store,
    pub name: String,
    pub update: String,
    /// Where it stays once published, so that the loader's answer about it holds.
    pub folder: PathBuf,
    /// Kept open, since a write error may be reported only to the descriptor that wrote.
    files: Mutex<Vec<(PathBuf, Arc<File>)>>,
    _lock: File,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum IfTaken {
    Replace,
    Refuse,
}

impl Store {
    pub fn draft(&self, name: &str) -> io::Result<Draft> {
        loop {
            let update = format!("{:0UPDATE_DIGITS$x}", fastrand::u64(..));
            let folder = self.folder(name, &update);
            let lock_path = folder.with_extension("lock");
            let file = File::create_new(&lock_path)?;
            lock(&file, FlockOperation::LockShared)?;
            // A sweep may have come between creating and locking.
            if leads_to(&lock_path, &file)? {
                mark_unwanted(&folder)?;
                fs::create_dir(&folder)?;
                let (store, name) = (self.clone(), name.to_owned());
                return Ok(Draft { store, name, update, folder, files: Mutex::default(), _lock: file });
            }
        }
    }
}

impl Draft {
    /// `name` is relative to the folder, and is never a caller's text.
    pub fn create(&self, name: &Path) -> io::Result<Arc<File>> {
        let path = self.folder.join(name);
        fs::create_dir_all(path.parent().unwrap_or(&self.folder))?;
        let file = Arc::new(File::create_new(&path)?);
        self.files.lock().unwrap().push((path, file.clone()));
        Ok(file)
    }

    /// Makes what has been written durable.
    pub fn sync(&self) -> io::Result<()> {
        let files = std::mem::take(&mut *self.files.lock().unwrap());
        files.iter().try_for_each(|(_, file)| file.sync_all())?;
        let holders = self.store.folders();
        let parents = files.iter().filter_map(|(path, _)| path.parent());
        parents.chain([&*self.folder, &*holders]).collect::<BTreeSet<_>>().into_iter().try_for_each(sync_folder)
    }

    /// Follows `sync`. Returns false if the name was taken and that was to be refused.
    pub fn publish(&self, record: &Record, if_taken: IfTaken) -> io::Result<bool> {
        let (written, target) = (self.write_json(record)?, self.store.record_path(&key_of(&self.name)));
        // Where locks do not reach other machines, a replica may have swept it.
        fs::metadata(&self.folder)?;
        // Unlike a rename, a link fails if its name is taken. Some file systems have no links.
        match (if_taken == IfTaken::Refuse).then(|| fs::hard_link(&written, &target)) {
            Some(Err(error)) if error.kind() == ErrorKind::AlreadyExists => return Ok(false),
            Some(Ok(())) => fs::remove_file(&written)?,
            Some(Err(_)) | None => fs::rename(&written, &target)?,
        }
        self.store.remember(&key_of(&self.name));
        sync_folder(&self.store.names())?;
        Ok(true)
    }

    /// Writes it durably in the draft's mark, so that moving it into place also takes the mark away.
    pub(super) fn write_json(&self, content: impl Serialize) -> io::Result<PathBuf> {
        let path = self.folder.with_extension("json");
        let text = serde_json::to_string_pretty(&Versioned { format: FORMAT, content })? + "\n";
        let mut file = File::create(&path)?;
        file.write_all(text.as_bytes())?;
        file.sync_all()?;
        Ok(path)
    }
}

impl Drop for Draft {
    fn drop(&mut self) {
        self.store.changed.notify_one();
    }
}
