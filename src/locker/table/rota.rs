//! Instances whose sets are tangled take turns with all of them.
//!
//! When many sets overlap in many ways, each needs keys from other instances, and every short hold
//! costs several round trips. So such sets are parked until their instance has the rota, an ordinary
//! lock. While it does, it keeps the keys that they used, and serves set after set from those.
//!
//! The rota only says who goes first. Sets take their keys as ever, none is parked for long, and
//! an instance that gains nothing from the rota does without it.

use std::{
    task::{Poll, Waker},
    time::Duration,
};

use smol_str::{SmolStr, format_smolstr};

use super::{
    Table,
    index::{ClaimIndex, RequestIndex},
    timers::Owner,
    turn::{LONG_TURN, SHORT_TURN},
    waiters::Arrival,
};
use crate::locker::{Lease, Options, Wait, clock::Moment};

/// With fewer requests than this, the rota is not worth asking for.
const CROWD: usize = 8;
const LONGEST_PARKING: Duration = Duration::from_millis(500);
/// The length of a turn, of which two or three go on gathering the keys.
const ROUND_TRIPS: u32 = 12;
/// A turn is poor if fewer sets than this got through it.
const GOOD_TURN: usize = 16;
const MAX_POOR_TURNS: u8 = 8;
const REST: Duration = Duration::from_secs(2);

pub(super) struct Rota {
    name: SmolStr,
    state: State,
    /// The sets that are parked, or that joined this turn. Some may have ended since.
    members: Vec<(RequestIndex, Arrival)>,
    poor_turns: u8,
}

#[derive(Clone, Copy)]
enum State {
    Off { until: Moment },
    Asking(RequestIndex),
    On { claim: ClaimIndex, until: Moment },
}

/// How a request stands to the rota.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Membership {
    None,
    Parked,
    Asking,
}

impl Rota {
    pub fn new(prefix: &str) -> Self {
        let (name, state) =
            (format_smolstr!("{prefix}tower-lock:rota"), State::Off { until: Moment::START });
        Self { name, state, members: Vec::new(), poor_turns: 0 }
    }

    pub fn is_asking(&self) -> bool {
        matches!(self.state, State::Asking(_))
    }

    /// When this instance's turn ends, if it is on.
    pub fn turn_end(&self) -> Option<Moment> {
        if let State::On { until, .. } = self.state { Some(until) } else { None }
    }
}

impl Table {
    /// Makes a new request a member if its keys are tangled. Returns whether it is parked.
    pub(super) fn join_rota(&mut self, index: RequestIndex) -> bool {
        let request = &self.requests[index];
        let demands = || request.keys().map(|(queue, _)| self.queues.demand(queue));
        let may_join = demands().filter(|&demand| demand > 1).count() > 1
            && request.deadline >= self.now + 4 * LONGEST_PARKING
            && !(request.is_nested || request.options.strict_order);
        if !may_join {
            return false;
        }
        if let State::Off { until } = self.rota.state {
            // Sets of the same keys pass them on together anyway.
            let differ = demands().min() != demands().max();
            let is_remote = !self.health.round_trip().is_zero();
            if !(differ && is_remote && until <= self.now && self.requests.len() >= CROWD) {
                return false;
            }
            self.ask_for_rota();
        }
        let is_parked = self.rota.turn_end().is_none();
        let request = &mut self.requests[index];
        request.membership = if is_parked { Membership::Parked } else { Membership::Asking };
        self.rota.members.push((index, request.arrival));
        is_parked
    }

    fn ask_for_rota(&mut self) {
        let (wait, lease) = (Wait::up_to(LONGEST_PARKING), Lease::renewing(2 * LONGEST_PARKING));
        let (name, options) =
            (self.rota.name.clone(), Options { wait, lease, ..Options::default() });
        let request = self.request([(&name, "rota")].into_iter(), options, false);
        self.rota.state = State::Asking(request);
    }

    /// Acts on the outcome of asking for the rota. Returns whether there was one.
    pub(super) fn collect_rota(&mut self) -> bool {
        let State::Asking(request) = self.rota.state else { return false };
        let Poll::Ready(outcome) = self.collect(request, Waker::noop()) else { return false };
        let until =
            self.now + (ROUND_TRIPS * self.health.round_trip()).clamp(SHORT_TURN, LONG_TURN);
        self.rota.state = match outcome.ok().and_then(|accesses| accesses[0].claim) {
            Some(claim) => State::On { claim, until },
            None => State::Off { until: self.now + REST },
        };
        let mut members = self.take_members();
        members.iter().for_each(|&(index, _)| self.unpark(index));
        if self.rota.turn_end().is_some() {
            self.timers.set(Owner::Rota, until);
            self.rota.members.append(&mut members);
        }
        true
    }

    pub(super) fn end_rota_turn(&mut self) {
        let State::On { claim, .. } = self.rota.state else { return };
        self.release(claim, None);
        // So that the claim is withdrawn, and not passed on to this instance's next turn.
        self.catch_up();
        self.forbid_resuming(&self.rota.name.clone());
        let (joined, mut members) = (self.rota.members.len(), self.take_members());
        let is_poor = joined - members.len() < GOOD_TURN;
        self.rota.poor_turns = if is_poor { self.rota.poor_turns + 1 } else { 0 };
        self.rota.state = State::Off { until: self.now };
        if self.rota.poor_turns == MAX_POOR_TURNS {
            (self.rota.state, self.rota.poor_turns) = (State::Off { until: self.now + REST }, 0);
            return;
        }
        members.retain(|&(index, _)| {
            let request = &self.requests[index];
            self.now < request.arrived_at + LONGEST_PARKING && !request.has_every_key()
        });
        for &(index, _) in &members {
            self.give_back_from(index, 0);
            self.requests[index].membership = Membership::Parked;
        }
        if !members.is_empty() {
            self.rota.members = members;
            self.ask_for_rota();
        }
    }

    pub(super) fn unpark(&mut self, index: RequestIndex) {
        if self.requests[index].membership == Membership::Parked {
            self.requests[index].membership = Membership::Asking;
            self.ask_for_missing_keys(index);
        }
    }

    /// Those that still wait.
    fn take_members(&mut self) -> Vec<(RequestIndex, Arrival)> {
        let mut members = std::mem::take(&mut self.rota.members);
        members.retain(|&(index, arrival)| {
            self.requests.get(index).is_some_and(|it| it.arrival == arrival && it.is_patient())
        });
        members
    }
}
