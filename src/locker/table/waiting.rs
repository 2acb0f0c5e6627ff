//! A request from its arrival until it enters or is refused.
//!
//! Its wait bounds the time behind other holders. After that it is in the position of a request
//! that does not wait: it is refused once a key is known to be taken, and otherwise the store has
//! its time limit to answer. So a key that is on its way to a request is not wasted.

use std::{
    task::{Poll, Waker, ready},
    time::Duration,
};

use smol_str::SmolStr;
use tokio::sync::oneshot;

use super::{
    Table,
    index::{QueueIndex, RequestIndex},
    request::{Access, Accesses, KeyState, Request},
    timers::Owner,
    waiters::{Arrival, Patience, Waiter},
};
use crate::{
    locker::{Error, Options, telemetry::Event},
    store::StoreError,
};

/// With a shorter lease, a runtime that is merely busy should not cost a request its keys.
const SHORTEST_STALL: Duration = Duration::from_secs(1);
const LONG_QUEUE: usize = 1000;
const CROWD_REPORT_PAUSE: Duration = Duration::from_secs(10);
/// The mean of [`Table::overtime`], in round trips.
const OVERTIME: f64 = 4.0;

impl Table {
    /// Starts a request for keys that are sorted and distinct. [`Self::collect`] or
    /// [`Self::cancel`] ends it.
    pub fn request<'a>(
        &mut self,
        keys: impl Iterator<Item = (&'a SmolStr, &'static str)>,
        options: Options,
        is_nested: bool,
    ) -> RequestIndex {
        let is_too_late = self.is_finished() || self.is_closed && !is_nested;
        let has_own_place = options.strict_order && !options.wait.is_never();
        let mut deadline = self.now + options.wait.draw(&mut self.random);
        if has_own_place {
            deadline = deadline + self.overtime();
        }
        let queues = keys.map(|(name, resource)| self.queues.attach(name, resource, has_own_place));
        self.arrivals += 1;
        let arrival = Arrival(self.arrivals);
        let request = Request::new(queues, options, is_nested, arrival, self.now, deadline);
        let demands = request.keys().map(|(queue, _)| (self.queues.demand(queue), queue));
        let (demand, busiest) = demands.max().expect("a request has a key");
        let is_crowded =
            demand > self.limits.waiters_per_key || self.requests.len() >= self.limits.waiters;
        if is_crowded || demand >= LONG_QUEUE {
            self.report_crowd(busiest, is_crowded);
        }
        let index = self.requests.insert(request);
        if is_too_late {
            self.fail(index, Error::ShuttingDown);
        } else if is_crowded {
            self.fail(index, Error::Overloaded);
        } else if self.requests[index].len() == 1 || !self.join_rota(index) {
            self.ask_for_missing_keys(index);
        }
        index
    }

    fn report_crowd(&mut self, queue: QueueIndex, is_refusing: bool) {
        if self.now >= self.quiet_until {
            self.quiet_until = self.now + CROWD_REPORT_PAUSE;
            let (resource, name) =
                (self.queues[queue].resource(), self.queues[queue].name().clone());
            let waiters = self.queues.demand(queue);
            self.effects.events.push(Event::Crowded { resource, name, waiters, is_refusing });
        }
    }

    /// How much longer a request with a place of its own in the store waits.
    ///
    /// In an overloaded line the front is whoever runs out of time next. If all did so punctually,
    /// every grant would go to a claim whose withdrawal is already on its way. A time with no
    /// memory leaves the front a few round trips more, however many arrive on however many instances.
    fn overtime(&mut self) -> Duration {
        let round_trips = -OVERTIME * (1.0 - self.random.f64()).ln();
        self.health.round_trip().mul_f64(round_trips).min(self.limits.store_timeout)
    }

    /// Takes the outcome of a request, or arranges for `waker` to hear of it.
    pub fn collect(&mut self, index: RequestIndex, waker: &Waker) -> Poll<Result<Accesses, Error>> {
        if let Some(error) = ready!(self.requests[index].poll_failure(waker)) {
            self.requests.remove(index);
            return Poll::Ready(Err(error));
        }
        let request = &self.requests[index];
        if request.has_every_key() {
            let is_assured = |claim| self.claims[claim].claim.is_assured(self.now);
            if request.keys().all(|(_, key)| key.claim().is_some_and(is_assured)) {
                return Poll::Ready(Ok(self.enter(index)));
            }
            // Nothing has run under the doubtful key, so the request can start over.
            self.give_back_from(index, 0);
            self.ask_for_missing_keys(index);
        } else if request.is_stalled() {
            self.requests[index].resume(self.now);
            self.ask_for_missing_keys(index);
        }
        let request = &mut self.requests[index];
        self.effects.unused_wakers.extend(request.set_waker(waker));
        let first_answer_by = request.arrived_at + self.limits.store_timeout;
        let at = match request.is_patient() {
            true => request.deadline,
            false if self.now < first_answer_by => first_answer_by,
            false => request.deadline + self.limits.store_timeout,
        };
        self.timers.set(Owner::Request(index), at);
        Poll::Pending
    }

    /// Ends a request whose outcome nobody will collect.
    pub fn cancel(&mut self, index: RequestIndex) {
        self.let_go_of_keys(index);
        // Dropping a waker can run anything, so that waits until the table is unlocked.
        self.effects.unused_wakers.extend(self.requests.remove(index).take_waker());
    }

    pub fn fail(&mut self, index: RequestIndex, error: Error) {
        self.fail_after(index, error, Vec::new());
    }

    /// Wakes every request that waits.
    pub fn wake_requests(&mut self) {
        for index in self.requests.indices() {
            self.effects.wakers.extend(self.requests[index].take_waker());
        }
    }

    fn enter(&mut self, index: RequestIndex) -> Accesses {
        self.timers.clear(Owner::Request(index));
        let mut request = self.requests.remove(index);
        let (is_set, now) = (request.len() > 1, self.now);
        let mut accesses = Accesses::new();
        for (queue, key) in request.take_keys() {
            let KeyState::Given { access, .. } = key else { unreachable!("no key is missing") };
            let claim = access.claim.expect("the table gave it");
            self.change_claim(claim, |claim| claim.start_hold(is_set, now));
            self.queues.detach(queue);
            accesses.push(access);
        }
        accesses
    }

    /// Gives a waiter the key of `queue`.
    pub(super) fn give_key(&mut self, queue: QueueIndex, waiter: Waiter, access: Access) {
        self.queues[queue].waiters.remove(waiter.arrival());
        let request = &mut self.requests[waiter.request];
        let was_awaited = matches!(request.key(waiter.position).1, KeyState::Awaited);
        request.set_key(waiter.position, KeyState::Given { access, was_awaited });
        if request.has_every_key() {
            request.collect_by = self.now + request.options.lease.length().max(SHORTEST_STALL);
            // One that has no waker yet is being polled right now.
            if let Some(waker) = request.take_waker() {
                self.timers.set(Owner::Request(waiter.request), request.collect_by);
                self.effects.wakers.push(waker);
            }
        } else if was_awaited {
            self.ask_for_missing_keys(waiter.request);
        }
    }

    /// Tells a waiter that only tries that the key of `queue` is taken.
    pub(super) fn refuse_try(&mut self, queue: QueueIndex, waiter: Waiter) {
        if waiter.patience != Patience::GivesUp {
            return self.await_key(waiter.request, waiter.position);
        }
        let trouble = self.trouble(queue, self.limits.store_timeout);
        let releases = match self.requests[waiter.request].options.wait.is_never() {
            true => self.watch_releases(waiter.request),
            false => Vec::new(),
        };
        // A request that does not wait expects to be refused.
        if trouble.is_none() && !self.requests[waiter.request].options.wait.is_never() {
            self.report_crowd(queue, true);
        }
        self.fail_after(waiter.request, trouble.map_or(Error::Busy, Error::Unavailable), releases);
    }

    /// The releases of the keys that a set won, or may yet win. If it does not wait, it is refused
    /// only after them, or its client's next request could be refused because of them.
    fn watch_releases(&mut self, index: RequestIndex) -> Vec<oneshot::Receiver<StoreError>> {
        let mut releases = Vec::new();
        for (queue, key) in self.requests[index].keys() {
            let queue = &self.queues[queue];
            let may_be_won = |&claim: &_| {
                let asking = self.claims[claim].claim.asking();
                queue.waiters.len() == 1 && asking.is_some_and(|it| it.sighting().is_none())
            };
            let claim = key.claim().or_else(|| queue.asking().first().copied().filter(may_be_won));
            if let Some(slot) = claim.map(|claim| &mut self.claims[claim])
                && slot.confirm.is_none()
                && (slot.claim.turn().is_some() || slot.claim.asking().is_some())
            {
                let (confirm, release) = oneshot::channel();
                slot.confirm = Some(Box::new(confirm));
                releases.push(release);
            }
        }
        releases
    }

    pub(super) fn on_request_timer(&mut self, index: RequestIndex) {
        let (request, now) = (&self.requests[index], self.now);
        let (deadline, patience) = (request.deadline, self.limits.store_timeout);
        if request.has_every_key() {
            if now < request.collect_by {
                return self.timers.set(Owner::Request(index), request.collect_by);
            }
            // Its runtime is blocked, say, while the keys would be renewed for it.
            self.give_back_from(index, 0);
            return self.requests[index].stall();
        }
        if request.is_patient() && now < deadline {
            self.timers.set(Owner::Request(index), deadline);
            return self.end_look_ahead(index);
        }
        let (first_answer_by, last_answer_by) =
            (request.arrived_at + patience, deadline + patience);
        if now >= first_answer_by {
            let is_over = now >= last_answer_by;
            let patience = if is_over { Duration::ZERO } else { patience };
            let queued = request.keys().filter(|(_, key)| key.is_queued());
            let trouble = queued.filter_map(|(queue, _)| self.trouble(queue, patience)).next();
            if trouble.is_some() || is_over {
                return self.fail(index, trouble.map_or(Error::Busy, Error::Unavailable));
            }
        }
        let at = if now < first_answer_by { first_answer_by } else { last_answer_by };
        self.timers.set(Owner::Request(index), at);
        if self.requests[index].is_patient() {
            self.end_wait(index);
        }
    }

    fn end_wait(&mut self, index: RequestIndex) {
        self.unpark(index);
        let request = &mut self.requests[index];
        request.end_wait();
        for (queue, _) in request.keys().filter(|(_, key)| key.is_queued()) {
            self.queues[queue].waiters.set_patience(request.arrival, Patience::GivesUp);
            self.queues.mark(queue);
        }
    }

    /// What keeps a queue waiting, if it is the store and not another holder.
    fn trouble(&self, queue: QueueIndex, patience: Duration) -> Option<StoreError> {
        let claim = &self.claims[*self.queues[queue].asking().first()?].claim;
        claim.asking()?.trouble(patience, self.now)
    }

    /// Fails the requests in a queue that `which` picks.
    pub(super) fn fail_waiters(
        &mut self,
        queue: QueueIndex,
        which: impl Fn(&Request) -> bool,
        error: &Error,
    ) {
        let requests = self.queues[queue].waiters.iter().map(|waiter| waiter.request);
        for index in requests.filter(|&it| which(&self.requests[it])).collect::<Vec<_>>() {
            self.fail(index, error.clone());
        }
    }

    fn fail_after(
        &mut self,
        index: RequestIndex,
        error: Error,
        releases: Vec<oneshot::Receiver<StoreError>>,
    ) {
        self.let_go_of_keys(index);
        let request = &mut self.requests[index];
        request.fail(error, releases);
        self.effects.wakers.extend(request.take_waker());
    }

    /// Leaves the request with no keys, no places and no timer.
    fn let_go_of_keys(&mut self, index: RequestIndex) {
        self.timers.clear(Owner::Request(index));
        self.give_back_from(index, 0);
        self.requests[index].take_keys().for_each(|(queue, _)| self.queues.detach(queue));
    }
}
