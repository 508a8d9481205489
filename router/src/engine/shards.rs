//! Makes the shards of a tensor-parallel model look like one. All get every command, and a report counts once all
//! have sent it. They sample the same tokens, so any one report of a step stands for all.

use std::collections::HashMap;

use futures_util::stream::{self, StreamExt};
use tokio::sync::mpsc::{self, UnboundedSender};
use tonic::Status;

use super::wire::{self, Reports};
use crate::pb::command::Command;
use crate::pb::report::Report;
use crate::{ShardClient, pb};

/// As [`wire::open`]. The reports end when any shard's do.
pub fn open(shards: &[ShardClient]) -> (UnboundedSender<Command>, Reports) {
    if let [only] = shards {
        return wire::open(only.clone());
    }
    let (senders, streams): (Vec<_>, Vec<_>) = shards.iter().cloned().map(wire::open).unzip();
    let (commands, mut outgoing) = mpsc::unbounded_channel::<Command>();
    tokio::spawn(async move {
        while let Some(command) = outgoing.recv().await {
            for shard in &senders {
                // If a stream is closed, its reports say why.
                let _ = shard.send(command.clone());
            }
        }
    });

    let (mut tally, evictions) = (Tally::new(shards.len()), commands.downgrade());
    let ending = |reports: Reports| reports.map(Some).chain(stream::iter([None])).boxed();
    let merged = stream::select_all(streams.into_iter().map(ending)).scan((), |(), report| async { report });
    let agreed = merged.filter_map(move |report| {
        let agreed = report.and_then(|report| tally.count(report)).transpose();
        // The shards whose copy succeeded must forget it, since the scheduler takes it to be in none.
        if let Some(Ok(pb::Report { report: Some(Report::Copy(copy)) })) = &agreed
            && let (Some(_), Some(commands)) = (&copy.error, evictions.upgrade())
        {
            let _ = commands.send(Command::Evict(pb::Evict { adapter: copy.adapter, tier: copy.tier }));
        }
        async { agreed }
    });
    (commands, agreed.boxed())
}

#[derive(PartialEq, Eq, Hash)]
enum Subject {
    Step(u64),
    Copy { adapter: u64, tier: i32 },
}

struct Tally {
    shards: usize,
    /// How many shards have reported, and their reports combined.
    open: HashMap<Subject, (usize, Report)>,
}

impl Tally {
    fn new(shards: usize) -> Self {
        Self { shards, open: HashMap::new() }
    }

    fn count(&mut self, report: pb::Report) -> Result<Option<pb::Report>, Status> {
        let Some(mut report) = report.report else { return Ok(Some(report)) };
        let subject = match &report {
            Report::Step(step) => Subject::Step(step.id),
            Report::Copy(copy) => Subject::Copy { adapter: copy.adapter, tier: copy.tier },
        };
        let mut heard = 1;
        if let Some((count, earlier)) = self.open.remove(&subject) {
            heard += count;
            match (earlier, &mut report) {
                (Report::Step(earlier), Report::Step(step)) if earlier.tokens != step.tokens => {
                    return Err(Status::internal("its shards drew different tokens; give it GPUs of one type"));
                }
                (Report::Copy(earlier), Report::Copy(copy)) => {
                    copy.error = earlier.error.or(copy.error.take());
                    copy.damaged |= earlier.damaged;
                }
                _ => {}
            }
        }
        if heard < self.shards {
            self.open.insert(subject, (heard, report));
            return Ok(None);
        }
        Ok(Some(pb::Report { report: Some(report) }))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn step(id: u64, token: u32) -> pb::Report {
        pb::Report { report: Some(Report::Step(pb::StepResult { id, tokens: vec![token], ..Default::default() })) }
    }

    fn copy(error: Option<&str>) -> pb::Report {
        let copy = pb::CopyResult { adapter: 1, tier: 1, error: error.map(str::to_owned), damaged: error.is_some() };
        pb::Report { report: Some(Report::Copy(copy)) }
    }

    #[test]
    fn a_report_counts_once_the_slowest_shard_has_sent_it_and_one_failed_copy_fails_all() {
        let mut tally = Tally::new(2);
        let sent = [step(1, 7), copy(Some("corrupt")), step(2, 8), step(1, 7), copy(None), step(2, 8)];
        let agreed = sent.map(|report| tally.count(report).unwrap());
        assert_eq!(agreed, [None, None, None, Some(step(1, 7)), Some(copy(Some("corrupt"))), Some(step(2, 8))]);
        assert!(tally.open.is_empty());
    }

    #[test]
    fn shards_that_disagree_on_a_token_end_the_stream() {
        let mut tally = Tally::new(2);
        tally.count(step(1, 7)).unwrap();
        assert!(tally.count(step(1, 9)).is_err());
    }
}
