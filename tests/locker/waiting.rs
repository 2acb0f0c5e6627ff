use std::{assert_matches, collections::BTreeSet, time::Duration};

use futures_util::FutureExt;
use tokio::{
    task::JoinSet,
    time::{Instant, sleep, timeout},
};
use tower_lock::{Error, Settings, Wait};

use crate::world::{World, ms, queue, secs};

#[tokio::test(start_paused = true)]
async fn a_held_key_is_busy_after_five_seconds() {
    let world = World::default();
    let (here, there) = (world.locker(), world.locker());
    let guard = here.lock("k").await.unwrap();
    for locker in [&here, &there] {
        let start = Instant::now();
        assert_matches!(locker.lock("k").await, Err(Error::Busy));
        assert_eq!(start.elapsed(), secs(5));
        assert_matches!(locker.try_lock("k").await, Err(Error::Busy));
        assert!(start.elapsed() < secs(5) + ms(10));
    }
    drop(guard);
    world.assert_idle().await;
}

#[tokio::test(start_paused = true)]
async fn attempts_give_up_at_jittered_times_within_their_range() {
    let world = World::default();
    let _guard = world.locker().lock("k").await.unwrap();
    let locker = world.locker_with(Settings::new().wait(Wait::attempts(3, ms(100)..=ms(500))));
    let mut waits = BTreeSet::new();
    for _ in 0..20 {
        let start = Instant::now();
        assert_matches!(locker.lock("k").await, Err(Error::Busy));
        waits.insert(start.elapsed());
    }
    assert!(waits.len() > 10 && waits.iter().all(|wait| (ms(200)..=ms(1001)).contains(wait)));
}

#[tokio::test(start_paused = true)]
async fn a_store_that_is_down_or_silent_is_not_busy_and_recovers() {
    let world = World::default();
    let locker = world.locker();
    world.store.set_down(true);
    let start = Instant::now();
    assert_matches!(locker.try_lock("k").await, Err(Error::Unavailable(_)));
    assert!(start.elapsed() < ms(20));
    let error = locker.lock("k").wait(secs(1)).await.unwrap_err();
    assert!(error.to_string().contains("set down"), "{error}");
    assert!(locker.health().await.is_err());

    let waiter = queue(locker.lock("k")).await;
    world.store.set_down(false);
    drop(waiter.await.unwrap().unwrap());

    world.delay_replies(secs(3600));
    let start = Instant::now();
    assert_matches!(locker.lock("other").wait(ms(300)).await, Err(Error::Unavailable(_)));
    assert_eq!(start.elapsed(), secs(2), "the first answer has `store_timeout`");
    world.delay_replies(Duration::ZERO);
    sleep(secs(3)).await;
    world.assert_idle().await;
}

#[tokio::test(start_paused = true)]
async fn a_store_set_busy_refuses_until_it_is_cleared() {
    let world = World::default();
    let locker = Settings::new().build(world.store.clone()).unwrap();
    world.store.set_busy(true);
    assert_matches!(locker.try_lock("k").await, Err(Error::Busy));
    assert_matches!(locker.lock("k").await, Err(Error::Busy));
    let waiter = queue(locker.lock("k")).await;
    world.store.set_busy(false);
    assert!(waiter.await.unwrap().is_ok());
}

#[tokio::test(start_paused = true)]
async fn too_many_waiters_are_refused_at_once() {
    let world = World::default();
    let locker = world.locker_with(Settings::new().max_waiters_per_key(2).max_waiters(3));
    let _held = locker.lock_all(["a", "b"]).await.unwrap();
    let _waiters = [queue(locker.lock("a")).await, queue(locker.lock("a").strict_order()).await];
    let at_once = |key| locker.lock(key).into_future().now_or_never();
    assert_matches!(at_once("a"), Some(Err(Error::Overloaded)));
    assert!(locker.lock("free").await.is_ok());
    let _third = queue(locker.lock("b")).await;
    assert_matches!(at_once("free"), Some(Err(Error::Overloaded)));
}

