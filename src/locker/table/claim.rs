//! The life of one claim, from its making to its withdrawal.

use std::time::Duration;

use super::{
    Confirm, Table,
    timers::{Owner, Timer},
    turn::Turn,
};
use crate::{
    locker::{Lease, clock::Moment, telemetry::Event},
    store::{ClaimId, Mode, StoreError},
};

/// A claim's serial ends in its index, so that replies and signals find it without a map.
const INDEX_BITS: u32 = 28;

pub(super) struct Claim {
    pub id: ClaimId,
    pub lane: usize,
    pub mode: Mode,
    pub lease: Lease,
    pub phase: Phase,
    pub made_at: Moment,

    /// The store keeps the claim at least until then, going by our own clock.
    pub valid_until: Moment,
    /// The length of the lease that `valid_until` is the end of.
    pub valid_for: Duration,
    /// The store may know this id, so it has to be withdrawn.
    pub was_sent: bool,
    /// A message that would create the claim is in flight, and a withdrawal could overtake it.
    pub placing: bool,
    /// The last answer was that someone else is ahead.
    pub found_taken: bool,
    /// The claim may have expired and been placed again, so a wake-up could be for its former life.
    pub distrusts_signals: bool,
    /// A wake-up that overtook the reply to the claim's placing.
    pub early_signal: Option<EarlySignal>,

    pub in_outbox: bool,
    pub send_at: Option<Moment>,
    pub unanswered_since: Option<Moment>,
    pub failure: Option<StoreError>,
    pub failures: u8,
    pub confirm: Option<Confirm>,
    pub timer: Timer,
}

#[derive(Clone, Copy)]
pub(super) enum EarlySignal {
    Granted(u64),
    Check,
}

pub(super) enum Phase {
    /// Not known to be in the store. Becomes `Waiting`, `Granted` or `Leaving`.
    Placing {
        /// How many withdrawals of this key a try must let finish first, so as not to be refused
        /// because of them. Counted when it is first due.
        behind: Option<u32>,
    },
    /// In the store's line. Becomes `Granted` or `Leaving`, or `Placing` if the store dropped it.
    Waiting,
    /// Serving holds. Becomes `Leaving` after the last of them, or `Lost`.
    Granted(Turn),
    /// No longer renewed. Becomes `Leaving` once its holders have stopped.
    Lost { holders: u32 },
    /// Being withdrawn. Ends when that is acknowledged, or when the lease has run out anyway.
    Leaving { give_up_at: Moment, was_held: bool, counted: bool },
}

impl Claim {
    /// Whether enough of the lease is left to start a hold on it.
    pub fn is_fresh_at(&self, now: Moment) -> bool {
        now + self.valid_for / 2 <= self.valid_until
    }

    /// Records that the store keeps the claim for `valid_for`, in answer to a message of `sent_at`.
    pub fn confirm_validity(&mut self, sent_at: Moment, valid_for: Duration) {
        let valid_for = valid_for.min(self.lease.length());
        // The store's clock may run faster than ours, and rounds to milliseconds.
        let drift = valid_for / 100 + Duration::from_millis(2);
        let valid_until = sent_at + valid_for.saturating_sub(drift);
        if valid_until >= self.valid_until {
            (self.valid_until, self.valid_for) = (valid_until, valid_for);
        }
    }

    fn next_timer(&self) -> Option<Moment> {
        let of_phase = match &self.phase {
            Phase::Granted(turn) => Some(turn.next_timer(self)),
            Phase::Leaving { give_up_at, .. } => Some(*give_up_at),
            Phase::Placing { .. } | Phase::Waiting | Phase::Lost { .. } => None,
        };
        self.send_at.into_iter().chain(of_phase).min()
    }
}

impl Table {
    pub(super) fn open_claim(&mut self, lane: usize, mode: Mode, lease: Lease) {
        let id = self.new_id(self.claims.vacant_key());
        let claim = self.claims.insert(Claim {
            id,
            lane,
            mode,
            lease,
            phase: Phase::Placing { behind: None },
            made_at: self.now,
            valid_until: self.now,
            valid_for: Duration::ZERO,
            was_sent: false,
            placing: false,
            found_taken: false,
            distrusts_signals: false,
            early_signal: None,
            in_outbox: false,
            send_at: None,
            unanswered_since: None,
            failure: None,
            failures: 0,
            confirm: None,
            timer: Timer::default(),
        });
        self.lanes[lane].users += 1;
        self.lanes[lane].asking.push(claim);
        self.send_now(claim);
    }

