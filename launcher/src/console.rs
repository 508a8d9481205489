//! Everything the operator reads: log lines on standard output, progress, and the error that ends the launcher.

use std::io::{self, IsTerminal, Write};
use std::time::{Duration, Instant};

use bytesize::ByteSize;
use indicatif::{MultiProgress, ProgressBar, ProgressDrawTarget, ProgressFinish, ProgressStyle};
use lorax_router::pb;
use tracing::Level;
use tracing_subscriber::Layer;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::layer::SubscriberExt;
use tracing_subscriber::util::SubscriberInitExt;

use crate::config::Log;
use crate::output::Output;

/// The target of lines that scripts wait for, which no log level hides.
pub const ANNOUNCEMENT: &str = "lorax_launcher::announcement";
const REQUEST_LINES: &str = "lorax_router::trace";
const PROGRESS_LINE_INTERVAL: Duration = Duration::from_secs(5);

pub struct Console {
    json: bool,
    /// Hidden unless a person is watching.
    bars: MultiProgress,
    output: Output,
}

impl Console {
    pub fn install(log: Log) -> Self {
        Self::with_request_level(log, log.level)
    }

    /// For a batch, whose output already has a line for each request.
    pub fn without_request_lines(log: Log) -> Self {
        Self::with_request_level(log, Level::ERROR)
    }

    fn with_request_level(log: Log, request_level: Level) -> Self {
        let terminal = io::stdout().is_terminal() && !log.json;
        let target = if terminal { ProgressDrawTarget::stdout() } else { ProgressDrawTarget::hidden() };
        let bars = MultiProgress::with_draw_target(target);

        let above = bars.clone();
        // A reader that went away, as in `lorax-launcher | head`, is no reason to stop serving.
        let output = Output::new(move |line| drop(above.suspend(|| io::stdout().write_all(line))));
        let writer = output.clone();
        let mut lines = tracing_subscriber::fmt::layer().with_writer(move || writer.clone());
        if !terminal {
            lines = lines.with_ansi(false);
        }
        let lines = if log.json { lines.json().flatten_event(true).boxed() } else { lines.with_target(false).boxed() };
        let filter = Targets::new()
            .with_default(log.level.min(Level::WARN))
            .with_target("lorax", log.level)
            .with_target(REQUEST_LINES, request_level)
            .with_target(ANNOUNCEMENT, Level::INFO);
        tracing_subscriber::registry().with(lines).with(filter).init();
        Self { json: log.json, bars, output }
    }

    pub fn progress(&self) -> Progress<'_> {
        Progress { bars: &self.bars, phase: None }
    }

    /// Writes the lines that are waiting, and last of all the error that ends the launcher.
    pub fn close(&self, fatal: Option<&anyhow::Error>) {
        if let Some(error) = fatal.filter(|_| self.json) {
            tracing::error!("{error:#}");
        }
        self.output.drain();
        if let Some(error) = fatal.filter(|_| !self.json) {
            let _ = writeln!(io::stderr(), "error: {error:#}");
        }
    }
}

/// Shows one phase at a time: as a bar on a terminal, else as a line now and then.
pub struct Progress<'a> {
    bars: &'a MultiProgress,
    phase: Option<Phase>,
}

struct Phase {
    name: String,
    bar: ProgressBar,
    logged: Option<(Instant, u64)>,
}

impl Progress<'_> {
    pub fn update(&mut self, progress: &pb::Progress) {
        self.phase.take_if(|phase| phase.name != progress.phase);
        let phase = self.phase.get_or_insert_with(|| Phase {
            name: progress.phase.clone(),
            bar: new_bar(self.bars, progress),
            logged: None,
        });
        phase.bar.set_style(style(progress));
        phase.bar.set_length(progress.total);
        phase.bar.set_position(progress.done);

        let now = Instant::now();
        if line_is_due(phase.logged, progress, now, self.bars.is_hidden()) {
            phase.logged = Some((now, progress.done));
            tracing::info!("{}", describe(progress));
        }
    }
}

/// A phase's first and last updates get a line. So do some between them, if there is no bar to watch.
fn line_is_due(logged: Option<(Instant, u64)>, progress: &pb::Progress, now: Instant, no_bar: bool) -> bool {
    let Some((when, done)) = logged else { return true };
    let just_finished = progress.done == progress.total && progress.done != done;
    just_finished || (no_bar && now - when >= PROGRESS_LINE_INTERVAL)
}

fn describe(progress: &pb::Progress) -> String {
    let pb::Progress { phase, done, total, in_bytes } = progress;
    match (total, in_bytes) {
        (0, true) if *done > 0 => format!("{phase}: {}", ByteSize(*done)),
        (0, _) => phase.clone(),
        (_, true) => format!("{phase}: {} of {}", ByteSize(*done), ByteSize(*total)),
        (_, false) => format!("{phase}: {done} of {total}"),
    }
}

/// A total of 0 means that it is not known, or not yet.
fn style(progress: &pb::Progress) -> ProgressStyle {
    let template = match (progress.total, progress.in_bytes) {
        (0, true) => "{msg} {bytes}, {elapsed}",
        (0, false) => "{msg}, {elapsed}",
        (_, true) => "{msg} {wide_bar} {bytes}/{total_bytes}, {bytes_per_sec}, {elapsed}",
        (_, false) => "{msg} {wide_bar} {pos}/{len}, {elapsed}",
    };
    ProgressStyle::with_template(template).expect("the templates are fixed")
}

fn new_bar(bars: &MultiProgress, progress: &pb::Progress) -> ProgressBar {
    let bar = bars.add(ProgressBar::no_length().with_style(style(progress)).with_finish(ProgressFinish::AndClear));
    bar.set_message(progress.phase.clone());
    bar.enable_steady_tick(Duration::from_millis(500));
    bar
}

#[cfg(test)]
mod tests {
    use super::*;

    fn lines_for_a_download_of_twelve_seconds(no_bar: bool) -> Vec<String> {
        let start = Instant::now();
        let mut logged = None;
        let mut lines = Vec::new();
        for tenth in (0..=120).chain([120]) {
            let now = start + Duration::from_millis(100 * tenth);
            let progress =
                pb::Progress { phase: "downloading".into(), done: tenth << 20, total: 120 << 20, in_bytes: true };
            if line_is_due(logged, &progress, now, no_bar) {
                logged = Some((now, progress.done));
                lines.push(describe(&progress));
            }
        }
        lines
    }

    #[test]
    fn a_log_gets_a_line_every_five_seconds_and_one_at_the_end() {
        let expected = ["0 B", "50.0 MiB", "100.0 MiB", "120.0 MiB"].map(|n| format!("downloading: {n} of 120.0 MiB"));
        assert_eq!(lines_for_a_download_of_twelve_seconds(true), expected);
    }

    #[test]
    fn a_bar_replaces_the_lines_in_between() {
        assert_eq!(lines_for_a_download_of_twelve_seconds(false).len(), 2);
    }
}
