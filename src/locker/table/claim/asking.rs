//! A claim before its grant: where it stands in the store, and what it has found out about the key.

use std::time::Duration;

use fastrand::Rng;

use super::Message;
use crate::{
    locker::{
        Lease,
        clock::Moment,
        table::{
            pace::{self, Due},
            term::Term,
            turn::Length,
        },
    },
    store::{Action, ClaimId, Reply, StoreError},
};

/// A store that found the key taken, and then leaves a question open for this long, is in trouble.
const SILENCE: Duration = Duration::from_millis(500);

pub(in crate::locker::table) struct Asking {
    since: Moment,
    place: Place,
    finding: Finding,
    unanswered_since: Option<Moment>,
    has_waited: bool,
}

enum Place {
    /// The store does not have it.
    None,
    /// A try that lets earlier withdrawals finish first, so as not to be refused because of them.
    HeldBack { until_withdrawals: u32, joins: u64 },
    /// The store turned down this way of placing it.
    Refused(Action),
    /// A message that would place it is in flight, and a wake-up may overtake the reply.
    Requested { id: ClaimId, is_repeat: bool, wake_up: Option<WakeUp> },
    /// That message failed, so the store may or may not have it.
    Unknown { id: ClaimId },
    InLine {
        id: ClaimId,
        term: Term,
        /// It has never expired. Otherwise a late copy of its placing may have put it back, and a
        /// wake-up could be for its former life.
        is_unbroken: bool,
        /// Answers to messages before this one are older than the last wake-up.
        first_current: u32,
    },
}

enum Finding {
    Nothing,
    Taken(Sighting),
    Failure(StoreError),
}

/// Evidence that someone else has the key.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(in crate::locker::table) struct Sighting {
    /// It says nothing about waiters that joined the queue after this many had.
    pub joins: u64,
    /// The holder cannot have been a claim of ours that was on its way out.
    pub is_certain: bool,
}

/// A store's word that a waiting claim may have moved up.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(in crate::locker::table) enum WakeUp {
    /// With the lease that it got with the grant, if any.
    Granted {
        grant: u64,
        valid_for: Option<Duration>,
    },
    Check,
}

/// How the queue wants its claim placed.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(in crate::locker::table) enum Placement {
    Queue,
    /// A try whose refusal costs little, because the request then queues.
    Probe,
    /// A try that is repeated, on a store with no line.
    Poll,
    /// A try whose refusal is the request's.
    LastTry,
}

/// What a claim needs to know of its queue.
#[derive(Clone, Copy, Debug)]
pub(in crate::locker::table) struct Surroundings {
    pub placement: Placement,
    /// The next answer may refuse a request, so it has to be certain.
    pub front_gives_up: bool,
    /// How many waiters have ever joined.
    pub joins: u64,
    /// Of all this instance's queues for the key.
    pub withdrawals_begun: u32,
    pub withdrawals_answered: u32,
}

/// What a reply holds that changes more than the claim's place.
pub(super) enum Heard {
    Grant { grant: u64, term: Term, length: Length },
    EarlyWakeUp(WakeUp),
    Mismatch(u32),
}

impl Sighting {
    pub const CERTAIN: Self = Self { joins: u64::MAX, is_certain: true };
}

impl Surroundings {
    /// A queue that nobody has joined or left.
    pub const DESERTED: Self = Self {
        placement: Placement::LastTry,
        front_gives_up: false,
        joins: 0,
        withdrawals_begun: 0,
        withdrawals_answered: 0,
    };

    pub fn is_quiet(&self) -> bool {
        self.withdrawals_begun == self.withdrawals_answered
    }

    fn has_answered(&self, withdrawals: u32) -> bool {
        self.withdrawals_answered.wrapping_sub(withdrawals).cast_signed() >= 0
    }
}

impl Asking {
    pub(super) fn new(now: Moment) -> Self {
        Self {
            since: now,
            place: Place::None,
            finding: Finding::Nothing,
            unanswered_since: Some(now),
            has_waited: false,
        }
    }

    /// For a claim that someone else has placed.
    pub(super) fn about(id: ClaimId, now: Moment) -> Self {
        Self { place: Place::Unknown { id }, ..Self::new(now) }
    }

