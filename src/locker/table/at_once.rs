//! A key that only one request here wants, on a store that answers without I/O.
//!
//! Nothing can come between a message and its reply, so the claim makes its usual transitions in
//! one go, and the table's books are kept once for all of them.

use fastrand::Rng;
use smol_str::SmolStr;

use super::{
    Access, Table,
    claim::{News, OwnClaim, Role, Surroundings},
    index::ClaimIndex,
};
use crate::{
    locker::{Options, clock::Moment},
    store::{ClaimId, Store},
};

impl Table {
    /// Starts a hold if the key is free. Otherwise the caller makes a [request](Self::request).
    pub fn enter_at_once(
        &mut self,
        name: &SmolStr,
        resource: &'static str,
        options: &Options,
        store: &dyn Store,
    ) -> Option<Access> {
        let is_open = !self.is_closed && self.requests.len() < self.limits.waiters;
        if !is_open || options.strict_order || self.health.is_failing() {
            return None;
        }
        let queue = self.queues.create(name, resource)?;
        let (now, patience, id) = (self.now, self.limits.store_timeout, self.claims.next_id());
        let mut claim = OwnClaim::new(options.mode, options.lease, now);
        // The request that follows a refusal hears the same news.
        let _ = exchange(&mut claim, name, id, store, now, &mut self.random);

        if !claim.admits(options, now) {
            claim.withdraw(patience, now);
            if claim.role() != Role::Gone {
                self.add_claim(queue, claim);
            }
            self.queues.mark(queue);
            return None;
        }
        let (fence, validity) = claim.admit(options.mode);
        claim.finish_admitting(None, patience, now);
        claim.start_hold(false, now);
        let claim = Some(self.add_claim(queue, claim));
        Some(Access { claim, fence, is_borrowed: false, validity })
    }

    /// As [`Self::release`], with no confirmation.
    pub fn release_at_once(&mut self, index: ClaimIndex, store: &dyn Store) {
        let (slot, now, patience) = (&self.claims[index], self.now, self.limits.store_timeout);
        let queue = &self.queues[slot.queue];
        let is_alone = queue.users() == 1 && queue.common().is_none() && slot.confirm.is_none();
        let Some(id) = slot.claim.id().filter(|_| is_alone) else {
            return self.release(index, None);
        };
        let (name, mut random) = (queue.name().clone(), self.random.fork());
        let mut failed = None;
        self.advance_claim(index, |claim| {
            claim.end_hold(patience, now);
            claim.finish_admitting(None, patience, now);
            if !claim.is_withdrawing() {
                return None;
            }
            let news = exchange(claim, &name, id, store, now, &mut random)?;
            if let News::ReleaseFailed { failure, .. } = &news {
                failed = Some(failure.clone());
            }
            Some(news)
        });
        if let Some(failure) = failed {
            self.effects.events.extend(self.health.on_failure(&failure, now));
        }
    }
}

/// Sends a claim's message, and gives it the reply.
fn exchange(
    claim: &mut OwnClaim,
    name: &SmolStr,
    id: ClaimId,
    store: &dyn Store,
    now: Moment,
    random: &mut Rng,
) -> Option<News> {
    let message = claim.send(&Surroundings::DESERTED, || id, now)?;
    claim.on_reply(&message, store.apply_now(&claim.op(&message, name)), now, random)
}
