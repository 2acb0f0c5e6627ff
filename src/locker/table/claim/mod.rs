//! The life of one claim, as a state machine that knows nothing of the rest of the table.
//!
//! # Why no two holds overlap
//!
//! 1. Holds exist only in [`Phase::Granted`], and [`OwnClaim::begin_turn`] is the one way in. It is
//!    given a [`Term`] for which the store keeps the grant, with at least half a lease to come.
//! 2. A term counts from when we *sent* a message that the store answered, so it ends before the
//!    store's lease does. A wake-up has no such message: [`Asking::term_of`] finds an earlier one.
//! 3. Holders read the term's end against the clock themselves, through [`Validity`]. Only a reply
//!    about the same grant moves it, and a lapse is final.
//! 4. The claim is withdrawn only when its last holder has left, also after a loss.
//! 5. A withdrawal waits for the reply to the placing, so that it cannot overtake it, and a claim
//!    that is placed anew gets a new id, so that nothing late can be taken for news of it.

mod asking;
mod parting;
#[cfg(test)]
mod tests;

use std::{sync::Arc, time::Duration};

use fastrand::Rng;

pub(super) use self::asking::{Placement, Sighting, Surroundings, WakeUp};
use self::{
    asking::{Asking, Heard},
    parting::{Next, Parting},
};
use super::{
    pace::{self, Due, SHORTEST_PAUSE},
    term::Term,
    turn::{Length, Turn},
};
use crate::{
    locker::{Lease, Options, clock::Moment, validity::Validity},
    store::{Action, ClaimId, Mode, Reply, StoreError},
};

/// This instance's place on a key in the store.
pub(super) struct OwnClaim {
    mode: Mode,
    lease: Lease,
    phase: Phase,
    due: Due,
    /// How many messages were sent, which numbers them.
    sent: u32,
    /// How many of them failed in a row.
    failures: u8,
}

enum Phase {
    /// Becomes `Granted`, `Parting`, or `Gone` if the store never heard of it.
    Asking(Asking),
    /// Becomes `Parting` after its last hold, or `Lost`.
    Granted(Granted),
    /// No longer renewed. Becomes `Parting` once its holders have stopped.
    Lost {
        id: ClaimId,
        holders: u32,
        ending: Ending,
    },
    /// Becomes `Gone` when the store has acknowledged that, or the lease has run out anyway.
    Parting(Parting),
    Gone,
}

struct Granted {
    id: ClaimId,
    term: Term,
    validity: Arc<Validity>,
    turn: Turn,
    /// Messages before this one may be answered as if the claim still waited.
    first_message: u32,
    renewal: Renewal,
    /// When the latest hold reaches its limit.
    hold_ends_at: Moment,
    /// When the latest hold becomes a long one.
    overdue_at: Option<Moment>,
    ending: Ending,
}

#[derive(Clone, Copy, PartialEq)]
enum Renewal {
    /// Goes on. `from_wake_up` says that the term began well before the grant did.
    Regular { from_wake_up: bool },
    /// A fixed lease has begun, and needs one whole term that starts no earlier than this.
    UntilCoveredFrom(Moment),
}

/// What becomes of a granted claim after its last hold.
#[derive(Clone, Copy, PartialEq)]
enum Ending {
    Withdraw,
    /// For [`Lease::kept_after`], unless it was lost.
    Keep,
    /// It is not this locker's to withdraw.
    LeaveAlone,
}

/// How a claim learnt of its grant.
#[derive(Clone, Copy, PartialEq)]
enum Source {
    Reply,
    WakeUp,
    Outside,
}

/// What a claim is to the rest of the table.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Role {
    Asking,
    /// Granted and exclusive, so that its queue needs no other.
    Exclusive,
    /// Granted as a reader or a permit.
    Partial,
    Lost,
    /// Its withdrawal has not been answered once.
    Releasing,
    /// Its withdrawal has failed.
    Lingering,
    /// The store keeps it for a while, with nobody inside.
    Kept,
    Gone,
}

/// One message to the store, as it has to be remembered until its reply.
#[derive(Clone, Copy, Debug)]
pub(in crate::locker) struct Message {
    pub(super) id: ClaimId,
    pub(super) action: Action,
    pub(super) sent_at: Moment,
    number: u32,
    /// What it shows if the key turns out to be taken.
    sighting: Sighting,
}

/// What others have to be told after a transition.
#[derive(Debug)]
pub(super) enum News {
    /// The key is held as a semaphore of this other size.
    Mismatch(u32),
    AskingFailed {
        failure: StoreError,
        is_repeated: bool,
    },
    RenewalFailed,
    LongHold,
    Lost {
        why: &'static str,
        validity: Arc<Validity>,
        had_holders: bool,
    },
    ReleaseFailed {
        failure: StoreError,
        was_held: bool,
        is_repeated: bool,
    },
}

