//! Carries messages between the claims and the store, and acts on what the claims make of them.

use super::{
    Table,
    claim::{Message, News, OwnClaim, Placement, Role, WakeUp},
    index::{ClaimIndex, QueueIndex},
    timers::Owner,
};
use crate::{
    locker::{Error, telemetry::Event},
    store::{ClaimId, Mode, Op, Reply, Signal, StoreError},
};

impl Table {
    /// No more operations than this are ready for the store.
    pub fn outgoing(&self) -> usize {
        self.claims.outbox_len()
    }

    /// Whether all that is ready for the store is one release, which no caller waits for.
    pub fn has_only_a_release_to_send(&self) -> bool {
        self.claims.lone_withdrawal().is_some_and(|slot| slot.confirm.is_none())
    }

    /// The next operation for the store. Its outcome goes to [`Self::on_reply`].
    pub fn next_op(&mut self) -> Option<(Op, Message)> {
        loop {
            let index = self.claims.next_due()?;
            let queue = &self.queues[self.claims[index].queue];
            let around = self.queues.surroundings(self.claims[index].queue, self.store_queues);
            let Some(message) = self.claims.send(index, &around, self.now) else { continue };
            let claim = &self.claims[index].claim;
            let mut op = claim.op(&message, queue.name());
            let polling = claim.asking().filter(|_| around.placement == Placement::Poll);
            op.waited = polling.map(|asking| asking.age(self.now));
            self.schedule_claim(index);
            return Some((op, message));
        }
    }

    pub fn on_reply(&mut self, message: &Message, reply: Result<Reply, StoreError>) {
        let now = self.now;
        self.effects.events.extend(match &reply {
            Ok(_) => self.health.on_answer(message.sent_at, now),
            Err(failure) => self.health.on_failure(failure, now),
        });
        let Some(index) = self.claims.find(message.id) else { return };
        match self.claims[index].claim.role() {
            Role::Asking => {
                // If a refused set left this claim behind, it has been taken over.
                self.confirm_release(index, None);
                self.queues.mark(self.claims[index].queue);
            }
            Role::Lingering if reply.is_ok() => self.retry_strays(),
            _ => {}
        }
        let mut random = self.random.fork();
        self.advance_claim(index, |claim| claim.on_reply(message, reply, now, &mut random));
        self.catch_up();
    }

    pub fn on_signal(&mut self, signal: Signal) {
        match signal {
            Signal::Granted { claim, grant } => {
                self.wake(claim, WakeUp::Granted { grant, valid_for: None });
            }
            Signal::Leased { claim, grant, valid_for } => {
                self.wake(claim, WakeUp::Granted { grant, valid_for: Some(valid_for) });
            }
            Signal::Check(claim) => self.wake(claim, WakeUp::Check),
            Signal::Freed(name) => {
                let asking = self.queues.find(&name).map(|it| self.queues[it].asking().to_vec());
                asking.into_iter().flatten().for_each(|claim| self.check(claim));
            }
            Signal::CheckAll => {
                self.health.take_strays();
                self.claims.all().indices().into_iter().for_each(|claim| self.check(claim));
            }
        }
        self.catch_up();
    }

    fn wake(&mut self, id: ClaimId, wake_up: WakeUp) {
        let now = self.now;
        if let Some(index) = self.claims.find(id) {
            self.change_claim(index, |claim| claim.on_wake_up(wake_up, now));
        }
    }

    fn check(&mut self, index: ClaimIndex) {
        let now = self.now;
        self.change_claim(index, |claim| claim.on_wake_up(WakeUp::Check, now));
    }

    pub(super) fn retry_strays(&mut self) {
        self.health.take_strays().into_iter().for_each(|id| self.wake(id, WakeUp::Check));
    }

    pub(super) fn probe_with_a_stray(&mut self) {
        if let Some(id) = self.health.next_probe(|id| self.claims.find(id).is_some()) {
            self.wake(id, WakeUp::Check);
        }
        self.schedule_probe();
    }

    fn schedule_probe(&mut self) {
        if self.timers.due_at(Owner::Strays).is_none()
            && let Some(pause) = self.health.probe_pause(&mut self.random)
        {
            self.timers.set(Owner::Strays, self.now + pause);
        }
    }

