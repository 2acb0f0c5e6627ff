//! What the store has promised about a claim, by our own clock.

use std::time::Duration;

use crate::locker::clock::Moment;

/// A stretch for which the store keeps a claim.
///
/// It counts from a moment that is known to be no later than the one at which the store began to
/// count, so it ends before the store's lease does.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Term {
    start: Moment,
    end: Moment,
    /// In nanoseconds, which are far cheaper to divide than a `Duration`.
    length: u64,
}

impl Term {
    pub fn new(start: Moment, length: Duration) -> Self {
        // The store's clock may run faster than ours, and rounds to milliseconds.
        let length = length.as_nanos() as u64;
        let drift = length / 100 + 2_000_000;
        Self { start, end: start.plus_nanos(length.saturating_sub(drift)), length }
    }

    pub fn start(&self) -> Moment {
        self.start
    }

    pub fn end(&self) -> Moment {
        self.end
    }

    pub fn length(&self) -> Duration {
        Duration::from_nanos(self.length)
    }

    /// A third of its length after `moment`, which is how often it is renewed.
    pub fn third_after(&self, moment: Moment) -> Moment {
        moment.plus_nanos(self.length / 3)
    }

    /// Whichever ends later, since replies can overtake each other.
    pub fn or_later(self, other: Self) -> Self {
        if other.end >= self.end { other } else { self }
    }

    /// The same stretch, measured against a lease that it is only a part of.
    pub fn of(self, length: Duration) -> Self {
        Self { length: length.as_nanos() as u64, ..self }
    }

    pub fn is_half_to_come(&self, now: Moment) -> bool {
        now.plus_nanos(self.length / 2) <= self.end
    }
}
