//! One call of the user's function, and its outcome for each caller.

use std::{iter::zip, panic::AssertUnwindSafe, sync::Arc};

use futures_util::FutureExt;
use tokio::sync::oneshot;

use super::{Batch, BatchError};
use crate::locker::{Guard, Hold};

/// An item, and the way back to its caller.
pub(super) struct Entry<T, R, E> {
    pub item: T,
    pub reply: oneshot::Sender<Result<R, BatchError<E>>>,
}

/// Releases the key before it answers. Otherwise the first caller to come back would be handed the
/// key for a batch of one, while full batches wait in other instances.
pub(super) async fn serve<Id, T, R: 'static, E: 'static, Fut>(
    function: impl FnOnce(Hold, Id, Batch<T>) -> Fut,
    guard: Guard,
    id: Id,
    entries: Vec<Entry<T, R, E>>,
) where
    Fut: Future<Output = Result<Batch<R>, E>> + Send + 'static,
{
    let (items, replies): (Vec<_>, Vec<_>) =
        entries.into_iter().map(|Entry { item, reply }| (item, reply)).unzip();
    let batch = Batch::new(items);
    let origin = batch.origin();
    let shared = (replies.len() > 1).then(|| guard.hold());
    let run = guard.run(|hold| function(hold, id, batch)).map(|returned| {
        let results = returned.map_err(|_| BatchError::Lost)?;
        let results = results.map_err(|error| BatchError::Failed(Arc::new(error)))?;
        assert!(results.origin() == origin, "a function must return the batch that it was given");
        Ok(results.into_values())
    });
    let outcome = AssertUnwindSafe(run).catch_unwind().await;
    if let Some(hold) = shared {
        hold.locker().engine().change(|table| table.forbid_resuming(hold.held_keys()[0].name()));
    }
    match outcome.unwrap_or(Err(BatchError::Panicked)) {
        Ok(results) => zip(replies, results).for_each(|(to, result)| _ = to.send(Ok(result))),
        Err(error) => replies.into_iter().for_each(|to| _ = to.send(Err(error.clone()))),
    }
}
