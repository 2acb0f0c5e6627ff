//! Asking for a lock.

use std::{
    fmt,
    pin::Pin,
    task::{Context, Poll, ready},
    time::Duration,
};

use smallvec::SmallVec;
use tracing::Span;

use super::{
    Error, Guard, Hold, Key, Lease, Locker, Options, Wait,
    clock::Moment,
    held_key::{HeldKey, HeldKeys},
    key::NamedKey,
    table::{Accesses, RequestIndex, Table},
    telemetry::{self, Outcome},
};
use crate::{locker::run::scope, store::Mode};

pub(super) type Wanted = SmallVec<NamedKey, 1>;

/// A request for a lock. Adjust it, then [`run`](Self::run) work under it, or await it for a
/// [`Guard`].
///
/// # Errors
///
/// [`Error::Busy`] if someone else had a key for the whole wait, [`Error::Unavailable`] if the store
/// could not say, and the other [`Error`]s as they describe.
///
/// # Cancel safety
///
/// Dropping the future gives up its place, and releases whatever is granted afterwards.
#[derive(Clone)]
#[must_use = "a lock is taken only when the request is awaited"]
pub struct Acquire(Box<Ask>);

/// Boxed, so that no future has to keep room for it while the lock is held.
#[derive(Clone, Debug)]
struct Ask {
    locker: Locker,
    wanted: Wanted,
    options: Options,
    chosen: Chosen,
    owner: Option<Hold>,
}

/// Which options were given by their own setters.
#[derive(Clone, Copy, Debug, Default)]
struct Chosen {
    mode: bool,
    wait: bool,
    lease: bool,
    strict_order: bool,
}

impl Acquire {
    /// A request that has no keys yet.
    pub(crate) fn new(locker: &Locker, options: Options) -> Self {
        let (locker, wanted, chosen) = (locker.clone(), Wanted::new(), Chosen::default());
        Self(Box::new(Ask { locker, wanted, options, chosen, owner: None }))
    }

    pub(crate) fn add(&mut self, key: &Key) {
        self.0.wanted.push(self.0.locker.named(key));
    }

    /// Adds the key that [`Key::new`] would make.
    pub(crate) fn add_id(&mut self, resource: &'static str, id: &str) {
        let prefix = &self.0.locker.engine().settings.prefix;
        self.0.wanted.push(NamedKey::of_id(prefix, resource, id));
    }

    /// How to hold the keys. Default: [`Mode::Exclusive`].
    pub fn mode(mut self, mode: Mode) -> Self {
        (self.0.options.mode, self.0.chosen.mode) = (mode, true);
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
        (self.0.options.wait, self.0.chosen.wait) = (wait.into(), true);
        self
    }

    /// How to keep the keys. Default: the locker's lease, which is 10 s and renewed unless set.
    pub fn lease(mut self, lease: impl Into<Lease>) -> Self {
        (self.0.options.lease, self.0.chosen.lease) = (lease.into(), true);
        self
    }

    /// Sets [`Options::strict_order`]. Default: off.
    pub fn strict_order(mut self) -> Self {
        (self.0.options.strict_order, self.0.chosen.strict_order) = (true, true);
        self
    }

    /// Starts from these options in place of the locker's. The other setters, and `try_lock`, have
    /// their way whether they come before or after.
    pub fn options(mut self, options: Options) -> Self {
        let (Ask { chosen, options: old, .. }, new) = (&*self.0, &options);
        let pick = |is_chosen| if is_chosen { old } else { new };
        self.0.options = Options {
            mode: pick(chosen.mode).mode,
            wait: pick(chosen.wait).wait,
            lease: pick(chosen.lease).lease,
            strict_order: pick(chosen.strict_order).strict_order,
        };
        self
    }

    /// Asks on behalf of the owner of `hold`, so that keys which it already has are re-entered.
    /// [`Hold::lock`] does this. Default: the request is an owner of its own.
    pub fn within(mut self, hold: &Hold) -> Self {
        self.0.owner = Some(hold.clone());
        self
    }

    pub(super) fn for_new_owner(mut self) -> Self {
        self.0.owner = None;
        self
    }

    pub(super) fn locker(&self) -> &Locker {
        &self.0.locker
    }

    pub(super) fn terms(&self) -> &Options {
        &self.0.options
    }
}

impl Ask {
    /// Checks the request, and re-enters the keys that its owner holds.
    fn prepare(&mut self) -> Result<HeldKeys, Error> {
        self.locker.validate(&self.options)?;
        self.wanted.iter().try_for_each(|wanted| wanted.key().validate())?;
        if self.wanted.len() != 1 {
            self.wanted.sort_unstable_by(|a, b| a.name().cmp(b.name()));
            self.wanted.dedup_by(|a, b| a.name() == b.name());
            let (count, limit) = (self.wanted.len(), Key::MAX_SET_LEN);
            if !(1..=limit).contains(&count) {
                return Err(Error::InvalidKey(format!("a set has 1 to {limit} keys, not {count}")));
            }
        }
        scope::check_not_held(&self.locker, &self.wanted, self.options.mode, self.owner.as_ref())?;
        match &self.owner {
            Some(owner) => owner.reenter(&self.locker, &mut self.wanted, self.options.mode),
            None => Ok(HeldKeys::new()),
        }
    }

