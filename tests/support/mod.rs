//! What the test binaries share: real servers on loopback, and ways to make them fail.
#![allow(dead_code, reason = "each test binary uses its own part")]

#[cfg(feature = "etcd")]
pub mod etcd;
pub mod process;
pub mod proxy;
pub mod redis;
#[cfg(all(feature = "mysql", feature = "postgres"))]
pub mod sql;
#[cfg(feature = "zookeeper")]
pub mod zookeeper;
