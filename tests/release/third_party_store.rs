//! The store of the release's docs/writing-a-store.md, as its author would have left it. If this
//! file has to change, so do other people's stores.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex},
};

use tokio::time::Instant;
use tower_lock::{
    Error, Settings,
    conformance::Suite,
    store::{Holder, Inspection, Ledger, Op, Reply, Store, StoreError, async_trait},
};

#[derive(Clone)]
struct MapStore {
    data: Arc<Mutex<Data>>,
    started: Instant,
}

#[derive(Default)]
struct Data {
    ledgers: HashMap<String, Ledger>,
    /// One counter for all keys, which outlives them.
    last_grant: u64,
}

impl MapStore {
    fn change<T>(&self, name: &str, change: impl FnOnce(&mut Ledger, u64, &mut u64) -> T) -> T {
        let data = &mut *self.data.lock().unwrap();
        // The backend's clock, read inside the atomic step.
        let now = self.started.elapsed().as_micros() as u64;
        let mut ledger = data.ledgers.remove(name).unwrap_or_default();
        let outcome = change(&mut ledger, now, &mut data.last_grant);
        // This store wakes nobody.
        ledger.take_signals().for_each(drop);
        if !ledger.is_empty() {
            data.ledgers.insert(name.to_owned(), ledger);
        }
        outcome
    }

    fn apply_one(&self, op: &Op) -> Reply {
        match self.change(op.name(), |ledger, now, last| ledger.apply(op, now, last)) {
            Reply::Waiting { valid_for, .. } => Reply::Waiting { valid_for, will_wake: false },
            reply => reply,
        }
    }
}

#[async_trait]
impl Store for MapStore {
    async fn check(&self) -> Result<(), StoreError> {
        Ok(())
    }

    async fn apply(&self, batch: &[Op]) -> Result<Vec<Result<Reply, StoreError>>, StoreError> {
        Ok(batch.iter().map(|op| Ok(self.apply_one(op))).collect())
    }

    async fn inspect(&self, name: &str) -> Result<Inspection, StoreError> {
        // A store that reads rows writes these out, so a new field would break it.
        let Inspection { holders, waiting } =
            self.change(name, |ledger, now, _| ledger.inspect(now));
        let copy = |Holder { instance, mode, lease_left }| Holder { instance, mode, lease_left };
        Ok(Inspection { holders: holders.into_iter().map(copy).collect(), waiting })
    }

    async fn force_release(&self, name: &str) -> Result<usize, StoreError> {
        Ok(self.change(name, Ledger::force_release))
    }
}

#[tokio::test(start_paused = true)]
async fn it_still_conforms() {
    let store = MapStore { data: Arc::default(), started: Instant::now() };
    Suite::new(move || store.clone()).run().await;
}

#[tokio::test]
async fn it_serves_a_locker_and_says_what_it_lacks() {
    let store = MapStore { data: Arc::default(), started: Instant::now() };
    let locker = Settings::new().build(store).unwrap();
    let _guard = locker.lock("k").await.unwrap();

    let holder = locker.describe("lock:k").await.unwrap().holders.remove(0);
    assert_eq!((holder.holder.instance, holder.held_for), (Some(locker.instance()), None));
    assert!(locker.list(None).await.unwrap_err().to_string().contains("cannot list"));
    assert!(matches!(locker.reservations("seat"), Err(Error::InvalidSettings(_))));
}
