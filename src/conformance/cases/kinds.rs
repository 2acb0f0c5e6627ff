//! Read-write locks, semaphores, key sets and strict order, through several lockers.

use std::{cell::Cell, time::Duration};

use futures_util::future::{join_all, try_join_all};
use tokio::time::sleep;

use crate::{
    Error, Wait,
    conformance::{
        LONG, SHORT,
        world::{World, eventually},
    },
};

cases! { kinds:
    readers_overlap_and_exclude_a_writer,
    the_readers_behind_a_writer_enter_together,
    a_downgraded_writer_admits_readers_but_no_writer,
    a_dead_reader_ends_alone,
    a_live_permit_does_not_keep_a_dead_one_alive,
    a_semaphore_fills_but_never_overflows,
    instances_that_disagree_on_a_size_are_told_so,
    a_set_is_all_or_nothing,
    crossing_sets_do_not_deadlock,
    a_set_cancelled_halfway_leaves_nothing,
    a_set_that_waits_two_leases_enters_with_every_key,
    strict_order_is_kept_or_refused;
    a_stream_of_readers_does_not_starve_a_writer,
}

const A_HOLD: Duration = Duration::from_millis(5);

async fn readers_overlap_and_exclude_a_writer(world: &World<'_>) {
    let (a, b) = world.pair().await;
    let first = a.lock("key").shared().await.expect("the key is free");
    let second = b.lock("key").shared().await.expect("readers overlap");
    assert!(matches!(first.lock("key").await, Err(Error::Upgrade)));
    first.release().await.expect("the hold was valid");
    assert!(matches!(a.try_lock("key").await, Err(Error::Busy)));

    drop(second);
    let _writer = a.lock("key").await.expect("the last reader has left");
    assert!(matches!(b.try_lock("key").shared().await, Err(Error::Busy)));
}

async fn the_readers_behind_a_writer_enter_together(world: &World<'_>) {
    let (a, b) = world.pair().await;
    let writer = a.lock("key").await.expect("the key is free");
    let readers = [&a, &b, &a, &b].map(|one| tokio::spawn(one.lock("key").shared().into_future()));
    sleep(A_HOLD * 40).await;
    assert!(!readers.iter().any(|reader| reader.is_finished()));

    drop(writer);
    let readers = try_join_all(readers).await.expect("no panic");
    assert!(readers.iter().all(|reader| reader.as_ref().is_ok_and(|guard| guard.is_held())));
}

async fn a_stream_of_readers_does_not_starve_a_writer(world: &World<'_>) {
    let ((a, b), c) = tokio::join!(world.pair(), world.instance(LONG));
    let (reading, written) = (Cell::new(0), Cell::new(false));
    // A reader leaves only once another is in, or after a long while.
    let readers = join_all([&a, &b, &a, &b].map(async |instance| {
        while !written.get() {
            let _guard = instance.lock("key").shared().await.expect("no reader starves");
            reading.update(|count| count + 1);
            for _ in 0..40 {
                sleep(A_HOLD).await;
                if reading.get() > 1 {
                    break;
                }
            }
            reading.update(|count| count - 1);
        }
    }));
    let writer = async {
        eventually("the readers are in", async || reading.get() > 0).await;
        let _guard = c.lock("key").await.expect("the writer does not starve");
        assert_eq!(reading.get(), 0);
        written.set(true);
    };
    tokio::join!(readers, writer);
}

async fn a_downgraded_writer_admits_readers_but_no_writer(world: &World<'_>) {
    let (a, b) = world.pair().await;
    let writer = a.lock("key").await.expect("the key is free");
    let reader = tokio::spawn(b.lock("key").shared().into_future());
    a.sees("key", 1, usize::from(b.queues())).await;

    writer.downgrade().expect("the hold is exclusive");
    let reader = reader.await.expect("no panic").expect("a reader joins the former writer");
    reader.release().await.expect("the hold was valid");
    assert!(matches!(b.try_lock("key").await, Err(Error::Busy)));
    writer.release().await.expect("a downgrade is no loss");
}

async fn a_dead_reader_ends_alone(world: &World<'_>) {
    let ((live, writer), doomed) = tokio::join!(world.pair(), world.instance(SHORT));
    let reader = live.lock("key").shared().await.expect("the key is free");
    let _dead = doomed.lock("key").shared().await.expect("readers overlap");
    doomed.probe.kill();

    writer.sees("key", 1, 0).await;
    assert!(matches!(writer.try_lock("key").await, Err(Error::Busy)), "the long lease was cut");
    reader.release().await.expect("the hold was valid");
    drop(writer.lock("key").await.expect("the dead reader's share has ended"));
}

async fn a_live_permit_does_not_keep_a_dead_one_alive(world: &World<'_>) {
    let (live, doomed) = tokio::join!(world.instance(SHORT), world.instance(SHORT));
    let next = world.instance(LONG).await;
    let permit = live.lock("permits").permits(2).await.expect("the key is free");
    let reader = live.lock("readers").shared().await.expect("the key is free");
    let _dead_permit = doomed.lock("permits").permits(2).await.expect("one permit is left");
    let _dead_reader = doomed.lock("readers").shared().await.expect("readers overlap");
    doomed.probe.kill();

    let _permit = next.lock("permits").permits(2).await.expect("the dead permit has ended");
    next.sees("readers", 1, 0).await;
    permit.release().await.expect("the live permit was renewed");
    reader.release().await.expect("the live reader was renewed");
}

