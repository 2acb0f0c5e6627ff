//! `Acquire::run`.

use std::{assert_matches, panic::AssertUnwindSafe, pin::pin};

use futures_util::{FutureExt, poll};
use tokio::time::{Instant, advance, sleep};
use tower_lock::{Error, Hold, Lease, Settings};

use crate::{probe::*, slow_releases::*, *};

#[tokio::test(start_paused = true)]
async fn the_work_runs_under_its_hold_and_then_releases() {
    let (store, here, there) = two_instances();
    let work = async move |hold: Hold| {
        assert_matches!(there.try_lock("k").await, Err(Error::Busy));
        assert_eq!(Hold::current().unwrap().fence(), hold.fence());
        assert!(tokio::spawn(async { Hold::current() }).await.unwrap().is_none());
        hold
    };
    assert!(!here.lock("k").run(work).await.unwrap().is_held());
    assert_eq!((store.keys_in_use(), Hold::current().is_none()), (0, true));
}

#[tokio::test(start_paused = true)]
async fn work_whose_caller_is_dropped_finishes_before_the_next_starts() {
    let ((_, here, there), probe) = (two_instances(), Probe::default());
    give_up_on(here.lock("k").run(|_| probe.clone().work(sleep(LEASE * 3)))).await;
    there.lock("k").wait(LEASE * 4).run(|_| probe.clone().work(async {})).await.unwrap();
    assert_eq!((probe.finished(), probe.most_inside()), (2, 1));
}

#[tokio::test(start_paused = true)]
async fn work_whose_caller_is_dropped_while_it_waits_never_starts() {
    let ((store, here, there), probe) = (two_instances(), Probe::default());
    let holder = there.lock("k").await.unwrap();
    give_up_on(here.lock("k").run(|_| probe.clone().work(async {}))).await;
    drop(holder);
    sleep(MOMENT).await;
    assert_eq!((probe.started(), store.keys_in_use()), (0, 0));
}

#[tokio::test(start_paused = true)]
async fn cancel_on_drop_takes_the_owners_inner_work_along_and_no_other() {
    let (store, locker, _) = two_instances();
    let (owners, others) = (Probe::default(), Probe::default());
    let work = |hold: Hold| {
        let (owners, others) = (owners.clone(), others.clone());
        futures_util::future::join(
            hold.lock("a").run(move |_| owners.work(sleep(secs(1)))),
            locker.lock("b").run(move |_| others.work(sleep(secs(1)))),
        )
    };
    give_up_on(locker.lock("k").run(work).cancel_on_drop()).await;
    assert_eq!((owners.inside(), others.inside(), store.keys_in_use()), (0, 1, 1));
    sleep(secs(1)).await;
    assert_eq!((owners.finished(), others.finished(), store.keys_in_use()), (0, 1, 0));
}

#[tokio::test(start_paused = true)]
async fn inner_work_still_waits_for_its_key_after_the_outer_caller_is_dropped() {
    let ((_, here, there), probe) = (two_instances(), Probe::default());
    let (holder, inner) = (there.lock("b").await.unwrap(), probe.clone());
    give_up_on(here.lock("a").run(|hold| hold.lock("b").run(|_| inner.work(async {})))).await;
    drop(holder);
    sleep(MOMENT).await;
    assert_eq!(probe.finished(), 1);
}

#[tokio::test(start_paused = true)]
async fn a_loss_stops_the_work_at_once() {
    let ((store, locker, _), probe) = (two_instances(), Probe::default());
    let (run, began) = (locker.lock("k").run(|_| probe.clone().work(sleep(LEASE))), Instant::now());
    let (outcome, ()) = tokio::join!(run, async {
        sleep(MOMENT).await;
        store.lose_leases();
    });
    assert!(matches!(outcome, Err(Error::Lost)) && began.elapsed() < secs(1));
    assert_eq!((probe.inside(), probe.finished()), (0, 0));
}

#[tokio::test(start_paused = true)]
async fn work_is_not_polled_past_its_lease() {
    let ((_, locker, _), probe) = (two_instances(), Probe::default());
    let lock = || locker.lock("k").lease(Lease::fixed(secs(1)));
    let mut run = pin!(lock().run(|_| probe.clone().work(sleep(secs(2)))));
    assert!(poll!(&mut run).is_pending());
    advance(secs(3)).await;
    assert_matches!(run.await, Err(Error::Lost));

    let lapsed = lock().await.unwrap();
    advance(secs(3)).await;
    assert_matches!(lapsed.run(|_| probe.clone().work(async {})).await, Err(Error::Lost));
    assert_eq!((probe.started(), probe.finished()), (1, 0));
}

#[tokio::test(start_paused = true)]
async fn work_that_returns_late_is_no_success() {
    let late = two_instances().1.lock("k").run(async |_| block_for(LEASE));
    assert_matches!(late.await, Err(Error::Lost));
}

#[tokio::test(start_paused = true)]
async fn a_panic_releases_and_leaves_no_scope_behind() {
    let (store, locker, _) = two_instances();
    let mut run = locker.lock("k").run(async |_| panic!("out of paper"));
    assert!(AssertUnwindSafe(&mut run).catch_unwind().await.is_err());
    assert_eq!((store.keys_in_use(), Hold::current().is_none()), (0, true));
}

#[tokio::test(start_paused = true)]
async fn work_that_asks_for_its_own_key_is_told_at_once() {
    let (_, locker, _) = two_instances();
    let inner = locker.lock("k").run(|_| locker.lock("k").shared().into_future()).await.unwrap();
    assert_matches!(inner, Err(Error::HeldByCaller(key)) if key == "k");
}

#[tokio::test(start_paused = true)]
async fn the_release_is_confirmed_on_request_or_without_a_wait() {
    let store = MemoryStore::new();
    let locker = Settings::new().build(SlowReleases(store.clone())).unwrap();
    locker.lock("a").run(async |_| ()).confirm_release().await.unwrap();
    assert_eq!(store.keys_in_use(), 0);
    locker.try_lock("b").run(async |_| ()).await.unwrap();
    assert_eq!(store.keys_in_use(), 0);
    locker.lock("c").run(async |_| ()).await.unwrap();
    assert_eq!(store.keys_in_use(), 1);
}
