use std::sync::Arc;

use crate::locker::Error;

/// Why an item that was submitted to a [`Batched`](crate::Batched) has no result.
///
/// It converts to a [`Refusal`](crate::Refusal), so a handler can return it with `?`.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum BatchError<E> {
    /// The function never saw the item, and never will. It is safe to submit again.
    #[error("the item was not run")]
    NotRun(#[source] Error),
    /// The function returned this error, which all the callers of its batch share.
    #[error("the item's batch failed: {0}")]
    Failed(Arc<E>),
    /// The lock was lost before the function returned. The outcome is unknown.
    #[error("the lock was lost during the item's batch, so its outcome is unknown")]
    Lost,
    /// The function panicked. The outcome is unknown.
    #[error("the item's batch panicked, so its outcome is unknown")]
    Panicked,
}

impl<E> BatchError<E> {
    /// Whether the function was cut short, so that its writes may or may not have happened.
    pub fn is_outcome_unknown(&self) -> bool {
        matches!(self, Self::Lost | Self::Panicked)
    }
}

impl<E> Clone for BatchError<E> {
    fn clone(&self) -> Self {
        match self {
            Self::NotRun(error) => Self::NotRun(error.clone()),
            Self::Failed(error) => Self::Failed(error.clone()),
            Self::Lost => Self::Lost,
            Self::Panicked => Self::Panicked,
        }
    }
}
