use std::{
    fmt,
    pin::Pin,
    task::{Context, Poll},
};

use futures_util::{FutureExt, future::BoxFuture};
use tower::Service;

use crate::{
    Acquire, Error, Hold, Run,
    locker::run::{Ending, Work},
};

type Outcome<S, Request> =
    Result<<S as Service<Request>>::Response, <S as Service<Request>>::Error>;

/// The response of a [`LockBy`](super::LockBy) around the service `S`.
///
/// # Cancel safety
///
/// As for [`Acquire::run`].
#[must_use = "futures do nothing unless they are polled"]
pub struct LockByFuture<S, Request>
where
    S: Service<Request, Response: 'static, Error: 'static>,
{
    run: Run<Call<S, Request>, Outcome<S, Request>>,
}

struct Call<S, Request> {
    inner: S,
    request: Request,
}

impl<S, Request> Work for Call<S, Request>
where
    S: Service<Request, Response: 'static, Error: 'static, Future: Send + 'static>,
{
    type Output = Outcome<S, Request>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Self::Output>> {
        self.inner.poll_ready(cx).map_err(Err)
    }

    fn start(mut self, _: &Hold) -> BoxFuture<'static, Self::Output> {
        Box::pin(self.inner.call(self.request))
    }
}

impl<S: Service<Request>, Request> LockByFuture<S, Request> {
    pub(super) fn new(acquire: Acquire, ending: Ending, inner: S, request: Request) -> Self {
        Self { run: Run::new(acquire, Call { inner, request }).ending(ending) }
    }
}

impl<S, Request> Future for LockByFuture<S, Request>
where
    S: Service<Request, Error: From<Error>, Future: Send + 'static>,
{
    type Output = Outcome<S, Request>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        self.run.poll_unpin(cx).map(|outcome| outcome?)
    }
}

impl<S: Service<Request>, Request> fmt::Debug for LockByFuture<S, Request> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("LockByFuture").field(&self.run).finish()
    }
}
