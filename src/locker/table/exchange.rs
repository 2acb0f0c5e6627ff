//! What is sent to the store, and what its replies and signals mean.

use std::{collections::VecDeque, hash::BuildHasher, time::Duration};

use super::{
    Table,
    claim::{EarlySignal, Phase},
    queue::Heard,
};
use crate::{
    locker::{Error, clock::Moment, telemetry::Event},
    store::{Action, ClaimId, Mode, Op, Reply, Signal, StoreError},
};

/// With no wake-up to count on, a claim asks again after a sixteenth of its age, within these bounds.
const SHORTEST_PAUSE: Duration = Duration::from_millis(2);
const LONGEST_PAUSE: Duration = Duration::from_millis(100);
const LONGEST_BACKOFF: Duration = Duration::from_millis(500);
/// A store is well again after this long without a failure, so that flapping does not flood logs.
const RECOVERY: Duration = Duration::from_secs(1);

/// Claims that have something to say, most urgent first: withdrawals, renewals, new claims. The
/// message itself is made when it leaves, from the claim's state by then.
#[derive(Default)]
pub(super) struct Outbox([VecDeque<ClaimId>; 3]);

/// What is needed to make sense of the reply to an operation.
#[derive(Clone, Copy)]
pub(in crate::locker) struct Receipt {
    claim: ClaimId,
    action: Action,
    sent_at: Moment,
    while_granted: bool,
}

impl Phase {
    fn urgency(&self) -> usize {
        match self {
            Phase::Leaving { .. } => 0,
            Phase::Waiting | Phase::Granted(_) | Phase::Lost { .. } => 1,
            Phase::Placing { .. } => 2,
        }
    }
}

impl Table {
    pub fn has_outgoing(&self) -> bool {
        self.outbox.0.iter().any(|claims| !claims.is_empty())
    }

    pub(super) fn send_now(&mut self, index: usize) {
        let claim = &mut self.claims[index];
        claim.send_at = None;
        claim.unanswered_since.get_or_insert(self.now);
        if !claim.placing && !std::mem::replace(&mut claim.in_outbox, true) {
            self.outbox.0[claim.phase.urgency()].push_back(claim.id);
        }
    }

    fn send_at(&mut self, index: usize, at: Moment) {
        self.claims[index].send_at = Some(at);
        self.set_claim_timer(index);
    }

    /// The next operation for the store. Its outcome goes to [`Self::on_reply`].
    pub fn next_op(&mut self) -> Option<(Op, Receipt)> {
        for urgency in 0..self.outbox.0.len() {
            while let Some(id) = self.outbox.0[urgency].pop_front() {
                if let Some(index) = self.find_claim(id)
                    && self.claims[index].phase.urgency() == urgency
                    && std::mem::take(&mut self.claims[index].in_outbox)
                    && let Some(sent) = self.compose(index)
                {
                    return Some(sent);
                }
            }
        }
        None
    }

    fn compose(&mut self, index: usize) -> Option<(Op, Receipt)> {
        let claim = &mut self.claims[index];
        let lane = &self.lanes[claim.lane];
        let front = lane.queue.first().map(|spot| &self.spots[spot]);
        let front_waits = front.is_some_and(|spot| spot.would_wait);
        // A set that is refused a key goes on to queue for it, so a needless refusal costs little.
        let may_be_refused = self.store_queues
            && front.is_some_and(|spot| !self.tickets[spot.ticket].options.wait.is_never());
        let action = match &mut claim.phase {
            Phase::Leaving { .. } => Action::Withdraw,
            Phase::Waiting | Phase::Granted(_) => Action::Renew,
            Phase::Lost { .. } => return None,
            Phase::Placing { .. } if front_waits && self.store_queues => Action::Queue,
            Phase::Placing { behind } => {
                if behind.is_none() || lane.withdrawing == 0 {
                    lane.queue.hear(&mut self.spots, Heard::Nothing, Heard::Question);
                }
                if *behind.get_or_insert(if may_be_refused { 0 } else { lane.withdrawing }) > 0 {
                    return None;
                }
                Action::Try
            }
        };
        claim.was_sent = true;
        claim.placing = matches!(action, Action::Try | Action::Queue);
        let mut op =
            Op::named(action, lane.name.clone(), claim.id, claim.mode, claim.lease.length());
        op.waited = (action == Action::Try && front_waits).then(|| self.now - claim.made_at);
        let while_granted = matches!(claim.phase, Phase::Granted(_));
        let receipt = Receipt { claim: claim.id, action, sent_at: self.now, while_granted };
        if action == Action::Renew {
            // In case this one is never answered.
            let again = self.now + (claim.valid_for / 3).max(SHORTEST_PAUSE);
            self.send_at(index, again);
        }
        Some((op, receipt))
    }

