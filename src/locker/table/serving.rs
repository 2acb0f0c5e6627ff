//! Matches a queue's waiters with its claims.

use smallvec::SmallVec;

use super::{
    Confirm, Table,
    claim::{OwnClaim, Role},
    index::{ClaimIndex, QueueIndex},
    request::Access,
    rota::Membership,
    waiters::{Patience, Waiter},
};
use crate::{locker::Options, store::Mode};

/// A queue asks for no more permits at a time, since each change to it looks at all those claims.
const MAX_ASKING: usize = 256;

impl Table {
    /// Ends one hold, or takes back a key from a request that has not entered.
    pub fn release(&mut self, index: ClaimIndex, confirm: Option<Confirm>) {
        if confirm.is_some() {
            self.confirm_release(index, None);
            self.claims[index].confirm = confirm.map(Box::new);
            self.claims[index].claim.stay_until(self.now);
        }
        if self.claims[index].claim.role() == Role::Partial {
            self.vacant.push_back(index);
        }
        self.queues.mark(self.claims[index].queue);
        let (patience, now) = (self.limits.store_timeout, self.now);
        self.change_claim(index, |claim| claim.end_hold(patience, now));
    }

    /// Makes the writer inside a claim a reader.
    pub fn downgrade(&mut self, index: ClaimIndex) {
        self.change_claim(index, OwnClaim::downgrade);
    }

    /// Does whatever the state of a queue calls for.
    pub(super) fn tend(&mut self, queue: QueueIndex) {
        self.resume_turn(queue);
        if let Some(exclusive) = self.queues[queue].exclusive() {
            self.serve(exclusive);
        }
        if self.queues[queue].waiters.has_tries() {
            self.refuse_hopeless_tries(queue);
        }
        self.adjust_claims(queue);
        let may_be_held_back = self.queues[queue].waiters.has_tries();
        if may_be_held_back && !self.queues.surroundings(queue, self.store_queues).is_quiet() {
            self.queues.watch_withdrawals(queue);
        }
    }

    /// Lets a caller that comes straight back go on with the turn whose release has not left yet.
    ///
    /// The hand-off cost the key a round trip, so holds may begin for as long again. The key is
    /// then no longer idle most of the time, and each other instance waits a round trip more.
    fn resume_turn(&mut self, queue: QueueIndex) {
        let Some(front) = self.queues[queue].waiters.front().map(|it| it.request) else { return };
        let leaving = self.queues[queue].take_leaving();
        let Some(index) = leaving.filter(|&it| self.claims[it].confirm.is_none()) else { return };
        let (asked, now) = (self.requests[front].options, self.now);
        let within = self.health.round_trip();
        self.change_claim(index, |claim| claim.resume(&asked, within, now));
    }

    /// Makes the release of this key final, if one is about to be sent.
    pub fn forbid_resuming(&mut self, name: &str) {
        if let Some(queue) = self.queues.find(name) {
            self.queues[queue].take_leaving();
        }
    }

    /// Lets in whoever the claim has room for, and withdraws it if that is nobody.
    pub(super) fn serve(&mut self, index: ClaimIndex) {
        let (queue, now) = (self.claims[index].queue, self.now);
        while let Some(waiter) = self.next_to_admit(index) {
            let request = &self.requests[waiter.request];
            let (mode, is_set) = (request.options.mode, request.len() > 1);
            let claim = &mut self.claims[index].claim;
            let (fence, validity) = claim.admit(mode);
            if let Some(until) = self.rota.turn_end()
                && request.membership != Membership::None
            {
                claim.stay_until(until);
            }
            let turn = claim.turn().filter(|_| is_set && mode == Mode::Exclusive);
            let holds_to_come = turn.map(|turn| turn.holds_to_come(now));
            self.give_key(
                queue,
                waiter,
                Access { claim: Some(index), fence, is_borrowed: false, validity },
            );
            if let Some(holds_to_come) = holds_to_come {
                self.look_ahead(queue, holds_to_come);
            }
        }
        if self.claims[index].claim.holders() > 0 {
            self.confirm_release(index, None);
        }
        let front = self.queues[queue].waiters.front();
        let next = front.map(|front| self.options_of(front).mode);
        let patience = self.limits.store_timeout;
        self.change_claim(index, |claim| claim.finish_admitting(next, patience, now));
    }

