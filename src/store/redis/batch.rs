//! Turns a batch into calls of `claims.lua`, and their answers into replies.

use std::fmt;

use redis::Value;

use super::{
    RedisStore,
    call::{CLAIMS, Call, Effect, Slot},
    error,
    node::Answer,
};
use crate::store::{Action, Op, Reply, StoreError};

// The statuses of `lone.lua`.
const ABSENT: i64 = 0;
const GRANTED: i64 = 1;
const WAITING: i64 = 2;
const MISMATCH: i64 = 3;
const CLOSED: i64 = 4;

type Replies = Vec<Result<Reply, StoreError>>;

impl RedisStore {
    pub(super) async fn apply_batch(&self, batch: &[Op]) -> Result<Replies, StoreError> {
        if batch.is_empty() {
            return Ok(Vec::new());
        }
        self.history.note_leases(batch);
        if self.topology.slot_count() > 1 {
            return Box::pin(self.apply_by_slot(batch)).await;
        }
        let ops = Vec::from_iter(batch);
        let call = self.encode(Slot::default(), &ops);
        let answer = self.topology.run(&[&call]).await?.pop().ok_or_else(error::malformed)??;
        self.decode(&call, &ops, &answer)
    }

    async fn apply_by_slot(&self, batch: &[Op]) -> Result<Replies, StoreError> {
        let slots = batch.iter().map(|op| self.topology.slot_of(op.name()));
        let mut sorted: Vec<_> = slots.zip(0..).collect();
        sorted.sort_unstable_by_key(|&(slot, index)| (slot.number, index));
        let ops: Vec<&Op> = sorted.iter().map(|&(_, index)| &batch[index]).collect();

        let (mut calls, mut rest) = (Vec::new(), &ops[..]);
        for run in sorted.chunk_by(|(a, _), (b, _)| a.number == b.number) {
            let ops = rest.split_off(..run.len()).expect("the runs add up to the batch");
            calls.push((self.encode(run[0].0, ops), ops, run));
        }

        let scripts = Vec::from_iter(calls.iter().map(|call| &call.0));
        let has_new_claims = |index: usize| calls[index].1.iter().any(|op| is_new(op));
        let answers = self.run_witnessed(&scripts, has_new_claims).await?;

        let mut replies = vec![Ok(Reply::Absent); batch.len()];
        for ((call, ops, run), (answer, refusal)) in calls.iter().zip(answers) {
            let decoded = answer.and_then(|answer| self.decode(call, ops, &answer));
            let mut decoded = decoded.unwrap_or_else(|error| vec![Err(error); ops.len()]);
            if let Some(refusal) = refusal {
                let new = decoded.iter_mut().zip(*ops).filter(|(_, op)| is_new(op));
                refuse_claims(new.map(|(reply, _)| reply), &refusal);
            }
            run.iter().zip(decoded).for_each(|(&(_, index), reply)| replies[index] = reply);
        }
        Ok(replies)
    }

    fn encode(&self, slot: Slot, ops: &[&Op]) -> Call {
        let withdrawals = leading_withdrawals(ops);
        let effect = if withdrawals == ops.len() { Effect::Plain } else { Effect::Grants };
        let mut call = Call::new(&CLAIMS, slot, effect, ops.iter().map(|op| op.name()));
        self.history.brief(&mut call);
        // With replicas a waiter confirms anyway, and a cluster counts only one node's subscribers.
        let enters_on_wake_up = self.policy.replicas() == 0 && self.topology.slot_count() == 1;
        call.add_batch(ops.iter().map(|&op| (op, Terms(op, enters_on_wake_up))));
        call
    }

    fn decode(&self, call: &Call, ops: &[&Op], answer: &Answer) -> Result<Replies, StoreError> {
        let [Value::Int(grant), exceptions @ ..] = self.read(call, answer)? else {
            return Err(error::malformed());
        };
        let (withdrawals, others) = ops.split_at(leading_withdrawals(ops));
        let granted = |op: &&Op| Ok(Reply::Granted { grant: *grant as u64, valid_for: op.lease });
        let absent = withdrawals.iter().map(|_| Ok(Reply::Absent));
        let mut replies: Replies = absent.chain(others.iter().map(granted)).collect();

        for exception in exceptions.chunks(3) {
            let [Value::Int(number), Value::Int(status), value] = exception else {
                return Err(error::malformed());
            };
            let index = (*number as usize).wrapping_sub(1);
            let op = ops.get(index).ok_or_else(error::malformed)?;
            replies[index] = self.reply(op, *status, value);
        }
        if let Err(unacknowledged) = answer.acknowledged() {
            refuse_claims(replies.iter_mut(), &unacknowledged);
        }
        Ok(replies)
    }

    fn reply(&self, op: &Op, status: i64, value: &Value) -> Result<Reply, StoreError> {
        match (status, value) {
            (ABSENT, _) => Ok(Reply::Absent),
            (GRANTED, &Value::Int(grant)) => {
                Ok(Reply::Granted { grant: grant as u64, valid_for: op.lease })
            }
            (WAITING, &Value::Int(holder_tells)) => Ok(Reply::Waiting {
                valid_for: op.waiting_lease(),
                will_wake: holder_tells == 1 && self.subscribed.contains(op.claim.instance),
            }),
            (MISMATCH, &Value::Int(permits)) => Ok(Reply::Mismatch { permits: permits as u32 }),
            (CLOSED, &Value::Int(millis)) => Err(error::closed(millis)),
            (_, Value::BulkString(message)) => Err(error::in_script(message)),
            _ => Err(error::malformed()),
        }
    }
}

/// Fails the replies that give a claim a hold or a place.
fn refuse_claims<'a>(
    replies: impl Iterator<Item = &'a mut Result<Reply, StoreError>>,
    error: &StoreError,
) {
    for reply in replies {
        if matches!(reply, Ok(Reply::Granted { .. } | Reply::Waiting { .. })) {
            *reply = Err(error.clone());
        }
    }
}

fn is_new(op: &Op) -> bool {
    matches!(op.action, Action::Try | Action::Queue)
}

fn leading_withdrawals(ops: &[&Op]) -> usize {
    ops.iter().take_while(|op| op.action == Action::Withdraw).count()
}

/// All that the script needs of an operation but its key and its claim.
struct Terms<'a>(&'a Op, bool);

impl PartialEq for Terms<'_> {
    fn eq(&self, Self(other, _): &Self) -> bool {
        (self.0.action, self.0.mode, self.0.lease) == (other.action, other.mode, other.lease)
    }
}

impl fmt::Display for Terms<'_> {
    fn fmt(&self, text: &mut fmt::Formatter<'_>) -> fmt::Result {
        let &Self(op, enters_on_wake_up) = self;
        let action = match op.action {
            Action::Withdraw => 'w',
            Action::Renew => 'r',
            Action::Try => 't',
            Action::Queue => 'q',
        };
        let [lease, waiting] = [op.lease, op.waiting_lease()].map(|lease| lease.as_millis() as u64);
        write!(text, "{action} {} {lease} {waiting}", op.mode)?;
        if enters_on_wake_up && lease > waiting {
            let power = (lease.ilog10() - 1).min(9);
            let wanted = u64::from(power) * 100 + (lease / 10_u64.pow(power)).min(99);
            write!(text, ".{:010}", wanted * (10_u64.pow(10) / 1024))?;
        }
        Ok(())
    }
}
