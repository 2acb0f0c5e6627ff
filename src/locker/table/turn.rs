//! The holds that one granted claim serves.
//!
//! A finished hold passes its claim to the next local waiter with no round trip, for as long as the
//! turn lasts. An exclusive claim serves readers too, several at once. If only readers are left
//! when its turn ends, it becomes shared, so that readers elsewhere can join them.

use std::{sync::Arc, time::Duration};

use super::{
    Admission, Confirm, Table,
    claim::{Claim, Phase},
    lane::Lane,
};
use crate::{
    locker::{Options, clock::Moment, telemetry::Event, validity::Validity},
    store::Mode,
};

/// Long enough to dwarf a hand-off between instances, short enough that none waits long.
pub(super) const TURN: Duration = Duration::from_millis(8);
const FENCES_PER_GRANT: u64 = 1024;

pub(super) struct Turn {
    pub grant: u64,
    validity: Arc<Validity>,
    ends_at: Moment,
    served: u64,
    /// Nobody has been let in yet.
    is_new: bool,
    holders: u32,
    has_writer: bool,
    /// When the latest hold reaches its limit.
    hold_ends_at: Moment,
    overdue_at: Option<Moment>,
    /// A fixed lease has started to count.
    is_counting_down: bool,
}

impl Turn {
    pub fn next_timer(&self, claim: &Claim) -> Moment {
        let deadline = claim.valid_until.min(self.hold_ends_at);
        let downgrade = self.has_only_readers(claim).then_some(self.ends_at);
        self.overdue_at.into_iter().chain(downgrade).fold(deadline, Moment::min)
    }

    /// Whether the claim needs no more renewals.
    pub fn is_paid_up(&self, claim: &Claim) -> bool {
        self.is_counting_down && claim.valid_for >= claim.lease.length()
    }

    fn has_only_readers(&self, claim: &Claim) -> bool {
        claim.mode == Mode::Exclusive && self.holders > 0 && !self.has_writer
    }

    fn admits(&self, claim: &Claim, asked: &Options, now: Moment) -> bool {
        let has_room = match (claim.mode, asked.mode) {
            (Mode::Exclusive | Mode::Shared, Mode::Shared) => !self.has_writer,
            (held, asked) => held == asked && self.holders == 0,
        };
        let is_on = now < self.ends_at && self.served < FENCES_PER_GRANT;
        has_room
            && asked.lease == claim.lease
            && (self.is_new || is_on && claim.is_fresh_at(now) && self.validity.holds_at(now))
    }
}

impl Table {
    /// Starts the turn of a claim that its lane was asking with.
    pub(super) fn start_turn(&mut self, index: usize, grant: u64) {
        let claim = &mut self.claims[index];
        let passes_on = claim.mode != Mode::Shared && !claim.lease.is_fixed();
        let hold_ends_at = self.now + claim.lease.hold_limit();
        claim.phase = Phase::Granted(Turn {
            grant,
            validity: Arc::new(Validity::until(claim.valid_until.min(hold_ends_at))),
            ends_at: if passes_on { self.now + TURN } else { self.now },
            served: 0,
            is_new: true,
            holders: 0,
            has_writer: false,
            hold_ends_at,
            overdue_at: None,
            is_counting_down: false,
        });
        let (lane_index, lane) = (claim.lane, &mut self.lanes[claim.lane]);
        if let Some(position) = lane.asking.iter().position(|&asking| asking == index) {
            lane.asking.remove(position);
        }
        lane.changes_of_terms = 0;
        match claim.mode {
            Mode::Exclusive => lane.turn = Some(index),
            Mode::Shared | Mode::Permits(_) => self.vacant.push_back(index),
        }
        self.mark(lane_index);
    }

    /// Lets in whoever the claim has room for, and withdraws it if that is nobody.
    pub(super) fn serve(&mut self, index: usize) {
        let lane = self.claims[index].lane;
        while let Some(spot) = self.next_to_admit(index) {
            let writes = self.options_at(spot).mode == Mode::Exclusive;
            let Phase::Granted(turn) = &mut self.claims[index].phase else { return };
            let fence = if writes { turn.grant * FENCES_PER_GRANT + turn.served } else { 0 };
            let (is_passed_on, ends_at) = (turn.served > 0, turn.ends_at);
            (turn.served, turn.holders) = (turn.served + 1, turn.holders + 1);
            turn.has_writer = writes;
            let validity = turn.validity.clone();
            let is_set = self.tickets[self.spots[spot].ticket].parts.len() > 1;
            self.admit(lane, spot, Admission { claim: index, fence: fence as i64, validity });
            if writes && is_set && is_passed_on {
                self.look_ahead(lane, ends_at);
            }
        }
        let front = self.lanes[lane].queue.first();
        let reader_waits = front.is_some_and(|spot| self.options_at(spot).mode == Mode::Shared);
        let Phase::Granted(turn) = &mut self.claims[index].phase else { return };
        turn.is_new = false;
        if turn.holders == 0 {
            self.lanes[lane].turn.take_if(|turn| *turn == index);
            return self.retire(index);
        }
        self.answer_release(index, None);
        let claim = &self.claims[index];
        if let Phase::Granted(turn) = &claim.phase
            && turn.has_only_readers(claim)
            && (reader_waits || turn.ends_at <= self.now)
        {
            self.downgrade(index);
        }
        self.set_claim_timer(index);
    }

