//! Typed indices, and the slab that gives them out.

use std::{marker::PhantomData, num::NonZeroU32, ops};

use slab::Slab;

macro_rules! index {
    ($name:ident) => {
        /// Counted from 1, so that an `Option` of it takes no more room.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
        pub(in crate::locker) struct $name(NonZeroU32);

        impl From<usize> for $name {
            fn from(index: usize) -> Self {
                let number = u32::try_from(index + 1).ok().and_then(NonZeroU32::new);
                Self(number.expect("a table has fewer than 2³² entries"))
            }
        }

        impl From<$name> for usize {
            fn from(index: $name) -> Self {
                index.0.get() as usize - 1
            }
        }
    };
}

index!(ClaimIndex);
index!(QueueIndex);
index!(RequestIndex);

/// Values of type `T`, each found by an index of type `I`. A removed value's index is used again.
pub(super) struct Arena<I, T>(Slab<T>, PhantomData<I>);

impl<I: From<usize> + Into<usize>, T> Arena<I, T> {
    pub fn insert(&mut self, value: T) -> I {
        self.0.insert(value).into()
    }

    /// The index that the next value gets.
    pub fn next_index(&self) -> I {
        self.0.vacant_key().into()
    }

    pub fn remove(&mut self, index: I) -> T {
        self.0.remove(index.into())
    }

    pub fn get(&self, index: I) -> Option<&T> {
        self.0.get(index.into())
    }

    pub fn get_mut(&mut self, index: I) -> Option<&mut T> {
        self.0.get_mut(index.into())
    }

    pub fn len(&self) -> usize {
        self.0.len()
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn capacity(&self) -> usize {
        self.0.capacity()
    }

    pub fn iter(&self) -> impl Iterator<Item = (I, &T)> {
        self.0.iter().map(|(index, value)| (index.into(), value))
    }

    /// The indices in use now, for a loop that changes the table.
    pub fn indices(&self) -> Vec<I> {
        self.iter().map(|(index, _)| index).collect()
    }
}

impl<I, T> Default for Arena<I, T> {
    fn default() -> Self {
        Self(Slab::new(), PhantomData)
    }
}

impl<I: Into<usize>, T> ops::Index<I> for Arena<I, T> {
    type Output = T;

    fn index(&self, index: I) -> &T {
        &self.0[index.into()]
    }
}

impl<I: Into<usize>, T> ops::IndexMut<I> for Arena<I, T> {
    fn index_mut(&mut self, index: I) -> &mut T {
        &mut self.0[index.into()]
    }
}
