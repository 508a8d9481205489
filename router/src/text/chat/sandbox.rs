//! Renders adapters' templates in child processes, each a copy of this program.
//!
//! Fuel bounds what a template computes, but not how deeply it nests a value, and a stack overflow would end the
//! router with every request in it. A child reads jobs from the socket that is its standard input, one line of JSON
//! each, and ends when that closes.

use std::io::{self, BufRead, Write};
use std::num::NonZeroUsize;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::process::Stdio;
use std::sync::Mutex;
use std::time::Duration;

use lru::LruCache;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::process::{Child, Command};

use super::jinja::Compiled;
use super::{Chat, ChatDefaults, Failure, NamedTokens};
use crate::fairness::{Line, Party};
use crate::tools::Dialect;

/// The argument with which a program that embeds the router is to call `render_templates`.
pub const RENDER_TEMPLATES: &str = "render-templates";

const PROCESSES: usize = 8;
/// Fuel runs out long before, even on a busy machine.
const DEADLINE: Duration = Duration::from_secs(20);
const MEMORY_BYTES: u64 = 1 << 30;
/// In a process's whole life. It ends one that is still spinning after the router was killed.
const CPU_SECONDS: u64 = 120;
const COMPILED_TEMPLATES: NonZeroUsize = NonZeroUsize::new(32).unwrap();

pub struct Sandbox {
    turns: Line,
    idle: Mutex<Vec<Process>>,
}

/// Dropping it kills the process.
struct Process {
    _child: Child,
    socket: BufReader<tokio::net::UnixStream>,
}

impl Sandbox {
    pub fn new() -> Self {
        Self { turns: Line::new(PROCESSES), idle: Mutex::default() }
    }

    /// `None` if the job killed its process, or ran out of time.
    pub async fn exchange(&self, party: Party, job: &[u8]) -> Option<Vec<u8>> {
        let _turn = self.turns.turn(party).await;
        let attempts = async {
            // A used process may die of what earlier jobs did to it.
            let used = self.idle.lock().unwrap().pop();
            if let Some(process) = used
                && let Some(reply) = self.ask(process, job).await
            {
                return Some(reply);
            }
            let new = Self::spawn().inspect_err(|error| tracing::error!("cannot start a template's process: {error}"));
            self.ask(new.ok()?, job).await
        };
        tokio::time::timeout(DEADLINE, attempts).await.ok()?
    }

    async fn ask(&self, mut process: Process, job: &[u8]) -> Option<Vec<u8>> {
        process.socket.write_all(job).await.ok()?;
        let mut reply = Vec::new();
        process.socket.read_until(b'\n', &mut reply).await.ok().filter(|_| reply.ends_with(b"\n"))?;
        self.idle.lock().unwrap().push(process);
        Some(reply)
    }

    fn spawn() -> io::Result<Process> {
        let (ours, theirs) = UnixStream::pair()?;
        ours.set_nonblocking(true)?;
        let kept = ["TZ", "TZDIR", "LD_LIBRARY_PATH"].map(|name| std::env::var_os(name).map(|value| (name, value)));
        // The link holds even if the file has been replaced by an upgrade.
        let child = Command::new("/proc/self/exe")
            .arg(RENDER_TEMPLATES)
            .env_clear()
            .envs(kept.into_iter().flatten())
            .stdin(OwnedFd::from(theirs))
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            // Out of reach of Ctrl-C, which asks for a drain.
            .process_group(0)
            .kill_on_drop(true)
            .spawn()?;
        Ok(Process { _child: child, socket: BufReader::new(tokio::net::UnixStream::from_std(ours)?) })
    }
}

pub fn write_job(source: &str, tokens: &NamedTokens, chat: &Chat, defaults: &ChatDefaults) -> Vec<u8> {
    line(&(source, tokens, chat, defaults))
}

pub fn read_reply(reply: &[u8]) -> Result<(String, Dialect), Failure> {
    serde_json::from_slice(reply).unwrap_or(Err(Failure::Died))
}

fn line(value: &impl serde::Serialize) -> Vec<u8> {
    let mut line = serde_json::to_vec(value).expect("jobs and replies are plain data");
    line.push(b'\n');
    line
}

/// The whole life of a child.
pub fn render_templates() -> io::Result<()> {
    for (resource, limit) in [(Resource::Data, MEMORY_BYTES), (Resource::Cpu, CPU_SECONDS), (Resource::Core, 0)] {
        let limit = Some(getrlimit(resource).maximum.map_or(limit, |inherited| inherited.min(limit)));
        setrlimit(resource, Rlimit { current: limit, maximum: limit })?;
    }
    let socket = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    let mut templates = LruCache::new(COMPILED_TEMPLATES);
    for job in io::BufReader::new(&socket).lines() {
        let (source, tokens, chat, defaults): (String, NamedTokens, Chat, ChatDefaults) = serde_json::from_str(&job?)?;
        let compiled = templates.get_or_insert_ref(&source, || Compiled::new(&source));
        let reply =
            compiled.as_ref().map_err(Clone::clone).and_then(|template| chat.render(template, &tokens, &defaults));
        (&socket).write_all(&line(&reply))?;
    }
    Ok(())
}
