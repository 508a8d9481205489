//! `lorax-launcher`: parses the flags, starts the shard and the loader, and runs the router between them.

mod batch;
mod child;
mod config;
mod console;
mod doctor;
mod environment;
mod flags;
mod inspect;
mod listen;
mod monitor;
mod output;
mod python;
mod ready;
mod relay;
mod restart;
mod shards;
mod signals;
#[cfg(test)]
mod snapshots;
mod sockets;
mod startup;
mod supervise;

use std::process::ExitCode;

use anyhow::Context;

use crate::console::Console;
use crate::environment::Environment;
use crate::flags::Invocation;

fn main() -> ExitCode {
    if std::env::args_os().skip(1).eq([lorax_router::RENDER_TEMPLATES]) {
        return lorax_router::render_templates().map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS);
    }
    let invocation = flags::parse(std::env::args_os(), &Environment::current()).unwrap_or_else(|error| error.exit());
    let (console, outcome) = match invocation {
        Invocation::Serve(config) => {
            let console = Console::install(config.log);
            let outcome = block_on(supervise::run(&config, &console));
            (console, outcome)
        }
        Invocation::Batch(job) => {
            let console = Console::without_request_lines(job.log);
            let outcome = block_on(batch::run(*job, &console));
            (console, outcome)
        }
        Invocation::Doctor(visit) => return visit.run(),
        Invocation::Inspect(inspection) => return inspection.run(),
        Invocation::Bench(args) => (Console::install(config::Log::default()), block_on(lorax_loadgen::run(*args))),
    };
    console.close(outcome.as_ref().err());
    if outcome.is_ok() { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}

/// Polls `work` on the main thread, which `Child::spawn` relies on.
fn block_on(work: impl Future<Output = anyhow::Result<()>>) -> anyhow::Result<()> {
    let runtime = tokio::runtime::Runtime::new().context("cannot start the async runtime")?;
    let outcome = runtime.block_on(work);
    // Dropping the runtime would wait for blocking tasks whose results nobody wants any more.
    runtime.shutdown_background();
    outcome
}
