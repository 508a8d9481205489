//! The private folder of the children's sockets, which goes when the launcher does, however that ends.

use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use anyhow::Context;
use tempfile::TempDir;

/// A socket's path may have 107 bytes, of which our folder and file names take about 30.
const MAX_TEMP_DIR_BYTES: usize = 70;
/// Its input closes when the launcher is killed.
const REMOVE_AFTERWARDS: &str = r#"trap '' HUP INT TERM; read -r _; exec rm -rf -- "$0""#;

pub struct Sockets {
    dir: TempDir,
    /// `None` on a system with no shell, where SIGKILL then leaves the folder behind.
    janitor: Option<Child>,
}

impl Sockets {
    pub fn new() -> anyhow::Result<Self> {
        Self::under(&std::env::temp_dir())
    }

    /// Only this user can enter the folder. Its path is short enough for a socket and plain enough for a gRPC URI.
    fn under(temp_dir: &Path) -> anyhow::Result<Self> {
        let plain = |byte: u8| byte.is_ascii_alphanumeric() || b"/._-".contains(&byte);
        let fits = |path: &str| path.starts_with('/') && path.len() <= MAX_TEMP_DIR_BYTES && path.bytes().all(plain);
        let parent = temp_dir.to_str().filter(|path| fits(path)).unwrap_or("/tmp");
        let dir = tempfile::Builder::new()
            .prefix("lorax-")
            .permissions(std::fs::Permissions::from_mode(0o700))
            .tempdir_in(parent)
            .with_context(|| {
                format!("cannot make a folder for sockets in {parent}; set TMPDIR to a short, writable path")
            })?;
        let mut janitor = Command::new("/bin/sh");
        janitor.args(["-c", REMOVE_AFTERWARDS]).arg(dir.path()).process_group(0);
        janitor.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null());
        Ok(Self { janitor: janitor.spawn().ok(), dir })
    }

    pub fn shard(&self, index: u32) -> PathBuf {
        self.dir.path().join(format!("shard-{index}"))
    }

    /// The file through which the shards find each other.
    pub fn meeting(&self) -> PathBuf {
        self.dir.path().join("meeting")
    }

    pub fn loader(&self) -> PathBuf {
        self.dir.path().join("loader")
    }
}

impl Drop for Sockets {
    fn drop(&mut self) {
        if let Some(janitor) = &mut self.janitor {
            let _ = janitor.kill().and_then(|()| janitor.wait());
        }
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::net::UnixListener;

    use super::*;

    #[test]
    fn a_socket_can_be_bound_however_long_the_temp_dir_is() {
        let root = tempfile::tempdir_in("/tmp").unwrap();
        for length in [1, MAX_TEMP_DIR_BYTES - root.path().as_os_str().len() - 1, 200] {
            let temp_dir = root.path().join("x".repeat(length));
            std::fs::create_dir(&temp_dir).unwrap();
            let sockets = Sockets::under(&temp_dir).unwrap();
            UnixListener::bind(sockets.shard(15)).unwrap();
            assert_eq!(sockets.loader().starts_with(&temp_dir), length < 200);
            assert_eq!(sockets.dir.path().metadata().unwrap().permissions().mode() & 0o777, 0o700);
        }
    }
}
