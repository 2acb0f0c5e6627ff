//! Who is in a batch, and how it stands to other holds.

use std::{assert_matches, convert::Infallible, sync::Arc};

use futures_util::{FutureExt, future::join_all};
use parking_lot::Mutex;
use tokio::time::{Instant, sleep};
use tower::ServiceExt;
use tower_lock::{Batch, Error, Hold, Locker};

use crate::{
    rig::{KEY, Rig, results},
    world::{World, ms, secs},
};

#[tokio::test(start_paused = true)]
async fn those_who_wait_share_one_hold_in_order_of_arrival_and_get_their_own_results() {
    let world = World::default();
    let rig = Rig::new(&world.locker());
    let holder = world.locker().lock(KEY).await.unwrap();
    let (callers, holders_fence) = (rig.submit([3, 1, 2]).await, holder.fence());
    drop(holder);
    sleep(ms(50)).await;
    let late = rig.submit([5, 4]).await;

    assert_eq!(results(callers).await, [30, 10, 20]);
    assert_eq!(results(late).await, [50, 40]);
    assert_eq!(rig.started(), [vec![3, 1, 2], vec![5, 4]]);
    assert!(holders_fence < rig.fences()[0] && rig.fences()[0] < rig.fences()[1]);
    world.assert_idle().await;
}

#[tokio::test(start_paused = true)]
async fn a_lone_item_takes_the_time_and_the_store_calls_of_a_plain_lock() {
    let cost = async |hold_for_100_ms: &dyn Fn(Locker) -> _| {
        let (world, start) = (World::default(), Instant::now());
        let locker = world.locker();
        let () = hold_for_100_ms(locker.clone()).await;
        let took = start.elapsed();
        sleep(secs(1)).await;
        (took, world.batches())
    };
    let plain = |locker: Locker| {
        async move {
            let _guard = locker.lock(KEY).await.unwrap();
            sleep(ms(100)).await;
        }
        .boxed()
    };
    let batched = |locker: Locker| {
        async move { assert_eq!(Rig::new(&locker).batched.submit(7, 1).await.unwrap(), 10) }.boxed()
    };
    assert_eq!(cost(&batched).await, cost(&plain).await);
}

#[tokio::test(start_paused = true)]
async fn items_past_the_limit_keep_their_order_for_the_next_batches() {
    let mut rig = Rig::new(&Locker::memory());
    rig.batched = rig.batched.max_items(2);
    assert_eq!(results(rig.submit([1, 2, 3, 4, 5, 6]).await).await, [10, 20, 30, 40, 50, 60]);
    assert_eq!(rig.started(), [vec![1], vec![2, 3], vec![4, 5], vec![6]]);
}

#[tokio::test(start_paused = true)]
async fn each_key_has_its_own_batches_and_they_run_side_by_side() {
    let (rig, start) = (Rig::new(&World::default().locker()), Instant::now());
    let calls = [(1, 1), (2, 2), (1, 3), (2, 4)].map(|call| rig.batched.clone().oneshot(call));
    let results: Vec<_> = join_all(calls).await.into_iter().map(Result::unwrap).collect();
    assert_eq!(results, [10, 20, 30, 40]);
    let mut started = rig.started();
    started.sort();
    assert_eq!(started, [[1, 3], [2, 4]]);
    assert!(start.elapsed() < ms(200));
}

#[tokio::test(start_paused = true)]
async fn a_batch_excludes_every_other_hold_of_its_key() {
    let world = World::default();
    let (here, there) = (world.locker(), world.locker());
    let callers = Rig::new(&here).submit([1, 2]).await;
    sleep(ms(20)).await;
    for locker in [&here, &there] {
        assert_matches!(locker.try_lock(KEY).await, Err(Error::Busy));
        assert_matches!(locker.try_lock(KEY).shared().await, Err(Error::Busy));
    }
    assert_eq!(results(callers).await, [10, 20]);
}

#[tokio::test(start_paused = true)]
async fn batches_and_plain_holds_do_not_starve_each_other() {
    let world = World::default();
    let (here, there, end) = (world.locker(), world.locker(), Instant::now() + secs(20));
    let rig = Rig::new(&here);
    // A request that starved would run out of its wait of 5 s.
    let submitting = (0..50).map(async |item| {
        sleep(ms(item.into()) * 7).await;
        while Instant::now() < end {
            assert_eq!(rig.batched.submit(KEY.1, item).await.unwrap(), item * 10);
        }
    });
    let locking = [&here, &here, &there, &there].map(async |locker| {
        while Instant::now() < end {
            let _guard = locker.lock(KEY).await.unwrap();
            sleep(ms(100)).await;
        }
    });
    tokio::join!(join_all(submitting), join_all(locking));
    world.assert_idle().await;
}

