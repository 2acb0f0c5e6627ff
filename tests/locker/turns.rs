use std::{
    assert_matches,
    sync::{Arc, Mutex},
    time::Duration,
};

use futures_util::future::join_all;
use tokio::{
    task::JoinSet,
    time::{Instant, sleep},
};
use tower_lock::{
    Batch, Error, Locker, Wait,
    store::Action::{Queue, Renew, Withdraw},
};

use crate::world::{World, ms, queue, secs};

#[tokio::test(start_paused = true)]
async fn waiters_enter_in_order_under_rising_fences_and_share_claims() {
    let world = World::default();
    let locker = world.locker();
    let entries = Arc::new(Mutex::new(Vec::new()));
    let waiters = (0..3000).map(|arrival| {
        let (locker, entries) = (locker.clone(), entries.clone());
        async move {
            let guard = locker.lock("k").await.unwrap();
            entries.lock().unwrap().push((arrival, guard.fence()));
        }
    });
    waiters.collect::<JoinSet<_>>().join_all().await;

    let entries = entries.lock().unwrap().clone();
    assert!(entries.is_sorted_by(|a, b| a.0 < b.0 && a.1 < b.1));
    sleep(ms(5)).await;
    // A turn has 1,024 fences.
    let turns = [vec![Queue], vec![Withdraw, Queue], vec![Withdraw, Queue], vec![Withdraw]];
    assert_eq!(world.batches(), turns);
    world.assert_idle().await;
}

/// Queues requests for `k`, each of which holds it for a millisecond.
fn crowd(locker: &Locker, size: usize) -> JoinSet<()> {
    let requests = (0..size).map(|_| locker.lock("k")).map(|request| async {
        let _guard = request.await;
        sleep(ms(1)).await;
    });
    requests.collect()
}

#[tokio::test(start_paused = true)]
async fn a_crowded_instance_does_not_starve_another() {
    let world = World::default();
    let (crowded, other) = (world.locker(), world.locker());
    let _crowd = crowd(&crowded, 500);
    sleep(ms(3)).await;
    for _ in 0..10 {
        let start = Instant::now();
        drop(other.lock("k").await.unwrap());
        assert!(start.elapsed() <= ms(45), "waited {:?}", start.elapsed());
    }
}

