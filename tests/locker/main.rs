//! The locker's own logic, on the memory store and, unless threads block, a paused clock.

mod blocking;
mod keys;
mod kinds;
mod leases;
mod lifecycle;
mod overload;
#[cfg(feature = "serde")]
mod settings;
mod turns;
mod waiting;
mod world;
