//! The claims that may have a node in this process's session, and the room that they take.

use std::collections::HashMap;

use tokio::time::Instant;

use super::writes::{Created, Planned};
use crate::store::{
    ClaimId, Op, StoreError,
    consensus::{Change, withdrawal},
};

/// A session ends in one transaction that lists the paths of all its nodes. If that is over
/// `jute.maxbuffer`, 1 MB by default, the servers cannot read it back, and the ensemble goes down.
const MAX_PATH_BYTES: usize = 800_000;
/// The sequence number, and the length that goes before a path.
const BYTES_BESIDE_STEM: usize = 10 + 4;

#[derive(Default)]
pub(super) struct Claims {
    all: HashMap<(String, ClaimId), Placement>,
    path_bytes: usize,
}

pub(super) struct Placement {
    /// `None` while in doubt.
    pub created: Option<Created>,
    /// When its lease is over.
    ends: Instant,
    path_bytes: usize,
}

impl Claims {
    pub fn is_empty(&self) -> bool {
        self.all.is_empty()
    }

    pub fn get(&self, op: &Op) -> Option<&Placement> {
        self.all.get(&key(op))
    }

    /// Notes a claim's node, or that it is in doubt. Its lease is never shortened.
    pub fn record(&mut self, planned: &Planned, created: Option<Created>, ends: Instant) {
        let claim = self.all.entry(key(planned.step.op)).or_insert_with(|| {
            self.path_bytes += path_bytes(planned);
            Placement { created, ends, path_bytes: path_bytes(planned) }
        });
        (claim.created, claim.ends) = (created, claim.ends.max(ends));
    }

    pub fn doubt(&mut self, planned: &Planned) {
        self.record(planned, None, Instant::now() + planned.step.lease());
    }

    pub fn doubt_all(&mut self) {
        self.all.values_mut().for_each(|claim| claim.created = None);
    }

    pub fn forget(&mut self, op: &Op) {
        self.path_bytes -= self.all.remove(&key(op)).map_or(0, |claim| claim.path_bytes);
    }

    /// Withdrawals for the claims whose lease is over.
    pub fn overdue(&self) -> Vec<Op> {
        let now = Instant::now();
        let overdue = self.all.iter().filter(|(_, claim)| claim.ends <= now);
        overdue.map(|((name, claim), _)| withdrawal(name, *claim)).collect()
    }

    /// Takes the new claims that the session has no room for out of `plan`.
    pub fn decline_excess(&self, plan: &mut Vec<Planned>) -> HashMap<ClaimId, StoreError> {
        let mut total = self.path_bytes;
        let excess = plan.extract_if(.., |planned| {
            let is_new =
                planned.step.change == Change::Place && self.get(planned.step.op).is_none();
            total += if is_new { path_bytes(planned) } else { 0 };
            is_new && total > MAX_PATH_BYTES
        });
        let full = "this instance has all the claims that a ZooKeeper session can: 800 KB of paths";
        excess.map(|planned| (planned.step.op.claim, StoreError::transient(full))).collect()
    }
}

fn key(op: &Op) -> (String, ClaimId) {
    (op.name().to_owned(), op.claim)
}

fn path_bytes(planned: &Planned) -> usize {
    planned.stem.len() + BYTES_BESIDE_STEM
}
