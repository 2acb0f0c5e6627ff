//! Time on tokio's monotonic clock, in a form that is half the size of an `Instant`, cheap to add
//! to, and fits an atomic.

use std::{
    num::NonZeroU64,
    ops::{Add, Sub},
    time::Duration,
};

use tokio::time::Instant;

/// Longer spans count as this one, so that adding them to a moment cannot overflow.
pub(super) const FOREVER: Duration = Duration::from_secs(30 * 365 * 24 * 60 * 60);

/// Reads the time for one locker. Moments of different clocks cannot be compared.
#[derive(Clone, Copy, Debug)]
pub(super) struct Clock(Instant);

/// Nanoseconds since its clock started, counted from 1.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Moment(pub NonZeroU64);

impl Clock {
    pub fn start() -> Self {
        Self(Instant::now())
    }

    pub fn now(&self) -> Moment {
        Moment::START + self.0.elapsed()
    }

    pub fn instant(&self, moment: Moment) -> Instant {
        self.0 + (moment - Moment::START)
    }
}

impl Moment {
    pub const START: Self = Self(NonZeroU64::MIN);
}

impl Add<Duration> for Moment {
    type Output = Self;

    fn add(self, span: Duration) -> Self {
        Self(self.0.saturating_add(span.as_nanos() as u64))
    }
}

impl Sub for Moment {
    type Output = Duration;

    fn sub(self, earlier: Self) -> Duration {
        Duration::from_nanos(self.0.get().saturating_sub(earlier.0.get()))
    }
}
