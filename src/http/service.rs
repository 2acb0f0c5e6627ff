use std::{
    sync::Arc,
    task::{Context, Poll},
};

use bytes::Bytes;
use http::{Request, Response};
use tower::{BoxError, Service};

use super::{Body, ResponseFuture, config::Config};
use crate::service::inner_accessors;

/// Calls the inner service while holding the request's lock. Made by [`LockLayer`].
///
/// It is always ready. A clone of the inner service is driven to readiness once the lock is held,
/// so a request that waits for a key reserves nothing of it.
///
/// [`LockLayer`]: super::LockLayer
#[derive(Clone, Debug)]
pub struct LockService<S> {
    inner: S,
    config: Arc<Config>,
}

impl<S> LockService<S> {
    pub(super) fn new(inner: S, config: Arc<Config>) -> Self {
        Self { inner, config }
    }

    inner_accessors!();
}

impl<S, ReqBody, ResBody> Service<Request<ReqBody>> for LockService<S>
where
    S: Service<Request<ReqBody>, Response = Response<ResBody>> + Clone,
    S::Future: Send + 'static,
    S::Error: 'static,
    ReqBody: http_body::Body + 'static,
    ResBody: http_body::Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static,
{
    type Response = Response<Body>;
    type Error = S::Error;
    type Future = ResponseFuture<S, ReqBody>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Request<ReqBody>) -> Self::Future {
        ResponseFuture::new(self.config.clone(), self.inner.clone(), request)
    }
}
