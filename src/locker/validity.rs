use std::{
    sync::atomic::{AtomicU64, Ordering},
    task::Waker,
};

use parking_lot::Mutex;
use smallvec::SmallVec;
use tokio::sync::Notify;

use super::clock::{Clock, Moment};

const LOST: u64 = 0;

/// Until when a granted claim protects its holders.
///
/// Holders read this against the clock themselves, so they learn of a lapse even when the task that
/// renews is not running. Once anyone has seen it lapse, no late renewal brings it back.
#[derive(Debug)]
pub(super) struct Validity {
    /// A [`Moment`], or `LOST`.
    deadline: AtomicU64,
    /// The tasks that poll guards, by guard.
    guards: Mutex<SmallVec<[(usize, Waker); 1]>>,
    ended: Notify,
}

impl Validity {
    pub fn until(deadline: Moment) -> Self {
        Self { deadline: deadline.0.get().into(), guards: Mutex::default(), ended: Notify::new() }
    }

    pub fn holds_at(&self, now: Moment) -> bool {
        let lapse = |deadline| (deadline <= now.0.get()).then_some(LOST);
        self.deadline.fetch_update(Ordering::AcqRel, Ordering::Acquire, lapse).is_err()
    }

    /// Moves the deadline, unless the claim is already lost.
    pub fn move_to(&self, deadline: Moment) {
        let deadline = deadline.0.get();
        let moved = |old| (old != LOST && old != deadline).then_some(deadline);
        let _ = self.deadline.fetch_update(Ordering::AcqRel, Ordering::Acquire, moved);
    }

    /// Ends the validity. [`Self::announce`] then tells those who wait for that.
    pub fn end(&self) {
        self.deadline.store(LOST, Ordering::Release);
    }

    pub fn announce(&self) {
        self.ended.notify_waiters();
        let guards = std::mem::take(&mut *self.guards.lock());
        guards.into_iter().for_each(|(_, waker)| waker.wake());
    }

    /// Sets or removes the waker of the guard called `identity`.
    pub fn wake_on_loss(&self, identity: usize, waker: Option<&Waker>) {
        let mut guards = self.guards.lock();
        let known = guards.iter().rposition(|&(known, _)| known == identity);
        let replaced = known.map(|position| guards.swap_remove(position));
        guards.extend(waker.map(|waker| (identity, waker.clone())));
        // A waker may own a guard.
        drop(guards);
        drop(replaced);
    }

    pub async fn lost(&self, clock: &Clock) {
        let ended = self.ended.notified();
        if self.holds_at(clock.now()) {
            ended.await;
        }
    }
}
