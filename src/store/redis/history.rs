//! What this process remembers, so that `counter.lua` can tell when a server has lost its data.

use std::{
    collections::BTreeMap,
    sync::atomic::{AtomicU64, Ordering::Relaxed},
    time::Duration,
};

use parking_lot::Mutex;
use tokio::time::Instant;

use super::call::{Call, Slot};
use crate::store::{Action, Op};

/// Stands for a counter that was never seen. Any counter begins later, so the script will take
/// the slot for lost.
const PRESUMED_LOST: u64 = 1;

pub(super) struct History {
    /// The highest counter value seen in each slot, or 0.
    seen: Box<[AtomicU64]>,
    started: Instant,
    /// The locker's default lease, in milliseconds. Other instances are likely to use the same.
    usual_lease: AtomicU64,
    /// When the last lease that was asked for here ends, in milliseconds after `started`.
    leases_end: AtomicU64,
    /// Slots that share a server with one that was lost, and have not been asked about it yet.
    suspects: Mutex<BTreeMap<u16, Slot>>,
}

impl History {
    pub(super) fn new(slots: usize) -> Self {
        Self {
            seen: (0..slots).map(|_| AtomicU64::new(0)).collect(),
            started: Instant::now(),
            usual_lease: AtomicU64::new(0),
            leases_end: AtomicU64::new(0),
            suspects: Mutex::default(),
        }
    }

    /// Adds the two arguments that every script begins with.
    pub(super) fn brief(&self, call: &mut Call) {
        let lease_left = self.leases_end.load(Relaxed).saturating_sub(self.now());
        call.command.arg(self.seen[usize::from(call.slot.number)].load(Relaxed));
        call.command.arg(lease_left.max(self.usual_lease.load(Relaxed)));
    }

    pub(super) fn note_number(&self, slot: Slot, number: u64) {
        self.seen[usize::from(slot.number)].fetch_max(number, Relaxed);
    }

    pub(super) fn note_usual_lease(&self, lease: Duration) {
        self.usual_lease.fetch_max(lease.as_millis() as u64, Relaxed);
    }

    pub(super) fn note_leases<'a>(&self, batch: impl IntoIterator<Item = &'a Op>) {
        let leases =
            batch.into_iter().filter(|op| op.action != Action::Withdraw).map(|op| op.lease);
        if let Some(longest) = leases.max() {
            let end = self.now().saturating_add(longest.as_millis() as u64 + 1);
            self.leases_end.fetch_max(end, Relaxed);
        }
    }

    pub(super) fn has_seen(&self, slot: Slot) -> bool {
        self.seen[usize::from(slot.number)].load(Relaxed) > 0
    }

    /// A server loses all its slots at once, those never used here too. Returns whether this is
    /// news.
    pub(super) fn note_loss(&self, slot: Slot, beside: impl FnOnce(Slot) -> Vec<Slot>) -> bool {
        let mut suspects = self.suspects.lock();
        if suspects.contains_key(&slot.number) {
            return false;
        }
        for slot in beside(slot) {
            self.note_number(slot, PRESUMED_LOST);
            suspects.insert(slot.number, slot);
        }
        true
    }

    /// The slot's server is closed, but its own counter may not say so yet.
    pub(super) fn note_closure(&self, slot: Slot) {
        if !self.has_seen(slot) {
            self.note_loss(slot, |slot| vec![slot]);
        }
    }

    /// Whether the script has yet to be told that this slot was lost.
    pub(super) fn is_presumed_lost(&self, slot: Slot) -> bool {
        self.seen[usize::from(slot.number)].load(Relaxed) == PRESUMED_LOST
    }

    pub(super) fn suspects(&self) -> Vec<Slot> {
        self.suspects.lock().values().copied().collect()
    }

    pub(super) fn clear_suspect(&self, slot: Slot) {
        self.suspects.lock().remove(&slot.number);
    }

    fn now(&self) -> u64 {
        self.started.elapsed().as_millis() as u64
    }
}
