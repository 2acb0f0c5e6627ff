//! A server that has lost leases grants nothing while they may still run.

use std::{
    assert_matches,
    time::{Duration, Instant},
};

use tower_lock::{
    Error, Settings,
    store::{Action, Reply, Signal, Store},
};

use crate::{
    client::{Client, assert_names, is_granted},
    support::{
        process::{PATIENCE, eventually},
        redis::RedisServer,
    },
};

async fn assert_closed(client: &Client) {
    let error = client.send(Action::Queue, &client.claim("any")).await.unwrap_err();
    assert!(error.is_transient());
    assert_names(error, "lost its data");
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn nothing_is_granted_until_the_lost_leases_have_run_out() {
    let server = RedisServer::start().await;
    let client = Client { lease: Duration::from_secs(3), ..Client::new(&server.url()) };
    let asked = Instant::now();
    let (_, before) = client.take("key").await;
    server.restart().await;

    let (_, after) = client.take("key").await;
    assert!(asked.elapsed() >= client.lease);
    assert!(after > before);
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn an_instance_that_only_waited_notices_and_protects_new_instances() {
    let server = RedisServer::start().await;
    Client::new(&server.url()).take("key").await;
    let waiter = Client::new(&server.url());
    waiter.send(Action::Queue, &waiter.claim("key")).await.unwrap();
    server.run(&["FLUSHALL"]).await;

    assert_closed(&waiter).await;
    assert_closed(&Client::new(&server.url())).await;
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_counter_that_a_new_instance_began_does_not_hide_the_loss() {
    let server = RedisServer::start().await;
    let old = Client::new(&server.url());
    old.take("key").await;
    server.run(&["FLUSHALL"]).await;
    Client::new(&server.url()).take("other").await;

    assert_closed(&old).await;
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_claim_that_is_sent_again_after_the_loss_was_noticed_is_refused() {
    let server = RedisServer::start().await;
    let (old, new) = (Client::new(&server.url()), Client::new(&server.url()));
    old.take("key").await;
    server.run(&["FLUSHALL"]).await;
    let (unanswered, _) = new.take("key").await;
    assert_closed(&old).await;

    assert_names(new.send(Action::Queue, &unanswered).await.unwrap_err(), "lost its data");
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn after_a_return_to_an_old_copy_its_holders_go_on() {
    let server = RedisServer::start().await;
    let client = Client::new(&server.url());
    let (saved, _) = client.take("saved").await;
    server.run(&["SAVE"]).await;
    let (unsaved, _) = client.take("unsaved").await;
    server.restart().await;

    eventually("it renews", async || is_granted(&client.send(Action::Renew, &saved).await)).await;
    assert_eq!(client.send(Action::Renew, &unsaved).await.unwrap(), Reply::Absent);
    assert_closed(&client).await;
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_restart_that_loses_nothing_closes_nothing() {
    let server = RedisServer::start().await;
    let client = Client::new(&server.url());
    client.take("key").await;
    server.run(&["SAVE"]).await;
    server.restart().await;

    client.take("other").await;
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_release_grants_nothing_while_the_server_is_closed() {
    let server = RedisServer::start().await;
    let client = Client::new(&server.url());
    let mut signals = client.listen();
    let (holder, _) = client.take("key").await;
    let waiter = client.wait_for("key").await;
    server.run(&["DEL", "tower-lock:_grants"]).await;

    client.send(Action::Withdraw, &holder).await.unwrap();
    assert!(!is_granted(&client.send(Action::Renew, &waiter).await));
    assert_eq!(client.store.inspect("key").await.unwrap().holders, []);
    assert!(signals.drain().iter().all(|signal| *signal == Signal::CheckAll));
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn an_idle_holder_is_told_to_check_at_once() {
    let server = RedisServer::start().await;
    let client = Client::new(&server.url());
    let mut signals = client.listen();
    assert_eq!(signals.next().await, Signal::CheckAll);
    client.take("key").await;
    server.run(&["FLUSHALL"]).await;

    assert_eq!(signals.next().await, Signal::CheckAll);
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_counter_far_ahead_of_the_clock_closes_the_server_for_a_lease_only() {
    let server = RedisServer::start().await;
    let (seconds, _): (u64, u64) = server.query(&["TIME"]).await;
    let ahead = (seconds + 3600) * 1_000_000;
    server.run(&["SET", "tower-lock:_grants", &format!("{ahead} {ahead} 0 0")]).await;
    let client = || Client { lease: Duration::from_secs(1), ..Client::new(&server.url()) };
    let (first, second) = (client(), client());
    second.take("a").await;
    first.take("b").await;
    server.run(&["FLUSHALL"]).await;

    assert_closed(&first).await;
    second.take("c").await;
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_long_lease_keeps_only_its_own_key_and_health_follows_the_closure() {
    let (server, day) = (RedisServer::start().await, Duration::from_hours(24));
    let settings = Settings::new().lease(Duration::from_secs(3)).wait(PATIENCE);
    let locker = settings.connect(&server.url()).await.unwrap();
    locker.lock("released").lease(day).await.unwrap().release().await.unwrap();
    let held = locker.lock("held").lease(day).await.unwrap();
    server.run(&["FLUSHALL"]).await;

    assert_names(locker.health().await.unwrap_err(), "lost its data");
    eventually("it opens again", async || locker.health().await.is_ok()).await;
    let other = Settings::new().connect(&server.url()).await.unwrap();
    other.try_lock("released").await.unwrap().release().await.unwrap();
    assert_matches!(other.try_lock("held").await, Err(Error::Busy));
    held.release().await.unwrap();
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_new_instance_waits_for_older_ones_to_notice() {
    for restarts in [false, true] {
        let server = RedisServer::start().await;
        let older = Client::new(&server.url());
        let mut signals = older.listen();
        older.wake_up(&mut signals, "subscribed").await;
        // Its holder cannot reach the server, and the instance that can is idle.
        Client::new(&server.url()).take("any").await;
        if restarts {
            server.restart().await
        } else {
            server.run(&["FLUSHALL"]).await
        }

        assert_closed(&Client::new(&server.url())).await;
    }
}
