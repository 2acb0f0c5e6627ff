//! What a store tells an operator.

use std::time::Duration;

use super::{Holder, Inspection};

/// One page of [`Store::list`](super::Store::list).
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Page<T> {
    /// What is on this page. It may be empty although more follow.
    pub items: Vec<T>,
    /// What to pass for the next page, or `None` after the last.
    pub next: Option<String>,
}

/// A key in use: an [`Inspection`] with names and times that a person can read.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct KeyReport {
    /// The key's full name in the store.
    pub name: String,
    /// The granted claims.
    pub holders: Vec<HolderReport>,
    /// The waiting claims. One claim can stand for all the requests that wait in an instance.
    pub waiting: usize,
}

/// One granted claim, in a [`KeyReport`].
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct HolderReport {
    /// Its instance, mode and lease.
    pub holder: Holder,
    /// Its locker's [`owner`](crate::Settings::owner), if the store knows that.
    pub owner: Option<String>,
    /// The time since its grant, if the store knows that. Holds in one turn share a grant.
    pub held_for: Option<Duration>,
}

impl<T> Page<T> {
    /// A page, and the cursor of the one after it.
    pub fn new(items: Vec<T>, next: Option<String>) -> Self {
        Self { items, next }
    }
}

impl Page<String> {
    /// The page of a store that went through its names in order and stopped at `limit`. The last
    /// name is the cursor.
    pub fn of_sorted(names: Vec<String>, limit: usize) -> Self {
        let next = names.last().filter(|_| names.len() >= limit).cloned();
        Self::new(names, next)
    }
}

impl KeyReport {
    /// A report with no owners and no times.
    pub fn new(name: &str, inspection: Inspection) -> Self {
        let holders = inspection.holders.into_iter().map(HolderReport::new).collect();
        Self { name: name.to_owned(), holders, waiting: inspection.waiting }
    }

    /// Whether nobody holds the key or waits for it.
    pub fn is_idle(&self) -> bool {
        self.holders.is_empty() && self.waiting == 0
    }
}

impl HolderReport {
    /// A report with no owner and no time.
    pub fn new(holder: Holder) -> Self {
        Self { holder, owner: None, held_for: None }
    }
}

impl From<KeyReport> for Inspection {
    fn from(report: KeyReport) -> Self {
        let holders = report.holders.into_iter().map(|report| report.holder).collect();
        Self { holders, waiting: report.waiting }
    }
}
