//! The thinnest layer that locks: no parsing, no watchdog, no clean-up for dropped requests.

use std::{
    collections::HashMap,
    convert::Infallible,
    sync::Arc,
    task::{Context, Poll},
};

use async_trait::async_trait;
use axum::{body::Body, response::IntoResponse};
use futures_util::{
    FutureExt,
    future::{BoxFuture, OptionFuture},
};
use http::{Method, Request, Response, StatusCode};
use tokio::sync::Mutex;
use tower::{BoxError, Layer, Service};
use tower_lock::Locker;

use crate::run::{contender::RESOURCE, request::id_list};

/// Releases the lock when it is awaited.
pub type Release = BoxFuture<'static, Result<(), BoxError>>;

#[async_trait]
pub trait Locks: Send + Sync + 'static {
    /// Waits for the lock. A set's ids have commas between them.
    async fn lock(&self, id: &str, shared: bool) -> Result<Release, BoxError>;
}

#[derive(Clone)]
pub struct PeerLayer {
    locks: Arc<dyn Locks>,
    spawns_release: bool,
    local: Option<Arc<LocalMutexes>>,
}

/// A mutex for each key, in one instance. Only for keys that recur, since none is ever removed.
type LocalMutexes = parking_lot::Mutex<HashMap<String, Arc<Mutex<()>>>>;

impl PeerLayer {
    pub fn new(locks: impl Locks) -> Self {
        Self { locks: Arc::new(locks), spawns_release: false, local: None }
    }

    pub fn spawning_release(self, spawns_release: bool) -> Self {
        Self { spawns_release, ..self }
    }

    /// Lets only one request for each key at a time ask the store.
    pub fn behind_mutex(self, has_mutex: bool) -> Self {
        Self { local: has_mutex.then(Arc::default), ..self }
    }
}

impl<S> Layer<S> for PeerLayer {
    type Service = PeerService<S>;

    fn layer(&self, inner: S) -> PeerService<S> {
        PeerService { inner, layer: self.clone() }
    }
}

/// Only for inner services that are always ready.
#[derive(Clone)]
pub struct PeerService<S> {
    inner: S,
    layer: PeerLayer,
}

impl<S> Service<Request<Body>> for PeerService<S>
where
    S: Service<Request<Body>, Response = Response<Body>, Error = Infallible, Future: Send>,
    S: Clone + Send + 'static,
{
    type Response = Response<Body>;
    type Error = Infallible;
    type Future = BoxFuture<'static, Result<Response<Body>, Infallible>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Request<Body>) -> Self::Future {
        let Self { mut inner, layer } = self.clone();
        Box::pin(async move {
            let (id, shared) = (id_list(request.uri().path()), request.method() == Method::GET);
            let mutex = layer.local.map(|all| all.lock().entry(id.to_owned()).or_default().clone());
            let _local = OptionFuture::from(mutex.map(Mutex::lock_owned)).await;
            let Ok(mut release) = layer.locks.lock(id, shared).await else {
                return Ok(StatusCode::SERVICE_UNAVAILABLE.into_response());
            };
            let response = inner.call(request).await;
            if layer.spawns_release {
                // Started here. If the next try overtook it, that would sleep for a whole interval.
                if (&mut release).now_or_never().is_none() {
                    tokio::spawn(release);
                }
            } else if release.await.is_err() {
                return Ok(StatusCode::INTERNAL_SERVER_ERROR.into_response());
            }
            response
        })
    }
}

#[async_trait]
impl Locks for Locker {
    async fn lock(&self, id: &str, _shared: bool) -> Result<Release, BoxError> {
        Ok(by_dropping(Locker::lock(self, (RESOURCE, id)).await?))
    }
}

pub fn by_dropping(guard: impl Send + 'static) -> Release {
    Box::pin(async move {
        drop(guard);
        Ok(())
    })
}
