//! The terms of one request for a lock.

use std::{ops::RangeInclusive, time::Duration};

use super::{Error, clock::FOREVER};
use crate::store::{Capabilities, Mode};

const LEASES: RangeInclusive<Duration> = Duration::from_millis(10)..=Lease::LONGEST;

/// Everything about a request for a lock but its keys. Start from
/// [`Locker::options`](crate::Locker::options).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Options {
    /// How the keys are held. Default: exclusively.
    pub mode: Mode,
    /// How long to wait for them. Default: 5 s.
    pub wait: Wait,
    /// How they are kept. Default: 10 s, renewed.
    pub lease: Lease,
    /// Whether to queue in the store, first come, first served across all instances, at a round
    /// trip for each hand-off. Default: `false`, which is that order within an instance, and turns
    /// between instances.
    pub strict_order: bool,
}

impl Options {
    pub(super) fn validate(&self, store: &Capabilities) -> Result<(), Error> {
        let problem = if self.mode == Mode::Permits(0) {
            "`permits` must be at least 1"
        } else if !LEASES.contains(&self.lease.length()) {
            "`lease` must be between 10 ms and 7 days"
        } else if self.lease.max_hold == 0 {
            "`max_hold` must be at least 1 ms"
        } else if self.lease.expected_hold == 0 {
            "`expected_hold` must be at least 1 ms"
        } else if self.lease.kept_after() > Lease::LONGEST {
            "`keep_after` must be at most 7 days"
        } else if self.lease.keeps_after() && !store.lasting_claims {
            "`keep_after` needs a store whose locks can outlive an instance, and this one's cannot"
        } else if self.strict_order && !store.queues {
            "`strict_order` needs a store that keeps a queue, and this one does not"
        } else {
            return Ok(());
        };
        Err(Error::InvalidSettings(problem.to_owned()))
    }
}

/// How long a request waits for a key. A [`Duration`] converts to [`Wait::up_to`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Wait {
    // In nanoseconds, since every waiting request carries a copy.
    shortest: u64,
    longest: u64,
}

impl Wait {
    /// Ask once, and give up if the key is taken.
    pub const NEVER: Self = Self { shortest: 0, longest: 0 };

    /// Give up after `limit`.
    pub fn up_to(limit: Duration) -> Self {
        Self { shortest: nanos(limit), longest: nanos(limit) }
    }

    /// Give up when `attempts` tries, with a random `pause` between them, would have run out:
    /// `Wait::attempts(3, 100 ms..=500 ms)` gives up after 200 ms to 1 s.
    ///
    /// The request keeps its place during the pauses, and enters as soon as the key is free.
    ///
    /// # Panics
    ///
    /// If `attempts` is 0 or `pause` is empty.
    #[track_caller]
    pub fn attempts(attempts: u32, pause: RangeInclusive<Duration>) -> Self {
        assert!(attempts > 0, "`attempts` must be at least 1");
        assert!(!pause.is_empty(), "the range of pauses {pause:?} is empty");
        let total = |pause: &Duration| nanos(pause.saturating_mul(attempts - 1));
        Self { shortest: total(pause.start()), longest: total(pause.end()) }
    }

    /// Whether a taken key is refused at once.
    pub fn is_never(&self) -> bool {
        self.longest == 0
    }

    pub(super) fn draw(&self, random: &mut fastrand::Rng) -> Duration {
        Duration::from_nanos(random.u64(self.shortest..=self.longest))
    }
}

impl Default for Wait {
    fn default() -> Self {
        Self::up_to(Duration::from_secs(5))
    }
}

impl From<Duration> for Wait {
    fn from(limit: Duration) -> Self {
        Self::up_to(limit)
    }
}

/// How a key is kept, and for how long. A [`Duration`] converts to [`Lease::renewing`].
///
/// The length is how long a crashed holder blocks others, and how long a holder can ride out a
/// silent store. It counts in whole milliseconds, from 10 ms to 7 days.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Lease {
    // In milliseconds, since every waiting request and every claim carries a copy.
    length: u32,
    kept_after: u32,
    fixed: bool,
    max_hold: u64,
    /// `u32::MAX`, some 49 days, stands for any longer time.
    expected_hold: u32,
}

impl Lease {
    pub(super) const LONGEST: Duration = Duration::from_hours(7 * 24);

    /// A lease that is renewed each third of its length, for as long as the hold lasts.
    pub fn renewing(length: Duration) -> Self {
        Self {
            length: short_millis(length),
            kept_after: 0,
            fixed: false,
            max_hold: millis(length.max(Duration::from_mins(5))),
            expected_hold: short_millis(length),
        }
    }

    /// A lease that is not renewed: the hold is lost when it runs out.
    pub fn fixed(length: Duration) -> Self {
        Self { fixed: true, ..Self::renewing(length) }
    }

    /// Ends a hold that lasts this long, as a loss. Default: 5 minutes, or one lease if that is
    /// longer. [`Duration::MAX`] lifts the limit.
    #[must_use]
    pub fn max_hold(self, limit: Duration) -> Self {
        Self { max_hold: millis(limit), ..self }
    }

    /// Logs and counts a hold that lasts longer than this. Default: one lease.
    #[must_use]
    pub fn expected_hold(self, expected: Duration) -> Self {
        Self { expected_hold: short_millis(expected), ..self }
    }

    /// Keeps the key taken for this long after the hold has ended, up to 7 days, so that a job which
    /// every instance tries at about the same time runs once. Default: no time.
    ///
    /// No shutdown waits for that. If the instance stops, the key stays taken for that long or for
    /// the rest of its lease, whichever is more. A hold that is lost keeps nothing.
    #[must_use]
    pub fn keep_after(self, time: Duration) -> Self {
        Self { kept_after: short_millis(time), ..self }
    }

    /// How long the store keeps the key without a renewal.
    pub fn length(&self) -> Duration {
        Duration::from_millis(self.length.into())
    }

    pub(super) fn kept_after(&self) -> Duration {
        Duration::from_millis(self.kept_after.into())
    }

    pub(super) fn keeps_after(&self) -> bool {
        self.kept_after > 0
    }

    pub(super) fn is_fixed(&self) -> bool {
        self.fixed
    }

    pub(super) fn hold_limit(&self) -> Duration {
        Duration::from_millis(self.max_hold)
    }

    pub(super) fn hold_expected(&self) -> Duration {
        match self.expected_hold {
            u32::MAX => FOREVER,
            millis => Duration::from_millis(millis.into()),
        }
    }
}

fn nanos(span: Duration) -> u64 {
    span.min(FOREVER).as_nanos() as u64
}

fn millis(span: Duration) -> u64 {
    span.min(FOREVER).as_millis() as u64
}

fn short_millis(span: Duration) -> u32 {
    span.as_millis().try_into().unwrap_or(u32::MAX)
}

impl Default for Lease {
    fn default() -> Self {
        Self::renewing(Duration::from_secs(10))
    }
}

impl From<Duration> for Lease {
    fn from(length: Duration) -> Self {
        Self::renewing(length)
    }
}
