//! Files that other processes lock, replace and remove at any time: packed adapters, and the state directory's.

use std::fs::{File, Metadata};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::{Duration, Instant};

use rustix::fs::{FlockOperation, flock};
use rustix::io::Errno;

/// Others hold an exclusive lock only while they remove a file, so one that lasts this long was stopped or frozen.
const LOCK_DEADLINE: Duration = Duration::from_secs(if cfg!(test) { 0 } else { 5 });
const LOCK_POLL: Duration = Duration::from_millis(2);

/// As `flock`, except that a blocking operation fails with `TimedOut` rather than wait for ever.
pub fn lock(file: &File, operation: FlockOperation) -> io::Result<()> {
    let attempt = match operation {
        FlockOperation::LockShared => FlockOperation::NonBlockingLockShared,
        FlockOperation::LockExclusive => FlockOperation::NonBlockingLockExclusive,
        _ => return Ok(flock(file, operation)?),
    };
    let deadline = Instant::now() + LOCK_DEADLINE;
    loop {
        match flock(file, attempt) {
            Err(Errno::WOULDBLOCK) if Instant::now() < deadline => std::thread::sleep(LOCK_POLL),
            Err(Errno::WOULDBLOCK) => {
                let message = "another launcher does not release its lock; resume or end that process";
                return Err(io::Error::new(io::ErrorKind::TimedOut, message));
            }
            result => return Ok(result?),
        }
    }
}

/// Whether `path` still names this open file.
pub fn leads_to(path: impl AsRef<Path>, file: &File) -> io::Result<bool> {
    let identity = |metadata: Metadata| (metadata.dev(), metadata.ino());
    let at_path = unless_missing(std::fs::metadata(path))?;
    Ok(at_path.map(identity) == Some(identity(file.metadata()?)))
}

pub fn unless_missing<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        result => result.map(Some),
    }
}
