//! Hosted services, each imitated on loopback with real servers, and given its own plain URL.

use std::{sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio::time::sleep;
use tower_lock::{
    Locker, Settings,
    conformance::Suite,
    store::{Action, Credentials, Login, RedisStore, Store},
};

use crate::{
    client::{Client, Log, assert_names, hands_over, patient_locker, waiter},
    front::{Front, Traits},
    suites::conforms,
    support::{
        process::{PATIENCE, eventually},
        proxy::Proxy,
        redis_topologies::{Certificates, Cluster, Replicated, Setup},
        sale::{Shops, sells_exactly_the_stock},
    },
};

const NO_WAIT: &str = "rename-command WAIT \"\"";
const NO_POLICY: (&str, &str) = ("maxmemory_policy:[%w-]+\\r\\n", "");
const NO_REPLICATION: (&str, &str) = ("# Replication.-\\r\\n\\r\\n", "");
const NO_PORT: (&str, &str) = (",port=%d+", ",port=0");
const NO_STATE: (&str, &str) = (",state=online", "");

fn volatile() -> Setup {
    Setup::default().evicting("volatile-lru")
}

fn with_tls(setup: Setup, certificates: Certificates) -> Setup {
    Setup { tls: Some(Arc::new(certificates)), ..setup }
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn elasticache_with_tokens_that_rotate() {
    let servers = Replicated::start(&volatile(), 1).await;
    let (primary, token) = (&servers.nodes[0], Arc::new(Mutex::new("first")));
    primary.run(&["ACL", "SETUSER", "iam", "on", ">first", "~*", "+@all"]).await;
    let _ = primary.try_query::<()>(&["ACL", "SETUSER", "iam", "allchannels"]).await;
    let (url, current) = (format!("redis://iam@{}", primary.address()), token.clone());
    let credentials =
        Credentials::new(move || std::future::ready(Ok(Login::password(*current.lock()))));
    let store = move || RedisStore::from_url(&url).unwrap().credentials(credentials.clone());

    let locker = || Settings::new().wait(PATIENCE).lease(PATIENCE).build(store()).unwrap();
    let holder = locker().lock("key").await.unwrap();
    let waiter = waiter(&locker(), "key").await;
    primary.run(&["ACL", "SETUSER", "iam", ">second"]).await;
    *token.lock() = "second";
    primary.run(&["ACL", "SETUSER", "iam", "<first"]).await;
    primary.run(&["CLIENT", "KILL", "USER", "iam"]).await;
    hands_over(holder, waiter).await;
    conforms(Suite::new(store), servers.nodes).await;
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn elasticache_serverless() {
    let setup = with_tls(volatile(), Certificates::new());
    let cluster = Cluster::start(&setup, 1).await;
    for node in &cluster.nodes {
        node.run(&["ACL", "SETUSER", "default", "-wait"]).await;
    }
    sells_exactly_the_stock(&cluster.nodes[0].url()).await;
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_cluster_that_takes_one_slot_in_a_script() {
    let node = volatile().node("cluster-enabled yes").await;
    let front =
        Front::start(node.port(), Traits { one_slot: true, strict: true, ..Traits::default() })
            .await;
    node.run(&["CONFIG", "SET", "cluster-announce-port", &front.port.to_string()]).await;
    let slots = Vec::from_iter((0..16384).map(|slot| slot.to_string()));
    node.run(&Vec::from_iter(
        ["CLUSTER", "ADDSLOTS"].into_iter().chain(slots.iter().map(|it| &**it)),
    ))
    .await;
    eventually("it serves", async || node.says(&["CLUSTER", "INFO"], "cluster_state:ok").await)
        .await;
    sells_exactly_the_stock(&front.url()).await;
    assert!(front.commands() > 100);
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn memorydb_through_any_of_its_nodes() {
    let cluster = Cluster::start(&Setup::secured(), 1).await;
    sells_exactly_the_stock(&cluster.nodes[4].url()).await;
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn memorystore_through_its_maintenance() {
    let setup = volatile();
    let old = setup.node("").await;
    let address = Proxy::start(old.port());
    let url = format!("redis://{}", address.address());
    let shops = Shops::start(1, &["--store", &url, "--wait", "30s"]).await;
    shops.restock(1, 2).await;
    assert_eq!(shops.buy(0, 1).await.status, 201);
    let holder = patient_locker(&url).lock("key").await.unwrap();
    let waiter = waiter(&patient_locker(&url), "key").await;

    let new = setup.node(&format!("replicaof 127.0.0.1 {}", old.port())).await;
    old.replicated_to(1).await;
    eventually("it is waited for", async || {
        old.says(&["INFO", "commandstats"], "cmdstat_wait").await
    })
    .await;
    new.run(&["REPLICAOF", "NO", "ONE"]).await;
    address.retarget(new.port());
    old.kill();

    assert_eq!(shops.buy(0, 1).await.status, 201);
    hands_over(holder, waiter).await;
    sells_exactly_the_stock(&url).await;
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn azure_cache_with_a_certificate_that_lacks_the_announced_addresses() {
    let setup = with_tls(volatile(), Certificates::for_host("localhost"));
    let cluster = Cluster::start(&setup, 0).await;
    let by_address = cluster.nodes[0].url();
    let refused = RedisStore::from_url(&by_address).unwrap().check().await.unwrap_err();
    assert_names(refused, "certificate");
    conforms(Suite::from_url(by_address.replace("127.0.0.1", "localhost")), cluster.nodes).await;
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn azure_managed_redis() {
    let servers = Replicated::start(&volatile(), 1).await;
    let traits = Traits { one_slot: true, info: &[NO_PORT], ..Traits::default() };
    let front = Front::start(servers.nodes[0].port(), traits).await;
    sells_exactly_the_stock(&front.url()).await;
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_replica_that_info_hides_is_waited_for() {
    let servers = Replicated::start(&Setup::default(), 1).await;
    for info in [&[NO_PORT], &[NO_STATE], &[NO_REPLICATION]] {
        let front =
            Front::start(servers.nodes[0].port(), Traits { info, ..Traits::default() }).await;
        // On a stalled machine the replica may miss its trial.
        eventually("its acknowledgement is missed", async || {
            let client = Client::new(&front.url());
            let (op, _) = client.take(&format!("key{}", fastrand::u64(..))).await;
            servers.nodes[1].freeze();
            let renewal = client.send(Action::Renew, &op).await;
            servers.nodes[1].thaw();
            renewal.is_err_and(|error| error.to_string().contains("replicas acknowledged"))
        })
        .await;
    }
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn redis_cloud() {
    let servers = Replicated::start(&volatile(), 1).await;
    let traits = Traits { one_slot: true, info: &[NO_POLICY], lacks: &["WAIT"], strict: false };
    let front = Front::start(servers.nodes[0].port(), traits).await;
    let client = Client::new(&front.url());
    client.take("held").await;
    servers.nodes[0].fill_until_evicted("held").await;
    assert!(!crate::client::is_granted(&client.send(Action::Try, &client.claim("held")).await));
    sells_exactly_the_stock(&front.url()).await;
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn without_wait_one_warning_says_so_and_a_failover_closes_the_new_primary() {
    let (log, setup) = (Log::capture(), Setup { config: NO_WAIT.into(), ..Setup::default() });
    let old = setup.node("").await;
    let new = setup.node(&format!("replicaof 127.0.0.1 {}", old.port())).await;
    eventually("it is online", async || old.says(&["INFO"], "state=online").await).await;
    let address = Proxy::start(old.port());
    let client = Client::new(&format!("redis://{}", address.address()));
    client.take("first").await;
    client.take("second").await;
    assert_eq!(log.count("do not wait for replicas"), 1);
    let strict = Client::new(&format!("{}&replicas=1", old.url()));
    assert_names(strict.store.check().await.unwrap_err(), "WAIT");

    eventually("it has all", async || new.query::<bool>(&["EXISTS", "second"]).await).await;
    new.run(&["REPLICAOF", "NO", "ONE"]).await;
    address.retarget(new.port());
    old.kill();
    assert_names(
        client.send(Action::Try, &client.claim("third")).await.unwrap_err(),
        "lost its data",
    );
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn upstash_bills_an_idle_instance_for_little() {
    let node = Setup::default().node("").await;
    let front =
        Front::start(node.port(), Traits { info: &[NO_REPLICATION], ..Traits::default() }).await;
    sells_exactly_the_stock(&front.url()).await;
    let locker = Locker::connect(&front.url()).await.unwrap();
    locker.lock("key").await.unwrap().release().await.unwrap();

    sleep(Duration::from_secs(5)).await;
    let before = front.commands();
    sleep(Duration::from_secs(5)).await;
    let sent = front.commands() - before;
    assert!(sent <= 4, "{sent} commands in five idle seconds");
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn heroku_with_a_self_signed_certificate_and_twenty_connections() {
    let node = with_tls(Setup::default(), Certificates::self_signed()).node("maxclients 20").await;
    sells_exactly_the_stock(&node.url()).await;

    let pin = format!("tls_ca={}", node.certificate("ca"));
    let unpinned = node.url().replace(&pin, "");
    assert_names(Client::new(&unpinned).store.check().await.unwrap_err(), "certificate");
    let other = Certificates::self_signed();
    let wrong = node.url().replace(&pin, &format!("tls_ca={}", other.path("ca")));
    assert_names(Client::new(&wrong).store.check().await.unwrap_err(), "certificate");
    Client::new(&format!("{unpinned}#insecure")).take("key").await;
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn render() {
    let node = Setup::default().evicting("allkeys-lru").node("").await;
    conforms(Suite::from_url(node.url()), vec![node]).await;
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn aiven() {
    let servers = Replicated::start(&Setup::secured(), 1).await;
    sells_exactly_the_stock(&servers.url().replace("rediss:", "valkeys:")).await;
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_sharded_proxy_of_alibaba_or_tencent() {
    let node = Setup::default().node("").await;
    let traits = Traits { one_slot: true, strict: true, lacks: &["WAIT"], info: &[] };
    let front = Front::start(node.port(), traits).await;
    conforms(Suite::from_url(front.url()), vec![node]).await;
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn dragonfly_and_the_commands_of_redis_6_0() {
    let node = volatile().node("").await;
    let front = Front::start(node.port(), Traits { strict: true, ..Traits::default() }).await;
    conforms(Suite::from_url(front.url()), vec![node]).await;
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn envoy() {
    let node = Setup::default().node("").await;
    let lacks = &["INFO", "WAIT", "SUBSCRIBE", "PUBLISH", "CLIENT"];
    let front = Front::start(node.port(), Traits { lacks, ..Traits::default() }).await;
    sells_exactly_the_stock(&front.url()).await;
}
