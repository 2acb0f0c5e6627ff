//! Requests that wait, for one key or for a set.
//!
//! A set tries all its missing keys at once. When one is taken, the set gives back those that sort
//! after it, waits for that one, and then tries the rest again. So it only ever waits while holding
//! lower keys, and sets cannot deadlock. [`look_ahead`](super::look_ahead) is a brief exception.

use std::{
    sync::Arc,
    task::{Context, Poll, Waker, ready},
    time::Duration,
};

use futures_util::FutureExt;
use smallvec::SmallVec;
use smol_str::SmolStr;
use tokio::sync::oneshot;

use super::{
    Table,
    claim::Phase,
    queue::Spot,
    timers::{Owner, Timer},
};
use crate::{
    locker::{
        Error, Options,
        clock::{FOREVER, Moment},
        validity::Validity,
    },
    store::StoreError,
};

pub(super) struct Ticket {
    pub options: Options,
    /// Asked for on behalf of a running hold.
    pub nested: bool,
    pub parts: SmallVec<[Part; 1]>,
    /// Once in each turn is enough.
    pub has_looked_ahead: bool,
    missing: usize,
    wait: Duration,
    deadline: Moment,
    pub timer: Timer,
    failure: Option<Error>,
    /// Releases that must be done before the failure is told.
    releases: Vec<oneshot::Receiver<StoreError>>,
    waker: Option<Waker>,
}

pub(super) struct Part {
    pub lane: usize,
    state: PartState,
}

#[derive(Default)]
enum PartState {
    #[default]
    Idle,
    Queued(usize),
    Admitted(Admission),
}

/// Leave to hold one key. Hand it back through [`Table::vacate`].
#[derive(Debug)]
pub(in crate::locker) struct Admission {
    pub(super) claim: usize,
    pub fence: i64,
    pub validity: Arc<Validity>,
}

impl Admission {
    const NO_CLAIM: usize = usize::MAX;

    /// Leave that no store gave, and that does not run out.
    pub fn detached(fence: i64) -> Self {
        Self {
            claim: Self::NO_CLAIM,
            fence,
            validity: Arc::new(Validity::until(Moment::START + FOREVER)),
        }
    }

    pub fn claim(&self) -> Option<usize> {
        (self.claim != Self::NO_CLAIM).then_some(self.claim)
    }
}

pub(in crate::locker) type Admissions = SmallVec<[Admission; 1]>;

