//! One call of the user's function, and its outcome for each caller.

use std::{iter::zip, panic::AssertUnwindSafe, sync::Arc};

use futures_util::{FutureExt, future::BoxFuture};
use tokio::sync::oneshot;

use super::{Batch, BatchError};
use crate::locker::{Guard, Hold};

/// The user's function, with its type erased.
pub(super) type Function<Id, T, R, E> =
    dyn Fn(Hold, Id, Batch<T>) -> BoxFuture<'static, Result<Batch<R>, E>> + Send + Sync;

/// An item, and the way back to its caller.
pub(super) struct Entry<T, R, E> {
    pub item: T,
    pub reply: oneshot::Sender<Result<R, BatchError<E>>>,
}

/// Gives a result for each item, once the key has been released.
pub(super) async fn call<Id, T, R: 'static, E: 'static>(
    function: &Function<Id, T, R, E>,
    guard: Guard,
    id: Id,
    items: Vec<T>,
) -> Result<Vec<R>, BatchError<E>> {
    let batch = Batch::new(items);
    let origin = batch.origin();
    let run = guard.run(|hold| function(hold, id, batch)).map(|returned| {
        let results = returned.map_err(|_| BatchError::Lost)?;
        let results = results.map_err(|error| BatchError::Failed(Arc::new(error)))?;
        assert!(results.origin() == origin, "a function must return the batch that it was given");
        Ok(results.into_values())
    });
    AssertUnwindSafe(run).catch_unwind().await.unwrap_or(Err(BatchError::Panicked))
}

/// Makes the release final before it answers. Otherwise the first caller to come back would be
/// handed the key for a batch of one, while full batches wait in other instances.
pub(super) async fn serve<Id, T, R: 'static, E: 'static>(
    function: Arc<Function<Id, T, R, E>>,
    guard: Guard,
    id: Id,
    entries: Vec<Entry<T, R, E>>,
) {
    let (items, replies): (Vec<_>, Vec<_>) =
        entries.into_iter().map(|Entry { item, reply }| (item, reply)).unzip();
    let hold = guard.hold();
    let outcome = call(&*function, guard, id, items).await;
    hold.locker().engine().change(|table| table.forbid_resuming(hold.held_keys()[0].name()));
    match outcome {
        Ok(results) => zip(replies, results).for_each(|(to, result)| _ = to.send(Ok(result))),
        Err(error) => replies.into_iter().for_each(|to| _ = to.send(Err(error.clone()))),
    }
}
