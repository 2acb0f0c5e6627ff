//! What the test binaries share: real servers on loopback, and ways to make them fail.
#![allow(dead_code, reason = "each test binary uses its own part")]

pub mod balancer;
pub mod chaos;
#[cfg(feature = "etcd")]
pub mod etcd;
pub mod op;
pub mod process;
pub mod proxy;
pub mod redis;
pub mod redis_topologies;
pub mod role;
pub mod sale;
#[cfg(all(feature = "mysql", feature = "postgres"))]
pub mod sql;
pub mod wire;
#[cfg(feature = "zookeeper")]
pub mod zookeeper;