impl Table {
    /// Starts a request for keys that are sorted and distinct. [`Self::collect`] or
    /// [`Self::cancel`] ends it.
    pub fn request<'a>(
        &mut self,
        keys: impl Iterator<Item = (&'a SmolStr, &'static str)>,
        options: Options,
        nested: bool,
    ) -> usize {
        let own_lane = options.strict_order && !options.wait.is_never();
        let mut crowded = self.tickets.len() >= self.max_waiters;
        let mut parts = SmallVec::new();
        for (name, resource) in keys {
            let (lane, waiters) = self.join_lane(name, resource, own_lane);
            crowded |= waiters > self.max_waiters_per_key;
            parts.push(Part { lane, state: PartState::Idle });
        }
        let wait = match options.wait.is_never() {
            true => self.store_timeout,
            false => options.wait.draw(&mut self.random),
        };
        let ticket = self.tickets.insert(Ticket {
            options,
            nested,
            missing: parts.len(),
            parts,
            has_looked_ahead: false,
            wait,
            deadline: self.now + wait,
            timer: Timer::default(),
            failure: None,
            releases: Vec::new(),
            waker: None,
        });
        if self.closed && !nested {
            self.fail(ticket, Error::ShuttingDown);
        } else if crowded {
            self.fail(ticket, Error::Overloaded);
        } else {
            self.ask_for_the_rest(ticket);
        }
        ticket
    }

    /// Takes the outcome of a request, or arranges for `waker` to hear of it.
    pub fn collect(&mut self, index: usize, waker: &Waker) -> Poll<Result<Admissions, Error>> {
        while let Some(release) = self.tickets[index].releases.last_mut() {
            let _ = ready!(release.poll_unpin(&mut Context::from_waker(waker)));
            self.tickets[index].releases.pop();
        }
        if let Some(failure) = self.tickets[index].failure.take() {
            self.tickets.remove(index);
            return Poll::Ready(Err(failure));
        }
        if self.tickets[index].missing == 0 {
            if self.tickets[index].is_valid_at(self.now) {
                return Poll::Ready(Ok(self.enter(index)));
            }
            // Nothing has run under the lost key, so the request can start over.
            self.give_back(index, 0);
            self.ask_for_the_rest(index);
        }
        let ticket = &mut self.tickets[index];
        if !ticket.waker.as_ref().is_some_and(|known| known.will_wake(waker)) {
            ticket.waker = Some(waker.clone());
        }
        let deadline = ticket.deadline;
        self.set_timer(Owner::Ticket(index), deadline);
        Poll::Pending
    }

    /// Ends a request whose outcome nobody will collect.
    pub fn cancel(&mut self, ticket: usize) {
        self.dissolve(ticket);
        self.tickets.remove(ticket);
    }

    /// Wakes every request that waits.
    pub fn wake_tickets(&mut self) {
        let wakers = self.tickets.iter_mut().filter_map(|(_, ticket)| ticket.waker.take());
        self.effects.wakers.extend(wakers);
    }

    fn enter(&mut self, index: usize) -> Admissions {
        self.clear_timer(Owner::Ticket(index));
        let parts = self.tickets.remove(index).parts;
        let is_set = parts.len() > 1;
        let mut admissions = Admissions::new();
        for Part { lane, state } in parts {
            let PartState::Admitted(admission) = state else { unreachable!("no key is missing") };
            self.start_hold(admission.claim, is_set);
            self.leave_lane(lane);
            admissions.push(admission);
        }
        admissions
    }

    fn ask_for_the_rest(&mut self, index: usize) {
        let ticket = &self.tickets[index];
        let would_wait = !ticket.options.wait.is_never();
        self.ask_for_idle_keys(index, !would_wait || ticket.missing > 1, would_wait);
    }

    pub(super) fn ask_for_idle_keys(&mut self, index: usize, is_try: bool, mut would_wait: bool) {
        for part in 0..self.tickets[index].parts.len() {
            let Part { lane, state: state @ PartState::Idle } =
                &mut self.tickets[index].parts[part]
            else {
                continue;
            };
            let lane = *lane;
            // Only the lowest missing key is sure to be waited for.
            let spot = Spot::new(index, part, is_try, std::mem::take(&mut would_wait));
            let spot = self.lanes[lane].queue.push(&mut self.spots, spot);
            *state = PartState::Queued(spot);
            self.mark(lane);
        }
    }

    /// Gives the key to the ticket that stands at `spot`.
    pub(super) fn admit(&mut self, lane: usize, spot: usize, admission: Admission) {
        let spot = self.lanes[lane].queue.remove(&mut self.spots, spot);
        let ticket = &mut self.tickets[spot.ticket];
        ticket.parts[spot.part].state = PartState::Admitted(admission);
        ticket.missing -= 1;
        if ticket.missing == 0 {
            self.effects.wakers.extend(ticket.waker.take());
        } else if !spot.is_try {
            self.ask_for_the_rest(spot.ticket);
        }
    }

    /// Tells the ticket whose try stands at `spot` that the key is taken.
    pub(super) fn refuse_try(&mut self, lane: usize, spot: usize) {
        let (ticket, part) = (self.spots[spot].ticket, self.spots[spot].part);
        if self.tickets[ticket].options.wait.is_never() {
            self.await_releases(ticket, part);
            return self.fail(ticket, Error::Busy);
        }
        self.lanes[lane].queue.stay(&mut self.spots, spot);
        self.keep_only_lower_keys(ticket);
    }

    /// Gives back the keys above the lowest that the ticket waits for.
    fn keep_only_lower_keys(&mut self, ticket: usize) {
        let waits = |state: &_| matches!(*state, PartState::Queued(at) if !self.spots[at].is_try);
        if let Some(awaited) = self.tickets[ticket].parts.iter().position(|it| waits(&it.state)) {
            self.give_back(ticket, awaited + 1);
        }
    }

    /// Holds back the refusal of a set that does not wait until the keys that it won, or may yet
    /// win, are free again. Otherwise its client's next request could be refused because of them.
    fn await_releases(&mut self, index: usize, refused: usize) {
        let Ticket { parts, releases, .. } = &mut self.tickets[index];
        for (_, part) in parts.iter().enumerate().filter(|&(part, _)| part != refused) {
            let lane = &self.lanes[part.lane];
            let claim = match &part.state {
                PartState::Admitted(admission) => Some(admission.claim),
                _ => lane.asking.first().copied().filter(|_| lane.queue.len() == 1),
            };
            if let Some(claim) = claim.map(|claim| &mut self.claims[claim])
                && claim.confirm.is_none()
                && !matches!(claim.phase, Phase::Lost { .. })
            {
                let (confirm, release) = oneshot::channel();
                claim.confirm = Some(confirm);
                releases.push(release);
            }
        }
    }

    pub(super) fn on_ticket_timer(&mut self, index: usize) {
        let ticket = &self.tickets[index];
        if ticket.missing == 0 {
            return;
        }
        if self.now < ticket.deadline {
            // The turn in which it looked ahead is over.
            self.set_timer(Owner::Ticket(index), ticket.deadline);
            self.tickets[index].has_looked_ahead = false;
            return self.keep_only_lower_keys(index);
        }
        let trouble = (ticket.parts.iter())
            .filter(|part| matches!(part.state, PartState::Queued(_)))
            .find_map(|part| self.store_trouble(part.lane, ticket.wait));
        self.fail(index, trouble.map_or(Error::Busy, Error::Unavailable));
    }

    pub fn fail(&mut self, index: usize, failure: Error) {
        self.dissolve(index);
        let ticket = &mut self.tickets[index];
        ticket.failure.get_or_insert(failure);
        self.effects.wakers.extend(ticket.waker.take());
    }

    pub(super) fn fail_tickets(&mut self, which: impl Fn(&Ticket) -> bool, failure: &Error) {
        let tickets = self.tickets.iter().filter(|(_, ticket)| which(ticket));
        for ticket in tickets.map(|(index, _)| index).collect::<Vec<_>>() {
            self.fail(ticket, failure.clone());
        }
    }

    /// Leaves the ticket with no keys, no spots and no timer.
    fn dissolve(&mut self, ticket: usize) {
        self.clear_timer(Owner::Ticket(ticket));
        self.give_back(ticket, 0);
        for part in std::mem::take(&mut self.tickets[ticket].parts) {
            self.leave_lane(part.lane);
        }
    }

    /// Gives up the keys and spots from part `first` on.
    fn give_back(&mut self, ticket: usize, first: usize) {
        for part in first..self.tickets[ticket].parts.len() {
            let Part { lane, state } = &mut self.tickets[ticket].parts[part];
            let lane = *lane;
            match std::mem::take(state) {
                PartState::Idle => {}
                PartState::Queued(spot) => {
                    self.lanes[lane].queue.remove(&mut self.spots, spot);
                    self.mark(lane);
                }
                PartState::Admitted(admission) => {
                    self.tickets[ticket].missing += 1;
                    self.vacate(admission.claim, None);
                }
            }
        }
    }
}

impl Ticket {
    fn is_valid_at(&self, now: Moment) -> bool {
        self.parts.iter().all(|part| match &part.state {
            PartState::Admitted(admission) => admission.validity.holds_at(now),
            PartState::Idle | PartState::Queued(_) => false,
        })
    }
}
