//! A locker on a real Redis, while the network, the server and other instances fail.
#![cfg(feature = "redis")]

#[path = "../support/mod.rs"]
mod support;

mod acquiring;
mod chaos;
mod harness;
mod holding;
mod outages;
mod processes;
mod scene;
mod waiting;