    fn next_to_admit(&self, index: usize) -> Option<usize> {
        let claim = &self.claims[index];
        let Phase::Granted(turn) = &claim.phase else { return None };
        // The front is passed over only by a claim that was kept through a change of terms.
        let reach = if turn.served == 0 && turn.is_new { usize::MAX } else { 1 };
        let mut queue = self.lanes[claim.lane].queue.iter(&self.spots).take(reach);
        queue.find(|&spot| turn.admits(claim, self.options_at(spot), self.now))
    }

    /// Starts the clocks of a hold whose request has all its keys.
    pub(super) fn start_hold(&mut self, index: usize, is_set: bool) {
        let claim = &mut self.claims[index];
        let Phase::Granted(turn) = &mut claim.phase else { return };
        turn.hold_ends_at = self.now + claim.lease.hold_limit();
        turn.overdue_at = Some(self.now + claim.lease.hold_expected());
        if claim.lease.is_fixed() {
            turn.hold_ends_at = turn.hold_ends_at.min(self.now + claim.lease.length());
            turn.is_counting_down = true;
            if is_set {
                // Part of this key's lease went on waiting for the others.
                claim.valid_for = claim.valid_for.min(claim.lease.length() / 2);
                self.send_now(index);
            } else if claim.valid_for >= claim.lease.length() {
                claim.send_at = None;
            }
        }
        self.publish_deadline(index);
        self.set_claim_timer(index);
    }

    /// Ends one hold.
    pub fn vacate(&mut self, index: usize, confirm: Option<Confirm>) {
        let claim = &mut self.claims[index];
        let lane = claim.lane;
        match &mut claim.phase {
            Phase::Granted(turn) => {
                (turn.holders, turn.has_writer) = (turn.holders - 1, false);
                claim.confirm = confirm.or(claim.confirm.take());
                if self.lanes[lane].turn != Some(index) {
                    self.vacant.push_back(index);
                }
                self.mark(lane);
            }
            Phase::Lost { holders: 1 } => {
                claim.confirm = confirm;
                self.retire(index);
            }
            Phase::Lost { holders } => *holders -= 1,
            _ => unreachable!("a claim with holders is granted or lost"),
        }
    }

    /// Makes an exclusive claim shared, and ends its turn.
    pub fn downgrade(&mut self, index: usize) {
        let claim = &mut self.claims[index];
        let Phase::Granted(turn) = &mut claim.phase else { return };
        (turn.has_writer, turn.ends_at, claim.mode) = (false, self.now, Mode::Shared);
        let lane = claim.lane;
        self.lanes[lane].turn.take_if(|turn| *turn == index);
        self.send_now(index);
        self.mark(lane);
    }

    /// Tells the holders of the claim's deadline.
    pub(super) fn publish_deadline(&self, index: usize) {
        let claim = &self.claims[index];
        if let Phase::Granted(turn) = &claim.phase {
            turn.validity.move_to(claim.valid_until.min(turn.hold_ends_at));
        }
    }

    /// Acts on whichever of a granted claim's times has come.
    pub(super) fn watch_holds(&mut self, index: usize) {
        let claim = &mut self.claims[index];
        let Phase::Granted(turn) = &mut claim.phase else { return };
        if !turn.validity.holds_at(self.now) {
            let why = match claim.lease.is_fixed() {
                true => "its fixed lease ran out",
                false if turn.hold_ends_at <= self.now => "it reached the limit on one hold",
                false => "its lease could not be renewed in time",
            };
            return self.lose(index, why);
        }
        if turn.overdue_at.take_if(|at| *at <= self.now).is_some() {
            let Lane { resource, name, .. } = &self.lanes[claim.lane];
            let (name, expected) = (name.clone(), claim.lease.hold_expected());
            self.effects.events.push(Event::LongHold { resource, name, expected });
        }
        let claim = &self.claims[index];
        if let Phase::Granted(turn) = &claim.phase
            && turn.has_only_readers(claim)
            && turn.ends_at <= self.now
        {
            self.downgrade(index);
        }
    }

    /// Tells a granted claim's holders that it no longer protects them. It stays in the store until
    /// they have stopped or it expires.
    pub(super) fn lose(&mut self, index: usize, why: &'static str) {
        let claim = &mut self.claims[index];
        let Phase::Granted(turn) = &claim.phase else { return };
        let (lane_index, lane) = (claim.lane, &mut self.lanes[claim.lane]);
        let holders = turn.holders;
        turn.validity.end();
        self.effects.cut_short.push(turn.validity.clone());
        (claim.phase, claim.send_at) = (Phase::Lost { holders }, None);
        lane.turn.take_if(|turn| *turn == index);
        if holders == 0 {
            self.retire(index);
        } else {
            let (resource, name) = (lane.resource, lane.name.clone());
            self.effects.events.push(Event::Lost { resource, name, why });
        }
        self.mark(lane_index);
    }
}
