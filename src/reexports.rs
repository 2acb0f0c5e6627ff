//! The crates whose types appear in this one's signatures, in the versions that it uses.

#[cfg(feature = "axum")]
#[doc(no_inline)]
pub use axum;
#[cfg(any(feature = "mysql", feature = "postgres"))]
#[doc(no_inline)]
pub use sqlx;
#[cfg(feature = "tonic")]
#[doc(no_inline)]
pub use tonic;
#[doc(no_inline)]
pub use {::http, bytes, http_body, serde, tower, tracing};
#[cfg(feature = "redis")]
#[doc(no_inline)]
pub use {bb8_redis, redis};
