//! Faults between asking for a lock and entering it.

use std::{assert_matches, time::Duration};

use bb8_redis::{RedisConnectionManager, bb8::Pool};
use futures_util::FutureExt;
use tokio::time::sleep;
use tower_lock::{Error, store::RedisStore};

use crate::{
    scene::{KEY, LONG, NAME, SHORT, Scene, settings, start},
    support::{
        process::{PATIENCE, eventually},
        proxy::{Direction, Fault},
    },
};

/// A scene whose locker still reads a reply however late it comes.
async fn patient_scene(lease: Duration) -> Scene {
    Scene::with(&[], async |url| settings(lease).store_timeout(PATIENCE).connect(url).await).await
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_request_dropped_at_any_point_leaves_the_key_free() {
    let scene = patient_scene(LONG).await;
    let polled_once = || {
        let mut locking = scene.locker.lock(KEY).into_future();
        assert!((&mut locking).now_or_never().is_none());
        locking
    };
    let key_is_free = async || {
        scene.proxy.heal();
        // Long enough for what was held back to arrive, and to do harm if it can.
        sleep(SHORT / 10).await;
        scene.enter(scene.rival.lock(KEY)).await.release().await.unwrap();
    };

    // Before anything is sent.
    drop(scene.locker.lock(KEY).into_future());
    drop(polled_once());
    key_is_free().await;

    // With the request on its way.
    let held = scene.hold_next(Direction::Requests);
    let locking = polled_once();
    held.fired().await;
    drop(locking);
    sleep(SHORT / 10).await;
    key_is_free().await;

    // With the grant on its way.
    scene.hold_next(Direction::Replies);
    let locking = polled_once();
    scene.sees(1, 0).await;
    drop(locking);
    key_is_free().await;

    // Granted, but never polled again.
    let locking = polled_once();
    scene.sees(1, 0).await;
    sleep(SHORT / 10).await;
    drop(locking);
    key_is_free().await;

    // In line, with the wake-up on its way.
    let holder = scene.enter(scene.rival.lock(KEY)).await;
    let locking = polled_once();
    scene.sees(1, 1).await;
    scene.proxy.inject(Fault::Hold(Direction::Replies));
    holder.release().await.unwrap();
    drop(locking);
    key_is_free().await;

    scene.finish().await;
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn an_acquire_whose_reply_is_lost_is_resent_and_holds_once() {
    let scene = Scene::new(LONG).await;
    for fault in [Fault::CutAtReply, Fault::Drop(Direction::Replies)] {
        let lost_reply = scene.proxy.inject_once(NAME, fault);
        let guard = scene.enter(scene.locker.lock(KEY)).await;
        assert!(lost_reply.has_fired());
        scene.sees(1, 0).await;

        guard.release().await.unwrap();
        assert!(!scene.exists(NAME).await, "one release did not free the key after {fault:?}");
    }
    scene.finish().await;
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn on_a_pool_of_one_a_late_reply_does_not_grant_another_key() {
    const STORE_TIMEOUT: Duration = Duration::from_secs(1);
    let scene = Scene::with(&[], async |url| {
        let manager = RedisConnectionManager::new(url).unwrap();
        // With no lifetimes, the pool has no reaper task to outlast the scene.
        let pool = Pool::builder().max_size(1).idle_timeout(None).max_lifetime(None);
        let pool = pool.build_unchecked(manager);
        settings(LONG).store_timeout(STORE_TIMEOUT).build(RedisStore::from_pool(pool))
    })
    .await;
    let holder = scene.enter(scene.rival.lock(KEY)).await;

    // The reply comes once before and once after the locker has given up on it.
    for delay in [STORE_TIMEOUT / 5, STORE_TIMEOUT * 3 / 2] {
        scene.proxy.inject_once("lock:free", Fault::Hold(Direction::Replies));
        let cancelled = start(scene.locker.lock("free"));
        eventually("the free key is granted", async || scene.exists("lock:free").await).await;
        cancelled.abort();

        let second = start(scene.locker.lock(KEY));
        sleep(delay).await;
        scene.proxy.heal();
        scene.sees(1, 1).await;
        assert!(!second.is_finished(), "{:?}", second.await);
        second.abort();
        eventually("the free key is free", async || !scene.exists("lock:free").await).await;
        scene.sees(1, 0).await;
    }
    drop(holder);
    scene.finish().await;
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_grant_that_arrives_after_its_lease_does_not_enter() {
    let scene = patient_scene(SHORT).await;
    scene.hold_next(Direction::Replies);
    let late = start(scene.locker.lock(KEY));
    scene.sees(1, 0).await;
    // So that no renewal on another connection saves the claim.
    scene.proxy.inject(Fault::Hold(Direction::Both));
    let holder = scene.enter(scene.rival.lock(KEY)).await;

    scene.proxy.heal();
    sleep(SHORT / 4).await;
    assert!(!late.is_finished(), "{:?}", late.await);
    drop(holder);
    drop(scene.admit(late).await);
    scene.finish().await;
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_plain_set_nx_client_and_the_locker_exclude_each_other() {
    let scene = Scene::new(LONG).await;
    let set_nx = async || {
        let command = ["SET", NAME, "their-token", "NX", "PX", "120000"];
        scene.redis.query::<Option<String>>(&command).await.is_some()
    };
    for acquire in [scene.locker.lock(KEY), scene.locker.lock(KEY).shared()] {
        let guard = acquire.await.unwrap();
        assert!(!set_nx().await);
        guard.release().await.unwrap();
    }

    assert!(set_nx().await);
    scene.assert_busy(&scene.locker).await;
    assert_matches!(scene.locker.try_lock(KEY).shared().await, Err(Error::Busy));
    let waiter = start(scene.locker.lock(KEY));
    scene.sees(1, 1).await;
    assert_eq!(scene.redis.query::<String>(&["GET", NAME]).await, "their-token");

    scene.redis.run(&["DEL", NAME]).await;
    drop(scene.admit(waiter).await);
    scene.finish().await;
}
