//! The plain lock, through several lockers.

use std::{cell::Cell, time::Duration};

use futures_util::future::join_all;
use tokio::time::{Instant, sleep};

use crate::{
    Error, Key, Lease, Wait,
    conformance::{
        LONG, SHORT,
        world::{World, soon},
    },
    store::Mode,
};

cases! { locks:
    contending_holds_never_overlap_and_their_fences_rise,
    a_held_key_is_busy_until_it_is_released,
    a_waiter_enters_without_any_wake_up,
    a_cancelled_waiter_leaves_nothing,
    a_hold_outlasts_its_lease_by_renewal,
    a_fixed_lease_ends_while_its_guard_lives,
    a_holder_that_is_cut_off_knows_before_the_next_enters,
    a_holder_learns_that_another_came_and_went,
    a_forced_release_is_a_loss,
    the_owner_re_enters_and_the_outermost_exit_releases,
    similar_ids_are_distinct;
}

const A_MOMENT: Duration = Duration::from_millis(200);

async fn contending_holds_never_overlap_and_their_fences_rise(world: &World<'_>) {
    let ((a, b), c) = tokio::join!(world.pair(), world.instance(LONG));
    let last_fence = Cell::new(0);
    join_all([&a, &b, &c].repeat(3).into_iter().map(async |instance| {
        for _ in 0..5 {
            let guard = instance.lock("key").await.expect("every waiter gets its turn");
            assert!(last_fence.replace(guard.fence()) < guard.fence(), "a fence did not rise");
            sleep(Duration::from_millis(3)).await;
            assert_eq!(last_fence.get(), guard.fence(), "another hold began inside this one");
        }
    }))
    .await;
}

async fn a_held_key_is_busy_until_it_is_released(world: &World<'_>) {
    let (a, b) = world.pair().await;
    let guard = a.try_lock("key").await.expect("the key is free");
    assert!(matches!(b.try_lock("key").await, Err(Error::Busy)));
    let attempts = Wait::attempts(3, A_MOMENT..=A_MOMENT * 2);
    assert!(matches!(b.lock("key").wait(attempts).await, Err(Error::Busy)));
    drop(b.try_lock("other").await.expect("another key is free"));

    b.sees("key", 1, 0).await;
    guard.release().await.expect("the hold was valid");
    let next = if b.queues() { b.try_lock("key") } else { b.lock("key") };
    drop(next.await.expect("a confirmed release frees the key"));
}

async fn a_waiter_enters_without_any_wake_up(world: &World<'_>) {
    let (a, b) = world.pair().await;
    b.probe.deafen();
    let first = a.lock("key").await.expect("the key is free");
    let (fence, waiter) = (first.fence(), tokio::spawn(b.lock("key").into_future()));
    sleep(A_MOMENT).await;
    assert!(!waiter.is_finished());

    drop(first);
    let second = waiter.await.expect("no panic").expect("a retry finds the key free");
    assert!(second.fence() > fence);
}

async fn a_cancelled_waiter_leaves_nothing(world: &World<'_>) {
    let (a, b) = world.pair().await;
    let guard = a.lock("key").await.expect("the key is free");
    let waiter = tokio::spawn(b.lock("key").into_future());
    a.sees("key", 1, usize::from(b.queues())).await;

    waiter.abort();
    a.sees("key", 1, 0).await;
    drop(guard);
    a.sees("key", 0, 0).await;
}

async fn a_hold_outlasts_its_lease_by_renewal(world: &World<'_>) {
    let (a, b) = tokio::join!(world.instance(SHORT), world.instance(LONG));
    let guard = a.lock("key").await.expect("the key is free");
    assert!(matches!(b.lock("key").wait(SHORT * 2).await, Err(Error::Busy)));
    guard.release().await.expect("the lease was renewed throughout");
}

