//! One node as the store sees it: its health, its clock, and the withdrawals that it has missed.

use std::{mem::DropGuard, sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio::{
    sync::Semaphore,
    time::{Instant, timeout},
};

use super::ballot::{Ballot, Step, Votes};
use crate::store::{Action, StoreError, redis::server::Node};

/// Calls outlive the round that made them, so they have limits of their own.
const TIME_LIMIT: Duration = Duration::from_secs(3);
const MAX_CALLS: usize = 256;
/// A node that has failed gets one call in this time, until one succeeds.
const RETRY_INTERVAL: Duration = Duration::from_millis(100);
/// A node counts as silent after a few of its round trips without an answer, and no sooner than this.
const LEAST_PATIENCE: Duration = Duration::from_millis(100);
const ROUND_TRIPS_OF_PATIENCE: u32 = 4;
/// Further missed withdrawals are left to expiry.
const MAX_MISSED: usize = 4096;
const MISSED_PER_CALL: usize = 512;

pub(super) struct Voter {
    pub(super) address: String,
    pub(super) node: Arc<Node>,
    calls: Semaphore,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// The last failure, and when to try again.
    down: Option<(StoreError, Instant)>,
    unanswered_since: Option<Instant>,
    round_trip: Duration,
    /// The node's time in microseconds, and when it told it.
    clock: Option<(u64, Instant)>,
    counter: u64,
    missed: Vec<Step>,
}

impl Voter {
    pub(super) fn new(address: String, node: Arc<Node>) -> Arc<Self> {
        let state = State { round_trip: LEAST_PATIENCE, ..State::default() };
        Arc::new(Self { address, node, calls: Semaphore::new(MAX_CALLS), state: state.into() })
    }

    /// Puts a ballot to the node, after the withdrawals that it has missed.
    pub(super) async fn vote(self: Arc<Self>, ballot: Arc<Ballot>) -> Result<Votes, StoreError> {
        let votes = self.call(async {
            if !self.has_missed() {
                return ballot.put_to(&self.node).await;
            }
            Box::pin(async { tokio::join!(biased; self.catch_up(), ballot.put_to(&self.node)).1 })
                .await
        });
        let votes = votes.await;
        let mut state = self.state.lock();
        match &votes {
            Ok(votes) => {
                state.clock = Some((votes.time, Instant::now()));
                state.counter = state.counter.max(votes.counter_after);
            }
            Err(_) => {
                let room = MAX_MISSED.saturating_sub(state.missed.len());
                let missed = ballot.steps.iter().filter(|step| step.op.action == Action::Withdraw);
                state.missed.extend(missed.take(room).cloned());
            }
        }
        votes
    }

    /// Makes a call, unless the node has just failed or has too many unanswered.
    pub(super) async fn call<T>(
        &self,
        call: impl Future<Output = Result<T, StoreError>>,
    ) -> Result<T, StoreError> {
        let sent_at = self.admit()?;
        let Ok(_permit) = self.calls.try_acquire() else {
            return Err(StoreError::transient("it has too many calls unanswered"));
        };
        let silent = |_| Err(StoreError::transient(format!("no answer within {TIME_LIMIT:?}")));
        let outcome = timeout(TIME_LIMIT, call).await.unwrap_or_else(silent);
        self.note(sent_at, outcome.as_ref().err());
        outcome
    }

    pub(super) fn has_missed(&self) -> bool {
        !self.state.lock().missed.is_empty()
    }

    /// When a round that has heard from a majority stops waiting for this node.
    pub(super) fn counts_as_silent_at(&self, now: Instant) -> Instant {
        let state = self.state.lock();
        let patience = LEAST_PATIENCE.max(state.round_trip * ROUND_TRIPS_OF_PATIENCE);
        state.unanswered_since.unwrap_or(now) + patience
    }

    /// A number that is likely to be above the node's counter, and not behind its clock.
    pub(super) fn next_number(&self, now: Instant) -> u64 {
        let state = self.state.lock();
        let time = state.clock.map_or(0, |(time, at)| time + (now - at).as_micros() as u64);
        time.max(state.counter + 1)
    }

    fn admit(&self) -> Result<Instant, StoreError> {
        let (mut state, now) = (self.state.lock(), Instant::now());
        if let Some((failure, retry_at)) = &mut state.down {
            if now < *retry_at {
                return Err(failure.clone());
            }
            *retry_at = now + RETRY_INTERVAL;
        }
        state.unanswered_since.get_or_insert(now);
        Ok(now)
    }

    fn note(&self, sent_at: Instant, failure: Option<&StoreError>) {
        let (mut state, now) = (self.state.lock(), Instant::now());
        let down = failure.map(|failure| (failure.clone(), now + RETRY_INTERVAL));
        let was_down = std::mem::replace(&mut state.down, down).is_some();
        if failure.is_none() {
            // This call's own permit is still out.
            let others_wait = self.calls.available_permits() + 1 < MAX_CALLS;
            (state.unanswered_since, state.round_trip) =
                (others_wait.then_some(now), now - sent_at);
        }
        drop(state);
        match (was_down, failure) {
            (false, Some(error)) => {
                tracing::warn!(node = self.address, %error, "a Redlock node fails")
            }
            (true, None) => tracing::info!(node = self.address, "a Redlock node answers again"),
            _ => {}
        }
    }

    async fn catch_up(&self) {
        let steps = {
            let missed = &mut self.state.lock().missed;
            missed.split_off(missed.len().saturating_sub(MISSED_PER_CALL))
        };
        // They count as missed again if the call fails or is dropped.
        let mut owed = DropGuard::new(Ballot { steps, ..Ballot::default() }, |mut ballot| {
            let missed = &mut self.state.lock().missed;
            missed.append(&mut ballot.steps);
            missed.truncate(MAX_MISSED);
        });
        owed.steps.iter_mut().for_each(|step| step.op.waited = None);
        if owed.put_to(&self.node).await.is_ok() {
            owed.steps.clear();
        }
    }
}
