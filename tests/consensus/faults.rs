//! Lost replies, late messages, forgotten claims and restarts, on one server.

use std::{assert_matches, pin::pin, time::Duration};

use tokio::time::{Instant, sleep, timeout};
use tower_lock::store::{Action, MAX_NAME_LEN, Mode, Op, Reply, Signal, Store};

use crate::{
    backend::Backend,
    instance::{Instance, grant_in, with},
    support::{
        process::eventually,
        proxy::{Direction, Fault, Proxy},
        zookeeper::ZooKeeperServer,
    },
};

on_both! {
    an_operation_whose_reply_was_lost_is_repeated_at_no_harm,
    a_try_that_is_being_taken_back_is_not_granted_when_repeated,
    a_forgotten_claim_ends_on_time_beside_a_renewed_one,
    a_dropped_store_keeps_the_validity_that_it_reported,
    a_waiter_whose_lease_ended_does_not_enter,
    a_claim_repeated_after_it_ended_does_not_inherit_its_old_grant,
    names_that_look_alike_do_not_block_each_other,
    contended_keys_share_a_connection_and_leave_nothing_behind,
    a_holder_and_the_rise_of_grants_survive_a_restart,
    a_store_outlives_the_runtime_that_it_connected_on,
    a_store_outlives_a_runtime_that_ended_while_it_was_connecting,
}

/// Lets `call` have one reply after another until `done`, so that it never reads the last.
async fn run_until(proxy: &Proxy, mut call: impl Future + Unpin, done: impl AsyncFn() -> bool) {
    eventually("the operation takes effect", async || {
        proxy.inject(Fault::Hold(Direction::Replies));
        let done = done().await;
        if !done {
            let answered = timeout(Duration::from_millis(100), &mut call).await.is_ok();
            assert!(!answered, "the call ended before it took effect");
        }
        proxy.heal();
        done
    })
    .await;
}

async fn lose_reply(instance: &Instance, proxy: &Proxy, op: &Op, done: impl AsyncFn() -> bool) {
    run_until(proxy, pin!(instance.send(op)), done).await;
    proxy.cut();
}

async fn an_operation_whose_reply_was_lost_is_repeated_at_no_harm<B: Backend>() {
    let server = B::start().await;
    let (proxy, url) = server.proxied();
    let (a, b) = (Instance::start::<B>(&url).await, Instance::start::<B>(&server.url()).await);

    let writer = a.queue("key");
    lose_reply(&a, &proxy, &writer, async || b.claims("key").await == (1, 0)).await;
    assert!(grant_in(a.send(&writer).await).is_some(), "the claim waits behind its first try");

    let reader = Op::new(Action::Renew, "key", writer.claim, Mode::Shared, writer.lease);
    let is_shared = async || b.store.inspect("key").await.unwrap().holders[0].mode == Mode::Shared;
    lose_reply(&a, &proxy, &reader, is_shared).await;
    assert!(grant_in(a.send(&reader).await).is_some(), "the downgrade lost the claim");

    let second = a.op(Action::Queue, "key", Mode::Shared);
    lose_reply(&a, &proxy, &second, async || b.claims("key").await == (2, 0)).await;
    assert!(grant_in(a.send(&second).await).is_some());
    assert_eq!(b.claims("key").await, (2, 0), "the repeat made a second claim");

    for (claim, left) in [(second, 1), (reader, 0)] {
        let withdrawal = with(Action::Withdraw, &claim);
        lose_reply(&a, &proxy, &withdrawal, async || b.claims("key").await == (left, 0)).await;
        a.send(&withdrawal).await;
    }
    assert_eq!(server.entries().await, 0);
}

async fn a_try_that_is_being_taken_back_is_not_granted_when_repeated<B: Backend>() {
    let server = B::start().await;
    let (proxy, url) = server.proxied();
    let (a, b) = (Instance::start::<B>(&url).await, Instance::start::<B>(&server.url()).await);
    let (holder, _) = b.take("key").await;

    let attempt = a.op(Action::Try, "key", Mode::Shared);
    let mut first = Box::pin(a.send(&attempt));
    run_until(&proxy, &mut first, async || b.claims("key").await == (1, 1)).await;
    // The reply gets through, and the removal that follows from it stays on its way.
    let removal = proxy.inject_once(attempt.claim.to_string(), Fault::Hold(Direction::Requests));
    tokio::select! {
        _ = first => {}
        () = removal.fired() => {}
    }

    b.withdraw(&holder).await;
    assert_eq!(a.send(&attempt).await, Reply::Absent, "granted despite a pending removal");
}

