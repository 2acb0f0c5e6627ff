//! Work under a lock, outside HTTP. All of it runs on the paused clock.

mod calls;
mod leaders;
mod requests;
mod services;

use std::time::Duration;

use tokio::time::sleep;
use tower_lock::{Locker, Settings, store::MemoryStore};

#[path = "../http/log.rs"]
mod log;
#[path = "../http/probe.rs"]
mod probe;
#[path = "../http/slow_releases.rs"]
mod slow_releases;

const LEASE: Duration = secs(10);
const MOMENT: Duration = Duration::from_millis(10);

const fn secs(secs: u64) -> Duration {
    Duration::from_secs(secs)
}

fn two_instances() -> (MemoryStore, Locker, Locker) {
    let store = MemoryStore::new();
    let instance = || Settings::new().build(store.clone()).unwrap();
    (store.clone(), instance(), instance())
}

/// Polls `call` for a moment, and drops it.
async fn give_up_on(call: impl Future) {
    assert!(tokio::time::timeout(MOMENT, call).await.is_err());
    sleep(MOMENT).await;
}
