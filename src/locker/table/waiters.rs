//! The requests that wait for one key, in order of arrival.

use std::{collections::BTreeMap, mem};

use super::index::RequestIndex;

/// A request's number in the order in which they came to the locker. A set keeps it from one key to
/// the next, so that it does not start at the back each time.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Arrival(pub u64);

/// What a waiter does when the key is taken.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Patience {
    Waits,
    /// Its set then decides which key to wait for. That is sure to be this one if it is the lowest.
    Probes {
        is_lowest: bool,
    },
    GivesUp,
}

/// One request in the queue of one key.
#[derive(Clone, Copy, Debug)]
pub(super) struct Waiter {
    pub request: RequestIndex,
    /// Which of the request's keys this is.
    pub position: u16,
    pub patience: Patience,
    arrival: Arrival,
    /// How many waiters had joined when this one had.
    joins: u64,
}

/// `front` came before all who are `behind`, and is absent only if they are.
#[derive(Default)]
pub(super) struct Waiters {
    front: Option<Waiter>,
    /// Made for the second waiter, which most keys never have.
    behind: Option<Box<Behind>>,
    joins: u64,
    /// No waiter that only tries joined before this many had.
    earliest_try: u64,
}

/// Those who wait and those who only try are kept apart, so that either can be gone through alone.
#[derive(Default)]
struct Behind {
    waiting: BTreeMap<Arrival, Waiter>,
    trying: BTreeMap<Arrival, Waiter>,
}

impl Waiter {
    pub fn arrival(&self) -> Arrival {
        self.arrival
    }

    fn waits(&self) -> bool {
        self.patience == Patience::Waits
    }

    /// Whether it was there when the queue had seen so many joins.
    pub fn had_joined_by(&self, joins: u64) -> bool {
        self.joins <= joins
    }
}

impl Waiters {
    pub fn join(&mut self, request: RequestIndex, position: u16, arrival: Arrival, as_: Patience) {
        self.joins += 1;
        self.insert(Waiter { request, position, patience: as_, arrival, joins: self.joins });
    }

    pub fn remove(&mut self, arrival: Arrival) -> Waiter {
        let behind = self.behind.as_deref_mut();
        let removed = match self.front.is_some_and(|front| front.arrival == arrival) {
            true => mem::replace(&mut self.front, behind.and_then(Behind::pop_first)),
            false => behind.and_then(|behind| behind.remove(arrival)),
        };
        removed.expect("the request is in this queue")
    }

    pub fn set_patience(&mut self, arrival: Arrival, patience: Patience) {
        let waiter = self.remove(arrival);
        self.insert(Waiter { patience, ..waiter });
    }

    pub fn front(&self) -> Option<&Waiter> {
        self.front.as_ref()
    }

    pub fn len(&self) -> usize {
        let behind = self.behind.as_ref().map_or(0, |it| it.waiting.len() + it.trying.len());
        usize::from(self.front.is_some()) + behind
    }

    pub fn joins(&self) -> u64 {
        self.joins
    }

    pub fn has_tries(&self) -> bool {
        self.front.is_some_and(|front| !front.waits())
            || self.behind.as_ref().is_some_and(|behind| !behind.trying.is_empty())
    }

    /// Whether a waiter that only tries [had joined by](Waiter::had_joined_by) then. Asking again
    /// after a no costs nothing, however many have come since.
    pub fn has_tries_joined_by(&mut self, joins: u64) -> bool {
        if self.earliest_try <= joins {
            self.earliest_try = self.trying().map(|it| it.joins).min().unwrap_or(u64::MAX);
        }
        self.earliest_try <= joins
    }

    pub fn waiting(&self) -> impl Iterator<Item = &Waiter> {
        let behind = self.behind.iter().flat_map(|behind| behind.waiting.values());
        self.front.iter().filter(|front| front.waits()).chain(behind)
    }

    pub fn trying(&self) -> impl Iterator<Item = &Waiter> {
        let behind = self.behind.iter().flat_map(|behind| behind.trying.values());
        self.front.iter().filter(|front| !front.waits()).chain(behind)
    }

    /// Everyone, those who wait first.
    pub fn iter(&self) -> impl Iterator<Item = &Waiter> {
        self.waiting().chain(self.trying())
    }

    fn insert(&mut self, mut waiter: Waiter) {
        if !waiter.waits() {
            self.earliest_try = self.earliest_try.min(waiter.joins);
        }
        let Some(front) = &mut self.front else { return self.front = Some(waiter) };
        if waiter.arrival < front.arrival {
            mem::swap(front, &mut waiter);
        }
        let behind = self.behind.get_or_insert_default();
        let line = if waiter.waits() { &mut behind.waiting } else { &mut behind.trying };
        line.insert(waiter.arrival, waiter);
    }
}

impl Behind {
    fn remove(&mut self, arrival: Arrival) -> Option<Waiter> {
        self.waiting.remove(&arrival).or_else(|| self.trying.remove(&arrival))
    }

    fn pop_first(&mut self) -> Option<Waiter> {
        let firsts = self.waiting.first_entry().into_iter().chain(self.trying.first_entry());
        firsts.min_by_key(|first| *first.key()).map(|first| first.remove())
    }
}
