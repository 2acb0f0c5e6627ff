//! Batches, on the memory store and a paused clock.

mod failures;
mod forming;
mod rig;
#[cfg(feature = "metrics")]
mod telemetry;
mod waiting;
#[allow(dead_code, reason = "the locker's own tests use the rest")]
#[path = "../locker/world.rs"]
mod world;