    pub fn on_reply(&mut self, receipt: Receipt, reply: Result<Reply, StoreError>) {
        self.track_health(reply.as_ref().err());
        let Some(index) = self.find_claim(receipt.claim) else { return };
        let claim = &mut self.claims[index];
        let was_placing = matches!(receipt.action, Action::Try | Action::Queue);
        claim.placing &= !was_placing;
        match (&claim.phase, reply) {
            (Phase::Lost { .. }, _) => {}
            (Phase::Leaving { .. }, _) if receipt.action == Action::Renew => {}
            (Phase::Leaving { .. }, Ok(Reply::Absent | Reply::Mismatch { .. })) => {
                self.remove_claim(index);
            }
            (Phase::Leaving { .. }, _) if was_placing => self.send_now(index),
            (Phase::Leaving { .. }, Ok(_)) => self.remove_claim(index),
            (_, Err(failure)) => self.on_failure(index, failure),
            (phase, Ok(reply)) => {
                let is_granted = matches!(phase, Phase::Granted(_));
                (claim.failure, claim.failures, claim.unanswered_since) = (None, 0, None);
                match is_granted {
                    true => self.on_holder_reply(index, receipt, reply),
                    false => self.on_asker_reply(index, receipt, reply),
                }
            }
        }
        self.settle();
    }

    fn on_holder_reply(&mut self, index: usize, receipt: Receipt, reply: Reply) {
        // A lease that has lapsed stays lost, whatever comes after.
        self.watch_holds(index);
        let claim = &mut self.claims[index];
        let Phase::Granted(turn) = &claim.phase else { return };
        match reply {
            Reply::Granted { grant, valid_for }
                if grant == turn.grant || claim.mode != Mode::Exclusive =>
            {
                claim.confirm_validity(receipt.sent_at, valid_for);
                self.publish_deadline(index);
                self.plan_renewal(index, receipt.sent_at);
            }
            // Overtaken by the news of the grant.
            Reply::Waiting { .. } if !receipt.while_granted => {}
            _ => self.lose(index, "the store no longer has its claim"),
        }
    }

    fn plan_renewal(&mut self, index: usize, last_sent_at: Moment) {
        let claim = &self.claims[index];
        if matches!(&claim.phase, Phase::Granted(turn) if turn.is_paid_up(claim)) {
            self.claims[index].send_at = None;
        } else {
            self.send_at(index, last_sent_at + claim.valid_for / 3);
        }
    }

    fn on_asker_reply(&mut self, index: usize, receipt: Receipt, reply: Reply) {
        // If a refused set left this claim behind, it has been taken over.
        self.answer_release(index, None);
        let claim = &mut self.claims[index];
        let lane = claim.lane;
        let early_signal = claim.early_signal.take();
        claim.distrusts_signals |= receipt.action == Action::Renew && claim.valid_until <= self.now;
        claim.found_taken = !matches!(reply, Reply::Granted { .. });
        match reply {
            Reply::Granted { grant, valid_for } => {
                claim.confirm_validity(receipt.sent_at, valid_for);
                if claim.is_fresh_at(self.now) {
                    self.start_turn(index, grant);
                    self.plan_renewal(index, receipt.sent_at);
                } else {
                    (claim.phase, claim.distrusts_signals) = (Phase::Waiting, true);
                    claim.failure = Some(StoreError::transient("it answers slower than the lease"));
                    self.send_now(index);
                }
            }
            Reply::Waiting { valid_for, will_wake } => {
                claim.confirm_validity(receipt.sent_at, valid_for);
                claim.phase = Phase::Waiting;
                let refresh = (valid_for / 3).mul_f64(1.0 - self.random.f64() / 4.0);
                let refresh_at = receipt.sent_at + refresh.max(SHORTEST_PAUSE);
                let at = if will_wake { refresh_at } else { refresh_at.min(self.retry_at(index)) };
                self.send_at(index, at);
                match early_signal {
                    Some(EarlySignal::Granted(grant)) => self.on_granted_signal(index, grant),
                    Some(EarlySignal::Check) => self.send_now(index),
                    None => {}
                }
            }
            Reply::Absent => {
                self.lanes[lane].queue.hear(&mut self.spots, Heard::Question, Heard::Refusal);
                self.reopen_claim(index);
                let can_queue = receipt.action != Action::Queue && self.store_queues;
                if can_queue || early_signal.is_some() {
                    self.send_now(index);
                } else {
                    let at = self.retry_at(index);
                    self.send_at(index, at);
                }
            }
            Reply::Mismatch { permits: held } => {
                let mode = claim.mode;
                let asked = if let Mode::Permits(asked) = mode { asked } else { 0 };
                self.reopen_claim(index);
                self.send_now(index);
                let mismatch = Error::PermitsMismatch { asked, held };
                self.fail_queue(lane, |options| options.mode == mode, mismatch);
            }
        }
        self.mark(lane);
    }

