//! Keys that stay taken after their hold.

use std::assert_matches;

use futures_util::future::join_all;
use tokio::time::{Instant, sleep};
use tower_lock::{Error, Lease};

use crate::world::{World, ms, queue, secs};

#[tokio::test(start_paused = true)]
async fn a_job_runs_once_a_period_on_instances_whose_timers_differ() {
    let world = World::default();
    let instances = (0..3).map(async |nth| {
        let (locker, mut runs) = (world.locker(), 0);
        let lease = Lease::default().keep_after(secs(3600));
        sleep(ms(300 * nth)).await;
        for _night in 0..4 {
            runs += u32::from(locker.try_lock("nightly").lease(lease).await.is_ok());
            sleep(secs(24 * 3600)).await;
        }
        runs
    });
    assert_eq!(join_all(instances).await.iter().sum::<u32>(), 4);
}

#[tokio::test(start_paused = true)]
async fn a_key_is_kept_for_its_time_from_the_end_of_the_hold_whatever_the_lease() {
    for kept in [secs(1), secs(10), secs(45)] {
        let world = World::default();
        let (locker, lease) = (world.locker(), Lease::default().keep_after(kept));
        let guard = locker.lock("k").lease(lease).await.unwrap();
        let next = queue(locker.lock("k").lease(lease).wait(secs(600))).await;
        sleep(secs(20)).await;
        drop(guard);
        let ended = Instant::now();
        let _next = next.await.unwrap().unwrap();
        assert!((kept..kept + ms(400)).contains(&ended.elapsed()), "{:?}", ended.elapsed());
    }
}

#[tokio::test(start_paused = true)]
async fn a_kept_key_outlasts_an_outage_and_a_shutdown_that_does_not_wait_for_it() {
    for kept in [secs(8), secs(3600)] {
        let world = World::default();
        let locker = world.locker();
        let guard = locker.lock("k").lease(Lease::default().keep_after(kept)).await.unwrap();
        world.store.set_down(true);
        drop(guard);
        sleep(secs(2)).await;
        world.store.set_down(false);
        let start = Instant::now();
        locker.shutdown().await;
        assert!(start.elapsed() < secs(1));
        sleep(kept - secs(3)).await;
        assert_matches!(world.locker().try_lock("k").await, Err(Error::Busy));
    }
}

#[tokio::test(start_paused = true)]
async fn a_request_that_never_entered_keeps_nothing() {
    let world = World::default();
    let taken = world.locker().lock("b").await.unwrap();
    let set = world.locker().lock_all(["a", "b"]).lease(Lease::default().keep_after(secs(3600)));
    assert_matches!(set.await, Err(Error::Busy));
    drop(taken);
    world.assert_idle().await;
}
