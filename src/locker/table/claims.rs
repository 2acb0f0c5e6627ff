//! Every claim, by index and by id, and the order in which they speak to the store.

use std::{
    collections::{BTreeMap, HashMap, VecDeque},
    ops,
};

use super::{
    Confirm,
    claim::{Message, OwnClaim, Surroundings},
    index::{Arena, ClaimIndex, QueueIndex},
};
use crate::{
    locker::clock::Moment,
    store::{ClaimId, InstanceId},
};

/// A claim's serial ends in its index, so that replies and signals find it without a map.
const INDEX_BITS: u32 = 28;

pub(super) struct Claims {
    ids: IdMaker,
    all: Arena<ClaimIndex, Slot>,
    /// Claims that came with an id, which therefore says nothing of their index.
    from_outside: HashMap<ClaimId, ClaimIndex>,
    outside_ids: BTreeMap<ClaimIndex, ClaimId>,
    /// Claims whose message is due, by [`Urgency`]. An entry counts while its slot has its number.
    outbox: [VecDeque<(ClaimIndex, u32)>; 3],
    listings: u32,
}

/// Never makes one twice.
struct IdMaker {
    instance: InstanceId,
    made: u64,
}

pub(super) struct Slot {
    pub claim: OwnClaim,
    pub queue: QueueIndex,
    /// Hears when the claim has been withdrawn, or passed on.
    pub confirm: Option<Box<Confirm>>,
    listing: Option<(Urgency, u32)>,
}

#[derive(Clone, Copy, PartialEq)]
enum Urgency {
    Withdrawal,
    Renewal,
    Placing,
}

impl Claims {
    pub fn new(instance: InstanceId) -> Self {
        Self {
            ids: IdMaker { instance, made: 0 },
            all: Arena::default(),
            from_outside: HashMap::new(),
            outside_ids: BTreeMap::new(),
            outbox: Default::default(),
            listings: 0,
        }
    }

    pub fn insert(&mut self, claim: OwnClaim, queue: QueueIndex) -> ClaimIndex {
        let outside_id = claim.id().filter(|id| id.instance != self.ids.instance);
        let index = self.all.insert(Slot { claim, queue, confirm: None, listing: None });
        assert!(usize::from(index) < 1 << INDEX_BITS, "too many locks are held at once");
        if let Some(id) = outside_id {
            self.from_outside.insert(id, index);
            self.outside_ids.insert(index, id);
        }
        index
    }

    pub fn remove(&mut self, index: ClaimIndex) {
        self.all.remove(index);
        if let Some(id) = self.outside_ids.remove(&index)
            && self.from_outside.get(&id) == Some(&index)
        {
            self.from_outside.remove(&id);
        }
    }

    pub fn find(&self, id: ClaimId) -> Option<ClaimIndex> {
        let index = match id.instance == self.ids.instance {
            true => ClaimIndex::from((id.serial % (1 << INDEX_BITS)) as usize),
            false => *self.from_outside.get(&id)?,
        };
        (self.all.get(index)?.claim.id() == Some(id)).then_some(index)
    }

    pub fn all(&self) -> &Arena<ClaimIndex, Slot> {
        &self.all
    }

    /// Puts the claim in the outbox if it has something to say, and takes it out if not.
    pub fn list_if_due(&mut self, index: ClaimIndex) {
        let slot = &mut self.all[index];
        if !slot.claim.is_due() {
            return slot.listing = None;
        }
        let urgency = match slot.claim.asking() {
            None if slot.claim.is_withdrawing() => Urgency::Withdrawal,
            Some(asking) if !asking.is_in_line() => Urgency::Placing,
            _ => Urgency::Renewal,
        };
        if slot.listing.is_none_or(|(listed, _)| listed != urgency) {
            self.listings = self.listings.wrapping_add(1);
            slot.listing = Some((urgency, self.listings));
            self.outbox[urgency as usize].push_back((index, self.listings));
        }
    }

    /// No more messages than this are due.
    pub fn outbox_len(&self) -> usize {
        self.outbox.iter().map(VecDeque::len).sum()
    }

    /// The claim in the outbox, if there is just one and it is to be withdrawn.
    pub fn lone_withdrawal(&self) -> Option<&Slot> {
        let &(index, _) = self.outbox[Urgency::Withdrawal as usize].front()?;
        self.all.get(index).filter(|_| self.outbox_len() == 1)
    }

    /// Takes the most urgent claim out of the outbox.
    pub fn next_due(&mut self) -> Option<ClaimIndex> {
        loop {
            let (index, number) = self.outbox.iter_mut().find_map(VecDeque::pop_front)?;
            let listing = self.all.get_mut(index).map(|slot| &mut slot.listing);
            if listing.is_some_and(|it| it.take_if(|(_, listed)| *listed == number).is_some()) {
                return Some(index);
            }
        }
    }

    /// [`OwnClaim::send`], with ids that [`Self::find`] finds.
    pub fn send(
        &mut self,
        index: ClaimIndex,
        around: &Surroundings,
        now: Moment,
    ) -> Option<Message> {
        self.all[index].claim.send(around, || self.ids.make(index), now)
    }

    /// An id for the claim that is inserted next.
    pub fn next_id(&mut self) -> ClaimId {
        self.ids.make(self.all.next_index())
    }

    /// Gives back the memory of a table that has no claims.
    pub fn shrink(&mut self) {
        debug_assert!(self.all.is_empty());
        (self.all, self.outbox) = Default::default();
    }
}

impl IdMaker {
    fn make(&mut self, index: ClaimIndex) -> ClaimId {
        self.made += 1;
        let serial = self.made << INDEX_BITS | usize::from(index) as u64;
        ClaimId { instance: self.instance, serial }
    }
}

impl Slot {
    pub fn is_listed(&self) -> bool {
        self.listing.is_some()
    }
}

impl ops::Index<ClaimIndex> for Claims {
    type Output = Slot;

    fn index(&self, index: ClaimIndex) -> &Slot {
        &self.all[index]
    }
}

impl ops::IndexMut<ClaimIndex> for Claims {
    fn index_mut(&mut self, index: ClaimIndex) -> &mut Slot {
        &mut self.all[index]
    }
}