async fn a_semaphore_fills_but_never_overflows(world: &World<'_>) {
    let (a, b) = world.pair().await;
    let mut permits = Vec::new();
    for instance in [&a, &b, &a] {
        permits.push(instance.lock("key").permits(3).await.expect("a permit is left"));
    }
    assert!(matches!(b.try_lock("key").permits(3).await, Err(Error::Busy)));
    drop(permits);

    let inside = Cell::new(0);
    join_all([&a, &b].repeat(4).into_iter().map(async |instance| {
        for _ in 0..3 {
            let _guard = instance.lock("key").permits(3).await.expect("every waiter gets a permit");
            assert!(inside.replace(inside.get() + 1) < 3, "a fourth of three permits");
            sleep(A_HOLD * 4).await;
            inside.update(|count| count - 1);
        }
    }))
    .await;
}

async fn instances_that_disagree_on_a_size_are_told_so(world: &World<'_>) {
    let (a, b) = world.pair().await;
    let _permit = a.lock("key").permits(2).await.expect("the key is free");
    let refusal = b.lock("key").permits(5).await.err();
    assert!(matches!(refusal, Some(Error::PermitsMismatch { asked: 5, held: 2 })), "{refusal:?}");
}

async fn a_set_is_all_or_nothing(world: &World<'_>) {
    let (a, b) = world.pair().await;
    let single = a.lock("y").await.expect("the key is free");
    assert!(matches!(b.lock_all(["x", "y", "z"]).wait(Wait::NEVER).await, Err(Error::Busy)));
    a.sees("x", 0, 0).await;
    a.sees("z", 0, 0).await;

    let fence = single.fence();
    drop(single);
    let set = b.lock_all(["z", "y", "x"]).await.expect("every key is free");
    assert!(set.fence_of("y") > Some(fence));
    for key in ["x", "y", "z"] {
        assert!(matches!(a.try_lock(key).await, Err(Error::Busy)), "{key} is not held");
    }
}

async fn crossing_sets_do_not_deadlock(world: &World<'_>) {
    let (a, b) = world.pair().await;
    let last_fence = Cell::new(None);
    let sets = [(&a, ["x", "y"]), (&b, ["y", "x"]), (&a, ["x", "x"]), (&b, ["x", "y"])];
    join_all(sets.map(async |(instance, keys)| {
        for _ in 0..4 {
            let guard = instance.lock_all(keys).await.expect("every set gets its turn");
            let fence = guard.fence_of("x");
            assert!(last_fence.replace(fence) < fence, "a fence did not rise");
            sleep(A_HOLD).await;
            assert_eq!(last_fence.get(), fence, "another hold began inside this one");
        }
    }))
    .await;
}

async fn a_set_cancelled_halfway_leaves_nothing(world: &World<'_>) {
    let (a, b) = world.pair().await;
    let _second = a.lock("y").await.expect("the key is free");
    let set = tokio::spawn(b.lock_all(["x", "y"]).into_future());
    sleep(A_HOLD * 40).await;
    a.sees("y", 1, usize::from(b.queues())).await;

    set.abort();
    a.sees("x", 0, 0).await;
    a.sees("y", 1, 0).await;
}

async fn a_set_that_waits_two_leases_enters_with_every_key(world: &World<'_>) {
    let (a, b) = tokio::join!(world.instance(LONG), world.instance(SHORT));
    let second = a.lock("y").await.expect("the key is free");
    let set = tokio::spawn(b.lock_all(["x", "y"]).into_future());
    sleep(SHORT * 2).await;

    drop(second);
    let set = set.await.expect("no panic").expect("the second key was freed");
    for key in ["x", "y"] {
        assert!(matches!(a.try_lock(key).await, Err(Error::Busy)), "{key} is not held");
    }
    set.release().await.expect("both keys were valid");
}

async fn strict_order_is_kept_or_refused(world: &World<'_>) {
    let (a, b) = world.pair().await;
    if !a.queues() {
        let refusal = a.lock("key").strict_order().await.err();
        return assert!(matches!(refusal, Some(Error::InvalidSettings(_))), "{refusal:?}");
    }
    let first = a.lock("key").strict_order().await.expect("the key is free");
    let mut waiters = Vec::new();
    for instance in [&b, &a, &b, &b, &a] {
        let acquire = instance.lock("key").strict_order();
        waiters.push(tokio::spawn(async { acquire.await.map(|guard| guard.fence()) }));
        a.sees("key", 1, waiters.len()).await;
    }

    drop(first);
    let fences = try_join_all(waiters).await.expect("no panic");
    let fences: Vec<_> = fences.into_iter().map(|fence| fence.expect("each enters")).collect();
    assert!(fences.is_sorted(), "fences in the order of arrival: {fences:?}");
}
