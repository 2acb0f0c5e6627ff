//! The items that wait for each key, with their requests for it.
//!
//! An entry leaves once, under the mutex: with its own caller, or in a batch. So an item that is
//! reported as not run is in no batch, and none is in two.

use std::{
    collections::BTreeMap,
    mem,
    pin::Pin,
    task::{Context, Poll, ready},
};

use futures_util::FutureExt;
use hashbrown::HashMap;
use parking_lot::Mutex;

use crate::locker::{Error, Guard, Key, Locking};

/// Room for this many keys is kept when nothing waits.
const SPARE_ROOM: usize = 1024;

pub(super) struct Waiting<Entry>(Mutex<Lines<Entry>>);

struct Lines<Entry> {
    /// No line is empty.
    by_key: HashMap<Key, Line<Entry>>,
    arrivals: u64,
}

/// By number of arrival.
type Line<Entry> = BTreeMap<u64, Box<Waiter<Entry>>>;

struct Waiter<Entry> {
    locking: Locking,
    entry: Entry,
}

/// A caller's place in line, which it gives up when dropped.
///
/// It resolves to a batch if its own request is granted, and never if another takes it along.
pub(super) struct Place<'a, Entry> {
    waiting: &'a Waiting<Entry>,
    key: Key,
    arrival: u64,
    max_items: usize,
    state: State,
}

#[derive(PartialEq)]
enum State {
    /// Its request has just been polled, by the task that is about to poll the place.
    New,
    InLine,
    Gone,
}

impl<Entry> Waiting<Entry> {
    pub fn new() -> Self {
        Self(Mutex::new(Lines { by_key: HashMap::new(), arrivals: 0 }))
    }

    /// Lines up an entry whose request the calling task has just found pending.
    pub fn join(
        &self,
        key: Key,
        locking: Locking,
        entry: Entry,
        max_items: usize,
    ) -> Place<'_, Entry> {
        let waiter = Box::new(Waiter { locking, entry });
        let mut lines = self.0.lock();
        lines.arrivals += 1;
        let arrival = lines.arrivals;
        lines.by_key.entry(key.clone()).or_default().insert(arrival, waiter);
        Place { waiting: self, key, arrival, max_items, state: State::New }
    }
}

impl<Entry> Lines<Entry> {
    /// Takes out one waiter, with up to `others` from the front of its line.
    fn take(&mut self, key: &Key, arrival: u64, others: usize) -> Line<Entry> {
        let Some(line) = self.by_key.get_mut(key) else { return Line::new() };
        let taken = if line.len() <= others + 1 && line.contains_key(&arrival) {
            mem::take(line)
        } else {
            let own = line.remove_entry(&arrival);
            std::iter::from_fn(|| line.pop_first()).take(others).chain(own).collect()
        };
        if line.is_empty() {
            self.by_key.remove(key);
        }
        if self.by_key.is_empty() {
            self.by_key.shrink_to(SPARE_ROOM);
        }
        taken
    }
}

impl<Entry> Place<'_, Entry> {
    /// Drops the place of an entry that is known to be in a batch, without looking for it.
    pub fn was_taken(mut self) {
        self.state = State::Gone;
    }
}

impl<Entry> Future for Place<'_, Entry> {
    type Output = Result<(Guard, Vec<Entry>), Error>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        if self.state == State::New {
            self.state = State::InLine;
            return Poll::Pending;
        }
        let mut lines = self.waiting.0.lock();
        let own = lines.by_key.get_mut(&self.key).and_then(|line| line.get_mut(&self.arrival));
        let Some(own) = own else { return Poll::Pending };
        let guard = ready!(own.locking.poll_unpin(cx));
        let others = if guard.is_ok() { self.max_items - 1 } else { 0 };
        let taken = lines.take(&self.key, self.arrival, others);
        drop(lines);
        self.state = State::Gone;

        let serve = |waiter: Box<Waiter<Entry>>| {
            waiter.locking.served_by_another();
            waiter.entry
        };
        Poll::Ready(guard.map(|guard| (guard, taken.into_values().map(serve).collect())))
    }
}

impl<Entry> Drop for Place<'_, Entry> {
    fn drop(&mut self) {
        if self.state != State::Gone {
            // Bound, so that the user's item is dropped after the mutex is unlocked.
            let _left = self.waiting.0.lock().take(&self.key, self.arrival, 0);
        }
    }
}
