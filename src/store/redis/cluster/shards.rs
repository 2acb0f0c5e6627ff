//! One node's view of a cluster, as `CLUSTER SLOTS` gives it.

use std::ops::RangeInclusive;

use redis::{Value, from_redis_value_ref};

use crate::store::{
    StoreError,
    redis::server::{Address, Slot, error},
};

/// How many of a primary's slots stand for all of them in a trial.
const SAMPLES: usize = 16;

pub(super) struct Shards {
    /// In order, each with the index of its primary.
    ranges: Vec<(RangeInclusive<u16>, usize)>,
    /// Each with its first slot.
    pub(super) primaries: Vec<(Address, Slot)>,
    pub(super) replicas: Vec<Address>,
}

impl Shards {
    /// Reads the reply of the node at `source`.
    pub(super) fn read(reply: &[Value], source: &Address) -> Result<Self, StoreError> {
        let ranges = reply.iter().map(|range| read_range(range, source));
        let mut ranges = ranges.collect::<Option<Vec<_>>>().ok_or_else(error::malformed)?;
        ranges.sort_by_key(|(slots, ..)| *slots.start());
        let mut shards = Self { ranges: Vec::new(), primaries: Vec::new(), replicas: Vec::new() };
        for (slots, primary, replicas) in ranges {
            let index = shards.index_of(&primary).unwrap_or_else(|| {
                shards.primaries.push((primary, Slot::numbered(*slots.start())));
                shards.replicas.extend(replicas);
                shards.primaries.len() - 1
            });
            shards.ranges.push((slots, index));
        }
        match shards.ranges.is_empty() {
            true => Err(StoreError::transient("the Redis cluster has no slots assigned")),
            false => Ok(shards),
        }
    }

    pub(super) fn index_of(&self, primary: &Address) -> Option<usize> {
        self.primaries.iter().position(|(address, _)| address == primary)
    }

    /// The index of the primary that serves a slot.
    pub(super) fn owner(&self, slot: Slot) -> Option<usize> {
        let at = self.ranges.partition_point(|(slots, _)| *slots.end() < slot.number());
        let (slots, index) = self.ranges.get(at)?;
        slots.contains(&slot.number()).then_some(*index)
    }

    /// Slots from all over a primary's share.
    pub(super) fn some_slots(&self, index: usize) -> Vec<Slot> {
        let own = self.ranges.iter().filter(|(_, owner)| *owner == index);
        let slots = own.flat_map(|(slots, _)| slots.clone());
        let step = slots.clone().count().div_ceil(SAMPLES).max(1);
        slots.step_by(step).map(Slot::numbered).collect()
    }
}

fn read_range(
    range: &Value,
    source: &Address,
) -> Option<(RangeInclusive<u16>, Address, Vec<Address>)> {
    let [first, last, primary, replicas @ ..] = range.as_sequence()? else { return None };
    let slots = from_redis_value_ref(first).ok()?..=from_redis_value_ref(last).ok()?;
    let replicas = replicas.iter().filter_map(|replica| read_node(replica, source)).collect();
    Some((slots, read_node(primary, source)?, replicas))
}

fn read_node(node: &Value, source: &Address) -> Option<Address> {
    let [host, port, ..] = node.as_sequence()? else { return None };
    let host: Option<String> = from_redis_value_ref(host).ok()?;
    // A node that does not know its own name leaves it out.
    let host = match (host.as_deref(), source) {
        (None | Some("" | "?"), Address::Tcp(source)) => &source.host,
        (host, _) => host?,
    };
    Some(Address::reported(host, from_redis_value_ref(port).ok()?))
}
