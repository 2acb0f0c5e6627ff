//! Commands and wake-ups follow the primary that the sentinels name.

use tower_lock::store::{Action, RedisStore, Store};

use crate::{
    client::{Client, assert_names, hands_over, patient_locker, waiter},
    support::{
        process::eventually,
        redis::RedisServer,
        redis_topologies::{SERVICE, Sentinel, Setup},
    },
};

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_hold_and_its_waiter_outlive_the_primary_over_tls() {
    let servers = Sentinel::start(&Setup::secured()).await;
    let holder = patient_locker(&servers.url()).lock("key").await.unwrap();
    let other = patient_locker(&servers.url());
    let waiter = waiter(&other, "key").await;

    servers.nodes[0].kill();
    servers.sentinels[0].kill();
    eventually("a replica has taken over", async || other.health().await.is_ok()).await;
    hands_over(holder, waiter).await;
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_replaced_primary_is_left_although_it_keeps_its_sockets_and_its_role() {
    let servers = Sentinel::start(&Setup::default()).await;
    let old = &servers.nodes[0];
    let client = Client::new(&servers.url());
    let mut signals = client.listen();
    client.wake_up(&mut signals, "before").await;
    let (held, _) = client.take("held").await;
    old.replicated_to(2).await;

    // So that the sentinels can neither demote it nor close its connections.
    old.run(&["ACL", "SETUSER", "default", "-client", "-slaveof", "-replicaof"]).await;
    let fails_over =
        async || servers.sentinels[0].says(&["SENTINEL", "FAILOVER", SERVICE], "OK").await;
    eventually("the failover starts", fails_over).await;
    eventually("it ends", async || servers.primary().await.port() != old.port()).await;
    let new = servers.primary().await;

    eventually("the subscription has moved", async || {
        new.query::<Vec<String>>(&["PUBSUB", "CHANNELS", "tower-lock:*"]).await.len() == 1
    })
    .await;
    client.wake_up(&mut signals, "after").await;
    client.send(Action::Withdraw, &held).await.unwrap();
    assert!(!new.query::<bool>(&["EXISTS", "held"]).await);
    assert!(old.is_primary().await && old.query::<bool>(&["EXISTS", "held"]).await);
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn mistakes_are_named_and_absent_replicas_are_still_waited_for() {
    let setup =
        Setup { password: Some("data"), sentinel_password: Some("watch"), ..Setup::default() };
    let servers = Sentinel::start(&setup).await;
    let failure = async |from, to| {
        let store = RedisStore::from_url(&servers.url().replace(from, to)).unwrap();
        store.check().await.unwrap_err()
    };
    for wrong in [failure("=watch", "=hunter2").await, failure(":data@", ":hunter2@").await] {
        assert!(!wrong.is_transient() && !format!("{wrong:?}").contains("hunter2"), "{wrong:?}");
        assert_names(wrong, "WRONGPASS");
    }
    assert_names(failure("/locks", "/unknown").await, "`unknown`");

    servers.nodes[1..].iter().for_each(|replica| replica.kill());
    let alone = async || servers.nodes[0].says(&["INFO"], "connected_slaves:0").await;
    eventually("the replicas are gone", alone).await;
    assert_names(failure("", "").await, "replicas acknowledged");
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn sentinels_and_data_nodes_each_have_their_own_user() {
    let setup =
        Setup { password: Some("data"), sentinel_password: Some("watch"), ..Setup::default() };
    let servers = Sentinel::start(&setup).await;
    let rule = crate::suites::documented_acl() + " +role";
    servers.nodes[0].run(&rule.split_whitespace().collect::<Vec<_>>()).await;
    let asker = &servers.sentinels[0];
    asker.run(&["ACL", "SETUSER", "asker", "on", ">a+b", "+role", "+sentinel|masters"]).await;

    let client = Client::new(&format!(
        "redis+sentinel://locks:secret@{}/{SERVICE}/2?sentinel_username=asker&sentinel_password=a+b",
        asker.address(),
    ));
    client.wake_up(&mut client.listen(), "lock:key").await;
    assert!(servers.nodes[0].says(&["INFO", "keyspace"], "db2:").await);
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_stale_first_sentinel_is_passed_over_for_good() {
    let servers = Sentinel::start(&Setup::default()).await;
    // What clients see of a sentinel and an old primary that are cut off from the rest.
    let old = RedisServer::start().await;
    let config = format!("sentinel monitor {SERVICE} 127.0.0.1 {} 2", old.port());
    let stale = RedisServer::start_configured(&config, &["--sentinel"]).await;
    let client = Client::new(&servers.url().replace("://", &format!("://{},", stale.address())));
    let _signals = client.listen();
    client.take("key").await;
    assert!(servers.nodes[0].query::<bool>(&["EXISTS", "key"]).await);

    // With a replica missing, each review asks a sentinel whether the primary was replaced.
    servers.nodes[2].kill();
    let one_left = async || servers.nodes[0].says(&["INFO"], "connected_slaves:1").await;
    eventually("the replica is gone", one_left).await;
    old.run(&["CONFIG", "RESETSTAT"]).await;
    for _review in 0..8 {
        client.store.check().await.unwrap();
    }
    assert_eq!(old.info("cmdstat_evalsha").await, None);
}
