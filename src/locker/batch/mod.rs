//! One hold that serves everyone who waits for it.
//!
//! Each item waits as an ordinary request for its key, so the wait, the limits, shutdown and the
//! order among other holders need no code here. The item whose request is granted takes along the
//! others that are [`waiting`], ends their requests, and starts the [`run`].

mod error;
mod items;
mod run;
mod waiting;

use std::{
    fmt::{self, Display},
    future::poll_fn,
    sync::Arc,
    task::{Context, Poll},
};

use futures_util::{
    FutureExt,
    future::{BoxFuture, Either, select},
};
use tokio::{runtime::Handle, sync::oneshot};
use tower::Service;

pub use self::{error::BatchError, items::Batch};
use self::{
    run::{Entry, Function},
    waiting::Waiting,
};
use super::{Guard, Hold, Key, Lease, Locker, Options, Wait};

const MAX_ITEMS: usize = 1000;

impl Locker {
    /// Makes a [`Batched`], which serves all the items that wait for a key with one call of
    /// `function`, under one exclusive hold of the key `(resource, id)`.
    ///
    /// The function is cloned for each batch, so an `async move` closure can own a pool.
    ///
    /// # Panics
    ///
    /// If `resource` is empty, too long or contains `:`.
    #[track_caller]
    pub fn batched<Id, T, R, E, F, Fut>(
        &self,
        resource: &'static str,
        function: F,
    ) -> Batched<Id, T, R, E>
    where
        F: FnOnce(Hold, Id, Batch<T>) -> Fut + Clone + Send + Sync + 'static,
        Fut: Future<Output = Result<Batch<R>, E>> + Send + 'static,
        Id: Display + Send + 'static,
        T: Send + 'static,
        R: Send + 'static,
        E: Send + Sync + 'static,
    {
        Key::new(resource, "id").validate().unwrap_or_else(|error| panic!("{error}"));
        let function = Arc::new(move |hold, id, batch| function.clone()(hold, id, batch).boxed());
        let shared = Shared { locker: self.clone(), resource, function, waiting: Waiting::new() };
        Batched { shared: Arc::new(shared), options: self.options(), max_items: MAX_ITEMS }
    }
}

/// Serves all the items that wait for a key in one hold. Made by [`Locker::batched`].
///
/// A lock serves one request for each hold, so 5 ms of work caps a key at 200 a second. A batch
/// does that work once for everyone who waits.
///
/// ```
/// # #[tokio::main]
/// # async fn main() -> Result<(), tower::BoxError> {
/// use tower_lock::{Batch, Hold, Locker};
///
/// # async fn read_stock(_: u64, _: i64) -> std::io::Result<u32> { Ok(1) }
/// # async fn write_sale(_: u64, _: i64, _: &[Option<String>]) -> std::io::Result<()> { Ok(()) }
/// let locker = Locker::connect("memory://").await?;
/// let sell = locker.batched("product", async |hold: Hold, id: u64, buyers: Batch<String>| {
///     let mut stock = read_stock(id, hold.fence()).await?;
///     let tickets = buyers.map(|buyer| {
///         stock = stock.checked_sub(1)?;
///         Some(format!("a ticket for {buyer}"))
///     });
///     write_sale(id, hold.fence(), &tickets).await?;
///     Ok::<_, std::io::Error>(tickets)
/// });
///
/// // In the handler:
/// let ticket = sell.submit(7, "Ada".to_owned()).await?;
/// assert_eq!(ticket.as_deref(), Some("a ticket for Ada"));
/// # Ok(()) }
/// ```
///
/// - There is no timer. A batch is whoever waits in this instance when the key is held, in order of
///   arrival. A lone item goes alone, at the cost of one ordinary lock.
/// - A batch is one exclusive hold with one fence. It takes turns with every other hold of its key,
///   so an item that is submitted under a layer which holds that key is refused.
/// - The function is cancelled if the lock is lost, as a handler is.
/// - Each item counts as a request in the limits on waiters, in metrics and in spans.
///
/// Make one and clone it: only clones share batches. It is also a [`Service`] of `(id, item)`,
/// which is always ready.
pub struct Batched<Id, T, R, E> {
    shared: Arc<Shared<Id, T, R, E>>,
    options: Options,
    max_items: usize,
}

struct Shared<Id, T, R, E> {
    locker: Locker,
    resource: &'static str,
    function: Arc<Function<Id, T, R, E>>,
    waiting: Waiting<Entry<T, R, E>>,
}

