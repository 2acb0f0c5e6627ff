//! Faults while a request waits in line.

use futures_util::future::join_all;
use tokio::time::sleep;
use tower_lock::{Key, Lease, store::WAITING_LEASE};

use crate::{
    scene::{KEY, LONG, NAME, SHORT, Scene, start},
    support::{
        process::eventually,
        proxy::{Direction, Fault},
    },
};

async fn subscriptions(scene: &Scene) -> usize {
    let channels: Vec<String> =
        scene.redis.query(&["PUBSUB", "CHANNELS", "tower-lock:wake:????????????????"]).await;
    channels.len() + scene.redis.query::<usize>(&["PUBSUB", "NUMPAT"]).await
}

/// A scene in which the locker has waited once, so that its subscription is in place.
async fn subscribed_scene() -> Scene {
    let scene = Scene::new(LONG).await;
    let holder = scene.enter(scene.rival.lock(KEY)).await;
    let waiter = start(scene.locker.lock(KEY));
    let channel = format!("*{}*", scene.locker.instance());
    eventually("the locker has subscribed", async || {
        !scene.redis.query::<Vec<String>>(&["PUBSUB", "CHANNELS", &channel]).await.is_empty()
    })
    .await;
    drop(holder);
    scene.admit(waiter).await.release().await.unwrap();
    scene
}

async fn assert_a_waiter_enters_on_release(scene: &Scene) {
    let holder = scene.enter(scene.rival.lock(KEY)).await;
    let waiter = start(scene.locker.lock(KEY));
    scene.sees(1, 1).await;
    holder.release().await.unwrap();
    scene.admit(waiter).await.release().await.unwrap();
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_waiter_that_enters_after_three_leases_has_a_full_one() {
    let scene = Scene::new(SHORT).await;
    let holder = scene.enter(scene.rival.lock(KEY)).await;
    let waiter = start(scene.locker.lock(KEY).lease(Lease::fixed(SHORT)));
    sleep(SHORT * 3).await;
    drop(holder);
    let guard = scene.admit(waiter).await;

    eventually("Redis has the full lease", async || {
        assert!(guard.is_held());
        scene.redis.query::<i64>(&["PTTL", NAME]).await > WAITING_LEASE.as_millis() as i64
    })
    .await;
    drop(guard);
    scene.finish().await;
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_release_before_the_subscription_is_ready_is_not_missed() {
    let scene = subscribed_scene().await;
    scene.proxy.inject_matching("SUBSCRIBE", Fault::Hold(Direction::Requests));
    let subscribing = scene.proxy.inject_once("SUBSCRIBE", Fault::Hold(Direction::Requests));
    scene.redis.run(&["CLIENT", "KILL", "TYPE", "pubsub"]).await;
    subscribing.fired().await;
    assert_a_waiter_enters_on_release(&scene).await;
    scene.finish().await;
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_waiter_enters_although_its_subscription_is_silent_or_cut() {
    let scene = subscribed_scene().await;
    for fault in [Fault::Drop(Direction::Replies), Fault::Cut] {
        let struck = scene.proxy.inject_matching("SUBSCRIBE", fault);
        assert!(struck > 0, "there was no subscription for {fault:?}");
        assert_a_waiter_enters_on_release(&scene).await;
    }
    scene.finish().await;
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_waiter_enters_when_the_holder_expires_in_silence() {
    let scene = Scene::new(LONG).await;
    let holder = scene.rival.lock(KEY).await.unwrap();
    let waiter = start(scene.locker.lock(KEY));
    scene.sees(1, 1).await;
    scene.redis.run(&["PEXPIRE", NAME, "1"]).await;

    let next = scene.admit(waiter).await;
    assert!(next.fence() > holder.fence());
    drop((holder, next));
    scene.finish().await;
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn two_thousand_contended_keys_need_few_connections_and_subscriptions() {
    const KEYS: usize = 2000;
    let scene = Scene::new(LONG).await;
    let keys = || (0..KEYS).map(|id| Key::new("item", id));
    let holders = join_all(keys().map(|key| scene.enter(scene.rival.lock(key)))).await;
    let mut patient: Vec<_> = keys().map(|key| start(scene.locker.lock(key))).collect();
    eventually("the last waiter is in line", async || {
        scene.rival.inspect(Key::new("item", KEYS - 1)).await.is_ok_and(|seen| seen.waiting == 1)
    })
    .await;
    assert!(subscriptions(&scene).await <= 2, "more than one subscription for an instance");

    patient.drain(..KEYS / 2).for_each(|waiter| waiter.abort());
    drop(holders);
    for waiter in patient {
        drop(scene.admit(waiter).await);
    }
    assert!(subscriptions(&scene).await <= 2, "more than one subscription for an instance");
    assert!(scene.proxy.connections() <= 32, "{} connections", scene.proxy.connections());
    scene.finish().await;
}
