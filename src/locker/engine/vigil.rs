//! Keeps the driver's thread awake between the requests of a caller that comes straight back.
//!
//! Waking a thread takes tens of microseconds, which a lone caller would pay for each lock.

use std::time::{Duration, Instant};

const LONGEST: Duration = Duration::from_micros(100);

/// It is kept only after work that came so soon last time, so an idle locker spends nothing on it.
#[derive(Default)]
pub(super) struct Vigil {
    idle_since: Option<Instant>,
    is_worth_it: bool,
}

impl Vigil {
    /// Notes whether the store now owes no answer.
    pub fn set_idle(&mut self, is_idle: bool) {
        if is_idle {
            self.idle_since.get_or_insert_with(Instant::now);
        } else if let Some(since) = self.idle_since.take() {
            self.is_worth_it = since.elapsed() < LONGEST;
        }
    }

    /// Never ends, but keeps its runtime polling for a while.
    pub async fn keep(&self) {
        while self.is_worth_it && self.idle_since.is_some_and(|since| since.elapsed() < LONGEST) {
            tokio::task::yield_now().await;
        }
        std::future::pending().await
    }
}
