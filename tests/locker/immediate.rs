//! A store that answers without I/O, where a key that only one request wants takes a short cut.

use std::{cell::RefCell, sync::Arc};

use fastrand::Rng;
use futures_util::future::join_all;
use parking_lot::Mutex;
use tokio::time::sleep;
use tower_lock::{
    Error, Hold, Locker, Mode, Settings, Wait,
    store::{
        Capabilities, Inspection, Listener, MemoryStore, Op, Reply, Store, StoreError, async_trait,
    },
};

use crate::world::{ms, secs};

/// Fails one operation in ten, before or after it has taken effect.
#[derive(Clone)]
struct Flaky(MemoryStore, Arc<Mutex<Rng>>);

#[async_trait]
impl Store for Flaky {
    fn capabilities(&self) -> Capabilities {
        self.0.capabilities()
    }

    async fn check(&self) -> Result<(), StoreError> {
        self.0.check().await
    }

    async fn apply(&self, batch: &[Op]) -> Result<Vec<Result<Reply, StoreError>>, StoreError> {
        Ok(batch.iter().map(|op| self.apply_now(op)).collect())
    }

    fn apply_now(&self, op: &Op) -> Result<Reply, StoreError> {
        let failure = Err(StoreError::transient("it is flaky"));
        match self.1.lock().u8(..20) {
            0 => failure,
            1 => self.0.apply_now(op).and(failure),
            _ => self.0.apply_now(op),
        }
    }

    async fn listen(&self, listener: Listener) {
        self.0.listen(listener).await;
    }

    async fn inspect(&self, name: &str) -> Result<Inspection, StoreError> {
        self.0.inspect(name).await
    }

    async fn force_release(&self, name: &str) -> Result<usize, StoreError> {
        self.0.force_release(name).await
    }
}

/// Every hold of one key so far.
#[derive(Default)]
struct History(RefCell<Vec<Hold>>);

impl History {
    fn enter(&self, new: Hold) {
        let mut holds = self.0.borrow_mut();
        let inside = Vec::from_iter(holds.iter().filter(|hold| hold.is_held()).map(Hold::mode));
        let has_room = match new.mode() {
            Mode::Exclusive => holds.iter().all(|old| !old.is_held() && old.fence() < new.fence()),
            Mode::Shared => true,
            Mode::Permits(permits) => inside.len() < permits as usize,
        };
        assert!(has_room && inside.iter().all(|&mode| mode == new.mode()), "{new:?} {holds:?}");
        holds.push(new);
    }
}

async fn take_keys(locker: &Locker, keys: &[History], mut random: Rng) {
    for _ in 0..20 {
        sleep(ms(random.u64(..3000))).await;
        let key = random.usize(..keys.len());
        let modes = [Mode::Exclusive, Mode::Exclusive, Mode::Shared, Mode::Permits(2)];
        let request = locker.lock(("key", key)).mode(random.choice(modes).unwrap());
        let guard =
            match request.wait(if random.bool() { Wait::NEVER } else { secs(1).into() }).await {
                Ok(guard) => guard,
                Err(Error::Busy | Error::Unavailable(_)) => continue,
                Err(error) => panic!("{error}"),
            };
        keys[key].enter(guard.hold());
        // Some outlast their first lease.
        sleep(ms(random.choice([0, 0, 1, 300, 300, 12_000]).unwrap())).await;
        assert!(guard.is_held());
        if guard.mode() == Mode::Exclusive && random.u8(..4) == 0 {
            guard.downgrade().unwrap();
        }
    }
}

#[tokio::test(start_paused = true)]
async fn holds_exclude_each_other_and_leave_nothing_whichever_operations_fail() {
    for seed in 0..100 {
        let mut random = Rng::with_seed(seed);
        let store = Flaky(MemoryStore::new(), Arc::new(Mutex::new(random.fork())));
        let lockers = [(); 2].map(|()| Settings::new().build(store.clone()).unwrap());
        let keys = <[History; 4]>::default();
        let tasks = lockers.iter().cycle().take(4);
        join_all(tasks.map(|locker| take_keys(locker, &keys, random.fork()))).await;

        assert!(keys.iter().map(|key| key.0.borrow().len()).sum::<usize>() > 20, "seed {seed}");
        sleep(secs(3)).await;
        assert_eq!(store.0.keys_in_use(), 0, "seed {seed} left a claim to expire");
    }
}
