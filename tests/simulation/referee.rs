//! Checks each entry against the holds that still believe that they are protected.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex},
    time::Duration,
};

use futures_util::FutureExt;
use tokio::time::{Instant, sleep};
use tower_lock::{
    Hold, Key, Mode,
    store::{InstanceId, MemoryStore, Store},
};

#[derive(Clone, Default)]
pub struct Referee {
    records: Arc<Mutex<HashMap<Key, Record>>>,
    /// Each running job has a clone.
    jobs: Arc<Mutex<Arc<()>>>,
}

#[derive(Default)]
struct Record {
    holds: Vec<Hold>,
    closures: Vec<Closure>,
    last_fence: i64,
}

/// Until when a reserved or kept key is closed to everyone else. `None` once that is given up.
#[derive(Clone)]
pub struct Closure(Arc<Mutex<Option<Instant>>>);

impl Referee {
    pub fn enter(&self, hold: &Hold) {
        self.admit(hold, None);
    }

    /// An entry under the reservation that closed the key.
    pub fn confirm(&self, hold: &Hold, own: &Closure) {
        self.admit(hold, Some(own));
    }

    fn admit(&self, hold: &Hold, own: Option<&Closure>) {
        assert!(hold.is_held(), "{hold:?} was not valid at entry");
        let mut records = self.records.lock().unwrap();
        for key in hold.keys() {
            let record = records.entry(key.clone()).or_default();
            record.assert_room(key, hold.mode(), own);
            if hold.mode() == Mode::Exclusive {
                record.pass_fence(key, hold.fence_of(key).unwrap(), own.is_some());
            }
            record.holds.push(hold.clone());
        }
    }

    pub fn reserve(&self, key: &Key, fence: i64, until: Instant) -> Closure {
        // Otherwise its answer came too late to promise anything.
        if Instant::now() < until {
            let mut records = self.records.lock().unwrap();
            let record = records.entry(key.clone()).or_default();
            record.assert_room(key, Mode::Exclusive, None);
            record.pass_fence(key, fence, false);
        }
        self.close(key, until)
    }

    pub fn close(&self, key: &Key, until: Instant) -> Closure {
        let closure = Closure(Arc::new(Mutex::new(Some(until))));
        self.records.lock().unwrap().entry(key.clone()).or_default().closures.push(closure.clone());
        closure
    }

    pub fn start_job(&self) -> Arc<()> {
        self.jobs.lock().unwrap().clone()
    }

    /// Waits until no job runs and no key is closed.
    pub async fn until_quiet(&self) {
        let is_closed = |record: &Record| record.closures.iter().any(Closure::is_in_force);
        while Arc::strong_count(&self.jobs.lock().unwrap()) > 1
            || self.records.lock().unwrap().values().any(is_closed)
        {
            sleep(Duration::from_millis(50)).await;
        }
    }

    /// Lets go of the holds, and with them of their lockers.
    pub fn leave(self) {
        self.records.lock().unwrap().clear();
    }
}

impl Record {
    fn assert_room(&mut self, key: &Key, mode: Mode, own: Option<&Closure>) {
        self.holds.retain(Hold::is_held);
        let others = &self.holds;
        let alike = others.iter().all(|other| other.mode() == mode);
        let allowed = match mode {
            Mode::Exclusive => others.is_empty(),
            Mode::Shared => alike,
            Mode::Permits(permits) => alike && others.len() < permits as usize,
        };
        assert!(allowed, "`{key}` was entered as {mode:?} beside {others:?}");
        let is_own = |closure: &Closure| own.is_some_and(|own| Arc::ptr_eq(&own.0, &closure.0));
        let is_closed = self.closures.iter().any(|it| it.is_in_force() && !is_own(it));
        assert!(!is_closed, "`{key}` was entered while it was reserved or kept");
    }

    fn pass_fence(&mut self, key: &Key, fence: i64, may_repeat: bool) {
        let last = std::mem::replace(&mut self.last_fence, fence);
        let is_in_order = fence > last || may_repeat && fence == last;
        assert!(is_in_order, "the fence of `{key}` went from {last} to {fence}");
    }
}

impl Closure {
    pub fn extend(&self, until: Instant) {
        if let Some(end) = &mut *self.0.lock().unwrap() {
            *end = until.max(*end);
        }
    }

    pub fn end(&self) {
        *self.0.lock().unwrap() = None;
    }

    pub fn has_ended(&self) -> bool {
        self.0.lock().unwrap().is_none()
    }

    fn is_in_force(&self) -> bool {
        self.0.lock().unwrap().is_some_and(|until| Instant::now() < until)
    }
}

/// Checks that the store itself keeps each key of a new hold for half its lease.
pub fn assert_assured(store: &MemoryStore, instance: InstanceId, hold: &Hold, lease: Duration) {
    for key in hold.keys() {
        let seen = store.inspect(&format!("lock:{key}")).now_or_never().unwrap();
        // A store that is down cannot be asked.
        let Ok(seen) = seen else { return };
        let own = seen.holders.iter().filter(|holder| holder.instance == Some(instance));
        let left = own.filter_map(|holder| holder.lease_left).max();
        assert!(left >= Some(lease / 2), "`{key}` was entered with {left:?} of {lease:?} left");
    }
}
