use std::assert_matches;

use futures_util::future::{join_all, try_join_all};
use tokio::time::{Instant, sleep};
use tower_lock::{Error, Hold, Locker, Mode, store::Action};

use crate::world::{World, ms, queue, secs};

#[tokio::test(start_paused = true)]
async fn every_kind_takes_one_round_trip_when_uncontended() {
    let world = World::default();
    let locker = world.locker();
    let requests = [
        locker.lock("plain"),
        locker.try_lock("try"),
        locker.lock("shared").shared(),
        locker.lock("permit").permits(3),
        locker.lock("strict").strict_order(),
        locker.lock_all(["a", "b", "c"]),
    ];
    for request in requests {
        let start = Instant::now();
        let _guard = request.await.unwrap();
        assert_eq!(start.elapsed(), ms(2));
    }
}

#[tokio::test(start_paused = true)]
async fn reentry_is_free_counted_and_released_by_the_last_exit() {
    async fn descend(hold: &Hold, depth: u32) -> u32 {
        let guard = hold.lock("k").await.unwrap();
        assert_eq!(guard.fence(), hold.fence());
        if depth == 0 { guard.count() } else { Box::pin(descend(&guard, depth - 1)).await }
    }
    let world = World::default();
    let locker = world.locker();
    let outer = locker.lock("k").await.unwrap();
    assert_eq!(descend(&outer, 3).await, 5);
    assert_eq!(outer.count(), 1);
    assert_eq!(world.batches(), [[Action::Queue]]);
    assert_matches!(locker.try_lock("k").await, Err(Error::Busy), "the task is not the owner");

    let further = outer.lock_all(["k", "other"]).await.unwrap();
    assert_eq!(outer.lock("other").await.unwrap().count(), 2);
    assert_eq!(outer.fence_of("other"), further.fence_of("other"));
    drop(outer);
    assert!(further.is_held() && matches!(locker.try_lock("k").await, Err(Error::Busy)));
    drop(further);
    world.assert_idle().await;
}

#[tokio::test(start_paused = true)]
async fn a_failed_or_dropped_set_gives_back_its_reentries() {
    let world = World::default();
    let (outer, _taken) = (world.locker().lock("a").await.unwrap(), world.locker().lock("b").await);
    assert_matches!(outer.lock_all(["a", "b"]).await, Err(Error::Busy));
    queue(outer.lock_all(["a", "b"])).await.abort();
    sleep(ms(1)).await;
    assert_eq!(outer.count(), 1);
}

#[tokio::test(start_paused = true)]
async fn a_hold_in_one_store_does_not_reenter_another() {
    let (first, second) = (World::default(), World::default());
    let outer = first.locker().lock("k").await.unwrap();
    let inner = second.locker().lock("k").within(&outer).await.unwrap();
    assert_eq!((inner.count(), second.store.keys_in_use()), (1, 1));
}

#[tokio::test(start_paused = true)]
async fn an_upgrade_fails_at_once_and_a_reentered_key_cannot_be_downgraded() {
    let locker = World::default().locker();
    let reader = locker.lock("a").shared().await.unwrap();
    assert_matches!(reader.lock("a").await, Err(Error::Upgrade));
    assert_eq!(reader.fence(), 0);

    let writer = locker.lock("b").await.unwrap();
    let inner = writer.lock("b").shared().await.unwrap();
    assert_matches!(inner.downgrade(), Err(Error::Upgrade));
    drop(inner);
    writer.downgrade().unwrap();
    assert_eq!(writer.mode(), Mode::Shared);
    assert!(locker.try_lock("b").shared().await.is_ok());
    assert_matches!(writer.lock("b").await, Err(Error::Upgrade));
}

#[tokio::test(start_paused = true)]
async fn readers_let_in_during_a_turn_do_not_keep_out_readers_elsewhere() {
    let world = World::default();
    let locker = world.locker();
    let writer = locker.lock("k").await.unwrap();
    let (reader, ()) = tokio::join!(locker.lock("k").shared(), async { drop(writer) });
    let start = Instant::now();
    let _second = world.locker().lock("k").shared().await.unwrap();
    assert!(reader.unwrap().is_held() && start.elapsed() <= ms(15));
}

#[tokio::test(start_paused = true)]
async fn readers_behind_a_writer_enter_when_it_gives_up() {
    let world = World::default();
    let _first = world.locker().lock("k").shared().await.unwrap();
    let locker = world.locker();
    let writer = queue(locker.lock("k").wait(secs(1))).await;
    let reader = queue(locker.lock("k").shared()).await;
    assert!(!reader.is_finished());
    assert_matches!(writer.await.unwrap(), Err(Error::Busy));
    sleep(ms(10)).await;
    assert!(reader.is_finished() && reader.await.unwrap().is_ok());
}

