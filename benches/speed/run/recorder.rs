//! A Prometheus recorder that can be taken away again, which a global recorder cannot.

use std::sync::Once;

use metrics::{
    Counter, Gauge, Histogram, Key, KeyName, Metadata, NoopRecorder, Recorder, SharedString, Unit,
};
use metrics_exporter_prometheus::{PrometheusBuilder, PrometheusRecorder};
use parking_lot::Mutex;

static CURRENT: Mutex<Option<PrometheusRecorder>> = Mutex::new(None);

/// The lockers that are made while this lives record their metrics.
pub struct Recording(());

impl Recording {
    pub fn start() -> Self {
        static INSTALL: Once = Once::new();
        INSTALL.call_once(|| metrics::set_global_recorder(Switch).expect("there is no other"));
        *CURRENT.lock() = Some(PrometheusBuilder::new().build_recorder());
        Self(())
    }
}

impl Drop for Recording {
    fn drop(&mut self) {
        *CURRENT.lock() = None;
    }
}

struct Switch;

fn with_current<T>(register: impl FnOnce(&dyn Recorder) -> T) -> T {
    match &*CURRENT.lock() {
        Some(recorder) => register(recorder),
        None => register(&NoopRecorder),
    }
}

impl Recorder for Switch {
    fn describe_counter(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}

    fn describe_gauge(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}

    fn describe_histogram(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}

    fn register_counter(&self, key: &Key, metadata: &Metadata<'_>) -> Counter {
        with_current(|recorder| recorder.register_counter(key, metadata))
    }

    fn register_gauge(&self, key: &Key, metadata: &Metadata<'_>) -> Gauge {
        with_current(|recorder| recorder.register_gauge(key, metadata))
    }

    fn register_histogram(&self, key: &Key, metadata: &Metadata<'_>) -> Histogram {
        with_current(|recorder| recorder.register_histogram(key, metadata))
    }
}
