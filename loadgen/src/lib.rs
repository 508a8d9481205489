//! `lorax-launcher bench`: a load generator for any server that speaks OpenAI completions.
//!
//! A *row* is one workload on one mix of adapters. It is measured over a few *trials*, each a fresh
//! set of requests, and reported beside the same workload on the base model.

mod args;
mod completion;
mod http;
mod measure;
mod mix;
mod progress;
mod report;
mod server;
mod stats;
mod trial;
mod workload;

use anyhow::{Context, Result};

pub use args::Args;
pub use http::{Connection, Endpoint, Reply, error_message};

use crate::measure::Bench;
use crate::progress::Progress;
use crate::report::Report;
use crate::server::Server;

/// Runs the benchmark that `args` describes, and prints each row as it is measured.
pub async fn run(args: Args) -> Result<()> {
    let workloads = args.workloads();
    let endpoint = Endpoint::new(&args.url, args.api_key.as_deref(), args.timeout())?;
    let server = Server::discover(&endpoint, args.model.clone()).await?;
    let mixes = args.mixes(&server.model)?;
    let rows: Vec<_> = workloads
        .iter()
        .flat_map(|workload| mixes.iter().filter(|mix| workload.suits(mix)).map(move |mix| (workload, mix)))
        .collect();
    anyhow::ensure!(!rows.is_empty(), "a batch of one cannot hold a mix of several adapters; raise `--batch-sizes`");

    let mut report = Report::new(&args, &server, &mixes)?;
    let mut bench = Bench::new(&args, endpoint, &server, Progress::new(rows.len()));
    if mixes.len() > 1 {
        // A misspelt adapter should stop the run now, not after minutes spent on the rows before it.
        for mix in &mixes {
            bench.load(mix).await?;
        }
    }
    report.print_heading()?;
    for (workload, mix) in rows {
        let row = bench.measure(workload, mix).await.with_context(|| format!("{workload} on `{}`", mix.name))?;
        report.add(row)?;
    }
    report.finish()
}
