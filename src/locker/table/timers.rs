//! When the table must next look at a claim or a request.
//!
//! Nearly all of them end long before their timer is due. So a new timer is only noted, and those
//! that are still set are sorted in when the earliest is due or the notes have piled up.

use std::collections::BTreeSet;

use super::index::{ClaimIndex, RequestIndex};
use crate::locker::clock::Moment;

const MAX_NOTES: usize = 2048;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Owner {
    // First, so that a claim's last retry is made before a request that is due with it gives up.
    Claim(ClaimIndex),
    Request(RequestIndex),
    Strays,
    Rota,
}

#[derive(Clone, Copy, Default)]
enum Timer {
    #[default]
    Unset,
    Noted(Moment),
    Sorted(Moment),
}

/// One timer for each [`Owner`]. A timer may fire early, and its owner then sets it again.
#[derive(Default)]
pub(super) struct Timers {
    by_owner: Vec<Timer>,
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
        match *self.by_owner.get(owner.slot())? {
            Timer::Unset => None,
            Timer::Noted(at) | Timer::Sorted(at) => Some(at),
        }
    }

    /// Makes sure that the owner's timer fires no later than `at`.
    pub fn set(&mut self, owner: Owner, at: Moment) {
        if self.due_at(owner).is_some_and(|set| set <= at) {
            return;
        }
        self.clear(owner);
        if self.by_owner.len() <= owner.slot() {
            self.by_owner.resize(owner.slot() + 1, Timer::Unset);
        }
        self.by_owner[owner.slot()] = Timer::Noted(at);
        self.earliest_noted = Moment::earlier(self.earliest_noted, Some(at));
        self.noted.push(owner);
        if self.noted.len() == MAX_NOTES {
            self.sort();
        }
    }

    pub fn clear(&mut self, owner: Owner) {
        if let Some(Timer::Sorted(at)) = self.by_owner.get_mut(owner.slot()).map(std::mem::take) {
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
        for owner in self.noted.drain(..) {
            let timer = &mut self.by_owner[owner.slot()];
            if let Timer::Noted(at) = *timer {
                *timer = Timer::Sorted(at);
                self.sorted.insert((at, owner));
            }
        }
    }
}

impl Owner {
    fn slot(self) -> usize {
        match self {
            Owner::Strays => 0,
            Owner::Rota => 1,
            Owner::Claim(claim) => 2 * usize::from(claim) + 2,
            Owner::Request(request) => 2 * usize::from(request) + 3,
        }
    }
}
