//! What an operator sees.
//!
//! An instance's owner is a row of the lock table, so it needs no rights or table of its own, and
//! is swept as a key is. Its name starts with the byte `ff`, which no UTF-8 text has.

use std::collections::BTreeSet;

use super::{
    dialect::{Dialect, Failure},
    line::{Name, from_hex, to_hex},
    table::Table,
};
use crate::store::{InstanceId, KeyReport, Page, plumbing::NOTE_LIFETIME};

const NO_TEXT: &str = "ff";

pub(super) async fn write_owner<D: Dialect>(
    table: &Table<D>,
    instance: InstanceId,
    owner: &str,
) -> Result<(), Failure> {
    let (name, lifetime) = (D::bytes(&row_of(instance).0), NOTE_LIFETIME.as_micros().to_string());
    table.query("owner", &[&name, &to_hex(owner), &lifetime]).await.map(drop)
}

pub(super) async fn describe<D: Dialect>(
    table: &Table<D>,
    name: &str,
) -> Result<KeyReport, Failure> {
    let Some((_, line)) = table.read(&BTreeSet::from([Name::new(name)?])).await?.pop_first() else {
        return Ok(KeyReport::new(name, Default::default()));
    };
    let ledger = line.ledger()?;
    let holders = ledger.claims().filter(|claim| claim.grant.is_some());
    let owners = table.read(&holders.map(|claim| row_of(claim.id.instance)).collect()).await?;
    Ok(ledger.describe(name, line.now, |instance| from_hex(&owners.get(&row_of(instance))?.claims)))
}

pub(super) async fn list<D: Dialect>(
    table: &Table<D>,
    prefix: &str,
    cursor: Option<&str>,
    limit: usize,
) -> Result<Page<String>, Failure> {
    let after_cursor = cursor.map(|name| format!("{name}\0")).unwrap_or_default();
    let (from, to) = (to_hex(prefix.max(&after_cursor)), to_hex(prefix) + NO_TEXT);
    let limit = limit.clamp(1, i32::MAX as usize);
    let rows = table.query("list", &[&D::bytes(&from), &D::bytes(&to), &limit.to_string()]).await?;
    Ok(Page::of_sorted(rows.iter().filter_map(|row| from_hex(&row[0])).collect(), limit))
}

fn row_of(instance: InstanceId) -> Name {
    Name(format!("{NO_TEXT}{instance}"))
}