async fn a_forgotten_claim_ends_on_time_beside_a_renewed_one<B: Backend>() {
    let server = B::start().await;
    let instance = Instance::start::<B>(&server.url()).await;
    let (mut forgotten, mut renewed) = (instance.queue("forgotten"), instance.queue("renewed"));
    (forgotten.lease, renewed.lease) = (Duration::from_secs(4), Duration::from_secs(4));

    let sent = Instant::now();
    let replies = instance.send_all(&[forgotten, renewed.clone()]).await;
    let Reply::Granted { valid_for, .. } = replies[0] else { panic!("{replies:?}") };
    eventually("the forgotten claim ends", async || {
        assert!(grant_in(instance.renew(&renewed).await).is_some());
        sleep(Duration::from_millis(100)).await;
        instance.claims("forgotten").await == (0, 0)
    })
    .await;
    assert!(sent.elapsed() >= valid_for, "the claim ended before its {valid_for:?}");
    assert!(grant_in(instance.renew(&renewed).await).is_some());
}

async fn a_dropped_store_keeps_the_validity_that_it_reported<B: Backend>() {
    let server = B::start().await;
    let lease = Duration::from_secs(3);
    let observer = Instance::start::<B>(&server.url()).await;
    let holder = Instance::with_default_lease::<B>(&server.url(), lease).await;
    let mut claim = holder.queue("key");
    // More than a ZooKeeper session of that length can promise.
    claim.lease = lease * 2;

    let sent = Instant::now();
    let Reply::Granted { valid_for, .. } = holder.send(&claim).await else { panic!("not granted") };
    drop(holder);
    observer.sees("key", (0, 0)).await;
    assert!(sent.elapsed() >= valid_for, "the claim ended before its {valid_for:?}");
}

async fn a_waiter_whose_lease_ended_does_not_enter<B: Backend>() {
    let server = B::start().await;
    let (proxy, url) = server.proxied();
    let rival = Instance::start::<B>(&server.url()).await;

    for (name, holder_leaves_first) in [("late news", true), ("late holder", false)] {
        let mut waiter = Instance::with_default_lease::<B>(&url, Duration::from_secs(3)).await;
        let (holder, _) = rival.take(name).await;
        let claim = waiter.queue(name);
        eventually("the waiter watches the key", async || {
            assert_matches!(waiter.send(&claim).await, Reply::Waiting { .. });
            server.watches().await > 0
        })
        .await;
        sleep(Duration::from_millis(200)).await;

        proxy.inject(Fault::Hold(Direction::Replies));
        if !holder_leaves_first {
            rival.sees(name, (1, 0)).await;
        }
        rival.withdraw(&holder).await;
        rival.sees(name, (0, 0)).await;
        rival.take(name).await;
        proxy.heal();

        assert_eq!(waiter.renew(&claim).await, Reply::Absent);
        while let Ok(Some(signal)) =
            timeout(Duration::from_millis(200), waiter.signals.recv()).await
        {
            assert!(
                !matches!(signal, Signal::Granted { .. } | Signal::Leased { .. }),
                "{name}: woken into a held key"
            );
        }
        eventually("the watch has ended", async || server.watches().await == 0).await;
    }
}

async fn a_claim_repeated_after_it_ended_does_not_inherit_its_old_grant<B: Backend>() {
    let server = B::start().await;
    let url = server.url();
    let (late, rival) = (Instance::start::<B>(&url).await, Instance::start::<B>(&url).await);
    let (holder, _) = rival.take("key").await;
    // A grant may give the claim its whole lease, which the test then has to sit out.
    let mut claim = late.queue("key");
    claim.lease = Duration::from_secs(3);
    late.send(&claim).await;
    eventually("the waiter watches the key", async || {
        assert_eq!(grant_in(late.send(&claim).await), None);
        server.watches().await > 0
    })
    .await;

    // The claim is granted and ends unrenewed. ZooKeeper then numbers the line afresh.
    rival.withdraw(&holder).await;
    eventually("nothing is left", async || server.entries().await == 0).await;
    rival.take("key").await;
    assert_eq!(grant_in(late.send(&claim).await), None, "granted beside the holder");
}

async fn names_that_look_alike_do_not_block_each_other<B: Backend>() {
    let server = B::start().await;
    let instance = Instance::start::<B>(&server.url()).await;
    let (first, _) = instance.take("orders").await;

    let inside = format!("orders/{}", first.claim);
    let short = ["orders/1", "orders/", "Orders", "orders ", "orders\0", "orders.lock", &inside];
    let odd = ["", ".", "..", "/", "%2F", "🔒", "fence.floor", "6:orders"];
    let mut batch: Vec<_> = short.iter().chain(&odd).map(|name| instance.queue(name)).collect();
    // A full batch of the longest names, which differ only at their end.
    let filler = "\u{e9}".repeat(MAX_NAME_LEN / 2 - 2);
    let longest =
        (0..instance.store.capabilities().max_batch).map(|end| format!("{filler}{end:04}"));
    batch.splice(0..0, longest.map(|name| instance.queue(&name)));

    for (op, reply) in batch.iter().zip(instance.send_all(&batch).await) {
        assert!(grant_in(reply).is_some(), "{:?} got {reply:?}", op.name());
    }
    assert_eq!(instance.claims("orders").await, (1, 0));
}

