//! A Tower layer that holds a distributed lock on the resource that a request names.
#![cfg_attr(docsrs, feature(doc_cfg))]

#[cfg(feature = "conformance")]
pub mod conformance;
mod http;
mod locker;
pub mod store;

pub use self::http::{Body, Cause, LockLayer, LockService, Refusal, ResponseFuture, key};
pub use locker::{
    Acquire, Error, Guard, Hold, Key, Lease, Locker, Locking, Options, Settings, Wait,
};
pub use store::Mode;

#[cfg(all(doctest, feature = "conformance"))]
#[doc = include_str!("../docs/writing-a-store.md")]
struct WritingAStore;
