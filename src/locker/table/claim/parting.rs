//! A claim with nobody inside, on its way out of the store.

use std::time::Duration;

use super::{Granted, Message, News, Role};
use crate::{
    locker::{Lease, clock::Moment},
    store::{Action, ClaimId, Reply, StoreError},
};

pub(super) struct Parting {
    id: ClaimId,
    step: Step,
    was_held: bool,
    has_failed: bool,
    /// By then the claim has expired anyway.
    give_up_at: Moment,
    /// The turn that has just ended, until anything is sent or heard.
    unsent: Option<Box<Granted>>,
}

#[derive(Clone, Copy, PartialEq)]
enum Step {
    /// Its placing is in flight. Becomes `Withdrawing`, unless that is refused.
    BehindPlacing,
    /// Has the store keep the key until then. Becomes `Kept`, unless it will expire on time.
    Extending {
        until: Moment,
        first_message: u32,
    },
    /// Becomes `Withdrawing` then, since no renewal can shorten its lease.
    Kept {
        until: Moment,
    },
    Withdrawing,
}

/// What a parting claim does next.
pub(super) enum Next {
    Wait,
    Send,
    BackOff,
    End,
}

impl Parting {
    pub fn withdrawal(id: ClaimId, is_placing: bool, was_held: bool, give_up_at: Moment) -> Self {
        let step = if is_placing { Step::BehindPlacing } else { Step::Withdrawing };
        Self { id, step, was_held, has_failed: false, give_up_at, unsent: None }
    }

    pub fn after_turn(granted: Granted, give_up_at: Moment) -> Self {
        let withdrawal = Self::withdrawal(granted.id(), false, true, give_up_at);
        Self { unsent: Some(Box::new(granted)), ..withdrawal }
    }

    /// Keeps the key for [`Lease::kept_after`], from message number `first_message` on.
    pub fn keeping(id: ClaimId, lease: Lease, first_message: u32, now: Moment) -> Self {
        let step = Step::Extending { until: now + lease.kept_after(), first_message };
        Self { step, ..Self::withdrawal(id, false, true, now + lease.length()) }
    }

    pub fn send(&mut self) -> Option<Action> {
        self.unsent = None;
        self.action()
    }

    pub fn take_unsent(&mut self) -> Option<Box<Granted>> {
        self.unsent.take()
    }

    pub fn on_reply(
        &mut self,
        message: &Message,
        reply: Result<Reply, StoreError>,
    ) -> (Next, Option<News>) {
        self.unsent = None;
        let is_awaited = match self.step {
            Step::BehindPlacing => matches!(message.action, Action::Try | Action::Queue),
            Step::Extending { first_message, .. } => message.number >= first_message,
            Step::Kept { .. } => false,
            Step::Withdrawing => message.action == Action::Withdraw,
        };
        let next = match (self.step, reply) {
            _ if !is_awaited => Next::Wait,
            (_, Ok(Reply::Absent | Reply::Mismatch { .. })) => Next::End,
            (Step::BehindPlacing, _) => {
                self.step = Step::Withdrawing;
                Next::Send
            }
            (Step::Extending { until, .. }, Ok(_)) if until < self.give_up_at => {
                self.step = Step::Kept { until };
                Next::Wait
            }
            (_, Ok(_)) => Next::End,
            // There can be any number of claims that nobody held, so the table paces those.
            (_, Err(failure)) => {
                let next = if self.was_held { Next::BackOff } else { Next::Wait };
                return (next, Some(self.fail(failure)));
            }
        };
        (next, None)
    }

    pub fn on_timer(&mut self, now: Moment) -> (Next, Option<News>) {
        match self.step {
            _ if self.give_up_at <= now => {
                (Next::End, Some(self.fail(StoreError::transient("no answer to a release"))))
            }
            Step::Extending { until, .. } | Step::Kept { until } if until <= now => {
                self.step = Step::Withdrawing;
                (Next::Send, None)
            }
            _ => (Next::Wait, None),
        }
    }

    fn fail(&mut self, failure: StoreError) -> News {
        let is_repeated = std::mem::replace(&mut self.has_failed, true);
        News::ReleaseFailed { failure, was_held: self.was_held, is_repeated }
    }

    pub fn id(&self) -> ClaimId {
        self.id
    }

    /// What it has to say to the store, if anything.
    pub fn action(&self) -> Option<Action> {
        match self.step {
            Step::BehindPlacing | Step::Kept { .. } => None,
            Step::Extending { .. } => Some(Action::Renew),
            Step::Withdrawing => Some(Action::Withdraw),
        }
    }

    /// For how much longer the store is asked to keep it, in whole milliseconds.
    pub fn extension(&self, now: Moment) -> Option<Duration> {
        let Step::Extending { until, .. } = self.step else { return None };
        Some(Duration::from_millis((until - now).as_millis() as u64 + 1))
    }

    pub fn role(&self) -> Role {
        match self.step {
            Step::Kept { .. } => Role::Kept,
            _ if self.has_failed => Role::Lingering,
            _ => Role::Releasing,
        }
    }

    pub fn next_timer(&self) -> Moment {
        match self.step {
            Step::Extending { until, .. } | Step::Kept { until } => until.min(self.give_up_at),
            Step::BehindPlacing | Step::Withdrawing => self.give_up_at,
        }
    }
}
