//! The local state of one key, and the claims that its queue calls for.
//!
//! However long the queue, the lane asks the store with one claim (or one for each permit), on the
//! terms of the request at the front. A request in strict order gets a lane to itself, and with it
//! a place of its own in the store.

use std::{hash::BuildHasher, time::Duration};

use smallvec::SmallVec;
use smol_str::SmolStr;

use super::{
    Table,
    claim::Phase,
    queue::{Heard, Queue},
};
use crate::{
    locker::{Error, Options},
    store::{Mode, StoreError},
};

/// How often a lane gives up its place in the store because the front request left and the next
/// has other terms. Under overload the front leaves all the time, and the lane would never get in.
const MAX_CHANGES_OF_TERMS: u8 = 3;

/// A store that leaves a question open for this long is not merely busy. For a first question,
/// half the wait is enough.
const SILENCE: Duration = Duration::from_millis(500);

pub(super) struct Lane {
    pub name: SmolStr,
    pub resource: &'static str,
    pub queue: Queue,
    /// Claims that are not granted yet, oldest first.
    pub asking: SmallVec<[usize; 2]>,
    /// The granted exclusive claim. While there is one, the lane asks for no other.
    pub turn: Option<usize>,
    pub changes_of_terms: u8,
    /// Claims whose withdrawal has not been answered once.
    pub withdrawing: u32,
    /// Tickets, claims and private lanes that refer to this one.
    pub users: u32,
    /// Tickets that ask for this key, whether or not they are in its queue yet.
    pub waiters: u32,
    marked: bool,
    home: Home,
}

#[derive(Clone, Copy)]
enum Home {
    Named { hash: u64 },
    Private { parent: usize },
}

impl Table {
    /// Returns the lane for a new waiter, and how many now wait for that key.
    pub(super) fn join_lane(
        &mut self,
        name: &SmolStr,
        resource: &'static str,
        private: bool,
    ) -> (usize, usize) {
        let hash = self.hasher.hash_one(name);
        let lanes = &mut self.lanes;
        let named = match self.lanes_by_name.find(hash, |&lane| lanes[lane].name == *name) {
            Some(&lane) => lane,
            None => {
                let lane = lanes.insert(Lane::new(name, resource, Home::Named { hash }));
                self.lanes_by_name.insert_unique(hash, lane, |&lane| match lanes[lane].home {
                    Home::Named { hash } => hash,
                    Home::Private { .. } => unreachable!("private lanes are not indexed"),
                });
                lane
            }
        };
        let mut lane = named;
        if private {
            lanes[named].users += 1;
            lane = lanes.insert(Lane::new(name, resource, Home::Private { parent: named }));
        }
        lanes[lane].users += 1;
        lanes[named].waiters += 1;
        (lane, lanes[named].waiters as usize)
    }

    pub(super) fn leave_lane(&mut self, lane: usize) {
        let named = match self.lanes[lane].home {
            Home::Named { .. } => lane,
            Home::Private { parent } => parent,
        };
        self.lanes[named].waiters -= 1;
        self.release_lane(lane);
    }

    pub(super) fn release_lane(&mut self, lane: usize) {
        self.lanes[lane].users -= 1;
        if self.lanes[lane].users == 0 {
            self.mark(lane);
        }
    }

    /// Has [`Table::settle`] look at the lane.
    pub(super) fn mark(&mut self, lane: usize) {
        if !std::mem::replace(&mut self.lanes[lane].marked, true) {
            self.marked.push_back(lane);
        }
    }

    pub(super) fn advance(&mut self, index: usize) {
        let lane = &mut self.lanes[index];
        lane.marked = false;
        if lane.users == 0 {
            return self.remove_lane(index);
        }
        if let Some(turn) = lane.turn {
            self.serve(turn);
        }
        self.refuse_hopeless_tries(index);
        self.adjust_claims(index);
    }

    pub(super) fn options_at(&self, spot: usize) -> &Options {
        &self.tickets[self.spots[spot].ticket].options
    }

