//! Every decision of a locker, as one state machine that does no I/O and is told the time.
//!
//! - A *ticket* is a request that waits. It has a *spot* in the queue of each key that it asks for.
//! - A *lane* is the local state of one key: that queue, and the claims that serve it.
//! - A *claim* is this instance's place on the key in the store. It belongs to the lane, not to a
//!   ticket, so a request that gives up does not cost the instance its place.
//!
//! Events (a request comes or goes, a hold ends, the store replies, a timer fires) change one of
//! these and mark its lane. [`Table::settle`] then does for each marked lane whatever its state
//! calls for. What the store must be told waits in the outbox, and what tasks must be told in
//! [`Effects`].

mod claim;
mod exchange;
mod lane;
mod look_ahead;
mod queue;
mod ticket;
mod timers;
mod turn;

use std::{collections::VecDeque, hash::RandomState, sync::Arc, task::Waker, time::Duration};

use hashbrown::HashTable;
use slab::Slab;
use smallvec::SmallVec;

use self::{
    claim::Claim, exchange::Outbox, lane::Lane, queue::Spot, ticket::Ticket, timers::Timers,
};
pub(super) use self::{
    exchange::Receipt,
    ticket::{Admission, Admissions},
};
use super::{Error, Settings, clock::Moment, telemetry::Event, validity::Validity};
use crate::store::{Capabilities, InstanceId, StoreError};

/// Room for this many entries is kept when the table falls idle.
const SPARE_ROOM: usize = 4096;

/// Hears of a failed release. Dropping it says that the key was released or passed on.
pub(super) type Confirm = tokio::sync::oneshot::Sender<StoreError>;

pub(super) struct Table {
    instance: InstanceId,
    store_queues: bool,
    store_timeout: Duration,
    max_waiters_per_key: usize,
    max_waiters: usize,

    now: Moment,
    closed: bool,
    failing_until: Option<Moment>,
    claims_made: u64,
    random: fastrand::Rng,

    tickets: Slab<Ticket>,
    spots: Slab<Spot>,
    claims: Slab<Claim>,
    lanes: Slab<Lane>,
    lanes_by_name: HashTable<usize>,
    hasher: RandomState,

    marked: VecDeque<usize>,
    /// Granted claims that may have room for their queue. A lane looks after its exclusive one.
    vacant: VecDeque<usize>,
    timers: Timers,
    outbox: Outbox,
    effects: Effects,
}

/// What must happen once the table is unlocked, because it runs other people's code.
#[derive(Default)]
pub(super) struct Effects {
    pub wakers: SmallVec<[Waker; 1]>,
    pub cut_short: Vec<Arc<Validity>>,
    pub confirmations: Vec<(Confirm, Option<StoreError>)>,
    pub events: Vec<Event>,
}

impl Table {
    pub fn new(instance: InstanceId, settings: &Settings, store: &Capabilities) -> Self {
        Self {
            instance,
            store_queues: store.queues,
            store_timeout: settings.store_timeout,
            max_waiters_per_key: settings.max_waiters_per_key,
            max_waiters: settings.max_waiters,
            now: Moment::START,
            closed: false,
            failing_until: None,
            claims_made: 0,
            random: fastrand::Rng::new(),
            tickets: Slab::new(),
            spots: Slab::new(),
            claims: Slab::new(),
            lanes: Slab::new(),
            lanes_by_name: HashTable::new(),
            hasher: RandomState::new(),
            marked: VecDeque::new(),
            vacant: VecDeque::new(),
            timers: Timers::default(),
            outbox: Outbox::default(),
            effects: Effects::default(),
        }
    }

    pub fn now(&self) -> Moment {
        self.now
    }

    pub fn set_now(&mut self, now: Moment) {
        self.now = now;
    }

    /// Brings every marked lane up to date.
    pub fn settle(&mut self) {
        loop {
            if let Some(claim) = self.vacant.pop_front() {
                self.serve(claim);
            } else if let Some(lane) = self.marked.pop_front() {
                self.advance(lane);
            } else {
                return;
            }
        }
    }

    pub fn take_effects(&mut self) -> Option<Effects> {
        let Effects { wakers, cut_short, confirmations, events } = &self.effects;
        let none = wakers.is_empty()
            && cut_short.is_empty()
            && confirmations.is_empty()
            && events.is_empty();
        (!none).then(|| std::mem::take(&mut self.effects))
    }

    /// Refuses the requests that wait and those to come, except on behalf of running holds.
    pub fn close(&mut self) {
        self.closed = true;
        self.fail_tickets(|ticket| !ticket.nested, &Error::ShuttingDown);
    }

    /// Ends whatever [`Self::close`] left running.
    pub fn abandon(&mut self) {
        self.fail_tickets(|_| true, &Error::ShuttingDown);
        for claim in self.claim_indices() {
            self.lose(claim, "the locker shut down");
        }
    }

    pub fn is_closed(&self) -> bool {
        self.closed
    }

    /// Whether the table is closed, and has nothing left to do.
    pub fn is_finished(&self) -> bool {
        self.closed && self.lanes.is_empty()
    }

    /// Gives back the memory that a burst left unused.
    pub fn shrink(&mut self) {
        if self.tickets.is_empty() && self.tickets.capacity() > SPARE_ROOM {
            (self.tickets, self.spots) = Default::default();
        }
        if self.lanes.is_empty() && self.claims.capacity().max(self.lanes.capacity()) > SPARE_ROOM {
            (self.claims, self.lanes, self.lanes_by_name) = Default::default();
            (self.marked, self.outbox) = Default::default();
        }
    }

    fn claim_indices(&self) -> Vec<usize> {
        self.claims.iter().map(|(index, _)| index).collect()
    }
}
