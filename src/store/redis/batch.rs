//! Turns a batch into calls for one server, and their answers into replies.

use std::{fmt, iter::zip, sync::Arc, time::Duration};

use redis::{RedisWrite, Value};

use super::{
    generations::Generations,
    server::{Answer, Call, Effect, Node, Request, Script, Shape, Slot, View, error, script},
};
use crate::store::{Action, ClaimId, Mode, Op, Reply, StoreError};

static ONE_SLOT: Script = script!("lua/one_slot.lua" with
    load_clock = "server/lua/clock.lua",
    load_counter = "server/lua/counter.lua",
    load_record = "server/lua/record.lua",
    load_batch = "server/lua/batch.lua",
    load_idle = "server/lua/idle.lua",
    load_line = "server/lua/line.lua",
    load_terms = "lua/terms.lua",
    load_claims = "lua/claims.lua",
);

static ONE_SHARD: Script = script!("lua/one_shard.lua" with
    load_clock = "server/lua/clock.lua",
    load_counter = "server/lua/counter.lua",
    load_record = "server/lua/record.lua",
    load_batch = "server/lua/batch.lua",
    load_line = "server/lua/line.lua",
    load_terms = "lua/terms.lua",
    load_claims = "lua/claims.lua",
);

// The statuses of `claims.lua`.
const ABSENT: i64 = 0;
const GRANTED: i64 = 1;
const WAITING: i64 = 2;
const MISMATCH: i64 = 3;
const CLOSED: i64 = 4;

pub(super) type Replies = Vec<Result<Reply, StoreError>>;

/// An operation, with what the store adds to it.
#[derive(Clone, Copy)]
pub(super) struct Item<'a> {
    pub(super) op: &'a Op,
    /// Its key's slot, once that is looked for.
    pub(super) slot: Slot,
    /// The grant number of a hold that is to be put back after a loss of data.
    pub(super) kept: Option<u64>,
}

impl<'a> Item<'a> {
    pub(super) fn new(op: &'a Op) -> Self {
        Self { op, slot: Slot::WHOLE, kept: None }
    }

    pub(super) fn find_slot(&mut self) {
        if self.slot == Slot::WHOLE {
            self.slot = Slot::of(self.op.name());
        }
    }

    pub(super) fn is_new(&self) -> bool {
        matches!(self.op.action, Action::Try | Action::Queue)
    }
}

/// Applies operations whose keys are all on one server.
pub(super) async fn apply(node: &Arc<Node>, items: &[Item<'_>]) -> Result<Replies, StoreError> {
    let mut by_slot = None;
    let mut answers = node
        .run(|view| {
            by_slot = (view.shape == Shape::BySlot).then(|| BySlot::new(items, view));
            match &by_slot {
                Some(by_slot) => by_slot.calls(view),
                None if view.shape == Shape::AcrossSlots => vec![across_slots(view, items)],
                None => vec![within(Slot::WHOLE, view, items)],
            }
        })
        .await?;
    match by_slot {
        Some(by_slot) => Ok(Box::pin(by_slot.conclude(node, answers)).await),
        None => decode(node, items, &answers.pop().ok_or_else(error::malformed)??),
    }
}

/// A batch for a server that takes one slot in a script.
///
/// A slot's own counter shows a loss of data only to those who have just seen it. So new claims
/// are followed by a call on the witness, which all instances watch, and count only if that is open.
struct BySlot<'a> {
    /// Sorted by slot, and otherwise in their order.
    items: Vec<Item<'a>>,
    /// Where each stands in the batch.
    places: Vec<usize>,
    /// The slots whose [`Generations`] are read: those that may grant, where keys may be evicted.
    watched: Vec<Slot>,
}

