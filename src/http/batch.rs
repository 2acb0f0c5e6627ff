//! What a client is told when its item has no result.

use std::fmt::Display;

use super::{Cause, Refusal};
use crate::{BatchError, Error};

/// The function's own error is logged and not sent, since it may name servers or quote queries.
impl<E: Display> From<BatchError<E>> for Refusal {
    fn from(error: BatchError<E>) -> Self {
        match error {
            BatchError::NotRun(error) => error.into(),
            BatchError::Lost => Error::Lost.into(),
            BatchError::Failed(_) | BatchError::Panicked => {
                tracing::warn!("{error}");
                Self::new(
                    Cause::BatchFailed,
                    "the request's batch failed, so its outcome is unknown",
                )
            }
        }
    }
}
