//! Claims that were placed without the table, as reservations are.

use smol_str::SmolStr;

use super::{Access, Table, claim::OwnClaim, index::ClaimIndex};
use crate::{
    locker::{Lease, clock::Moment},
    store::{ClaimId, Mode, Reply},
};

impl Table {
    /// Starts a hold on a claim that was renewed at `sent_at`, if that assures enough of the lease.
    /// The claim stays in the store when the hold ends.
    pub fn borrow(
        &mut self,
        name: &SmolStr,
        resource: &'static str,
        id: ClaimId,
        lease: Lease,
        sent_at: Moment,
        renewal: Reply,
    ) -> Option<Access> {
        let now = self.now;
        let mut claim = OwnClaim::borrowed(id, lease, sent_at, renewal, now)?;
        let (fence, validity) = claim.admit(Mode::Exclusive);
        claim.start_hold(false, now);
        let claim = Some(self.add_outside_claim(name, resource, claim)?);
        Some(Access { claim, fence, is_borrowed: true, validity })
    }

    /// Withdraws a claim that the store may or may not have.
    pub fn disown(&mut self, name: &SmolStr, resource: &'static str, id: ClaimId, lease: Lease) {
        if !self.is_withdrawing(id) {
            self.add_outside_claim(name, resource, OwnClaim::unwanted(id, lease, self.now));
        }
    }

    /// Such a claim must not be borrowed: a second with its id would get the first one's replies.
    pub fn is_withdrawing(&self, id: ClaimId) -> bool {
        self.claims.find(id).is_some_and(|index| self.claims[index].claim.is_withdrawing())
    }

    /// Whether a withdrawal of this key is unanswered.
    pub fn is_releasing_key(&self, name: &str) -> bool {
        let around = |queue| self.queues.surroundings(queue, self.store_queues);
        self.queues.find(name).is_some_and(|queue| !around(queue).is_quiet())
    }

    fn add_outside_claim(
        &mut self,
        name: &SmolStr,
        resource: &'static str,
        claim: OwnClaim,
    ) -> Option<ClaimIndex> {
        if self.is_finished() {
            return None;
        }
        // A private queue, so that the claim serves no other request.
        let queue = self.queues.attach(name, resource, true);
        let index = self.add_claim(queue, claim);
        self.queues.detach(queue);
        self.queues.mark(queue);
        Some(index)
    }
}
