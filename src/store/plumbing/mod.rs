//! What the stores have in common, so that a store's folder holds only what is particular to it.
#![allow(dead_code, unused_imports, reason = "each feature uses its own part")]

mod forward;
mod link;
mod listeners;
mod notes;
mod subscription;
#[cfg(feature = "_rustls")]
pub(super) mod tls;
mod trial;
#[cfg(feature = "_url")]
mod url;

#[cfg(feature = "_url")]
pub(super) use self::url::{Server, StoreUrl};
pub(super) use self::{
    forward::forward_store,
    link::{HEARTBEAT, LONGEST_QUIET, Link, connect_patiently},
    listeners::Listeners,
    notes::{NOTE_LIFETIME, Notes},
    subscription::{Ended, keep_subscribed},
    trial::trial,
};
