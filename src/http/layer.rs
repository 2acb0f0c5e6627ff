use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use http::{Method, Response};
use tower::{BoxError, Layer};

use super::{Body, LockService, Refusal, config::Config, key::Extractor};
use crate::{Key, Lease, Locker, Mode, Wait};

/// Holds a lock on the resource that a request names, for as long as its handler runs.
///
/// Two routes share a lock exactly when they name the same resource and id. The [`key`] module says
/// where in the request the id is. The handler finds its [`Hold`] among the request's extensions,
/// or takes it as an argument in axum.
///
/// ```
/// # #[cfg(not(feature = "axum"))] fn main() {}
/// # #[cfg(feature = "axum")]
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() {
/// use axum::{Router, body::Body, http::Request, routing::post};
/// use tower::ServiceExt;
/// use tower_lock::{Hold, LockLayer, Locker, key};
///
/// async fn pay(hold: Hold) -> String {
///     format!("alone with {}, under fence {}", hold.key(), hold.fence())
/// }
///
/// let locker = Locker::memory();
/// let lock = LockLayer::new(&locker, "order", key::path::<u64>("id"));
/// let app = Router::new().route("/orders/{id}/pay", post(pay).route_layer(lock));
///
/// let request = || Request::post("/orders/7/pay").body(Body::empty()).unwrap();
/// assert_eq!(app.clone().oneshot(request()).await.unwrap().status(), 200);
///
/// locker.shutdown().await;
/// assert_eq!(app.oneshot(request()).await.unwrap().status(), 503);
/// # }
/// ```
///
/// # What happens to a request
///
/// 1. Its id is read and its body is received. A slow client holds no key.
/// 2. It waits for the lock. If it cannot have it, the answer is a [`Refusal`] and the handler does
///    not run. The inner service's error type is unchanged.
/// 3. The handler runs while the lease is renewed. If the lock is lost, the handler is not polled
///    again, and the answer is a 500 that says that the outcome is unknown.
/// 4. The lock is released when the handler returns, fails or panics. A response body that is still
///    being produced keeps it until the body ends. A client that hangs up cuts neither short,
///    unless the body goes on for another 2 MiB.
///
/// # Order among layers
///
/// From the outside in: tracing, CORS, compression, authentication, this layer, a timeout for the
/// handler, a concurrency limit. In axum, mount it with `route_layer` on the method router, where
/// it sees the path's parameters and no request that would get a 404 or 405.
///
/// Lock layers nest. They belong to one request, so an inner one re-enters a key that an outer one
/// holds, and the handler gets the innermost one's `Hold`.
///
/// # Panics
///
/// [`new`](Self::new) and the setters panic on a setting that can never work, such as a resource
/// name with a colon, zero permits, or strict order on a store that keeps no queue.
///
/// [`key`]: crate::key
/// [`Hold`]: crate::Hold
#[derive(Clone, Debug)]
#[must_use]
pub struct LockLayer {
    config: Arc<Config>,
}

impl LockLayer {
    /// Locks `resource` by the id that `id` finds in each request, exclusively, with the locker's
    /// wait and lease.
    #[track_caller]
    pub fn new(locker: &Locker, resource: &'static str, id: Extractor) -> Self {
        Self { config: Arc::new(Config::new(locker)) }.also(resource, id)
    }

    /// Locks a second resource together with the first: all the keys or none, with no deadlock
    /// between requests that name them in another order.
    ///
    /// ```
    /// # use tower_lock::{LockLayer, Locker, key};
    /// # #[tokio::main(flavor = "current_thread")] async fn main() {
    /// # let locker = Locker::memory();
    /// let checkout = LockLayer::new(&locker, "product", key::json_each::<u64>("products"))
    ///     .also("coupon", key::json::<String>("coupon").optional());
    /// # }
    /// ```
    #[track_caller]
    pub fn also(self, resource: &'static str, id: Extractor) -> Self {
        if let Err(error) = Key::new(resource, "id").validate() {
            panic!("LockLayer: {error}");
        }
        self.with(|config| config.resources.push((resource, id)))
    }

    /// How long a request waits for a taken key before its 409. Default: the locker's, 5 s.
    ///
    /// With [`Wait::NEVER`] the layer [confirms each release](Self::confirm_release), so that a
    /// client's finished request never gets its next one refused.
    #[track_caller]
    pub fn wait(self, wait: impl Into<Wait>) -> Self {
        self.with(|config| config.options.wait = wait.into())
    }

    /// How long the lock outlasts a dead instance. Default: the locker's, 10 s and renewed.
    #[track_caller]
    pub fn lease(self, lease: impl Into<Lease>) -> Self {
        self.with(|config| config.options.lease = lease.into())
    }

    /// Takes the key as a reader: beside other readers, and never a writer. Default: exclusive.
    #[track_caller]
    pub fn shared(self) -> Self {
        self.with(|config| config.options.mode = Mode::Shared)
    }

    /// Lets in up to `permits` requests per key at once, across instances. Default: exclusive.
    #[track_caller]
    pub fn permits(self, permits: u32) -> Self {
        self.with(|config| config.options.mode = Mode::Permits(permits))
    }

    /// Takes the key as a reader for GET and HEAD. Default: every method takes it alike.
    pub fn shared_reads(self) -> Self {
        self.with(|config| config.shared_reads = true)
    }

    /// Serves requests in their order of arrival across all instances, at the cost of a round trip
    /// for each. Default: in order within an instance, and instances take turns.
    #[track_caller]
    pub fn strict_order(self) -> Self {
        self.with(|config| config.options.strict_order = true)
    }

    /// Lets the safe methods, such as GET, HEAD and OPTIONS, through unlocked. Default: every
    /// method locks.
    pub fn only_writes(self) -> Self {
        self.only_methods(|method| !method.is_safe())
    }

    /// Locks only the methods for which `locks` is true, and lets the others through. Default:
    /// every method locks, so a CORS layer goes outside this one to answer preflights.
    pub fn only_methods(self, locks: fn(&Method) -> bool) -> Self {
        self.with(|config| config.locks_method = Some(locks))
    }

    /// Cancels the handler and releases at once when the request is dropped, as it is when the
    /// client disconnects. Default: a started handler, and the body that it streams, run to their
    /// end or to [`Lease::max_hold`].
    ///
    /// Cancelling does not recall a write that the handler has already sent to a database, which
    /// can then land inside the next request's hold. Use this for handlers that only read, or whose
    /// writes check the fence. Among nested lock layers the outermost decides.
    pub fn cancel_on_drop(self) -> Self {
        self.with(|config| config.ending.cancels_on_drop = true)
    }

    /// Ends each response only when the store has confirmed the release, or failed to, for a host
    /// that freezes or stops the process right after an answer. That adds a round trip unless
    /// the key passes to a waiter here. Default: only a layer that does not wait does so.
    pub fn confirm_release(self) -> Self {
        self.with(|config| config.ending.confirms_release = true)
    }

    /// Releases when the handler returns, whatever its body has yet to produce. Default: a
    /// streaming body keeps the lock.
    pub fn release_at_head(self) -> Self {
        self.with(|config| config.release_at_head = true)
    }

    /// How much of a request's body is received before the lock is taken. The rest streams under
    /// the lock, or is a 413 if the id is in the body. Zero reads nothing ahead, for a handler that
    /// answers while the client still sends. Default: 2 MiB.
    ///
    /// Over HTTP/2 a request that waits goes on receiving past this limit, within
    /// [`max_buffered`](Self::max_buffered), or it would block the others on its connection.
    pub fn body_limit(self, bytes: usize) -> Self {
        self.with(|config| config.read_ahead.limit = bytes)
    }

    /// How long that part of the body may take to arrive before a 408. Default: 20 s.
    #[track_caller]
    pub fn body_timeout(self, timeout: Duration) -> Self {
        assert!(!timeout.is_zero(), "LockLayer: `body_timeout` must be more than zero");
        self.with(|config| config.read_ahead.timeout = timeout)
    }

    /// How many bytes of request bodies this layer and its clones keep at once before a 503. One
    /// body of the [limit](Self::body_limit) always fits. Default: 128 MiB.
    pub fn max_buffered(self, bytes: usize) -> Self {
        self.with(|config| config.read_ahead.max_buffered = bytes)
    }

    /// Gives each key its whole name in the store, from its resource and id, to share locks with a
    /// program that names them otherwise. Default: the locker's prefix, then `resource:id`.
    ///
    /// ```
    /// # use tower_lock::{LockLayer, Locker, key};
    /// # #[tokio::main(flavor = "current_thread")] async fn main() {
    /// # let locker = Locker::memory();
    /// let layer = LockLayer::new(&locker, "order", key::query::<u64>("id"))
    ///     .exact_name(|_resource, id| format!("ORDER_LOCK_{id}"));
    /// # }
    /// ```
    pub fn exact_name(self, name: impl Fn(&str, &str) -> String + Send + Sync + 'static) -> Self {
        self.with(|config| config.exact_name = Some(Arc::new(name)))
    }

    /// Writes the response for every refusal of this layer. Default: [`Refusal::to_response`], or
    /// the format of a [`RefusalLayer`](super::RefusalLayer) outside.
    ///
    /// ```
    /// # use tower_lock::{Cause, LockLayer, Locker, key};
    /// # #[tokio::main(flavor = "current_thread")] async fn main() {
    /// # let locker = Locker::memory();
    /// let layer = LockLayer::new(&locker, "order", key::query::<u64>("id")).on_refusal(|refusal| {
    ///     match refusal.cause() {
    ///         Cause::Busy => refusal.with_status(http::StatusCode::LOCKED).to_response(),
    ///         _ => refusal.to_response(),
    ///     }
    /// });
    /// # }
    /// ```
    pub fn on_refusal<F, B>(self, respond: F) -> Self
    where
        F: Fn(Refusal) -> Response<B> + Send + Sync + 'static,
        B: http_body::Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static,
    {
        let erased = move |refusal: &Refusal| respond(refusal.clone()).map(Body::new);
        self.with(|config| config.on_refusal = Some(Arc::new(erased)))
    }

    #[track_caller]
    fn with(mut self, change: impl FnOnce(&mut Config)) -> Self {
        change(Arc::make_mut(&mut self.config));
        if let Err(error) = self.config.locker.validate(&self.config.options) {
            panic!("LockLayer: {error}");
        }
        self
    }
}

impl<S> Layer<S> for LockLayer {
    type Service = LockService<S>;

    fn layer(&self, inner: S) -> LockService<S> {
        LockService::new(inner, self.config.clone())
    }
}
