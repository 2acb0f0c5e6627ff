//! The local state of each key in use.
//!
//! However many wait in a queue, it asks the store with one claim (or a bounded number, for
//! permits), on the terms of the request at the front. A request in strict order gets a queue to
//! itself, and with it a place of its own in the store.

use std::{
    collections::{BTreeSet, VecDeque},
    hash::BuildHasher,
    ops,
};

use hashbrown::{DefaultHashBuilder, HashTable};
use smallvec::SmallVec;
use smol_str::SmolStr;

use super::{
    claim::{Placement, Role, Surroundings},
    index::{Arena, ClaimIndex, QueueIndex},
    waiters::{Patience, Waiters},
};

/// How often a queue gives up its place in the store because the front request left and the next
/// has other terms. Under overload the front leaves all the time, and it would never get in.
const MAX_CHANGES_OF_TERMS: u8 = 3;

pub(super) struct Queue {
    pub waiters: Waiters,
    name: SmolStr,
    /// Of the name, which may be long.
    hash: u64,
    resource: &'static str,
    /// For a private queue: the common one, which it counts as a user of.
    common: Option<QueueIndex>,
    /// Claims that are not granted yet, oldest first.
    asking: SmallVec<ClaimIndex, 4>,
    /// The granted exclusive claim. While there is one, the queue asks for no other.
    exclusive: Option<ClaimIndex>,
    /// The exclusive claim that was last, while it is being released.
    leaving: Option<ClaimIndex>,
    changes_of_terms: u8,
    /// Counted in the common queue, for the private ones too.
    withdrawals_begun: u32,
    withdrawals_answered: u32,
    /// Requests, claims and private queues that refer to this one. It ends with the last.
    users: u32,
    /// Requests that ask for this key, whether or not they are among the waiters just now.
    demand: u32,
    is_marked: bool,
}

/// Every queue, and which of them have changed since they were last looked at.
#[derive(Default)]
pub(super) struct Queues {
    all: Arena<QueueIndex, Queue>,
    by_name: HashTable<QueueIndex>,
    /// Clients choose the names, so its seed is random, and nothing shows a hash or their order.
    hasher: DefaultHashBuilder,
    marked: VecDeque<QueueIndex>,
    /// Private queues that wait for a withdrawal, each after its common queue.
    behind_withdrawals: BTreeSet<(QueueIndex, QueueIndex)>,
}

impl Queue {
    fn new(name: &SmolStr, hash: u64, resource: &'static str, common: Option<QueueIndex>) -> Self {
        Self {
            waiters: Waiters::default(),
            name: name.clone(),
            hash,
            resource,
            common,
            asking: SmallVec::new(),
            exclusive: None,
            leaving: None,
            changes_of_terms: 0,
            withdrawals_begun: 0,
            withdrawals_answered: 0,
            users: 0,
            demand: 0,
            is_marked: false,
        }
    }

    pub fn name(&self) -> &SmolStr {
        &self.name
    }

    pub fn resource(&self) -> &'static str {
        self.resource
    }

    pub fn asking(&self) -> &[ClaimIndex] {
        &self.asking
    }

    pub fn exclusive(&self) -> Option<ClaimIndex> {
        self.exclusive
    }

    pub fn take_leaving(&mut self) -> Option<ClaimIndex> {
        self.leaving.take()
    }

    pub fn users(&self) -> u32 {
        self.users
    }

    pub fn common(&self) -> Option<QueueIndex> {
        self.common
    }

    /// Whether the queue may give up its place in the store's line once more.
    pub fn allow_change_of_terms(&mut self) -> bool {
        let is_allowed = self.changes_of_terms < MAX_CHANGES_OF_TERMS;
        self.changes_of_terms += u8::from(is_allowed);
        is_allowed
    }

    pub fn reset_changes_of_terms(&mut self) {
        self.changes_of_terms = 0;
    }

    fn on_new_role(&mut self, claim: ClaimIndex, old: Role, new: Role) {
        match old {
            Role::Gone => self.users += 1,
            Role::Asking => {
                let position = self.asking.iter().rposition(|&asking| asking == claim);
                self.asking.remove(position.expect("asking claims are listed"));
            }
            Role::Exclusive => {
                let last = self.exclusive.take_if(|exclusive| *exclusive == claim);
                self.leaving = last.filter(|_| new == Role::Releasing);
            }
            Role::Releasing => _ = self.leaving.take_if(|leaving| *leaving == claim),
            Role::Partial | Role::Lost | Role::Lingering | Role::Kept => {}
        }
        match new {
            Role::Gone => self.users -= 1,
            Role::Asking => self.asking.push(claim),
            Role::Exclusive => (self.exclusive, self.changes_of_terms) = (Some(claim), 0),
            Role::Partial => self.changes_of_terms = 0,
            Role::Lost | Role::Releasing | Role::Lingering | Role::Kept => {}
        }
    }
}

impl Queues {
    /// Counts a request that asks for this key, and returns its queue.
    pub fn attach(&mut self, name: &SmolStr, resource: &'static str, private: bool) -> QueueIndex {
        let hash = self.hasher.hash_one(name.as_str());
        let common = self.find_hashed(hash, name).unwrap_or_else(|| self.add(hash, name, resource));
        self.all[common].demand += 1;
        self.all[common].users += 1;
        if !private {
            return common;
        }
        self.all.insert(Queue { users: 1, ..Queue::new(name, hash, resource, Some(common)) })
    }

