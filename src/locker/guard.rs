use std::{
    fmt,
    ops::Deref,
    task::{Context, Poll},
};

use tokio::sync::oneshot;

use super::{Error, Hold, clock::Moment, held_key::HeldKey, table::Confirm, watch::Watch};

/// What the guard is called among its hold's watches. No future has this address.
const GUARD: usize = 0;

/// Keeps a lock, and releases it when dropped: at once, from any thread, with or without a runtime.
///
/// A guard cannot stop the code that owns it. Nor does it wait for a write in flight when that code
/// is cancelled, so prefer [`Acquire::run`](crate::Acquire::run).
#[must_use = "the lock is released when the guard is dropped"]
pub struct Guard {
    hold: Hold,
    /// Absent for a mere re-entry, which metrics do not count.
    entered_at: Option<Moment>,
    watch: Watch,
}

impl Guard {
    pub(super) fn new(hold: Hold, entered_at: Option<Moment>) -> Self {
        if entered_at.is_some() {
            hold.locker().engine().telemetry.meters(hold.key().resource()).hold_began();
        }
        Self { hold, entered_at, watch: Watch::default() }
    }

    /// A view of this hold that can be sent elsewhere. It does not keep the lock.
    pub fn hold(&self) -> Hold {
        self.hold.clone()
    }

    /// [`Hold::lost`] for a future that is written by hand.
    pub fn poll_lost(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        self.watch.poll(&self.hold, GUARD, cx)
    }

    /// Releases the lock, and waits until the store has confirmed that or the key has passed to
    /// another request in this instance.
    ///
    /// # Errors
    ///
    /// [`Error::Lost`] if the lock had been lost, so that the work done under it was not protected
    /// throughout. [`Error::Unavailable`] if the work was protected but the release failed; it is
    /// retried in the background.
    ///
    /// # Cancel safety
    ///
    /// The lock is released even if the future is dropped.
    pub async fn release(mut self) -> Result<(), Error> {
        let was_held = self.is_held();
        let mut confirmations = Vec::new();
        self.leave(|| {
            let (confirm, confirmation) = oneshot::channel();
            confirmations.push(confirmation);
            Some(confirm)
        });
        let started = self.locker().engine().start();
        if !was_held {
            return Err(Error::Lost);
        }
        started?;
        for confirmation in confirmations {
            if let Ok(failure) = confirmation.await {
                return Err(failure.into());
            }
        }
        Ok(())
    }

    fn leave(&mut self, confirm: impl FnMut() -> Option<Confirm>) {
        self.watch.stop(&self.hold, GUARD);
        if !self.hold.end() {
            return;
        }
        let left_at = HeldKey::leave_all(self.held_keys(), self.locker(), confirm);
        if let Some(entered_at) = self.entered_at {
            let held = left_at.unwrap_or_else(|| self.clock().now()) - entered_at;
            self.locker().engine().telemetry.meters(self.key().resource()).hold_ended(held);
        }
        self.locker().engine().finish_releases_if_exiting();
    }
}

impl Drop for Guard {
    fn drop(&mut self) {
        self.leave(|| None);
    }
}

impl Deref for Guard {
    type Target = Hold;

    fn deref(&self) -> &Hold {
        &self.hold
    }
}

impl fmt::Debug for Guard {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Guard").field(&self.hold).finish()
    }
}
