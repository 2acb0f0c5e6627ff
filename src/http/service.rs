use std::{
    future::poll_fn,
    sync::Arc,
    task::{Context, Poll},
};

use bytes::Bytes;
use futures_util::{FutureExt, TryFutureExt};
use http::{Method, Request, Response};
use tower::{BoxError, Service};

use super::{
    Body, ResponseFuture,
    config::Config,
    future::State,
    refusal::is_grpc,
    running::{Call, Handler, Outer, Running, is_abandoned},
};
use crate::{Error, Hold};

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
}

impl<S, ReqBody, ResBody> Service<Request<ReqBody>> for LockService<S>
where
    S: Service<Request<ReqBody>, Response = Response<ResBody>> + Clone + Send + 'static,
    S::Future: Send + 'static,
    S::Error: Send + 'static,
    ReqBody: http_body::Body + Send + 'static,
    ResBody: http_body::Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static,
{
    type Response = Response<Body>;
    type Error = S::Error;
    type Future = ResponseFuture<S::Error>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Request<ReqBody>) -> Self::Future {
        let (config, mut inner) = (self.config.clone(), self.inner.clone());
        let (mut head, mut body) = request.into_parts();
        // The block only borrows the request until its last step, so that it keeps a single copy.
        ResponseFuture::new(Box::pin(async move {
            let grpc = is_grpc(&head.headers);
            let mut locking = match config.prepare(&mut head, &mut body, grpc).await {
                Err(refusal) => return State::answer(Ok(config.refuse(refusal, grpc))),
                Ok(keys) if keys.is_empty() => {
                    return State::Answering(Box::pin(async move {
                        poll_fn(|cx| inner.poll_ready(cx)).await?;
                        erase(inner.call(Request::from_parts(head, body))).await
                    }));
                }
                Ok(keys) => config.acquire(keys, &head).into_future(),
            };
            let locked = poll_fn(|cx| match locking.poll_unpin(cx) {
                // To an outer layer this wait is part of the handler, so it was not dropped.
                Poll::Pending if is_abandoned() && head.extensions.get::<Hold>().is_some() => {
                    Poll::Ready(Err(Error::Busy))
                }
                locked => locked,
            });
            let mut guard = match locked.await {
                Ok(guard) => guard,
                Err(error) => return State::answer(Ok(config.refuse(error, grpc))),
            };
            let ready = poll_fn(|cx| match inner.poll_ready(cx) {
                Poll::Pending => guard.poll_lost(cx).map(|()| Ok(())),
                ready => ready,
            });
            match ready.await {
                Ok(()) => {}
                Err(error) if config.confirms_release() => {
                    return State::confirm(guard, Err(error));
                }
                Err(error) => return State::answer(Err(error)),
            }
            let hold = guard.hold();
            if !hold.is_held() {
                return State::answer(Ok(config.refuse(Error::Lost, grpc)));
            }
            let outer = head.extensions.insert::<Hold>(hold);
            let outer = outer.map(|outer| Outer::push(outer, &mut head.extensions));
            let call = Call { grpc, outer, head_only: head.method == Method::HEAD };
            let request = Request::from_parts(head, body);
            let handler = guard.span().in_scope(|| erase(inner.call(request)));
            State::Running(Running::new(handler, guard, config, call))
        }))
    }
}

fn erase<F, B, E>(future: F) -> Handler<E>
where
    F: Future<Output = Result<Response<B>, E>> + Send + 'static,
    B: http_body::Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static,
{
    Box::pin(future.map_ok(|response| response.map(Body::new)))
}
