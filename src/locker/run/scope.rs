//! The holds whose work this thread is running at this moment.
//!
//! A scope lasts for one poll, so it takes in all that the work awaits, and no task that it spawns.

use std::cell::RefCell;

use crate::{Error, Hold, Locker, Mode, locker::acquire::Wanted};

thread_local! {
    /// Outermost first.
    static SCOPES: RefCell<Vec<(Hold, Purpose)>> = const { RefCell::new(Vec::new()) };
}

/// Why the thread is inside a hold's work.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Purpose {
    /// To run it for its caller.
    Serve,
    /// To run it to its end, though its caller is gone.
    Finish,
    /// To drop it unfinished, and with it what the same owner runs further in.
    Cancel,
}

/// Calls `work` in the scope and the span of `hold`.
pub(crate) fn enter<T>(hold: &Hold, purpose: Purpose, work: impl FnOnce() -> T) -> T {
    struct Exit;
    impl Drop for Exit {
        fn drop(&mut self) {
            let _ = SCOPES.try_with(|scopes| scopes.borrow_mut().pop());
        }
    }
    // A thread that is ending may have lost its scopes, and still drop work.
    let _ = SCOPES.try_with(|scopes| scopes.borrow_mut().push((hold.clone(), purpose)));
    let _exit = Exit;
    hold.span().in_scope(work)
}

/// Whether the thread is inside work of the owner of `hold` for this purpose.
pub(crate) fn is_for(hold: &Hold, wanted: Purpose) -> bool {
    read(|scopes| scopes.iter().any(|(it, purpose)| *purpose == wanted && it.has_owner_of(hold)))
}

/// The holds of the same owner inside whose work the thread is, innermost first.
pub(super) fn around(hold: &Hold) -> Box<[Hold]> {
    read(|scopes| {
        let holds = scopes.iter().rev().map(|(hold, _)| hold);
        holds.filter(|it| it.has_owner_of(hold)).cloned().collect()
    })
}

/// Refuses a request that could only wait for the work that makes it.
pub(in crate::locker) fn check_not_held(
    locker: &Locker,
    wanted: &Wanted,
    mode: Mode,
    owner: Option<&Hold>,
) -> Result<(), Error> {
    let has_room = matches!(mode, Mode::Shared | Mode::Permits(2..));
    let blocked = read(|scopes| {
        let holds = scopes.iter().map(|(hold, _)| hold).filter(|hold| hold.locker().is(locker));
        holds.filter(|hold| !owner.is_some_and(|owner| owner.has_owner_of(hold))).find_map(|hold| {
            let blocks = |name| hold.mode_of(name).is_some_and(|held| held != mode || !has_room);
            wanted.iter().find(|wanted| blocks(wanted.name()))
        })
    });
    blocked.map_or(Ok(()), |it| Err(Error::HeldByCaller(it.key().to_string())))
}

fn read<T: Default>(look: impl FnOnce(&[(Hold, Purpose)]) -> T) -> T {
    SCOPES.try_with(|scopes| look(&scopes.borrow())).unwrap_or_default()
}

impl Hold {
    /// The hold of the innermost layer or [`run`](crate::Acquire::run) that the caller is inside,
    /// for code that cannot be handed it. A spawned task is inside none.
    pub fn current() -> Option<Hold> {
        read(|scopes| scopes.last().map(|(hold, _)| hold.clone()))
    }
}
