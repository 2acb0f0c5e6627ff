//! Commands and wake-ups follow the primary that the sentinels name.

use std::{
    cell::RefCell,
    collections::HashMap,
    time::{Duration, Instant},
};

use futures_util::future::join_all;
use tokio::time::sleep;
use tower_lock::{
    Locker,
    store::{Action, RedisStore, Store},
};

use crate::{
    client::{Client, Log, assert_names, hands_over, is_granted, patient_locker, waiter},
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
    let [first, other] = [(); 2].map(|()| patient_locker(&servers.url()));
    let holder = first.lock("key").await.unwrap();
    let waiter = waiter(&other, "key").await;

    servers.nodes[0].kill();
    servers.sentinels[0].kill();
    eventually("a replica has taken over", async || first.health().await.is_ok()).await;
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
    servers.fail_over().await;
    let new = servers.primary().await;

    eventually("the subscription has moved", async || {
        new.query::<Vec<String>>(&["PUBSUB", "CHANNELS", "tower-lock:*"]).await.len() == 2
    })
    .await;
    client.wake_up(&mut signals, "after").await;
    client.send(Action::Withdraw, &held).await.unwrap();
    assert!(!new.query::<bool>(&["EXISTS", "held"]).await);
    assert!(old.is_primary().await && old.query::<bool>(&["EXISTS", "held"]).await);
}

/// A rolling upgrade: a replica is restarted, and promoted as soon as it is in step.
#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_replica_that_returns_and_is_promoted_unseen_ends_the_grants_of_the_old_primary() {
    let servers = Sentinel::start(&Setup::default()).await;
    let [old, heir, loyal] = &servers.nodes[..] else { panic!("there are three nodes") };
    // Draws out the time in which the old primary keeps its other replica.
    for node in [old, loyal] {
        node.run(&["ACL", "SETUSER", "default", "-client", "-slaveof", "-replicaof"]).await;
    }
    loyal.run(&["CONFIG", "SET", "replica-priority", "0"]).await;
    heir.kill();
    let client = Client::new(&servers.url());
    client.take("before").await;

    heir.restart().await;
    old.replicated_to(2).await;
    eventually("the first sentinel would promote only the heir", async || {
        let ask = ["SENTINEL", "REPLICAS", SERVICE];
        let replicas: Vec<HashMap<String, String>> = servers.sentinels[0].query(&ask).await;
        replicas.iter().any(|replica| replica["slave-priority"] == "0")
    })
    .await;
    servers.fail_over().await;
    assert!(heir.is_primary().await && old.has_replicas(1).await);

    client.take("after").await;
    assert!(heir.query::<bool>(&["EXISTS", "after"]).await, "the old primary granted it");
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn replicas_that_reconnect_fail_no_call_even_with_one_sentinel_left() {
    let servers = Sentinel::start(&Setup::default()).await;
    let (primary, client) = (&servers.nodes[0], Client::new(&servers.url()));
    client.take("before").await;
    servers.sentinels[1..].iter().for_each(|sentinel| sentinel.kill());

    primary.run(&["CLIENT", "KILL", "TYPE", "replica"]).await;
    primary.replicated_to(2).await;
    let reply = client.send(Action::Try, &client.claim("after")).await;
    assert!(is_granted(&reply), "{reply:?}");
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn steady_calls_do_not_keep_silent_sentinels_from_being_given_up_on() {
    let servers = Sentinel::start(&Setup::default()).await;
    let (primary, client) = (&servers.nodes[0], Client::new(&servers.url()));
    client.take("before").await;
    servers.sentinels[1..].iter().for_each(|sentinel| sentinel.freeze());

    primary.run(&["CLIENT", "KILL", "TYPE", "replica"]).await;
    primary.replicated_to(2).await;
    // Out of step, so that some call is always waiting for the sentinels.
    let take_after = async |tenths: u64| {
        sleep(Duration::from_millis(100 * tenths)).await;
        client.take(&tenths.to_string()).await
    };
    join_all((0..6).map(take_after)).await;
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn an_instance_starts_while_a_host_with_a_replica_and_a_sentinel_is_down() {
    let servers = Sentinel::start(&Setup::default()).await;
    servers.nodes[2].kill();
    servers.sentinels[2].kill();
    let one_left = async || servers.nodes[0].says(&["INFO"], "connected_slaves:1").await;
    eventually("the replica is gone", one_left).await;

    let locker = Locker::connect(&servers.url()).await.unwrap();
    drop(locker.try_lock("key").await.unwrap());
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn mistakes_are_named_and_going_on_alone_takes_a_majority() {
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
    let client = Client::new(&servers.url());
    let _signals = client.listen();
    client.take("alone").await;

    servers.sentinels[1..].iter().for_each(|sentinel| sentinel.kill());
    assert_names(failure("", "").await, "replicas acknowledged");
    eventually("their word has lapsed", async || client.store.check().await.is_err()).await;
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn sentinels_and_data_nodes_each_have_their_own_user() {
    let setup =
        Setup { password: Some("data"), sentinel_password: Some("watch"), ..Setup::default() };
    let servers = Sentinel::start(&setup).await;
    let rule = crate::suites::documented_acl();
    servers.nodes[0].run(&rule.split_whitespace().collect::<Vec<_>>()).await;
    let asker = &servers.sentinels[0];
    asker.run(&["ACL", "SETUSER", "asker", "on", ">a+b", "+sentinel|masters"]).await;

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

    // With a replica missing, the sentinels are asked whether the primary was replaced.
    servers.nodes[2].kill();
    let one_left = async || servers.nodes[0].says(&["INFO"], "connected_slaves:1").await;
    eventually("the replica is gone", one_left).await;
    client.take("later").await;
    assert_eq!(old.info("cmdstat_evalsha").await, None);
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_planned_failover_loses_no_grant_and_closes_nothing() {
    let (log, servers) = (Log::capture(), Sentinel::start(&Setup::default()).await);
    let clients = [(); 2].map(|()| Client::new(&servers.url()));
    let _signals = clients.each_ref().map(Client::listen);
    let granted = RefCell::new(Vec::new());
    let take_keys = async |client: &Client| {
        loop {
            let (op, _) = client.take(&format!("key{}", fastrand::u64(..))).await;
            granted.borrow_mut().push((op.name().to_owned(), Instant::now()));
            sleep(Duration::from_millis(10)).await;
        }
    };
    let fail_over = async {
        eventually("keys are granted", async || granted.borrow().len() > 10).await;
        servers.fail_over().await;
        let before = granted.borrow().len();
        eventually("they are granted again", async || granted.borrow().len() > before + 50).await;
    };
    tokio::select! {
        () = fail_over => {}
        _ = join_all(clients.iter().map(take_keys)) => {}
    }

    let (new, granted) = (servers.primary().await, granted.take());
    let kept: Vec<String> = new.query(&["KEYS", "key*"]).await;
    assert_eq!(granted.iter().filter(|(name, _)| !kept.contains(name)).count(), 0);
    assert_eq!(log.count("lost its data"), 0);
    let pauses = granted.windows(2).map(|pair| pair[1].1 - pair[0].1);
    println!("the longest pause was {:?}", pauses.max());
}
