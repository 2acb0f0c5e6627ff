//! The other locks, each at its best settings, and the thin layer that they all share.

#[cfg(feature = "etcd")]
mod etcd;
pub mod floors;
mod layer;
mod redis;
#[cfg(any(feature = "etcd", all(feature = "mysql", feature = "postgres")))]
pub mod spares;
#[cfg(all(feature = "mysql", feature = "postgres"))]
pub mod sql;
#[cfg(feature = "zookeeper")]
mod zookeeper;

use std::{fmt, time::Duration};

use serde::{Deserialize, Serialize};
use tower::BoxError;

pub use self::layer::PeerLayer;
use crate::{
    report::standings::Role,
    run::{load::Load, stores::Urls},
};

#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Serialize)]
pub enum Library {
    Rlock,
    Rslock,
    MultiplexedRecipe,
    PooledRecipe,
    ClusterRecipe,
    AdvisoryLock,
    GetLock,
    EtcdLock,
    ZooKeeperRecipe,
}

#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Serialize)]
pub struct Peer {
    library: Library,
    /// The pause between tries, if not the library's own.
    interval: Option<Duration>,
    /// Whether small writes are held back, as they are by default in the redis crate.
    nagle: bool,
    spawns_release: bool,
    /// Whether each instance queues its requests for a key on a mutex, so that only one asks.
    has_mutex: bool,
}

impl Library {
    pub const REDIS: [Self; 4] =
        [Self::Rlock, Self::Rslock, Self::MultiplexedRecipe, Self::PooledRecipe];

    pub fn peer(self) -> Peer {
        Peer {
            library: self,
            interval: None,
            nagle: false,
            spawns_release: false,
            has_mutex: false,
        }
    }

    pub fn polling_every(self, millis: u64) -> Peer {
        Peer { interval: Some(Duration::from_millis(millis)), ..self.peer() }
    }

    pub fn at_each_interval(self) -> [Peer; 3] {
        [self.peer(), self.polling_every(5), self.polling_every(1)]
    }
}

impl Peer {
    pub fn with_nagle(self) -> Self {
        Self { nagle: true, ..self }
    }

    pub fn with_spawned_release(self) -> Self {
        Self { spawns_release: true, ..self }
    }

    pub fn either_release(self) -> [Self; 2] {
        [self, self.with_spawned_release()]
    }

    pub fn behind_mutex(self) -> Self {
        Self { has_mutex: true, ..self }
    }

    pub fn role(self) -> Role {
        match self.library {
            Library::Rlock | Library::Rslock => Role::Crate,
            _ => Role::Recipe,
        }
    }

    pub async fn connect(self, load: &Load, urls: &Urls) -> Result<PeerLayer, BoxError> {
        let url = &urls.nodes[0];
        let layer = match self.library {
            Library::Rlock => redis::rlock(self, url, load.kind).await?,
            Library::Rslock => redis::rslock(self, &urls.nodes)?,
            Library::MultiplexedRecipe => redis::multiplexed_recipe(self, url).await?,
            Library::PooledRecipe => redis::pooled_recipe(self, url).await?,
            Library::ClusterRecipe => redis::cluster_recipe(self, &urls.nodes).await?,
            #[cfg(all(feature = "mysql", feature = "postgres"))]
            Library::AdvisoryLock => {
                sql::advisory_lock(urls.books.as_ref().unwrap_or(url), self.sessions(load)).await?
            }
            #[cfg(all(feature = "mysql", feature = "postgres"))]
            Library::GetLock => sql::get_lock(url, self.sessions(load)).await?,
            #[cfg(feature = "etcd")]
            Library::EtcdLock => etcd::lock_call(url, self.sessions(load)).await?,
            #[cfg(feature = "zookeeper")]
            Library::ZooKeeperRecipe => zookeeper::recipe(url).await?,
            #[allow(unreachable_patterns, reason = "reached only with some features off")]
            _ => return Err(format!("{self} needs its store's feature").into()),
        };
        Ok(layer.spawning_release(self.spawns_release).behind_mutex(self.has_mutex))
    }

    /// Enough that no client waits for a connection or a lease.
    #[cfg(any(feature = "etcd", all(feature = "mysql", feature = "postgres")))]
    fn sessions(self, load: &Load) -> usize {
        let asking = if self.has_mutex { 1 } else { load.clients.div_ceil(load.instances) };
        asking * if self.spawns_release { 2 } else { 1 }
    }
}

impl fmt::Display for Peer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self.library {
            Library::Rlock => "rlock",
            Library::Rslock => "rslock",
            Library::MultiplexedRecipe => "multiplexed recipe",
            Library::PooledRecipe => "bb8 recipe",
            Library::ClusterRecipe => "recipe on Cluster",
            Library::AdvisoryLock => "pg_advisory_lock",
            Library::GetLock => "GET_LOCK",
            Library::EtcdLock => "etcd's lock call",
            Library::ZooKeeperRecipe => "zookeeper-client's lock",
        })?;
        if let Some(interval) = self.interval {
            write!(f, ", {} ms", interval.as_millis())?;
        }
        let options = [
            (self.nagle, ", Nagle"),
            (self.has_mutex, ", local mutex"),
            (self.spawns_release, ", release spawned"),
        ];
        options.into_iter().filter(|option| option.0).try_for_each(|option| f.write_str(option.1))
    }
}
