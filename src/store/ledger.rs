//! The line of claims on one key, as a pure state machine.
//!
//! Claims stand in the order in which they were placed, and the granted ones are always a prefix.
//! Every call first drops what has expired and grants what the claim rule then allows.

use std::{
    collections::{HashMap, VecDeque},
    time::Duration,
};

use super::{
    Action, ClaimId, Holder, HolderReport, Inspection, InstanceId, KeyReport, Mode, Op, Reply,
    Signal,
};

/// Claims this near the front are found by looking, so that a short line needs no index.
const UNINDEXED: usize = 8;

/// The grant number that follows `last` when the store's clock reads `now` microseconds.
///
/// Following the clock keeps fences rising after a store has lost `last`.
pub fn next_grant(last: u64, now: u64) -> u64 {
    now.max(last + 1)
}

/// One claim in a [`Ledger`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Claim {
    /// Whose it is.
    pub id: ClaimId,
    /// How it holds the key, or will.
    pub mode: Mode,
    /// When it ends, in microseconds on the store's clock.
    pub expires: u64,
    /// Its grant number, or `None` while it waits.
    pub grant: Option<u64>,
}

/// The claims on one key, for a store that can read, change and write them in one step.
///
/// Each call takes the store's clock in microseconds and the last grant number, which it advances
/// by [`next_grant`]. Afterwards, [`take_signals`](Self::take_signals) says whom to wake.
#[derive(Clone, Debug, Default)]
pub struct Ledger {
    line: VecDeque<(u64, Claim)>,
    places: HashMap<ClaimId, u64>,
    next_place: u64,
    granted: usize,
    /// No claim expires before this.
    next_expiry: u64,
    signals: Vec<(ClaimId, Signal)>,
}

impl Ledger {
    /// Applies an operation.
    pub fn apply(&mut self, op: &Op, now: u64, last_grant: &mut u64) -> Reply {
        if op.action == Action::Withdraw {
            if let Some(index) = self.find(op.claim) {
                self.remove(index);
            }
            self.settle(now, last_grant);
            return Reply::Absent;
        }
        self.settle(now, last_grant);
        match self.find(op.claim) {
            Some(index) => self.renew(index, op, now, last_grant),
            None if op.action == Action::Renew => Reply::Absent,
            None => self.place(op, now, last_grant),
        }
    }

    /// Removes the granted claims, and returns how many there were.
    pub fn force_release(&mut self, now: u64, last_grant: &mut u64) -> usize {
        self.expire(now);
        let released = self.granted;
        for _ in 0..released {
            let id = self.remove(0);
            self.signals.push((id, Signal::Check(id)));
        }
        self.settle(now, last_grant);
        released
    }

    /// Reports the claims that are live at `now`.
    pub fn inspect(&self, now: u64) -> Inspection {
        self.describe("", now, |_| None).into()
    }

    /// As [`inspect`](Self::inspect), with the owners that `owner_of` knows. A holder's age comes
    /// from its grant number, which follows the store's clock.
    pub fn describe(
        &self,
        name: &str,
        now: u64,
        owner_of: impl Fn(InstanceId) -> Option<String>,
    ) -> KeyReport {
        let mut report = KeyReport::new(name, Inspection::default());
        for Claim { id, mode, expires, grant } in self.claims().filter(|it| it.expires > now) {
            let lease_left = Some(Duration::from_micros(expires - now));
            match grant {
                Some(grant) => report.holders.push(HolderReport {
                    holder: Holder { instance: Some(id.instance), mode, lease_left },
                    owner: owner_of(id.instance),
                    held_for: Some(Duration::from_micros(now.saturating_sub(grant))),
                }),
                None => report.waiting += 1,
            }
        }
        report
    }

    /// The claims, in order. Collecting them gives the ledger back.
    pub fn claims(&self) -> impl Iterator<Item = Claim> {
        self.line.iter().map(|&(_, claim)| claim)
    }

