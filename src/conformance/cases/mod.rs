//! The cases, from single operations up to whole locks.

use futures_util::future::LocalBoxFuture;

use super::world::World;

pub(super) struct Case {
    pub(super) name: &'static str,
    pub(super) needs_queue: bool,
    pub(super) run: for<'a> fn(&'a World<'a>) -> LocalBoxFuture<'a, ()>,
}

/// Declares a file's `CASES`: those for any store, then those for one that queues.
macro_rules! cases {
    ($group:ident: $($any:ident),* $(,)? ; $($queued:ident),* $(,)?) => {
        pub(super) const CASES: &[super::Case] =
            &[$(cases!($group, $any, false),)* $(cases!($group, $queued, true),)*];
    };
    ($group:ident, $case:ident, $needs_queue:literal) => {
        super::Case {
            name: concat!(stringify!($group), "::", stringify!($case)),
            needs_queue: $needs_queue,
            run: |world| Box::pin($case(world)),
        }
    };
}

mod claims;
mod kinds;
mod leases;
mod line;
mod locks;

pub(super) fn all() -> impl Iterator<Item = &'static Case> {
    [leases::CASES, locks::CASES, kinds::CASES, claims::CASES, line::CASES].into_iter().flatten()
}
