//! Where in a request the lock's id is.
//!
//! | The id is in | Extractor |
//! |---|---|
//! | the path | `path` (feature `axum`), [`path_segment`] |
//! | the query | [`query`] |
//! | a header, or gRPC metadata | [`header`] |
//! | a JSON body | [`json`], or [`json_each`] for a list |
//! | a form | [`form`] |
//! | an extension, such as the authenticated user | [`extension`] |
//! | nothing: one lock for the route | [`fixed`] |
//! | anything else | [`from_fn`], [`from_body_fn`], [`from_async_fn`] |
//!
//! # Give the type that the handler parses
//!
//! An extractor parses the id with serde, as the handler does, and formats the result. As a `u64`,
//! `7`, `007` and `%37` are one id; as a `String` the first two would be separate locks on one
//! order. An id that is missing, given twice or unparsable is a 400, and the handler does not run.
//!
//! ```
//! # #[tokio::main(flavor = "current_thread")]
//! # async fn main() -> Result<(), tower::BoxError> {
//! use http::{Request, Response};
//! use tower::{BoxError, Layer, ServiceExt, service_fn};
//! use tower_lock::{Hold, LockLayer, Locker, key};
//!
//! let id = key::header::<String>("x-tenant").and(key::query::<u64>("order"));
//! let service = LockLayer::new(&Locker::memory(), "order", id).layer(service_fn(
//!     |request: Request<String>| async move {
//!         let hold = request.extensions().get::<Hold>().unwrap();
//!         assert_eq!(hold.key().as_str(), "order:acme:7");
//!         Ok::<_, BoxError>(Response::new(String::new()))
//!     },
//! ));
//!
//! let pay = |uri| Request::post(uri).header("x-tenant", "acme").body(String::new());
//! assert_eq!(service.clone().oneshot(pay("/pay?order=007")?).await?.status(), 200);
//! assert_eq!(service.oneshot(pay("/pay?order=7&order=8")?).await?.status(), 400);
//! # Ok(()) }
//! ```

mod body;
mod extractor;
mod head;
mod ids;
mod json;
mod text;

pub use self::body::{form, from_body_fn, json, json_each};
pub use self::extractor::Extractor;
pub(super) use self::extractor::Progress;
#[cfg(feature = "axum")]
pub use self::head::path;
pub use self::head::{extension, fixed, from_async_fn, from_fn, header, path_segment, query};
pub use self::ids::Ids;
