//! What was made with the last release goes on working beside this version.

mod old_shop;
mod sharing;
#[path = "../support/mod.rs"]
mod support;
mod third_party_store;

use futures_util::future::join_all;

use crate::support::{
    redis::RedisServer,
    redis_topologies::{Cluster, Replicated, Sentinel, Setup},
    sql::{Database, Kind},
    zookeeper::ZooKeeperServer,
};

/// Gives each version a new store to set up, for the other to join.
async fn is_shared<S>(start: impl AsyncFn() -> S, url_of: impl Fn(&S) -> String) {
    use sharing::Version::{New, Old};

    for order in [[Old, New, Old], [New, Old, New]] {
        let store = start().await;
        let url = url_of(&store);
        sharing::sell_exactly_the_stock(&url, order).await;
        if order[0] == New {
            sharing::old_requests_respect_new_holds(&url).await;
            sharing::new_requests_respect_old_holds(&url).await;
        }
    }
}

#[tokio::test]
#[ignore = "needs redis-server and the git history"]
async fn one_redis_is_shared() {
    is_shared(RedisServer::start, RedisServer::url).await;
}

#[tokio::test]
#[ignore = "needs redis-server and the git history"]
async fn replicated_redis_is_shared() {
    is_shared(async || Replicated::start(&Setup::default(), 1).await, Replicated::url).await;
}

#[tokio::test]
#[ignore = "needs redis-server and the git history"]
async fn sentinel_is_shared() {
    is_shared(async || Sentinel::start(&Setup::default()).await, Sentinel::url).await;
}

#[tokio::test]
#[ignore = "needs redis-server and the git history"]
async fn cluster_is_shared() {
    is_shared(async || Cluster::start(&Setup::default(), 0).await, Cluster::url).await;
}

#[tokio::test]
#[ignore = "needs redis-server and the git history"]
async fn redlock_is_shared() {
    let start = async || join_all((0..3).map(|_| RedisServer::start())).await;
    is_shared(start, |nodes| {
        let addresses: Vec<_> = nodes.iter().map(|node| node.address()).collect();
        format!("redlock://{}", addresses.join(","))
    })
    .await;
}

#[tokio::test]
#[ignore = "needs PostgreSQL and the git history"]
async fn postgres_is_shared() {
    is_shared(async || Database::start(Kind::Postgres).await, Database::url).await;
}

#[tokio::test]
#[ignore = "needs MariaDB and the git history"]
async fn mysql_is_shared() {
    is_shared(async || Database::start(Kind::MySql).await, Database::url).await;
}

#[tokio::test]
#[ignore = "needs etcd and the git history"]
async fn etcd_is_shared() {
    use support::etcd::EtcdServer;

    is_shared(EtcdServer::start, EtcdServer::url).await;
}

#[tokio::test]
#[ignore = "needs ZooKeeper and the git history"]
async fn zookeeper_is_shared() {
    is_shared(ZooKeeperServer::start, ZooKeeperServer::url).await;
}
