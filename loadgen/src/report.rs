//! The table that people read and the JSON that programs read. Both grow row by row, so a failure loses nothing.

use std::io::{Write, stderr, stdout};
use std::path::Path;

use anyhow::{Context, Result};
use serde::Serialize;

use crate::Args;
use crate::completion::Sampling;
use crate::http::printable;
use crate::measure::{Row, Unit};
use crate::mix::{BASE, Mix};
use crate::server::Server;
use crate::stats::Spread;
use crate::workload::Kind;

const COLUMNS: [(&str, usize); 7] = [
    ("figure", 15),
    ("over base", 9),
    ("floor", 17),
    ("full batch", 10),
    ("tokens/s", 8),
    ("first token", 17),
    ("between tokens", 15),
];

#[derive(Serialize)]
pub struct Report<'a> {
    url: &'a str,
    server: &'a Server,
    mixes: &'a [Mix],
    sampling: Sampling,
    zipf: Option<f64>,
    repeats: u32,
    /// False while rows are still to come, and if the run failed.
    complete: bool,
    rows: Vec<Row>,
    #[serde(skip)]
    json: Json<'a>,
}

enum Json<'a> {
    No,
    File(&'a Path),
    Stdout,
}

impl<'a> Report<'a> {
    pub fn new(args: &'a Args, server: &'a Server, mixes: &'a [Mix]) -> Result<Self> {
        let json = match args.json.as_deref() {
            None => Json::No,
            Some(path) if path == Path::new("-") => Json::Stdout,
            Some(path) => Json::File(path),
        };
        if let Json::File(path) = json {
            // Finds a bad path now, and leaves an earlier run's results until there is a row to replace them.
            std::fs::File::options().create(true).append(true).open(path).with_context(|| cannot_write(path))?;
        }
        let (sampling, zipf, repeats) = (args.sampling(), args.zipf, args.repeats);
        Ok(Self { url: &args.url, server, mixes, sampling, zipf, repeats, complete: false, rows: Vec::new(), json })
    }

    pub fn print_heading(&self) -> Result<()> {
        let device = self.server.device_name.as_ref().map(|name| format!(" on {name}")).unwrap_or_default();
        self.print(&printable(&format!("{}{device}, at {}", self.server.model, self.url)))?;
        self.print(&format!(
            "A workload is clients x prompt tokens. Trials for each figure: {}. Latencies are median / p99 in ms.\n",
            self.repeats
        ))?;
        self.print_cells("workload", "mix", COLUMNS.map(|(title, _)| title.to_owned()))
    }

    pub fn add(&mut self, mut row: Row) -> Result<()> {
        let base = self.rows.iter().find(|base| base.mix == BASE && base.workload == row.workload);
        // Noise can make a decode figure, being a difference, negative; a ratio would then mean nothing.
        row.over_base = base.filter(|base| base.figure > 0.0 && row.figure > 0.0).map(|base| match row.unit {
            Unit::Milliseconds => row.figure / base.figure,
            Unit::TokensPerSecond => base.figure / row.figure,
        });
        let (workload, mix, cells) = (row.workload.to_string(), printable(&row.mix), cells(&row));
        self.rows.push(row);
        self.save()?;
        self.print_cells(&workload, &mix, cells)
    }

    pub fn finish(mut self) -> Result<()> {
        self.complete = true;
        self.save()?;
        let bundled = self.rows.iter().map(|row| row.tokens_per_event).fold(1.0, f64::max);
        if bundled > 1.05 {
            self.print(&format!("\nThe server sent up to {bundled:.1} tokens an event; gaps are between events."))?;
        }
        if self.rows.iter().any(|row| row.workload.kind == Kind::Decode && row.full_batch_gap_ms.is_none()) {
            self.print(
                "\nWhere a decode row has no full batch, the server never ran all its streams at once, so the figure \
                 is not one step; lower `--batch-sizes`.",
            )?;
        }
        if let Json::Stdout = self.json {
            writeln!(stdout(), "{}", serde_json::to_string_pretty(&self)?)?;
        }
        Ok(())
    }

    fn save(&self) -> Result<()> {
        let Json::File(path) = self.json else { return Ok(()) };
        std::fs::write(path, serde_json::to_string_pretty(self)? + "\n").with_context(|| cannot_write(path))
    }

    fn print_cells(&self, workload: &str, mix: &str, cells: [String; COLUMNS.len()]) -> Result<()> {
        let mix_width = self.mixes.iter().map(|mix| mix.name.chars().count()).fold(3, usize::max).min(40);
        let cells: String = cells.iter().zip(COLUMNS).map(|(cell, (_, width))| format!("  {cell:>width$}")).collect();
        self.print(format!("{workload:<18}  {mix:<mix_width$}{cells}").trim_end())
    }

    fn print(&self, line: &str) -> Result<()> {
        match self.json {
            Json::Stdout => Ok(writeln!(stderr(), "{line}")?),
            Json::No | Json::File(_) => Ok(writeln!(stdout(), "{line}")?),
        }
    }
}

fn cells(row: &Row) -> [String; COLUMNS.len()] {
    let spread = |spread: Spread| format!("{:.1} / {:.1}", spread.median, spread.p99);
    [
        Some(match row.unit {
            Unit::Milliseconds => format!("{:.2} ms", row.figure),
            Unit::TokensPerSecond => format!("{:.0} tokens/s", row.figure),
        }),
        row.over_base.map(|ratio| format!("{ratio:.3}x")),
        row.floor.map(|floor| match floor.ms {
            Some(ms) => format!("{:.3}x, {ms:.2} ms", floor.over_base),
            None => format!("{:.3}x", floor.over_base),
        }),
        row.full_batch_gap_ms.map(|gap| format!("{gap:.2} ms")),
        Some(format!("{:.0}", row.tokens_per_second)),
        row.first_token_ms.map(spread),
        row.gap_ms.map(spread),
    ]
    .map(Option::unwrap_or_default)
}

fn cannot_write(path: &Path) -> String {
    format!("cannot write {}; give `--json` a file in a folder that you may write to", path.display())
}
