//! On the real clock: the program's runtimes block, end, or are not there.

use std::{assert_matches, sync::Arc, thread, time::Duration};

use tokio::{
    runtime::{Builder, Runtime},
    sync::Barrier,
    task::JoinSet,
    time::sleep,
};
use tower_lock::{Error, Lease, Locker, Settings};

use crate::world::{World, ms};

const LEASE: Duration = Duration::from_millis(900);

fn runtime(workers: usize) -> Runtime {
    match workers {
        1 => Builder::new_current_thread().enable_all().build().unwrap(),
        _ => Builder::new_multi_thread().worker_threads(workers).enable_all().build().unwrap(),
    }
}

/// Each worker gets a key from another instance, and blocks for three leases.
fn block_every_worker(workers: usize, locker: impl Fn(&World) -> Locker) {
    let world = World::default();
    runtime(workers).block_on(async {
        let (here, there) = (locker(&world), locker(&world));
        let first = there.lock_all((0..workers).map(|id| ("k", id))).await.unwrap();
        let all_inside = Arc::new(Barrier::new(workers));
        let handlers = (0..workers).map(|id| {
            let (request, all_inside) = (here.lock(("k", id)), all_inside.clone());
            async move {
                let guard = request.await.unwrap();
                all_inside.wait().await;
                thread::sleep(3 * LEASE);
                guard.release().await
            }
        });
        let handlers: JoinSet<_> = handlers.collect();
        sleep(ms(50)).await;
        drop(first);
        for outcome in handlers.join_all().await {
            outcome.expect("the lease was renewed throughout");
        }
    });
}

fn over_a_link(world: &World) -> Locker {
    world.locker_with(Settings::new().lease(LEASE))
}

fn in_memory(world: &World) -> Locker {
    Settings::new().lease(LEASE).build(world.store.clone()).unwrap()
}

#[test]
fn handlers_that_block_every_thread_keep_their_locks() {
    thread::scope(|scope| {
        for workers in [1, 3] {
            scope.spawn(move || block_every_worker(workers, over_a_link));
            scope.spawn(move || block_every_worker(workers, in_memory));
        }
    });
}

#[test]
fn a_hold_is_renewed_and_released_after_its_runtime_has_ended() {
    thread::scope(|scope| {
        for locker in [over_a_link, in_memory] {
            scope.spawn(move || {
                let world = World::default();
                let guard = runtime(1).block_on(async { locker(&world).lock("k").await }).unwrap();
                thread::sleep(2 * LEASE);
                assert!(guard.is_held());
                drop(guard);
                assert_eq!(world.store.keys_in_use(), 0);
            });
        }
    });
}

#[test]
fn deadlines_pass_while_the_runtime_that_made_the_locker_stands_still() {
    for locker in [over_a_link, in_memory] {
        let (world, idle) = (World::default(), runtime(1));
        let lease = Lease::renewing(LEASE).max_hold(ms(200));
        let (locker, guard) = idle.block_on(async {
            let locker = locker(&world);
            let guard = locker.lock("k").lease(lease).await.unwrap();
            (locker, guard)
        });
        let elsewhere = async { tokio::join!(locker.lock("k").wait(ms(50)), guard.lost()).0 };
        let outcome =
            runtime(1).block_on(async { tokio::time::timeout(10 * LEASE, elsewhere).await });
        assert_matches!(outcome, Ok(Err(Error::Busy)));
    }
}

#[test]
fn the_end_of_main_waits_for_a_release_even_if_the_locker_lives_on() {
    // The order in which a runtime drops its tasks goes by their ids.
    for workers in [1, 2, 2, 2, 2, 2, 2, 2] {
        let world = World::with_round_trip(ms(20));
        let _kept_in_a_static = runtime(workers).block_on(async {
            let locker = world.locker();
            let (of_main, of_a_task) = tokio::join!(locker.lock("a"), locker.lock("b"));
            tokio::spawn(async move { (std::future::pending::<()>().await, of_a_task) });
            drop(of_main);
            locker
        });
        assert_eq!(world.store.keys_in_use(), 0);
    }
}

#[test]
fn a_shutdown_does_not_wait_for_a_runtime_that_stands_still() {
    let (idle, locker) = (runtime(1), Locker::memory());
    idle.block_on(async { drop(locker.lock("k").await.unwrap()) });
    let shutdown = async { tokio::time::timeout(10 * LEASE, locker.shutdown()).await };
    assert!(runtime(1).block_on(shutdown).is_ok());
}

#[test]
fn work_that_blocks_past_its_lease_before_its_first_poll_is_not_polled() {
    let request = Locker::memory().lock("k").lease(Lease::fixed(ms(50)));
    let outcome = runtime(1).block_on(request.run(|_| {
        thread::sleep(ms(100));
        async { panic!("polled after the loss") }
    }));
    assert_matches!(outcome, Err::<(), _>(Error::Lost));
}
