//! Connecting, which has a limit of its own and outlives the call that began it.

use std::{sync::Arc, time::Duration};

use futures_util::{
    FutureExt,
    future::{BoxFuture, Shared},
};
use parking_lot::Mutex;
use tokio::time::{sleep, timeout};

use crate::store::StoreError;

/// How long connecting may take. A database that wakes from idle needs several seconds.
const CONNECT_LIMIT: Duration = Duration::from_secs(30);
/// A balancer forgets a quiet connection without a word, so each is used at least this often.
pub(in crate::store) const HEARTBEAT: Duration = Duration::from_secs(5);
/// A connection that has been quiet for longer, as in a paused process, is not used again.
pub(in crate::store) const LONGEST_QUIET: Duration = Duration::from_secs(12);

const SECOND_TRY_AFTER: Duration = Duration::from_secs(2);
const SECOND_TRY_LIMIT: Duration = Duration::from_secs(4);

/// Gives `open` all of [`CONNECT_LIMIT`]. An outage may have swallowed that try for good, so while
/// it is silent, one shorter try after another runs beside it. The first to end decides.
pub(in crate::store) async fn connect_patiently<T, F>(open: impl Fn() -> F) -> Result<T, StoreError>
where
    F: Future<Output = Result<T, StoreError>>,
{
    let first_try = timeout(CONNECT_LIMIT, open());
    let second_tries = async move {
        sleep(SECOND_TRY_AFTER).await;
        loop {
            if let Ok(outcome) = timeout(SECOND_TRY_LIMIT, open()).await {
                return outcome;
            }
        }
    };
    tokio::select! {
        biased;
        outcome = first_try => outcome.unwrap_or_else(|_| {
            Err(StoreError::transient(format!("no server answered within {CONNECT_LIMIT:?}")))
        }),
        outcome = second_tries => outcome,
    }
}

type Attempt<T> = Shared<BoxFuture<'static, Result<Arc<T>, StoreError>>>;

/// One shared connection, made on first use and made again when it is of no more use.
pub(in crate::store) struct Link<T>(Mutex<Option<Attempt<T>>>);

impl<T: Send + Sync + 'static> Link<T> {
    pub fn new() -> Self {
        Self(Mutex::new(None))
    }

    /// The connection that was made last, usable or not, unless another is being made.
    pub fn current(&self) -> Option<Arc<T>> {
        outcome(self.0.lock().as_ref()?)?.ok()
    }

    /// The connection if it is `usable`, or else the one that `open` makes from `target`.
    ///
    /// Callers share one attempt, which goes on in a task if they stop waiting.
    pub async fn get<C, F>(
        &self,
        usable: impl FnOnce(&T) -> bool,
        target: &C,
        open: impl Fn(C) -> F + Send + 'static,
    ) -> Result<Arc<T>, StoreError>
    where
        C: Clone + Send + 'static,
        F: Future<Output = Result<Arc<T>, StoreError>> + Send + 'static,
    {
        let attempt = {
            let mut current = self.0.lock();
            match current.as_ref().and_then(outcome) {
                Some(Ok(connection)) if usable(&connection) => return Ok(connection),
                Some(_) => *current = None,
                None => {}
            }
            current.get_or_insert_with(|| start(target.clone(), open)).clone()
        };
        attempt.await
    }
}

fn outcome<T>(attempt: &Attempt<T>) -> Option<Result<Arc<T>, StoreError>> {
    attempt.peek().cloned().or_else(|| attempt.clone().now_or_never())
}

fn start<T, C, F>(target: C, open: impl Fn(C) -> F + Send + 'static) -> Attempt<T>
where
    T: Send + Sync + 'static,
    C: Clone + Send + 'static,
    F: Future<Output = Result<Arc<T>, StoreError>> + Send + 'static,
{
    // Only the task's handle is shared: a timer panics if it is polled after its runtime has ended.
    let task = tokio::spawn(connect_patiently(move || open(target.clone())));
    let cut_short = |error| StoreError::transient("connecting was cut short").with_source(error);
    task.map(move |outcome| outcome.map_err(cut_short)?).boxed().shared()
}

#[cfg(test)]
mod tests {
    use tokio::time::Instant;

    use super::*;

    /// Calls as a locker does, for 2 s at a time, and returns the seconds until it is connected.
    async fn seconds_to_connect(delay_of_try_begun_at: fn(Duration) -> Duration) -> u64 {
        let (link, start) = (Link::new(), Instant::now());
        let open = move |()| async move {
            sleep(delay_of_try_begun_at(start.elapsed())).await;
            Ok(Arc::new(()))
        };
        while timeout(Duration::from_secs(2), link.get(|()| true, &(), open)).await.is_err() {}
        assert!(link.current().is_some());
        start.elapsed().as_secs()
    }

    #[tokio::test(start_paused = true)]
    async fn a_slow_attempt_outlives_its_callers() {
        assert_eq!(seconds_to_connect(|_| Duration::from_secs(25)).await, 25);
    }

    #[tokio::test(start_paused = true)]
    async fn a_swallowed_attempt_does_not_prolong_an_outage() {
        let down_for_9_s =
            |at: Duration| Duration::from_secs(if at.as_secs() < 9 { 99 } else { 0 });
        assert_eq!(seconds_to_connect(down_for_9_s).await, 10);
    }
}
