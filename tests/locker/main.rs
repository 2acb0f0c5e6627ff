//! The locker's own logic, on the memory store and a paused clock.

mod keys;
mod kinds;
mod leases;
mod lifecycle;
#[cfg(feature = "serde")]
mod settings;
mod turns;
mod waiting;
mod world;
