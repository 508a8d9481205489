//! A limit at which the party that holds the most gives way, rather than whoever came last.

use std::sync::{Arc, Mutex};

use tokio::sync::watch;

use super::Party;
use super::ledger::{Ledger, Ticket};
use crate::error::{Error, Kind, Result};

/// Clones share the room.
#[derive(Clone)]
pub struct Room(Arc<Shared>);

struct Shared {
    capacity: usize,
    /// The 429's message.
    refusal: String,
    state: Mutex<State>,
}

struct State {
    used: usize,
    /// Each place that is not empty, with its size.
    ledger: Ledger<(usize, Notice)>,
}

/// Tells a request that it has been displaced, and must free what it holds. Several of its places may share one.
#[derive(Clone, Default)]
pub struct Notice(watch::Sender<Option<Error>>);

/// Given back when it is dropped.
pub struct Place {
    room: Room,
    party: Party,
    notice: Notice,
    size: usize,
    /// `None` while it is empty.
    ticket: Option<Ticket>,
}

impl Room {
    pub fn new(capacity: usize, refusal: impl Into<String>) -> Self {
        let state = Mutex::new(State { used: 0, ledger: Ledger::new() });
        Self(Arc::new(Shared { capacity, refusal: refusal.into(), state }))
    }

    /// It starts empty.
    pub fn place(&self, party: Party, notice: Notice) -> Place {
        Place { room: self.clone(), party, notice, size: 0, ticket: None }
    }

    /// Takes a place of size one for as long as `work` runs. If it is displaced, `work` is dropped.
    pub fn wait_for<T>(&self, party: Party, work: impl Future<Output = Result<T>>) -> impl Future<Output = Result<T>> {
        let (notice, work) = (Notice::default(), Box::pin(work));
        async move {
            let mut place = self.place(party, notice.clone());
            place.resize(1)?;
            notice.unless_given(work).await
        }
    }

    fn refusal(&self) -> Error {
        Error::new(Kind::Overloaded, &self.0.refusal)
    }
}

impl Place {
    /// If this fails, the place keeps its size. Shrinking never fails.
    pub fn resize(&mut self, size: usize) -> Result<()> {
        if size == self.size {
            return Ok(());
        }
        let room = self.room.clone();
        let mut state = room.0.state.lock().unwrap();
        // A displaced place has lost its size already, and may not grow again.
        if self.ticket.is_some_and(|ticket| !state.ledger.has(self.party, ticket)) {
            return if size > self.size { Err(room.refusal()) } else { Ok(()) };
        }
        while state.used - self.size + size > room.0.capacity {
            let victim = state.ledger.must_yield(self.party, size - self.size);
            let (party, ticket) = victim.ok_or_else(|| room.refusal())?;
            state.vacate(party, ticket).expect("the ledger has just named it").give(room.refusal());
        }
        self.settle(&mut state, self.party, size);
        Ok(())
    }

    /// Counts it against another party from now on.
    pub fn move_to(&mut self, party: Party) {
        let room = self.room.clone();
        let mut state = room.0.state.lock().unwrap();
        if self.ticket.is_none_or(|ticket| state.ledger.has(self.party, ticket)) {
            self.settle(&mut state, party, self.size);
        }
    }

    fn settle(&mut self, state: &mut State, party: Party, size: usize) {
        if let Some(ticket) = self.ticket.take() {
            state.vacate(self.party, ticket);
        }
        (self.party, self.size) = (party, size);
        if size > 0 {
            self.ticket = Some(state.ledger.push(party, (size, self.notice.clone())));
            state.ledger.resize(party, 0, size);
            state.used += size;
        }
    }
}

impl Drop for Place {
    fn drop(&mut self) {
        let _ = self.resize(0);
    }
}

impl State {
    fn vacate(&mut self, party: Party, ticket: Ticket) -> Option<Notice> {
        let (size, notice) = self.ledger.remove(party, ticket)?;
        self.ledger.resize(party, size, 0);
        self.used -= size;
        Some(notice)
    }
}

impl Notice {
    pub fn give(&self, why: Error) {
        self.0.send_replace(Some(why));
    }

    /// Ends with `None` once every clone of the notice has been dropped without its being given.
    pub fn given(&self) -> impl Future<Output = Option<Error>> + Send + use<> {
        let mut receiver = self.0.subscribe();
        async move { receiver.wait_for(Option::is_some).await.ok()?.clone() }
    }

    /// Work that is ready still ends as it would have.
    pub fn unless_given<T>(&self, work: impl Future<Output = Result<T>>) -> impl Future<Output = Result<T>> {
        // An `async fn` keeps two copies of a future that it is given, and nested ones would overflow the stack.
        let work = Box::pin(work);
        async move {
            tokio::select! {
                biased;
                outcome = work => outcome,
                Some(why) = self.given() => Err(why),
            }
        }
    }
}
