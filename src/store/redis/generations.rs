//! Notices the loss of one slot, on a server that may evict and takes one slot in a script.
//!
//! A lock and its slot's record can be evicted together, and the slot then looks unused. So each
//! record has a generation, which the witness registers for as long as its holds may run. A grant
//! counts only once its generation is registered, which takes a second round trip.

use std::{collections::BTreeMap, iter, sync::Arc, time::Duration};

use redis::Value;

use super::{
    batch::Replies,
    server::{Answer, Call, Effect, Node, Script, Slot, View, error, script},
};
use crate::store::{Reply, StoreError};

static GENERATION: Script = script!("lua/generation.lua" with load_clock = "server/lua/clock.lua");

static REGISTER: Script = script!("lua/register.lua" with
    load_clock = "server/lua/clock.lua",
    load_counter = "server/lua/counter.lua",
);

type Answers = Vec<Result<Answer, StoreError>>;

/// The generation of each slot in a batch, as it was both before and after the batch's calls.
pub(super) struct Generations(BTreeMap<Slot, Result<i64, StoreError>>);

impl Generations {
    /// Puts a reading of each slot before and after `calls`.
    pub(super) fn surround(calls: Vec<Call>, slots: &[Slot], view: &View<'_>) -> Vec<Call> {
        let read = |&slot| Call::within(slot, &GENERATION, view, Effect::Plain, iter::empty());
        slots.iter().map(read).chain(calls).chain(slots.iter().map(read)).collect()
    }

    /// Takes those readings out of the answers.
    pub(super) fn take_from(answers: &mut Answers, slots: &[Slot]) -> Self {
        let after = answers.split_off(answers.len() - slots.len());
        let before = answers.drain(..slots.len());
        let steady =
            before.zip(after).map(|(before, after)| match (before?.rest(), after?.rest()) {
                ([Value::Int(before)], [Value::Int(after)]) if before == after => Ok(*after),
                _ => Err(StoreError::transient(
                    "Redis evicted the record of a lock as it granted it",
                )),
            });
        Self(slots.iter().copied().zip(steady).collect())
    }

    /// Turns each grant into an error unless the witness registers its slot's generation.
    /// `places` has each reply's index, with its slot.
    pub(super) async fn register(
        mut self,
        node: &Arc<Node>,
        places: &[(usize, Slot)],
        replies: &mut Replies,
    ) {
        let mut leases = BTreeMap::<Slot, (i64, Duration)>::new();
        for &(place, slot) in places {
            if let (Ok(Reply::Granted { valid_for, .. }), Some(&Ok(generation))) =
                (&replies[place], self.0.get(&slot))
            {
                let (_, longest) = leases.entry(slot).or_insert((generation, *valid_for));
                *longest = (*longest).max(*valid_for);
            }
        }
        if !leases.is_empty() {
            let answer = node.run_one(|view| registration(view, &leases)).await;
            for (index, &slot) in leases.keys().enumerate() {
                let refusal = match answer.as_ref().map(|answer| answer.rest().get(index)) {
                    Ok(Some(Value::Int(0))) => continue,
                    Ok(Some(&Value::Int(millis))) => error::closed(millis),
                    Ok(_) => error::malformed(),
                    // A witness that is on its way to another shard must not stop this one.
                    Err(failure) if error::is_moving(failure) => continue,
                    Err(failure) => failure.clone(),
                };
                self.0.insert(slot, Err(refusal));
            }
        }
        for &(place, slot) in places {
            if let (Ok(Reply::Granted { .. }), Some(Err(refusal))) =
                (&replies[place], self.0.get(&slot))
            {
                replies[place] = Err(refusal.clone());
            }
        }
    }
}

fn registration(view: &View<'_>, leases: &BTreeMap<Slot, (i64, Duration)>) -> Call {
    let mut call = Call::within(view.witness, &REGISTER, view, Effect::Grants, iter::empty());
    for (slot, (generation, lease)) in leases {
        call.command.arg(slot.number()).arg(generation).arg(lease.as_millis() as u64);
    }
    call
}
