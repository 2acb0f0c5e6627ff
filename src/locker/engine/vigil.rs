//! Keeps the driver's thread awake between the requests of a caller that comes straight back.
//!
//! Waking a thread takes tens of microseconds, which a lone caller would pay for each lock.

use std::time::{Duration, Instant};

const LONGEST: Duration = Duration::from_micros(100);
/// Less than the store spends on one more call.
const LONGEST_LINGERING: Duration = Duration::from_micros(15);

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
        while self.is_kept() {
            tokio::task::yield_now().await;
        }
        std::future::pending().await
    }

    /// Holds a release back for a moment, so that it shares a call with its caller's next lock.
    pub fn linger_while(&self, is_alone: impl Fn() -> bool) {
        let start = Instant::now();
        while self.is_kept() && start.elapsed() < LONGEST_LINGERING && is_alone() {
            // Leaves the table to that caller for most of the time.
            (0..32).for_each(|_| std::hint::spin_loop());
        }
    }

    fn is_kept(&self) -> bool {
        self.is_worth_it && self.idle_since.is_some_and(|since| since.elapsed() < LONGEST)
    }
}
