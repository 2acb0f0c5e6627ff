use std::{fmt, sync::Arc};

use crate::locker::Error;

/// Why an item that was submitted to a [`Batched`](crate::Batched) has no result.
///
/// It converts to a [`Refusal`](crate::Refusal), so a handler can return it with `?`.
#[derive(Debug)]
#[non_exhaustive]
pub enum BatchError<E> {
    /// The function never saw the item, and never will. It is safe to submit again.
    NotRun(Error),
    /// The function returned this error, which all the callers of its batch share.
    Failed(Arc<E>),
    /// The lock was lost before the function returned. The outcome is unknown.
    Lost,
    /// The function panicked. The outcome is unknown.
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

impl<E: fmt::Display> fmt::Display for BatchError<E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::NotRun(error) => write!(f, "the item was not run: {error}"),
            Self::Failed(error) => write!(f, "the item's batch failed: {error}"),
            Self::Lost => f.write_str("the batch lost its lock, so the item's outcome is unknown"),
            Self::Panicked => f.write_str("the batch panicked, so the item's outcome is unknown"),
        }
    }
}

/// The function's error is no source, so that it may be a `BoxError`, which is not itself an error.
impl<E: fmt::Debug + fmt::Display> std::error::Error for BatchError<E> {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        match self {
            Self::NotRun(error) => error.source(),
            _ => None,
        }
    }
}