    fn request(&self, table: &mut Table) -> RequestIndex {
        let keys = self.wanted.iter().map(|wanted| (wanted.name(), wanted.key().resource()));
        table.request(keys, self.options, self.owner.is_some())
    }
}

impl IntoFuture for Acquire {
    type Output = Result<Guard, Error>;
    type IntoFuture = Locking;

    fn into_future(self) -> Locking {
        Locking { request: Some(self.0), reentered: HeldKeys::new(), waiting: None }
    }
}

/// The future of an [`Acquire`].
#[must_use = "futures do nothing unless they are polled"]
pub struct Locking {
    request: Option<Box<Ask>>,
    reentered: HeldKeys,
    waiting: Option<Waiting>,
}

struct Waiting {
    index: RequestIndex,
    since: Moment,
    span: Span,
}

impl Future for Locking {
    type Output = Result<Guard, Error>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let Self { request, reentered, waiting } = &mut *self;
        let asked = request.as_mut().expect("`Locking` was polled after it finished");
        let outcome = match waiting {
            None => ready!(asked.begin(reentered, waiting, cx)),
            Some(wait) => {
                let engine = asked.locker.engine();
                let (_, now, outcome) = engine.poll_request(|_| wait.index, cx.waker());
                let outcome = ready!(outcome);
                asked.report(&wait.span, outcome_of(&outcome), Some(now - wait.since));
                *waiting = None;
                outcome.map(|accesses| (accesses, Some(now)))
            }
        };
        let request = request.take().expect("it was there a moment ago");
        Poll::Ready(request.finish(std::mem::take(reentered), outcome))
    }
}

/// The keys that the table gave, and when, if it was asked.
type Entry = Result<(Accesses, Option<Moment>), Error>;

impl Ask {
    fn begin(
        &mut self,
        reentered: &mut HeldKeys,
        waiting: &mut Option<Waiting>,
        cx: &mut Context<'_>,
    ) -> Poll<Entry> {
        let prepared = self.prepare();
        *reentered =
            prepared.inspect_err(|_| self.report(&Span::none(), Outcome::Invalid, None))?;
        let Some(first) = self.wanted.first() else {
            return Poll::Ready(Ok((Accesses::new(), None)));
        };
        let (engine, name, resource) = (self.locker.engine(), first.name(), first.key().resource());
        let span = telemetry::wait_span(resource, name);
        if self.wanted.len() == 1
            && let Some((access, now)) = engine.enter_at_once(name, resource, &self.options)
        {
            self.report(&span, Outcome::Acquired, None);
            return Poll::Ready(Ok(([access].into(), Some(now))));
        }
        let (index, now, outcome) = engine.poll_request(|table| self.request(table), cx.waker());
        let Poll::Ready(outcome) = outcome else {
            engine.telemetry.meters(resource).wait_began();
            *waiting = Some(Waiting { index, since: now, span });
            return Poll::Pending;
        };
        self.report(&span, outcome_of(&outcome), None);
        Poll::Ready(outcome.map(|accesses| (accesses, Some(now))))
    }

    fn report(&self, span: &Span, outcome: Outcome, waited: Option<Duration>) {
        span.record("outcome", outcome.label());
        if let Some(first) = self.wanted.first() {
            let meters = self.locker.engine().telemetry.meters(first.key().resource());
            meters.wait_ended(outcome, waited);
        }
    }

    fn finish(mut self, mut keys: HeldKeys, entry: Entry) -> Result<Guard, Error> {
        let (mut accesses, entered_at) =
            entry.inspect_err(|_| _ = HeldKey::leave_all(&keys, &self.locker, || None))?;
        let is_mixed = !keys.is_empty() && !self.wanted.is_empty();
        while let Some(access) = accesses.pop() {
            let key = self.wanted.pop().expect("each access is for a key");
            let held = HeldKey::new(key, self.options.mode, access);
            self.owner.iter().for_each(|owner| owner.adopt(&self.locker, &held));
            keys.push(held);
        }
        if keys.len() > 1 {
            keys.sort_unstable_by(|a, b| a.name().cmp(b.name()));
        }
        let guard = Guard::new(Hold::new(self.locker, keys, self.owner), entered_at);
        // A re-entered key may have been lost during the wait for the others.
        if is_mixed && !guard.is_held() { Err(Error::Lost) } else { Ok(guard) }
    }
}

fn outcome_of(outcome: &Result<Accesses, Error>) -> Outcome {
    outcome.as_ref().map_or_else(Outcome::from, |_| Outcome::Acquired)
}

impl Drop for Locking {
    fn drop(&mut self) {
        self.leave(Outcome::Cancelled);
    }
}

impl Locking {
    /// Gives up the place of a request that another's hold serves, and counts it as let in.
    pub(super) fn served_by_another(mut self) {
        self.leave(Outcome::Acquired);
    }

    fn leave(&mut self, outcome: Outcome) {
        if let (Some(request), Some(wait)) = (&self.request, self.waiting.take()) {
            let now = request.locker.engine().change(|table| {
                table.cancel(wait.index);
                table.now()
            });
            request.report(&wait.span, outcome, Some(now - wait.since));
            HeldKey::leave_all(&self.reentered, &request.locker, || None);
        }
    }
}

impl fmt::Debug for Acquire {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl fmt::Debug for Locking {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Locking").field(&self.request).finish()
    }
}
