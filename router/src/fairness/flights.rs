//! Work that is done once for all who want it at the same time, and only while one of them still waits.

use std::collections::HashMap;
use std::hash::Hash;
use std::sync::{Arc, Mutex, Weak};

use futures_util::FutureExt;
use futures_util::future::{BoxFuture, Shared};
use tokio::sync::watch;

use super::{Line, Party};

/// Holds the work once it has begun. Only its waiters keep it alive.
type Flight<T> = watch::Sender<Option<Shared<BoxFuture<'static, T>>>>;

pub struct Flights<K, T>(Mutex<Table<K, T>>);

struct Table<K, T> {
    flights: HashMap<K, Weak<Flight<T>>>,
    sweep_at: usize,
}

impl<K: Eq + Hash, T: Clone + Send + Sync + 'static> Flights<K, T> {
    pub fn new() -> Self {
        Self(Mutex::new(Table { flights: HashMap::new(), sweep_at: 0 }))
    }

    /// Every waiter stands in `line` as its own party, and the first to get a turn begins its `work` for all of them.
    /// So a tenant is not held back by another's long queue merely because the other asked first.
    pub async fn share(&self, key: K, line: &Line, party: Party, work: impl Future<Output = T> + Send + 'static) -> T {
        let flight = self.join(key);
        let mut begun = flight.subscribe();
        tokio::select! {
            biased;
            _ = begun.wait_for(Option::is_some) => {}
            turn = line.turn(party) => flight.send_modify(|begun| {
                begun.get_or_insert_with(|| work.inspect(move |_| drop(turn)).boxed().shared());
            }),
        }
        let work = flight.borrow().clone();
        work.expect("it has begun").await
    }

    fn join(&self, key: K) -> Arc<Flight<T>> {
        let mut table = self.0.lock().unwrap();
        let has_ended = |flight: &Flight<T>| flight.borrow().as_ref().is_some_and(|work| work.peek().is_some());
        if let Some(flight) = table.flights.get(&key).and_then(Weak::upgrade).filter(|flight| !has_ended(flight)) {
            return flight;
        }
        if table.flights.len() >= table.sweep_at {
            table.flights.retain(|_, flight| flight.strong_count() > 0);
            table.sweep_at = 2 * table.flights.len();
        }
        let flight = Arc::new(watch::Sender::new(None));
        table.flights.insert(key, Arc::downgrade(&flight));
        flight
    }
}
