//! The locks that are compared, each as a layer.

use std::{convert::Infallible, fmt};

use axum::{Router, body::Body, routing::any_service};
use http::{Request, Response, StatusCode};
use serde::{Deserialize, Serialize};
use tower::{Layer, Service, ServiceExt, util::BoxCloneSyncService};
use tower_lock::{LockLayer, Locker};

use super::{
    handler::Handler,
    load::{Kind, Load},
    request::{ROUTE, Shape},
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
    Peer(Peer),
    Mutex,
    RoundTrip,
    NoLock,
}

impl Contender {
    pub fn role(self) -> Role {
        match self {
            Self::Layer => Role::Ours,
            Self::Metered | Self::Locker => Role::Context,
            Self::Peer(peer) => peer.role(),
            Self::Mutex | Self::RoundTrip | Self::NoLock => Role::Floor,
        }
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
            Self::NoLock => Lock::None,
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
            Self::Mutex => "floor: tokio Mutex",
            Self::RoundTrip => "floor: one round trip",
            Self::NoLock => "no lock",
        })
    }
}

/// One instance of a contender.
pub enum Lock {
    Ours(LockLayer, Locker),
    Peer(PeerLayer, Option<Locker>),
    None,
}

impl Lock {
    pub fn ours(locker: Locker, load: &Load) -> Self {
        let layer = LockLayer::new(&locker, RESOURCE, load.shape.extractor());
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
            Self::Ours(_, locker) | Self::Peer(_, Some(locker)) => Some(locker),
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
            Self::None => erase(handler),
        }
    }

    pub fn router(&self, handler: Handler) -> Router {
        let router = Router::new().route(ROUTE, any_service(handler));
        match self {
            Self::Ours(layer, _) => router.route_layer(layer.clone()),
            Self::Peer(layer, _) => router.route_layer(layer.clone()),
            Self::None => router,
        }
    }
}

pub fn erase<S, B>(service: S) -> Endpoint
where
    S: Service<Request<Body>, Response = Response<B>, Error = Infallible, Future: Send + 'static>,
    S: Clone + Send + Sync + 'static,
    B: 'static,
{
    Endpoint::new(service.map_response(|response: Response<B>| response.status()))
}
