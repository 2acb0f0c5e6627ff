//! Metrics and logs. A test binary of its own, since `tracing` remembers across threads that nobody
//! was listening to a log line.

use std::{assert_matches, fs, time::Duration};

use futures_util::FutureExt;
use metrics_exporter_prometheus::PrometheusBuilder;
use tokio::time::{sleep, timeout};
use tower_lock::{Error, Lease, Settings, store::MemoryStore};
use tracing_subscriber::{fmt::format::FmtSpan, util::SubscriberInitExt};

const SECOND: Duration = Duration::from_secs(1);

/// Records this thread's log, and gives a function that counts a text in it.
fn record_log() -> impl Fn(&str) -> usize {
    let log = tempfile::NamedTempFile::new().unwrap();
    let logger = tracing_subscriber::fmt().with_writer(log.reopen().unwrap()).with_ansi(false);
    let logging = logger.with_span_events(FmtSpan::CLOSE).finish().set_default();
    move |text| {
        let _still_logging = &logging;
        fs::read_to_string(&log).unwrap().matches(text).count()
    }
}

#[tokio::test(start_paused = true)]
async fn metrics_and_logs_tell_what_happened() {
    let recorder = PrometheusBuilder::new().build_recorder();
    let _recording = metrics::set_default_local_recorder(&recorder);
    let expect = |lines: &[&str]| {
        let page = recorder.handle().render();
        for line in lines {
            assert!(page.contains(&format!("tower_lock_{line}\n")), "no {line} in\n{page}");
        }
        assert!(!page.contains("4711"), "an id is a label in\n{page}");
    };
    let logged = record_log();

    let store = MemoryStore::new();
    let lease = Lease::default().expected_hold(2 * SECOND);
    let locker = Settings::new().lease(lease).wait(SECOND).build(store.clone()).unwrap();
    let order = || locker.lock(("order", 4711));

    let guard = order().await.unwrap();
    let waiter = tokio::spawn(order().into_future());
    timeout(SECOND / 2, order()).await.unwrap_err();
    expect(&[r#"holds{resource="order"} 1"#, r#"waiters{resource="order"} 1"#]);
    waiter.await.unwrap().unwrap_err();
    sleep(2 * SECOND).await;
    drop(guard);
    drop(locker.lock(String::from("order-4711")).await);
    expect(&[
        r#"acquisitions_total{resource="order",outcome="acquired"} 1"#,
        r#"acquisitions_total{resource="order",outcome="busy"} 1"#,
        r#"acquisitions_total{resource="order",outcome="cancelled"} 1"#,
        r#"acquisitions_total{resource="unnamed",outcome="acquired"} 1"#,
        r#"wait_seconds_sum{resource="order"} 1.5"#,
        r#"hold_seconds_sum{resource="order"} 3"#,
        r#"long_holds_total{resource="order"} 1"#,
        r#"lost_leases_total{resource="order"} 0"#,
        r#"renewal_failures_total{resource="order"} 0"#,
        r#"holds{resource="order"} 0"#,
        r#"waiters{resource="order"} 0"#,
    ]);
    assert_eq!(logged("held for over 2s"), 1);
    assert_eq!(logged(r#"lock.wait{resource="order" key="lock:order:4711" outcome="busy"}"#), 1);
    assert_eq!(logged(r#"lock.hold{resource="order" key="lock:order:4711" fence="#), 1);

    let (lost, unreleased) = (order().await.unwrap(), locker.lock(("order", 8)).await.unwrap());
    store.set_down(true);
    drop(unreleased);
    for _ in 0..3 {
        locker.lock(("order", 9)).await.unwrap_err();
    }
    lost.lost().await;
    sleep(SECOND).await;
    store.set_down(false);
    sleep(2 * SECOND).await;
    drop((lost, order().await));
    expect(&[
        r#"acquisitions_total{resource="order",outcome="unavailable"} 3"#,
        r#"lost_leases_total{resource="order"} 1"#,
        r#"release_failures_total{resource="order"} 1"#,
    ]);
    assert!(!recorder.handle().render().contains(r#"renewal_failures_total{resource="order"} 0"#));
    assert_eq!(logged("a lock was lost: its lease could not be renewed in time"), 1);
    assert_eq!((logged("the lock store fails"), logged("the lock store has recovered")), (1, 1));
}

#[tokio::test(start_paused = true)]
async fn a_crowded_key_is_named_in_one_warning_every_ten_seconds() {
    let logged = record_log();
    let settings = Settings::new().lease(60 * SECOND).wait(60 * SECOND).max_waiters_per_key(1100);
    let locker = settings.build(MemoryStore::new()).unwrap();
    let _held = locker.lock(("product", "7\n")).await.unwrap();
    let mut waiters = Vec::new();
    let mut queue_up = |count| {
        waiters.extend((0..count).map(|_| {
            let mut waiter = locker.lock(("product", "7\n")).into_future();
            assert!((&mut waiter).now_or_never().is_none());
            waiter
        }));
    };

    queue_up(999);
    assert_eq!(logged("WARN"), 0);
    queue_up(101);
    let fields = r#"resource="product" key="lock:product:7\n" waiters="#;
    assert_eq!((logged(&format!("a lock has a long queue {fields}1000")), logged("WARN")), (1, 1));

    for _ in 0..25 {
        assert_matches!(locker.lock(("product", "7\n")).await, Err(Error::Overloaded));
        sleep(SECOND).await;
    }
    assert_eq!((logged(&format!("a lock refuses requests {fields}")), logged("WARN")), (2, 3));
}
