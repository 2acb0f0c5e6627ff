use std::fmt::{self, Display};

use smallvec::SmallVec;
use smol_str::{SmolStr, format_smolstr};

use crate::{Cause, Key, Refusal, locker::key::IdPart};

/// What an extractor found: one id, several, or the word that this request needs no lock.
#[derive(Clone, Debug)]
pub struct Ids(SmallVec<Id, 1>);

#[derive(Clone, Debug)]
struct Id {
    text: SmolStr,
    /// Whether it is made of parts, which are escaped already.
    combined: bool,
}

impl Ids {
    /// Lock this id.
    pub fn one(id: impl Display) -> Self {
        Self(SmallVec::from([Id::new(id)]))
    }

    /// Lock all of these, or none.
    ///
    /// # Errors
    ///
    /// If there is no id, or more than [`Key::MAX_SET_LEN`].
    pub fn all(ids: impl IntoIterator<Item: Display>) -> Result<Self, Refusal> {
        let ids = Self::at_most_a_set(ids.into_iter().map(Id::new))?;
        if ids.0.is_empty() {
            return Err(Refusal::new(Cause::KeyMissing, "the request names nothing to lock"));
        }
        Ok(ids)
    }

    /// Let the request through with no lock.
    pub fn skip() -> Self {
        Self(SmallVec::new())
    }

    pub(in crate::http) fn iter(&self) -> impl Iterator<Item = &str> {
        self.0.iter().map(|id| id.text.as_str())
    }

    /// Each of these ids, followed by each of the others.
    pub(super) fn and(self, others: Self) -> Result<Self, Refusal> {
        Self::at_most_a_set(self.0.iter().flat_map(|first| {
            let combine = move |second| format_smolstr!("{}:{}", Part(first), Part(second));
            others.0.iter().map(combine).map(|text| Id { text, combined: true })
        }))
    }

    pub(super) fn also(self, others: Self) -> Result<Self, Refusal> {
        Self::at_most_a_set(self.0.into_iter().chain(others.0))
    }

    fn at_most_a_set(ids: impl Iterator<Item = Id>) -> Result<Self, Refusal> {
        let ids: SmallVec<_, _> = ids.take(Key::MAX_SET_LEN + 1).collect();
        if ids.len() > Key::MAX_SET_LEN {
            let detail = format!("the request names more than {} ids", Key::MAX_SET_LEN);
            return Err(Refusal::new(Cause::KeyInvalid, detail));
        }
        Ok(Self(ids))
    }
}

impl Id {
    fn new(id: impl Display) -> Self {
        Self { text: format_smolstr!("{id}"), combined: false }
    }
}

/// An id inside a combined one, escaped unless it is combined itself.
struct Part<'a>(&'a Id);

impl Display for Part<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Id { text, combined } = self.0;
        if *combined { f.write_str(text) } else { IdPart(text).fmt(f) }
    }
}
