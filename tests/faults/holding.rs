//! Faults during a hold and its release.

use std::assert_matches;

use futures_util::future::join_all;
use tokio::time::sleep;
use tower_lock::{Error, Guard};

use crate::{
    scene::{KEY, LONG, NAME, SHORT, Scene, assert_lost, settings},
    support::{
        process::eventually,
        proxy::{Direction, Fault, Trigger},
    },
};

/// Resets the next requests about the key: more of them than the store repeats on its own.
fn reset_several_times(scene: &Scene) -> Trigger {
    scene.proxy.inject_once(NAME, Fault::Cut);
    scene.proxy.inject_once(NAME, Fault::Cut);
    scene.proxy.inject_once(NAME, Fault::Cut)
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_release_that_meets_resets_still_frees_the_key() {
    let scene = Scene::new(LONG).await;
    let guard = scene.enter(scene.locker.lock(KEY)).await;
    let last_reset = reset_several_times(&scene);
    drop(guard);
    last_reset.fired().await;
    scene.sees(0, 0).await;
    scene.finish().await;
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_holder_learns_that_another_came_and_went_between_two_renewals() {
    let scene = Scene::new(SHORT * 2).await;
    let first = scene.enter(scene.locker.lock(KEY)).await;
    scene.hold_next(Direction::Requests);
    scene.redis.run(&["DEL", NAME]).await;
    let second = scene.rival.lock(KEY).await.unwrap();
    assert!(second.fence() > first.fence());
    second.release().await.unwrap();
    scene.proxy.heal();

    assert_lost(&first).await;
    assert!(!scene.exists(NAME).await, "the lost key was taken again");
    assert_matches!(first.release().await, Err(Error::Lost));
    scene.finish().await;
}

/// A scene whose lease leaves time for a fault between a renewal and the end.
async fn roomy_scene(args: &[&str]) -> Scene {
    Scene::with(args, async |url| settings(SHORT * 3).connect(url).await).await
}

/// Checks that a hold whose first renewal has just failed is renewed after all.
async fn assert_renewed(scene: &Scene, guard: Guard) {
    eventually("a renewal gets through", async || {
        assert!(guard.is_held());
        let left: i64 = scene.redis.query(&["PTTL", NAME]).await;
        left > (SHORT * 5 / 2).as_millis() as i64
    })
    .await;
    guard.release().await.unwrap();
}

/// Lets the held renewal arrive while Redis answers everything with `code`.
async fn deliver_during(scene: &Scene, code: &str) {
    eventually(&format!("Redis answers {code}"), async || {
        let reply = scene.redis.try_query::<bool>(&["EXISTS", NAME]).await;
        reply.is_err_and(|error| error.code() == Some(code))
    })
    .await;
    let replies = scene.proxy.bytes(Direction::Replies);
    scene.proxy.heal();
    eventually("it is answered", async || scene.proxy.bytes(Direction::Replies) > replies).await;
}

async fn assert_a_script_was_rejected(scene: &Scene) {
    let stats = scene.redis.info("cmdstat_evalsha").await.unwrap();
    assert!(!stats.contains("rejected_calls=0"), "the renewal missed the fault: {stats}");
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_renewal_that_meets_resets_is_retried() {
    let scene = roomy_scene(&[]).await;
    let guard = scene.enter(scene.locker.lock(KEY)).await;
    reset_several_times(&scene).fired().await;
    assert_renewed(&scene, guard).await;
    scene.finish().await;
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_renewal_that_meets_a_busy_server_is_retried() {
    let scene = roomy_scene(&["--lua-time-limit", "100"]).await;
    let guard = scene.enter(scene.locker.lock(KEY)).await;
    scene.hold_next(Direction::Requests).fired().await;
    let (killed, ()) =
        tokio::join!(scene.redis.try_query::<()>(&["EVAL", "while true do end", "0"]), async {
            deliver_during(&scene, "BUSY").await;
            scene.redis.run(&["SCRIPT", "KILL"]).await;
        });
    assert!(killed.is_err());

    assert_a_script_was_rejected(&scene).await;
    assert_renewed(&scene, guard).await;
    scene.finish().await;
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_renewal_that_meets_a_loading_server_is_retried() {
    let slow_loading = "--enable-debug-command yes --rdbcompression no --key-load-delay 10000 \
                        --loading-process-events-interval-bytes 1024";
    let scene = roomy_scene(&slow_loading.split(' ').collect::<Vec<_>>()).await;
    let fill = "for key = 1, 100 do redis.call('SET', key, string.rep('x', 1024)) end";
    let mut ballast = scene.redis.connection().await.unwrap();
    redis::cmd("SELECT").arg(1).exec_async(&mut ballast).await.unwrap();
    redis::cmd("EVAL").arg(fill).arg(0).exec_async(&mut ballast).await.unwrap();
    drop(ballast);

    let guard = scene.enter(scene.locker.lock(KEY)).await;
    scene.hold_next(Direction::Requests).fired().await;
    tokio::join!(scene.redis.run(&["DEBUG", "RELOAD"]), deliver_during(&scene, "LOADING"));

    assert_a_script_was_rejected(&scene).await;
    assert_renewed(&scene, guard).await;
    scene.finish().await;
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn the_end_of_a_lost_hold_does_not_stop_the_renewal_of_the_next() {
    let scene = Scene::new(SHORT).await;
    let old = scene.enter(scene.locker.lock(KEY)).await;
    scene.redis.run(&["DEL", NAME]).await;
    assert_lost(&old).await;

    let new = scene.enter(scene.locker.lock(KEY)).await;
    drop(old);
    sleep(SHORT * 3 / 2).await;
    scene.assert_busy(&scene.rival).await;
    new.release().await.unwrap();
    scene.finish().await;
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_key_of_another_type_fails_alone_in_its_batch() {
    let scene = Scene::new(SHORT).await;
    scene.redis.run(&["RPUSH", "lock:list", "item"]).await;
    let batch = ["spoilt", "list", KEY, "other"].map(|key| scene.locker.lock(key).into_future());
    let [spoilt, list, first, second] = join_all(batch).await.try_into().unwrap();
    let Err(Error::Unavailable(cause)) = list else { panic!("{list:?}") };
    assert!(cause.to_string().contains("WRONGTYPE"), "{cause}");

    let spoilt = spoilt.unwrap();
    let spoil = "redis.call('DEL', KEYS[1]) redis.call('RPUSH', KEYS[1], 'item')";
    scene.redis.run(&["EVAL", spoil, "1", "lock:spoilt"]).await;
    sleep(SHORT * 3 / 2).await;
    assert!(!spoilt.is_held());
    drop(spoilt);
    for guard in [first, second] {
        scene.witness(guard.unwrap()).release().await.unwrap();
    }

    assert_eq!(scene.redis.query::<u32>(&["DEL", "lock:list", "lock:spoilt"]).await, 2);
    scene.finish().await;
}
