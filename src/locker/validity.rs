use std::{
    collections::BTreeMap,
    ops::RangeInclusive,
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
    watchers: Mutex<Watchers>,
}

/// Most claims have one, but any number of readers can share a claim. None is in both fields.
#[derive(Debug, Default)]
struct Watchers {
    one: Option<(Watcher, Waker)>,
    others: BTreeMap<Watcher, Waker>,
}

/// A guard or a future that waits for a loss. Both numbers are addresses, which tell them apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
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
        self.wake(0..=usize::MAX);
    }

    /// Wakes and forgets the watchers of these holds.
    pub fn wake(&self, holds: RangeInclusive<usize>) {
        let woken = self.watchers.lock().take_of(holds);
        woken.into_iter().for_each(Waker::wake);
    }

    /// Sets or removes a watcher's waker.
    pub fn wake_on_loss(&self, watcher: Watcher, waker: Option<&Waker>) {
        let mut watchers = self.watchers.lock();
        let replaced = watchers.remove(watcher);
        if let Some(waker) = waker {
            watchers.add(watcher, waker.clone());
        }
        // A waker may own a guard.
        drop(watchers);
        drop(replaced);
    }
}

impl Watchers {
    fn add(&mut self, watcher: Watcher, waker: Waker) {
        match self.one {
            None => self.one = Some((watcher, waker)),
            Some(_) => _ = self.others.insert(watcher, waker),
        }
    }

    fn remove(&mut self, watcher: Watcher) -> Option<Waker> {
        let one = self.one.take_if(|(known, _)| *known == watcher);
        one.map(|(_, waker)| waker).or_else(|| self.others.remove(&watcher))
    }

    fn take_of(&mut self, holds: RangeInclusive<usize>) -> SmallVec<Waker, 1> {
        let first = Watcher { hold: *holds.start(), own: 0 };
        let last = Watcher { hold: *holds.end(), own: usize::MAX };
        let one = self.one.take_if(|(known, _)| holds.contains(&known.hold));
        let others = self.others.extract_if(first..=last, |_, _| true);
        one.into_iter().chain(others).map(|(_, waker)| waker).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_watcher_is_woken_once_and_only_for_its_hold() {
        let validity = Validity::until(Moment::START);
        let set = |hold, own, waker| validity.wake_on_loss(Watcher { hold, own }, waker);
        for (hold, own) in [(8, 0), (16, 0), (16, usize::MAX), (24, 0), (32, 0)] {
            set(hold, own, Some(Waker::noop()));
        }
        set(8, 0, None);
        set(16, 0, Some(Waker::noop()));
        set(32, 0, None);

        let woken = |holds| validity.watchers.lock().take_of(holds).len();
        assert_eq!([8..=8, 16..=16, 16..=16, 0..=usize::MAX].map(woken), [0, 2, 0, 1]);
    }
}
