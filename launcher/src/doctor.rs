//! `lorax-launcher doctor`: has Python examine the machine, and shows what it found.

use std::fmt::Write as _;
use std::io::Write as _;
use std::process::{ExitCode, Stdio};
use std::time::Duration;

use lorax_router::{Diagnosis, Finding, Status};
use tokio::process::Command;
use tokio::time::timeout;

use crate::child::die_with_launcher;
use crate::python::{Python, WHICH_PYTHON};

/// Longer than Python allows for its own trial of the GPU, so only a call to NVML or to a disk can outlast it.
const PATIENCE: Duration = Duration::from_secs(360);

pub struct Visit {
    pub python: Python,
    /// The folders that a server would write to.
    pub folders: Vec<String>,
    pub json: bool,
}

impl Visit {
    pub fn run(self) -> ExitCode {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().expect("a runtime");
        let diagnosis = Diagnosis::new(runtime.block_on(self.examine()).unwrap_or_else(|failure| vec![failure]));
        let text = if self.json { serde_json::json!(diagnosis).to_string() } else { describe(&diagnosis) };
        let _ = writeln!(std::io::stdout(), "{text}");
        if diagnosis.status == Status::Fail { ExitCode::FAILURE } else { ExitCode::SUCCESS }
    }

    async fn examine(&self) -> Result<Vec<Finding>, Finding> {
        let broken = |cause: &str| {
            let detail = format!("`{}` cannot run the checks: {cause}", self.python.executable.display());
            Finding::new("python", Status::Fail, detail, WHICH_PYTHON)
        };
        let hung = |_| {
            let detail = "the GPU's driver or a disk does not answer";
            Finding::new("driver", Status::Fail, detail, "if `nvidia-smi` hangs too, reboot or replace the node")
        };
        let mut command = command(&self.python, &self.folders);
        die_with_launcher(&mut command);
        let output = timeout(PATIENCE, command.output()).await.map_err(hung)?.map_err(|it| broken(&it.to_string()))?;
        let last_line = |bytes| String::from_utf8_lossy(bytes).trim_end().lines().last().map(str::to_owned);
        Finding::parse_all(&last_line(&output.stdout).unwrap_or_default())
            .map_err(|_| broken(&last_line(&output.stderr).unwrap_or_else(|| output.status.to_string())))
    }
}

pub fn command(python: &Python, folders: &[String]) -> Command {
    let mut command = python.module("lorax_server.doctor");
    command.args(folders.iter().map(|folder| format!("--folder={folder}"))).stdin(Stdio::null()).kill_on_drop(true);
    command
}

fn describe(diagnosis: &Diagnosis) -> String {
    let mut text = String::new();
    for Finding { check, status, detail, remedy } in &diagnosis.findings {
        let _ = writeln!(text, "{:<8}{check:<18}{detail}", status.as_str());
        if !remedy.is_empty() {
            let _ = writeln!(text, "{:<26}Remedy: {remedy}", "");
        }
    }
    text + &format!("\nOverall: {}", diagnosis.status.as_str())
}
