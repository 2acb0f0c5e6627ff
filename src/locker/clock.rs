//! Monotonic time, in a form that is half the size of an `Instant`, cheap to add to, and fits an
//! atomic.

use std::{
    num::NonZeroU64,
    ops::{Add, Sub},
    time::Duration,
};

use tokio::time::Instant;

/// Longer spans count as this one, so that adding them to a moment cannot overflow.
pub(super) const FOREVER: Duration = Duration::from_hours(30 * 365 * 24);

/// Reads the time for one locker. Moments of different clocks cannot be compared.
#[derive(Clone, Copy, Debug)]
pub(super) enum Clock {
    Tokio(Instant),
    System(Duration),
}

/// Nanoseconds since its clock started, counted from 1.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Moment(pub NonZeroU64);

impl Clock {
    /// Follows the caller's runtime if that is paused.
    pub fn of_tokio() -> Self {
        Self::Tokio(Instant::now())
    }

    /// Goes on while the system is suspended, as the store's clock does.
    pub fn of_system() -> Self {
        Self::System(uptime())
    }

    pub fn now(&self) -> Moment {
        Moment::START
            + match *self {
                Self::Tokio(start) => start.elapsed(),
                Self::System(start) => uptime().saturating_sub(start),
            }
    }
}

fn uptime() -> Duration {
    cfg_select! {
        // The standard library's clock stops in suspend on these systems.
        any(target_os = "linux", target_os = "android", target_vendor = "apple") => {
            use rustix::time::{ClockId, clock_gettime};
            let time = clock_gettime(cfg_select! {
                target_vendor = "apple" => ClockId::Monotonic,
                _ => ClockId::Boottime,
            });
            Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
        }
        _ => {
            static START: std::sync::OnceLock<std::time::Instant> = std::sync::OnceLock::new();
            START.get_or_init(std::time::Instant::now).elapsed()
        }
    }
}

/// Whether the caller's runtime has its clock paused, which tokio does not say.
pub(super) fn is_paused() -> bool {
    let (before, real) = (Instant::now(), std::time::Instant::now());
    while real.elapsed().is_zero() {
        std::hint::spin_loop();
    }
    Instant::now() == before
}

impl Moment {
    pub const START: Self = Self(NonZeroU64::MIN);

    pub fn plus_nanos(self, nanos: u64) -> Self {
        Self(self.0.saturating_add(nanos))
    }

    /// The earlier of two moments, either of which may never come.
    pub fn earlier(one: Option<Self>, other: Option<Self>) -> Option<Self> {
        match (one, other) {
            (Some(one), Some(other)) => Some(one.min(other)),
            _ => one.or(other),
        }
    }
}

impl Add<Duration> for Moment {
    type Output = Self;

    fn add(self, span: Duration) -> Self {
        self.plus_nanos(span.as_nanos() as u64)
    }
}

impl Sub for Moment {
    type Output = Duration;

    fn sub(self, earlier: Self) -> Duration {
        Duration::from_nanos(self.0.get().saturating_sub(earlier.0.get()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_pause_is_noticed() {
        assert!(!is_paused());
        tokio::time::pause();
        assert!(is_paused());
        tokio::time::resume();
        assert!(!is_paused());
    }

    /// The two differ after a suspend, and under `unshare --time --boottime 1000`.
    #[cfg(target_os = "linux")]
    #[test]
    fn the_system_clock_is_the_one_that_counts_suspend() {
        let before = uptime().as_secs_f64();
        let kernel = std::fs::read_to_string("/proc/uptime").unwrap();
        let kernel: f64 = kernel.split(' ').next().unwrap().parse().unwrap();
        assert!((before - 0.02..=uptime().as_secs_f64()).contains(&kernel), "{before} {kernel}");
    }
}
