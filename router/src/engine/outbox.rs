//! Carries a request's updates from the engine to its reader.
//!
//! The engine never waits for a reader, so the updates of one that stalls pile up here. They count against the
//! request's memory, and the request is ended if they do not fit.

use lorax_scheduler::Scored;
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};

use super::{Progress, Update};
use crate::fairness::{Charge, Memory};

pub type Counted = (Update, Option<Charge>);

pub struct Outbox {
    sender: UnboundedSender<Counted>,
    memory: Option<Memory>,
}

impl Outbox {
    pub fn new(memory: Option<Memory>) -> (Self, UnboundedReceiver<Counted>) {
        let (sender, receiver) = unbounded_channel();
        (Self { sender, memory }, receiver)
    }

    pub fn send(&self, update: Update) {
        let charge = self
            .memory
            .as_ref()
            .and_then(|memory| memory.charge(bytes_of(&update)).map_err(|error| memory.notice().give(error)).ok());
        // If the client has left, its cancel is on the way.
        let _ = self.sender.send((update, charge));
    }
}

fn bytes_of(update: &Update) -> usize {
    let alternatives = |scored: &Scored| size_of_val(scored.alternatives.as_slice());
    let Update::Progress(progress) = update else { return size_of::<Counted>() };
    size_of::<Counted>()
        + match progress {
            Progress::Prompt(scores) => size_of_val(scores.as_slice()) + scores.iter().map(alternatives).sum::<usize>(),
            Progress::Token { scored, .. } => alternatives(scored),
            Progress::PromptRead { pooled, .. } => size_of_val(pooled.as_slice()),
            Progress::Started { .. } => 0,
        }
}
