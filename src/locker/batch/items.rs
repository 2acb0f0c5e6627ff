use std::{fmt, ops::Deref, slice};

/// The items of one batch in order of arrival, or their results.
///
/// It reads as a slice, but cannot be sorted, filtered or added to. The only way to results is to
/// [`map`](Self::map) each item to its own, so no caller can be given another's.
#[must_use = "a batch's function returns the batch, mapped to its results"]
pub struct Batch<T> {
    values: Vec<T>,
    origin: Origin,
}

/// Tells a batch from every other, so that a function cannot answer with one that it kept or made.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Origin(u64);

impl<T> Batch<T> {
    /// A batch that nobody waits for, for calling a function in a test, with
    /// [`Hold::detached`](crate::Hold::detached).
    pub fn detached(items: impl IntoIterator<Item = T>) -> Self {
        Self::new(items.into_iter().collect())
    }

    pub(super) fn new(values: Vec<T>) -> Self {
        // Random, since a counter would be one more cache line that all threads write.
        Self { values, origin: Origin(fastrand::u64(..)) }
    }

    /// Turns each item into its result, or a step towards it, in order.
    pub fn map<U>(self, step: impl FnMut(T) -> U) -> Batch<U> {
        Batch { values: self.values.into_iter().map(step).collect(), origin: self.origin }
    }

    /// As [`map`](Self::map), for a step whose failure is that of the whole batch.
    ///
    /// # Errors
    ///
    /// The first error of `step`.
    pub fn try_map<U, E>(self, step: impl FnMut(T) -> Result<U, E>) -> Result<Batch<U>, E> {
        let values = self.values.into_iter().map(step).collect::<Result<_, _>>()?;
        Ok(Batch { values, origin: self.origin })
    }

    pub(super) fn origin(&self) -> Origin {
        self.origin
    }

    pub(super) fn into_values(self) -> Vec<T> {
        self.values
    }
}

impl<T> Deref for Batch<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        &self.values
    }
}

impl<'a, T> IntoIterator for &'a Batch<T> {
    type Item = &'a T;
    type IntoIter = slice::Iter<'a, T>;

    fn into_iter(self) -> Self::IntoIter {
        self.values.iter()
    }
}

impl<T: fmt::Debug> fmt::Debug for Batch<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Batch").field(&self.values).finish()
    }
}
