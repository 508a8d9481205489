//! A Python process that serves gRPC on a Unix socket and never outlives the launcher.

use std::io;
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::pin::pin;
use std::process::{ExitStatus, Stdio};
use std::time::Duration;

use anyhow::anyhow;
use rustix::process::{Pid, Signal};
use tokio::process::{ChildStdin, Command};
use tokio::time::{sleep, timeout};

use crate::python::{Python, WHICH_PYTHON};
use crate::relay::{LastLines, relay};

const PING_INTERVAL: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Shard,
    Loader,
}

impl Role {
    fn name(self) -> &'static str {
        match self {
            Self::Shard => "shard",
            Self::Loader => "loader",
        }
    }
}

pub struct Child {
    role: Role,
    python: PathBuf,
    process: tokio::process::Child,
    /// The child leads its own process group, so Ctrl-C reaches only the launcher, and one signal ends all it started.
    /// `None` once that signal is sent, since the id may then be reused.
    group: Option<Pid>,
    /// The child exits when this closes. `Child::wait` would close it if it stayed in `process`.
    _lifeline: Option<ChildStdin>,
    last_lines: LastLines,
    socket: PathBuf,
}

impl Child {
    /// Call it on the main thread: Linux sends the death signal when the spawning *thread* ends.
    pub fn spawn(role: Role, python: &Python, socket: &Path) -> anyhow::Result<Self> {
        // A child that this one replaces may have left its socket behind.
        let _ = std::fs::remove_file(socket);
        let (output, output_writer) = io::pipe()?;
        let mut command = python.module(&format!("lorax_server.{}", role.name()));
        command.arg("--socket").arg(socket);
        command.stdin(Stdio::piped()).stdout(output_writer.try_clone()?).stderr(output_writer).process_group(0);
        if role == Role::Loader {
            command.env("CUDA_VISIBLE_DEVICES", "");
        }
        die_with_launcher(&mut command);
        let mut process = command.spawn().map_err(|error| {
            anyhow!("cannot run Python as `{}`: {error}; {WHICH_PYTHON}", python.executable.display())
        })?;
        Ok(Self {
            role,
            python: python.executable.clone(),
            group: process.id().and_then(|id| Pid::from_raw(id.try_into().ok()?)),
            _lifeline: process.stdin.take(),
            process,
            last_lines: relay(role.name(), output),
            socket: socket.to_owned(),
        })
    }

    /// Waits for the process to end by itself, which it never should. Cancel safe.
    pub async fn death(&mut self) -> anyhow::Error {
        let ending = self.process.wait().await.map_or_else(|error| format!("was lost ({error})"), describe_exit);
        self.kill_group();
        let output_closed = async { while self.last_lines.changed().await.is_ok() {} };
        let _ = timeout(Duration::from_millis(500), output_closed).await;
        self.obituary(&ending)
    }

    /// `ending` completes a sentence that begins "the shard".
    pub fn obituary(&self, ending: &str) -> anyhow::Error {
        let mut message = format!("the {} {ending}", self.role.name());
        let last_lines = self.last_lines.borrow();
        if last_lines.iter().any(|line| line.contains("No module named")) {
            message += &format!(". `{}` lacks a package; {WHICH_PYTHON}", self.python.display());
        }
        if !last_lines.is_empty() {
            message += ". Its last words:";
            message.extend(last_lines.iter().map(|line| format!("\n    {line}")));
        }
        anyhow!(message)
    }

    /// Waits until the child has left a ping unanswered for `patience`.
    pub fn silence(&self, patience: Duration) -> impl Future<Output = ()> + use<> {
        let socket = self.socket.clone();
        async move {
            'pings: loop {
                sleep(PING_INTERVAL.min(patience)).await;
                let mut answer = pin!(lorax_router::ping(&socket));
                // Second by second, so that a machine that was paused does not wake to find its children hung.
                for _ in 0..patience.as_secs() {
                    if timeout(Duration::from_secs(1), &mut answer).await.is_ok() {
                        continue 'pings;
                    }
                }
                return;
            }
        }
    }

    /// Has Python log where each of its threads is.
    pub async fn log_stacks(&self) {
        if let Some(leader) = self.group {
            let _ = rustix::process::kill_process(leader, Signal::USR1);
            sleep(Duration::from_millis(300)).await;
        }
    }

    /// Neither child holds anything that needs a clean exit. Waiting means that its memory is free when we return.
    pub async fn stop(&mut self) {
        self.kill_group();
        // A process stuck in a GPU driver cannot be reaped, and must not keep the launcher alive.
        let _ = timeout(Duration::from_secs(30), self.process.wait()).await;
    }

    fn kill_group(&mut self) {
        if let Some(group) = self.group.take() {
            // It fails only if nobody is left in the group.
            let _ = rustix::process::kill_process_group(group, Signal::KILL);
        }
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        self.kill_group();
    }
}

/// Closing its stdin is not enough: a child that is importing, or hung with the GIL held, does not read it.
#[cfg(target_os = "linux")]
pub fn die_with_launcher(command: &mut Command) {
    let launcher = rustix::process::getpid();
    let arm = move || {
        rustix::process::set_parent_process_death_signal(Some(Signal::KILL))?;
        // No signal would come if the launcher had died between the fork and the line above.
        if rustix::process::getppid() == Some(launcher) { Ok(()) } else { Err(io::ErrorKind::BrokenPipe.into()) }
    };
    // SAFETY: `arm` makes two system calls, and neither allocates nor takes a lock.
    unsafe { command.pre_exec(arm) };
}

#[cfg(not(target_os = "linux"))]
pub fn die_with_launcher(_: &mut Command) {}

fn describe_exit(status: ExitStatus) -> String {
    match (status.code(), status.signal()) {
        (Some(code), _) => format!("exited with status {code}"),
        (_, Some(signal)) if signal == Signal::KILL.as_raw() => {
            "was killed (SIGKILL), which often means that the host ran out of memory; \
             give it more, or lower `--host-cache-size`"
                .to_owned()
        }
        _ => format!("was ended by {status}"),
    }
}