async fn contended_keys_share_a_connection_and_leave_nothing_behind<B: Backend>() {
    const KEYS: usize = 50;
    let server = B::start().await;
    let (proxy, url) = server.proxied();
    let (holder, mut waiter) =
        (Instance::start::<B>(&server.url()).await, Instance::start::<B>(&url).await);
    let claims =
        |one: &Instance| (0..KEYS).map(|key| one.queue(&key.to_string())).collect::<Vec<_>>();
    let withdrawals =
        |ops: &[Op]| ops.iter().map(|op| with(Action::Withdraw, op)).collect::<Vec<_>>();
    let (held, waiting) = (claims(&holder), [claims(&waiter), claims(&waiter)].concat());

    holder.send_all(&held).await;
    eventually("each key has one watch, on one connection", async || {
        waiter.send_all(&waiting).await;
        (server.watches().await, proxy.connections()) == (KEYS, 1)
    })
    .await;
    holder.send_all(&withdrawals(&held)).await;
    let is_woken = async || waiter.signals.try_recv().is_ok_and(|it| it != Signal::CheckAll);
    eventually("a waiter is woken", is_woken).await;

    waiter.send_all(&withdrawals(&waiting)).await;
    eventually("nothing is left", async || {
        (server.watches().await, server.entries().await) == (0, 0)
    })
    .await;
}

async fn a_holder_and_the_rise_of_grants_survive_a_restart<B: Backend>() {
    let server = B::start().await;
    let instance = Instance::start::<B>(&server.url()).await;
    let (claim, before) = instance.take("key").await;

    server.restart().await;
    assert_eq!(grant_in(instance.renew(&claim).await), Some(before));
    instance.withdraw(&claim).await;
    server.restart().await;
    assert!(instance.take("key").await.1 > before);
}

async fn a_store_outlives_the_runtime_that_it_connected_on<B: Backend>() {
    let server = B::start().await;
    let url = server.url();
    let elsewhere = std::thread::spawn(move || {
        tokio::runtime::Runtime::new().unwrap().block_on(Instance::start::<B>(&url))
    });
    elsewhere.join().unwrap().take("key").await;
}

async fn a_store_outlives_a_runtime_that_ended_while_it_was_connecting<B: Backend>() {
    let server = B::start().await;
    let (proxy, url) = server.proxied();
    proxy.inject(Fault::Hold(Direction::Replies));
    let elsewhere = std::thread::spawn(move || {
        let store = B::store(&url).unwrap();
        let check = async { timeout(Duration::from_millis(200), store.check()).await };
        assert!(tokio::runtime::Runtime::new().unwrap().block_on(check).is_err());
        store
    });
    let store = elsewhere.join().unwrap();
    proxy.heal();
    eventually("the store is healthy", async || store.check().await.is_ok()).await;
}

#[tokio::test]
#[ignore = "needs zookeeper"]
async fn a_full_zookeeper_session_refuses_new_claims_and_serves_the_rest() {
    let server = ZooKeeperServer::start().await;
    let url = format!("{}/{}", server.url(), "r".repeat(2000));
    let instance = Instance::start::<ZooKeeperServer>(&url).await;
    // With that root, these paths come to more than a megabyte.
    let claims: Vec<_> = (0..520).map(|key| instance.queue(&key.to_string())).collect();
    let mut granted = 0;
    for batch in claims.chunks(40) {
        granted += instance.store.apply(batch).await.unwrap().iter().flatten().count();
    }
    assert!((350..400).contains(&granted), "{granted} claims were placed");

    let extra = instance.queue("one more");
    let batch = [
        extra.clone(),
        with(Action::Renew, &claims[0]),
        claims[1].clone(),
        with(Action::Withdraw, &claims[2]),
        with(Action::Withdraw, &claims[3]),
    ];
    let replies = instance.store.apply(&batch).await.unwrap();
    let [Err(full), Ok(Reply::Granted { .. }), Ok(Reply::Granted { .. }), Ok(_), Ok(_)] =
        &replies[..]
    else {
        panic!("{replies:?}");
    };
    assert!(full.is_transient() && full.to_string().contains("800 KB"), "{full}");
    assert!(grant_in(instance.send(&extra).await).is_some(), "the withdrawals made no room");
}

#[tokio::test]
#[ignore = "needs zookeeper"]
async fn a_change_of_the_zookeeper_session_has_all_claims_checked() {
    let server = ZooKeeperServer::start().await;
    let (proxy, url) = server.proxied();
    let mut instance = Instance::start::<ZooKeeperServer>(&url).await;
    instance.take("key").await;
    while instance.signals.try_recv().is_ok() {}

    proxy.cut();
    let signal = timeout(Duration::from_secs(15), instance.signals.recv()).await;
    assert_eq!(signal, Ok(Some(Signal::CheckAll)));
}
