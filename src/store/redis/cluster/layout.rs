//! The primaries of a cluster, and the slots of each.

use std::{
    collections::HashMap,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use futures_util::future::select_ok;
use parking_lot::Mutex;
use redis::{
    ConnectionAddr, ConnectionInfo,
    cluster::NodeAddress,
    cluster_read_routing::{ClusterTopology, Shard},
};
use tokio::{
    sync::Semaphore,
    time::{sleep, timeout},
};

use super::{discovery::discover, slots};
use crate::store::{
    StoreError,
    redis::{
        call::Slot,
        connection::Dialer,
        node::{Node, Source},
        policy::Policy,
        url::RedisUrl,
    },
};

/// Below the locker's usual limit, so that a silent shard does not fail the others' operations.
const SHARD_TIME_LIMIT: Duration = Duration::from_millis(1500);
/// How long one server has to describe the cluster before the next is asked as well.
const HEAD_START: Duration = Duration::from_millis(100);
const REFRESH_INTERVAL: Duration = Duration::from_millis(250);

pub(super) struct Primary {
    pub(super) address: NodeAddress,
    pub(super) node: Arc<Node>,
    silent: AtomicBool,
    trial: Semaphore,
}

impl Primary {
    /// Bounds the time of `work`. While the node is silent, only one caller at a time waits for it.
    pub(super) async fn within_limit<T>(
        &self,
        work: impl Future<Output = Result<T, StoreError>>,
    ) -> Result<T, StoreError> {
        let silence = || StoreError::transient(format!("Redis at {} is silent", self.address));
        let trial = self.silent.load(Relaxed).then(|| self.trial.try_acquire());
        let _permit = trial.transpose().map_err(|_| silence())?;
        let outcome = timeout(SHARD_TIME_LIMIT, work).await;
        self.silent.store(outcome.is_err(), Relaxed);
        outcome.map_err(|_| silence())?
    }
}

pub(super) struct Layout {
    url: RedisUrl,
    policy: Arc<Policy>,
    topology: Mutex<Option<Arc<ClusterTopology>>>,
    primaries: Mutex<HashMap<NodeAddress, Arc<Primary>>>,
    refreshing: Arc<tokio::sync::Mutex<()>>,
}

impl Layout {
    pub(super) fn new(url: RedisUrl, policy: Arc<Policy>) -> Arc<Self> {
        let (topology, primaries, refreshing) = Default::default();
        Arc::new(Self { url, policy, topology, primaries, refreshing })
    }

    /// The last known topology. Only the first call waits for one.
    pub(super) async fn topology(&self) -> Result<Arc<ClusterTopology>, StoreError> {
        if let Some(topology) = self.known() {
            return Ok(topology);
        }
        let _alone = self.refreshing.lock().await;
        match self.known() {
            Some(topology) => Ok(topology),
            None => self.refresh().await,
        }
    }

    pub(super) fn known(&self) -> Option<Arc<ClusterTopology>> {
        self.topology.lock().clone()
    }

    pub(super) fn owner(
        &self,
        topology: &ClusterTopology,
        slot: Slot,
    ) -> Result<Arc<Primary>, StoreError> {
        let unserved = || StoreError::transient(format!("no Redis serves slot {}", slot.number));
        self.primary_at(topology.shard_for_slot(slot.number).ok_or_else(unserved)?.primary())
    }

    pub(super) fn primary_at(&self, address: &NodeAddress) -> Result<Arc<Primary>, StoreError> {
        let mut primaries = self.primaries.lock();
        if let Some(primary) = primaries.get(address) {
            return Ok(primary.clone());
        }
        let dialer = Dialer::Client(self.url.client(&self.server_at(address))?.into());
        let primary = Arc::new(Primary {
            address: address.clone(),
            node: Node::new(Source::Fixed(dialer), self.policy.clone()),
            silent: false.into(),
            trial: Semaphore::new(1),
        });
        primaries.insert(address.clone(), primary.clone());
        Ok(primary)
    }

    /// Reads the topology again, in the background so that healthy shards do not wait for it.
    pub(super) fn doubt(self: &Arc<Self>) {
        if let Ok(alone) = self.refreshing.clone().try_lock_owned() {
            let layout = self.clone();
            tokio::spawn(async move {
                // Calls go on failing, and doubting, for as long as this does.
                let _ = layout.refresh().await;
                sleep(REFRESH_INTERVAL).await;
                drop(alone);
            });
        }
    }

    async fn refresh(&self) -> Result<Arc<ClusterTopology>, StoreError> {
        let known = self.known();
        let shards = known.iter().flat_map(|topology| topology.shards());
        let nodes = shards.flat_map(|shard| shard.replicas().iter().chain([shard.primary()]));
        let mut servers: Vec<_> = nodes.map(|address| self.server_at(address)).collect();
        servers.extend(self.url.servers.iter().cloned());
        // A node that is cut off keeps an old view, so it must not be the first every time.
        fastrand::shuffle(&mut servers);
        let attempts = servers.into_iter().zip(0..).map(|(server, place)| {
            Box::pin(async move {
                sleep(HEAD_START * place).await;
                discover(&self.url, server).await
            })
        });
        let topology = Arc::new(select_ok(attempts).await?.0);
        if topology.shards().next().is_none() {
            return Err(StoreError::transient("the Redis cluster has no slots assigned"));
        }
        self.adopt(&topology);
        Ok(topology)
    }

    fn adopt(&self, topology: &Arc<ClusterTopology>) {
        // For all shards, since one that has just failed over may be left without its replica.
        if topology.shards().any(|shard| !shard.replicas().is_empty()) {
            self.policy.note_replicas();
        }
        *self.topology.lock() = Some(topology.clone());
        self.primaries.lock().retain(|address, primary| {
            let stays = topology.shards().any(|shard| shard.primary() == address);
            if !stays {
                primary.node.leave();
                self.policy.recheck_claims();
            }
            stays
        });
    }

    fn server_at(&self, address: &NodeAddress) -> ConnectionInfo {
        let (host, port) = (address.host().to_owned(), address.port());
        self.url.servers[0].clone().set_addr(match self.url.tls {
            Some(_) => ConnectionAddr::TcpTls { host, port, insecure: false, tls_params: None },
            None => ConnectionAddr::Tcp(host, port),
        })
    }
}

/// The slot by which all instances watch a shard.
pub(super) fn sample_of(shard: &Shard) -> Option<Slot> {
    shard.slot_ranges().first().map(|&(first, _)| slots::numbered(first))
}

pub(super) fn sample_at(topology: &ClusterTopology, primary: &Primary) -> Option<Slot> {
    sample_of(topology.shards().find(|shard| *shard.primary() == primary.address)?)
}
