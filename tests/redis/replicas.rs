//! A grant counts only once replicas have it.

use std::time::Duration;

use tower_lock::{
    Error, Locker,
    store::{Action, Mode, Signal, Store},
};

use crate::{
    client::{Client, assert_names, is_granted},
    support::{
        process::eventually,
        proxy::{Direction, Fault, Proxy},
        redis_topologies::{Replicated, Setup},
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
    let locker = Locker::connect_lazy(&primary.url()).unwrap();
    let acknowledged = locker.lock("before").await.unwrap();

    link.inject(Fault::Drop(Direction::Both));
    let refusal = locker.lock("during").wait(Duration::from_secs(2)).await.unwrap_err();
    assert!(matches!(refusal, Error::Unavailable(_)), "{refusal}");
    let withdrawn = async || !primary.query::<bool>(&["EXISTS", "lock:during"]).await;
    tokio::time::timeout(Duration::from_secs(6), eventually("it is withdrawn", withdrawn))
        .await
        .expect("the claim was left to expire");

    replica.run(&["REPLICAOF", "NO", "ONE"]).await;
    let promoted = Locker::connect(&replica.url()).await.unwrap();
    promoted.try_lock("during").await.unwrap().release().await.unwrap();
    if acknowledged.is_held() {
        assert!(matches!(promoted.try_lock("before").await, Err(Error::Busy)));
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
        let client = Client::new(&servers.url());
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
async fn a_replica_that_comes_is_waited_for_even_after_it_has_gone() {
    let setup = Setup::default();
    let primary = setup.node("").await;
    let client = Client::new(&primary.url());
    let _signals = client.listen();
    let (op, _) = client.take("key").await;

    let replica = setup.node(&format!("replicaof 127.0.0.1 {}", primary.port())).await;
    eventually("renewals wait for the replica", async || {
        let _ = client.send(Action::Renew, &op).await;
        primary.says(&["INFO", "commandstats"], "cmdstat_wait").await
    })
    .await;

    replica.kill();
    eventually("it is gone", async || primary.says(&["INFO"], "connected_slaves:0").await).await;
    primary.run(&["CLIENT", "KILL", "TYPE", "normal"]).await;
    assert_names(client.store.check().await.unwrap_err(), UNACKNOWLEDGED);
    assert_names(client.send(Action::Renew, &op).await.unwrap_err(), UNACKNOWLEDGED);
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
async fn a_renewal_does_not_queue_behind_a_blocked_wait() {
    let servers = Replicated::start(&Setup::default(), 1).await;
    let client = Client::new(&servers.url());
    let (held, _) = client.take("held").await;
    let new = client.claim("new");
    servers.nodes[1].freeze();

    let traffic = async {
        loop {
            let _ = tokio::join!(client.send(Action::Try, &new), client.send(Action::Renew, &held));
        }
    };
    let side_by_side = async || servers.nodes[0].says(&["INFO"], "\nblocked_clients:2").await;
    tokio::select! {
        () = traffic => {}
        () = eventually("both have run, and wait at once", side_by_side) => {}
    }
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_wake_up_only_asks_the_waiter_to_check() {
    let servers = Replicated::start(&Setup::default(), 1).await;
    let client = Client::new(&servers.url());
    assert!(matches!(client.wake_up(&mut client.listen(), "key").await, Signal::Check(_)));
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
