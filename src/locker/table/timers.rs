//! When the table must next look at a claim or a ticket.
//!
//! Nearly all of them end long before their timer is due. So a new timer is only noted, and those
//! whose owner is still there are sorted in when the earliest is due or the notes have piled up.

use std::collections::BTreeSet;

use super::Table;
use crate::locker::clock::Moment;

const MAX_NOTES: usize = 2048;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Owner {
    // First, so that a claim's last retry is made before a ticket that is due with it gives up.
    Claim(usize),
    Ticket(usize),
}

/// The timer of one claim or ticket.
#[derive(Clone, Copy, Default)]
pub(super) struct Timer {
    at: Option<Moment>,
    is_sorted: bool,
}

#[derive(Default)]
pub(super) struct Timers {
    sorted: BTreeSet<(Moment, Owner)>,
    noted: Vec<Owner>,
    earliest_noted: Option<Moment>,
}

impl Table {
    pub fn next_timer(&self) -> Option<Moment> {
        let sorted = self.timers.sorted.first().map(|&(at, _)| at);
        sorted.into_iter().chain(self.timers.earliest_noted).min()
    }

    pub fn fire_timers(&mut self) {
        while self.next_timer().is_some_and(|at| at <= self.now) {
            if self.timers.earliest_noted.is_some_and(|at| at <= self.now) {
                self.sort_timers();
            } else if let Some(&(_, owner)) = self.timers.sorted.first() {
                self.clear_timer(owner);
                match owner {
                    Owner::Claim(claim) => self.on_claim_timer(claim),
                    Owner::Ticket(ticket) => self.on_ticket_timer(ticket),
                }
                self.settle();
            }
        }
    }

    /// Makes sure that the owner's timer fires no later than `at`.
    pub(super) fn set_timer(&mut self, owner: Owner, at: Moment) {
        if self.timer_of(owner).is_some_and(|timer| timer.at.is_none_or(|set| at < set)) {
            self.replace_timer(owner, Some(at));
            let Timers { noted, earliest_noted, .. } = &mut self.timers;
            *earliest_noted = Some(earliest_noted.map_or(at, |earliest| earliest.min(at)));
            noted.push(owner);
            if noted.len() == MAX_NOTES {
                self.sort_timers();
            }
        }
    }

    pub(super) fn clear_timer(&mut self, owner: Owner) {
        self.replace_timer(owner, None);
    }

    fn replace_timer(&mut self, owner: Owner, at: Option<Moment>) {
        if let Some(timer) = self.timer_of(owner)
            && let Timer { at: Some(old), is_sorted: true } =
                std::mem::replace(timer, Timer { at, is_sorted: false })
        {
            self.timers.sorted.remove(&(old, owner));
        }
    }

    fn sort_timers(&mut self) {
        self.timers.earliest_noted = None;
        while let Some(owner) = self.timers.noted.pop() {
            if let Some(Timer { at: Some(at), is_sorted: is_sorted @ false }) = self.timer_of(owner)
            {
                *is_sorted = true;
                let at = *at;
                self.timers.sorted.insert((at, owner));
            }
        }
    }

    fn timer_of(&mut self, owner: Owner) -> Option<&mut Timer> {
        match owner {
            Owner::Claim(index) => self.claims.get_mut(index).map(|claim| &mut claim.timer),
            Owner::Ticket(index) => self.tickets.get_mut(index).map(|ticket| &mut ticket.timer),
        }
    }
}
