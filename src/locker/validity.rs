use std::{
    mem,
    sync::atomic::{AtomicU64, Ordering},
    task::Waker,
};

use parking_lot::Mutex;
use smallvec::SmallVec;

use super::clock::Moment;

const LOST: u64 = 0;

/// Until when a granted claim protects its holders.
///
/// Holders read this against the clock themselves, so they learn of a lapse even when the task that
/// renews is not running. Once anyone has seen it lapse, no late renewal brings it back.
#[derive(Debug)]
pub(super) struct Validity {
    /// A [`Moment`], or `LOST`.
    deadline: AtomicU64,
    watchers: Mutex<SmallVec<(Watcher, Waker), 1>>,
}

/// A guard or a future that waits for a loss. Both numbers are addresses, which tell them apart.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Watcher {
    pub hold: usize,
    pub own: usize,
}

impl Validity {
    pub fn until(deadline: Moment) -> Self {
        Self { deadline: deadline.0.get().into(), watchers: Mutex::default() }
    }

    pub fn holds_at(&self, now: Moment) -> bool {
        let lapse = |deadline| (deadline <= now.0.get()).then_some(LOST);
        self.deadline.try_update(Ordering::AcqRel, Ordering::Acquire, lapse).is_err()
    }

    /// Moves the deadline, unless the claim is already lost.
    pub fn move_to(&self, deadline: Moment) {
        let deadline = deadline.0.get();
        let moved = |old| (old != LOST && old != deadline).then_some(deadline);
        let _ = self.deadline.try_update(Ordering::AcqRel, Ordering::Acquire, moved);
    }

    /// Ends the validity. [`Self::announce`] then tells those who wait for that.
    pub fn end(&self) {
        self.deadline.store(LOST, Ordering::Release);
    }

    pub fn announce(&self) {
        self.wake(|_| true);
    }

    /// Wakes and forgets the watchers that `which` picks.
    pub fn wake(&self, which: impl Fn(Watcher) -> bool) {
        let mut watchers = self.watchers.lock();
        let woken: SmallVec<_, _>;
        (woken, *watchers) = mem::take(&mut *watchers).into_iter().partition(|it| which(it.0));
        drop(watchers);
        woken.into_iter().for_each(|(_, waker)| waker.wake());
    }

    /// Sets or removes a watcher's waker.
    pub fn wake_on_loss(&self, watcher: Watcher, waker: Option<&Waker>) {
        let mut watchers = self.watchers.lock();
        let known = watchers.iter().rposition(|&(known, _)| known == watcher);
        let replaced = known.map(|position| watchers.swap_remove(position));
        watchers.extend(waker.map(|waker| (watcher, waker.clone())));
        // A waker may own a guard.
        drop(watchers);
        drop(replaced);
    }
}
