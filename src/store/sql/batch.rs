use std::collections::{BTreeMap, BTreeSet};

use super::line::Name;
use crate::store::{Op, Reply, StoreError};

pub(super) type Replies = Vec<Result<Reply, StoreError>>;

/// A locker's operations, which are answered key by key.
pub(super) struct Batch<'a> {
    pub(super) ops: &'a [Op],
    pub(super) replies: Replies,
    /// The keys that have no answer yet, with the places of their operations.
    open: BTreeMap<Name, Vec<usize>>,
}

impl<'a> Batch<'a> {
    pub(super) fn new(ops: &'a [Op]) -> Self {
        let mut batch =
            Self { ops, replies: vec![Ok(Reply::Absent); ops.len()], open: BTreeMap::new() };
        for (index, op) in ops.iter().enumerate() {
            match Name::new(op.name()) {
                Ok(name) => batch.open.entry(name).or_default().push(index),
                Err(error) => batch.replies[index] = Err(error),
            }
        }
        batch
    }

    pub(super) fn open_keys(&self) -> usize {
        self.open.len()
    }

    pub(super) fn open_names(&self) -> BTreeSet<Name> {
        self.open.keys().cloned().collect()
    }

    /// Each open key with its first operation.
    pub(super) fn first_ops(&self) -> BTreeMap<&Name, &'a Op> {
        self.open.iter().map(|(name, indices)| (name, &self.ops[indices[0]])).collect()
    }

    pub(super) fn ops_on(&self, name: &Name) -> impl Iterator<Item = &'a Op> {
        self.open.get(name).into_iter().flatten().map(|&index| &self.ops[index])
    }

    /// Gives a key's operations their replies, in order, or all of them one error.
    pub(super) fn answer(&mut self, name: &Name, outcome: Result<Vec<Reply>, StoreError>) {
        for (place, index) in self.open.remove(name).into_iter().flatten().enumerate() {
            self.replies[index] =
                outcome.as_ref().map(|replies| replies[place]).map_err(Clone::clone);
        }
    }
}