#[tokio::test(start_paused = true)]
async fn instances_whose_callers_come_straight_back_take_turns_with_full_batches() {
    let (world, sizes) = (World::default(), Arc::new(Mutex::new(Vec::new())));
    let mut callers = Vec::new();
    for _ in 0..4 {
        let sizes = sizes.clone();
        let batched = world.locker().batched(KEY.0, async move |_, _, items: Batch<()>| {
            sizes.lock().push(items.len());
            sleep(ms(5)).await;
            Ok::<_, Infallible>(items)
        });
        callers.extend(std::iter::repeat_n(batched, 64).map(|batched| {
            tokio::spawn(async move {
                for _ in 0..10 {
                    batched.submit(KEY.1, ()).await.unwrap();
                }
            })
        }));
    }
    join_all(callers).await.into_iter().for_each(Result::unwrap);
    assert_eq!(*sizes.lock(), [64; 40]);
}

#[tokio::test(start_paused = true)]
async fn a_batch_goes_on_while_the_caller_that_started_it_is_not_polled() {
    let locker = Locker::memory();
    let (rig, holder) = (Rig::new(&locker), locker.lock(KEY).await.unwrap());
    let mut first = Box::pin(rig.batched.submit(KEY.1, 1));
    assert!((&mut first).now_or_never().is_none());
    let second = rig.submit([2]).await;
    drop(holder);
    assert!((&mut first).now_or_never().is_none());

    assert_eq!(results(second).await, [20]);
    assert_eq!((first.await.unwrap(), rig.started()), (10, vec![vec![1, 2]]));
}

#[tokio::test(start_paused = true)]
async fn a_first_item_that_does_not_come_for_its_key_is_taken_along_by_the_next() {
    let locker = Locker::memory();
    let (mut rig, holder) = (Rig::new(&locker), locker.lock(KEY).await.unwrap());
    rig.batched = rig.batched.wait(ms(60_000));
    let mut first = Box::pin(rig.batched.submit(KEY.1, 1));
    assert!((&mut first).now_or_never().is_none());
    let second = rig.submit([2]).await;
    drop(holder);

    assert_eq!(results(second).await, [20]);
    assert_eq!((first.await.unwrap(), rig.started()), (10, vec![vec![1, 2]]));
}

#[tokio::test(flavor = "multi_thread", worker_threads = 4)]
async fn on_many_threads_each_item_runs_at_most_once_and_only_its_caller_hears_of_it() {
    let (locker, ran) = (Locker::memory(), Arc::new(Mutex::new(Vec::new())));
    let record = ran.clone();
    let batched = locker.batched(KEY.0, async move |_, _, items: Batch<u64>| {
        record.lock().extend_from_slice(&items);
        tokio::task::yield_now().await;
        Ok::<_, Infallible>(items)
    });
    let callers = (0..32).map(|caller| {
        let batched = batched.clone().max_items(8).wait(secs(600));
        tokio::spawn(async move {
            let (mut random, mut answered) = (fastrand::Rng::with_seed(caller), Vec::new());
            for item in caller * 1000..caller * 1000 + 300 {
                let impatient = random.bool();
                tokio::select! {
                    biased;
                    result = batched.submit(item % 2, item) => answered.push((item, result.unwrap())),
                    () = tokio::task::yield_now(), if impatient => {}
                }
            }
            answered
        })
    });
    let answered = join_all(callers).await;
    locker.shutdown().await;

    let mut ran = ran.lock();
    ran.sort_unstable();
    assert!(ran.is_sorted_by(|a, b| a < b), "an item ran twice");
    for (item, result) in answered.into_iter().flat_map(Result::unwrap) {
        assert!(item == result && ran.binary_search(&item).is_ok());
    }
}

#[tokio::test]
async fn a_function_can_be_called_without_a_locker() {
    let stamp = async |hold: Hold, items: Batch<i64>| items.map(|item| item + hold.fence());
    assert_eq!(*stamp(Hold::detached(KEY, 40), Batch::detached([1, 2])).await, [41, 42]);
}

#[test]
#[should_panic(expected = "`max_items` must be at least 1")]
fn a_limit_of_no_items_fails_at_construction() {
    let _ = Rig::new(&Locker::memory()).batched.max_items(0);
}

#[test]
#[should_panic(expected = "`lease` must be between")]
fn an_impossible_lease_fails_at_construction() {
    let _ = Rig::new(&Locker::memory()).batched.lease(ms(1));
}
