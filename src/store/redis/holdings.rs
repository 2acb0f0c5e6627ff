//! The claims that this store has in place.

use std::{num::NonZeroU64, time::Duration};

use hashbrown::HashMap;
use tokio::time::Instant;

use super::batch::Item;
use crate::store::{Action, ClaimId, InstanceId, Op, Reply, StoreError};

const SWEEP_INTERVAL: Duration = Duration::from_secs(5);

pub(super) struct Holdings {
    /// Each locker's claims, by serial. Any instance may end a claim that bears another id.
    lockers: Vec<(InstanceId, HashMap<u64, Holding>)>,
    made_at: Instant,
    next_sweep: Instant,
}

struct Holding {
    /// In microseconds from `made_at`, which is half the size of an `Instant`.
    ends: u64,
    grant: Option<NonZeroU64>,
}

impl Default for Holdings {
    fn default() -> Self {
        let now = Instant::now();
        Self { lockers: Vec::new(), made_at: now, next_sweep: now }
    }
}

impl Holdings {
    /// The item for an operation. A hold that outlasts a `closure` is kept through a loss of data.
    pub(super) fn item<'a>(&self, op: &'a Op, closure: Duration, now: Instant) -> Item<'a> {
        let is_long = op.action == Action::Renew && op.lease > closure;
        let known = self.lockers.iter().find(|(locker, _)| is_long && *locker == op.claim.instance);
        let known = known.and_then(|(_, claims)| claims.get(&op.claim.serial));
        let kept = known.filter(|it| self.micros(now) < it.ends).and_then(|it| it.grant);
        Item { kept: kept.map(u64::from), ..Item::new(op) }
    }

    pub(super) fn add_locker(&mut self, instance: InstanceId) {
        self.lockers.push((instance, HashMap::new()));
    }

    /// There are no `replies` if the outcome of the whole batch is unknown.
    pub(super) fn note(
        &mut self,
        batch: &[Op],
        replies: &[Result<Reply, StoreError>],
        sent: Instant,
    ) {
        let sent = self.micros(sent);
        let holding =
            |lasts: Duration, grant| Holding { ends: sent + lasts.as_micros() as u64, grant };
        for (index, op) in batch.iter().enumerate() {
            let ClaimId { instance, serial } = op.claim;
            let Some((_, claims)) = self.lockers.iter_mut().find(|it| it.0 == instance) else {
                continue;
            };
            match replies.get(index) {
                _ if op.action == Action::Withdraw => claims.remove(&serial),
                Some(&Ok(Reply::Granted { grant, valid_for })) => {
                    claims.insert(serial, holding(valid_for, NonZeroU64::new(grant)))
                }
                // It may be handed its full lease.
                Some(Ok(Reply::Waiting { .. })) => claims.insert(serial, holding(op.lease, None)),
                Some(Ok(Reply::Absent | Reply::Mismatch { .. })) => claims.remove(&serial),
                Some(Err(_)) | None => None,
            };
        }
    }

    /// Whether any claim is left. Now and then, first forgets those that ended with no withdrawal.
    pub(super) fn has_any(&mut self, now: Instant) -> bool {
        if now >= self.next_sweep {
            self.next_sweep = now + SWEEP_INTERVAL;
            let now = self.micros(now);
            for (_, claims) in &mut self.lockers {
                claims.retain(|_, holding| holding.ends > now);
                claims.shrink_to(2 * claims.len());
            }
        }
        self.lockers.iter().any(|(_, claims)| !claims.is_empty())
    }

    fn micros(&self, time: Instant) -> u64 {
        (time - self.made_at).as_micros() as u64
    }
}
