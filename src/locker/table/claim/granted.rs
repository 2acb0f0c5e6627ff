//! A claim that has its key: until when it protects its holders, and when it is renewed.

use std::sync::Arc;

use super::Message;
use crate::{
    locker::{
        Lease,
        clock::Moment,
        table::{pace::Due, term::Term, turn::Turn},
        validity::Validity,
    },
    store::{ClaimId, Mode, Reply},
};

/// `validity` never ends later than `term` or `hold_ends_at`.
pub(super) struct Granted {
    pub turn: Turn,
    id: ClaimId,
    term: Term,
    validity: Arc<Validity>,
    /// Messages before this one may be answered as if the claim still waited.
    first_message: u32,
    /// Whether the term began well before the grant did.
    is_from_wake_up: bool,
    /// Once a fixed lease has begun, it needs only one whole term that starts no earlier than this.
    to_cover_from: Option<Moment>,
    /// When the latest hold reaches its limit.
    hold_ends_at: Moment,
    /// When the latest hold becomes a long one.
    overdue_at: Option<Moment>,
    ending: Ending,
}

/// How a claim learnt of its grant.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Source {
    Reply,
    WakeUp,
    Outside,
}

/// What becomes of a granted claim after its last hold.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Ending {
    Withdraw,
    /// For [`Lease::kept_after`], unless it was lost.
    Keep,
    /// It is not this locker's to withdraw.
    LeaveAlone,
}

/// Why a claim no longer protects its holders.
pub(super) type Loss = &'static str;

impl Granted {
    pub fn new(
        id: ClaimId,
        term: Term,
        turn: Turn,
        source: Source,
        first_message: u32,
        hold_ends_at: Moment,
    ) -> Self {
        Self {
            turn,
            id,
            term,
            validity: Arc::new(Validity::until(term.end().min(hold_ends_at))),
            first_message,
            is_from_wake_up: source == Source::WakeUp,
            to_cover_from: None,
            hold_ends_at,
            overdue_at: None,
            ending: if source == Source::Outside { Ending::LeaveAlone } else { Ending::Withdraw },
        }
    }

    /// Returns when to renew, if that has changed.
    pub fn start_hold(&mut self, lease: &Lease, is_set: bool, now: Moment) -> Option<Due> {
        self.hold_ends_at = now + lease.hold_limit();
        self.overdue_at = Some(now + lease.hold_expected());
        if lease.keeps_after() {
            self.ending = Ending::Keep;
        }
        let due = lease.is_fixed().then(|| {
            self.hold_ends_at = self.hold_ends_at.min(now + lease.length());
            // A fixed lease counts from entry, so what went on waiting has to be made up for.
            let is_worn = is_set || self.is_from_wake_up || self.to_cover_from.is_some();
            self.to_cover_from = Some(if is_worn { now } else { self.term.start() });
            if is_worn { Due::Now } else { self.next_renewal(lease) }
        });
        self.publish();
        due
    }

    pub fn end_hold(&mut self) {
        self.turn.leave();
        self.overdue_at = self.overdue_at.filter(|_| self.turn.holders() > 0);
    }

    /// Returns whether the reply was a renewal.
    pub fn on_reply(
        &mut self,
        message: &Message,
        reply: Reply,
        mode: Mode,
        lease: &Lease,
        now: Moment,
    ) -> Result<bool, Loss> {
        self.check(lease, now)?;
        match reply {
            Reply::Granted { grant, valid_for }
                if grant == self.turn.grant() || mode != Mode::Exclusive =>
            {
                let term = Term::new(message.sent_at, valid_for.min(lease.length()));
                self.term = self.term.or_later(term);
                self.publish();
                Ok(true)
            }
            Reply::Waiting { .. } if message.number < self.first_message => Ok(false),
            _ => Err("the store no longer has its claim"),
        }
    }

    /// Whether the latest hold has just become a long one.
    pub fn take_overdue(&mut self, now: Moment) -> bool {
        self.overdue_at.take_if(|at| *at <= now).is_some()
    }

    /// Tells the holders until when they are protected.
    fn publish(&self) {
        self.validity.move_to(self.protects_until());
    }

    fn protects_until(&self) -> Moment {
        self.term.end().min(self.hold_ends_at)
    }

    /// Fails if the claim has lapsed.
    pub fn check(&self, lease: &Lease, now: Moment) -> Result<(), Loss> {
        match self.validity.holds_at(now) {
            true => Ok(()),
            false if lease.is_fixed() => Err("its fixed lease ran out"),
            false if self.hold_ends_at <= now => Err("it reached the limit on one hold"),
            false => Err("its lease could not be renewed in time"),
        }
    }

    /// Whether a hold may begin: half of the term is still to come.
    pub fn is_assured(&self, now: Moment) -> bool {
        self.term.is_half_to_come(now) && self.validity.holds_at(now)
    }

    pub fn next_renewal(&self, lease: &Lease) -> Due {
        let term = &self.term;
        match self.to_cover_from {
            Some(from) if term.start() >= from && term.length() >= lease.length() => Due::Never,
            _ => Due::At(term.third_after(term.start())),
        }
    }

    /// When it lapses, or its hold becomes a long one.
    pub fn next_timer(&self) -> Moment {
        self.overdue_at.map_or(self.protects_until(), |at| at.min(self.protects_until()))
    }

    pub fn id(&self) -> ClaimId {
        self.id
    }

    pub fn term(&self) -> &Term {
        &self.term
    }

    pub fn validity(&self) -> &Arc<Validity> {
        &self.validity
    }

    pub fn ending(&self) -> Ending {
        self.ending
    }
}
