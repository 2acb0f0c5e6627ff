//! Steps as the writes of one transaction. Each is guarded so that it can land twice, or late.

use std::{
    collections::{HashMap, HashSet},
    time::Duration,
};

use etcd_client::{
    Compare,
    CompareOp::{Equal, Greater, Less},
    PutOptions, Txn, TxnOp,
};
use tokio::time::Instant;

use super::keys;
use crate::store::{
    Action, Mode,
    consensus::{Change, Step},
};

/// The lengths of the leases that a step's write needs.
pub(super) fn leases(step: &Step, now: Instant) -> Vec<Duration> {
    match step.change {
        Change::Place => vec![step.op.lease, step.op.waiting_lease()],
        Change::Extend(until) if until < Some(now + step.lease()) => vec![step.lease()],
        _ => Vec::new(),
    }
}

pub(super) fn of(
    root: &str,
    steps: &[Step],
    lease_ids: &HashMap<Duration, i64>,
    now: Instant,
) -> Vec<TxnOp> {
    let mut placed_on = HashSet::new();
    let write = |(index, step): (usize, &Step<'_>)| {
        let op = step.op;
        let prefix = keys::prefix(root, op.name());
        let key = &*keys::key(&prefix, op.claim);
        let (guards, write) = match step.change {
            Change::Remove => return Some(TxnOp::delete(key, None)),
            Change::Place => {
                let put = |length| {
                    let options = PutOptions::new().with_lease(lease_ids[&length]);
                    TxnOp::put(key, keys::value(op.mode, index as u64), Some(options))
                };
                let write = if placed_on.insert(prefix.clone()) {
                    let needs_empty = op.action == Action::Try && op.mode == Mode::Exclusive;
                    let wait = Vec::from_iter((!needs_empty).then(|| put(op.waiting_lease())));
                    let empty = line_is_empty(&prefix, op.name(), steps);
                    TxnOp::txn(Txn::new().when(empty).and_then([put(op.lease)]).or_else(wait))
                } else {
                    put(op.waiting_lease())
                };
                (vec![Compare::version(key, Equal, 0)], write)
            }
            Change::Extend(_) => {
                // With enough lease left, the read of the line is the whole renewal.
                let lease = lease_ids[leases(step, now).first()?];
                let options = PutOptions::new().with_lease(lease).with_ignore_value();
                // A lease with a higher id ends later.
                let guards =
                    vec![Compare::version(key, Greater, 0), Compare::lease(key, Less, lease)];
                (guards, TxnOp::put(key, "", Some(options)))
            }
            Change::Share(node) => {
                let options = PutOptions::new().with_ignore_lease();
                let put = TxnOp::put(key, keys::value(Mode::Shared, node.place), Some(options));
                (vec![Compare::create_revision(key, Equal, keys::revision(node))], put)
            }
        };
        Some(TxnOp::txn(Txn::new().when(guards).and_then([write])))
    };
    steps.iter().enumerate().filter_map(write).collect()
}

/// etcd evaluates every comparison before any write, so these skip the keys about to be removed.
fn line_is_empty(prefix: &str, name: &str, steps: &[Step]) -> Vec<Compare> {
    let leaving =
        steps.iter().filter(|step| step.change == Change::Remove && step.op.name() == name);
    let mut ends: Vec<_> = leaving.map(|step| keys::key(prefix, step.op.claim)).collect();
    ends.sort();
    ends.push(keys::end_of(prefix));
    let mut start = prefix.to_owned();
    let nothing_before = |end: String| {
        let start = std::mem::replace(&mut start, format!("{end}\0"));
        Compare::version(start, Equal, 0).with_range(end)
    };
    ends.into_iter().map(nothing_before).collect()
}
