//! The crates whose types appear in the signatures of the locker and the layers, in the versions
//! that they use.

#[cfg(feature = "axum")]
#[doc(no_inline)]
pub use axum;
#[cfg(feature = "tonic")]
#[doc(no_inline)]
pub use tonic;
#[doc(no_inline)]
pub use {::http, bytes, http_body, serde, tower, tracing};
