//! Checks a server by locking a key of this crate's own there.

use std::{sync::Arc, time::Duration};

use super::{
    batch::{self, Item},
    server::{Node, error},
};
use crate::store::{Action, ClaimId, InstanceId, Mode, Op, StoreError};

const LEASE: Duration = Duration::from_secs(1);

/// A `thorough` check also has a claim wait, which for a second or two slows all batches a little.
pub(super) async fn check(node: &Arc<Node>, thorough: bool) -> Result<(), StoreError> {
    use Action::{Queue, Renew, Try, Withdraw};
    // Each step has an action, the number of its key and that of its claim.
    let steps: &[_] = match thorough {
        false => &[(Try, 0, 0), (Withdraw, 0, 0)],
        true => &[
            (Try, 0, 0),
            (Try, 1, 1),
            (Renew, 0, 0),
            (Queue, 0, 2),
            (Withdraw, 0, 0),
            (Withdraw, 0, 2),
            (Withdraw, 1, 1),
        ],
    };
    node.opened().await?;
    let instance = InstanceId(fastrand::u64(..));
    let name = node.witness().await?.key(&format!("_check:{instance}"));
    let ops = Vec::from_iter(steps.iter().map(|&(action, key, serial)| {
        let claim = ClaimId { instance, serial };
        Op::new(action, &format!("{name}:{key}"), claim, Mode::Exclusive, LEASE)
    }));
    let mut items = Vec::from_iter(ops.iter().map(Item::new));
    items.iter_mut().for_each(Item::find_slot);
    let mut failures = batch::apply(node, &items).await?.into_iter().filter_map(Result::err);
    // One slot on its way to another shard leaves the others working.
    failures.find(|failure| !error::is_moving(failure)).map_or(Ok(()), Err)
}
