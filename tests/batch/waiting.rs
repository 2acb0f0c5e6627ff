//! An item waits, leaves and is refused as any request is.

use std::assert_matches;

use tokio::time::{Instant, sleep};
use tower_lock::{Batch, BatchError, Error, Locker, Settings, Wait};

use crate::{
    rig::{KEY, Rig, answers, results},
    world::{World, ms, queue, secs},
};

#[tokio::test(start_paused = true)]
async fn callers_that_leave_before_their_batch_starts_are_left_out() {
    let world = World::default();
    let (rig, holder) = (Rig::new(&world.locker()), world.locker().lock(KEY).await.unwrap());
    let [first, second, third, fourth] = rig.submit([1, 2, 3, 4]).await;
    first.abort();
    third.abort();
    drop(holder);
    assert_eq!(results([second, fourth]).await, [20, 40]);
    assert_eq!(rig.started(), [[2, 4]]);
    world.assert_idle().await;
}

#[tokio::test(start_paused = true)]
async fn when_all_callers_leave_nothing_runs_and_no_claim_is_left() {
    let world = World::default();
    let (rig, holder) = (Rig::new(&world.locker()), world.locker().lock(KEY).await.unwrap());
    rig.submit([1, 2]).await.iter().for_each(|caller| caller.abort());
    drop(holder);
    world.assert_idle().await;
    assert!(rig.started().is_empty());
}

#[tokio::test(start_paused = true)]
async fn a_started_batch_finishes_under_its_lock_when_all_its_callers_leave() {
    for leavers in [1, 2] {
        let world = World::default();
        let rig = Rig::new(&world.locker());
        let calls = (0..leavers).map(|item| rig.batched.submit(KEY.1, item));
        tokio::time::timeout(ms(50), futures_util::future::join_all(calls)).await.unwrap_err();
        assert_eq!((rig.started()[0].len(), rig.finished()), (leavers as usize, 0));
        drop(world.locker().lock(KEY).await.unwrap());
        assert_eq!(rig.finished(), 1);
    }
}

#[tokio::test(start_paused = true)]
async fn each_item_has_its_own_wait_which_does_not_count_its_batchs_time() {
    let world = World::default();
    let (mut rig, holder) = (Rig::new(&world.locker()), world.locker().lock(KEY).await.unwrap());
    rig.batched = rig.batched.wait(secs(1));
    let (start, early) = (Instant::now(), rig.submit([1]).await);
    sleep(ms(50)).await;
    let late = rig.submit([2, 3]).await;

    assert_matches!(answers(early).await[..], [Err(BatchError::NotRun(Error::Busy))]);
    assert!((secs(1)..ms(1010)).contains(&start.elapsed()));
    drop(holder);
    assert_eq!(results(late).await, [20, 30]);
    assert_eq!(rig.started(), [[2, 3]]);
}

#[tokio::test(start_paused = true)]
async fn an_item_that_never_waits_is_refused_while_a_batch_runs() {
    let mut rig = Rig::new(&Locker::memory());
    rig.batched = rig.batched.wait(Wait::NEVER);
    let answers = answers(rig.submit([1, 2]).await).await;
    assert_matches!(answers[..], [Ok(10), Err(BatchError::NotRun(Error::Busy))]);
}

#[tokio::test(start_paused = true)]
async fn items_and_plain_requests_count_towards_the_same_limits_on_waiters() {
    for settings in [Settings::new().max_waiters_per_key(3), Settings::new().max_waiters(3)] {
        let locker = World::default().locker_with(settings);
        let (rig, holder) = (Rig::new(&locker), locker.lock(KEY).await.unwrap());
        let [first, second] = rig.submit([1, 2]).await;
        let _plain = queue(locker.lock(KEY)).await;
        let refused = rig.batched.submit(KEY.1, 3).await;
        assert_matches!(refused, Err(BatchError::NotRun(Error::Overloaded)));
        assert_matches!(locker.lock(KEY).await, Err(Error::Overloaded));
        drop(holder);
        assert_eq!(results([first, second]).await, [10, 20]);
    }
}

#[tokio::test(start_paused = true)]
async fn with_the_store_down_items_are_not_run() {
    let world = World::default();
    let rig = Rig::new(&world.locker());
    world.store.set_down(true);
    for answer in answers(rig.submit([1, 2]).await).await {
        assert_matches!(answer, Err(BatchError::NotRun(Error::Unavailable(_))));
    }
    assert!(rig.started().is_empty());
}

#[tokio::test(start_paused = true)]
async fn shutdown_refuses_the_waiting_items_and_waits_for_the_running_batch() {
    let world = World::default();
    let locker = world.locker();
    let rig = Rig::new(&locker);
    let running = rig.submit([1, 2]).await;
    sleep(ms(20)).await;
    let waiting = rig.submit([3]).await;

    locker.shutdown().await;
    assert_eq!((rig.finished(), world.store.keys_in_use()), (1, 0));
    assert_eq!(results(running).await, [10, 20]);
    for answer in answers(waiting.into_iter().chain(rig.submit([4]).await)).await {
        assert_matches!(answer, Err(BatchError::NotRun(Error::ShuttingDown)));
    }
    assert_eq!(rig.started(), [[1, 2]]);
}

#[tokio::test(start_paused = true)]
async fn an_id_that_is_no_key_is_not_run() {
    let batched =
        Locker::memory().batched(KEY.0, async |_, _, _: Batch<()>| Err::<Batch<()>, _>(()));
    let answer = batched.submit("", ()).await;
    assert_matches!(answer, Err(BatchError::NotRun(Error::InvalidKey(_))));
}

#[tokio::test(start_paused = true)]
async fn an_item_whose_caller_holds_its_key_is_refused_at_once() {
    let locker = Locker::memory();
    let batched = Rig::new(&locker).batched;
    let answer = locker.lock(KEY).run(async move |_| batched.submit(KEY.1, 1).await).await.unwrap();
    assert_matches!(answer, Err(BatchError::NotRun(Error::HeldByCaller(_))));
}
