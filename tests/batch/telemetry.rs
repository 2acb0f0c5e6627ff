//! Each item is a request in the metrics, and each batch a hold.

use metrics_exporter_prometheus::PrometheusBuilder;
use tower_lock::Locker;

use crate::rig::{Rig, results};

#[tokio::test(start_paused = true)]
async fn items_count_as_requests_and_batches_as_holds() {
    let recorder = PrometheusBuilder::new().build_recorder();
    let _recording = metrics::set_default_local_recorder(&recorder);
    let expect = |series: &[(&str, &str, u32)]| {
        let page = recorder.handle().render();
        for (name, labels, value) in series {
            let line = format!("tower_lock_{name}{{resource=\"product\"{labels}}} {value}\n");
            assert!(page.contains(&line), "no {line} in\n{page}");
        }
    };

    let [first, second, leaver, fourth] = Rig::new(&Locker::memory()).submit([1, 2, 3, 4]).await;
    expect(&[("holds", "", 1), ("waiters", "", 3)]);
    leaver.abort();
    results([first, second, fourth]).await;
    expect(&[
        ("acquisitions_total", r#",outcome="acquired""#, 3),
        ("acquisitions_total", r#",outcome="cancelled""#, 1),
        ("wait_seconds_count", "", 4),
        ("hold_seconds_count", "", 2),
        ("batches_total", "", 2),
        ("batch_items_total", "", 3),
        ("holds", "", 0),
        ("waiters", "", 0),
    ]);
}
