//! A Tower layer that holds a distributed lock on the resource that a request names.
#![cfg_attr(docsrs, feature(doc_cfg))]

mod locker;
pub mod store;

pub use locker::{
    Acquire, Error, Guard, Hold, Key, Lease, Locker, Locking, Options, Settings, Wait,
};
pub use store::Mode;
