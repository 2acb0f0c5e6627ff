//! What the store remembers of the claims that it has placed.
//!
//! No single node knows a claim's grant number or slot, so they are kept here. On the nodes each
//! attempt at a claim goes by an id of its own: the withdrawal of a failed attempt can then arrive
//! at any time, and undoes no later one.

use std::time::Duration;

use hashbrown::HashMap;
use tokio::time::Instant;

use super::ballot::Step;
use crate::store::{Action, ClaimId, Mode, Op};

/// How long a claim is remembered past its lease, for messages that were slow to reach a node.
const MARGIN: Duration = Duration::from_secs(10);

pub(super) struct Claims {
    known: HashMap<ClaimId, Placement>,
    attempts: u64,
}

struct Placement {
    attempt: ClaimId,
    mode: Mode,
    slot: u32,
    grant: Option<u64>,
    is_leaving: bool,
    forget_at: Instant,
}

impl Claims {
    pub(super) fn new() -> Self {
        Self { known: HashMap::new(), attempts: 0 }
    }

    /// The step that carries out `op`, or `None` if there is no such claim.
    pub(super) fn step_for(&mut self, op: &Op, now: Instant) -> Option<Step> {
        let claim = match op.action {
            Action::Withdraw | Action::Renew => self.known.get_mut(&op.claim)?,
            Action::Try | Action::Queue => self.known.entry(op.claim).or_insert_with(|| {
                self.attempts += 1;
                Placement::new(op, self.attempts, now)
            }),
        };
        let mut step = op.clone();
        step.action = match op.action {
            Action::Withdraw => Action::Withdraw,
            _ if claim.is_leaving => return None,
            _ if claim.grant.is_some() => Action::Renew,
            Action::Renew => return None,
            Action::Try | Action::Queue => Action::Try,
        };
        if op.action == Action::Renew && claim.mode.downgrades_to(op.mode) {
            claim.mode = Mode::Shared;
        }
        claim.is_leaving = step.action == Action::Withdraw;
        claim.forget_at = claim.forget_at.max(now + op.lease + MARGIN);
        (step.claim, step.mode) = (claim.attempt, claim.mode);
        step.waited = op.waited.filter(|_| step.action == Action::Try);
        Some(Step { op: step, slot: claim.slot, restores: false })
    }

    /// Records that a majority holds the claim, and returns the number that its grant has for good.
    /// `None` if the attempt was given up meanwhile.
    pub(super) fn confirm(
        &mut self,
        id: ClaimId,
        step: &Step,
        slot: u32,
        number: u64,
    ) -> Option<u64> {
        let claim = self.known.get_mut(&id)?;
        if claim.attempt != step.op.claim || claim.is_leaving {
            return None;
        }
        claim.slot = slot;
        Some(*claim.grant.get_or_insert(number))
    }

    /// Gives up an attempt, unless another call has won with it. Returns whether to undo it.
    pub(super) fn abandon(&mut self, id: ClaimId, step: &Step) -> bool {
        match self.known.get(&id).filter(|claim| claim.attempt == step.op.claim) {
            Some(claim) if claim.grant.is_some() => return false,
            Some(_) => self.forget(id),
            None => {}
        }
        true
    }

    pub(super) fn is_empty(&self) -> bool {
        self.known.is_empty()
    }

    pub(super) fn forget(&mut self, id: ClaimId) {
        self.known.remove(&id);
    }

    /// Forgets the claims that ended without a withdrawal.
    pub(super) fn sweep(&mut self, now: Instant) {
        self.known.retain(|_, claim| claim.forget_at > now);
        self.known.shrink_to(2 * self.known.len());
    }

    /// The claim that the nodes know as `attempt`.
    pub(super) fn behind(&self, attempt: ClaimId) -> Option<ClaimId> {
        self.known.iter().find(|(_, claim)| claim.attempt == attempt).map(|(id, _)| *id)
    }
}

impl Placement {
    fn new(op: &Op, serial: u64, now: Instant) -> Self {
        let slot = match op.mode {
            // So that instances seldom go for the same one.
            Mode::Permits(permits) => fastrand::u32(..permits.max(1)),
            Mode::Exclusive | Mode::Shared => 0,
        };
        let attempt = ClaimId { instance: op.claim.instance, serial };
        Self { attempt, mode: op.mode, slot, grant: None, is_leaving: false, forget_at: now }
    }
}