    /// Starts a claim that the store does not have afresh, under an id that no late message bears.
    pub(super) fn reopen_claim(&mut self, index: usize) {
        let id = self.new_id(index);
        let claim = &mut self.claims[index];
        (claim.id, claim.phase, claim.valid_until) =
            (id, Phase::Placing { behind: None }, self.now);
        (claim.was_sent, claim.in_outbox, claim.distrusts_signals) = (false, false, false);
        (claim.early_signal, claim.send_at) = (None, None);
    }

    pub(super) fn find_claim(&self, id: ClaimId) -> Option<usize> {
        let index = (id.serial % (1 << INDEX_BITS)) as usize;
        (self.claims.get(index)?.id == id).then_some(index)
    }

    /// Withdraws a claim that has no holders, and that its lane no longer lists.
    pub(super) fn retire(&mut self, index: usize) {
        let claim = &mut self.claims[index];
        if !claim.was_sent {
            return self.remove_claim(index);
        }
        let was_held = matches!(claim.phase, Phase::Granted(_));
        let give_up_at = self.now + claim.lease.length().max(self.store_timeout);
        claim.phase = Phase::Leaving { give_up_at, was_held, counted: true };
        (claim.failures, claim.in_outbox) = (0, false);
        self.lanes[claim.lane].withdrawing += 1;
        self.send_now(index);
    }

    /// Lets the tries go ahead that are behind this claim's withdrawal.
    pub(super) fn stop_counting_withdrawal(&mut self, index: usize) {
        let claim = &mut self.claims[index];
        let Phase::Leaving { counted, .. } = &mut claim.phase else { return };
        if !std::mem::take(counted) {
            return;
        }
        let lane = &mut self.lanes[claim.lane];
        lane.withdrawing -= 1;
        for asking in lane.asking.clone() {
            if let Phase::Placing { behind: Some(behind @ 1..) } = &mut self.claims[asking].phase {
                *behind -= 1;
                if *behind == 0 {
                    self.send_now(asking);
                }
            }
        }
    }

    pub(super) fn remove_claim(&mut self, index: usize) {
        self.stop_counting_withdrawal(index);
        self.answer_release(index, None);
        self.clear_timer(Owner::Claim(index));
        let claim = self.claims.remove(index);
        self.release_lane(claim.lane);
    }

    /// Makes sure that the claim's timer fires no later than it is next needed.
    pub(super) fn set_claim_timer(&mut self, index: usize) {
        if let Some(at) = self.claims[index].next_timer() {
            self.set_timer(Owner::Claim(index), at);
        }
    }

    pub(super) fn on_claim_timer(&mut self, index: usize) {
        match self.claims[index].phase {
            Phase::Leaving { give_up_at, .. } if give_up_at <= self.now => {
                self.report_failed_release(index, StoreError::transient("no answer to a release"));
                return self.remove_claim(index);
            }
            Phase::Granted(_) => self.watch_holds(index),
            _ => {}
        }
        if self.claims[index].send_at.is_some_and(|at| at <= self.now) {
            self.send_now(index);
        }
        self.set_claim_timer(index);
    }

    pub(super) fn report_failed_release(&mut self, index: usize, failure: StoreError) {
        let claim = &mut self.claims[index];
        if let Phase::Leaving { was_held, .. } = &mut claim.phase
            && std::mem::take(was_held)
        {
            self.effects.events.push(Event::ReleaseFailed(self.lanes[claim.lane].resource));
        }
        self.answer_release(index, Some(failure));
    }

    pub(super) fn answer_release(&mut self, index: usize, failure: Option<StoreError>) {
        if let Some(confirm) = self.claims[index].confirm.take() {
            self.effects.confirmations.push((confirm, failure));
        }
    }

    fn new_id(&mut self, index: usize) -> ClaimId {
        assert!(index < 1 << INDEX_BITS, "too many locks are held at once");
        self.claims_made += 1;
        ClaimId { instance: self.instance, serial: self.claims_made << INDEX_BITS | index as u64 }
    }
}