impl<Id, T, R, E> Batched<Id, T, R, E> {
    /// The most items in one batch. The rest keep their places. Default: 1,000.
    ///
    /// # Panics
    ///
    /// If `limit` is 0.
    #[must_use]
    #[track_caller]
    pub fn max_items(self, limit: usize) -> Self {
        assert!(limit > 0, "`max_items` must be at least 1");
        Self { max_items: limit, ..self }
    }

    /// How long an item waits for its batch to start. Default: the locker's, which is 5 s unless
    /// set.
    #[must_use]
    pub fn wait(mut self, wait: impl Into<Wait>) -> Self {
        self.options.wait = wait.into();
        self
    }

    /// How a batch keeps its key. Default: the locker's lease, which is 10 s and renewed unless set.
    ///
    /// # Panics
    ///
    /// If [`Locker::validate`] refuses the lease.
    #[must_use]
    #[track_caller]
    pub fn lease(mut self, lease: impl Into<Lease>) -> Self {
        self.options.lease = lease.into();
        self.shared.locker.validate(&self.options).unwrap_or_else(|error| panic!("{error}"));
        self
    }
}

impl<Id, T, R, E> Batched<Id, T, R, E>
where
    Id: Display + Send + 'static,
    T: Send + 'static,
    R: Send + 'static,
    E: Send + Sync + 'static,
{
    /// Puts `item` in the next batch of the key `id`, and gives its own result.
    ///
    /// # Errors
    ///
    /// [`BatchError::NotRun`] if the function never saw the item. The other errors reach every
    /// caller of one batch.
    ///
    /// # Cancel safety
    ///
    /// If the future is dropped before its batch starts, the item is left out. A batch that has
    /// started runs to its end.
    pub async fn submit(&self, id: Id, item: T) -> Result<R, BatchError<E>> {
        let Shared { locker, resource, waiting, .. } = &*self.shared;
        let key = Key::new(resource, &id);
        let mut locking = locker.lock(&key).options(self.options).into_future();
        if let Poll::Ready(guard) = poll_fn(|cx| Poll::Ready(locking.poll_unpin(cx))).await {
            return self.run_alone(guard.map_err(BatchError::NotRun)?, id, item).await;
        }
        let (reply, mut answer) = oneshot::channel();
        let place = waiting.join(key, locking, Entry { item, reply }, self.max_items);
        let (guard, mut entries) = match select(&mut answer, place).await {
            Either::Left((answer, place)) => {
                place.was_taken();
                return answer.unwrap_or(Err(BatchError::Lost));
            }
            Either::Right((granted, _)) => granted.map_err(BatchError::NotRun)?,
        };
        if entries.len() == 1 {
            // Or dropping the entry would wake this task for nothing, and with it another thread.
            drop(answer);
            return self.run_alone(guard, id, entries.remove(0).item).await;
        }
        self.run_together(guard, id, entries).await;
        // A batch that is dropped with its runtime answers nobody.
        answer.await.unwrap_or(Err(BatchError::Lost))
    }

    /// A lone item saves two wake-ups by staying on its task.
    async fn run_alone(&self, guard: Guard, id: Id, item: T) -> Result<R, BatchError<E>> {
        self.count_batch(1);
        let results = run::call(&*self.shared.function, guard, id, vec![item]).await;
        results.map(|mut results| results.remove(0))
    }

    /// On a task, since the others must not depend on how this caller is polled.
    async fn run_together(&self, guard: Guard, id: Id, entries: Vec<Entry<T, R, E>>) {
        self.count_batch(entries.len());
        let serving = run::serve(self.shared.function.clone(), guard, id, entries).boxed();
        match Handle::try_current() {
            Ok(runtime) => drop(runtime.spawn(serving)),
            Err(_) => serving.await,
        }
    }

    fn count_batch(&self, items: usize) {
        self.shared.locker.engine().telemetry.meters(self.shared.resource).batch_began(items);
    }
}

impl<Id, T, R, E> Service<(Id, T)> for Batched<Id, T, R, E>
where
    Id: Display + Send + 'static,
    T: Send + 'static,
    R: Send + 'static,
    E: Send + Sync + 'static,
{
    type Response = R;
    type Error = BatchError<E>;
    type Future = BoxFuture<'static, Result<R, BatchError<E>>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Self::Error>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, (id, item): (Id, T)) -> Self::Future {
        let batched = self.clone();
        Box::pin(async move { batched.submit(id, item).await })
    }
}

impl<Id, T, R, E> Clone for Batched<Id, T, R, E> {
    fn clone(&self) -> Self {
        Self { shared: self.shared.clone(), ..*self }
    }
}

impl<Id, T, R, E> fmt::Debug for Batched<Id, T, R, E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Batched")
            .field("resource", &self.shared.resource)
            .field("options", &self.options)
            .field("max_items", &self.max_items)
            .finish_non_exhaustive()
    }
}
