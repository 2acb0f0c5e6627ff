//! Every way into and out of a handler.

use std::{
    convert::Infallible,
    future::{pending, poll_fn},
    pin::pin,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
    task::{Context, Poll, Waker},
    time::Duration,
};

use axum::{body::Body, extract::Request, response::Response};
use futures_util::{FutureExt, future::join_all, poll};
use tokio::time::{Instant, advance, sleep};
use tower::{Layer, Service, ServiceBuilder, ServiceExt, service_fn};
use tower_lock::{Hold, Lease, LockLayer, LockService, ResponseFuture, Wait};

use crate::rig::*;

#[test]
fn the_public_types_cross_threads() {
    fn shared<T: Clone + Send + Sync>() {}
    fn sent<T: Send + Unpin>() {}
    shared::<LockLayer>();
    shared::<LockService<axum::Router>>();
    sent::<ResponseFuture<axum::Router, Body>>();
    sent::<tower_lock::Body>();
}

#[tokio::test(start_paused = true)]
async fn requests_for_one_key_take_turns_across_instances() {
    let (rig, probe) = (Rig::new(), Probe::default());
    let apps = [probe.app(rig.layer(), MOMENT), probe.app(rig.other().layer(), MOMENT)];
    let answers = join_all((0..20).map(|n| ask(&apps[n % 2], post("/7")))).await;
    assert_eq!(answers, ["done"; 20]);
    assert_eq!((probe.most_inside(), rig.held().await), (1, 0));
}

#[tokio::test(start_paused = true)]
async fn requests_for_different_keys_overlap() {
    let (rig, probe) = (Rig::new(), Probe::default());
    let app = probe.app(rig.layer(), secs(1));
    tokio::join!(ask(&app, post("/7")), ask(&app, post("/8")));
    assert_eq!(probe.most_inside(), 2);
}

#[tokio::test(start_paused = true)]
async fn a_handler_keeps_its_key_for_many_leases() {
    let rig = Rig::new();
    let slow = start(&Probe::default().app(rig.layer(), LEASE * 4), post("/7")).await;
    sleep(LEASE * 3).await;
    assert_eq!(ask(&app(rig.other().layer(), show_keys), post("/7")).await, "409 lock_busy");
    assert_eq!(slow.await.unwrap(), "done");
}

#[tokio::test(start_paused = true)]
async fn an_error_releases_and_passes_through() {
    #[derive(Debug, PartialEq)]
    struct Declined;
    let rig = Rig::new();
    let failing = service_fn(|_: Request| async { Err::<Response, _>(Declined) });
    assert_eq!(rig.layer().layer(failing).oneshot(post("/7")).await.unwrap_err(), Declined);
    assert_eq!(rig.held().await, 0);
}

#[tokio::test(start_paused = true)]
async fn a_panic_releases_and_passes_through() {
    let rig = Rig::new();
    let app = app(rig.layer(), async || -> () {
        sleep(MOMENT).await;
        panic!("out of paper")
    });
    let mut caught = pin!(std::panic::AssertUnwindSafe(app.oneshot(post("/7"))).catch_unwind());
    let panic = caught.as_mut().await.unwrap_err();
    assert_eq!(panic.downcast_ref(), Some(&"out of paper"));
    assert_eq!(rig.held().await, 0, "even though the future has not been dropped");
}

#[tokio::test(start_paused = true)]
async fn a_request_dropped_while_it_waits_never_runs() {
    let (rig, probe) = (Rig::new(), Probe::default());
    let holder = rig.other().locker.lock(("order", 7)).await.unwrap();
    start(&probe.app(rig.layer(), MOMENT), post("/7")).await.abort();
    assert_eq!(rig.held().await, 1);
    drop(holder);
    assert_eq!((rig.held().await, probe.started()), (0, 0));
}

#[tokio::test(start_paused = true)]
async fn a_request_dropped_at_any_poll_leaves_the_key_free() {
    let mut dropped_before_handler = 0;
    for polls in 0..6 {
        let (rig, probe) = (Rig::with_slow_releases(), Probe::default());
        let mut call = Box::pin(probe.app(rig.layer(), secs(1)).oneshot(post("/7")));
        for _ in 0..polls {
            assert!(poll!(&mut call).is_pending());
            tokio::task::yield_now().await;
        }
        let started = probe.started();
        dropped_before_handler += usize::from(polls > 0 && started == 0);
        drop(call);
        sleep(secs(2)).await;
        assert_eq!((rig.held().await, probe.started()), (0, started), "after {polls} polls");
    }
    assert!(dropped_before_handler > 0);
}

