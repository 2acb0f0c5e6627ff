//! The layer, from the outside. Tests with no socket run on the paused clock.
#![cfg(feature = "axum")]

mod handlers;
mod keys;
mod kinds;
mod log;
mod refusals;
mod request_bodies;
mod response_bodies;
mod rig;
mod servers;
#[cfg(feature = "redis")]
#[path = "../support/mod.rs"]
mod support;
#[cfg(feature = "redis")]
mod with_redis;
