//! Fenced counters stay right while servers and clients are harmed, in each topology.

use std::{
    cell::Cell,
    time::{Duration, Instant},
};

use tokio::time::sleep;

use crate::support::{
    chaos::Chaos,
    process::eventually,
    proxy::Proxy,
    redis_topologies::{Cluster, Node, Replicated, Sentinel, Setup},
};

/// A restart keeps what was written, so only a failover can lose a lease.
fn durable() -> Setup {
    let config = "appendonly yes\nappendfsync always".into();
    // This policy evicts locks before all else.
    Setup { config, ..Setup::default() }.evicting("volatile-ttl")
}

/// Keeps the cache full for a time.
async fn flood(node: &Node, beside: &str, lasting: Duration) {
    let end = Instant::now() + lasting;
    for round in 0.. {
        node.fill(beside).await;
        if round >= 10 && Instant::now() > end {
            break;
        }
        sleep(Duration::from_millis(20)).await;
    }
    node.drop_filling().await;
}

/// Takes a replica away for long enough to be given up on.
async fn remove_for_a_while(replica: &Node) {
    replica.kill();
    sleep(Duration::from_secs(5)).await;
    replica.restart().await;
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn no_two_holds_are_ever_valid_on_a_server_that_evicts_any_key() {
    let chaos = Chaos::enter().await;
    let node = Setup::default().evicting("allkeys-random").node("").await;
    let chaos = chaos.url(node.url()).server(&node);
    chaos.fault("fill the cache", async |lasting| flood(&node, "any", lasting).await).run().await;
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn no_two_holds_are_ever_valid_on_a_primary_and_its_replica() {
    let chaos = Chaos::enter().await;
    let Replicated { nodes } = Replicated::start(&durable(), 1).await;
    let (address, primary) = (Proxy::start(nodes[0].port()), Cell::new(0));
    let fail_over = async |lasting| {
        let (old, new) = (&nodes[primary.get()], &nodes[1 - primary.get()]);
        old.replicated_to(1).await;
        old.kill();
        new.run(&["REPLICAOF", "NO", "ONE"]).await;
        address.retarget(new.port());
        primary.set(1 - primary.get());
        sleep(lasting).await;
        old.restart().await;
        let follow = ["REPLICAOF", "127.0.0.1", &new.port().to_string()];
        eventually("it follows", async || old.says(&follow, "OK").await).await;
        for node in [old, new] {
            eventually("roles are saved", async || node.says(&["CONFIG", "REWRITE"], "OK").await)
                .await;
        }
    };

    let chaos = chaos.url(format!("redis://{}", address.address())).proxy(&address);
    chaos
        .server(&nodes[0])
        .server(&nodes[1])
        .fault("fail over", fail_over)
        .fault("fill the cache", async |lasting| flood(&nodes[primary.get()], "any", lasting).await)
        .fault("remove replica", async |_| remove_for_a_while(&nodes[1 - primary.get()]).await)
        .run()
        .await;
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn no_two_holds_are_ever_valid_under_sentinel() {
    let chaos = Chaos::enter().await;
    let servers = Sentinel::start(&durable()).await;
    let depose = async |harm: fn(&Node)| {
        let old = servers.settled().await;
        harm(old);
        eventually("it is replaced", async || servers.primary().await.port() != old.port()).await;
        old
    };

    let remove_replica = async |_| {
        let primary = servers.settled().await.port();
        remove_for_a_while(servers.nodes.iter().find(|node| node.port() != primary).unwrap()).await;
    };
    let planned = async |_| {
        servers.settled().await;
        servers.fail_over().await;
        servers.settled().await;
    };

    chaos
        .url(servers.url())
        .fault("fill the cache", async |lasting| {
            flood(servers.settled().await, "any", lasting).await
        })
        .fault("remove replica", remove_replica)
        .fault("planned failover", planned)
        .server(&servers.nodes[1])
        .server(&servers.sentinels[0])
        .fault("crash primary", async |_| depose(|node| node.kill()).await.restart().await)
        .fault("isolate primary", async |_| depose(|node| node.freeze()).await.thaw())
        .run()
        .await;
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn no_two_holds_are_ever_valid_on_a_cluster() {
    let chaos = Chaos::enter().await;
    let cluster = Cluster::start(&durable(), 1).await;
    let depose = async |harm: fn(&Node)| {
        let (shard, _) = busy_shard(&cluster).await;
        let [old, new] = cluster.settled(shard).await;
        harm(old);
        eventually("it is replaced", async || new.is_primary().await).await;
        old
    };
    let reshard = async |_: Duration| {
        let (shard, key) = busy_shard(&cluster).await;
        let [from, _] = cluster.settled(shard).await;
        let [to, _] = cluster.settled((shard + 1) % Cluster::SHARDS).await;
        cluster.move_slot(&key, from, to, async || {}).await;
    };
    let fill = async |lasting| {
        let (shard, key) = busy_shard(&cluster).await;
        flood(cluster.settled(shard).await[0], &key, lasting).await;
    };
    let busy_replica = async || cluster.settled(busy_shard(&cluster).await.0).await[1];
    let planned = async |_| {
        let replica = busy_replica().await;
        eventually("it has taken over", async || {
            let _ = replica.says(&["CLUSTER", "FAILOVER"], "OK").await;
            sleep(Duration::from_millis(500)).await;
            replica.is_primary().await
        })
        .await;
    };

    chaos
        .url(cluster.url())
        .fault("fill the cache", fill)
        .fault("remove replica", async |_| remove_for_a_while(busy_replica().await).await)
        .fault("planned failover", planned)
        .server(&cluster.nodes[0])
        .fault("crash primary", async |_| depose(|node| node.kill()).await.restart().await)
        .fault("isolate primary", async |_| depose(|node| node.freeze()).await.thaw())
        .fault("move slot", reshard)
        .run()
        .await;
}

/// A shard in which a lock is held, and that lock's key.
async fn busy_shard(cluster: &Cluster) -> (usize, String) {
    let mut found = None;
    eventually("a lock is held", async || {
        let shard = fastrand::usize(..Cluster::SHARDS);
        let [primary, _] = cluster.settled(shard).await;
        let mut keys: Vec<String> = primary.query(&["KEYS", "lock:*"]).await;
        found = keys.pop().map(|key| (shard, key));
        found.is_some()
    })
    .await;
    found.unwrap()
}