#[tokio::test(start_paused = true)]
async fn a_dropped_request_leaves_its_handler_to_finish_under_the_lock() {
    let (rig, probe) = (Rig::new(), Probe::default());
    let app = probe.app(rig.layer(), secs(3));
    start(&app, post("/7")).await.abort();
    assert_eq!(ask(&app, post("/7")).await, "done");
    assert_eq!((probe.finished(), probe.most_inside(), rig.held().await), (2, 1, 0));
}

#[tokio::test(start_paused = true)]
async fn a_retry_after_a_hang_up_waits_for_the_end_of_a_long_handler() {
    let (rig, probe) = (Rig::new(), Probe::default());
    start(&probe.app(rig.layer(), LEASE * 9), post("/7")).await.abort();
    let retry = probe.app(rig.other().layer().wait(LEASE * 10), MOMENT);
    assert_eq!(ask(&retry, post("/7")).await, "done");
    assert_eq!((probe.finished(), probe.most_inside(), rig.held().await), (2, 1, 0));
}

#[tokio::test(start_paused = true)]
async fn the_handler_of_a_dropped_request_ends_at_max_hold() {
    let (rig, probe) = (Rig::new(), Probe::default());
    start(&probe.app(rig.layer(), secs(999)), post("/7")).await.abort();
    sleep(secs(299)).await;
    assert_eq!((rig.held().await, probe.inside()), (1, 1));
    sleep(secs(1)).await;
    assert_eq!((rig.held().await, probe.inside(), probe.finished()), (0, 0, 0));
}

#[tokio::test(start_paused = true)]
async fn cancel_on_drop_releases_at_once() {
    let (rig, probe) = (Rig::new(), Probe::default());
    start(&probe.app(rig.layer().cancel_on_drop(), secs(3)), post("/7")).await.abort();
    assert_eq!((rig.held().await, probe.inside(), probe.finished()), (0, 0, 0));
}

#[tokio::test(start_paused = true)]
async fn a_handler_is_dropped_before_its_key_is_released() {
    for layer in [|layer| layer, LockLayer::cancel_on_drop] {
        let rig = Rig::new();
        let held_at_drop = Arc::new(AtomicUsize::new(0));
        let (seen, store) = (held_at_drop.clone(), rig.store.clone());
        let app = app(layer(rig.layer()), async move || {
            let _cleanup = OnDrop(|| seen.store(store.keys_in_use(), SeqCst));
            sleep(LEASE).await;
        });
        start(&app, post("/7")).await.abort();
        sleep(LEASE).await;
        assert_eq!((rig.held().await, held_at_drop.load(SeqCst)), (0, 1));
    }
}

#[tokio::test(start_paused = true)]
async fn a_request_dropped_on_a_plain_thread_still_finishes() {
    let (rig, probe) = (Rig::new(), Probe::default());
    let mut call = Box::pin(probe.app(rig.layer(), secs(1)).oneshot(post("/7")));
    assert!(poll!(&mut call).is_pending());
    std::thread::spawn(move || drop(call)).join().unwrap();
    sleep(secs(1)).await;
    assert_eq!((rig.held().await, probe.finished()), (0, 1));
}

#[test]
fn a_request_dropped_after_its_runtime_cancels_without_a_panic() {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap();
    let entered = runtime.enter();
    let (rig, probe) = (Rig::new(), Probe::default());
    let mut call = Box::pin(probe.app(rig.layer(), LEASE).oneshot(post("/7")));
    assert!(call.poll_unpin(&mut Context::from_waker(Waker::noop())).is_pending());
    assert_eq!(probe.inside(), 1);
    drop(entered);
    drop(runtime);
    drop(call);
    assert_eq!(probe.inside(), 0);
}

#[tokio::test(start_paused = true)]
async fn shutdown_waits_for_the_handler_of_a_dropped_request() {
    let (rig, probe) = (Rig::new(), Probe::default());
    let app = probe.app(rig.layer(), secs(2));
    start(&app, post("/7")).await.abort();
    let waiter = start(&app, post("/7")).await;
    rig.locker.shutdown().await;
    assert_eq!((probe.finished(), rig.store.keys_in_use()), (1, 0));
    assert_eq!(waiter.await.unwrap(), "503 lock_shutting_down");
}