    /// Whether the key is idle, so that the ledger can be thrown away.
    pub fn is_empty(&self) -> bool {
        self.line.is_empty()
    }

    /// The signals that earlier calls gave rise to, each with the claim whose instance gets it.
    pub fn take_signals(&mut self) -> impl Iterator<Item = (ClaimId, Signal)> {
        self.signals.drain(..)
    }

    fn place(&mut self, op: &Op, now: u64, last_grant: &mut u64) -> Reply {
        if let Some(mismatch) = op.mode.mismatch(self.held_mode()) {
            return mismatch;
        }
        let granted =
            self.granted == self.line.len() && op.mode.may_join(self.held_mode(), self.granted);
        if !granted && op.action == Action::Try {
            return Reply::Absent;
        }
        if granted {
            *last_grant = next_grant(*last_grant, now);
        }
        let grant = granted.then_some(*last_grant);
        let mut claim = Claim { id: op.claim, mode: op.mode, expires: now, grant };
        let reply = claim.extend(op, now);
        self.push(claim);
        reply
    }

    fn renew(&mut self, index: usize, op: &Op, now: u64, last_grant: &mut u64) -> Reply {
        let (_, claim) = &mut self.line[index];
        let reply = claim.extend(op, now);
        if claim.grant.is_some() && claim.mode.downgrades_to(op.mode) {
            claim.mode = Mode::Shared;
            self.settle(now, last_grant);
        }
        reply
    }

    fn settle(&mut self, now: u64, last_grant: &mut u64) {
        self.expire(now);
        let held = self.held_mode();
        while let Some((_, claim)) = self.line.get_mut(self.granted)
            && claim.mode.may_join(held, self.granted)
        {
            *last_grant = next_grant(*last_grant, now);
            claim.grant = Some(*last_grant);
            self.granted += 1;
            self.signals.push((claim.id, Signal::Granted { claim: claim.id, grant: *last_grant }));
        }
    }

    fn expire(&mut self, now: u64) {
        if now >= self.next_expiry && !self.is_empty() {
            let signals = std::mem::take(&mut self.signals);
            let live = self.claims().filter(|claim| claim.expires > now).collect();
            *self = Self { signals, ..live };
        }
    }

    fn held_mode(&self) -> Mode {
        self.line.front().map(|(_, claim)| claim.mode).unwrap_or_default()
    }

    fn find(&self, id: ClaimId) -> Option<usize> {
        self.claims().take(UNINDEXED).position(|claim| claim.id == id).or_else(|| {
            self.line.binary_search_by_key(self.places.get(&id)?, |&(place, _)| place).ok()
        })
    }

    fn push(&mut self, claim: Claim) {
        if self.line.len() >= UNINDEXED {
            self.places.insert(claim.id, self.next_place);
        }
        self.next_expiry =
            if self.is_empty() { claim.expires } else { self.next_expiry.min(claim.expires) };
        self.granted += usize::from(claim.grant.is_some());
        self.line.push_back((self.next_place, claim));
        self.next_place += 1;
    }

    fn remove(&mut self, index: usize) -> ClaimId {
        let (_, claim) = self.line.remove(index).expect("the index was just found");
        self.granted -= usize::from(claim.grant.is_some());
        if !self.places.is_empty() {
            self.places.remove(&claim.id);
        }
        claim.id
    }
}

impl FromIterator<Claim> for Ledger {
    fn from_iter<I: IntoIterator<Item = Claim>>(claims: I) -> Self {
        let mut ledger = Self::default();
        claims.into_iter().for_each(|claim| ledger.push(claim));
        ledger
    }
}

impl Claim {
    fn extend(&mut self, op: &Op, now: u64) -> Reply {
        let valid_for = if self.grant.is_some() { op.lease } else { op.waiting_lease() };
        self.expires = self.expires.max(now + valid_for.as_micros() as u64);
        match self.grant {
            Some(grant) => Reply::Granted { grant, valid_for },
            None => Reply::Waiting { valid_for, will_wake: true },
        }
    }
}
