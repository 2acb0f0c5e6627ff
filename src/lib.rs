//! A Tower layer that holds a distributed lock on the resource that a request names.
//!
//! | Start at | For |
//! |---|---|
//! | [`Locker`] | Connecting to a store, and locking outside HTTP |
//! | [`LockLayer`] | Locking an axum, hyper or tonic route |
//! | [`key`] | Saying where in a request the id is |
//! | [`Hold`] | The fence, the loss signal and re-entry, inside the lock |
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
//! [`Hold::fence`]. The manual, in the package's `docs` folder, shows how.
#![cfg_attr(docsrs, feature(doc_cfg))]

#[cfg(feature = "conformance")]
pub mod conformance;
mod http;
mod locker;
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

#[cfg(all(doctest, feature = "conformance"))]
#[doc = include_str!("../docs/writing-a-store.md")]
struct WritingAStore;

/// The manual's examples are tests.
#[cfg(all(doctest, feature = "axum"))]
#[doc = include_str!("../README.md")]
#[doc = include_str!("../docs/kinds.md")]
#[doc = include_str!("../docs/layers.md")]
#[doc = include_str!("../docs/refusals.md")]
#[doc = include_str!("../docs/lease-and-wait.md")]
#[doc = include_str!("../docs/testing.md")]
struct Manual;

#[cfg(all(doctest, feature = "axum", feature = "tonic"))]
#[doc = include_str!("../docs/recipes.md")]
struct Recipes;

#[cfg(all(doctest, feature = "axum", feature = "metrics", feature = "serde"))]
#[doc = include_str!("../docs/operations.md")]
struct Operations;
