//! One round trip for a batch that only takes idle keys, and frees keys that nobody waits for.
//!
//! Neither needs the claim rule, so the database can do both without being asked twice. Whatever it
//! finds otherwise, it leaves as it is for a whole transaction.

use std::{
    collections::BTreeMap,
    sync::atomic::{AtomicU32, Ordering::Relaxed},
};

use super::{
    batch::Batch,
    dialect::{Dialect, Failure},
    line::Name,
    table::Table,
};
use crate::store::{Action, Op, Reply};

/// How many batches go without the shortcut after it met a contended key.
const PAUSE_AFTER_CONTENTION: u32 = 64;

#[derive(Default)]
pub(super) struct Shortcut {
    paused_batches: AtomicU32,
}

impl Shortcut {
    /// The replies for the keys that it has dealt with.
    pub(super) async fn take<D: Dialect>(
        &self,
        table: &Table<D>,
        batch: &Batch<'_>,
    ) -> Result<BTreeMap<Name, Reply>, Failure> {
        let suits = batch.open_keys() == batch.ops.len()
            && batch.ops.iter().all(|op| op.action != Action::Renew);
        if !suits || batch.ops.is_empty() || self.is_paused() {
            return Ok(BTreeMap::new());
        }
        let ops = batch.first_ops();
        let replies = send(table, &ops).await?;
        if replies.len() < ops.len() {
            self.paused_batches.store(PAUSE_AFTER_CONTENTION, Relaxed);
        }
        Ok(replies)
    }

    fn is_paused(&self) -> bool {
        self.paused_batches.try_update(Relaxed, Relaxed, |left| left.checked_sub(1)).is_ok()
    }
}

async fn send<D: Dialect>(
    table: &Table<D>,
    ops: &BTreeMap<&Name, &Op>,
) -> Result<BTreeMap<Name, Reply>, Failure> {
    let place = table.place().await?;
    let (mut drafts, mut taking, mut freeing, mut claims) = (vec![], vec![], vec![], vec![]);
    for (name, op) in ops {
        let name = D::bytes(&name.0);
        // Locking an idle key gives it this row, which the statements below remove or complete.
        if op.action == Action::Withdraw {
            drafts.push(format!("({name},'{}\n',0)", op.claim));
            claims.push(format!("({name},'{}')", op.claim));
            freeing.push(name);
        } else {
            drafts.push(format!("({name},'{} {}',-{})", op.claim, op.mode, op.lease.as_micros()));
            taking.push(name);
        }
    }

    let mut sql = table.sql("lock", &[&place, &drafts.join(",")]);
    for (names, claims) in freeing.chunks(D::REMOVE_AT_ONCE).zip(claims.chunks(D::REMOVE_AT_ONCE)) {
        sql += &table.sql("free", &[&place, &names.join(","), &claims.join(",")]);
    }
    if !freeing.is_empty() {
        sql += &table.sql("not_freed", &[&place, &freeing.join(",")]);
    }
    if !taking.is_empty() {
        sql += &table.sql("take", &[&place, &taking.join(","), &Table::<D>::counter_row()]);
    }
    // Run twice, this finds its own work and reports contention.
    let rows = table.connections.query(&(sql + &table.sql("commit", &[]))).await?;

    let pairs = rows.into_iter().filter_map(|row| <[String; 2]>::try_from(row).ok());
    let reported: BTreeMap<_, _> = pairs.map(|[name, grant]| (Name(name), grant)).collect();
    let reply = |(&name, op): (&&Name, &&Op)| {
        let reply = match (op.action, reported.get(name)) {
            (Action::Withdraw, None) => Reply::Absent,
            (Action::Withdraw, Some(_)) => return None,
            (_, grant) => Reply::Granted { grant: grant?.parse().ok()?, valid_for: op.lease },
        };
        Some((name.clone(), reply))
    };
    Ok(ops.iter().filter_map(reply).collect())
}
