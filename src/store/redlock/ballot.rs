//! What `votes.lua` is asked, and what it answers.

use std::{fmt, sync::Arc};

use redis::Value;

use crate::store::{
    Action, Mode, Op, StoreError,
    redis::server::{Call, Effect, Node, Script, Slot, error, script},
};

static VOTES: Script = script!("lua/votes.lua" with
    load_clock = "../redis/server/lua/clock.lua",
    load_counter = "../redis/server/lua/counter.lua",
    load_record = "../redis/server/lua/record.lua",
    load_batch = "../redis/server/lua/batch.lua",
    load_idle = "../redis/server/lua/idle.lua",
    load_line = "../redis/server/lua/line.lua",
    load_wants = "lua/wants.lua",
);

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

    fn terms(&self, number: u64) -> Terms {
        let Self { op, slot, restores } = self;
        let action = match op.action {
            Action::Withdraw => "withdraw",
            Action::Renew => "renew",
            _ if *restores => "restore",
            Action::Try | Action::Queue => "take",
        };
        // Numbers follow the nodes' clocks, so this is roughly when the waiting began.
        let ticket =
            op.waited.map(|waited| number.saturating_sub(1000 * waited.as_millis() as u64));
        Terms { action, mode: op.mode, lease: op.lease.as_millis() as u64, slot: *slot, ticket }
    }
}

/// All that the script needs of a step but its key and its claim.
#[derive(PartialEq)]
struct Terms {
    action: &'static str,
    mode: Mode,
    lease: u64,
    slot: u32,
    ticket: Option<u64>,
}

impl fmt::Display for Terms {
    fn fmt(&self, text: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { action, mode, lease, slot, ticket } = self;
        write!(text, "{action} {mode} {lease} {slot} ")?;
        ticket.map_or(Ok(()), |ticket| write!(text, "{ticket:016}"))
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
    /// In the answer to an empty ballot: why the node takes no new locks, if it does not.
    pub(super) abstention: Option<StoreError>,
}

impl Ballot {
    pub(super) async fn put_to(&self, node: &Arc<Node>) -> Result<Votes, StoreError> {
        let longest = self.steps.iter().map(|step| step.op.lease).max();
        node.context().note_lease(longest.unwrap_or_default());
        let grants = self.steps.iter().any(|step| step.op.action != Action::Withdraw);
        let effect = if grants { Effect::Grants } else { Effect::Plain };
        let answer = node.run_one(|view| {
            let names = self.steps.iter().map(|step| step.op.name());
            let mut call = Call::within(Slot::WHOLE, &VOTES, view, effect, names);
            call.add_batch(self.steps.iter().map(|step| (&step.op, step.terms(self.number))));
            call.command.arg(self.number).arg(self.usual_lease).arg(self.founders.as_str());
            call
        });
        let answer = answer.await?;
        self.read(answer.counter, answer.rest()).ok_or_else(error::malformed)
    }

    fn read(&self, counter_after: u64, reply: &[Value]) -> Option<Votes> {
        use Value::{BulkString, Int};
        let [
            Int(before),
            Int(time),
            BulkString(run_id),
            BulkString(founders),
            Int(abstains),
            others @ ..,
        ] = reply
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
                (3, _) => Vote::Failed(abstention()),
                (_, BulkString(message)) => Vote::Failed(error::in_script(message)),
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
            abstention: (*abstains == 1).then(abstention),
        })
    }
}

fn abstention() -> StoreError {
    StoreError::transient("it may have forgotten locks, and does not vote until a lease has passed")
}
