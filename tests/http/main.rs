//! The layer, from the outside. Tests with no socket run on the paused clock.
#![cfg(feature = "axum")]

mod connections;
mod handlers;
mod keys;
mod kinds;
mod log;
mod probe;
mod refusals;
mod request_bodies;
mod response_bodies;
mod rig;
mod servers;
mod slow_releases;
#[cfg(feature = "redis")]
#[path = "../support/mod.rs"]
mod support;
#[cfg(feature = "redis")]
mod with_redis;
