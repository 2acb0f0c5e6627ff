//! A locker on a store that can fail, and requests to send.

use std::{io, time::Duration};

use axum::{
    Router,
    body::{Body, Bytes, to_bytes},
    extract::Request,
    response::Response,
    routing::any,
};
use http::{HeaderMap, StatusCode};
use tokio::{sync::mpsc, task::JoinHandle, time::sleep};
use tower::ServiceExt;
use tower_lock::{Hold, LockLayer, Locker, Settings, key, store::MemoryStore};

pub use crate::{probe::*, slow_releases::*};

pub const LEASE: Duration = secs(10);
pub const WAIT: Duration = secs(5);
/// Long enough for every task to have run, and nothing next to a lease.
pub const MOMENT: Duration = Duration::from_millis(10);

pub const fn secs(secs: u64) -> Duration {
    Duration::from_secs(secs)
}

pub struct Rig {
    pub store: MemoryStore,
    pub locker: Locker,
}

impl Rig {
    pub fn new() -> Self {
        Self::with(Settings::new())
    }

    pub fn with(settings: Settings) -> Self {
        crate::log::capture();
        let store = MemoryStore::new();
        Self { locker: settings.build(store.clone()).unwrap(), store }
    }

    /// A rig whose releases take [`SLOW_RELEASE`] to reach the store.
    pub fn with_slow_releases() -> Self {
        crate::log::capture();
        let store = MemoryStore::new();
        Self { locker: Settings::new().build(SlowReleases(store.clone())).unwrap(), store }
    }

    /// Another instance on the same store.
    pub fn other(&self) -> Self {
        let store = self.store.clone();
        Self { locker: Settings::new().build(store.clone()).unwrap(), store }
    }

    /// Locks `order` by the first segment of the path.
    pub fn layer(&self) -> LockLayer {
        LockLayer::new(&self.locker, "order", key::path_segment::<u64>(0))
    }

    /// How many keys are in use once every task has run.
    pub async fn held(&self) -> usize {
        sleep(MOMENT).await;
        self.store.keys_in_use()
    }
}

/// Serves every path with `handler` under `layer`.
pub fn app<T: 'static>(layer: LockLayer, handler: impl axum::handler::Handler<T, ()>) -> Router {
    Router::new().route("/{*path}", any(handler)).route_layer(layer)
}

/// A handler that answers with the keys it holds, sorted.
pub async fn show_keys(hold: Option<Hold>) -> String {
    let Some(hold) = hold else { return "unlocked".into() };
    let mut keys: Vec<_> = hold.keys().map(ToString::to_string).collect();
    keys.sort();
    keys.join(" ")
}

pub fn request(method: &str, uri: &str) -> Request {
    crate::log::capture();
    Request::builder().method(method).uri(uri).body(Body::empty()).unwrap()
}

pub fn post(uri: &str) -> Request {
    request("POST", uri)
}

pub fn post_body(content_type: &str, body: impl Into<Body>) -> Request {
    with_header(post("/7"), "content-type", content_type).map(|_| body.into())
}

pub fn json(body: impl Into<Body>) -> Request {
    post_body("application/json", body)
}

pub fn with_header(mut request: Request, name: &'static str, value: &str) -> Request {
    request.headers_mut().append(name, value.parse().unwrap());
    request
}

/// A body that yields what is sent to it, and ends when the sender is dropped.
pub fn channel_body() -> (mpsc::UnboundedSender<io::Result<Bytes>>, Body) {
    let (sender, mut receiver) = mpsc::unbounded_channel();
    (sender, Body::from_stream(futures_util::stream::poll_fn(move |cx| receiver.poll_recv(cx))))
}

#[derive(Debug)]
pub struct Answer {
    pub status: StatusCode,
    pub headers: HeaderMap,
    pub body: String,
}

impl Answer {
    pub fn problem(&self, field: &str) -> String {
        let problem: serde_json::Value = serde_json::from_str(&self.body).expect(&self.body);
        problem[field].as_str().unwrap().to_owned()
    }

    /// The body of a success, or the status and code of a refusal.
    pub fn brief(&self) -> String {
        if self.status.is_success() {
            return self.body.clone();
        }
        format!("{} {}", self.status.as_u16(), self.problem("code"))
    }
}

pub async fn head_of(app: &Router, request: Request) -> Response {
    app.clone().oneshot(request).await.unwrap()
}

pub async fn send(app: &Router, request: Request) -> Answer {
    let (head, body) = head_of(app, request).await.into_parts();
    let body = String::from_utf8(to_bytes(body, usize::MAX).await.unwrap().into()).unwrap();
    Answer { status: head.status, headers: head.headers, body }
}

pub async fn ask(app: &Router, request: Request) -> String {
    send(app, request).await.brief()
}

/// Sends a request from a task of its own, and lets it get as far as it can.
pub async fn start(app: &Router, request: Request) -> JoinHandle<String> {
    let app = app.clone();
    let task = tokio::spawn(async move { ask(&app, request).await });
    sleep(MOMENT).await;
    task
}

impl Probe {
    /// An app whose handler takes `time`.
    pub fn app(&self, layer: LockLayer, time: Duration) -> Router {
        let probe = self.clone();
        app(layer, move || probe.work(sleep(time)))
    }
}

/// Waits on the real clock for something that another thread or process does.
pub async fn eventually(what: &str, mut happened: impl FnMut() -> bool) {
    let wait = async {
        while !happened() {
            sleep(MOMENT).await;
        }
    };
    tokio::time::timeout(secs(30), wait).await.unwrap_or_else(|_| panic!("never: {what}"));
}
