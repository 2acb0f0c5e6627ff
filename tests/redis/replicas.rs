//! A grant counts only once replicas have it.

use std::{assert_matches, time::Duration};

use futures_util::future::join_all;
use tokio::time::sleep;
use tower_lock::{
    Error, Locker,
    store::{Action, Mode, Signal, Store},
};

use crate::{
    client::{Client, Log, assert_names, is_granted},
    support::{
        process::{eventually, free_port},
        proxy::{Direction, Fault, Proxy},
        redis_topologies::{Node, Replicated, Setup},
    },
};

const UNACKNOWLEDGED: &str = "replicas acknowledged";

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_grant_that_the_promoted_replica_lacks_never_entered_and_left_nothing() {
    let setup = Setup::default();
    let primary = setup.node("").await;
    let link = Proxy::start(primary.port());
    let replica = setup.node(&format!("replicaof 127.0.0.1 {}", link.port())).await;
    primary.replicated_to(1).await;
    let locker = Locker::connect_lazy(&format!("{}&replicas=1", primary.url())).unwrap();
    let acknowledged = locker.lock("before").await.unwrap();

    link.inject(Fault::Drop(Direction::Both));
    let refusal = locker.lock("during").wait(Duration::from_secs(2)).await.unwrap_err();
    assert_matches!(refusal, Error::Unavailable(_), "{refusal}");
    let withdrawn = async || !primary.query::<bool>(&["EXISTS", "lock:during"]).await;
    tokio::time::timeout(Duration::from_secs(6), eventually("it is withdrawn", withdrawn))
        .await
        .expect("the claim was left to expire");

    replica.run(&["REPLICAOF", "NO", "ONE"]).await;
    let promoted = Locker::connect(&replica.url()).await.unwrap();
    promoted.try_lock("during").await.unwrap().release().await.unwrap();
    if acknowledged.is_held() {
        assert_matches!(promoted.try_lock("before").await, Err(Error::Busy));
    }
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn every_way_to_be_granted_waits_for_the_replica() {
    let servers = Replicated::start(&Setup::default(), 1).await;
    let mut cases = Vec::new();
    for (name, mode, action) in [
        ("repeated", Mode::Exclusive, Action::Queue),
        ("renewed", Mode::Exclusive, Action::Renew),
        ("group", Mode::Shared, Action::Renew),
        ("group", Mode::Shared, Action::Try),
    ] {
        // A connection each, so that no WAIT is held up by an earlier case's write.
        let client = Client::new(&format!("{}&replicas=1", servers.url()));
        let mut op = client.claim(name);
        op.mode = mode;
        eventually("it is granted", async || is_granted(&client.send(Action::Try, &op).await))
            .await;
        // Too short to change the expiry.
        op.lease = Duration::from_secs(1);
        cases.push((client, action, op));
    }

    servers.nodes[1].freeze();
    for (client, action, op) in cases {
        assert_names(client.send(action, &op).await.unwrap_err(), UNACKNOWLEDGED);
    }
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_replica_that_comes_is_waited_for_and_one_that_goes_is_given_up_on_with_one_warning() {
    let (log, setup) = (Log::capture(), Setup::default());
    let primary = setup.node("").await;
    let client = Client::new(&primary.url());
    let _signals = client.listen();
    let (op, _) = client.take("key").await;

    let replica = setup.node(&format!("replicaof 127.0.0.1 {}", primary.port())).await;
    for (round, leave) in
        [(|node| node.kill()) as fn(&Node), |node| node.freeze()].into_iter().enumerate()
    {
        primary.run(&["CONFIG", "RESETSTAT"]).await;
        eventually("renewals wait for the replica", async || {
            is_granted(&client.send(Action::Renew, &op).await)
                && primary.says(&["INFO", "commandstats"], "cmdstat_wait").await
        })
        .await;

        leave(&replica);
        assert_names(client.send(Action::Renew, &op).await.unwrap_err(), UNACKNOWLEDGED);
        eventually("it goes on", async || is_granted(&client.send(Action::Renew, &op).await)).await;
        client.store.check().await.unwrap();
        assert_eq!(log.count("is gone"), round + 1);
        replica.restart().await;
    }
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_replaced_primary_that_still_answers_grants_nothing_and_its_heir_grants_at_once() {
    let servers = Replicated::start(&Setup::default(), 1).await;
    let [old, new] = &servers.nodes[..] else { unreachable!() };
    let address = Proxy::start(old.port());
    let client = Client::new(&format!("redis://{}", address.address()));
    let _signals = client.listen();
    let (held, _) = client.take("held").await;

    address.retarget(new.port());
    new.run(&["REPLICAOF", "NO", "ONE"]).await;
    client.take("new").await;
    assert!(new.query::<bool>(&["EXISTS", "new"]).await);
    assert!(is_granted(&client.send(Action::Renew, &held).await));
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_primary_whose_address_no_longer_answers_stays_refused_and_so_does_a_set_number() {
    let servers = Replicated::start(&Setup::default(), 1).await;
    let address = Proxy::start(servers.nodes[0].port());
    let unconfirmed = Client::new(&format!("redis://{}", address.address()));
    let strict = Client::new(&format!("{}&replicas=1", servers.url()));
    let confirmed = Client::new(&servers.url());
    let clients = [&unconfirmed, &strict, &confirmed];
    let _signals = clients.map(Client::listen);
    for (client, name) in clients.into_iter().zip(["a", "b", "c"]) {
        client.take(name).await;
    }

    address.retarget(free_port());
    servers.nodes[1].kill();
    confirmed.take("alone").await;
    sleep(Duration::from_secs(1)).await;
    for (client, name) in [(&unconfirmed, "d"), (&strict, "e")] {
        assert!(client.send(Action::Try, &client.claim(name)).await.is_err());
    }
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_replica_that_missed_renewals_shows_as_a_loss_when_it_is_promoted() {
    let servers = Replicated::start(&Setup::default(), 1).await;
    let [old, stale] = &servers.nodes[..] else { unreachable!() };
    let address = Proxy::start(old.port());
    let client = Client::new(&format!("redis://{}", address.address()));
    let _signals = client.listen();
    let (held, _) = client.take("held").await;
    stale.run(&["REPLICAOF", "NO", "ONE"]).await;
    eventually("it goes on", async || is_granted(&client.send(Action::Renew, &held).await)).await;
    sleep(Duration::from_millis(1500)).await;

    address.retarget(stale.port());
    old.kill();
    assert_names(
        client.send(Action::Try, &client.claim("free")).await.unwrap_err(),
        "lost its data",
    );
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn the_url_sets_how_many_replicas_must_acknowledge() {
    let servers = Replicated::start(&Setup::default(), 2).await;
    let client = |count| Client::new(&format!("{}&replicas={count}", servers.url()));
    let (op, _) = client(2).take("all").await;

    servers.nodes[1].freeze();
    assert_names(client(2).send(Action::Renew, &op).await.unwrap_err(), "needs 2");
    Client::new(&servers.url()).take("default").await;
    servers.nodes[2].freeze();
    client(0).take("none").await;
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn batches_share_a_wait_and_one_connection_while_a_replica_stalls() {
    let servers = Replicated::start(&Setup::default(), 1).await;
    let client = Client::new(&format!("{}&replicas=1", servers.url()));
    client.take("warm").await;
    let claims = Vec::from_iter((0..64).map(|number| client.claim(&format!("key{number}"))));
    servers.nodes[1].freeze();
    servers.nodes[0].run(&["CONFIG", "RESETSTAT"]).await;

    for reply in join_all(claims.iter().map(|op| client.send(Action::Try, op))).await {
        assert_names(reply.unwrap_err(), UNACKNOWLEDGED);
    }
    let stats: redis::InfoDict = servers.nodes[0].query(&["INFO", "everything"]).await;
    assert!(stats.get::<String>("cmdstat_wait").unwrap().starts_with("calls=2,"));
    assert!(stats.get::<usize>("total_connections_received").unwrap() <= 2);
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_wake_up_only_asks_the_waiter_to_check() {
    let servers = Replicated::start(&Setup::default(), 1).await;
    let client = Client::new(&servers.url());
    assert_matches!(client.wake_up(&mut client.listen(), "key").await, Signal::Check(_));
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn an_address_that_moves_is_followed_although_the_demoted_server_stays_connected() {
    let servers = Replicated::start(&Setup::default(), 1).await;
    let [old, new] = &servers.nodes[..] else { unreachable!() };
    let address = Proxy::start(old.port());
    let client = Client::new(&format!("redis://{}", address.address()));
    let (op, _) = client.take("key").await;

    new.run(&["REPLICAOF", "NO", "ONE"]).await;
    old.run(&["REPLICAOF", "127.0.0.1", &new.port().to_string()]).await;
    address.retarget(new.port());

    eventually("it renews", async || is_granted(&client.send(Action::Renew, &op).await)).await;
    client.take("other").await;
}
