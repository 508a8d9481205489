//! A semaphore whose next turn goes to the party that has the fewest.

use std::sync::{Arc, Mutex};

use tokio::sync::oneshot;

use super::Party;
use super::ledger::{Ledger, Ticket};

/// Clones share the line.
#[derive(Clone)]
pub struct Line(Arc<Mutex<State>>);

struct State {
    free: usize,
    ledger: Ledger<oneshot::Sender<()>>,
}

/// Ends when it is dropped.
pub struct Turn {
    line: Line,
    party: Party,
    ticket: Ticket,
}

impl Line {
    pub fn new(at_once: usize) -> Self {
        Self(Arc::new(Mutex::new(State { free: at_once, ledger: Ledger::new() })))
    }

    /// Dropping the future leaves the line.
    pub async fn turn(&self, party: Party) -> Turn {
        let (sender, begun) = oneshot::channel();
        let turn = {
            let mut state = self.0.lock().unwrap();
            let ticket = state.ledger.push(party, sender);
            state.hand_out();
            Turn { line: self.clone(), party, ticket }
        };
        begun.await.expect("only `turn` can take the sender away");
        turn
    }
}

impl State {
    fn hand_out(&mut self) {
        while self.free > 0
            && let Some(waiter) = self.ledger.serve_least()
        {
            self.free -= 1;
            // If the waiter is leaving, its `Turn` is about to give this back.
            let _ = waiter.send(());
        }
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        let mut state = self.line.0.lock().unwrap();
        if state.ledger.remove(self.party, self.ticket).is_none() {
            state.ledger.resize(self.party, 1, 0);
            state.free += 1;
            state.hand_out();
        }
    }
}
