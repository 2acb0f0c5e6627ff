//! Asking for a lock.

use std::{
    fmt,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
};

use super::clock::Moment;
use smallvec::SmallVec;
use smol_str::SmolStr;
use tracing::{Span, field::Empty};

use super::{
    Error, Guard, Hold, Key, Lease, Locker, Options, Wait,
    seat::{Seat, Seats},
    table::{Admissions, Table},
    telemetry::{Meters, Outcome},
};
use crate::store::Mode;

/// Keys, each with its name in the store.
pub(super) type Wanted = SmallVec<[(SmolStr, Key); 1]>;

/// A request for a lock. Adjust it, then await it for a [`Guard`].
///
/// # Errors
///
/// [`Error::Busy`] if someone else had a key for the whole wait, [`Error::Unavailable`] if the store
/// could not say, and the other [`Error`]s as they describe.
///
/// # Cancel safety
///
/// Dropping the future gives up its place, and releases whatever is granted afterwards.
#[derive(Debug)]
#[must_use = "a lock is taken only when the request is awaited"]
pub struct Acquire {
    locker: Locker,
    wanted: Wanted,
    options: Options,
    owner: Option<Hold>,
}

impl Acquire {
    pub(super) fn new(locker: &Locker, keys: impl IntoIterator<Item = Key>) -> Self {
        let wanted = keys.into_iter().map(|key| (locker.name_of(&key), key)).collect();
        Self { locker: locker.clone(), wanted, options: locker.options(), owner: None }
    }

    /// How to hold the keys. Default: [`Mode::Exclusive`].
    pub fn mode(mut self, mode: Mode) -> Self {
        self.options.mode = mode;
        self
    }

    /// Holds the keys as a reader: beside other readers, and never beside a writer.
    pub fn shared(self) -> Self {
        self.mode(Mode::Shared)
    }

    /// Takes one of `permits` places, counted across all instances.
    pub fn permits(self, permits: u32) -> Self {
        self.mode(Mode::Permits(permits))
    }

    /// How long to wait. Default: the locker's, which is 5 s unless set.
    pub fn wait(mut self, wait: impl Into<Wait>) -> Self {
        self.options.wait = wait.into();
        self
    }

    /// How to keep the keys. Default: the locker's lease, which is 10 s and renewed unless set.
    pub fn lease(mut self, lease: impl Into<Lease>) -> Self {
        self.options.lease = lease.into();
        self
    }

    /// Sets [`Options::strict_order`]. Default: off.
    pub fn strict_order(mut self) -> Self {
        self.options.strict_order = true;
        self
    }

    /// Replaces all the options at once.
    pub fn options(mut self, options: Options) -> Self {
        self.options = options;
        self
    }

    /// Asks on behalf of the owner of `hold`, so that keys which it already has are re-entered.
    /// [`Hold::lock`] does this. Default: the request is an owner of its own.
    pub fn within(mut self, hold: &Hold) -> Self {
        self.owner = Some(hold.clone());
        self
    }

    /// Checks the request, and re-enters the keys that its owner holds.
    fn prepare(&mut self) -> Result<Seats, Error> {
        self.locker.validate(&self.options)?;
        self.wanted.iter().try_for_each(|(_, key)| key.validate())?;
        if self.wanted.len() != 1 {
            self.wanted.sort_unstable_by(|a, b| a.0.cmp(&b.0));
            self.wanted.dedup_by(|a, b| a.0 == b.0);
            let (count, limit) = (self.wanted.len(), Key::MAX_SET_LEN);
            if !(1..=limit).contains(&count) {
                return Err(Error::InvalidKey(format!("a set has 1 to {limit} keys, not {count}")));
            }
        }
        match &self.owner {
            Some(owner) => owner.reenter(&self.locker, &mut self.wanted, self.options.mode),
            None => Ok(Seats::new()),
        }
    }

    fn request(&self, table: &mut Table) -> usize {
        let keys = self.wanted.iter().map(|(name, key)| (name, key.resource()));
        table.request(keys, self.options, self.owner.is_some())
    }
}

impl IntoFuture for Acquire {
    type Output = Result<Guard, Error>;
    type IntoFuture = Locking;

    fn into_future(self) -> Locking {
        Locking { request: self, reentered: Seats::new(), state: State::New }
    }
}