    fn next_to_admit(&self, index: ClaimIndex) -> Option<Waiter> {
        let claim = &self.claims[index].claim;
        let waiters = &self.queues[self.claims[index].queue].waiters;
        let is_admitted = |waiter: &&Waiter| claim.admits(self.options_of(waiter), self.now);
        // The front is passed over only by a claim that was kept through a change of terms.
        let further_back =
            || claim.turn()?.is_unused().then(|| waiters.iter().find(is_admitted))?;
        waiters.front().filter(is_admitted).or_else(further_back).copied()
    }

    fn options_of(&self, waiter: &Waiter) -> &Options {
        &self.requests[waiter.request].options
    }

    fn refuse_hopeless_tries(&mut self, index: QueueIndex) {
        let queue = &self.queues[index];
        let claims = || queue.asking().iter().map(|&claim| &self.claims[claim].claim);
        let sighting_of = |claim: &OwnClaim| claim.asking()?.sighting();
        let is_in_line = |claim: &OwnClaim| claim.asking().is_some_and(|it| it.is_in_line());
        let someone_stays =
            queue.waiters.front().is_some_and(|front| front.patience == Patience::Waits);
        // A queue for permits that moves always has some claim whose answer is still to come.
        let is_taken = queue.exclusive().is_some()
            || someone_stays && claims().any(|it| is_in_line(it) && sighting_of(it).is_some());
        let hopeless: SmallVec<Waiter, 4> = if is_taken {
            queue.waiters.trying().copied().collect()
        } else {
            let Some(oldest) = claims().next() else { return };
            let Some(seen) = sighting_of(oldest) else { return };
            if !claims().all(|claim| sighting_of(claim).is_some()) {
                return;
            }
            // A refused try says nothing about later ones, or about those in another mode.
            if !someone_stays && !self.queues[index].waiters.has_tries_joined_by(seen.joins) {
                return;
            }
            let is_hopeless = |waiter: &&Waiter| {
                someone_stays
                    || waiter.had_joined_by(seen.joins)
                        && (is_in_line(oldest) || self.options_of(waiter).mode == oldest.mode())
                        && (seen.is_certain || waiter.patience != Patience::GivesUp)
            };
            self.queues[index].waiters.trying().filter(is_hopeless).copied().collect()
        };
        hopeless.into_iter().for_each(|waiter| self.refuse_try(index, waiter));
    }

    /// Gives the queue the claims that its front calls for, and no others.
    fn adjust_claims(&mut self, index: QueueIndex) {
        let queue = &self.queues[index];
        let front = queue.waiters.front().filter(|_| queue.exclusive().is_none());
        let Some(&Options { mode, lease, .. }) = front.map(|front| self.options_of(front)) else {
            self.queues[index].reset_changes_of_terms();
            return self.trim_claims(index, 0);
        };
        let wanted = match mode {
            Mode::Permits(permits) => queue.waiters.len().min(permits as usize).min(MAX_ASKING),
            Mode::Exclusive | Mode::Shared => 1,
        };
        let oldest = queue.asking().first().map(|&claim| &self.claims[claim].claim);
        let unfit = oldest.filter(|oldest| (oldest.mode(), oldest.lease()) != (mode, lease));
        match unfit.and_then(OwnClaim::asking).map(|asking| asking.is_in_line()) {
            Some(true) if !self.queues[index].allow_change_of_terms() => {
                return self.prompt_claims(index);
            }
            Some(_) => self.trim_claims(index, 0),
            None => self.trim_claims(index, wanted),
        }
        self.prompt_claims(index);
        for _ in self.queues[index].asking().len()..wanted {
            self.add_claim(index, OwnClaim::new(mode, lease, self.now));
        }
    }

    fn trim_claims(&mut self, queue: QueueIndex, keep: usize) {
        let (patience, now) = (self.limits.store_timeout, self.now);
        while let Some(&newest) = self.queues[queue].asking().get(keep..).and_then(<[_]>::last) {
            self.change_claim(newest, |claim| claim.withdraw(patience, now));
        }
    }

    fn prompt_claims(&mut self, queue: QueueIndex) {
        let around = self.queues.surroundings(queue, self.store_queues);
        for &index in self.queues[queue].asking() {
            if self.claims[index].claim.on_surroundings(&around) {
                self.claims.list_if_due(index);
            }
        }
    }
}