    /// A queue with no user yet, unless the key has one.
    pub fn create(&mut self, name: &SmolStr, resource: &'static str) -> Option<QueueIndex> {
        let hash = self.hasher.hash_one(name.as_str());
        self.find_hashed(hash, name).is_none().then(|| self.add(hash, name, resource))
    }

    fn add(&mut self, hash: u64, name: &SmolStr, resource: &'static str) -> QueueIndex {
        let queue = self.all.insert(Queue::new(name, hash, resource, None));
        *self.by_name.insert_unique(hash, queue, |&queue| self.all[queue].hash).get()
    }

    /// Undoes [`Self::attach`].
    pub fn detach(&mut self, queue: QueueIndex) {
        let common = self.common_of(queue);
        self.all[common].demand -= 1;
        self.drop_user(queue);
    }

    pub fn surroundings(&self, queue: QueueIndex, store_queues: bool) -> Surroundings {
        let (waiters, common) = (&self.all[queue].waiters, &self.all[self.common_of(queue)]);
        let front = waiters.front().map(|front| front.patience);
        let placement = match waiters.iter().next().map(|it| it.patience) {
            None | Some(Patience::GivesUp) => Placement::LastTry,
            Some(_) if !store_queues => Placement::Poll,
            Some(Patience::Waits | Patience::Probes { is_lowest: true }) => Placement::Queue,
            Some(Patience::Probes { is_lowest: false }) => Placement::Probe,
        };
        Surroundings {
            placement,
            front_gives_up: front == Some(Patience::GivesUp),
            joins: waiters.joins(),
            withdrawals_begun: common.withdrawals_begun,
            withdrawals_answered: common.withdrawals_answered,
        }
    }

    /// Keeps the books on a claim that went from one role to another. A new one was `Gone`.
    pub fn on_new_role(&mut self, queue: QueueIndex, claim: ClaimIndex, old: Role, new: Role) {
        self.all[queue].on_new_role(claim, old, new);
        let index = self.common_of(queue);
        let common = &mut self.all[index];
        if new == Role::Releasing {
            common.withdrawals_begun = common.withdrawals_begun.wrapping_add(1);
        }
        if old == Role::Releasing {
            common.withdrawals_answered = common.withdrawals_answered.wrapping_add(1);
            self.mark(index);
            while let Some(&(_, private)) =
                self.behind_withdrawals.range((index, 0.into())..).next().filter(|it| it.0 == index)
            {
                self.behind_withdrawals.remove(&(index, private));
                if self.all.get(private).is_some() {
                    self.mark(private);
                }
            }
        }
    }

    /// Has the next answer to a withdrawal of its key mark this queue. A common one is in any case.
    pub fn watch_withdrawals(&mut self, queue: QueueIndex) {
        self.behind_withdrawals.extend(self.all[queue].common().map(|common| (common, queue)));
    }

    fn common_of(&self, queue: QueueIndex) -> QueueIndex {
        self.all[queue].common().unwrap_or(queue)
    }

    /// How many requests ask for this queue's key.
    pub fn demand(&self, queue: QueueIndex) -> usize {
        self.all[self.common_of(queue)].demand as usize
    }

    pub fn find(&self, name: &str) -> Option<QueueIndex> {
        self.find_hashed(self.hasher.hash_one(name), name)
    }

    /// Has [`Self::next_marked`] return this queue.
    pub fn mark(&mut self, queue: QueueIndex) {
        if !std::mem::replace(&mut self.all[queue].is_marked, true) {
            self.marked.push_back(queue);
        }
    }

    pub fn has_marked(&self) -> bool {
        !self.marked.is_empty()
    }

    /// The next queue that has changed. Those that nothing refers to any more are removed.
    pub fn next_marked(&mut self) -> Option<QueueIndex> {
        loop {
            let index = self.marked.pop_front()?;
            let queue = &mut self.all[index];
            queue.is_marked = false;
            if queue.users > 0 {
                return Some(index);
            }
            let Queue { hash, common, .. } = *queue;
            self.all.remove(index);
            match common {
                None => {
                    let entry = self.by_name.find_entry(hash, |&queue| queue == index);
                    entry.expect("common queues are indexed").remove();
                }
                Some(common) => self.drop_user(common),
            }
        }
    }

    pub fn all(&self) -> &Arena<QueueIndex, Queue> {
        &self.all
    }

    fn find_hashed(&self, hash: u64, name: &str) -> Option<QueueIndex> {
        self.by_name.find(hash, |&queue| self.all[queue].name == name).copied()
    }

    fn drop_user(&mut self, queue: QueueIndex) {
        self.all[queue].users -= 1;
        if self.all[queue].users == 0 {
            self.mark(queue);
        }
    }
}

impl ops::Index<QueueIndex> for Queues {
    type Output = Queue;

    fn index(&self, queue: QueueIndex) -> &Queue {
        &self.all[queue]
    }
}

impl ops::IndexMut<QueueIndex> for Queues {
    fn index_mut(&mut self, queue: QueueIndex) -> &mut Queue {
        &mut self.all[queue]
    }
}