/// Transitions.
impl OwnClaim {
    pub fn new(mode: Mode, lease: Lease, now: Moment) -> Self {
        let phase = Phase::Asking(Asking::new(now));
        Self { mode, lease, phase, due: Due::Now, sent: 0, failures: 0 }
    }

    /// A claim from outside, if its renewal at `sent_at` assures enough for a hold.
    pub fn borrowed(
        id: ClaimId,
        lease: Lease,
        sent_at: Moment,
        renewal: Reply,
        now: Moment,
    ) -> Option<Self> {
        let Reply::Granted { grant, valid_for } = renewal else { return None };
        let term = Term::new(sent_at, valid_for.min(lease.length()));
        term.is_half_to_come(now).then(|| {
            let mut claim = Self::with_id(id, lease, now);
            claim.begin_turn(grant, term, Source::Outside, now);
            claim
        })
    }

    /// A claim from outside that is to be withdrawn.
    pub fn unwanted(id: ClaimId, lease: Lease, now: Moment) -> Self {
        let mut claim = Self::with_id(id, lease, now);
        claim.withdraw(Duration::ZERO, now);
        claim
    }

    fn with_id(id: ClaimId, lease: Lease, now: Moment) -> Self {
        Self {
            phase: Phase::Asking(Asking::about(id, now)),
            ..Self::new(Mode::Exclusive, lease, now)
        }
    }

    /// Makes the message that is due, unless it turns out to have to wait.
    pub fn send(
        &mut self,
        around: &Surroundings,
        new_id: impl FnOnce() -> ClaimId,
        now: Moment,
    ) -> Option<Message> {
        // A renewal is repeated in any case, since this one may never be answered.
        let again = |term: &Term| Due::At(now + (term.length() / 3).max(SHORTEST_PAUSE));
        self.due = Due::Never;
        let (id, action, sighting) = match &mut self.phase {
            Phase::Asking(asking) => {
                self.due = asking.term().map_or(Due::Never, again);
                asking.send(around, new_id, now)?
            }
            Phase::Granted(granted) => {
                self.due = again(&granted.term);
                (granted.id, Action::Renew, Sighting::CERTAIN)
            }
            Phase::Parting(parting) => (parting.id(), parting.action()?, Sighting::CERTAIN),
            Phase::Lost { .. } | Phase::Gone => return None,
        };
        self.sent += 1;
        Some(Message { id, action, sent_at: now, number: self.sent, sighting })
    }

    pub fn on_reply(
        &mut self,
        message: &Message,
        reply: Result<Reply, StoreError>,
        now: Moment,
        random: &mut Rng,
    ) -> Option<News> {
        if let Phase::Parting(parting) = &mut self.phase {
            let (next, news) = parting.on_reply(message, reply);
            self.go_on_parting(next, now, random);
            return news;
        }
        let reply = match reply {
            Ok(reply) => reply,
            Err(failure) => return self.on_failure(failure, now, random),
        };
        self.failures = 0;
        match &mut self.phase {
            Phase::Asking(asking) => {
                let (due, heard) = asking.on_reply(message, reply, self.lease, now, random);
                self.due = due;
                match heard? {
                    Heard::Grant { grant, term } => {
                        self.begin_turn(grant, term, Source::Reply, now)
                    }
                    Heard::EarlyWakeUp(wake_up) => self.on_wake_up(wake_up, now),
                    Heard::Mismatch(permits) => return Some(News::Mismatch(permits)),
                }
                None
            }
            Phase::Granted(_) => self.on_renewal(message, reply, now),
            Phase::Lost { .. } | Phase::Parting(_) | Phase::Gone => None,
        }
    }

    pub fn on_wake_up(&mut self, wake_up: WakeUp, now: Moment) {
        match &mut self.phase {
            Phase::Asking(asking) => match asking.term_of(wake_up, self.lease, now) {
                Some((grant, term)) => self.begin_turn(grant, term, Source::WakeUp, now),
                None if asking.doubt(wake_up, self.sent) => self.due = Due::Now,
                None => {}
            },
            _ if wake_up != WakeUp::Check => {}
            Phase::Granted(_) => self.due = Due::Now,
            Phase::Parting(parting) if parting.role() == Role::Lingering => self.due = Due::Now,
            Phase::Lost { .. } | Phase::Parting(_) | Phase::Gone => {}
        }
    }

