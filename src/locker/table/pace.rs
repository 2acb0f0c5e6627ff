//! When a claim next speaks to the store.

use std::time::Duration;

use fastrand::Rng;

use crate::locker::clock::Moment;

pub(super) const SHORTEST_PAUSE: Duration = Duration::from_millis(2);
const LONGEST_POLL_PAUSE: Duration = Duration::from_millis(100);
const LONGEST_BACKOFF: Duration = Duration::from_millis(500);

/// When a claim's next message is to be sent.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Due {
    Now,
    At(Moment),
    /// Not until something happens.
    Never,
}

/// The pause before a claim that has no wake-up to count on asks again: a sixteenth of its age.
pub(super) fn poll_pause(age: Duration, random: &mut Rng) -> Duration {
    jitter((age / 16).clamp(SHORTEST_PAUSE, LONGEST_POLL_PAUSE), 0.5, random)
}

/// The pause before a waiting claim that the store keeps for `valid_for` is renewed.
pub(super) fn refresh_pause(valid_for: Duration, random: &mut Rng) -> Duration {
    jitter(valid_for / 3, 0.25, random).max(SHORTEST_PAUSE)
}

/// The pause after so many failures in a row.
pub(super) fn backoff(failures: u8, random: &mut Rng) -> Duration {
    jitter((SHORTEST_PAUSE * (1 << failures.min(8))).min(LONGEST_BACKOFF), 0.5, random)
}

fn jitter(pause: Duration, by_up_to: f64, random: &mut Rng) -> Duration {
    pause.mul_f64(1.0 - random.f64() * by_up_to)
}
