//! The Redis peers. None renews its lease, and none gives up waiting.

use std::{sync::LazyLock, time::Duration};

use async_trait::async_trait;
use bb8_redis::{RedisConnectionManager, bb8::Pool};
use redis::{
    Client, Cmd, ConnectionInfo, IntoConnectionInfo, RedisResult, Script,
    aio::MultiplexedConnection, io::tcp::TcpSettings,
};
use rlock::{AcquireOptions, async_lock::RLock};
use rslock::LockManager;
use tower::BoxError;

use super::{
    Peer,
    layer::{Locks, PeerLayer, Release},
};
use crate::run::load::Kind;

const LEASE: Duration = Duration::from_secs(10);
/// rslock's default, which its only setter has to be told again.
const RSLOCK_INTERVAL: Duration = Duration::from_millis(200);
/// As in redis-py's lock.
const RECIPE_INTERVAL: Duration = Duration::from_millis(100);

static RELEASE: LazyLock<Script> = LazyLock::new(|| Script::new(include_str!("release.lua")));

pub fn client(peer: Peer, url: &str) -> RedisResult<Client> {
    Client::open(address(peer, url)?)
}

fn address(peer: Peer, url: &str) -> RedisResult<ConnectionInfo> {
    Ok(url.into_connection_info()?.set_tcp_settings(tcp(peer)))
}

fn tcp(peer: Peer) -> TcpSettings {
    TcpSettings::default().set_nodelay(!peer.nagle)
}

fn name(id: &str) -> String {
    ["peer:item:", id].concat()
}

pub async fn rlock(peer: Peer, url: &str, kind: Kind) -> Result<PeerLayer, BoxError> {
    let interval = peer.interval.unwrap_or(AcquireOptions::new().retry_interval());
    let options =
        AcquireOptions::builder().retry_interval(interval).renew_interval(None).build()?;
    Ok(PeerLayer::new(Rlock { manager: RLock::new(address(peer, url)?).await?, options, kind }))
}

struct Rlock {
    manager: RLock,
    options: AcquireOptions,
    kind: Kind,
}

#[async_trait]
impl Locks for Rlock {
    async fn lock(&self, id: &str, shared: bool) -> Result<Release, BoxError> {
        // Its guards share no trait.
        macro_rules! acquire {
            ($method:ident, $keys:expr) => {{
                let mut guard = self.manager.$method($keys, self.options.clone()).await?;
                Box::pin(async move { Ok(guard.release().await?) })
            }};
        }
        Ok(match self.kind {
            Kind::Set(_) => {
                let names: Vec<_> = id.split(',').map(name).collect();
                acquire!(acquire_multi_key_mutex_with_options, names)
            }
            _ if shared => acquire!(acquire_read_with_options, name(id)),
            Kind::ReadWrite => acquire!(acquire_write_with_options, name(id)),
            _ => acquire!(acquire_mutex_with_options, name(id)),
        })
    }
}

pub fn rslock(peer: Peer, urls: &[String]) -> Result<PeerLayer, BoxError> {
    let clients = urls.iter().map(|url| client(peer, url)).collect::<RedisResult<_>>()?;
    let mut manager = LockManager::from_clients(clients);
    manager.set_retry(u32::MAX, peer.interval.unwrap_or(RSLOCK_INTERVAL));
    Ok(PeerLayer::new(manager))
}

#[async_trait]
impl Locks for LockManager {
    async fn lock(&self, id: &str, _shared: bool) -> Result<Release, BoxError> {
        let lock = LockManager::lock(self, name(id).as_bytes(), LEASE).await?;
        Ok(Box::pin(async move {
            lock.release().await;
            Ok(())
        }))
    }
}

pub async fn multiplexed_recipe(peer: Peer, url: &str) -> Result<PeerLayer, BoxError> {
    let connection = client(peer, url)?.get_multiplexed_async_connection().await?;
    Ok(PeerLayer::new(Recipe { link: Link::Multiplexed(connection), peer }))
}

pub async fn pooled_recipe(peer: Peer, url: &str) -> Result<PeerLayer, BoxError> {
    let pool = Pool::builder().build(RedisConnectionManager::new(address(peer, url)?)?).await?;
    Ok(PeerLayer::new(Recipe { link: Link::Pooled(pool), peer }))
}

pub async fn cluster_recipe(peer: Peer, urls: &[String]) -> Result<PeerLayer, BoxError> {
    let client = redis::cluster::ClusterClient::builder(urls.to_vec()).tcp_settings(tcp(peer));
    let connection = client.build()?.get_async_connection().await?;
    Ok(PeerLayer::new(Recipe { link: Link::Cluster(connection), peer }))
}

/// `SET NX PX`, then a script that deletes the key if it is still ours.
struct Recipe {
    link: Link,
    peer: Peer,
}

#[derive(Clone)]
enum Link {
    Multiplexed(MultiplexedConnection),
    Pooled(Pool<RedisConnectionManager>),
    Cluster(redis::cluster_async::ClusterConnection),
}

#[async_trait]
impl Locks for Recipe {
    async fn lock(&self, id: &str, _shared: bool) -> Result<Release, BoxError> {
        let (mut link, name, token) = (self.link.clone(), name(id), fastrand::u64(..));
        let mut set = redis::cmd("SET");
        set.arg(&name).arg(token).arg("NX").arg("PX").arg(LEASE.as_millis() as u64);
        while !link.took(&set).await? {
            tokio::time::sleep(self.peer.interval.unwrap_or(RECIPE_INTERVAL)).await;
        }
        Ok(Box::pin(async move {
            let mut release = RELEASE.key(name);
            release.arg(token);
            Ok(match &mut link {
                Link::Multiplexed(connection) => release.invoke_async(connection).await,
                Link::Cluster(connection) => release.invoke_async(connection).await,
                Link::Pooled(pool) => release.invoke_async(&mut *pool.get().await?).await,
            }?)
        }))
    }
}

impl Link {
    async fn took(&mut self, set: &Cmd) -> Result<bool, BoxError> {
        Ok(match self {
            Self::Multiplexed(connection) => set.query_async(connection).await,
            Self::Cluster(connection) => set.query_async(connection).await,
            Self::Pooled(pool) => set.query_async(&mut *pool.get().await?).await,
        }?)
    }
}
