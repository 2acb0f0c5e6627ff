//! The lock as HTTP middleware. It knows no store.
//!
//! `future` takes a request through the others: it finds the keys (`key`), receives the body
//! (`read_ahead`), and has the locker run the handler (`call`) or sends a `refusal` (`early`).
//! `streaming` keeps the lock for a response body that is still being produced.

mod batch;
mod body;
mod call;
mod config;
mod discard;
mod early;
#[cfg(feature = "axum")]
mod extract;
mod format;
mod future;
pub mod key;
mod layer;
mod protocol;
mod read_ahead;
mod refusal;
mod service;
mod streaming;

pub use self::body::Body;
pub use self::early::{AnswerEarly, answer_early};
pub use self::format::{RefusalFuture, RefusalLayer, RefusalService};
pub use self::future::ResponseFuture;
pub use self::layer::LockLayer;
pub use self::refusal::{Cause, Refusal};
pub use self::service::LockService;
