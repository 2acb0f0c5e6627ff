//! The lock as middleware for any Tower service. Like the HTTP layer, it knows no store.

mod future;

use std::{
    fmt,
    task::{Context, Poll},
};

use tower::{Layer, Service};

pub use self::future::LockByFuture;
use crate::{Acquire, Error, locker::run::Ending};

/// Holds a lock for each call to any Tower service, such as the consumer of a queue.
///
/// A closure looks at the request and asks for its lock, of any kind and with any wait. The call
/// then has the promises of [`Acquire::run`], and finds its hold in [`Hold::current`]. If the lock
/// is refused or lost, the [`Error`] is converted to the inner service's own error type.
///
/// ```
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> Result<(), tower::BoxError> {
/// use tower::{BoxError, ServiceBuilder, ServiceExt};
/// use tower_lock::{Hold, LockByLayer, Locker};
///
/// struct Refund {
///     order: u64,
/// }
///
/// let locker = Locker::memory();
/// let refunds = ServiceBuilder::new()
///     .layer(LockByLayer::new(move |refund: &Refund| locker.lock(("order", refund.order))))
///     .service_fn(async |_: Refund| Ok::<_, BoxError>(Hold::current().unwrap().key().clone()));
///
/// assert_eq!(refunds.oneshot(Refund { order: 7 }).await?.as_str(), "order:7");
/// # Ok(()) }
/// ```
///
/// [`Hold::current`]: crate::Hold::current
#[derive(Clone)]
#[must_use]
pub struct LockByLayer<F> {
    lock: F,
    ending: Ending,
}

impl<F> LockByLayer<F> {
    /// Runs each call under the lock that `lock` asks for.
    pub fn new<Request>(lock: F) -> Self
    where
        F: Fn(&Request) -> Acquire,
    {
        Self { lock, ending: Ending::default() }
    }

    /// As [`Run::confirm_release`](crate::Run::confirm_release), for each call.
    pub fn confirm_release(mut self) -> Self {
        self.ending.confirms_release = true;
        self
    }

    /// As [`Run::cancel_on_drop`](crate::Run::cancel_on_drop), for each call.
    pub fn cancel_on_drop(mut self) -> Self {
        self.ending.cancels_on_drop = true;
        self
    }
}

impl<S, F: Clone> Layer<S> for LockByLayer<F> {
    type Service = LockBy<S, F>;

    fn layer(&self, inner: S) -> LockBy<S, F> {
        LockBy { inner, layer: self.clone() }
    }
}

/// Calls the inner service while holding the request's lock. Made by [`LockByLayer`].
///
/// It is always ready. A clone of the inner service is driven to readiness once the lock is held,
/// so a limit that is meant to slow the caller down goes outside.
#[derive(Clone)]
pub struct LockBy<S, F> {
    inner: S,
    layer: LockByLayer<F>,
}

impl<S, F> LockBy<S, F> {
    inner_accessors!();
}

impl<S, F, Request> Service<Request> for LockBy<S, F>
where
    F: Fn(&Request) -> Acquire,
    S: Service<Request, Response: 'static, Error: From<Error> + 'static> + Clone,
    S::Future: Send + 'static,
{
    type Response = S::Response;
    type Error = S::Error;
    type Future = LockByFuture<S, Request>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Request) -> Self::Future {
        let acquire = (self.layer.lock)(&request);
        LockByFuture::new(acquire, self.layer.ending, self.inner.clone(), request)
    }
}

impl<F> fmt::Debug for LockByLayer<F> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("LockByLayer").finish_non_exhaustive()
    }
}

impl<S: fmt::Debug, F> fmt::Debug for LockBy<S, F> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("LockBy").field("inner", &self.inner).finish_non_exhaustive()
    }
}

/// The methods by which Tower's middleware gives access to its field `inner: S`.
macro_rules! inner_accessors {
    () => {
        /// The inner service.
        pub fn get_ref(&self) -> &S {
            &self.inner
        }

        /// The inner service, to change it.
        pub fn get_mut(&mut self) -> &mut S {
            &mut self.inner
        }

        /// The inner service, without this middleware.
        pub fn into_inner(self) -> S {
            self.inner
        }
    };
}
pub(crate) use inner_accessors;
