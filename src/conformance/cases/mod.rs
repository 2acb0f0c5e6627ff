//! The cases, from single operations up to whole locks.

use futures_util::future::LocalBoxFuture;

use super::world::World;
use crate::store::Capabilities;

pub(super) struct Case {
    pub(super) name: &'static str,
    pub(super) applies_to: fn(&Capabilities) -> bool,
    pub(super) run: for<'a> fn(&'a World<'a>) -> LocalBoxFuture<'a, ()>,
}

/// Declares a file's `CASES`: those for any store, then those for one that queues. Or, after
/// `where`, the capability that all of them need.
macro_rules! cases {
    ($group:ident where $capability:ident: $($case:ident),* $(,)?) => {
        pub(super) const CASES: &[super::Case] =
            &[$(cases!($group, $case, |store| store.$capability),)*];
    };
    ($group:ident: $($any:ident),* $(,)? ; $($queued:ident),* $(,)?) => {
        pub(super) const CASES: &[super::Case] =
            &[$(cases!($group, $any, |_| true),)* $(cases!($group, $queued, |store| store.queues),)*];
    };
    ($group:ident, $case:ident, $applies_to:expr) => {
        super::Case {
            name: concat!(stringify!($group), "::", stringify!($case)),
            applies_to: $applies_to,
            run: |world| Box::pin($case(world)),
        }
    };
}

mod claims;
mod kinds;
mod lasting;
mod leases;
mod line;
mod locks;
mod reports;

pub(super) fn all() -> impl Iterator<Item = &'static Case> {
    [
        leases::CASES,
        lasting::CASES,
        locks::CASES,
        kinds::CASES,
        claims::CASES,
        line::CASES,
        reports::CASES,
    ]
    .into_iter()
    .flatten()
}