#[tokio::test(start_paused = true)]
async fn a_turn_that_nobody_waits_for_is_longer_and_a_newcomer_sits_out_only_one() {
    let world = World::default();
    let (crowded, other) = (world.locker(), world.locker());
    let _crowd = crowd(&crowded, 2000);
    sleep(ms(50)).await;
    world.batches();
    sleep(ms(510)).await;
    assert_eq!(world.batches().len(), 5);
    for longest in [105, 45, 45] {
        let start = Instant::now();
        drop(other.lock("k").await.unwrap());
        assert!(start.elapsed() <= ms(longest), "waited {:?}", start.elapsed());
        sleep(ms(5)).await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_lone_caller_that_comes_straight_back_goes_on_for_one_round_trip() {
    let world = World::with_round_trip(ms(10));
    let entries = Arc::new(Mutex::new(Vec::new()));
    let callers = (0..3).map(|caller| {
        let (locker, entries) = (world.locker(), entries.clone());
        async move {
            loop {
                let guard = locker.lock("k").await.unwrap();
                entries.lock().unwrap().push((caller, guard.fence()));
                sleep(ms(1)).await;
            }
        }
    });
    let callers: JoinSet<()> = callers.collect();
    sleep(secs(2)).await;
    drop(callers);

    let entries = entries.lock().unwrap().clone();
    assert!(entries.is_sorted_by(|a, b| a.1 < b.1));
    let turns = Vec::from_iter(entries.chunk_by(|a, b| a.0 == b.0).map(<[_]>::len));
    let late = &turns[turns.len() - 20..turns.len() - 1];
    assert!(late.iter().all(|holds| (9..=11).contains(holds)), "{turns:?}");
    sleep(ms(50)).await;
    world.assert_idle().await;
}

#[tokio::test(start_paused = true)]
async fn the_first_caller_back_does_not_get_a_batch_to_itself() {
    let (world, sizes) = (World::with_round_trip(ms(10)), Arc::new(Mutex::new(Vec::new())));
    let mut callers = JoinSet::<()>::new();
    for _ in 0..3 {
        let sizes = sizes.clone();
        let batched = world.locker().batched("k", async move |_, _: u8, items: Batch<()>| {
            sizes.lock().unwrap().push(items.len());
            Ok::<_, Error>(items)
        });
        for batched in vec![batched; 8] {
            callers.spawn(async move {
                loop {
                    batched.submit(0, ()).await.unwrap();
                }
            });
        }
    }
    sleep(secs(1)).await;
    let sizes = sizes.lock().unwrap();
    assert!(sizes.len() > 40 && sizes.iter().all(|&size| size == 8), "{sizes:?}");
}

/// Queues 100 sets of a hot key and a free one, which take no time once they have both.
fn carts(locker: &Locker) -> JoinSet<()> {
    let sets = (0..100).map(|id| locker.lock_all([("a-hot", 0), ("b-free", id)]));
    sets.map(|set| async { drop(set.await.unwrap()) }).collect()
}

#[tokio::test(start_paused = true)]
async fn sets_behind_a_hot_key_share_the_round_trips_for_their_other_keys() {
    let world = World::default();
    let locker = world.locker();
    let guard = locker.lock(("a-hot", 0)).await.unwrap();
    let carts = carts(&locker);
    sleep(ms(20)).await;
    let start = Instant::now();
    drop(guard);
    carts.join_all().await;
    // A round trip for each would be 200 ms.
    assert!(start.elapsed() < ms(70), "took {:?}", start.elapsed());
    world.assert_idle().await;
}

#[tokio::test(start_paused = true)]
async fn a_set_gives_back_keys_that_it_took_early_when_the_turn_ends() {
    let world = World::default();
    let (locker, other) = (world.locker(), world.locker());
    let guard = locker.lock(("a-hot", 0)).await.unwrap();
    // The second cart will have the hot key while it waits for this owner, who needs the third's.
    let owner = other.lock(("b-free", 1)).await.unwrap();
    let carts = carts(&locker);
    sleep(ms(50)).await;
    drop(guard);
    sleep(ms(9)).await;
    let third = || owner.lock(("b-free", 2));
    assert_matches!(third().wait(Wait::NEVER).await, Err(Error::Busy), "it was not taken early");
    drop(third().wait(ms(15)).await.unwrap());
    drop(owner);
    carts.join_all().await;
    world.assert_idle().await;
}

#[tokio::test(start_paused = true)]
async fn a_waiter_that_is_woken_on_its_waiting_lease_renews_before_it_enters() {
    let world = World::default();
    let guard = world.locker().lock("k").await.unwrap();
    let waiter = queue(world.locker().lock("k")).await;
    world.batches();
    let start = Instant::now();
    drop(guard);
    let _guard = waiter.await.unwrap().unwrap();
    assert_eq!(start.elapsed(), ms(3));
    sleep(secs(1)).await;
    assert_eq!(world.batches(), [[Withdraw], [Renew]]);
}

#[tokio::test(start_paused = true)]
async fn pending_claims_renewals_and_releases_go_out_together() {
    let world = World::default();
    let locker = world.locker();
    let guards = join_all((0..100).map(|id| locker.lock(("k", id)).into_future())).await;
    sleep(secs(4)).await;
    drop(guards);
    sleep(ms(5)).await;
    assert_eq!(world.batches(), [[Queue; 100], [Renew; 100], [Withdraw; 100]]);
}

/// How many holds 64 clients on four instances get in 2 s from sets of 3 keys out of 16, and their
/// longest wait.
async fn tangled_sets(world: &World, work: Duration, wait: Duration) -> (u32, Duration) {
    let lockers: Vec<_> = (0..4).map(|_| world.locker()).collect();
    let end = Instant::now() + secs(2);
    let clients = lockers.iter().cycle().take(64).map(async |locker| {
        let (mut holds, mut longest) = (0, Duration::ZERO);
        while Instant::now() < end {
            let (keys, asked_at) = (fastrand::choose_multiple(0..16, 3), Instant::now());
            let guard = locker.lock_all(keys.into_iter().map(|id| ("k", id))).wait(wait).await;
            (holds, longest) = (holds + u32::from(guard.is_ok()), longest.max(asked_at.elapsed()));
            // No timer is shorter than a millisecond, so less is a millisecond now and then.
            if work >= ms(1) || fastrand::f64() < work.div_duration_f64(ms(1)) {
                sleep(work.max(ms(1))).await;
            }
        }
        (holds, longest)
    });
    let clients = join_all(clients).await;
    (clients.iter().map(|it| it.0).sum(), clients.iter().map(|it| it.1).max().unwrap())
}

#[tokio::test(start_paused = true)]
async fn instances_take_turns_with_tangled_sets_and_lose_nothing_by_it_if_holds_are_long() {
    fastrand::seed(1);
    // A set with so short a wait stays out of the rota.
    let (alone, in_rota) = (ms(1999), secs(5));
    for (work, least_gain) in
        [(Duration::from_micros(250), 2.0), (ms(1), 0.9), (ms(5), 0.9), (ms(20), 0.9)]
    {
        let world = World::default();
        let before = tangled_sets(&world, work, alone).await;
        let after = tangled_sets(&world, work, in_rota).await;
        assert!(f64::from(after.0) >= least_gain * f64::from(before.0), "{before:?} {after:?}");
        sleep(ms(50)).await;
        world.assert_idle().await;
    }
}
