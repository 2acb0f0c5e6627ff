//! One request with the service that is to answer it: the work that the layer runs under its lock.

use std::task::{Context, Poll};

use bytes::Bytes;
use futures_util::{FutureExt, future::BoxFuture};
use http::{Method, Request, Response, StatusCode, request::Parts};
use tower::{BoxError, Service};

use super::{
    Body,
    config::Search,
    read_ahead::Intake,
    streaming::{self, Terms},
};
use crate::{
    Guard, Hold,
    locker::run::{Concluded, Work},
};

/// Kept in a box, so that its future has no room left over for it while the handler runs.
pub(super) struct Call<S, B> {
    pub inner: S,
    pub head: Parts,
    pub body: Intake<B>,
    pub search: Search,
    /// Absent if the lock ends at the response's head.
    pub streaming: Option<Terms>,
}

pub(super) struct Answer<E> {
    pub outcome: Result<Response<Body>, E>,
    streaming: Option<Terms>,
}

impl<S, B: http_body::Body + 'static> Call<S, B> {
    pub fn into_request(self) -> (S, Request<B>) {
        (self.inner, Request::from_parts(self.head, self.body.into_body()))
    }
}

impl<S, B, ResBody> Work for Box<Call<S, B>>
where
    S: Service<Request<B>, Response = Response<ResBody>, Error: 'static, Future: Send + 'static>,
    B: http_body::Body + 'static,
    ResBody: http_body::Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static,
{
    type Output = Answer<S::Error>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Self::Output>> {
        self.inner.poll_ready(cx).map_err(|error| Answer { outcome: Err(error), streaming: None })
    }

    fn start(mut self, hold: &Hold) -> BoxFuture<'static, Self::Output> {
        self.head.extensions.insert(hold.clone());
        let streaming = self.streaming.filter(|_| self.head.method != Method::HEAD);
        let (mut inner, request) = self.into_request();
        Box::pin(inner.call(request).map(move |outcome| {
            let outcome = outcome.map(|response| response.map(Body::new));
            Answer { outcome, streaming }
        }))
    }

    fn conclude(
        answer: Self::Output,
        guard: Guard,
        cx: &mut Context<'_>,
    ) -> Concluded<Self::Output> {
        match answer {
            Answer { outcome: Ok(mut response), streaming: Some(terms) }
                if !response.body().is_complete() && has_body(response.status()) =>
            {
                let guard = streaming::keep_locked(&mut response, guard, terms, cx)?;
                Ok((Answer { outcome: Ok(response), streaming: None }, guard))
            }
            answer => Ok((answer, Some(guard))),
        }
    }
}

/// If not, the server drops the body unread, perhaps after the client has its answer.
fn has_body(status: StatusCode) -> bool {
    let is_bodiless = matches!(status, StatusCode::NO_CONTENT | StatusCode::NOT_MODIFIED);
    !is_bodiless && !status.is_informational()
}
