//! What axum handlers see of the layer.

use std::convert::Infallible;

use axum::{
    extract::{FromRequestParts, OptionalFromRequestParts},
    response::{IntoResponse, Response},
};
use http::request::Parts;

use super::Refusal;
use crate::Hold;

/// The hold of the innermost [`LockLayer`](super::LockLayer) that locked the request. With none,
/// the answer is 500.
impl<S: Sync> FromRequestParts<S> for Hold {
    type Rejection = Refusal;

    async fn from_request_parts(head: &mut Parts, _: &S) -> Result<Self, Refusal> {
        head.extensions.get().cloned().ok_or_else(|| {
            Refusal::misconfigured(
                "the handler takes a `Hold`, but the request was not locked: add a `LockLayer` to \
                 the route, or take `Option<Hold>` if the layer lets some requests through",
            )
            .answering(head)
        })
    }
}

/// `None` for a request that no layer locked.
impl<S: Sync> OptionalFromRequestParts<S> for Hold {
    type Rejection = Infallible;

    async fn from_request_parts(head: &mut Parts, _: &S) -> Result<Option<Self>, Infallible> {
        Ok(head.extensions.get().cloned())
    }
}

impl IntoResponse for Refusal {
    fn into_response(self) -> Response {
        self.to_response().map(Into::into)
    }
}
