//! The keys that an owner has taken after its first hold.

use std::sync::{Arc, Weak};

use hashbrown::HashMap;
use smallvec::SmallVec;
use smol_str::SmolStr;

use super::held_key::HeldKey;
use crate::store::InstanceId;

/// Boxed, since most owners take no further key.
#[derive(Default)]
pub(super) struct Family(Option<Box<Members>>);

/// By locker and name. Two requests that waited together can each have a shared hold of one key.
type Members = HashMap<(InstanceId, SmolStr), SmallVec<Weak<HeldKey>, 1>>;

impl Family {
    pub fn add(&mut self, locker: InstanceId, held: &Arc<HeldKey>) {
        let members = self.0.get_or_insert_default();
        if members.len() == members.capacity() {
            members.retain(|_, holds| holds.iter().any(|hold| hold.strong_count() > 0));
            // Puts off the next sweep by as many additions as it will cost.
            members.reserve(members.len());
        }
        let holds = members.entry((locker, held.name().clone())).or_default();
        holds.retain(|hold| hold.upgrade().is_some_and(|hold| hold.entries() > 0));
        holds.push(Arc::downgrade(held));
    }

    /// The key that this locker's store calls `name`, if it has not been released.
    pub fn find(&self, locker: InstanceId, name: &SmolStr) -> Option<Arc<HeldKey>> {
        let holds = self.0.as_ref()?.get(&(locker, name.clone()))?;
        holds.iter().filter_map(Weak::upgrade).find(|held| held.entries() > 0)
    }
}