    /// Sends what had to wait for the queue's withdrawals, or repeats a question that one of them
    /// may have spoilt.
    pub fn on_surroundings(&mut self, around: &Surroundings) {
        if let Phase::Asking(asking) = &mut self.phase
            && asking.has_reason_to_ask(around, self.sent)
        {
            self.due = Due::Now;
        }
    }

    /// Acts on whichever of the claim's times has come.
    pub fn on_timer(&mut self, now: Moment, random: &mut Rng) -> Option<News> {
        if matches!(self.due, Due::At(at) if at <= now) {
            self.due = Due::Now;
        }
        match &mut self.phase {
            Phase::Granted(granted) if granted.validity.holds_at(now) => {
                let is_overdue = granted.overdue_at.take_if(|at| *at <= now).is_some();
                if self.readers_share_at().is_some_and(|at| at <= now) {
                    self.downgrade();
                } else if self.holders() == 0 {
                    self.finish_admitting(None, Duration::ZERO, now);
                }
                is_overdue.then_some(News::LongHold)
            }
            Phase::Granted(_) => self.lapse(now),
            Phase::Parting(parting) => {
                let (next, news) = parting.on_timer(now);
                self.go_on_parting(next, now, random);
                news
            }
            Phase::Asking(_) | Phase::Lost { .. } | Phase::Gone => None,
        }
    }

    /// The one way into [`Phase::Granted`].
    fn begin_turn(&mut self, grant: u64, term: Term, source: Source, now: Moment) {
        let Phase::Asking(asking) = &self.phase else { unreachable!("a claim is granted once") };
        debug_assert!(term.is_half_to_come(now));
        let length = match asking.has_waited() {
            _ if self.mode == Mode::Shared || self.lease.is_fixed() => Length::OneEntry,
            _ if !self.lease.kept_after().is_zero() => Length::OneEntry,
            true => Length::Contested,
            false => Length::Uncontested,
        };
        let hold_ends_at = now + self.lease.hold_limit();
        let granted = Granted {
            id: asking.id().expect("the store has answered"),
            term,
            validity: Arc::new(Validity::until(term.end().min(hold_ends_at))),
            turn: Turn::new(grant, length, now),
            first_message: self.sent + 1,
            renewal: Renewal::Regular { from_wake_up: source == Source::WakeUp },
            hold_ends_at,
            overdue_at: None,
            ending: if source == Source::Outside { Ending::LeaveAlone } else { Ending::Withdraw },
        };
        self.due = granted.next_renewal(self.lease);
        self.phase = Phase::Granted(granted);
    }

    /// Takes in a request that the claim [admits](Self::admits), and returns its fence.
    pub fn admit(&mut self, asked: Mode) -> (i64, Arc<Validity>) {
        let Phase::Granted(granted) = &mut self.phase else { unreachable!("it admits nobody") };
        (granted.turn.enter(asked), granted.validity.clone())
    }

    /// Keeps an exclusive claim until then, even with nobody inside.
    pub fn stay_until(&mut self, until: Moment) {
        if let (Phase::Granted(granted), Mode::Exclusive) = (&mut self.phase, self.mode) {
            granted.turn.stay_until(until);
        }
    }

    /// Says that everyone who can be admitted now has been, and in which mode the next one asks.
    /// With nobody inside, the claim leaves.
    pub fn finish_admitting(&mut self, next: Option<Mode>, patience: Duration, now: Moment) {
        let Phase::Granted(granted) = &mut self.phase else { return };
        granted.turn.finish_opening();
        if next.is_none() && granted.turn.idles_until().is_some_and(|until| now < until) {
            return;
        }
        if granted.turn.holders() == 0 {
            let id = granted.id;
            match granted.ending {
                Ending::Withdraw => self.withdraw(patience, now),
                Ending::Keep => self.part(Parting::keeping(id, self.lease, self.sent + 1, now)),
                Ending::LeaveAlone => self.forget(),
            }
        } else if self.readers_share_at().is_some_and(|at| next == Some(Mode::Shared) || at <= now)
        {
            self.downgrade();
        }
    }

    /// Starts the clocks of an admitted request that has all its keys.
    pub fn start_hold(&mut self, is_set: bool, now: Moment) {
        let Phase::Granted(granted) = &mut self.phase else { unreachable!("it is assured") };
        granted.hold_ends_at = now + self.lease.hold_limit();
        granted.overdue_at = Some(now + self.lease.hold_expected());
        if !self.lease.kept_after().is_zero() {
            granted.ending = Ending::Keep;
        }
        if self.lease.is_fixed() {
            granted.hold_ends_at = granted.hold_ends_at.min(now + self.lease.length());
            // A fixed lease counts from entry, so what went on waiting has to be made up for.
            let is_worn = is_set || granted.renewal != Renewal::Regular { from_wake_up: false };
            let from = if is_worn { now } else { granted.term.start() };
            granted.renewal = Renewal::UntilCoveredFrom(from);
            self.due = if is_worn { Due::Now } else { granted.next_renewal(self.lease) };
        }
        granted.publish();
    }

