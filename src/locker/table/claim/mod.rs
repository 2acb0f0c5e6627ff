//! The life of one claim, as a state machine that knows nothing of the rest of the table.
//!
//! # Why no two holds overlap
//!
//! 1. Holds exist only in [`Phase::Granted`], which only [`OwnClaim::begin_turn`] makes. It is given
//!    a [`Term`] for which the store keeps the grant, with at least half a lease to come.
//! 2. A term counts from when we *sent* a message that the store answered, so it ends before the
//!    store's lease does. A wake-up has no such message: [`Asking::term_of`] finds an earlier one.
//! 3. Holders read the term's end against the clock themselves, through [`Validity`]. Only a reply
//!    about the same grant moves it, and a lapse is final.
//! 4. The claim is withdrawn only when its last holder has left, also after a loss. It can
//!    [resume](OwnClaim::resume), again with half a lease to come, only while nothing has been sent
//!    or heard since.
//! 5. A withdrawal waits for the reply to the placing, so that it cannot overtake it, and a claim
//!    that is placed anew gets a new id, so that nothing late can be taken for news of it.

mod asking;
mod granted;
mod parting;
#[cfg(test)]
mod tests;

use std::{mem, sync::Arc, time::Duration};

use fastrand::Rng;
use smol_str::SmolStr;

