use std::{assert_matches, time::Duration};

use tokio::time::{Instant, advance, sleep, timeout};
use tower_lock::{Error, Lease, Settings, store::Action};

use crate::world::{World, ms, queue, secs};

#[tokio::test(start_paused = true)]
async fn a_lease_is_renewed_each_third_until_the_hold_limit() {
    let world = World::default();
    let locker = world.locker();
    let guard = locker.lock("k").await.unwrap();
    let start = Instant::now();
    world.batches();
    guard.lost().await;
    assert_eq!(start.elapsed(), secs(300));
    assert!((89..=90).contains(&world.batches().len()));
    assert_matches!(guard.release().await, Err(Error::Lost));
    world.assert_idle().await;
}

#[tokio::test(start_paused = true)]
async fn a_fixed_lease_is_lost_before_anyone_else_enters() {
    let world = World::default();
    let guard = world.locker().lock("k").lease(Lease::fixed(secs(2))).await.unwrap();
    sleep(ms(1900)).await;
    assert!(guard.is_held());
    assert_eq!(world.batches(), [[Action::Queue]]);
    let _next = world.locker().lock("k").await.unwrap();
    assert!(!guard.is_held());
}

#[tokio::test(start_paused = true)]
async fn a_fixed_lease_counts_from_entry_however_long_the_wait_was() {
    let world = World::default();
    let blocker = world.locker().lock("b").await.unwrap();
    let locker = world.locker_with(Settings::new().lease(Lease::fixed(secs(3))).wait(secs(60)));
    let waiters = [queue(locker.lock_all(["a", "b"])).await, queue(locker.lock("a")).await];
    sleep(secs(8)).await;
    drop(blocker);
    for waiter in waiters {
        let guard = waiter.await.unwrap().unwrap();
        let entered = Instant::now();
        guard.lost().await;
        assert!((ms(2900)..=secs(3)).contains(&entered.elapsed()), "{:?}", entered.elapsed());
    }
}

#[tokio::test(start_paused = true)]
async fn a_holder_rides_out_a_short_outage_and_is_told_of_a_long_one_in_time() {
    let world = World::default();
    let guard = world.locker().lock("k").await.unwrap();
    world.store.set_down(true);
    sleep(secs(9)).await;
    world.store.set_down(false);
    sleep(secs(9)).await;
    assert!(guard.is_held());

    world.store.set_down(true);
    guard.lost().await;
    assert_eq!(world.store.keys_in_use(), 1, "the holder must hear before the store frees the key");
}

#[tokio::test(start_paused = true)]
async fn validity_counts_from_when_the_request_was_sent() {
    let world = World::default();
    world.delay_replies(ms(400));
    let guard = world.locker().lock("k").lease(Lease::fixed(secs(1))).await.unwrap();
    guard.lost().await;
    assert_eq!(world.store.keys_in_use(), 1);
}

#[tokio::test(start_paused = true)]
async fn a_grant_that_arrives_after_its_lease_does_not_enter() {
    let world = World::default();
    world.delay_replies(ms(1500));
    let outcome = world.locker().lock("k").lease(secs(1)).await;
    assert_matches!(outcome, Err(Error::Unavailable(_)));
}

#[tokio::test(start_paused = true)]
async fn a_holder_that_was_paused_past_its_lease_knows_at_once_and_for_good() {
    let world = World::default();
    let guard = world.locker().lock("k").await.unwrap();
    advance(ms(9950)).await;
    assert!(!guard.is_held());
    sleep(secs(1)).await;
    assert!(!guard.is_held());
    assert_matches!(guard.lock("k").await, Err(Error::Lost));
}

#[tokio::test(start_paused = true)]
async fn a_new_hold_outlives_the_lost_one_before_it() {
    let world = World::default();
    let locker = world.locker();
    let old = locker.lock("k").await.unwrap();
    world.store.lose_leases();
    old.lost().await;
    let new = locker.lock("k").await.unwrap();
    assert!(new.fence() > old.fence());
    drop(old);
    sleep(secs(60)).await;
    assert!(new.is_held());
    assert_matches!(world.locker().try_lock("k").await, Err(Error::Busy));
}

#[tokio::test(start_paused = true)]
async fn a_failed_release_is_reported_and_retried() {
    let world = World::default();
    let guard = world.locker().lock("k").await.unwrap();
    world.store.set_down(true);
    assert_matches!(guard.release().await, Err(Error::Unavailable(_)));
    world.store.set_down(false);
    world.assert_idle().await;
}

#[tokio::test(start_paused = true)]
async fn work_that_outlives_its_hold_is_told() {
    let locker = World::default().locker();
    let lease = Lease::default().max_hold(Duration::MAX);
    let guard = locker.lock("k").lease(lease).wait(Duration::MAX).await.unwrap();
    let hold = guard.hold();
    let work = tokio::spawn(async move { hold.lost().await });
    sleep(secs(3600)).await;
    assert!(!work.is_finished());
    drop(guard);
    sleep(ms(1)).await;
    assert!(work.is_finished());
}

#[tokio::test(start_paused = true)]
async fn a_hold_rides_out_a_stall_of_half_its_lease_right_after_a_hand_off() {
    let world = World::default();
    let guard = world.locker().lock("k").await.unwrap();
    let waiter = queue(world.locker().lock("k")).await;
    sleep(secs(2)).await;
    drop(guard);
    let guard = waiter.await.unwrap().unwrap();
    world.store.set_down(true);
    sleep(secs(5)).await;
    world.store.set_down(false);
    sleep(secs(20)).await;
    assert!(guard.is_held());
}

#[tokio::test(start_paused = true)]
async fn a_set_does_not_enter_on_a_key_that_has_less_than_half_its_lease_left() {
    let world = World::default();
    let locker = world.locker_with(Settings::new().wait(secs(60)));
    let blocker = locker.lock("b").await.unwrap();
    let mut set = Box::pin(locker.lock_all(["a", "b"]).into_future());
    assert!(timeout(ms(10), &mut set).await.is_err());
    drop(blocker);
    // The set has both keys, but its task is slow to notice.
    sleep(ms(10)).await;
    world.store.set_down(true);
    sleep(secs(6)).await;
    assert!(timeout(secs(1), &mut set).await.is_err(), "it entered with 4 s of 10 left");
    world.store.set_down(false);
    assert!(set.await.unwrap().is_held());
}
