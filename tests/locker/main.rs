//! The locker's own logic, on the memory store and, unless threads block, a paused clock.

mod blocking;
mod immediate;
mod inspection;
mod keeping;
mod keys;
mod kinds;
mod leases;
mod lifecycle;
mod overload;
mod reservations;
#[cfg(feature = "serde")]
mod settings;
mod turns;
mod waiting;
mod world;