    pub(super) fn send(
        &mut self,
        around: &Surroundings,
        new_id: impl FnOnce() -> ClaimId,
        now: Moment,
    ) -> Option<(ClaimId, Action, Sighting)> {
        self.unanswered_since.get_or_insert(now);
        let mut sighting = Sighting { joins: around.joins, is_certain: around.is_quiet() };
        let must_be_certain = matches!(around.placement, Placement::Poll | Placement::LastTry);
        let (id, is_repeat) = match self.place {
            Place::InLine { id, .. } => return Some((id, Action::Renew, Sighting::CERTAIN)),
            Place::Requested { .. } => return None,
            Place::Unknown { id } => (id, true),
            _ if !must_be_certain || around.is_quiet() => (new_id(), false),
            Place::HeldBack { until_withdrawals, joins } => {
                if !around.has_answered(until_withdrawals) {
                    return None;
                }
                sighting = Sighting { joins, is_certain: true };
                (new_id(), false)
            }
            Place::None | Place::Refused(_) => {
                let until_withdrawals = around.withdrawals_begun;
                self.place = Place::HeldBack { until_withdrawals, joins: around.joins };
                return None;
            }
        };
        self.place = Place::Requested { id, is_repeat, wake_up: None };
        let action = if around.placement == Placement::Queue { Action::Queue } else { Action::Try };
        Some((id, action, sighting))
    }

    /// Returns when to ask next.
    pub(super) fn on_reply(
        &mut self,
        message: &Message,
        reply: Reply,
        lease: Lease,
        now: Moment,
        random: &mut Rng,
    ) -> (Due, Option<Heard>) {
        let term_of =
            |valid_for: Duration| Term::new(message.sent_at, valid_for.min(lease.length()));
        let (wake_up, is_outdated) = match self.place {
            Place::Requested { wake_up, .. } => (wake_up, false),
            Place::InLine { first_current, .. } => (None, message.number < first_current),
            _ => (None, false),
        };
        let age = now - self.since;
        self.unanswered_since = None;
        self.has_waited |= !matches!(reply, Reply::Granted { .. });
        match reply {
            Reply::Granted { grant, valid_for } => {
                let term = term_of(valid_for);
                if term.is_half_to_come(now) {
                    let length = match message.sighting.is_certain {
                        _ if self.has_waited => Length::Contested,
                        true => Length::Uncontested,
                        false => Length::Alone,
                    };
                    return (Due::Never, Some(Heard::Grant { grant, term, length }));
                }
                let id = message.id;
                self.place = Place::InLine { id, term, is_unbroken: false, first_current: 0 };
                self.finding =
                    Finding::Failure(StoreError::transient("it answers slower than the lease"));
                (Due::Now, None)
            }
            Reply::Waiting { valid_for, will_wake } => {
                self.stand_in_line(message.id, term_of(valid_for), now);
                if is_outdated {
                    return (Due::Now, None);
                }
                self.finding = Finding::Taken(Sighting { joins: u64::MAX, ..message.sighting });
                let mut at = message.sent_at + pace::refresh_pause(valid_for, random);
                if !will_wake {
                    at = at.min(now + pace::poll_pause(age, random));
                }
                (Due::At(at), wake_up.map(Heard::EarlyWakeUp))
            }
            // A claim that was dropped from the line has learnt nothing about the key.
            Reply::Absent if message.action == Action::Renew => {
                (self.place, self.finding) = (Place::None, Finding::Nothing);
                (Due::Now, None)
            }
            Reply::Absent => {
                self.place = Place::Refused(message.action);
                self.finding = Finding::Taken(message.sighting);
                let pause = pace::poll_pause(age, random);
                (if wake_up.is_some() { Due::Now } else { Due::At(now + pause) }, None)
            }
            Reply::Mismatch { permits } => {
                (self.place, self.finding) = (Place::None, Finding::Nothing);
                (Due::Now, Some(Heard::Mismatch(permits)))
            }
        }
    }

    fn stand_in_line(&mut self, id: ClaimId, new: Term, now: Moment) {
        self.place = match self.place {
            Place::InLine { term, is_unbroken, first_current, .. } => Place::InLine {
                id,
                term: term.or_later(new),
                is_unbroken: is_unbroken && now < term.end(),
                first_current,
            },
            ref placing => {
                let is_first = matches!(placing, Place::Requested { is_repeat: false, .. });
                let is_unbroken = is_first && now < new.end();
                Place::InLine { id, term: new, is_unbroken, first_current: 0 }
            }
        };
    }

