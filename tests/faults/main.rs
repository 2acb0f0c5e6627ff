//! A locker on a real Redis, while the network, the server and other instances fail.
#![cfg(feature = "redis")]

#[path = "../support/mod.rs"]
mod support;

mod chaos;
mod harness;
