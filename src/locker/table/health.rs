//! How the store is doing, and the clean-up that has to wait until it is better.

use std::{collections::VecDeque, time::Duration};

use fastrand::Rng;

use super::pace;
use crate::{
    locker::{clock::Moment, telemetry::Event},
    store::{ClaimId, StoreError},
};

/// A store is well again after this long without a failure, so that flapping does not flood logs.
const RECOVERY: Duration = Duration::from_secs(1);
/// More than can be in flight when an outage begins. Later claims never reached the store.
const MAX_STRAYS: usize = 16_384;

#[derive(Default)]
pub(super) struct Health {
    failing_until: Option<Moment>,
    round_trip_nanos: u64,
    /// Claims that nobody held, and whose withdrawal failed. In an outage each refused request
    /// leaves one, so only one at a time is tried again until that works.
    strays: VecDeque<ClaimId>,
    failed_probes: u8,
}

impl Health {
    /// Returns what the operator should hear of it.
    pub fn on_failure(&mut self, failure: &StoreError, now: Moment) -> Option<Event> {
        let was_well = self.failing_until.replace(now + RECOVERY).is_none();
        was_well.then(|| Event::StoreFailing(failure.clone()))
    }

    /// Returns what the operator should hear of it.
    pub fn on_answer(&mut self, sent_at: Moment, now: Moment) -> Option<Event> {
        self.failed_probes = 0;
        self.round_trip_nanos = (7 * self.round_trip_nanos + (now - sent_at).as_nanos() as u64) / 8;
        self.failing_until.take_if(|until| *until <= now).map(|_| Event::StoreRecovered)
    }

    pub fn is_failing(&self) -> bool {
        self.failing_until.is_some()
    }

    /// The time that recent answers took.
    pub fn round_trip(&self) -> Duration {
        Duration::from_nanos(self.round_trip_nanos)
    }

    /// Keeps a stray for later, unless there are too many. `is_live` tells which ones have expired.
    pub fn keep_stray(&mut self, id: ClaimId, is_live: impl Fn(ClaimId) -> bool) -> bool {
        while self.strays.pop_front_if(|id| !is_live(*id)).is_some() {}
        let has_room = self.strays.len() < MAX_STRAYS;
        self.strays.extend(has_room.then_some(id));
        has_room
    }

    /// The pause before the next stray is tried, if there is one.
    pub fn probe_pause(&self, random: &mut Rng) -> Option<Duration> {
        (!self.strays.is_empty())
            .then(|| pace::backoff(self.failed_probes.saturating_add(1), random))
    }

    pub fn next_probe(&mut self, is_live: impl Fn(ClaimId) -> bool) -> Option<ClaimId> {
        self.failed_probes = self.failed_probes.saturating_add(1);
        std::iter::from_fn(|| self.strays.pop_front()).find(|&id| is_live(id))
    }

    pub fn take_strays(&mut self) -> VecDeque<ClaimId> {
        std::mem::take(&mut self.strays)
    }
}
