//! A Tower layer that holds a distributed lock on the resource that a request names.
//!
//! | Start at | For |
//! |---|---|
//! | [`Locker`] | Connecting to a store, and asking for locks |
//! | [`LockLayer`] | Locking an axum, hyper or tonic route |
//! | [`key`] | Saying where in a request the id is |
//! | [`Hold`] | The fence, the loss signal and re-entry, inside the lock |
//! | [`Acquire::run`], [`LockByLayer`] | Running other work, or any Tower service, under a lock |
//! | [`Batched`] | Serving everyone who waits for a key in one hold |
//! | [`Reservations`] | Locks that outlive a request |
//! | [`store`] | The memory store for tests, your own pool, or your own store |
//!
//! ```
//! # #[tokio::main]
//! # async fn main() -> Result<(), tower::BoxError> {
//! use http::{Request, Response};
//! use tower::{BoxError, ServiceBuilder, ServiceExt};
//! use tower_lock::{Hold, LockLayer, Locker, key};
//!
//! let locker = Locker::connect("memory://").await?; // or "redis://127.0.0.1"
//!
//! let service = ServiceBuilder::new()
//!     .layer(LockLayer::new(&locker, "order", key::query::<u64>("id")))
//!     .service_fn(|request: Request<String>| async move {
//!         let hold = request.extensions().get::<Hold>().unwrap();
//!         Ok::<_, BoxError>(Response::new(format!("paid under fence {}", hold.fence())))
//!     });
//! let response = service.oneshot(Request::post("/pay?id=7").body(String::new())?).await?;
//! assert_eq!(response.status(), 200);
//!
//! let guard = locker.lock(("order", 7)).await?; // the same lock
//! guard.release().await?;
//! # Ok(()) }
//! ```
//!
//! By default a request waits up to 5 s, and its lease of 10 s is renewed while it holds the key.
//! A lease cannot stop a paused process from writing late: have your database check
//! [`Hold::fence`]. The [`manual`] shows how.
#![cfg_attr(docsrs, feature(doc_cfg))]

#[cfg(feature = "conformance")]
pub mod conformance;
mod http;
mod locker;
#[cfg(all(any(doc, doctest), feature = "axum"))]
pub mod manual;
pub mod reexports;
mod service;
pub mod store;

pub use self::http::{
    AnswerEarly, Body, Cause, LockLayer, LockService, Refusal, RefusalFuture, RefusalLayer,
    RefusalService, ResponseFuture, answer_early, key,
};
pub use self::locker::run::Run;
pub use self::service::{LockBy, LockByFuture, LockByLayer};
pub use locker::{
    Acquire, Error, Guard, Hold, Key, Lease, Locker, Locking, Options, Reservation, Reservations,
    Settings, Wait,
};
pub use locker::{Batch, BatchError, Batched};
pub use store::Mode;

#[cfg(all(doctest, feature = "axum"))]
#[doc = include_str!("../README.md")]
struct Readme;
