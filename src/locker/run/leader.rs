use std::{pin::pin, time::Duration};

use futures_util::future::{Either, select};
use tokio::time::sleep;

use crate::{Acquire, Error, Hold, Lease};

/// How long a leader's work gets to return once a shutdown has begun.
const LAST_WORDS: Duration = Duration::from_millis(500);
/// Between a loss or refusal and the next campaign, so that a failing store is not hammered.
const PAUSE: Duration = Duration::from_millis(250);

impl Acquire {
    /// Runs `work` on one instance at a time, for as long as that instance lives.
    ///
    /// Every instance calls this. It waits for the key without limit, through outages, and holds it
    /// with no `max_hold` and no warning of a long hold. After a loss it drops the work, campaigns
    /// again, and starts a clone of `work` under a higher fence. It ends when the work returns.
    ///
    /// ```
    /// # #[tokio::main(flavor = "current_thread")]
    /// # async fn main() {
    /// # let locker = tower_lock::Locker::memory();
    /// # async fn schedule_forever(_fence: i64) { std::future::pending().await }
    /// let leader = locker.lock("scheduler").lead(async |hold| schedule_forever(hold.fence()).await);
    /// tokio::spawn(leader);
    /// # locker.shutdown().await;
    /// # }
    /// ```
    ///
    /// # Errors
    ///
    /// [`Error::ShuttingDown`] once the locker shuts down. The work then has half a second to return,
    /// which it can learn from [`Locker::shutting_down`](crate::Locker::shutting_down), before it is
    /// dropped and another instance takes over. Also any error that no later campaign can mend, such
    /// as [`Error::InvalidKey`].
    ///
    /// # Cancel safety
    ///
    /// Dropping the future resigns: the work is dropped, and the key is released.
    pub async fn lead<F, Fut>(self, work: F) -> Result<Fut::Output, Error>
    where
        F: FnOnce(Hold) -> Fut + Clone,
        Fut: Future + Send + 'static,
    {
        let (locker, length) = (self.locker().clone(), self.terms().lease.length());
        let lease = Lease::renewing(length).max_hold(Duration::MAX).expected_hold(Duration::MAX);
        let campaign = self.for_new_owner().wait(Duration::MAX).lease(lease);
        let terms = async move {
            loop {
                let term = campaign.clone().run(work.clone()).confirm_release().cancel_on_drop();
                match term.await {
                    Err(Error::Lost | Error::Busy | Error::Overloaded | Error::Unavailable(_)) => {}
                    ended => return ended,
                }
                sleep(PAUSE).await;
            }
        };
        let time_is_up = async {
            locker.shutting_down().await;
            sleep(LAST_WORDS).await;
        };
        match select(pin!(terms), pin!(time_is_up)).await {
            Either::Left((ended, _)) => ended,
            Either::Right(_) => Err(Error::ShuttingDown),
        }
    }
}