#[tokio::test(start_paused = true)]
async fn a_request_dropped_at_any_moment_leaves_nothing() {
    let world = World::default();
    let (here, there) = (world.locker(), world.locker());
    for moment in 0..12 {
        let guard = there.lock("taken").await.unwrap();
        let requests = async { tokio::join!(here.lock("free"), here.lock("taken")) };
        let holder = async {
            sleep(ms(5)).await;
            drop(guard);
        };
        drop(tokio::join!(timeout(ms(moment), requests), holder));
        world.assert_idle().await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_try_is_never_refused_because_of_a_guard_just_dropped() {
    let world = World::default();
    let (here, there) = (world.locker(), world.locker());
    for _ in 0..5 {
        drop(here.try_lock("k").await.unwrap());
        here.try_lock("k").await.unwrap().release().await.unwrap();
        there.try_lock("k").await.unwrap().release().await.unwrap();
    }
}

#[tokio::test(start_paused = true)]
async fn an_instance_keeps_its_place_while_its_front_waiters_time_out() {
    let world = World::default();
    let (holder, crowded, late) = (world.locker(), world.locker(), world.locker());
    let guard = holder.lock("k").await.unwrap();
    let mut crowd = JoinSet::new();
    let mut latecomer = None;
    for arrival in 0..100 {
        crowd.spawn(crowded.lock("k").wait(ms(50)).into_future());
        sleep(ms(10)).await;
        if arrival == 3 {
            latecomer = Some(tokio::spawn(late.lock("k").into_future()));
        }
    }
    drop(guard);
    sleep(ms(5)).await;
    let holders = holder.inspect("k").await.unwrap().holders;
    assert_eq!(holders[0].instance, Some(crowded.instance()));
    drop(crowd);
    assert!(latecomer.unwrap().await.unwrap().is_ok());
}

#[tokio::test(start_paused = true)]
async fn a_try_is_not_refused_by_an_answer_older_than_itself() {
    let world = World::default();
    let (here, there) = (world.locker(), world.locker());
    let guard = here.try_lock("k").await.unwrap();
    world.delay_replies(ms(100));
    let early = queue(there.try_lock("k")).await;
    world.delay_replies(Duration::ZERO);
    guard.release().await.unwrap();
    assert!(there.try_lock("k").await.is_ok());
    assert_matches!(early.await.unwrap(), Err(Error::Busy));
}

#[tokio::test(start_paused = true)]
async fn a_try_does_not_starve_behind_a_stream_of_releases() {
    let locker = World::default().locker();
    let mut readers = Vec::new();
    for _ in 0..100 {
        readers.push(locker.lock("k").shared().await.unwrap());
    }
    tokio::spawn(async move {
        while readers.pop().is_some() {
            sleep(ms(1)).await;
        }
    });
    sleep(ms(5)).await;
    let start = Instant::now();
    assert!(locker.try_lock("k").shared().await.is_ok());
    assert!(start.elapsed() <= ms(4));
}

#[tokio::test(start_paused = true)]
async fn a_set_that_does_not_wait_is_refused_only_once_its_other_keys_are_free() {
    let world = World::default();
    let _taken = world.locker().lock("b").await.unwrap();
    let refused = world.locker().lock_all(["a", "b", "c"]).wait(Wait::NEVER).await;
    assert_matches!(refused, Err(Error::Busy));
    assert_eq!(world.store.keys_in_use(), 1);
}

#[tokio::test(start_paused = true)]
async fn any_wait_gets_a_free_key_as_no_wait_does() {
    let world = World::with_round_trip(ms(20));
    let locker = world.locker();
    for wait in [0, 1, 5, 19, 21, 39].map(ms) {
        let requests = [
            locker.lock("k"),
            locker.lock("k").strict_order(),
            locker.lock("k").permits(2),
            locker.lock_all(["j", "k", "l"]),
        ];
        for request in requests {
            let outcome = request.wait(wait).await;
            assert!(outcome.is_ok(), "{wait:?}: {outcome:?}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_short_wait_is_not_refused_because_of_a_release_on_its_way() {
    for strict_order in [false, true] {
        for keys in [&["a"][..], &["a", "b"]] {
            let world = World::default();
            let locker = world.locker();
            let mut options = locker.options();
            options.strict_order = strict_order;
            for wait in [0, 1, 20, 0].map(ms) {
                let guard = locker.lock_all(keys.to_vec()).options(options).wait(wait).await;
                assert!(guard.is_ok(), "{options:?} {wait:?}: {guard:?}");
                world.delay_requests(ms(100));
                drop(guard);
                sleep(ms(1)).await;
                world.delay_requests(Duration::ZERO);
            }
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_waiter_that_is_not_polled_keeps_its_key_for_only_a_lease_and_then_asks_again() {
    let world = World::default();
    let (here, there) = (world.locker(), world.locker());
    let mut stuck = here.lock("k").into_future();
    assert!((&mut stuck).now_or_never().is_none());
    sleep(ms(10)).await;
    there.lock("k").wait(secs(11)).await.unwrap().release().await.unwrap();
    assert!(stuck.await.is_ok());
}

#[tokio::test(start_paused = true)]
async fn tries_for_a_full_semaphore_end_although_one_of_them_has_failed() {
    let store = World::default().store;
    let locker = Settings::new().build(store.clone()).unwrap();
    let ask = || locker.try_lock("k").permits(2).into_future();
    let _full = (ask().await.unwrap(), ask().await.unwrap());
    store.set_down(true);
    let mut first = ask();
    assert!((&mut first).now_or_never().is_none());
    store.set_down(false);
    assert_matches!(tokio::join!(ask(), first), (Err(Error::Busy), Err(Error::Busy)));
}

#[tokio::test(start_paused = true)]
async fn a_waiter_whose_key_is_on_its_way_is_let_in_after_its_wait() {
    let world = World::with_round_trip(ms(20));
    let guard = world.locker().lock("k").await.unwrap();
    let waiter = tokio::spawn(world.locker().lock("k").wait(ms(100)).into_future());
    sleep(ms(75)).await;
    drop(guard);
    assert!(waiter.await.unwrap().is_ok());
}

#[tokio::test(start_paused = true)]
async fn an_outage_leaves_little_work_and_does_not_hold_up_a_shutdown() {
    let world = World::default();
    let locker = world.locker();
    world.store.set_down(true);
    let requests = (0..20_000).map(|id| locker.try_lock(("k", id)).into_future());
    assert!(requests.collect::<JoinSet<_>>().join_all().await.iter().all(Result::is_err));
    sleep(ms(500)).await;
    world.batches();
    sleep(secs(5)).await;
    let retries = world.batches().concat().len();
    assert!(retries < 50, "{retries} withdrawals were sent again");

    let start = Instant::now();
    locker.shutdown().await;
    assert!(start.elapsed() < ms(100), "the shutdown took {:?}", start.elapsed());
}

#[tokio::test(start_paused = true)]
async fn claims_that_reached_the_store_as_an_outage_began_are_withdrawn_after_it() {
    let world = World::default();
    let locker = world.locker_with(Settings::new().store_timeout(ms(100)));
    world.delay_replies(secs(3600));
    let requests: JoinSet<_> =
        (0..500).map(|id| locker.try_lock(("k", id)).into_future()).collect();
    sleep(ms(5)).await;
    world.store.set_down(true);
    requests.join_all().await;
    sleep(secs(1)).await;
    assert_eq!(world.store.keys_in_use(), 500);
    world.delay_replies(Duration::ZERO);
    world.store.set_down(false);
    sleep(ms(700)).await;
    world.assert_idle().await;
}
