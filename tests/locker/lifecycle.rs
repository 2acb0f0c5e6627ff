use std::{
    assert_matches,
    panic::AssertUnwindSafe,
    sync::Arc,
    task::{Context, Wake, Waker},
    thread,
    time::Duration,
};

use futures_util::FutureExt;
use tokio::{
    runtime::{self, Runtime},
    time::{Instant, sleep},
};
use tower_lock::{Error, Guard, Hold, Locker, Locking, Settings};

use crate::world::{World, ms, queue, secs};

const _: () = {
    const fn crosses_threads<T: Send + Sync + Unpin + 'static>() {}
    crosses_threads::<(Locker, Guard, Hold, Locking, Error)>();
};

fn paused_runtime() -> Runtime {
    runtime::Builder::new_current_thread().enable_time().start_paused(true).build().unwrap()
}

#[tokio::test(start_paused = true)]
async fn shutdown_refuses_waiters_renews_while_holds_drain_and_flushes_releases() {
    let world = World::default();
    let locker = world.locker();
    let guard = locker.lock("k").await.unwrap();
    let waiter = queue(locker.lock("k")).await;
    let holder = async {
        assert_matches!(waiter.await.unwrap(), Err(Error::ShuttingDown));
        assert_matches!(locker.lock("new").await, Err(Error::ShuttingDown));
        assert_matches!(locker.health().await, Err(Error::ShuttingDown));
        sleep(secs(25)).await;
        assert!(guard.is_held() && guard.lock("further").await.is_ok());
        drop(guard);
    };
    let start = Instant::now();
    tokio::join!(locker.shutdown(), holder);
    assert!(start.elapsed() < secs(26));
    assert_eq!(world.store.keys_in_use(), 0);
}

#[tokio::test(start_paused = true)]
async fn a_hold_that_outlasts_shutdown_is_lost_and_keeps_its_key_until_it_stops() {
    let world = World::default();
    let locker = world.locker();
    let guard = locker.lock("k").await.unwrap();
    let start = Instant::now();
    locker.shutdown_within(secs(1)).await;
    assert_eq!((start.elapsed(), guard.is_held()), (ms(1250), false));
    assert_eq!(world.store.keys_in_use(), 1);
    drop(guard);
    world.assert_idle().await;
}

#[tokio::test(start_paused = true)]
async fn the_last_handle_takes_the_background_tasks_with_it() {
    let world = World::default();
    let guard = world.locker().lock("k").await.unwrap();
    sleep(secs(30)).await;
    assert!(guard.is_held());
    drop(guard);
    world.assert_idle().await;
    assert_eq!(runtime::Handle::current().metrics().num_alive_tasks(), 0);
}

#[tokio::test(start_paused = true)]
async fn a_guard_releases_on_a_plain_thread_and_while_unwinding() {
    let world = World::default();
    let locker = world.locker();
    let (first, second) = (locker.lock("a").await.unwrap(), locker.lock("b").await.unwrap());
    thread::spawn(move || drop(first)).join().unwrap();
    let unwinding = AssertUnwindSafe(move || {
        let _guard = second;
        panic!("on purpose");
    });
    assert!(std::panic::catch_unwind(unwinding).is_err());
    world.assert_idle().await;
}

#[test]
fn a_locker_on_a_paused_clock_moves_on_to_the_next_runtime() {
    let locker = Locker::memory();
    let guard = paused_runtime().block_on(locker.lock("k").into_future()).unwrap();
    drop(guard);
    paused_runtime().block_on(async {
        let guard = locker.try_lock("k").await.unwrap();
        sleep(secs(60)).await;
        assert!(guard.is_held());
    });
}

#[test]
fn with_its_paused_runtime_gone_a_release_and_a_request_fail_instead_of_hanging() {
    let runtime = paused_runtime();
    let locker = runtime.block_on(async { World::default().locker() });
    let mut release = Box::pin(runtime.block_on(locker.lock("k").into_future()).unwrap().release());
    assert!((&mut release).now_or_never().is_none());
    drop(runtime);
    assert_matches!(release.now_or_never(), Some(Err(Error::Unavailable(_))));
    let request = locker.lock("other").into_future();
    assert_matches!(request.now_or_never(), Some(Err(Error::Unavailable(_))));
}

#[tokio::test]
async fn impossible_settings_and_urls_name_their_cause_and_no_password() {
    let refusals = [
        (Settings::new().lease(Duration::ZERO).connect("memory://").await, "`lease`"),
        (Settings::new().max_waiters(0).connect("memory://").await, "`max_waiters`"),
        (Locker::connect("user:hunter2@host").await, "scheme"),
        (Locker::connect("mongodb://user:hunter2@host").await, "none of memory, redis"),
    ];
    for (outcome, cause) in refusals {
        let text = format!("{:?}", outcome.unwrap_err());
        assert!(text.contains(cause) && !text.contains("hunter2"), "{text}");
    }
    let locker = Locker::connect(" Memory://\n").await.unwrap();
    assert_matches!(locker.lock("k").permits(0).await, Err(Error::InvalidSettings(_)));
}

#[tokio::test]
async fn the_memory_store_follows_a_clock_that_is_paused_after_its_first_use() {
    let locker = Locker::memory();
    let guard = locker.lock("k").await.unwrap();
    tokio::time::pause();
    sleep(secs(60)).await;
    assert_matches!(locker.lock("k").await, Err(Error::Busy));
    assert!(guard.is_held());
}

#[tokio::test(start_paused = true)]
async fn a_holder_hears_that_a_shutdown_has_begun() {
    let locker = World::default().locker();
    let guard = locker.lock("k").await.unwrap();
    assert!(locker.shutting_down().now_or_never().is_none());
    let start = Instant::now();
    tokio::join!(locker.shutdown(), async {
        locker.shutting_down().await;
        drop(guard);
    });
    assert_eq!(start.elapsed(), ms(2));
}

/// A task that owns a guard.
struct Task(#[expect(dead_code)] Guard);

#[expect(clippy::manual_noop_waker, reason = "dropping it releases the guard")]
impl Wake for Task {
    fn wake(self: Arc<Self>) {}
}

#[tokio::test(start_paused = true)]
async fn a_waker_is_let_go_when_it_is_replaced_or_its_guard_ends() {
    let locker = Locker::memory();
    let outer = locker.lock("k").await.unwrap();
    let task = async |key| Waker::from(Arc::new(Task(locker.try_lock(key).await.unwrap())));

    let mut waiting = locker.lock("k").into_future();
    for waker in [task("a").await, Waker::noop().clone()] {
        assert!(waiting.poll_unpin(&mut Context::from_waker(&waker)).is_pending());
    }
    let mut again = outer.lock("k").await.unwrap();
    assert!(again.poll_lost(&mut Context::from_waker(&task("a").await)).is_pending());
    drop(again);
    assert!(locker.try_lock("a").await.is_ok());
}
