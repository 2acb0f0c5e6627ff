//! What goes wrong in a batch reaches all of its callers, and no others.

use std::{assert_matches, convert::Infallible, sync::Arc};

use tokio::time::sleep;
use tower_lock::{Batch, BatchError, Error, Hold, Lease, Locker, Refusal};

use crate::{
    rig::{Answer, FAILS, KEY, PANICS, Rig, answers, results},
    world::{World, ms},
};

/// The answers of a batch with `item` in it, between two batches that go well.
async fn batch_with(item: u32) -> Vec<Answer> {
    let world = World::default();
    let rig = Rig::new(&world.locker());
    let before = rig.submit([1]).await;
    sleep(ms(50)).await;
    let callers = rig.submit([2, item, 3]).await;
    sleep(ms(100)).await;
    let after = rig.submit([4]).await;
    assert_eq!((results(before).await, results(after).await), (vec![10], vec![40]));
    world.assert_idle().await;
    answers(callers).await
}

#[tokio::test(start_paused = true)]
async fn the_functions_error_reaches_each_caller_of_its_batch() {
    for answer in batch_with(FAILS).await {
        assert_matches!(&answer, Err(BatchError::Failed(error)) if **error == "no database");
        assert!(!answer.unwrap_err().is_outcome_unknown());
    }
}

#[tokio::test(start_paused = true)]
async fn a_panic_leaves_the_outcome_unknown_and_frees_the_key() {
    for answer in batch_with(PANICS).await {
        assert_matches!(answer, Err(BatchError::Panicked));
        assert!(answer.unwrap_err().is_outcome_unknown());
    }
    let lone = Rig::new(&Locker::memory()).batched.submit(KEY.1, PANICS).await;
    assert_matches!(lone, Err(BatchError::Panicked));
}

#[tokio::test(start_paused = true)]
async fn a_lost_lock_cancels_the_function_and_leaves_the_outcome_unknown() {
    let world = World::default();
    let mut rig = Rig::new(&world.locker());
    rig.batched = rig.batched.lease(Lease::default().max_hold(ms(50)));
    let callers = rig.submit([1, 2]).await;
    sleep(ms(20)).await;
    rig.batched = rig.batched.lease(Lease::default());
    let next = rig.submit([3]).await;

    for answer in answers(callers).await {
        assert_matches!(answer, Err(BatchError::Lost));
        assert!(answer.unwrap_err().is_outcome_unknown());
    }
    assert_eq!(results(next).await, [30]);
    assert_eq!((rig.started(), rig.finished()), (vec![vec![1, 2], vec![3]], 1));
    world.assert_idle().await;
}

#[tokio::test]
async fn results_that_come_after_the_lock_ran_out_are_not_believed() {
    let batched = Locker::memory().batched(KEY.0, async |hold: Hold, _, items: Batch<()>| {
        while hold.is_held() {
            std::thread::sleep(ms(5));
        }
        Ok::<_, Infallible>(items)
    });
    let answer = batched.lease(Lease::fixed(ms(200))).submit(KEY.1, ()).await;
    assert_matches!(answer, Err(BatchError::Lost));
}

#[tokio::test(start_paused = true)]
async fn a_function_cannot_answer_with_a_batch_of_its_own_making() {
    let batched = World::default().locker().batched(KEY.0, async |_, _, items: Batch<u32>| {
        Ok::<_, Infallible>(Batch::detached(items.iter().rev().copied()))
    });
    let answers = tokio::join!(batched.submit(KEY.1, 1), batched.submit(KEY.1, 2));
    assert_matches!(answers, (Err(BatchError::Panicked), Err(BatchError::Panicked)));
}

#[test]
fn errors_convert_to_refusals_that_keep_the_functions_error_from_clients() {
    let errors = [
        (BatchError::NotRun(Error::Busy), 409, "lock_busy"),
        (BatchError::Lost, 500, "lock_lost"),
        (BatchError::Panicked, 500, "batch_failed"),
        (BatchError::Failed(Arc::new("db.internal refused")), 500, "batch_failed"),
    ];
    for (error, status, code) in errors {
        let refusal = Refusal::from(error);
        assert_eq!((refusal.status().as_u16(), refusal.cause().code()), (status, code));
        assert!(!refusal.to_response().body().contains("db.internal"));
    }
}
