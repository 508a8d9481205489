//! Copies a child's output into the launcher's log, and keeps its end.

use std::collections::VecDeque;
use std::io::{BufRead, BufReader, PipeReader, Read};

use tokio::sync::watch;

/// Enough for a Python traceback.
const LAST_LINES: usize = 30;
const MAX_LINE_BYTES: u64 = 16 << 10;

/// Closed once the output is.
pub type LastLines = watch::Receiver<VecDeque<String>>;

pub fn relay(process: &'static str, output: PipeReader) -> LastLines {
    let (keep, last_lines) = watch::channel(VecDeque::new());
    std::thread::spawn(move || copy_lines(process, output, &keep));
    last_lines
}

/// Python's logging starts a line with its level.
fn copy_lines(process: &str, output: PipeReader, keep: &watch::Sender<VecDeque<String>>) {
    let mut output = BufReader::new(output);
    let mut bytes = Vec::new();
    while output.by_ref().take(MAX_LINE_BYTES).read_until(b'\n', &mut bytes).is_ok_and(|length| length > 0) {
        let line = String::from_utf8_lossy(&bytes).trim_end().replace(|c: char| c.is_control(), " ");
        bytes.clear();
        if line.is_empty() {
            continue;
        }
        match line.split_once(' ') {
            Some(("DEBUG", text)) => tracing::debug!(process, "{text}"),
            Some(("INFO", text)) => tracing::info!(process, "{text}"),
            Some(("WARNING", text)) => tracing::warn!(process, "{text}"),
            Some(("ERROR" | "CRITICAL", text)) => tracing::error!(process, "{text}"),
            _ => tracing::warn!(process, "{line}"),
        }
        keep.send_modify(|lines| {
            if lines.len() == LAST_LINES {
                lines.pop_front();
            }
            lines.push_back(line);
        });
    }
}
