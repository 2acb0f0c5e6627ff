//! Which primary a call goes to.

use std::sync::{Arc, atomic::Ordering::Relaxed};

use super::{
    cluster::Cluster,
    sentinel::Sentinels,
    server::{Context, Endpoint, FixedAddress, Kind, Node, RedisUrl, Session},
};
use crate::store::StoreError;

/// What a store was made from.
#[derive(Clone)]
pub(super) enum Source {
    Url(Box<RedisUrl>),
    Pool(Endpoint),
}

pub(super) enum Topology {
    /// One primary at a time: a pool's, or the one that sentinels name.
    Primary(Arc<Node>),
    Cluster(Cluster),
    /// A plain URL, which may turn out to lead to a node of a cluster.
    Either(Arc<Node>, Cluster),
}

pub(super) enum Route<'a> {
    Primary(&'a Arc<Node>),
    Cluster(&'a Cluster),
}

impl Topology {
    pub(super) fn new(source: &Source, context: &Arc<Context>) -> Self {
        let fixed = |endpoint| Node::new(FixedAddress(endpoint), context.clone());
        let url = match source {
            Source::Pool(pool) => return Self::Primary(fixed(pool.clone())),
            Source::Url(url) => url,
        };
        let cluster = || Cluster::new(url, context.clone());
        match url.kind {
            Kind::Sentinel => Self::Primary(Node::new(Sentinels::new(url), context.clone())),
            Kind::Cluster => Self::Cluster(cluster()),
            _ => Self::Either(fixed(url.dialer.at(url.addresses[0].clone())), cluster()),
        }
    }

    pub(super) async fn route(&self) -> Result<Route<'_>, StoreError> {
        if let (Self::Either(..), Route::Primary(node)) = (self, self.known_route())
            && let Err(error) = node.session().await
            && let Route::Primary(_) = self.known_route()
        {
            return Err(error);
        }
        Ok(self.known_route())
    }

    pub(super) async fn nodes(&self) -> Result<Vec<Arc<Node>>, StoreError> {
        match self.route().await? {
            Route::Primary(node) => Ok(vec![node.clone()]),
            Route::Cluster(cluster) => cluster.nodes().await,
        }
    }

    pub(super) fn known_nodes(&self) -> Vec<Arc<Node>> {
        match self.known_route() {
            Route::Primary(node) => vec![node.clone()],
            Route::Cluster(cluster) => cluster.known_nodes(),
        }
    }

    /// Any primary will do for a subscription, since a cluster passes messages on to all.
    pub(super) async fn any_session(&self) -> Result<Arc<Session>, StoreError> {
        let mut nodes = self.nodes().await?;
        fastrand::shuffle(&mut nodes);
        let sessions = nodes.iter().map(|node| Box::pin(node.session()));
        futures_util::future::select_ok(sessions).await.map(|(session, _)| session)
    }

    /// A call has failed, so a cluster may have changed.
    pub(super) fn doubt(&self) {
        if let Route::Cluster(cluster) = self.known_route() {
            cluster.doubt();
        }
    }

    fn known_route(&self) -> Route<'_> {
        match self {
            Self::Either(node, cluster) if node.context().is_cluster.load(Relaxed) => {
                Route::Cluster(cluster)
            }
            Self::Primary(node) | Self::Either(node, _) => Route::Primary(node),
            Self::Cluster(cluster) => Route::Cluster(cluster),
        }
    }
}
