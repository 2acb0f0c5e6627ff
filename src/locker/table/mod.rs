//! Every decision of a locker, as a state machine that does no I/O and is told the time.
//!
//! | Part | Is |
//! |---|---|
//! | [`request`] | A call that waits for its keys |
//! | [`queue`] | The local state of one key: its [`waiters`], and the claims that serve them |
//! | [`claim`] | This instance's place on a key in the store. The safety argument is there |
//!
//! Each owns its state. A claim belongs to the queue and not to a request, so a request that gives
//! up does not cost the instance its place. [`Table`] only connects the three: [`waiting`] and
//! [`sets`] for requests, [`serving`] for queues, [`exchange`] for claims. [`at_once`] is a
//! short cut through all three.
//!
//! An event (a request comes or goes, a hold ends, the store replies, a timer fires) changes one
//! part and marks its queue. [`Table::catch_up`] then does for each marked queue whatever its state
//! calls for. What the store must be told waits in the outbox of [`claims`], and what tasks must be
//! told in [`Effects`].

mod at_once;
mod claim;
mod claims;
mod exchange;
mod health;
mod index;
mod invariants;
mod outside;
mod pace;
mod queue;
mod request;
mod rota;
mod serving;
mod sets;
mod term;
mod timers;
mod turn;
mod waiters;
mod waiting;

use std::{collections::VecDeque, sync::Arc, task::Waker, time::Duration};

use smallvec::SmallVec;

pub(super) use self::{
    claim::Message,
    index::{ClaimIndex, RequestIndex},
    request::{Access, Accesses},
};
use self::{
    claim::{OwnClaim, Role},
    claims::Claims,
    health::Health,
    index::Arena,
    queue::Queues,
    request::Request,
    rota::Rota,
    timers::{Owner, Timers},
};
use super::{Error, Settings, clock::Moment, telemetry::Event, validity::Validity};
use crate::store::{Capabilities, InstanceId, StoreError};

/// Room for this many entries is kept when the table falls idle.
const SPARE_ROOM: usize = 4096;

/// Hears of a failed release. Dropping it says that the key was released or passed on.
pub(super) type Confirm = tokio::sync::oneshot::Sender<StoreError>;

pub(super) struct Table {
    limits: Limits,
    store_queues: bool,
    now: Moment,
    is_closed: bool,
    random: fastrand::Rng,

    requests: Arena<RequestIndex, Request>,
    arrivals: u64,
    rota: Rota,
    queues: Queues,
    claims: Claims,
    /// Shared claims and permits that may have room. A queue looks after its exclusive claim.
    vacant: VecDeque<ClaimIndex>,
    /// How many withdrawals have not been answered once.
    releasing: usize,

    timers: Timers,
    health: Health,
    /// No crowded key is reported before this.
    quiet_until: Moment,
    effects: Effects,
}

struct Limits {
    store_timeout: Duration,
    waiters_per_key: usize,
    waiters: usize,
}

/// What must happen once the table is unlocked, because it runs other people's code.
#[derive(Default)]
pub(super) struct Effects {
    pub wakers: SmallVec<Waker, 1>,
    pub unused_wakers: Vec<Waker>,
    pub cut_short: Vec<Arc<Validity>>,
    pub confirmations: Vec<(Confirm, Option<StoreError>)>,
    pub events: Vec<Event>,
}

impl Table {
    pub fn new(instance: InstanceId, settings: &Settings, store: &Capabilities) -> Self {
        Self {
            limits: Limits {
                store_timeout: settings.store_timeout,
                waiters_per_key: settings.max_waiters_per_key,
                waiters: settings.max_waiters,
            },
            store_queues: store.queues,
            now: Moment::START,
            is_closed: false,
            random: fastrand::Rng::new(),
            requests: Arena::default(),
            arrivals: 0,
            rota: Rota::new(&settings.prefix),
            queues: Queues::default(),
            claims: Claims::new(instance),
            vacant: VecDeque::new(),
            releasing: 0,
            timers: Timers::default(),
            health: Health::default(),
            quiet_until: Moment::START,
            effects: Effects::default(),
        }
    }

    pub fn now(&self) -> Moment {
        self.now
    }

    pub fn set_now(&mut self, now: Moment) {
        self.now = now;
    }

    /// Brings every marked queue up to date.
    #[inline]
    pub fn catch_up(&mut self) {
        if !self.vacant.is_empty() || self.queues.has_marked() || self.rota.is_asking() {
            self.work_off_changes();
        }
    }

    fn work_off_changes(&mut self) {
        loop {
            if let Some(claim) = self.vacant.pop_front() {
                self.serve(claim);
            } else if let Some(queue) = self.queues.next_marked() {
                self.tend(queue);
            } else if !self.collect_rota() {
                return;
            }
        }
    }

    pub fn next_timer(&self) -> Option<Moment> {
        self.timers.next()
    }

    pub fn fire_timers(&mut self) {
        let now = self.now;
        while let Some(owner) = self.timers.pop_due(now) {
            match owner {
                Owner::Claim(claim) => {
                    let mut random = self.random.fork();
                    self.advance_claim(claim, |claim| claim.on_timer(now, &mut random));
                }
                Owner::Request(request) => self.on_request_timer(request),
                Owner::Rota => self.end_rota_turn(),
                Owner::Strays => self.probe_with_a_stray(),
            }
            self.catch_up();
        }
    }

    pub fn take_effects(&mut self) -> Option<Effects> {
        let Effects { wakers, unused_wakers, cut_short, confirmations, events } = &self.effects;
        let none = wakers.is_empty()
            && unused_wakers.is_empty()
            && cut_short.is_empty()
            && confirmations.is_empty()
            && events.is_empty();
        (!none).then(|| std::mem::take(&mut self.effects))
    }

    /// Refuses the requests that wait and those to come, except on behalf of running holds.
    pub fn close(&mut self) {
        self.is_closed = true;
        self.refuse_requests(|request| !request.is_nested);
        self.retry_strays();
        for claim in self.claims.all().indices() {
            if self.claims[claim].claim.role() == Role::Kept {
                self.change_claim(claim, OwnClaim::forget);
            }
        }
    }

    /// Ends whatever [`Self::close`] left running.
    pub fn abandon(&mut self) {
        self.refuse_requests(|_| true);
        let now = self.now;
        for claim in self.claims.all().indices() {
            self.advance_claim(claim, |claim| claim.lose("the locker shut down", now));
        }
    }

    /// Whether the table is closed, and has nothing left to do. It then stays so.
    pub fn is_finished(&self) -> bool {
        self.is_closed && self.queues.all().is_empty()
    }

    /// Whether the store has yet to answer a release for the first time, or to be sent one.
    pub fn is_releasing(&self) -> bool {
        self.releasing > 0 || self.rota.turn_end().is_some()
    }

    /// Gives back the memory that a burst left unused.
    pub fn shrink(&mut self) {
        if self.requests.is_empty() && self.requests.capacity() > SPARE_ROOM {
            self.requests = Arena::default();
        }
        let room = self.claims.all().capacity().max(self.queues.all().capacity());
        if self.queues.all().is_empty() && room > SPARE_ROOM {
            self.claims.shrink();
            (self.queues, self.timers) = Default::default();
        }
    }

    fn refuse_requests(&mut self, which: impl Fn(&Request) -> bool) {
        for request in self.requests.indices() {
            if which(&self.requests[request]) {
                self.fail(request, Error::ShuttingDown);
            }
        }
    }
}