    fn retry_at(&mut self, index: usize) -> Moment {
        let age = self.now - self.claims[index].made_at;
        self.now + self.jitter((age / 16).clamp(SHORTEST_PAUSE, LONGEST_PAUSE))
    }

    fn jitter(&mut self, pause: Duration) -> Duration {
        pause.mul_f64(1.0 - self.random.f64() / 2.0)
    }

    fn on_failure(&mut self, index: usize, failure: StoreError) {
        let claim = &mut self.claims[index];
        let lane = claim.lane;
        claim.failures = claim.failures.saturating_add(1);
        let backoff = (SHORTEST_PAUSE * (1 << claim.failures.min(8)))
            .min(LONGEST_BACKOFF)
            .min(claim.lease.length() / 10);
        match claim.phase {
            Phase::Leaving { .. } => {
                self.stop_counting_withdrawal(index);
                self.report_failed_release(index, failure);
            }
            Phase::Granted(_) => {
                self.effects.events.push(Event::RenewalFailed(self.lanes[lane].resource));
            }
            _ => {
                claim.distrusts_signals |= matches!(claim.phase, Phase::Placing { .. });
                (claim.failure, claim.found_taken) = (Some(failure.clone()), false);
                if !failure.is_transient() {
                    self.fail_queue(lane, |_| true, failure.into());
                } else if claim.failures > 1 {
                    // The first failure may only be a connection that had gone stale.
                    let tries = self.lanes[lane].queue.tries(&self.spots);
                    let tries = tries.filter(|&spot| self.options_at(spot).wait.is_never());
                    for ticket in tries.map(|spot| self.spots[spot].ticket).collect::<Vec<_>>() {
                        self.fail(ticket, failure.clone().into());
                    }
                }
            }
        }
        let at = self.now + self.jitter(backoff);
        self.send_at(index, at);
    }

    pub fn on_signal(&mut self, signal: Signal) {
        match signal {
            Signal::Granted { claim, grant } | Signal::Leased { claim, grant, .. } => {
                if let Some(index) = self.find_claim(claim) {
                    self.on_granted_signal(index, grant);
                }
            }
            Signal::Check(claim) => self.find_claim(claim).into_iter().for_each(|c| self.check(c)),
            Signal::Freed(name) => {
                let hash = self.hasher.hash_one(&name);
                let lane = self.lanes_by_name.find(hash, |&lane| self.lanes[lane].name == name);
                let asking = lane.map(|&lane| self.lanes[lane].asking.clone());
                asking.into_iter().flatten().for_each(|claim| self.check(claim));
            }
            Signal::CheckAll => self.claim_indices().into_iter().for_each(|c| self.check(c)),
        }
        self.settle();
    }

    fn on_granted_signal(&mut self, index: usize, grant: u64) {
        let claim = &mut self.claims[index];
        match claim.phase {
            Phase::Placing { .. } if claim.placing => {
                claim.early_signal = Some(EarlySignal::Granted(grant))
            }
            Phase::Waiting if !claim.distrusts_signals && claim.is_fresh_at(self.now) => {
                // It enters on the short lease of a waiting claim. Most turns end before they need
                // a longer one, and so save the store a write.
                let renew_at = self.now + claim.valid_for / 50;
                self.start_turn(index, grant);
                self.send_at(index, renew_at);
            }
            Phase::Placing { .. } | Phase::Waiting => self.send_now(index),
            Phase::Granted(_) | Phase::Lost { .. } | Phase::Leaving { .. } => {}
        }
    }

    fn check(&mut self, index: usize) {
        let claim = &mut self.claims[index];
        match claim.phase {
            Phase::Placing { .. } if claim.placing => claim.early_signal = Some(EarlySignal::Check),
            Phase::Placing { .. } | Phase::Waiting | Phase::Granted(_) => self.send_now(index),
            Phase::Leaving { .. } if claim.send_at.is_some() => self.send_now(index),
            Phase::Lost { .. } | Phase::Leaving { .. } => {}
        }
    }

    /// Sends again whatever was in flight, since its reply will never come.
    pub fn forget_in_flight(&mut self) {
        for index in self.claim_indices() {
            let claim = &mut self.claims[index];
            claim.distrusts_signals = true;
            claim.placing = false;
            self.report_failed_release(index, StoreError::transient("its runtime shut down"));
            self.send_now(index);
        }
    }

    fn track_health(&mut self, failure: Option<&StoreError>) {
        match failure {
            Some(failure) => {
                if self.failing_until.replace(self.now + RECOVERY).is_none() {
                    self.effects.events.push(Event::StoreFailing(failure.clone()));
                }
            }
            None => {
                if self.failing_until.take_if(|until| *until <= self.now).is_some() {
                    self.effects.events.push(Event::StoreRecovered);
                }
            }
        }
    }
}
