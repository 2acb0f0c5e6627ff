//! Metrics and logs. A test binary of its own, since `tracing` remembers across threads that nobody
//! was listening to a log line.

use std::{fs, time::Duration};

use metrics_exporter_prometheus::PrometheusBuilder;
use tokio::time::{sleep, timeout};
use tower_lock::{Lease, Settings, store::MemoryStore};
use tracing_subscriber::{fmt::format::FmtSpan, util::SubscriberInitExt};

const SECOND: Duration = Duration::from_secs(1);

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
    let log = tempfile::NamedTempFile::new().unwrap();
    let logger = tracing_subscriber::fmt().with_writer(log.reopen().unwrap()).with_ansi(false);
    let _logging = logger.with_span_events(FmtSpan::CLOSE).finish().set_default();
    let logged = |text| fs::read_to_string(&log).unwrap().matches(text).count();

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
