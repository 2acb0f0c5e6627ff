//! The Redis store on real servers, in every topology.

#[path = "../support/mod.rs"]
mod support;

mod suites;
