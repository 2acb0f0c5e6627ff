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
    /// The tasks that poll guards. They are never removed, since one claim has only so many.
    guards: Mutex<SmallVec<[Waker; 1]>>,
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
        guards.into_iter().for_each(Waker::wake);
    }

    pub fn wake_on_loss(&self, waker: &Waker) {
        let mut guards = self.guards.lock();
        // Re-entries by one task would otherwise pile up.
        if !guards.last().is_some_and(|last| last.will_wake(waker)) {
            guards.push(waker.clone());
        }
    }

    pub async fn lost(&self, clock: &Clock) {
        let ended = self.ended.notified();
        if self.holds_at(clock.now()) {
            ended.await;
        }
    }
}
