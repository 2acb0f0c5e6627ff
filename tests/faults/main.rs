//! A locker on a real Redis, while the network, the server and other instances fail.

#[path = "../support/mod.rs"]
mod support;

mod harness;
