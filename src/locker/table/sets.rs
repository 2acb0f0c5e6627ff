//! The order in which a request asks for its keys.
//!
//! A set tries all its missing keys at once. When one is taken, it gives back those that sort after
//! it, waits for that one, and then tries the rest again. So it only ever waits while holding lower
//! keys, and sets cannot deadlock. [Looking ahead](Table::look_ahead) is a brief exception.

use smallvec::SmallVec;

use super::{
    Table,
    index::{QueueIndex, RequestIndex},
    request::KeyState,
    timers::Owner,
    turn::SHORT_TURN,
    waiters::{Patience, Waiter},
};

/// Behind this many others, a set does not keep keys that are in demand.
const FAR_BACK: usize = 4;
/// Enough short holds to fill a round trip.
const FARTHEST_AHEAD: usize = 16;

impl Table {
    pub(super) fn ask_for_missing_keys(&mut self, index: RequestIndex) {
        let request = &self.requests[index];
        let patience = match request.is_patient() {
            false => Patience::GivesUp,
            true if request.len() == 1 => Patience::Waits,
            true => Patience::Probes { is_lowest: true },
        };
        self.join_queues(index, patience);
    }

    /// Joins the queue of each unasked key, the lowest with `patience`.
    fn join_queues(&mut self, index: RequestIndex, mut patience: Patience) {
        let request = &mut self.requests[index];
        for position in 0..request.len() {
            let (queue, KeyState::Unasked) = request.key(position) else { continue };
            let waits = patience == Patience::Waits;
            request.set_key(position, if waits { KeyState::Awaited } else { KeyState::Tried });
            self.queues[queue].waiters.join(index, position, request.arrival, patience);
            self.queues.mark(queue);
            if let Patience::Probes { is_lowest } = &mut patience {
                *is_lowest = false;
            }
        }
    }

    /// Has a set wait for a key that it found taken, unless it waits for a lower one.
    pub(super) fn await_key(&mut self, index: RequestIndex, position: u16) {
        let request = &mut self.requests[index];
        let ((queue, _), arrival) = (request.key(position), request.arrival);
        request.set_key(position, KeyState::Awaited);
        self.queues[queue].waiters.set_patience(arrival, Patience::Waits);
        let awaited = self.give_back_higher_keys(index);
        let ahead = self.queues[queue].waiters.waiting().nth(FAR_BACK - 1);
        if awaited == Some(position) && ahead.is_some_and(|ahead| ahead.arrival() < arrival) {
            self.give_back_keys_in_demand(index, position);
        }
    }

    /// Gives back the keys above the lowest that is awaited, and returns that one's position.
    fn give_back_higher_keys(&mut self, index: RequestIndex) -> Option<u16> {
        let awaited = self.requests[index].awaited()?;
        self.give_back_from(index, awaited + 1);
        Some(awaited)
    }

    /// The set keeps its seniority, so it soon has these again when it has come to the front.
    fn give_back_keys_in_demand(&mut self, index: RequestIndex, below: u16) {
        for position in 0..below {
            if let (queue, &KeyState::Given { was_awaited, .. }) =
                self.requests[index].key(position)
                && (was_awaited || self.queues[queue].waiters.len() > 0)
            {
                self.give_back(index, position);
            }
        }
    }

    pub(super) fn give_back_from(&mut self, index: RequestIndex, first: u16) {
        (first..self.requests[index].len()).for_each(|position| self.give_back(index, position));
    }

    /// Gives up a key, or the place in its queue.
    fn give_back(&mut self, index: RequestIndex, position: u16) {
        let request = &mut self.requests[index];
        let (queue, _) = request.key(position);
        match request.set_key(position, KeyState::Unasked) {
            KeyState::Unasked => {}
            KeyState::Tried | KeyState::Awaited => {
                self.queues[queue].waiters.remove(request.arrival);
                self.queues.mark(queue);
            }
            KeyState::Given { access, .. } => {
                self.release(access.claim.expect("the table gave it"), None);
            }
        }
    }

    /// Lets the next few sets in a queue try their other keys before they are served.
    ///
    /// Otherwise each cart with the hot product in it would keep that key for a round trip to fetch
    /// the rest. Such a set has higher keys while it waits for a lower one, which could be part of
    /// a deadlock. So it soon gives them back, and takes none that is wanted here.
    pub(super) fn look_ahead(&mut self, queue: QueueIndex, holds_to_come: usize) {
        let next = self.queues[queue].waiters.waiting().take(holds_to_come.min(FARTHEST_AHEAD));
        let next: SmallVec<RequestIndex, FARTHEST_AHEAD> =
            next.filter(|waiter| self.may_look_ahead(waiter)).map(|it| it.request).collect();
        for index in next {
            self.requests[index].set_has_looked_ahead(true);
            self.join_queues(index, Patience::Probes { is_lowest: false });
            self.timers.set(Owner::Request(index), self.now + SHORT_TURN);
        }
    }

    pub(super) fn end_look_ahead(&mut self, index: RequestIndex) {
        self.requests[index].set_has_looked_ahead(false);
        self.give_back_higher_keys(index);
    }

    fn may_look_ahead(&self, waiter: &Waiter) -> bool {
        let request = &self.requests[waiter.request];
        let unasked = || request.keys().filter(|(_, key)| matches!(key, KeyState::Unasked));
        request.may_look_ahead()
            && unasked().next().is_some()
            && unasked().all(|(queue, _)| self.queues.demand(queue) == 1)
    }
}
