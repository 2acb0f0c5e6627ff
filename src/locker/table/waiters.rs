//! The requests that wait for one key, in order of arrival.

use std::collections::BTreeMap;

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

/// Those who wait and those who only try are kept apart, so that either can be gone through alone.
#[derive(Default)]
pub(super) struct Waiters {
    waiting: ByArrival,
    trying: ByArrival,
    joins: u64,
}

/// The first is kept outside the map, so that a lone waiter allocates nothing.
#[derive(Default)]
struct ByArrival {
    first: Option<Waiter>,
    rest: BTreeMap<Arrival, Waiter>,
}

impl Waiter {
    pub fn arrival(&self) -> Arrival {
        self.arrival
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
        let waiter = self.waiting.remove(arrival).or_else(|| self.trying.remove(arrival));
        waiter.expect("the request is in this queue")
    }

    pub fn set_patience(&mut self, arrival: Arrival, patience: Patience) {
        let waiter = self.remove(arrival);
        self.insert(Waiter { patience, ..waiter });
    }

    pub fn front(&self) -> Option<&Waiter> {
        match (&self.waiting.first, &self.trying.first) {
            (Some(waiting), Some(trying)) if trying.arrival < waiting.arrival => Some(trying),
            (waiting, trying) => waiting.as_ref().or(trying.as_ref()),
        }
    }

    pub fn len(&self) -> usize {
        self.waiting.len() + self.trying.len()
    }

    pub fn joins(&self) -> u64 {
        self.joins
    }

    pub fn has_tries(&self) -> bool {
        self.trying.first.is_some()
    }

    pub fn waiting(&self) -> impl Iterator<Item = &Waiter> {
        self.waiting.iter()
    }

    pub fn trying(&self) -> impl Iterator<Item = &Waiter> {
        self.trying.iter()
    }

    /// Everyone, those who wait first.
    pub fn iter(&self) -> impl Iterator<Item = &Waiter> {
        self.waiting().chain(self.trying())
    }

    fn insert(&mut self, waiter: Waiter) {
        match waiter.patience {
            Patience::Waits => self.waiting.insert(waiter),
            Patience::Probes { .. } | Patience::GivesUp => self.trying.insert(waiter),
        }
    }
}

impl ByArrival {
    fn insert(&mut self, mut waiter: Waiter) {
        let Some(first) = &mut self.first else { return self.first = Some(waiter) };
        if waiter.arrival < first.arrival {
            std::mem::swap(first, &mut waiter);
        }
        self.rest.insert(waiter.arrival, waiter);
    }

    fn remove(&mut self, arrival: Arrival) -> Option<Waiter> {
        if self.first?.arrival != arrival {
            return self.rest.remove(&arrival);
        }
        std::mem::replace(&mut self.first, self.rest.pop_first().map(|(_, next)| next))
    }

    fn len(&self) -> usize {
        usize::from(self.first.is_some()) + self.rest.len()
    }

    fn iter(&self) -> impl Iterator<Item = &Waiter> {
        self.first.iter().chain(self.rest.values())
    }
}
