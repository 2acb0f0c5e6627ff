//! Measurements that are not a race between contenders. Those of memory run in a fresh process.

mod counting;
pub mod holds;
pub mod overload;
pub mod parked;
pub mod soak;
