//! The conformance suite in each topology.

use std::rc::Rc;

use bb8_redis::{RedisConnectionManager, bb8::Pool};
use tower_lock::{conformance::Suite, store::RedisStore};

use crate::support::redis_topologies::{Cluster, Node, Replicated, Sentinel, Setup};

/// Runs the suite, after which only counters, and the records that anchor them, may be left on `nodes`. Owners'
/// names take longer to expire than is worth waiting for.
pub async fn conforms(suite: Suite, nodes: Vec<Node>) {
    let nodes = Rc::new(nodes);
    let leftovers = move || {
        let nodes = nodes.clone();
        async move {
            let mut count = 0;
            for node in &*nodes {
                let keys: Vec<String> = node.query(&["KEYS", "*"]).await;
                for key in
                    keys.iter().filter(|key| !key.ends_with("_grants") && !key.contains("_owner:"))
                {
                    let fields = node.try_query::<Vec<String>>(&["HKEYS", key]).await;
                    // A replica in a cluster answers only KEYS.
                    let is_redirected =
                        fields.as_ref().is_err_and(|error| error.is_cluster_error());
                    count += usize::from(
                        !is_redirected && !fields.is_ok_and(|it| it == ["tower-lock:_"]),
                    );
                }
            }
            count
        }
    };
    suite.leftovers(leftovers).run().await;
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn one_server_conforms() {
    let node = Setup::default().node("").await;
    conforms(Suite::from_url(node.url()), vec![node]).await;
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_users_pool_of_one_conforms() {
    let node = Setup::default().node("").await;
    let manager = RedisConnectionManager::new(node.url()).unwrap();
    let pool = Pool::builder().max_size(1).build(manager).await.unwrap();
    let _used_up = pool.get_owned().await.unwrap();
    conforms(Suite::new(move || RedisStore::from_pool(pool.clone())), vec![node]).await;
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_primary_with_a_replica_conforms() {
    let servers = Replicated::start(&Setup::default(), 1).await;
    conforms(Suite::from_url(servers.url()), servers.nodes).await;
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn sentinel_conforms() {
    let servers = Sentinel::start(&Setup::default()).await;
    conforms(Suite::from_url(servers.url()), servers.nodes).await;
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_cluster_conforms() {
    let cluster = Cluster::start(&Setup::default(), 1).await;
    conforms(Suite::from_url(cluster.url()), cluster.nodes).await;
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn one_server_conforms_over_tls() {
    let node = Setup::secured().node("").await;
    conforms(Suite::from_url(node.url()), vec![node]).await;
}

/// The docs' own words, so that they cannot fall behind.
pub fn documented_acl() -> String {
    let mut blocks = include_str!("../../docs/stores/redis.md").split("```text");
    blocks.nth(1).unwrap().split("```").next().unwrap().trim().to_owned()
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn the_documented_acl_is_enough() {
    // The suite's keys are not under the default prefix.
    let rule = documented_acl().replace("~lock:* ~tower-lock:*", "~*");
    let node = Setup::default().evicting("volatile-lru").node("").await;
    node.run(&rule.split_whitespace().collect::<Vec<_>>()).await;
    let url = format!("redis://locks:secret@{}/3", node.address());
    Suite::from_url(url).run().await;

    let refusals: Vec<redis::Value> = node.query(&["ACL", "LOG"]).await;
    assert_eq!(refusals, []);
}
