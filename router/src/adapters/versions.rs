//! Gives each content version one handle, and keeps its packed file on disk while anything needs it.

use std::collections::HashMap;
use std::fs::File;
use std::io;
use std::sync::{Arc, Mutex, Once, Weak};
use std::time::SystemTime;

use lorax_scheduler::{Adapter, AdapterHandle};
use rustix::fs::FlockOperation;

use super::files::{leads_to, lock, unless_missing};
use crate::pb;

/// One content of an adapter, whatever names point to it.
pub struct Version {
    pub hash: String,
    pub adapter: Adapter,
    pub rank: u32,
    /// Those of its pages that a step reads only if it chooses their expert.
    pub expert_pages: f64,
    /// The token ids that it can read and write: the base's, unless it was resized.
    pub vocab_size: u32,
    /// Its own tokenizer, chat template and generation config, which lie inside the packed adapter.
    pub text_files: Vec<pb::TextFile>,
    pub head: Arc<pb::Head>,
    pub packed_path: String,
    /// The base model that its config names, which anyone may have written.
    pub base_model_name: Option<String>,
    pub(super) base_is_logged: Once,
    /// Shared, so that open files follow the versions in use and not the requests.
    packed: Mutex<Weak<PackedAdapter>>,
}

/// A shared `flock` on a version's packed file, which the disk cache's eviction respects.
pub struct PackedAdapter {
    pub version: Arc<Version>,
    file: File,
}

impl PackedAdapter {
    /// Requests share it, so read at an offset and never seek.
    pub fn file(&self) -> &File {
        &self.file
    }

    /// Deletes a damaged packed adapter, unless another request has had it rebuilt already. Blocks on the file system.
    pub fn discard(&self) {
        let path = &self.version.packed_path;
        if leads_to(path, &self.file).unwrap_or(false) {
            let _ = std::fs::remove_file(path);
        }
    }
}

impl Version {
    /// `None` if the packed adapter has left the disk. Blocks on the file system.
    pub fn lock_packed(self: &Arc<Self>) -> io::Result<Option<Arc<PackedAdapter>>> {
        let mut shared = self.packed.lock().unwrap();
        if let Some(packed) = shared.upgrade()
            && leads_to(&self.packed_path, packed.file())?
        {
            return Ok(Some(packed));
        }
        let Some(file) = unless_missing(File::open(&self.packed_path))? else { return Ok(None) };
        match lock(&file, FlockOperation::LockShared) {
            // A launcher was stopped in the middle of evicting it. Finishing that lets the loader build it again.
            Err(error) if error.kind() == io::ErrorKind::TimedOut => {
                if leads_to(&self.packed_path, &file)? {
                    unless_missing(std::fs::remove_file(&self.packed_path))?;
                }
                return Ok(None);
            }
            locked => locked?,
        }
        // An eviction may have come between opening and locking.
        if !leads_to(&self.packed_path, &file)? {
            return Ok(None);
        }
        // The cache evicts by this time, and the loader never hears of a request whose answer was reused.
        let _ = file.set_modified(SystemTime::now());
        let packed = Arc::new(PackedAdapter { version: self.clone(), file });
        *shared = Arc::downgrade(&packed);
        Ok(Some(packed))
    }

    /// Whether a request or the engine has its packed file. Blocks on the file system.
    pub(super) fn is_held(&self) -> bool {
        self.packed.lock().unwrap().strong_count() > 0
    }

    /// Evicts the packed adapter as the disk cache would, so it fails while another launcher has it locked. Blocks too.
    pub(super) fn remove_packed(&self) -> io::Result<()> {
        let file = File::options().write(true).open(&self.packed_path)?;
        lock(&file, FlockOperation::NonBlockingLockExclusive)?;
        if leads_to(&self.packed_path, &file)? { std::fs::remove_file(&self.packed_path) } else { Ok(()) }
    }
}

/// A version keeps its handle while a cached answer, a request or the engine holds it. Handles are never reused.
#[derive(Default)]
pub struct Versions {
    by_hash: HashMap<String, Weak<Version>>,
    handles_issued: u64,
    sweep_at: usize,
}

impl Versions {
    pub fn intern(&mut self, resolved: &pb::ResolvedAdapter) -> Arc<Version> {
        if let Some(version) = self.by_hash.get(&resolved.version).and_then(Weak::upgrade) {
            return version;
        }
        if self.by_hash.len() >= self.sweep_at {
            self.by_hash.retain(|_, version| version.strong_count() > 0);
            self.sweep_at = 2 * self.by_hash.len();
        }
        self.handles_issued += 1;
        let version = Arc::new(Version {
            hash: resolved.version.clone(),
            adapter: Adapter { handle: AdapterHandle(self.handles_issued), pages: resolved.pages },
            rank: resolved.rank,
            expert_pages: resolved.expert_pages,
            vocab_size: resolved.vocab_size,
            text_files: resolved.text_files.clone(),
            head: Arc::new(resolved.head.clone().unwrap_or_default()),
            packed_path: resolved.packed_path.clone(),
            base_model_name: resolved.base_model_name.clone(),
            base_is_logged: Once::new(),
            packed: Mutex::default(),
        });
        self.by_hash.insert(version.hash.clone(), Arc::downgrade(&version));
        version
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_held_version_keeps_its_handle_while_dropped_ones_are_swept() {
        let resolved = |hash: u32| pb::ResolvedAdapter { version: hash.to_string(), ..Default::default() };
        let mut versions = Versions::default();
        let held = versions.intern(&resolved(0));
        for hash in 1..1000 {
            assert_eq!(versions.intern(&resolved(hash)).adapter.handle, AdapterHandle(u64::from(hash) + 1));
        }
        assert_eq!(versions.intern(&resolved(0)).adapter.handle, held.adapter.handle);
        assert!(versions.by_hash.len() <= 4);
    }

    #[test]
    fn a_file_that_a_stopped_launcher_keeps_locked_is_given_up_so_that_it_can_be_rebuilt() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("packed");
        let evicting = File::create(&path).unwrap();
        lock(&evicting, FlockOperation::NonBlockingLockExclusive).unwrap();
        let resolved = pb::ResolvedAdapter { packed_path: path.display().to_string(), ..Default::default() };
        let version = Versions::default().intern(&resolved);

        assert!(version.lock_packed().unwrap().is_none());
        File::create_new(&path).unwrap();
        assert!(version.lock_packed().unwrap().is_some());
    }
}