#[tokio::test(start_paused = true)]
async fn a_burst_of_readers_or_of_permits_enters_in_one_round_trip() {
    let locker = World::default().locker();
    let start = Instant::now();
    let readers = try_join_all((0..2000).map(|_| locker.try_lock("a").shared().into_future()));
    let permits = join_all((0..30).map(|_| locker.try_lock("b").permits(20).into_future()));
    let (readers, permits) = tokio::join!(readers, permits);
    assert_eq!(readers.unwrap().len(), 2000);
    assert_eq!(permits.iter().flatten().count(), 20);
    assert!(start.elapsed() <= ms(4));
}

#[tokio::test(start_paused = true)]
async fn a_large_semaphore_fills_exactly_and_queues_a_bounded_number_of_claims() {
    let world = World::default();
    let (here, elsewhere) = (world.locker(), world.locker());
    let tries = join_all((0..1500).map(|_| here.try_lock("k").permits(1000).into_future())).await;
    assert_eq!(tries.iter().flatten().count(), 1000);
    assert!(tries.iter().all(|tried| matches!(tried, Ok(_) | Err(Error::Busy))));

    let waiters = (0..1000).map(|_| tokio::spawn(elsewhere.lock("k").permits(1000).into_future()));
    let waiters = Vec::from_iter(waiters);
    sleep(ms(50)).await;
    assert_eq!(here.inspect("k").await.unwrap().waiting, 256);
    drop(tries);
    let guards = try_join_all(waiters).await.unwrap();
    assert_eq!(guards.iter().flatten().filter(|guard| guard.is_held()).count(), 1000);
}

#[tokio::test(start_paused = true)]
async fn a_try_behind_a_long_queue_for_permits_is_refused_at_once_while_that_moves() {
    let world = World::with_round_trip(ms(10));
    let (here, elsewhere) = (world.locker(), world.locker());
    let permit = |locker: &Locker| locker.lock("k").permits(1000).into_future();
    let held = try_join_all((0..1000).map(|_| permit(&elsewhere))).await.unwrap();
    let _waiters = Vec::from_iter((0..900).map(|_| tokio::spawn(permit(&here))));
    tokio::spawn(async {
        for guard in held {
            sleep(ms(1)).await;
            drop(guard);
        }
    });
    sleep(ms(100)).await;

    let start = Instant::now();
    assert_matches!(here.try_lock("k").permits(1000).await, Err(Error::Busy));
    assert!(start.elapsed() <= ms(10), "{:?}", start.elapsed());
}

#[tokio::test(start_paused = true)]
async fn an_owner_reenters_any_key_that_it_still_has_among_many_that_came_and_went() {
    let owner = World::default().locker().lock("job").await.unwrap();
    let mut kept = Vec::new();
    for id in 0..300 {
        let guard = owner.lock(("item", id)).await.unwrap();
        kept.extend((id % 3 == 0).then_some(guard));
    }
    for guard in &kept {
        let again = kept[0].lock(guard.key()).await.unwrap();
        assert_eq!((again.count(), again.fence()), (2, guard.fence()));
    }
    assert_eq!(owner.fence_of(("item", 299)), None);
}

#[tokio::test(start_paused = true)]
async fn a_set_that_waits_holds_no_key_above_the_one_it_waits_for() {
    let world = World::default();
    let other = world.locker();
    let blocker = other.lock("b").await.unwrap();
    let set = queue(world.locker().lock_all(["c", "b", "a", "a"])).await;
    drop(other.try_lock("c").await.unwrap());
    drop(blocker);
    let set = set.await.unwrap().unwrap();
    assert_eq!(set.keys().map(|key| key.as_str()).collect::<Vec<_>>(), ["a", "b", "c"]);
}

#[tokio::test(start_paused = true)]
async fn a_set_that_lost_a_key_while_it_waited_starts_over() {
    let world = World::default();
    let other = world.locker();
    let blocker = other.lock("b").await.unwrap();
    let set = queue(world.locker().lock_all(["a", "b"])).await;
    other.force_release("a").await.unwrap();
    let thief = other.lock("a").await.unwrap();
    drop(blocker);
    sleep(secs(1)).await;
    assert!(!set.is_finished());
    let stolen_fence = thief.fence();
    drop(thief);
    assert!(set.await.unwrap().unwrap().fence() > stolen_fence);
}