impl<'a> BySlot<'a> {
    fn new(items: &[Item<'a>], view: &View<'_>) -> Self {
        // Only the witness could tell whether a lost hold may be put back.
        let items = items.iter().map(|&item| Item { kept: None, ..item });
        let mut sorted = Vec::from_iter(items.zip(0..));
        sorted.iter_mut().for_each(|(item, _)| item.find_slot());
        sorted.sort_by_key(|(item, _)| item.slot);
        let (items, places): (Vec<_>, _) = sorted.into_iter().unzip();
        let granting = items.iter().filter(|it| view.records && it.op.action != Action::Withdraw);
        let mut watched = Vec::from_iter(granting.map(|item| item.slot));
        watched.dedup();
        Self { items, places, watched }
    }

    fn runs(&self) -> impl Iterator<Item = &[Item<'a>]> {
        self.items.chunk_by(|a, b| a.slot == b.slot)
    }

    fn calls(&self, view: &View<'_>) -> Vec<Call> {
        let witness =
            self.items.iter().any(Item::is_new).then(|| Request::Check.on_witness(view, "0"));
        let calls = self.runs().map(|run| within(run[0].slot, view, run)).chain(witness);
        Generations::surround(calls.collect(), &self.watched, view)
    }

    async fn conclude(
        self,
        node: &Arc<Node>,
        mut answers: Vec<Result<Answer, StoreError>>,
    ) -> Replies {
        let generations = Generations::take_from(&mut answers, &self.watched);
        let mut replies = self.replies(node, answers);
        let slots = self.items.iter().map(|item| item.slot);
        let places = Vec::from_iter(self.places.iter().copied().zip(slots));
        generations.register(node, &places, &mut replies).await;
        replies
    }

    fn replies(&self, node: &Node, answers: Vec<Result<Answer, StoreError>>) -> Replies {
        let mut answers = answers.into_iter();
        let decoded = self.runs().zip(&mut answers).flat_map(|(run, answer)| {
            let decoded = answer.and_then(|answer| decode(node, run, &answer));
            decoded.unwrap_or_else(|error| vec![Err(error); run.len()])
        });
        let mut replies = vec![Ok(Reply::Absent); self.items.len()];
        decoded.zip(&self.places).for_each(|(reply, &place)| replies[place] = reply);

        let verdict = answers.next().map(|witness| witness.and_then(|witness| witness.is_open()));
        // A witness that is on its way to another shard must not stop this one.
        if let Some(refusal) = verdict.and_then(Result::err).filter(|it| !error::is_moving(it)) {
            for (_, &place) in self.items.iter().zip(&self.places).filter(|(item, _)| item.is_new())
            {
                replies[place] = Err(refusal.clone());
            }
        }
        replies
    }
}

fn within(slot: Slot, view: &View<'_>, items: &[Item<'_>]) -> Call {
    let names = items.iter().map(|item| item.op.name());
    let mut call = Call::within(slot, &ONE_SLOT, view, effect(items), names);
    call.add_batch(items.iter().map(|item| (item.op, Terms::new(item, view))));
    call
}

fn across_slots(view: &View<'_>, items: &[Item<'_>]) -> Call {
    let names = items.iter().map(|item| item.op.name());
    let mut call = Call::across_slots(&ONE_SHARD, view, effect(items), names.clone());
    call.add_batch(items.iter().map(|item| (item.op, Terms::new(item, view))));
    call.command.arg(view.witness.tag());
    call.command.arg(String::from_iter(items.iter().map(|item| item.slot.tag())));
    names.for_each(|name| call.command.write_arg(name.as_bytes()));
    call
}