    pub(super) fn on_failure(&mut self, failure: StoreError) {
        if let Place::Requested { id, .. } = self.place {
            self.place = Place::Unknown { id };
        }
        self.finding = Finding::Failure(failure);
    }

    /// The grant and its term, if a hold may begin on this wake-up alone.
    ///
    /// The claim still waited when the store answered the message that began its last term, so the
    /// grant is later than that message.
    pub(super) fn term_of(
        &self,
        wake_up: WakeUp,
        lease: Lease,
        now: Moment,
    ) -> Option<(u64, Term)> {
        let WakeUp::Granted { grant, valid_for } = wake_up else { return None };
        let Place::InLine { term, is_unbroken: true, .. } = self.place else { return None };
        let given = valid_for.map(|valid_for| valid_for.min(lease.length()));
        let term = given.map_or(term, |given| Term::new(term.start(), given)).of(lease.length());
        term.is_half_to_come(now).then_some((grant, term))
    }

    /// Notes a wake-up that has to be confirmed. Returns whether to ask now.
    pub(super) fn doubt(&mut self, new: WakeUp, messages_sent: u32) -> bool {
        match &mut self.place {
            Place::Requested { wake_up, .. } => {
                *wake_up = Some(new);
                return false;
            }
            Place::InLine { first_current, .. } => *first_current = messages_sent + 1,
            _ => {}
        }
        if let Finding::Taken(_) = self.finding {
            self.finding = Finding::Nothing;
        }
        true
    }

    /// Whether the queue has changed so that the claim should not sit out its pause.
    pub(super) fn has_reason_to_ask(&mut self, around: &Surroundings, messages_sent: u32) -> bool {
        match (&self.place, &self.finding) {
            (&Place::HeldBack { until_withdrawals, .. }, _) => {
                around.placement == Placement::Queue || around.has_answered(until_withdrawals)
            }
            // A refusal is a reason to pause only if the same question would follow.
            (&Place::Refused(Action::Try), _) if around.placement == Placement::Queue => true,
            (Place::Refused(_), Finding::Taken(seen)) => {
                (around.front_gives_up || around.placement == Placement::Probe)
                    && (seen.joins < around.joins || around.front_gives_up && !seen.is_certain)
            }
            (Place::InLine { .. }, Finding::Taken(Sighting { is_certain: false, .. })) => {
                around.front_gives_up
                    && around.is_quiet()
                    && self.doubt(WakeUp::Check, messages_sent)
            }
            _ => false,
        }
    }

    pub(super) fn id(&self) -> Option<ClaimId> {
        match self.place {
            Place::None | Place::HeldBack { .. } | Place::Refused(_) => None,
            Place::Requested { id, .. } | Place::Unknown { id } | Place::InLine { id, .. } => {
                Some(id)
            }
        }
    }

    pub(super) fn term(&self) -> Option<&Term> {
        if let Place::InLine { term, .. } = &self.place { Some(term) } else { None }
    }

    pub(super) fn is_being_placed(&self) -> bool {
        matches!(self.place, Place::Requested { .. })
    }

    pub fn is_in_line(&self) -> bool {
        self.term().is_some()
    }

    pub fn age(&self, now: Moment) -> Duration {
        now - self.since
    }

    /// The last answer, if it was that someone else has the key.
    pub fn sighting(&self) -> Option<Sighting> {
        if let Finding::Taken(sighting) = self.finding { Some(sighting) } else { None }
    }

    /// What keeps the claim waiting, if it is the store. A first answer may take up to `patience`.
    pub fn trouble(&self, patience: Duration, now: Moment) -> Option<StoreError> {
        let patience = match &self.finding {
            Finding::Failure(failure) => return Some(failure.clone()),
            Finding::Taken(_) => SILENCE,
            Finding::Nothing => patience,
        };
        let silence = now - self.unanswered_since?;
        (silence >= patience).then(|| StoreError::transient(format!("no answer for {silence:.1?}")))
    }
}
