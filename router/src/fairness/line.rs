//! A semaphore whose next turn goes to the party that has the fewest.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::sync::oneshot;
use tokio::task::JoinSet;

use super::Party;
use super::ledger::{Ledger, Ticket};

/// Clones share the line.
#[derive(Clone)]
pub struct Line(Arc<Mutex<State>>);

struct State {
    at_once: usize,
    has_spares: bool,
    /// The line for starting, and how long a turn in it lasts.
    pace: Option<(Line, Duration)>,
    running: usize,
    ledger: Ledger<oneshot::Sender<()>>,
}

/// Ends when it is dropped.
pub struct Turn {
    line: Line,
    party: Party,
    ticket: Ticket,
    /// Holds its turn in the line for starting, until that lapses.
    start: JoinSet<()>,
}

impl Line {
    pub fn new(at_once: usize) -> Self {
        Self(Arc::new(Mutex::new(State { at_once, has_spares: false, pace: None, running: 0, ledger: Ledger::new() })))
    }

    /// For work that may hold a turn for minutes, such as a download. A party that has no turn gets a spare one at
    /// once, so it never waits for another's. Callers must not be able to invent parties.
    pub fn with_spares(at_once: usize) -> Self {
        let line = Self::new(at_once);
        line.0.lock().unwrap().has_spares = true;
        line
    }

    /// For work that shares the cores, and so ends sooner a few at a time. Only `at_once` turns run, not counting
    /// spares and those older than `lapse`. So slow work holds up the next for no longer than that.
    pub fn paced(self, at_once: usize, lapse: Duration) -> Self {
        self.0.lock().unwrap().pace = Some((Self::with_spares(at_once), lapse));
        self
    }

    /// Dropping the future leaves the line.
    pub async fn turn(&self, party: Party) -> Turn {
        let mut turn = self.wait(party).await;
        let pace = self.0.lock().unwrap().pace.clone();
        if let Some((starts, lapse)) = pace {
            let start = starts.wait(party).await;
            turn.start.spawn(async move {
                tokio::time::sleep(lapse).await;
                drop(start);
            });
        }
        turn
    }

    async fn wait(&self, party: Party) -> Turn {
        let (sender, begun) = oneshot::channel();
        let turn = {
            let mut state = self.0.lock().unwrap();
            let ticket = state.ledger.push(party, sender);
            state.hand_out(party);
            Turn { line: self.clone(), party, ticket, start: JoinSet::new() }
        };
        begun.await.expect("only `turn` can take the sender away");
        turn
    }
}

impl State {
    /// `changed` is the party that has just come, or ended a turn.
    fn hand_out(&mut self, changed: Party) {
        while self.running < self.at_once
            && let Some(party) = self.ledger.neediest()
        {
            self.begin(party);
        }
        if self.has_spares && self.ledger.held_by(changed) == 0 {
            self.begin(changed);
        }
    }

    fn begin(&mut self, party: Party) {
        if let Some(waiter) = self.ledger.serve(party) {
            self.running += 1;
            // If the waiter has just left, dropping its `Turn` frees the turn again.
            let _ = waiter.send(());
        }
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        let mut state = self.line.0.lock().unwrap();
        if state.ledger.remove(self.party, self.ticket).is_none() {
            state.ledger.resize(self.party, 1, 0);
            state.running -= 1;
            state.hand_out(self.party);
        }
    }
}