fn effect(items: &[Item<'_>]) -> Effect {
    if leading_withdrawals(items) == items.len() { Effect::Plain } else { Effect::Grants }
}

fn leading_withdrawals(items: &[Item<'_>]) -> usize {
    items.iter().take_while(|item| item.op.action == Action::Withdraw).count()
}

fn decode(node: &Node, items: &[Item<'_>], answer: &Answer) -> Result<Replies, StoreError> {
    let [Value::Int(grant), Value::BulkString(renewed), exceptions @ ..] = answer.rest() else {
        return Err(error::malformed());
    };
    let mut reported = vec![None; items.len()];
    for exception in exceptions.chunks(3) {
        let [Value::Int(number), Value::Int(status), value] = exception else {
            return Err(error::malformed());
        };
        let index = (*number as usize).wrapping_sub(1);
        let op = items.get(index).ok_or_else(error::malformed)?.op;
        reported[index] = Some(match (*status, value) {
            (ABSENT, _) => Ok(Reply::Absent),
            (GRANTED, &Value::Int(grant)) => {
                Ok(Reply::Granted { grant: grant as u64, valid_for: op.lease })
            }
            (WAITING, &Value::Int(holder_tells)) => Ok(Reply::Waiting {
                valid_for: op.waiting_lease(),
                will_wake: holder_tells == 1
                    && node.context().subscribed.contains(op.claim.instance),
            }),
            (MISMATCH, &Value::Int(permits)) => Ok(Reply::Mismatch { permits: permits as u32 }),
            (CLOSED, &Value::Int(millis)) => Err(error::closed(millis)),
            (_, Value::BulkString(message)) => Err(error::in_script(message)),
            _ => Err(error::malformed()),
        });
    }
    let renewed = String::from_utf8_lossy(renewed);
    let mut renewed = renewed.split(' ');
    let mut unreported = |op: &Op| {
        let grant = match op.action {
            Action::Withdraw => return Ok(Reply::Absent),
            Action::Renew => next_grant_of(op.claim, &mut renewed).ok_or_else(error::malformed)?,
            Action::Try | Action::Queue => *grant as u64,
        };
        Ok(Reply::Granted { grant, valid_for: op.lease })
    };
    let mut replies: Replies = zip(items, reported)
        .map(|(item, reported)| reported.unwrap_or_else(|| unreported(item.op)))
        .collect();
    if let Err(unacknowledged) = &answer.acknowledged {
        for reply in &mut replies {
            if matches!(reply, Ok(Reply::Granted { .. } | Reply::Waiting { .. })) {
                *reply = Err(unacknowledged.clone());
            }
        }
    }
    Ok(replies)
}

/// Reads on to the lock's value that bears this claim, and gives its grant number.
fn next_grant_of<'a>(claim: ClaimId, values: impl Iterator<Item = &'a str>) -> Option<u64> {
    let mut parts = values.filter_map(|value| value.split_once('/'));
    let (_, mode_and_grant) = parts.find(|(holder, _)| holder.parse() == Ok(claim))?;
    mode_and_grant.split_once('/')?.1.parse().ok()
}

/// All that `terms.lua` needs of an operation but its key and its claim.
#[derive(PartialEq)]
struct Terms {
    action: Action,
    mode: Mode,
    lease: Duration,
    waiting_lease: Duration,
    kept: Option<u64>,
    enters_on_wakeup: bool,
}

impl Terms {
    fn new(&Item { op, kept, .. }: &Item<'_>, view: &View<'_>) -> Self {
        let (action, mode, lease, waiting_lease) =
            (op.action, op.mode, op.lease, op.waiting_lease());
        Self { action, mode, lease, waiting_lease, kept, enters_on_wakeup: view.trusts_wakeups }
    }
}

impl fmt::Display for Terms {
    fn fmt(&self, text: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [lease, waiting] =
            [self.lease, self.waiting_lease].map(|lease| lease.as_millis() as u64);
        let action = match (self.action, self.kept) {
            (Action::Renew, Some(grant)) => return write!(text, "k {} {lease} {grant}", self.mode),
            (Action::Withdraw, _) => 'w',
            (Action::Renew, _) => 'r',
            (Action::Try, _) => 't',
            (Action::Queue, _) => 'q',
        };
        write!(text, "{action} {} {lease} {waiting}", self.mode)?;
        if self.enters_on_wakeup && lease > waiting {
            // The fraction of `line.lua`: the lease, rounded down to two digits.
            let power = (lease.ilog10() - 1).min(9);
            let wanted = u64::from(power) * 100 + (lease / 10_u64.pow(power)).min(99);
            write!(text, ".{:010}", wanted * (10_u64.pow(10) / 1024))?;
        }
        Ok(())
    }
}
