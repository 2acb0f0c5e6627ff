//! The lock as Tower middleware. This room uses only the locker's public API.
//!
//! A request passes through the files in this order: `service` finds its keys (`key`), receives its
//! body (`read_ahead`) and takes the lock; `future` runs the handler (`running`); `streaming` keeps
//! the lock for a response body that is still being produced.

mod body;
mod config;
#[cfg(feature = "axum")]
mod extract;
mod future;
pub mod key;
mod layer;
mod read_ahead;
mod refusal;
mod running;
mod service;
mod streaming;

pub use self::body::Body;
pub use self::future::ResponseFuture;
pub use self::layer::LockLayer;
pub use self::refusal::{Cause, Refusal};
pub use self::service::LockService;
