//! When the table must next look at a claim or a request.
//!
//! Nearly all of them end long before their timer is due. So a new timer is only noted, and those
//! that are still set are sorted in when the earliest note is due.

use std::{collections::BTreeSet, mem};

use super::index::{ClaimIndex, RequestIndex};
use crate::locker::clock::Moment;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Owner {
    // First, so that a claim's last retry is made before a request that is due with it gives up.
    Claim(ClaimIndex),
    Request(RequestIndex),
    Strays,
    Rota,
}

#[derive(Clone, Copy, Default)]
struct Timer {
    at: Option<Moment>,
    is_sorted: bool,
    /// Its owner is among the notes, though the timer may have been cleared since.
    is_noted: bool,
}

/// One timer for each [`Owner`]. A timer may fire early, and its owner then sets it again.
#[derive(Default)]
pub(super) struct Timers {
    /// By [`Owner::place`].
    by_owner: [Vec<Timer>; 3],
    sorted: BTreeSet<(Moment, Owner)>,
    noted: Vec<Owner>,
    earliest_noted: Option<Moment>,
}

impl Timers {
    /// No timer is due before this.
    pub fn next(&self) -> Option<Moment> {
        Moment::earlier(self.sorted.first().map(|&(at, _)| at), self.earliest_noted)
    }

    pub fn due_at(&self, owner: Owner) -> Option<Moment> {
        let (kind, index) = owner.place();
        self.by_owner[kind].get(index)?.at
    }

    /// Makes sure that the owner's timer fires no later than `at`.
    #[inline]
    pub fn set(&mut self, owner: Owner, at: Moment) {
        if self.due_at(owner).is_none_or(|set| at < set) {
            self.note(owner, at);
        }
    }

    fn note(&mut self, owner: Owner, at: Moment) {
        self.clear(owner);
        let (kind, index) = owner.place();
        let timers = &mut self.by_owner[kind];
        if timers.len() <= index {
            timers.resize(index + 1, Timer::default());
        }
        let timer = &mut timers[index];
        timer.at = Some(at);
        if !mem::replace(&mut timer.is_noted, true) {
            self.noted.push(owner);
        }
        self.earliest_noted = Moment::earlier(self.earliest_noted, Some(at));
    }

    pub fn clear(&mut self, owner: Owner) {
        let (kind, index) = owner.place();
        if let Some(timer) = self.by_owner[kind].get_mut(index)
            && let Some(at) = timer.at.take()
            && mem::take(&mut timer.is_sorted)
        {
            self.sorted.remove(&(at, owner));
        }
    }

    /// Clears the earliest timer, if it is due, and returns its owner.
    pub fn pop_due(&mut self, now: Moment) -> Option<Owner> {
        if self.earliest_noted.is_some_and(|at| at <= now) {
            self.sort();
        }
        let &(_, owner) = self.sorted.first().filter(|&&(at, _)| at <= now)?;
        self.clear(owner);
        Some(owner)
    }

    fn sort(&mut self) {
        self.earliest_noted = None;
        for owner in mem::take(&mut self.noted) {
            let (kind, index) = owner.place();
            let timer = &mut self.by_owner[kind][index];
            (timer.is_noted, timer.is_sorted) = (false, timer.at.is_some());
            self.sorted.extend(timer.at.map(|at| (at, owner)));
        }
    }
}

impl Owner {
    fn place(self) -> (usize, usize) {
        match self {
            Owner::Claim(claim) => (0, claim.into()),
            Owner::Request(request) => (1, request.into()),
            Owner::Strays => (2, 0),
            Owner::Rota => (2, 1),
        }
    }
}
