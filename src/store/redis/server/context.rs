//! What the nodes of one store share.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use hashbrown::HashMap;
use parking_lot::Mutex;
use tokio::{sync::Notify, time::Instant};

use super::Slot;
use crate::store::{Listener, plumbing::Listeners};

pub struct Context {
    /// How many replicas must acknowledge a grant, if the user has said.
    pub(super) replicas: Option<usize>,
    /// Whether the servers are known to be a cluster's.
    pub is_cluster: AtomicBool,
    /// The lockers that use the store.
    pub lockers: Listeners,
    /// Those whose subscription is up.
    pub subscribed: Listeners,
    /// Has the watch look at once.
    pub(super) alarm: Notify,
    /// Whether the instance has claims, or has just made a call.
    pub(super) is_active: AtomicBool,
    /// Whether there was a call since the watch last looked.
    pub(super) was_called: AtomicBool,
    /// The highest number seen on each counter, and when the counter was last seen.
    counters: Mutex<HashMap<Slot, (u64, Instant)>>,
    /// In milliseconds: the lockers' default lease, and the longest that was asked for.
    usual_lease: AtomicU64,
    longest_lease: AtomicU64,
}

impl Context {
    pub fn new(replicas: Option<usize>) -> Arc<Self> {
        Arc::new(Self {
            replicas,
            is_cluster: false.into(),
            lockers: Listeners::default(),
            subscribed: Listeners::default(),
            alarm: Notify::new(),
            is_active: false.into(),
            was_called: false.into(),
            counters: Mutex::default(),
            usual_lease: 0.into(),
            longest_lease: 0.into(),
        })
    }

    pub fn add_locker(&self, listener: &Listener) {
        self.usual_lease.fetch_max(listener.lease().as_millis() as u64, Relaxed);
        self.lockers.add(listener.clone());
    }

    pub fn note_lease(&self, lease: Duration) {
        self.longest_lease.fetch_max(lease.as_millis() as u64, Relaxed);
    }

    /// For how long a loss of data closes a server: the default lease, which other instances are
    /// likely to use too. A longer lease is its holder's to protect.
    pub fn closure(&self) -> Duration {
        Duration::from_millis(match self.usual_lease.load(Relaxed) {
            0 => self.longest_lease.load(Relaxed),
            usual => usual,
        })
    }

    /// The highest number seen on a slot's counter, or 0.
    pub(super) fn seen(&self, slot: Slot) -> u64 {
        self.counters.lock().get(&slot).map_or(0, |&(number, _)| number)
    }

    /// The same for a counter that no watch keeps in use, and that may be evicted once it is idle.
    pub(super) fn seen_lately(&self, slot: Slot) -> u64 {
        let seen = self.counters.lock().get(&slot).copied();
        seen.filter(|(_, at)| at.elapsed() < self.closure()).map_or(0, |(number, _)| number)
    }

    pub(super) fn note_number(&self, slot: Slot, number: u64) {
        let (mut counters, now) = (self.counters.lock(), Instant::now());
        let seen = counters.entry(slot).or_insert((0, now));
        *seen = (seen.0.max(number), now);
    }
}
