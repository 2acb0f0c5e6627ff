//! How a waiting claim learns of its grant: by a notification, or by a cheap poll.

use std::time::Duration;

use tower_lock::store::{Action, Op, Reply, Signal};

use crate::{
    client::{Client, LONG, grant_of, with},
    support::{
        process::eventually,
        proxy::{Direction::Both, Fault, Proxy},
        sql::{Database, Kind},
    },
};

on_both_databases!(a_poll_writes_nothing_while_the_lease_is_fresh);

async fn a_poll_writes_nothing_while_the_lease_is_fresh(database: Database) {
    let [holder, waiter] = [(); 2].map(|()| Client::new(&database.url()));
    holder.hold("key").await;
    let claim = waiter.claim("key");
    place_with_long_lease(&database, &claim).await;

    let mut operator = database.session().await;
    operator.run("BEGIN; SELECT 1 FROM tower_lock_keys FOR UPDATE").await;
    let reply = waiter.send(Action::Renew, &claim).await;
    let Reply::Waiting { valid_for, will_wake: false } = reply else { panic!("{reply:?}") };
    assert!(valid_for < LONG && valid_for > LONG / 2, "{valid_for:?}");
}

/// Queues a claim with the lease of the holder ahead of it, so that a slow test cannot outlast it.
async fn place_with_long_lease(database: &Database, waiter: &Op) {
    let claims =
        database.run("SELECT claims FROM tower_lock_keys WHERE name = 'key'").await.remove(0);
    let holder = claims.lines().next().unwrap();
    let expires = holder.split(' ').nth(2).unwrap();
    let claims = format!("{holder}\n{} x {expires} -\n", waiter.claim);
    database
        .run(&format!("UPDATE tower_lock_keys SET claims = '{claims}' WHERE name = 'key'"))
        .await;
}

async fn will_wake(client: &Client, name: &str) -> bool {
    match client.send(Action::Queue, &client.claim(name)).await {
        Reply::Waiting { will_wake, .. } => will_wake,
        other => panic!("not waiting: {other:?}"),
    }
}

#[tokio::test]
#[ignore = "needs postgresql"]
async fn only_a_release_with_a_waiter_notifies_also_after_the_listener_was_cut() {
    let database = Database::start(Kind::Postgres).await;
    let [holders, waiters] = [(); 2].map(|()| Proxy::start(database.server.port()));
    let holder = Client::new(&database.url_at(holders.port()));
    let mut waiter = Client::new(&database.url_at(waiters.port()));
    holder.hold("taken").await;
    assert!(!will_wake(&waiter, "taken").await);
    let mut signals = waiter.listen(LONG);
    assert_eq!(signals.next().await, Signal::CheckAll);
    assert!(will_wake(&waiter, "taken").await);

    waiters.inject_matching("LISTEN", Fault::Cut);
    assert_eq!(signals.next().await, Signal::CheckAll);
    assert!(!will_wake(&waiter, "taken").await);
    waiters.heal();
    assert_eq!(signals.next().await, Signal::CheckAll);
    assert!(will_wake(&waiter, "taken").await);
    database.run("DELETE FROM tower_lock_keys").await;

    let notified = holders.inject_once("NOTIFY", Fault::Delay(Both, Duration::ZERO));
    let (unwanted, _) = holder.hold("key").await;
    holder.send(Action::Withdraw, &unwanted).await;
    let (wanted, first_grant) = holder.hold("key").await;
    let claim = waiter.claim("key");
    place_with_long_lease(&database, &claim).await;
    assert!(!notified.has_fired());

    holder.store.apply(&[with(Action::Withdraw, &wanted)]).await.unwrap();
    let signal = signals.next().await;
    let grant = grant_of(waiter.send(Action::Renew, &claim).await);
    assert_eq!(signal, Signal::Granted { claim: claim.claim, grant });
    assert!(notified.has_fired() && grant > first_grant);
}

#[tokio::test]
#[ignore = "needs postgresql and pgbouncer"]
async fn no_wake_up_is_promised_through_pgbouncer() {
    let database = Database::start(Kind::Postgres).await;
    let pgbouncer = database.pgbouncer().await;
    let proxy = Proxy::start(pgbouncer.port());
    let mut client = Client::new(&database.url_at(proxy.port()));
    client.hold("taken").await;

    let gave_up = proxy.inject_once("UNLISTEN", Fault::Delay(Both, Duration::ZERO));
    let _signals = client.listen(LONG);
    eventually("the store stops listening", async || {
        assert!(!will_wake(&client, "taken").await);
        gave_up.has_fired()
    })
    .await;
}