/// The future of an [`Acquire`].
#[must_use = "futures do nothing unless they are polled"]
pub struct Locking {
    request: Acquire,
    reentered: Seats,
    state: State,
}

enum State {
    New,
    Waiting { ticket: usize, since: Moment, meters: Meters, span: Span },
    Done,
}

impl Future for Locking {
    type Output = Result<Guard, Error>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let this = &mut *self;
        let ticket = match this.state {
            State::New => return this.begin(cx),
            State::Waiting { ticket, .. } => ticket,
            State::Done => panic!("`Locking` was polled after it finished"),
        };
        let (_, now, outcome) = this.request.locker.engine().poll_ticket(|_| ticket, cx.waker());
        outcome.map(|outcome| {
            let meters = this.end_wait(outcome_of(&outcome), now).expect("it was waiting");
            this.finish(outcome, Some((meters, now)))
        })
    }
}

impl Locking {
    fn begin(&mut self, cx: &mut Context<'_>) -> Poll<Result<Guard, Error>> {
        self.state = State::Done;
        let resource = self.request.wanted.first().map(|(_, key)| key.resource());
        let prepared = self.request.prepare();
        let engine = self.request.locker.engine();
        match prepared {
            Ok(reentered) => self.reentered = reentered,
            Err(error) => {
                if let Some(resource) = resource {
                    engine.telemetry.meters(resource).wait_ended(Outcome::Invalid, None);
                }
                return Poll::Ready(Err(error));
            }
        }
        let Some((name, key)) = self.request.wanted.first() else {
            return Poll::Ready(self.finish(Ok(Admissions::new()), None));
        };
        let (resource, name) = (key.resource(), name.as_str());
        let meters = engine.telemetry.meters(resource);
        let span = tracing::info_span!("lock.wait", resource, key = name, outcome = Empty);
        let (ticket, now, outcome) =
            engine.poll_ticket(|table| self.request.request(table), cx.waker());
        let Poll::Ready(outcome) = outcome else {
            meters.wait_began();
            self.state = State::Waiting { ticket, since: now, meters, span };
            return Poll::Pending;
        };
        span.record("outcome", outcome_of(&outcome).label());
        meters.wait_ended(outcome_of(&outcome), None);
        Poll::Ready(self.finish(outcome, Some((meters, now))))
    }

    fn end_wait(&mut self, outcome: Outcome, now: Moment) -> Option<Meters> {
        let State::Waiting { since, meters, span, .. } =
            std::mem::replace(&mut self.state, State::Done)
        else {
            return None;
        };
        span.record("outcome", outcome.label());
        meters.wait_ended(outcome, Some(now - since));
        Some(meters)
    }

    fn finish(
        &mut self,
        outcome: Result<Admissions, Error>,
        timing: Option<(Meters, Moment)>,
    ) -> Result<Guard, Error> {
        let admissions = outcome.inspect_err(|_| self.leave_reentered())?;
        let Acquire { locker, wanted, options, owner } = &mut self.request;
        let mut seats = std::mem::take(&mut self.reentered);
        let is_mixed = !seats.is_empty() && !wanted.is_empty();
        seats.extend(std::iter::zip(wanted.drain(..), admissions).map(
            |((name, key), admission)| Arc::new(Seat::new(name, key, options.mode, admission)),
        ));
        seats.sort_unstable_by(|a, b| a.name.cmp(&b.name));
        let guard = Guard::new(Hold::new(locker.clone(), seats, owner.take()), timing);
        // A re-entered key may have been lost during the wait for the others.
        if is_mixed && !guard.is_held() { Err(Error::Lost) } else { Ok(guard) }
    }

    fn leave_reentered(&mut self) {
        let seats = std::mem::take(&mut self.reentered);
        if !seats.is_empty() {
            Seat::leave_all(&seats, &self.request.locker, || None);
        }
    }
}

fn outcome_of(outcome: &Result<Admissions, Error>) -> Outcome {
    outcome.as_ref().map_or_else(Outcome::from, |_| Outcome::Acquired)
}

impl Drop for Locking {
    fn drop(&mut self) {
        if let State::Waiting { ticket, .. } = self.state {
            let now = self.request.locker.engine().change(|table| {
                table.cancel(ticket);
                table.now()
            });
            self.end_wait(Outcome::Cancelled, now);
            self.leave_reentered();
        }
    }
}

impl fmt::Debug for Locking {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Locking").field(&self.request).finish()
    }
}