    /// Counts out one admitted request.
    pub fn end_hold(&mut self, patience: Duration, now: Moment) {
        match &mut self.phase {
            Phase::Granted(granted) => {
                granted.turn.leave();
                granted.overdue_at = granted.overdue_at.filter(|_| granted.turn.holders() > 0);
            }
            Phase::Lost { holders: holders @ 2.., .. } => *holders -= 1,
            Phase::Lost { holders, ending, .. } => {
                *holders = 0;
                match ending {
                    Ending::Withdraw | Ending::Keep => self.withdraw(patience, now),
                    Ending::LeaveAlone => self.forget(),
                }
            }
            _ => unreachable!("a claim with holders is granted or lost"),
        }
    }

    /// Makes an exclusive claim shared, and ends its turn.
    pub fn downgrade(&mut self) {
        if let Phase::Granted(granted) = &mut self.phase {
            granted.turn.downgrade();
            (self.mode, self.due) = (Mode::Shared, Due::Now);
        }
    }

    /// Tells the holders that the claim no longer protects them. It stays in the store until they
    /// have stopped or it expires.
    pub fn lose(&mut self, why: &'static str, now: Moment) -> Option<News> {
        let Phase::Granted(granted) = &self.phase else { return None };
        let (validity, holders) = (granted.validity.clone(), granted.turn.holders());
        validity.end();
        self.phase = Phase::Lost { id: granted.id, holders, ending: granted.ending };
        self.due = Due::Never;
        if holders == 0 {
            self.withdraw(Duration::ZERO, now);
        }
        Some(News::Lost { why, validity, had_holders: holders > 0 })
    }

    /// Takes a claim with no holders out of the store, trying for a lease and at least `patience`.
    pub fn withdraw(&mut self, patience: Duration, now: Moment) {
        let Some(id) = self.id() else { return self.forget() };
        let is_placing = self.asking().is_some_and(Asking::is_being_placed);
        let (was_held, give_up_at) =
            (self.turn().is_some(), now + self.lease.length().max(patience));
        self.part(Parting::withdrawal(id, is_placing, was_held, give_up_at));
    }

    fn part(&mut self, parting: Parting) {
        debug_assert_eq!(self.holders(), 0);
        self.due = if parting.action().is_some() { Due::Now } else { Due::Never };
        (self.phase, self.failures) = (Phase::Parting(parting), 0);
    }

    /// Leaves a claim with no holders to expire, if the store has it.
    pub fn forget(&mut self) {
        debug_assert_eq!(self.holders(), 0);
        (self.phase, self.due) = (Phase::Gone, Due::Never);
    }

    fn on_renewal(&mut self, message: &Message, reply: Reply, now: Moment) -> Option<News> {
        let Phase::Granted(granted) = &mut self.phase else { return None };
        match reply {
            _ if !granted.validity.holds_at(now) => self.lapse(now),
            Reply::Granted { grant, valid_for }
                if grant == granted.turn.grant() || self.mode != Mode::Exclusive =>
            {
                let term = Term::new(message.sent_at, valid_for.min(self.lease.length()));
                granted.term = granted.term.or_later(term);
                granted.publish();
                if self.due != Due::Now {
                    self.due = granted.next_renewal(self.lease);
                }
                None
            }
            Reply::Waiting { .. } if message.number < granted.first_message => None,
            _ => self.lose("the store no longer has its claim", now),
        }
    }

    fn lapse(&mut self, now: Moment) -> Option<News> {
        let why = match &self.phase {
            _ if self.lease.is_fixed() => "its fixed lease ran out",
            Phase::Granted(it) if it.hold_ends_at <= now => "it reached the limit on one hold",
            _ => "its lease could not be renewed in time",
        };
        self.lose(why, now)
    }

    fn on_failure(&mut self, failure: StoreError, now: Moment, random: &mut Rng) -> Option<News> {
        let news = match &mut self.phase {
            Phase::Asking(asking) => {
                asking.on_failure(failure.clone());
                News::AskingFailed { failure, is_repeated: self.failures > 0 }
            }
            Phase::Granted(_) => News::RenewalFailed,
            Phase::Lost { .. } | Phase::Parting(_) | Phase::Gone => return None,
        };
        self.back_off(now, random);
        Some(news)
    }