    pub(super) fn add_claim(&mut self, queue: QueueIndex, claim: OwnClaim) -> ClaimIndex {
        let role = claim.role();
        let index = self.claims.insert(claim, queue);
        self.queues.on_new_role(queue, index, Role::Gone, role);
        self.releasing += usize::from(role == Role::Releasing);
        self.schedule_claim(index);
        index
    }

    /// [`Self::advance_claim`], for a transition that has no news.
    pub(super) fn change_claim(&mut self, index: ClaimIndex, change: impl FnOnce(&mut OwnClaim)) {
        self.advance_claim(index, |claim| {
            change(claim);
            None
        });
    }

    /// Makes a transition, and brings everything that follows from the claim's state in line.
    pub(super) fn advance_claim(
        &mut self,
        index: ClaimIndex,
        transition: impl FnOnce(&mut OwnClaim) -> Option<News>,
    ) {
        let old = self.claims[index].claim.role();
        if let Some(news) = transition(&mut self.claims[index].claim) {
            self.spread(index, news);
        }
        let claim = &mut self.claims[index].claim;
        if self.is_closed && claim.role() == Role::Kept {
            claim.forget();
        }
        let new = claim.role();
        if new != old {
            self.on_new_role(index, old, new);
        }
        if new != Role::Gone {
            self.schedule_claim(index);
        }
    }

    fn on_new_role(&mut self, index: ClaimIndex, old: Role, new: Role) {
        let queue = self.claims[index].queue;
        self.queues.on_new_role(queue, index, old, new);
        self.queues.mark(queue);
        self.releasing -= usize::from(old == Role::Releasing);
        match new {
            Role::Releasing => self.releasing += 1,
            Role::Partial if old == Role::Asking => self.vacant.push_back(index),
            Role::Kept => self.confirm_release(index, None),
            Role::Gone => {
                self.confirm_release(index, None);
                self.timers.clear(Owner::Claim(index));
                self.claims.remove(index);
            }
            _ => {}
        }
    }

    fn schedule_claim(&mut self, index: ClaimIndex) {
        self.claims.list_if_due(index);
        if let Some(at) = self.claims[index].claim.next_timer() {
            self.timers.set(Owner::Claim(index), at);
        }
    }

    fn spread(&mut self, index: ClaimIndex, news: News) {
        let (claim, queue) = (&self.claims[index].claim, self.claims[index].queue);
        let (resource, name) = (self.queues[queue].resource(), self.queues[queue].name().clone());
        match news {
            News::Mismatch(held) => {
                let mode = claim.mode();
                let asked = if let Mode::Permits(asked) = mode { asked } else { 0 };
                let mismatch = Error::PermitsMismatch { asked, held };
                self.fail_waiters(queue, |request| request.options.mode == mode, &mismatch);
            }
            News::AskingFailed { failure, .. } if !failure.is_transient() => {
                self.fail_waiters(queue, |_| true, &failure.into());
            }
            // A first failure may only be a connection that had gone stale.
            News::AskingFailed { failure, is_repeated } => {
                if is_repeated && self.queues[queue].waiters.has_tries() {
                    self.fail_waiters(queue, |request| !request.is_patient(), &failure.into());
                }
            }
            News::RenewalFailed => self.effects.events.push(Event::RenewalFailed(resource)),
            News::LongHold => {
                let expected = claim.lease().hold_expected();
                self.effects.events.push(Event::LongHold { resource, name, expected });
            }
            News::Lost { why, validity, had_holders } => {
                self.effects.cut_short.push(validity);
                self.effects.events.extend(had_holders.then_some(Event::Lost {
                    resource,
                    name,
                    why,
                }));
            }
            News::ReleaseFailed { failure, was_held, is_repeated } => {
                if !was_held {
                    self.set_stray_aside(index);
                } else if !is_repeated {
                    self.effects.events.push(Event::ReleaseFailed(resource));
                }
                self.confirm_release(index, Some(failure));
            }
        }
    }

    fn set_stray_aside(&mut self, index: ClaimIndex) {
        let Some(id) = self.claims[index].claim.id() else { return };
        if !self.is_closed && self.health.keep_stray(id, |id| self.claims.find(id).is_some()) {
            self.schedule_probe();
        } else {
            self.claims[index].claim.forget();
        }
    }

    /// Answers whoever waits for this claim's release.
    pub(super) fn confirm_release(&mut self, index: ClaimIndex, failure: Option<StoreError>) {
        if let Some(confirm) = self.claims[index].confirm.take() {
            self.effects.confirmations.push((*confirm, failure));
        }
    }
}
