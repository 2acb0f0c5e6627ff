//! `LockByLayer`.

use std::{
    assert_matches,
    task::{Context, Poll},
    time::Duration,
};

use futures_util::future::join_all;
use tokio::time::{Instant, sleep};
use tower::{BoxError, Layer, Service, ServiceBuilder, ServiceExt, service_fn};
use tower_lock::{Acquire, Error, Hold, Lease, LockByLayer};

use crate::{probe::Probe, slow_releases::SlowReleases, *};

#[derive(Debug)]
enum Failure {
    Lock(Error),
    Declined,
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Lock(error)
    }
}

fn by_order(locker: &Locker) -> LockByLayer<impl Fn(&u64) -> Acquire + Clone + use<>> {
    let locker = locker.clone();
    LockByLayer::new(move |order: &u64| locker.lock(("order", order)))
}

/// Takes a second, and declines order 0.
fn refunds(
    probe: &Probe,
) -> impl Service<u64, Response = String, Error = Failure, Future: Send + 'static> + Clone + use<> {
    let probe = probe.clone();
    service_fn(move |order| {
        let work = probe.clone().work(sleep(secs(1)));
        async move {
            work.await;
            (order != 0)
                .then(|| Hold::current().unwrap().key().to_string())
                .ok_or(Failure::Declined)
        }
    })
}

#[tokio::test(start_paused = true)]
async fn calls_for_one_key_take_turns_across_instances() {
    let ((_, here, there), probe) = (two_instances(), Probe::default());
    let call = |locker| by_order(locker).layer(refunds(&probe)).oneshot(7);
    let answers = join_all([&here, &there, &here].map(call)).await;
    assert!(answers.iter().all(|answer| answer.as_ref().unwrap() == "order:7"));
    assert_eq!(probe.most_inside(), 1);
}

#[tokio::test(start_paused = true)]
async fn refusals_losses_and_the_services_errors_share_its_error_type() {
    let ((store, locker, _), probe) = (two_instances(), Probe::default());
    let call = |order| by_order(&locker).layer(refunds(&probe)).oneshot(order);
    let _holder = locker.lock(("order", 7)).await.unwrap();
    assert_matches!(call(7).await, Err(Failure::Lock(Error::Busy)));
    assert_eq!(probe.started(), 0);
    assert_matches!(call(0).await, Err(Failure::Declined));
    let (lost, ()) = tokio::join!(call(8), async {
        sleep(MOMENT).await;
        store.lose_leases();
    });
    assert_matches!(lost, Err(Failure::Lock(Error::Lost)));
}

#[tokio::test(start_paused = true)]
async fn a_dropped_call_finishes_under_the_lock_unless_told_to_cancel() {
    let ((store, locker, _), probe) = (two_instances(), Probe::default());
    give_up_on(by_order(&locker).cancel_on_drop().layer(refunds(&probe)).oneshot(7)).await;
    assert_eq!((store.keys_in_use(), probe.inside()), (0, 0));
    give_up_on(by_order(&locker).layer(refunds(&probe)).oneshot(7)).await;
    assert_eq!((store.keys_in_use(), probe.inside()), (1, 1));
    locker.shutdown().await;
    assert_eq!(probe.finished(), 1);
}

#[tokio::test(start_paused = true)]
async fn waiters_reserve_nothing_of_the_inner_service() {
    let (_, locker, _) = two_instances();
    let limited = ServiceBuilder::new().layer(by_order(&locker)).concurrency_limit(1);
    let service = limited.service_fn(async |order: u64| Ok::<_, BoxError>(order));
    let _holder = locker.lock(("order", 7)).await.unwrap();
    let mut waiter = Box::pin(service.clone().oneshot(7));
    assert!(futures_util::poll!(&mut waiter).is_pending());
    let began = Instant::now();
    assert_eq!((service.oneshot(8).await.unwrap(), began.elapsed()), (8, secs(0)));
}

#[tokio::test]
async fn a_service_that_blocks_past_the_lease_while_it_gets_ready_is_not_called() {
    #[derive(Clone)]
    struct Slow;
    impl Service<u64> for Slow {
        type Response = ();
        type Error = Error;
        type Future = std::future::Ready<Result<(), Error>>;

        fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Error>> {
            std::thread::sleep(Duration::from_millis(250));
            Poll::Ready(Ok(()))
        }

        fn call(&mut self, _: u64) -> Self::Future {
            panic!("it was called with no lock")
        }
    }
    let (locker, lease) = (Locker::memory(), Lease::fixed(Duration::from_millis(200)));
    let layer = LockByLayer::new(move |order: &u64| locker.lock(("order", order)).lease(lease));
    assert_matches!(layer.layer(Slow).oneshot(7).await, Err(Error::Lost));
}

#[tokio::test(start_paused = true)]
async fn confirm_release_answers_after_the_release() {
    let store = MemoryStore::new();
    let locker = Settings::new().build(SlowReleases(store.clone())).unwrap();
    let service = by_order(&locker).confirm_release().layer(refunds(&Probe::default()));
    service.oneshot(7).await.unwrap();
    assert_eq!(store.keys_in_use(), 0);
}

#[cfg(feature = "tonic")]
#[test]
fn an_error_becomes_a_grpc_status_that_keeps_the_stores_words_from_the_client() {
    use std::error::Error as _;

    use tonic::{Code, Status};
    use tower_lock::store::StoreError;

    assert_eq!(Status::from(Error::Busy).code(), Code::Aborted);
    assert_eq!(Status::from(Error::Lost).code(), Code::Unknown);
    let status = Status::from(Error::from(StoreError::transient("db.internal is down")));
    assert_eq!(status.code(), Code::Unavailable);
    assert!(!status.message().contains("db.internal"));
    assert!(status.source().unwrap().to_string().contains("db.internal"));
}