#[tokio::test(start_paused = true)]
async fn a_lost_lease_stops_the_handler_and_says_the_outcome_is_unknown() {
    let (rig, probe) = (Rig::new(), Probe::default());
    let (app, began) = (probe.app(rig.layer(), LEASE), Instant::now());
    let (answer, ()) = tokio::join!(send(&app, post("/7")), async {
        sleep(secs(1)).await;
        rig.store.lose_leases();
    });
    assert_eq!(answer.brief(), "500 lock_lost");
    assert!(answer.problem("detail").contains("outcome is unknown"));
    assert!(began.elapsed() < LEASE / 2);
    assert_eq!((probe.inside(), probe.finished(), rig.held().await), (0, 0, 0));
}

#[tokio::test(start_paused = true)]
async fn a_handler_that_cannot_be_renewed_stops_within_its_lease() {
    let (rig, probe) = (Rig::new(), Probe::default());
    let began = Instant::now();
    let call = start(&probe.app(rig.layer(), LEASE * 2), post("/7")).await;
    rig.store.set_down(true);
    assert_eq!(call.await.unwrap(), "500 lock_lost");
    assert!(began.elapsed() <= LEASE);
}

#[tokio::test(start_paused = true)]
async fn a_handler_is_not_polled_past_its_deadline() {
    let (rig, probe) = (Rig::new(), Probe::default());
    let app = probe.app(rig.layer().lease(Lease::fixed(secs(1))), secs(2));
    let mut call = pin!(ask(&app, post("/7")));
    assert!(poll!(&mut call).is_pending());
    advance(secs(3)).await;
    assert_eq!((call.await.as_str(), probe.finished()), ("500 lock_lost", 0));
}

#[tokio::test(start_paused = true)]
async fn a_handler_that_returns_late_is_no_success() {
    let app = app(Rig::new().layer(), async || block_for(LEASE));
    assert_eq!(ask(&app, post("/7")).await, "500 lock_lost");
}

#[tokio::test(start_paused = true)]
async fn a_hold_that_never_ends_is_a_loss_after_five_minutes() {
    let (rig, began) = (Rig::new(), Instant::now());
    assert_eq!(ask(&app(rig.layer(), pending::<()>), post("/7")).await, "500 lock_lost");
    assert_eq!((began.elapsed().as_secs_f32().round(), rig.held().await), (300.0, 0));
}

/// Blocks its thread for two leases, and tells whether the key was still its own.
async fn block_for_two_leases(lease: fn(Duration) -> Lease) -> String {
    const SHORT: Duration = Duration::from_millis(900);
    let rig = Rig::new();
    let store = rig.store.clone();
    let app = app(rig.layer().lease(lease(SHORT)), async move || {
        std::thread::sleep(SHORT * 2);
        format!("keys held: {}", store.keys_in_use())
    });
    tokio::spawn(async move { ask(&app, post("/7")).await }).await.unwrap()
}

