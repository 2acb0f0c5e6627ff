//! Checks each entry against the holds that still believe that they are protected.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex},
    time::Duration,
};

use futures_util::FutureExt;
use tower_lock::{
    Hold, Key, Mode,
    store::{InstanceId, MemoryStore, Store},
};

#[derive(Clone, Default)]
pub struct Referee(Arc<Mutex<HashMap<Key, Record>>>);

#[derive(Default)]
struct Record {
    holds: Vec<Hold>,
    last_fence: i64,
}

impl Referee {
    pub fn enter(&self, hold: &Hold) {
        assert!(hold.is_held(), "{hold:?} was not valid at entry");
        let mut records = self.0.lock().unwrap();
        for key in hold.keys() {
            let record = records.entry(key.clone()).or_default();
            record.holds.retain(Hold::is_held);
            let others = &record.holds;
            let alike = others.iter().all(|other| other.mode() == hold.mode());
            let allowed = match hold.mode() {
                Mode::Exclusive => others.is_empty(),
                Mode::Shared => alike,
                Mode::Permits(permits) => alike && others.len() < permits as usize,
            };
            assert!(allowed, "{hold:?} entered `{key}` beside {others:?}");
            if hold.mode() == Mode::Exclusive {
                let (fence, last) = (hold.fence_of(key).unwrap(), record.last_fence);
                assert!(fence > last, "the fence of `{key}` went from {last} to {fence}");
                record.last_fence = fence;
            }
            record.holds.push(hold.clone());
        }
    }

    /// Lets go of the holds, and with them of their lockers.
    pub fn leave(self) {
        self.0.lock().unwrap().clear();
    }
}

/// Checks that the store itself keeps each key of a new hold for half its lease.
pub fn assert_assured(store: &MemoryStore, instance: InstanceId, hold: &Hold, lease: Duration) {
    for key in hold.keys() {
        let seen = store.inspect(&format!("lock:{key}")).now_or_never().unwrap().unwrap();
        let own = seen.holders.iter().filter(|holder| holder.instance == Some(instance));
        let left = own.filter_map(|holder| holder.lease_left).max();
        assert!(left >= Some(lease / 2), "`{key}` was entered with {left:?} of {lease:?} left");
    }
}
