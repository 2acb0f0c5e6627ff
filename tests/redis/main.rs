//! The Redis store on real servers, in every topology.

#[path = "../support/mod.rs"]
mod support;

mod chaos;
mod client;
mod cluster;
mod connections;
mod data_loss;
mod eviction;
mod format_1;
mod front;
mod hosted;
mod ledger;
mod replicas;
mod sentinel;
mod set_up;
mod suites;