#[tokio::test]
async fn a_handler_that_blocks_the_only_thread_keeps_its_lock() {
    assert_eq!(block_for_two_leases(Lease::renewing).await, "keys held: 1");
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn a_handler_that_blocks_every_worker_keeps_a_lock_that_is_renewed() {
    assert_eq!(block_for_two_leases(Lease::renewing).await, "keys held: 1");
    assert_eq!(block_for_two_leases(Lease::fixed).await, "500 lock_lost");
}

#[tokio::test(start_paused = true)]
async fn spawned_work_hears_when_the_hold_ends() {
    let (rig, probe) = (Rig::new(), Probe::default());
    let spawned = probe.clone();
    let app = app(rig.layer(), async move |hold: Hold| {
        tokio::spawn(spawned.work(async move { hold.lost().await }));
        pending::<()>().await;
    });
    let _call = start(&app, post("/7")).await;
    assert_eq!(probe.inside(), 1);
    rig.store.lose_leases();
    assert_eq!((rig.held().await, probe.finished()), (0, 1));
}

#[tokio::test(start_paused = true)]
async fn a_layer_that_waits_answers_before_the_release_is_confirmed() {
    let rig = Rig::with_slow_releases();
    assert_eq!(ask(&app(rig.layer(), show_keys), post("/7")).await, "order:7");
    assert_eq!(rig.store.keys_in_use(), 1);
    sleep(SLOW_RELEASE).await;
    assert_eq!(rig.held().await, 0);
}

#[tokio::test(start_paused = true)]
async fn a_client_is_never_refused_for_its_own_finished_request() {
    let rig = Rig::with_slow_releases();
    let apps = [rig.layer(), rig.other().layer()].map(|l| app(l.wait(Wait::NEVER), show_keys));
    for app in apps.iter().cycle().take(6) {
        assert_eq!(ask(app, post("/7")).await, "order:7");
    }
}

#[tokio::test(start_paused = true)]
async fn a_failed_release_leaves_the_response_alone() {
    for wait in [Wait::NEVER, Wait::up_to(WAIT)] {
        let rig = Rig::new();
        let store = rig.store.clone();
        let app = app(rig.layer().wait(wait), async move || {
            store.set_down(true);
            "paid"
        });
        assert_eq!(ask(&app, post("/7")).await, "paid");
    }
}

/// Two requests wait for one key while a third asks for a free one.
async fn assert_waiters_reserve_nothing<S>(rig: &Rig, service: S)
where
    S: Service<Request, Response = Response<tower_lock::Body>> + Clone + Send + 'static,
    S::Future: Send,
    S::Error: std::fmt::Debug + Send,
{
    let holder = rig.locker.lock(("order", 7)).await.unwrap();
    let waiters = [(); 2].map(|()| tokio::spawn(service.clone().oneshot(post("/7"))));
    sleep(MOMENT).await;
    let began = Instant::now();
    assert_eq!(service.oneshot(post("/8")).await.unwrap().status(), 200);
    assert_eq!(began.elapsed(), Duration::ZERO);
    drop(holder);
    for waiter in waiters {
        assert_eq!(waiter.await.unwrap().unwrap().status(), 200);
    }
}

#[tokio::test(start_paused = true)]
async fn waiters_reserve_nothing_of_a_concurrency_limit_or_a_buffer() {
    let rig = Rig::new();
    let ok = service_fn(|_: Request| async { Ok::<_, Infallible>(Response::new(Body::empty())) });
    let locked = || ServiceBuilder::new().layer(rig.layer());
    assert_waiters_reserve_nothing(&rig, locked().concurrency_limit(2).service(ok)).await;
    assert_waiters_reserve_nothing(&rig, locked().buffer(2).service(ok)).await;
}

#[derive(Clone)]
struct NeverReady;

impl Service<Request> for NeverReady {
    type Response = Response;
    type Error = Infallible;
    type Future = std::future::Ready<Result<Response, Infallible>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        Poll::Pending
    }

    fn call(&mut self, _: Request) -> Self::Future {
        panic!("called before it was ready")
    }
}

#[tokio::test(start_paused = true)]
async fn waiting_for_the_inner_service_counts_under_the_lease() {
    let rig = Rig::new();
    let mut service = rig.layer().lease(Lease::fixed(secs(1))).layer(NeverReady);
    poll_fn(|cx| Service::<Request>::poll_ready(&mut service, cx)).await.unwrap();
    assert_eq!(service.call(post("/7")).await.unwrap().status(), 500);
    assert_eq!(rig.held().await, 0);
}

#[tokio::test(start_paused = true)]
async fn a_timeout_inside_the_layer_cancels_the_handler_and_releases() {
    let rig = Rig::new();
    let stuck = service_fn(|_: Request| pending::<Result<Response, Infallible>>());
    let service = ServiceBuilder::new().layer(rig.layer()).timeout(secs(1)).service(stuck);
    let error = service.oneshot(post("/7")).await.unwrap_err();
    assert!(error.is::<tower::timeout::error::Elapsed>());
    assert_eq!(rig.held().await, 0);
}

#[tokio::test(start_paused = true)]
async fn the_handler_runs_in_the_span_of_its_hold() {
    let app = app(Rig::new().layer(), async |hold: Hold| {
        sleep(MOMENT).await;
        let current = tracing::Span::current().id();
        (current.is_some() && current == hold.span().id()).to_string()
    });
    assert_eq!(ask(&app, post("/7")).await, "true");
}

#[tokio::test(start_paused = true)]
async fn confirm_release_answers_after_the_release() {
    let rig = Rig::with_slow_releases();
    assert_eq!(ask(&app(rig.layer().confirm_release(), show_keys), post("/7")).await, "order:7");
    assert_eq!(rig.store.keys_in_use(), 0);
}

#[tokio::test(start_paused = true)]
async fn mounted_on_the_method_router_the_layer_never_delays_a_405() {
    let (rig, began) = (Rig::new(), Instant::now());
    let _holder = rig.locker.lock(("order", 7)).await.unwrap();
    let pay = axum::routing::post(show_keys).route_layer(rig.layer());
    let answer = send(&axum::Router::new().route("/{id}", pay), request("GET", "/7")).await;
    assert_eq!((answer.status.as_u16(), began.elapsed()), (405, Duration::ZERO));
}

#[tokio::test]
async fn the_service_gives_access_to_its_inner_one() {
    let mut service = Rig::new().layer().layer(1);
    *service.get_mut() += *service.get_ref();
    assert_eq!(service.into_inner(), 2);
}
