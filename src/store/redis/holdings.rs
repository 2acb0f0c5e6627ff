//! The claims that this store has in place.

use std::{num::NonZeroU64, time::Duration};

use hashbrown::HashMap;
use tokio::time::Instant;

use super::batch::Item;
use crate::store::{Action, ClaimId, InstanceId, Op, Reply, StoreError};

const SWEEP_INTERVAL: Duration = Duration::from_secs(5);

#[derive(Default)]
pub(super) struct Holdings {
    /// Each claim's end, and its grant number if it is granted.
    claims: HashMap<ClaimId, (Instant, Option<NonZeroU64>)>,
    /// Only their claims are known. Any instance may end one that bears another id.
    lockers: Vec<InstanceId>,
    swept: Option<Instant>,
}

impl Holdings {
    /// The item for an operation. A hold that outlasts a `closure` is kept through a loss of data.
    pub(super) fn item<'a>(&self, op: &'a Op, closure: Duration, now: Instant) -> Item<'a> {
        let is_long = op.action == Action::Renew && op.lease > closure;
        let known = is_long.then(|| self.claims.get(&op.claim)).flatten();
        let kept = known.filter(|(end, _)| now < *end).and_then(|&(_, grant)| grant);
        Item { kept: kept.map(u64::from), ..Item::new(op) }
    }

    pub(super) fn add_locker(&mut self, instance: InstanceId) {
        self.lockers.push(instance);
    }

    /// There are no `replies` if the outcome of the whole batch is unknown.
    pub(super) fn note(
        &mut self,
        batch: &[Op],
        replies: &[Result<Reply, StoreError>],
        sent: Instant,
    ) {
        let own =
            batch.iter().enumerate().filter(|(_, op)| self.lockers.contains(&op.claim.instance));
        for (index, op) in own {
            match replies.get(index) {
                _ if op.action == Action::Withdraw => self.claims.remove(&op.claim),
                Some(&Ok(Reply::Granted { grant, valid_for })) => {
                    self.claims.insert(op.claim, (sent + valid_for, NonZeroU64::new(grant)))
                }
                // It may be handed its full lease.
                Some(Ok(Reply::Waiting { .. })) => {
                    self.claims.insert(op.claim, (sent + op.lease, None))
                }
                Some(Ok(Reply::Absent | Reply::Mismatch { .. })) => self.claims.remove(&op.claim),
                Some(Err(_)) | None => None,
            };
        }
    }

    /// Whether any claim is left. Now and then, first forgets those that ended with no withdrawal.
    pub(super) fn has_any(&mut self, now: Instant) -> bool {
        if self.swept.is_none_or(|swept| now >= swept + SWEEP_INTERVAL) {
            self.claims.retain(|_, (end, _)| *end > now);
            self.claims.shrink_to(2 * self.claims.len());
            self.swept = Some(now);
        }
        !self.claims.is_empty()
    }
}
