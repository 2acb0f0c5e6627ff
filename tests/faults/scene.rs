//! Two instances on one Redis, and the checks that follow every fault.

use std::{assert_matches, cell::RefCell, collections::HashMap, time::Duration};

use tokio::{
    runtime::Handle,
    task::JoinHandle,
    time::{sleep, timeout},
};
use tower_lock::{Acquire, Error, Guard, Hold, Key, Locker, Settings};

use crate::support::{
    process::{PATIENCE, eventually},
    proxy::{Direction, Fault, Proxy, Trigger},
    redis::RedisServer,
};

/// A lease that tests wait out.
pub const SHORT: Duration = Duration::from_secs(2);

/// A lease that outlasts every wait, so that expiry cannot pass for a release.
pub const LONG: Duration = PATIENCE.saturating_mul(2);

pub const KEY: &str = "order";

/// [`KEY`] as Redis sees it.
pub const NAME: &str = "lock:order";

const NO_HARM: Fault = Fault::Delay(Direction::Requests, Duration::ZERO);

pub struct Scene {
    /// The instance that suffers the faults. It reaches Redis through the proxy.
    pub locker: Locker,
    /// An instance with a direct connection and a long lease.
    pub rival: Locker,
    pub proxy: Proxy,
    pub redis: RedisServer,
    last_holds: RefCell<HashMap<Key, Hold>>,
    idle_keys: Vec<String>,
}

pub fn settings(lease: Duration) -> Settings {
    Settings::new().lease(lease).wait(PATIENCE)
}

impl Scene {
    pub async fn new(lease: Duration) -> Self {
        Self::with(&[], async |url| settings(lease).connect(url).await).await
    }

    /// A scene with more arguments for Redis, and another way to make the locker from its URL.
    pub async fn with(args: &[&str], connect: impl AsyncFn(&str) -> Result<Locker, Error>) -> Self {
        let redis = RedisServer::start_with(args).await;
        let (proxy, url) = redis.proxied();
        let locker = connect(&url).await.unwrap();
        let rival = settings(LONG).connect(&redis.url()).await.unwrap();
        // Loads the script and creates the counter, so that the next request is the real one.
        for instance in [&locker, &rival] {
            instance.lock("warm-up").await.unwrap().release().await.unwrap();
        }
        let idle_keys = keys(&redis).await;
        Self { locker, rival, proxy, redis, last_holds: RefCell::default(), idle_keys }
    }

    /// Checks that the key's previous hold is over and had a lower fence.
    pub fn witness(&self, guard: Guard) -> Guard {
        if let Some(last) = self.last_holds.borrow_mut().insert(guard.key().clone(), guard.hold()) {
            assert!(!last.is_held(), "two holds of {} overlap", guard.key());
            assert!(last.fence() < guard.fence(), "the fence of {} did not rise", guard.key());
        }
        guard
    }

    pub async fn enter(&self, acquire: Acquire) -> Guard {
        self.witness(acquire.await.unwrap())
    }

    /// Lets a waiter from [`start`] enter, well before its wait is over.
    pub async fn admit(&self, waiter: JoinHandle<Result<Guard, Error>>) -> Guard {
        let outcome = timeout(PATIENCE / 2, waiter).await.expect("the waiter was left waiting");
        self.witness(outcome.unwrap().unwrap())
    }

    pub async fn exists(&self, name: &str) -> bool {
        self.redis.query(&["EXISTS", name]).await
    }

    /// Waits until [`KEY`] has this many granted and waiting claims.
    pub async fn sees(&self, holders: usize, waiting: usize) {
        eventually(&format!("{holders} hold the key and {waiting} wait"), async || {
            let seen = self.rival.inspect(KEY).await.unwrap();
            (seen.holders.len(), seen.waiting) == (holders, waiting)
        })
        .await;
    }

    pub async fn assert_busy(&self, instance: &Locker) {
        let outcome = instance.try_lock(KEY).await;
        assert_matches!(outcome, Err(Error::Busy));
    }

    /// Holds back the locker's next request about [`KEY`], or the reply to it, until healing.
    pub fn hold_next(&self, direction: Direction) -> Trigger {
        self.proxy.inject_once(NAME, Fault::Hold(direction))
    }

    /// Checks that the fault left nothing behind.
    pub async fn finish(self) {
        self.proxy.heal();
        for instance in [&self.locker, &self.rival] {
            self.enter(instance.lock(KEY)).await.release().await.unwrap();
        }
        let Self { locker, rival, proxy, redis, last_holds, idle_keys } = self;

        eventually("Redis has no lock keys", async || keys(&redis).await == idle_keys).await;
        eventually("renewals have stopped", async || {
            let about_a_lock = proxy.inject_once("\nlock:", NO_HARM);
            sleep(SHORT / 2).await;
            !about_a_lock.has_fired()
        })
        .await;

        drop((locker, rival, last_holds));
        eventually("every connection is closed", async || proxy.connections() == 0).await;
        let tasks = Handle::current().metrics();
        eventually("every task has ended", async || tasks.num_alive_tasks() == 0).await;
    }
}

/// Starts waiting for a lock in the background.
pub fn start(acquire: Acquire) -> JoinHandle<Result<Guard, Error>> {
    tokio::spawn(acquire.into_future())
}

pub async fn assert_lost(guard: &Guard) {
    timeout(PATIENCE, guard.lost()).await.expect("the holder was never told of its loss");
}

async fn keys(redis: &RedisServer) -> Vec<String> {
    let mut keys: Vec<String> = redis.query(&["KEYS", "*"]).await;
    keys.retain(|key| !key.starts_with("tower-lock:_owner:"));
    keys.sort();
    keys
}