    /// Fails the requests in a lane's queue that `which` picks.
    pub(super) fn fail_queue(&mut self, lane: usize, which: impl Fn(&Options) -> bool, why: Error) {
        let spots = self.lanes[lane].queue.iter(&self.spots);
        let spots = spots.filter(|&spot| which(self.options_at(spot)));
        for ticket in spots.map(|spot| self.spots[spot].ticket).collect::<Vec<_>>() {
            self.fail(ticket, why.clone());
        }
    }

    /// What keeps the lane's queue waiting, if it is the store and not another holder.
    pub(super) fn store_trouble(&self, lane: usize, wait: Duration) -> Option<StoreError> {
        let claim = &self.claims[*self.lanes[lane].asking.first()?];
        let patience = if claim.found_taken { SILENCE } else { SILENCE.min(wait / 2) };
        claim.failure.clone().or_else(|| {
            let silence = self.now - claim.unanswered_since?;
            (silence >= patience)
                .then(|| StoreError::transient(format!("no answer for {silence:.1?}")))
        })
    }

    fn refuse_hopeless_tries(&mut self, index: usize) {
        let lane = &self.lanes[index];
        let Some(front) = lane.queue.first().filter(|_| lane.queue.has_tries()) else { return };
        let refused_try = match lane.asking.first().map(|&claim| &self.claims[claim]) {
            _ if lane.turn.is_some() => None,
            Some(claim) if lane.asking.iter().all(|&claim| self.claims[claim].found_taken) => {
                let was_try = self.spots[front].is_try && !matches!(claim.phase, Phase::Waiting);
                was_try.then_some(claim.mode)
            }
            _ => return,
        };
        // A refused try says nothing about later ones, or about those in another mode.
        let hopeless = |&spot: &usize| {
            refused_try.is_none_or(|mode| {
                self.spots[spot].heard == Heard::Refusal && self.options_at(spot).mode == mode
            })
        };
        let tries: SmallVec<[usize; 4]> = lane.queue.tries(&self.spots).filter(hopeless).collect();
        for spot in tries {
            self.refuse_try(index, spot);
        }
    }

    fn adjust_claims(&mut self, index: usize) {
        let lane = &self.lanes[index];
        let front = lane.queue.first().filter(|_| lane.turn.is_none());
        let Some(&Options { mode, lease, .. }) = front.map(|spot| self.options_at(spot)) else {
            self.lanes[index].changes_of_terms = 0;
            return self.trim_claims(index, 0);
        };
        if let Some(oldest) = lane.asking.first().map(|&claim| &self.claims[claim])
            && (oldest.mode, oldest.lease) != (mode, lease)
        {
            if matches!(oldest.phase, Phase::Waiting) {
                if lane.changes_of_terms == MAX_CHANGES_OF_TERMS {
                    return;
                }
                self.lanes[index].changes_of_terms += 1;
            }
            self.trim_claims(index, 0);
        }
        let wanted = match mode {
            Mode::Permits(permits) => self.lanes[index].queue.len().min(permits as usize),
            Mode::Exclusive | Mode::Shared => 1,
        };
        self.trim_claims(index, wanted);
        while self.lanes[index].asking.len() < wanted {
            self.open_claim(index, mode, lease);
        }
    }

    fn trim_claims(&mut self, lane: usize, keep: usize) {
        while self.lanes[lane].asking.len() > keep {
            let claim = self.lanes[lane].asking.pop().expect("the list is not empty");
            self.retire(claim);
        }
    }

    fn remove_lane(&mut self, index: usize) {
        match self.lanes.remove(index).home {
            Home::Named { hash } => {
                let entry = self.lanes_by_name.find_entry(hash, |&lane| lane == index);
                entry.expect("named lanes are indexed").remove();
            }
            Home::Private { parent } => self.release_lane(parent),
        }
    }
}

impl Lane {
    fn new(name: &SmolStr, resource: &'static str, home: Home) -> Self {
        Self {
            name: name.clone(),
            resource,
            queue: Queue::default(),
            asking: SmallVec::new(),
            turn: None,
            changes_of_terms: 0,
            withdrawing: 0,
            users: 0,
            waiters: 0,
            marked: false,
            home,
        }
    }
}
