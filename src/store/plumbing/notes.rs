//! What an instance tells operators about itself, such as its owner.
//!
//! It is written in the background and only while the instance may hold a key, so a lock costs no
//! more for it, and an idle instance leaves nothing behind.

use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::{Instant, sleep, timeout};

use crate::store::{Action, Op, StoreError};

/// How long a store keeps a note that is not written again.
pub(in crate::store) const NOTE_LIFETIME: Duration = Duration::from_secs(30);
const REVIEW_INTERVAL: Duration = Duration::from_secs(1);
const WRITE_LIMIT: Duration = Duration::from_secs(2);

#[derive(Default)]
pub(in crate::store) struct Notes {
    /// When the last lease that was asked for ends.
    needed_until: Mutex<Option<Instant>>,
}

impl Notes {
    pub fn cover(&self, batch: &[Op]) {
        let leases = batch.iter().filter(|op| op.action != Action::Withdraw).map(|op| op.lease);
        let end = leases.max().and_then(|lease| Instant::now().checked_add(lease));
        let mut needed_until = self.needed_until.lock();
        *needed_until = end.max(*needed_until);
    }

    /// Writes what `compose` gives whenever that has changed or is getting old, for ever.
    pub async fn keep_written<F>(&self, compose: impl Fn() -> String, write: impl Fn(String) -> F)
    where
        F: Future<Output = Result<(), StoreError>>,
    {
        let mut written: Option<(String, Instant)> = None;
        loop {
            sleep(REVIEW_INTERVAL).await;
            if *self.needed_until.lock() < Some(Instant::now()) {
                continue;
            }
            let note = compose();
            written.take_if(|(text, at)| *text != note || at.elapsed() > NOTE_LIFETIME / 3);
            // A failure waits for the next review. The locker reports outages.
            if written.is_none()
                && let Ok(Ok(())) = timeout(WRITE_LIMIT, write(note.clone())).await
            {
                written = Some((note, Instant::now()));
            }
        }
    }
}
