use std::{sync::Arc, time::Duration};

use futures_util::{
    FutureExt,
    future::{BoxFuture, Shared},
};
use parking_lot::Mutex;
use tokio::time::timeout;

use crate::store::StoreError;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);

type Attempt<T> = Shared<BoxFuture<'static, Result<Arc<T>, StoreError>>>;

/// The one connection of a store, made on first use and made again when it is of no more use.
pub(in crate::store) struct Link<T>(Mutex<Option<Attempt<T>>>);

impl<T: Send + Sync + 'static> Link<T> {
    pub fn new() -> Self {
        Self(Mutex::new(None))
    }

    /// Callers share one attempt to connect, and it goes on if they stop waiting.
    pub async fn get<F>(
        &self,
        usable: impl FnOnce(&T) -> bool,
        connect: impl FnOnce() -> F,
    ) -> Result<Arc<T>, StoreError>
    where
        F: Future<Output = Result<Arc<T>, StoreError>> + Send + 'static,
    {
        let attempt = {
            let mut current = self.0.lock();
            current.take_if(|attempt| {
                let outcome = attempt.clone().now_or_never();
                outcome.is_some_and(|outcome| !outcome.as_deref().is_ok_and(usable))
            });
            current.get_or_insert_with(|| start(connect())).clone()
        };
        attempt.await
    }
}

fn start<T: Send + Sync + 'static>(
    connect: impl Future<Output = Result<Arc<T>, StoreError>> + Send + 'static,
) -> Attempt<T> {
    // Only the task's handle is shared: a timer panics if it is polled after its runtime has ended.
    let task = tokio::spawn(timeout(CONNECT_TIMEOUT, connect));
    let attempt = task.map(|outcome| match outcome {
        Ok(Ok(outcome)) => outcome,
        Ok(Err(_)) => Err(StoreError::transient("no server answered within 5 s of connecting")),
        Err(error) => Err(StoreError::transient("connecting was cut short").with_source(error)),
    });
    attempt.boxed().shared()
}
