//! The locks that are compared, each as a layer.

use std::{convert::Infallible, fmt};

use axum::{Router, body::Body, response::IntoResponse, routing::any_service};
use http::{Request, Response, StatusCode};
use serde::{Deserialize, Serialize};
use smallvec::SmallVec;
use tower::{Layer, Service, ServiceExt, service_fn, util::BoxCloneSyncService};
use tower_lock::{Batch, LockLayer, Locker, Refusal};

use super::{
    handler::Handler,
    load::{Kind, Load, Order},
    request::{ROUTE, Shape, id_list},
    stores::Urls,
};
use crate::{
    peers::{Peer, PeerLayer, floors},
    report::standings::Role,
};

pub const RESOURCE: &str = "item";

/// One instance, as its clients see it.
pub type Endpoint = BoxCloneSyncService<Request<Body>, StatusCode, Infallible>;

#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Serialize)]
pub enum Contender {
    Layer,
    /// The layer, with a Prometheus recorder installed.
    Metered,
    /// `Locker::lock`, in the layer that wraps the peers.
    Locker,
    /// `Locker::batched`.
    Batched,
    Peer(Peer),
    /// For a sale: `SELECT … FOR UPDATE`, over so many connections from each instance.
    RowLock {
        connections: usize,
    },
    /// For a sale with no pause: the conditional `UPDATE` and the insert, with no lock.
    OneStatement {
        connections: usize,
    },
    /// The example shop, which brings its own handler.
    Shop {
        batch: bool,
    },
    Mutex,
    RoundTrip,
    NoLock,
}

impl Contender {
    pub fn role(self) -> Role {
        match self {
            Self::Layer | Self::Batched | Self::Shop { batch: true } => Role::Ours,
            Self::Metered | Self::Locker | Self::Shop { batch: false } => Role::Context,
            Self::RowLock { .. } => Role::Recipe,
            Self::OneStatement { .. } => Role::Lockless,
            Self::Peer(peer) => peer.role(),
            Self::Mutex | Self::RoundTrip | Self::NoLock => Role::Floor,
        }
    }

    /// Whether it lets only one request at a time into the handler.
    pub fn excludes(self) -> bool {
        !matches!(self, Self::NoLock | Self::RowLock { .. } | Self::OneStatement { .. })
    }

    /// Connects one instance.
    pub async fn connect(self, load: &Load, urls: &Urls) -> Lock {
        let locker = async || Locker::connect(&urls.ours).await.expect("the locker connects");
        match self {
            Self::Layer | Self::Metered => Lock::ours(locker().await, load),
            Self::Locker => {
                let locker = locker().await;
                Lock::Peer(PeerLayer::new(locker.clone()), Some(locker))
            }
            Self::Peer(peer) => {
                Lock::Peer(peer.connect(load, urls).await.expect("the peer connects"), None)
            }
            Self::Mutex => Lock::Peer(floors::mutex(), None),
            Self::RoundTrip => {
                Lock::Peer(floors::round_trip(urls).await.expect("Redis answers"), None)
            }
            Self::Batched => Lock::Batched(locker().await),
            Self::NoLock | Self::RowLock { .. } | Self::OneStatement { .. } => Lock::None,
            Self::Shop { .. } => unreachable!("the shop runs as a program"),
        }
    }
}

impl fmt::Display for Contender {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Layer => "LockLayer",
            Self::Metered => "LockLayer, recorder on",
            Self::Locker => "Locker",
            Self::Peer(peer) => return peer.fmt(f),
            Self::Batched => "Batched",
            Self::RowLock { connections } => {
                return write!(f, "SELECT FOR UPDATE, pools of {connections}");
            }
            Self::OneStatement { connections } => {
                return write!(f, "conditional UPDATE, pools of {connections}");
            }
            Self::Shop { batch: true } => "shop --batch",
            Self::Shop { batch: false } => "shop",
            Self::Mutex => "floor: tokio Mutex",
            Self::RoundTrip => "floor: one round trip",
            Self::NoLock => "no lock",
        })
    }
}

/// One instance of a contender.
pub enum Lock {
    Ours(LockLayer, Locker),
    Batched(Locker),
    Peer(PeerLayer, Option<Locker>),
    None,
}

impl Lock {
    pub fn ours(locker: Locker, load: &Load) -> Self {
        let layer = LockLayer::new(&locker, RESOURCE, load.shape.extractor());
        let layer = load.wait.into_iter().fold(layer, LockLayer::wait);
        let layer = match load.kind {
            Kind::Exclusive | Kind::Reentrant | Kind::Set(_) => layer,
            Kind::Shared => layer.shared(),
            Kind::ReadWrite => layer.shared_reads(),
            Kind::Permits(permits) => layer.permits(permits),
            Kind::StrictOrder => layer.strict_order(),
        };
        Self::Ours(layer, locker)
    }

    pub fn locker(&self) -> Option<&Locker> {
        match self {
            Self::Ours(_, locker) | Self::Batched(locker) | Self::Peer(_, Some(locker)) => {
                Some(locker)
            }
            _ => None,
        }
    }

    pub fn endpoint(&self, load: &Load, handler: Handler) -> Endpoint {
        match self {
            _ if load.shape == Shape::Routed => erase(self.router(handler)),
            Self::Ours(layer, _) if load.kind == Kind::Reentrant => {
                erase(layer.layer(layer.layer(handler)))
            }
            Self::Ours(layer, _) => erase(layer.layer(handler)),
            Self::Peer(layer, _) => erase(layer.layer(handler)),
            Self::Batched(locker) => erase(batching(locker, handler)),
            Self::None => erase(handler),
        }
    }

    pub fn router(&self, handler: Handler) -> Router {
        let route = match self {
            Self::Ours(layer, _) => any_service(layer.layer(handler)),
            Self::Batched(locker) => any_service(batching(locker, handler)),
            Self::Peer(layer, _) => any_service(layer.layer(handler)),
            Self::None => any_service(handler),
        };
        Router::new().route(ROUTE, route)
    }
}

/// A route that submits its request, as thin as the peers' layer.
fn batching(
    locker: &Locker,
    handler: Handler,
) -> BoxCloneSyncService<Request<Body>, Response<Body>, Infallible> {
    let batched = locker.batched(RESOURCE, async move |hold, id: u64, items: Batch<()>| {
        let order = Order { ids: SmallVec::from([id]), shared: false };
        let status = handler.serve_batch(&hold, &order, items.len()).await;
        Ok::<_, Infallible>(items.map(|()| status))
    });
    BoxCloneSyncService::new(service_fn(move |request: Request<Body>| {
        let id = id_list(request.uri().path()).parse().expect("a batch has one key");
        let batched = batched.clone();
        async move { Ok(batched.submit(id, ()).await.map_err(Refusal::from).into_response()) }
    }))
}

pub fn erase<S, B>(service: S) -> Endpoint
where
    S: Service<Request<Body>, Response = Response<B>, Error = Infallible, Future: Send + 'static>,
    S: Clone + Send + Sync + 'static,
    B: 'static,
{
    Endpoint::new(service.map_response(|response: Response<B>| response.status()))
}
