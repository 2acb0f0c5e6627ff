//! What `votes.lua` is asked, and what it answers.

use std::fmt::Write;

use redis::{RedisWrite, Value};

use crate::store::{Action, Op, RedisStore, StoreError};

/// One thing to do to one claim, which goes by the id that the nodes know it under.
#[derive(Clone)]
pub(super) struct Step {
    pub(super) op: Op,
    /// For a permit: the slot that it has, or that the search for one starts from.
    pub(super) slot: u32,
    /// Makes an [`Action::Try`] the repair of a valid hold.
    pub(super) restores: bool,
}

impl Step {
    pub(super) fn with_action(&self, action: Action) -> Self {
        let mut step = self.clone();
        step.op.action = action;
        step
    }

    fn write_terms(&self, number: u64, text: &mut String) -> std::fmt::Result {
        let action = match self.op.action {
            Action::Withdraw => "withdraw",
            Action::Renew => "renew",
            _ if self.restores => "restore",
            Action::Try | Action::Queue => "take",
        };
        text.clear();
        write!(text, "{action} {} {} {} ", self.op.mode, self.op.lease.as_millis(), self.slot)?;
        // Numbers follow the nodes' clocks, so this is roughly when the waiting began.
        let ticket = |millis| number.saturating_sub(1000 * millis as u64);
        self.waited_millis().map_or(Ok(()), |millis| write!(text, "{:016}", ticket(millis)))
    }

    fn waited_millis(&self) -> Option<u128> {
        self.op.waited.map(|waited| waited.as_millis())
    }
}

/// The steps that a node takes in one run of the script.
#[derive(Default)]
pub(super) struct Ballot {
    pub(super) steps: Vec<Step>,
    /// What the node's counter is raised to.
    pub(super) number: u64,
    /// In milliseconds.
    pub(super) usual_lease: u64,
    pub(super) founders: smol_str::SmolStr,
}

#[derive(Clone)]
pub(super) enum Vote {
    Yes { slot: u32 },
    No,
    Mismatch { permits: u32 },
    Failed(StoreError),
}

/// One node's answer to a ballot.
pub(super) struct Votes {
    pub(super) each: Vec<Vote>,
    pub(super) counter_before: u64,
    pub(super) counter_after: u64,
    /// The node's clock, in microseconds.
    pub(super) time: u64,
    /// Empty in the answer to withdrawals alone.
    pub(super) run_id: String,
    /// Empty on a node that has never voted since it last lost its data.
    pub(super) founders: String,
}

impl Ballot {
    pub(super) async fn put_to(&self, node: &RedisStore) -> Result<Votes, StoreError> {
        let ops = self.steps.iter().map(|step| &step.op);
        node.vote(ops, |command| self.write(command), |last, rest| self.read(last, rest)).await
    }

    fn write(&self, command: &mut redis::Cmd) {
        let withdrawals = self.steps.iter().take_while(|step| step.op.action == Action::Withdraw);
        command.arg(self.number).arg(withdrawals.count()).arg(self.usual_lease);
        command.arg(self.founders.as_str());

        // Neighbours nearly always have the same terms, so they are formatted once for each run.
        let (mut last, mut text) = (None, String::with_capacity(48));
        for step @ Step { op, slot, restores } in &self.steps {
            let terms = Some((op.action, op.mode, op.lease, slot, restores, step.waited_millis()));
            if std::mem::replace(&mut last, terms) != terms {
                step.write_terms(self.number, &mut text).expect("a string takes any text");
            }
            command.write_arg(text.as_bytes());
        }
    }

    fn read(&self, counter_after: u64, reply: &[Value]) -> Option<Votes> {
        use Value::{BulkString, Int};
        let [Int(before), Int(time), BulkString(run_id), BulkString(founders), others @ ..] = reply
        else {
            return None;
        };
        let mut each = vec![Vote::Yes { slot: 0 }; self.steps.len()];
        for other in others.chunks(3) {
            let [Int(index), Int(status), value] = other else { return None };
            *each.get_mut((*index as usize).wrapping_sub(1))? = match (status, value) {
                (0, _) => Vote::No,
                (1, &Int(slot)) => Vote::Yes { slot: slot as u32 },
                (2, &Int(permits)) => Vote::Mismatch { permits: permits as u32 },
                (3, _) => Vote::Failed(StoreError::transient(
                    "it may have forgotten locks, and does not vote until a lease has passed",
                )),
                (_, BulkString(message)) => Vote::Failed(RedisStore::failure_in_script(message)),
                _ => return None,
            };
        }
        Some(Votes {
            each,
            counter_before: *before as u64,
            counter_after,
            time: *time as u64,
            run_id: String::from_utf8(run_id.clone()).ok()?,
            founders: String::from_utf8(founders.clone()).ok()?,
        })
    }
}
