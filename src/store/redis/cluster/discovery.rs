//! Learns which primary serves which slots, through the redis crate's cluster client.

use std::time::Duration;

use redis::{
    ConnectionInfo,
    cluster::{ClusterClientBuilder, NodeAddress},
    cluster_read_routing::{
        ClusterTopology, ReadCandidates, ReadRoutingStrategy, ReadRoutingStrategyFactory,
    },
};
use tokio::{sync::mpsc, time::timeout};

use crate::store::{
    StoreError,
    redis::{error, url::RedisUrl},
};

const TIME_LIMIT: Duration = Duration::from_millis(1200);

/// The client shows its view of the cluster only to a strategy for reads, of which it sends none.
#[derive(Clone)]
struct Observer(mpsc::UnboundedSender<ClusterTopology>);

impl ReadRoutingStrategyFactory for Observer {
    fn create_strategy(&self) -> Box<dyn ReadRoutingStrategy> {
        Box::new(self.clone())
    }
}

impl ReadRoutingStrategy for Observer {
    fn on_topology_changed(&self, topology: ClusterTopology) {
        let _ = self.0.send(topology);
    }

    fn route_read<'a>(&self, candidates: &ReadCandidates<'a>) -> &'a NodeAddress {
        match candidates {
            ReadCandidates::AnyNode(nodes) => nodes.primary(),
            ReadCandidates::ReplicasOnly(nodes) => nodes.replicas().first(),
        }
    }
}

/// Asks one server. Returns as soon as it has answered, before the client goes on to connect to
/// every node, of which some may be down.
pub(super) async fn discover(
    url: &RedisUrl,
    server: ConnectionInfo,
) -> Result<ClusterTopology, StoreError> {
    let failure = format!("cannot read the Redis cluster's slots at {}", server.addr());
    let (sender, mut topologies) = mpsc::unbounded_channel();
    let builder = ClusterClientBuilder::new([server]).read_routing_strategy(Observer(sender));
    let builder = match &url.tls {
        #[cfg(feature = "redis-tls")]
        Some(tls) => builder.certs(tls.certificates.clone()),
        _ => builder,
    };
    let client = builder.build().map_err(|cause| error::because(&failure, cause))?;
    let first_topology = async {
        tokio::select! {
            Some(topology) = topologies.recv() => Ok(topology),
            Err(cause) = client.get_async_connection() => Err(error::because(&failure, cause)),
            else => Err(error::malformed()),
        }
    };
    let topology = timeout(TIME_LIMIT, first_topology).await;
    topology.unwrap_or_else(|_| Err(StoreError::transient(format!("{failure}: no answer"))))
}