async fn a_fixed_lease_ends_while_its_guard_lives(world: &World<'_>) {
    let (a, b) = world.pair().await;
    let asked = Instant::now();
    let first = a.lock("key").lease(Lease::fixed(SHORT)).await.expect("the key is free");
    let second = b.lock("key").await.expect("a fixed lease is not renewed");
    assert!(!first.is_held() && asked.elapsed() > SHORT / 2);

    assert!(matches!(first.release().await, Err(Error::Lost)));
    second.release().await.expect("the late release left the next hold alone");
}

async fn a_holder_that_is_cut_off_knows_before_the_next_enters(world: &World<'_>) {
    let (a, b) = tokio::join!(world.instance(SHORT), world.instance(LONG));
    let first = a.lock("key").await.expect("the key is free");
    a.probe.sever();
    let holder = async {
        soon("the holder is told of its loss", first.lost()).await;
        // A session would outlive the lease.
        a.probe.kill();
    };
    let rival = async {
        let second = b.lock("key").await.expect("a dead holder's key frees up");
        assert!(!first.is_held(), "two holders believed in their holds");
        assert!(second.fence() > first.fence());
    };
    tokio::join!(holder, rival);
}

async fn a_holder_learns_that_another_came_and_went(world: &World<'_>) {
    let (a, b) = tokio::join!(world.instance(SHORT * 2), world.instance(LONG));
    a.probe.deafen();
    let first = a.lock("key").await.expect("the key is free");
    b.force_release("key").await.expect("the store is up");
    let second = b.lock("key").await.expect("the key was freed");
    assert!(second.fence() > first.fence());
    second.release().await.expect("the hold was valid");

    soon("a renewal finds the claim gone", first.lost()).await;
    b.sees("key", 0, 0).await;
}

async fn a_forced_release_is_a_loss(world: &World<'_>) {
    let (a, b) = tokio::join!(world.instance(SHORT * 2), world.instance(LONG));
    let first = a.lock("key").await.expect("the key is free");
    let seen = b.inspect("key").await.expect("the store is up");
    let holders: Vec<_> = seen.holders.iter().map(|one| (one.instance, one.mode)).collect();
    assert_eq!(holders, [(Some(a.instance()), Mode::Exclusive)]);
    let waiter = tokio::spawn(b.lock("key").into_future());
    b.sees("key", 1, usize::from(b.queues())).await;

    assert_eq!(b.force_release("key").await.expect("the store is up"), 1);
    soon("the holder is told of its loss", first.lost()).await;
    let second = waiter.await.expect("no panic").expect("the waiter moves up");
    assert!(matches!(first.release().await, Err(Error::Lost)));
    second.release().await.expect("the late release left the next hold alone");
}

async fn the_owner_re_enters_and_the_outermost_exit_releases(world: &World<'_>) {
    let (a, b) = world.pair().await;
    let outer = a.lock("key").await.expect("the key is free");
    let inner = outer.lock("key").wait(Wait::NEVER).await.expect("the owner re-enters");
    assert_eq!((inner.count(), inner.fence()), (2, outer.fence()));
    assert!(matches!(a.try_lock("key").await, Err(Error::Busy)), "the locker is not the owner");

    inner.release().await.expect("the hold was valid");
    assert!(matches!(b.try_lock("key").await, Err(Error::Busy)));
    drop(outer);
    drop(b.lock("key").await.expect("the outermost exit releases"));
}

async fn similar_ids_are_distinct(world: &World<'_>) {
    let (a, b) = world.pair().await;
    let long = "k".repeat(999);
    let ids = ["k", "K", "k ", "k\0", "k/1", "🔒", "🔓", &format!("{long}a"), &format!("{long}b")];
    let mut guards = Vec::new();
    for (id, instance) in ids.into_iter().zip([&a, &b].into_iter().cycle()) {
        let guard = instance.try_lock(Key::new("item", id)).await;
        guards.push(guard.unwrap_or_else(|error| panic!("{id:?}: {error}")));
    }
}
