use std::{
    sync::atomic::{AtomicU64, Ordering},
    time::Duration,
};

use tokio::{sync::Notify, time::Instant};

const LOST: u64 = 0;

/// Until when a granted claim protects its holders.
///
/// Holders read this against the clock themselves, so they learn of a lapse even when the task that
/// renews is not running. Once anyone has seen it lapse, no late renewal brings it back.
#[derive(Debug)]
pub(super) struct Validity {
    origin: Instant,
    /// Nanoseconds after `origin`, or `LOST`.
    deadline: AtomicU64,
    changed: Notify,
}

impl Validity {
    pub fn new(now: Instant, deadline: Instant) -> Self {
        let deadline = AtomicU64::new(nanos(deadline - now));
        Self { origin: now, deadline, changed: Notify::new() }
    }

    pub fn holds_at(&self, now: Instant) -> bool {
        let elapsed = nanos(now - self.origin);
        let lapse = |deadline| (deadline <= elapsed).then_some(LOST);
        self.deadline.fetch_update(Ordering::AcqRel, Ordering::Acquire, lapse).is_err()
    }

    /// Moves the deadline, unless the claim is already lost.
    pub fn move_to(&self, deadline: Instant) {
        let moved = |old| (old != LOST).then_some(nanos(deadline - self.origin));
        let _ = self.deadline.fetch_update(Ordering::AcqRel, Ordering::Acquire, moved);
    }

    /// Ends the validity. [`Self::announce`] then tells those who wait for that.
    pub fn end(&self) {
        self.deadline.store(LOST, Ordering::Release);
    }

    pub fn announce(&self) {
        self.changed.notify_waiters();
    }

    pub async fn lost(&self) {
        loop {
            let changed = self.changed.notified();
            if !self.holds_at(Instant::now()) {
                return;
            }
            let deadline = Duration::from_nanos(self.deadline.load(Ordering::Acquire));
            let _ = tokio::time::timeout_at(self.origin + deadline, changed).await;
        }
    }
}

fn nanos(span: Duration) -> u64 {
    span.as_nanos() as u64
}