pub(super) use self::asking::{Placement, Sighting, Surroundings, WakeUp};
use self::{
    asking::{Asking, Heard},
    granted::{Ending, Granted, Loss, Source},
    parting::{Next, Parting},
};
use super::{
    pace::{self, Due, SHORTEST_PAUSE},
    term::Term,
    turn::{Length, Turn},
};
use crate::{
    locker::{Lease, Options, clock::Moment, validity::Validity},
    store::{Action, ClaimId, Mode, Op, Reply, StoreError},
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
    /// Becomes `Gone` when the store has acknowledged that, or the lease has run out anyway. Until
    /// it is sent, it may become `Granted` again.
    Parting(Parting),
    Gone,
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
        why: Loss,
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
            claim.begin_turn(grant, term, Source::Outside, Length::Uncontested, now);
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
        let again = |term: &Term| Due::At(term.third_after(now).max(now + SHORTEST_PAUSE));
        self.due = Due::Never;
        let (id, action, sighting) = match &mut self.phase {
            Phase::Asking(asking) => {
                self.due = asking.term().map_or(Due::Never, again);
                asking.send(around, new_id, now)?
            }
            Phase::Granted(granted) => {
                self.due = again(granted.term());
                (granted.id(), Action::Renew, Sighting::CERTAIN)
            }
            Phase::Parting(parting) => (parting.id(), parting.send()?, Sighting::CERTAIN),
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
                    Heard::Grant { grant, term, length } => {
                        self.begin_turn(grant, term, Source::Reply, length, now)
                    }
                    Heard::EarlyWakeUp(wake_up) => self.on_wake_up(wake_up, now),
                    Heard::Mismatch(permits) => return Some(News::Mismatch(permits)),
                }
                None
            }
            Phase::Granted(granted) => {
                match granted.on_reply(message, reply, self.mode, &self.lease, now) {
                    Ok(true) if self.due != Due::Now => {
                        self.due = granted.next_renewal(&self.lease);
                    }
                    Ok(_) => {}
                    Err(loss) => return self.lose(loss, now),
                }
                None
            }
            Phase::Lost { .. } | Phase::Parting(_) | Phase::Gone => None,
        }
    }

    pub fn on_wake_up(&mut self, wake_up: WakeUp, now: Moment) {
        match &mut self.phase {
            Phase::Asking(asking) => match asking.term_of(wake_up, self.lease, now) {
                Some((grant, term)) => {
                    self.begin_turn(grant, term, Source::WakeUp, Length::Contested, now);
                }
                None if asking.doubt(wake_up, self.sent) => self.due = Due::Now,
                None => {}
            },
            _ if wake_up != WakeUp::Check => {}
            Phase::Granted(_) => self.due = Due::Now,
            Phase::Parting(parting) if parting.role() == Role::Lingering => self.due = Due::Now,
            Phase::Parting(parting) => _ = parting.take_unsent(),
            Phase::Lost { .. } | Phase::Gone => {}
        }
    }

    /// Sends what had to wait for the queue's withdrawals, or repeats a question that one of them
    /// may have spoilt. Returns whether it has made a message due.
    pub fn on_surroundings(&mut self, around: &Surroundings) -> bool {
        let Phase::Asking(asking) = &mut self.phase else { return false };
        let has_reason = asking.has_reason_to_ask(around, self.sent);
        if has_reason {
            self.due = Due::Now;
        }
        has_reason
    }

    /// Acts on whichever of the claim's times has come.
    pub fn on_timer(&mut self, now: Moment, random: &mut Rng) -> Option<News> {
        if matches!(self.due, Due::At(at) if at <= now) {
            self.due = Due::Now;
        }
        match &mut self.phase {
            Phase::Granted(granted) => {
                if let Err(loss) = granted.check(&self.lease, now) {
                    return self.lose(loss, now);
                }
                let is_overdue = granted.take_overdue(now);
                self.finish_admitting(None, Duration::ZERO, now);
                is_overdue.then_some(News::LongHold)
            }
            Phase::Parting(parting) => {
                let (next, news) = parting.on_timer(now);
                self.go_on_parting(next, now, random);
                news
            }
            Phase::Asking(_) | Phase::Lost { .. } | Phase::Gone => None,
        }
    }

    fn begin_turn(&mut self, grant: u64, term: Term, source: Source, length: Length, now: Moment) {
        let Phase::Asking(asking) = &self.phase else { unreachable!("a claim is granted once") };
        debug_assert!(term.is_half_to_come(now));
        let (id, lease) = (asking.id().expect("the store has answered"), &self.lease);
        let is_for_one = self.mode == Mode::Shared || lease.is_fixed() || lease.keeps_after();
        let turn = Turn::new(grant, if is_for_one { Length::OneEntry } else { length }, now);
        let granted = Granted::new(id, term, turn, source, self.sent + 1, now + lease.hold_limit());
        self.due = granted.next_renewal(lease);
        self.phase = Phase::Granted(granted);
    }

    /// Takes in a request that the claim [admits](Self::admits), and returns its fence.
    pub fn admit(&mut self, asked: Mode) -> (i64, Arc<Validity>) {
        let Phase::Granted(granted) = &mut self.phase else { unreachable!("it admits nobody") };
        (granted.turn.enter(asked), granted.validity().clone())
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
            let id = granted.id();
            let is_beyond_doubt = self.due != Due::Now && self.failures == 0;
            let is_contested = granted.turn.is_contested() && self.mode == Mode::Exclusive;
            let may_resume = is_beyond_doubt && is_contested && next.is_none();
            match granted.ending() {
                Ending::Withdraw if may_resume => self.withdraw_for_now(patience, now),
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
        self.due = granted.start_hold(&self.lease, is_set, now).unwrap_or(self.due);
    }

    /// Counts out one admitted request.
    pub fn end_hold(&mut self, patience: Duration, now: Moment) {
        match &mut self.phase {
            Phase::Granted(granted) => granted.end_hold(),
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
    pub fn lose(&mut self, why: Loss, now: Moment) -> Option<News> {
        let Phase::Granted(granted) = &self.phase else { return None };
        let (validity, holders) = (granted.validity().clone(), granted.turn.holders());
        validity.end();
        self.phase = Phase::Lost { id: granted.id(), holders, ending: granted.ending() };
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

    /// As [`Self::withdraw`], but the turn is kept for [`Self::resume`].
    fn withdraw_for_now(&mut self, patience: Duration, now: Moment) {
        let Phase::Granted(granted) = mem::replace(&mut self.phase, Phase::Gone) else {
            unreachable!("only a turn can be resumed")
        };
        self.part(Parting::after_turn(granted, now + self.lease.length().max(patience)));
    }

    /// Takes back a withdrawal that has not been sent, if the turn is younger than `within` and
    /// would admit this request. Otherwise the withdrawal is final.
    pub fn resume(&mut self, asked: &Options, within: Duration, now: Moment) {
        if let Phase::Parting(parting) = &mut self.phase
            && let Some(mut granted) = parting.take_unsent()
            && granted.turn.resume(within, now)
            && self.would_admit(&granted, asked, now)
        {
            self.due = granted.next_renewal(&self.lease);
            self.phase = Phase::Granted(*granted);
        }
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

    /// What the store gets for a message that has just been [made](Self::send).
    pub fn op(&self, message: &Message, name: &SmolStr) -> Op {
        let extension = match &self.phase {
            Phase::Parting(parting) => parting.extension(message.sent_at),
            _ => None,
        };
        let lease = extension.unwrap_or(self.lease.length());
        Op::named(message.action, name.clone(), message.id, self.mode, lease)
    }

    pub fn is_withdrawing(&self) -> bool {
        matches!(&self.phase, Phase::Parting(parting) if parting.action() == Some(Action::Withdraw))
    }

    /// What the store knows the claim by, if it may know it.
    pub fn id(&self) -> Option<ClaimId> {
        match &self.phase {
            Phase::Asking(asking) => asking.id(),
            Phase::Granted(granted) => Some(granted.id()),
            Phase::Lost { id, .. } => Some(*id),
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
        matches!(&self.phase, Phase::Granted(granted) if granted.is_assured(now))
    }

    pub fn admits(&self, asked: &Options, now: Moment) -> bool {
        matches!(&self.phase, Phase::Granted(granted) if self.would_admit(granted, asked, now))
    }

    fn would_admit(&self, granted: &Granted, asked: &Options, now: Moment) -> bool {
        granted.turn.has_room(self.mode, asked.mode, now)
            && asked.lease == self.lease
            && granted.is_assured(now)
    }

    pub fn is_due(&self) -> bool {
        self.due == Due::Now
    }

    /// When [`Self::on_timer`] is next needed.
    pub fn next_timer(&self) -> Option<Moment> {
        let of_phase = match &self.phase {
            Phase::Granted(granted) => Moment::earlier(
                Some(granted.next_timer()),
                self.readers_share_at().or(granted.turn.idles_until()),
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
