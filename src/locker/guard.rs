use std::{fmt, ops::Deref};

use tokio::{sync::oneshot, time::Instant};

use super::{Error, Hold, seat::Seat, telemetry::Meters};
use crate::store::StoreError;

/// Keeps a lock, and releases it when dropped: at once, from any thread, with or without a runtime.
///
/// A guard cannot stop the code that owns it. Work that must not outlive the lock should race
/// [`Hold::lost`], and writes should carry [`Hold::fence`].
#[must_use = "the lock is released when the guard is dropped"]
pub struct Guard {
    hold: Hold,
    /// Absent for a mere re-entry, which metrics do not count.
    timing: Option<(Meters, Instant)>,
}

impl Guard {
    pub(super) fn new(hold: Hold, timing: Option<(Meters, Instant)>) -> Self {
        Self { hold, timing }
    }

    /// A view of this hold that can be sent elsewhere. It does not keep the lock.
    pub fn hold(&self) -> Hold {
        self.hold.clone()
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
        self.locker().engine().start();
        if !was_held {
            return Err(Error::Lost);
        }
        for confirmation in confirmations {
            if let Ok(failure) = confirmation.await {
                return Err(failure.into());
            }
        }
        Ok(())
    }

    fn leave(&mut self, confirm: impl FnMut() -> Option<oneshot::Sender<StoreError>>) {
        let Some((locker, seats)) = self.hold.end() else { return };
        let left_at = Seat::leave_all(seats, locker, confirm);
        if let Some((meters, since)) = &self.timing {
            meters.hold_ended(left_at.unwrap_or_else(Instant::now) - *since);
        }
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
