//! Keys that stay taken after their hold.

use std::time::Duration;

use tokio::time::{Instant, sleep};
use tower_lock::Lease;

use crate::{Client, Phase, millis};

const LEASE: Duration = Duration::from_millis(300);

impl Client {
    pub async fn keep_key(&self, phase: Phase) {
        // Shorter than the lease or longer, which the locker goes about in different ways.
        let kept = if fastrand::bool() { millis(1..20) } else { millis(1..600) };
        let lease = Lease::from(LEASE).keep_after(kept);
        let acquire = self.locker.lock(("key", fastrand::u8(..self.keys))).lease(lease);
        let guard = match acquire.wait(phase.wait()).await {
            Ok(guard) => guard,
            Err(error) => return phase.excuse(&error),
        };
        let assured_until = Instant::now() + LEASE / 2;
        self.referee.enter(&guard);
        sleep(phase.hold_time()).await;
        if guard.is_held() {
            let until = Instant::now() + kept;
            // In a storm the store may never hear that it should keep the key.
            let until = if phase == Phase::Calm { until } else { until.min(assured_until) };
            self.referee.close(guard.key(), until);
        }
        if fastrand::bool()
            && let Err(error) = guard.release().await
        {
            phase.excuse(&error);
        }
    }
}
