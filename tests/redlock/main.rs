//! The Redlock store, on real servers.

#[path = "../support/mod.rs"]
mod support;

mod faults;
mod nodes;
mod whole;
