//! One server, and what happens on the way to it.

use std::{assert_matches, time::Duration};

use bb8_redis::{RedisConnectionManager, bb8::Pool};
use futures_util::future::join_all;
use tokio::time::{sleep, timeout};
use tower_lock::store::{Action, RedisStore, Reply, Signal, Store};

use crate::{
    client::{Client, LONG, assert_names, is_granted, with},
    support::{
        process::eventually,
        proxy::{Direction, Fault},
        redis::RedisServer,
    },
};

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_lone_holder_is_one_plain_key_of_exactly_its_name() {
    let server = RedisServer::start().await;
    let (op, grant) = Client::new(&server.url()).take("orders/7").await;

    let mut keys: Vec<String> = server.query(&["KEYS", "*"]).await;
    keys.sort();
    assert_eq!(keys, ["orders/7", "tower-lock:_grants"]);
    let value: String = server.query(&["GET", "orders/7"]).await;
    assert_eq!(value, format!("{}/x/{grant}", op.claim));
    assert!(server.query::<i64>(&["PTTL", "orders/7"]).await > 0);
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn another_clients_lock_is_waited_for_without_a_promise_and_shown() {
    let server = RedisServer::start().await;
    let client = Client::new(&server.url());
    let mut signals = client.listen();
    client.wake_up(&mut signals, "subscribed").await;
    server.run(&["SET", "key", "their token", "NX", "PX", "100000"]).await;

    let reply = client.send(Action::Queue, &client.claim("key")).await;
    assert_matches!(reply, Ok(Reply::Waiting { will_wake: false, .. }));
    assert_eq!(client.store.inspect("key").await.unwrap().holders[0].instance, None);
    assert_eq!(client.store.force_release("key").await.unwrap(), 1);
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_withdrawal_sees_what_the_one_before_it_in_the_batch_did() {
    let server = RedisServer::start().await;
    let client = Client::new(&server.url());
    let _signals = client.listen();

    let (holder, _) = client.take("both").await;
    let waiter = client.wait_for("both").await;
    let batch = [with(Action::Withdraw, &holder), with(Action::Withdraw, &waiter)];
    client.store.apply(&batch).await.unwrap();
    assert!(!server.query::<bool>(&["EXISTS", "both"]).await);

    let (holder, _) = client.take("twice").await;
    let waiter = client.wait_for("twice").await;
    let leave = with(Action::Withdraw, &holder);
    let batch = [leave.clone(), leave, with(Action::Renew, &waiter)];
    assert!(is_granted(&client.store.apply(&batch).await.unwrap()[2]));
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_renewal_that_cannot_write_does_not_hide_the_loss_of_another() {
    let server = RedisServer::start().await;
    let client = Client::new(&server.url());
    let ((kept, _), (lost, _)) = (client.take("kept").await, client.take("lost").await);
    server.run(&["DEL", "lost"]).await;
    server.run(&["ACL", "SETUSER", "default", "-pexpire", "-pexpireat"]).await;

    let batch = [with(Action::Renew, &kept), with(Action::Renew, &lost)];
    let replies = client.store.apply(&batch).await.unwrap();
    assert_matches!(replies[..], [Err(_), Ok(Reply::Absent)]);
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_value_that_another_client_damaged_spoils_no_other_renewal() {
    let server = RedisServer::start().await;
    let client = Client::new(&server.url());
    let ((damaged, _), (sound, grant)) = (client.take("damaged").await, client.take("sound").await);
    server.run(&["EVAL", r"redis.call('APPEND', 'damaged', '\255 a/b/1 ')", "0"]).await;

    let renewals = [with(Action::Renew, &damaged), with(Action::Renew, &sound)];
    let replies = client.store.apply(&renewals).await.unwrap();
    assert!(!is_granted(&replies[0]), "{replies:?}");
    assert_eq!(replies[1].clone().unwrap(), Reply::Granted { grant, valid_for: client.lease });
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn batches_are_pipelined_in_order() {
    let server = RedisServer::start().await;
    let (proxy, url) = server.proxied();
    let client = Client::new(&url);
    client.take("warm").await;
    server.run(&["CONFIG", "RESETSTAT"]).await;

    // Each try succeeds only if the withdrawal before it has been applied.
    let claims: Vec<_> = (0..20).map(|_| client.claim("key")).collect();
    let steps = claims.iter().flat_map(|op| [Action::Try, Action::Withdraw].map(|step| (step, op)));
    proxy.inject(Fault::Hold(Direction::Replies));
    let (replies, ()) =
        tokio::join!(join_all(steps.map(|(step, op)| client.send(step, op))), async {
            let calls = async || server.info("cmdstat_evalsha").await.unwrap_or_default();
            eventually("all have run", async || calls().await.starts_with("calls=40,")).await;
            proxy.heal();
        });
    assert!(replies.iter().step_by(2).all(is_granted));
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn flushed_scripts_do_no_harm() {
    let server = RedisServer::start().await;
    let client = Client::new(&server.url());
    let op = client.claim("key");
    for action in [Action::Queue, Action::Renew] {
        server.run(&["SCRIPT", "FLUSH"]).await;
        assert!(is_granted(&client.send(action, &op).await));
    }
    server.run(&["SCRIPT", "FLUSH"]).await;
    assert_eq!(client.store.inspect("key").await.unwrap().holders.len(), 1);
    server.run(&["SCRIPT", "FLUSH"]).await;
    assert_eq!(client.send(Action::Withdraw, &op).await.unwrap(), Reply::Absent);
    assert!(!server.query::<bool>(&["EXISTS", "key"]).await);
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_connection_that_was_given_up_on_is_not_used_again() {
    let server = RedisServer::start().await;
    let (proxy, url) = server.proxied();
    let client = Client::new(&url);
    let (op, _) = client.take("key").await;

    proxy.inject_open(Fault::Drop(Direction::Both));
    timeout(Duration::from_millis(100), client.send(Action::Renew, &op)).await.unwrap_err();
    let renewal = timeout(Duration::from_secs(20), client.send(Action::Renew, &op));
    assert!(is_granted(&renewal.await.expect("a new connection is opened")));
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_users_pool_survives_slow_replies_and_cut_connections_and_can_wake() {
    let server = RedisServer::start().await;
    let (proxy, url) = server.proxied();
    let manager = RedisConnectionManager::new(&*url).unwrap();
    let pool = Pool::builder().max_size(1).build(manager).await.unwrap();
    let subscriber = redis::Client::open(url).unwrap();
    let client = Client::on(RedisStore::from_pool(pool).subscribe_with(subscriber));
    let (op, _) = client.take("key").await;

    proxy.inject(Fault::Delay(Direction::Replies, Duration::from_millis(700)));
    assert!(is_granted(&client.send(Action::Renew, &op).await));
    proxy.heal();
    proxy.cut();
    eventually("it renews", async || is_granted(&client.send(Action::Renew, &op).await)).await;
    assert_matches!(client.wake_up(&mut client.listen(), "other").await, Signal::Leased { .. });
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_silent_subscription_promises_nothing_until_it_is_replaced() {
    let server = RedisServer::start().await;
    let (proxy, url) = server.proxied();
    let client = Client::new(&url);
    let mut signals = client.listen();
    client.take("held").await;
    let waiter = client.wait_for("held").await;
    signals.drain();

    assert_eq!(proxy.inject_matching("SUBSCRIBE", Fault::Drop(Direction::Both)), 1);
    assert_eq!(signals.next().await, Signal::CheckAll);
    let reply = client.send(Action::Queue, &waiter).await;
    assert_matches!(reply, Ok(Reply::Waiting { will_wake: false, .. }));

    proxy.heal();
    assert_eq!(signals.next().await, Signal::CheckAll);
    client.wake_up(&mut signals, "other").await;
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_forced_release_tells_the_holder() {
    let server = RedisServer::start().await;
    let client = Client::new(&server.url());
    let mut signals = client.listen();
    client.wake_up(&mut signals, "subscribed").await;
    let (op, _) = client.take("key").await;

    assert_eq!(Client::new(&server.url()).store.force_release("key").await.unwrap(), 1);
    while signals.next().await != Signal::Check(op.claim) {}
    assert_eq!(client.send(Action::Renew, &op).await.unwrap(), Reply::Absent);
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn with_memory_full_a_holder_still_renews_and_releases() {
    let server = RedisServer::start().await;
    let client = Client::new(&server.url());
    let (op, _) = client.take("held").await;
    server.run(&["CONFIG", "SET", "maxmemory", "1"]).await;

    assert_names(client.send(Action::Try, &client.claim("free")).await.unwrap_err(), "maxmemory");
    assert_names(client.store.check().await.unwrap_err(), "maxmemory");
    assert!(is_granted(&client.send(Action::Renew, &op).await));
    client.send(Action::Withdraw, &op).await.unwrap();
    assert!(!server.query::<bool>(&["EXISTS", "held"]).await);
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn only_a_waiter_whose_instance_listens_is_handed_its_full_lease() {
    let server = RedisServer::start().await;
    let (client, dead) = (Client::new(&server.url()), Client::new(&server.url()));
    let mut signals = client.listen();
    let signal = client.wake_up(&mut signals, "subscribed").await;
    assert_matches!(signal, Signal::Leased { valid_for: LONG, .. });

    for (waiter, name, listens) in [(&client, "heard", true), (&dead, "unheard", false)] {
        let (holder, _) = client.take(name).await;
        waiter.send(Action::Queue, &waiter.claim(name)).await.unwrap();
        client.send(Action::Withdraw, &holder).await.unwrap();
        let left: i64 = server.query(&["PTTL", name]).await;
        assert!(if listens { left > 60_000 } else { left <= 1001 }, "{name}: {left} ms");
    }
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_slow_connection_outlives_the_calls_that_gave_up_on_it() {
    let server = RedisServer::start().await;
    let (proxy, url) = server.proxied();
    let client = Client::new(&url);
    let op = client.claim("key");
    // The commands that vet the server take 2.5 s together, and no caller waits that long.
    proxy.inject(Fault::Delay(Direction::Replies, Duration::from_millis(1250)));
    eventually("the key is granted", async || {
        let reply = timeout(Duration::from_secs(2), client.send(Action::Try, &op)).await;
        reply.is_ok_and(|reply| is_granted(&reply))
    })
    .await;
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_connection_that_was_forgotten_in_a_quiet_time_costs_no_call() {
    let server = RedisServer::start().await;
    let (proxy, url) = server.proxied();
    let client = Client::new(&url);
    client.take("before").await;
    sleep(Duration::from_millis(2100)).await;
    proxy.inject_open(Fault::Drop(Direction::Both));

    let reply =
        timeout(Duration::from_secs(20), client.send(Action::Try, &client.claim("after"))).await;
    assert!(is_granted(&reply.expect("the dead connection is not waited for")));
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn an_address_that_moves_is_followed_although_the_old_server_stays_up() {
    let (old, new) = (RedisServer::start().await, RedisServer::start().await);
    let (address, url) = old.proxied();
    let (busy, idle) = (Client::new(&url), Client::new(&url));
    let _signals = busy.listen();
    let (held, _) = busy.take("held").await;
    idle.take("other").await;
    address.retarget(new.port());

    eventually("the holder moves", async || new.query(&["EXISTS", "tower-lock:_grants"]).await)
        .await;
    assert_eq!(busy.send(Action::Renew, &held).await.unwrap(), Reply::Absent);
    eventually("the idle one follows, and finds the new server closed", async || {
        idle.send(Action::Try, &idle.claim("held"))
            .await
            .is_err_and(|it| it.to_string().contains("lost"))
    })
    .await;
}
