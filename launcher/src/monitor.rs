//! Keeps `lorax_server.doctor` watching the GPUs and the host, and hands its findings to the server.
//!
//! It is a process of its own because a call to a sick driver may never return.

use std::convert::Infallible;
use std::process::Stdio;
use std::time::Duration;

use lorax_router::{Examiner, Finding, Server, Status};
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::time::{sleep, timeout};

use crate::child::die_with_launcher;
use crate::config::Config;
use crate::doctor;
use crate::relay::relay;
use crate::restart::Backoff;

/// It reports every ten seconds.
const PATIENCE: Duration = Duration::from_secs(45);

/// Whatever becomes of the process, its last findings stand and the server goes on. Poll it on the main thread.
/// `gpu_uuids` has one for each shard.
pub async fn run(config: &Config, gpu_uuids: &[String], server: &Server) -> Infallible {
    let mut backoff = Backoff::default();
    loop {
        let Err(error) = follow(config, gpu_uuids, server).await;
        report_trouble(
            server,
            format!("the checks of the GPU and the host stopped ({error:#}), and are being restarted"),
        );
        sleep(backoff.fail()).await;
    }
}

async fn follow(config: &Config, gpu_uuids: &[String], server: &Server) -> anyhow::Result<Infallible> {
    let (errors, errors_writer) = std::io::pipe()?;
    let mut command = doctor::command(&config.python, &written_folders(config));
    command.arg("--watch").args(gpu_uuids).stdout(Stdio::piped()).stderr(errors_writer).process_group(0);
    die_with_launcher(&mut command);
    let mut process = command.spawn()?;
    relay("monitor", errors);

    let mut lines = BufReader::new(process.stdout.take().expect("it is piped")).lines();
    loop {
        match timeout(PATIENCE, lines.next_line()).await {
            Ok(line) => {
                let Some(line) = line? else { anyhow::bail!("{}", process.wait().await?) };
                server.report(Examiner::Monitor, Finding::parse_all(&line)?);
                server.report(Examiner::Launcher, Vec::new());
            }
            // A second process would only hang beside the first.
            Err(_) => report_trouble(server, "the GPU's driver or a disk has stopped answering the checks".to_owned()),
        }
    }
}

/// Once the model is there, the Hub cache may well be read-only. So may the state directory, without updates.
fn written_folders(config: &Config) -> Vec<String> {
    let state_dir = config.router.state_dir.as_ref().filter(|_| config.router.allow_adapter_updates);
    [config.loader.cache_dir.clone()].into_iter().chain(state_dir.map(|path| path.display().to_string())).collect()
}

fn report_trouble(server: &Server, detail: String) {
    let remedy = "the other findings may be stale; run `lorax-launcher doctor`, and reboot the node if that hangs too";
    server.report(Examiner::Launcher, vec![Finding::new("monitor", Status::Warn, detail, remedy)]);
}