    fn go_on_parting(&mut self, next: Next, now: Moment, random: &mut Rng) {
        match next {
            Next::Wait => {}
            Next::Send => self.due = Due::Now,
            Next::BackOff => self.back_off(now, random),
            Next::End => self.forget(),
        }
    }

    fn back_off(&mut self, now: Moment, random: &mut Rng) {
        self.failures = self.failures.saturating_add(1);
        let pause = pace::backoff(self.failures, random).min(self.lease.length() / 10);
        self.due = Due::At(now + pause);
    }
}

/// Questions.
impl OwnClaim {
    pub fn mode(&self) -> Mode {
        self.mode
    }

    pub fn lease(&self) -> Lease {
        self.lease
    }

    /// The lease that the next message asks for.
    pub fn lease_to_ask(&self, now: Moment) -> Duration {
        let extension = if let Phase::Parting(it) = &self.phase { it.extension(now) } else { None };
        extension.unwrap_or(self.lease.length())
    }

    pub fn is_withdrawing(&self) -> bool {
        matches!(&self.phase, Phase::Parting(parting) if parting.action() == Some(Action::Withdraw))
    }

    /// What the store knows the claim by, if it may know it.
    pub fn id(&self) -> Option<ClaimId> {
        match &self.phase {
            Phase::Asking(asking) => asking.id(),
            Phase::Granted(Granted { id, .. }) | Phase::Lost { id, .. } => Some(*id),
            Phase::Parting(parting) => Some(parting.id()),
            Phase::Gone => None,
        }
    }

    pub fn role(&self) -> Role {
        match &self.phase {
            Phase::Asking(_) => Role::Asking,
            Phase::Granted(_) if self.mode == Mode::Exclusive => Role::Exclusive,
            Phase::Granted(_) => Role::Partial,
            Phase::Lost { .. } => Role::Lost,
            Phase::Parting(parting) => parting.role(),
            Phase::Gone => Role::Gone,
        }
    }

    pub fn asking(&self) -> Option<&Asking> {
        if let Phase::Asking(asking) = &self.phase { Some(asking) } else { None }
    }

    pub fn turn(&self) -> Option<&Turn> {
        if let Phase::Granted(granted) = &self.phase { Some(&granted.turn) } else { None }
    }

    pub fn holders(&self) -> u32 {
        match &self.phase {
            Phase::Granted(granted) => granted.turn.holders(),
            Phase::Lost { holders, .. } => *holders,
            Phase::Asking(_) | Phase::Parting(_) | Phase::Gone => 0,
        }
    }

    /// Whether a hold may begin: the claim is granted, and half of its term is still to come.
    pub fn is_assured(&self, now: Moment) -> bool {
        matches!(&self.phase, Phase::Granted(Granted { term, validity, .. })
            if term.is_half_to_come(now) && validity.holds_at(now))
    }

    pub fn admits(&self, asked: &Options, now: Moment) -> bool {
        self.turn().is_some_and(|turn| turn.has_room(self.mode, asked.mode, now))
            && asked.lease == self.lease
            && self.is_assured(now)
    }

    pub fn is_due(&self) -> bool {
        self.due == Due::Now
    }

    /// When [`Self::on_timer`] is next needed.
    pub fn next_timer(&self) -> Option<Moment> {
        let of_phase = match &self.phase {
            Phase::Granted(granted) => Moment::earlier(
                Some(granted.term.end().min(granted.hold_ends_at)),
                Moment::earlier(
                    granted.overdue_at,
                    self.readers_share_at().or(granted.turn.idles_until()),
                ),
            ),
            Phase::Parting(parting) => Some(parting.next_timer()),
            Phase::Asking(_) | Phase::Lost { .. } | Phase::Gone => None,
        };
        Moment::earlier(of_phase, if let Due::At(at) = self.due { Some(at) } else { None })
    }

    fn readers_share_at(&self) -> Option<Moment> {
        self.turn().filter(|_| self.mode == Mode::Exclusive)?.readers_share_at()
    }
}

impl Granted {
    /// Tells the holders until when they are protected.
    fn publish(&self) {
        self.validity.move_to(self.term.end().min(self.hold_ends_at));
    }

    fn next_renewal(&self, lease: Lease) -> Due {
        let term = &self.term;
        match self.renewal {
            Renewal::UntilCoveredFrom(from)
                if term.start() >= from && term.length() >= lease.length() =>
            {
                Due::Never
            }
            _ => Due::At(term.start() + term.length() / 3),
        }
    }
}
