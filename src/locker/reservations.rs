//! Locks that are left in the store.
//!
//! A reservation is a claim with a random id and no instance behind it, and that id is its token.
//! Whoever confirms or releases it first takes an ordinary lock that is named after it, so that a
//! double click, or a cancellation beside a payment, cannot act on it twice at once.

use std::{fmt::Display, time::Duration};

use smol_str::SmolStr;
use tokio::{sync::oneshot, time::sleep};

use super::{
    Error, Guard, Hold, Key, Lease, Locker, NOT_A_LOCKER,
    held_key::{HeldKey, HeldKeys},
    random,
};
use crate::store::{Action, ClaimId, FENCES_PER_GRANT, InstanceId, Mode, Op, Reply, StoreError};

/// Reserves the things of one kind in one request, for a later request on any instance to confirm,
/// extend or release. Made by [`Locker::reservations`].
///
/// A reservation holds its key exclusively, against ordinary locks too. Nobody renews it, and no
/// shutdown waits for it.
///
/// ```
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> Result<(), tower::BoxError> {
/// # use std::time::Duration;
/// # use tower_lock::{Error, Hold, Locker};
/// # let locker = Locker::memory();
/// # async fn sell(_fence: i64) -> Result<(), Error> { Ok(()) }
/// let seats = locker.reservations("seat")?;
/// let token = seats.reserve("B12", Duration::from_mins(10)).await?.token;
///
/// seats.confirm("B12", &token, async |hold: Hold| sell(hold.fence()).await).await??;
/// assert!(matches!(seats.release("B12", &token).await, Err(Error::StaleToken)));
/// # Ok(()) }
/// ```
#[derive(Clone, Debug)]
pub struct Reservations {
    locker: Locker,
    resource: &'static str,
}

/// A key that stays taken until its time is up, or its token is used.
#[derive(Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Reservation {
    /// 32 hexadecimal digits that cannot be guessed. Whoever has them can confirm or release the reservation.
    pub token: String,
    /// As [`Hold::fence`]. The hold that confirms the reservation has the same.
    pub fence: i64,
}

/// One reservation's claim in the store.
#[derive(Clone)]
struct Reserved {
    locker: Locker,
    key: Key,
    id: ClaimId,
}

impl Locker {
    /// The reservations of the things called `resource`.
    ///
    /// # Errors
    ///
    /// [`Error::InvalidSettings`] on a store whose claims end with their instance, and
    /// [`Error::InvalidKey`] for an impossible resource name.
    pub fn reservations(&self, resource: &'static str) -> Result<Reservations, Error> {
        Key::new(resource, "id").validate()?;
        if !self.engine().capabilities.lasting_claims {
            let problem = "reservations need a store whose locks can outlive an instance";
            return Err(Error::InvalidSettings(problem.to_owned()));
        }
        Ok(Reservations { locker: self.clone(), resource })
    }
}

impl Reservations {
    /// Takes the key of `id` for `time`, from 10 ms to 7 days, without waiting for it.
    ///
    /// # Errors
    ///
    /// [`Error::Busy`] if the key is reserved or held, and the other [`Error`]s as they describe.
    ///
    /// # Cancel safety
    ///
    /// If the future is dropped, the key may stay reserved for `time`, as when a token is lost.
    pub async fn reserve(&self, id: impl Display, time: Duration) -> Result<Reservation, Error> {
        let first = self.claim(id, new_id())?;
        self.check_time(time)?;
        let engine = self.locker.engine();
        if engine.closed.is_cancelled() {
            return Err(Error::ShuttingDown);
        }
        // A hold that has just ended here is no reason for a refusal.
        let (name, give_up_at) = (first.name(), engine.clock.now() + engine.settings.store_timeout);
        while engine.change(|table| table.is_releasing_key(&name) && table.now() < give_up_at) {
            sleep(Duration::from_millis(1)).await;
        }
        match first.place(None, time).await {
            // Under a new id, so that a late first try cannot revive a token that has been used.
            Err(error) if is_transient(&error) => {
                Reserved { id: new_id(), ..first.clone() }.place(Some(&first), time).await
            }
            outcome => outcome,
        }
    }

    /// Makes the reservation last for at least `time` from now.
    ///
    /// # Errors
    ///
    /// [`Error::StaleToken`] if it has ended, and the other [`Error`]s as they describe.
    pub async fn extend(&self, id: impl Display, token: &str, time: Duration) -> Result<(), Error> {
        self.check_time(time)?;
        self.find(id, token)?.renew(time).await.map(drop)
    }

    /// Ends the reservation, after any confirmation of it that is under way.
    ///
    /// # Errors
    ///
    /// [`Error::StaleToken`] if it has ended already, and the other [`Error`]s as they describe.
    pub async fn release(&self, id: impl Display, token: &str) -> Result<(), Error> {
        let reserved = self.find(id, token)?;
        let alone = reserved.sole_use();
        let release = async move |_| {
            reserved.renew(reserved.lease().length()).await?;
            Spent(Some(reserved)).withdraw().await;
            Ok(())
        };
        alone.run(release).await?
    }

    /// Runs `work` under the reservation, with the promises of [`Acquire::run`](super::Acquire::run),
    /// and ends the reservation if the work returns `Ok`.
    ///
    /// The key is renewed while the work runs. If that fails, as when a card is declined, the
    /// reservation stands for the rest of its time, and the token can be used again. So it can if this
    /// instance dies, or is cut off for a lease, between the work and its end: record the token
    /// with the sale, under a unique constraint.
    ///
    /// # Errors
    ///
    /// [`Error::StaleToken`] if the reservation has ended, and otherwise as `Acquire::run`.
    pub async fn confirm<F, Fut, T, E>(
        &self,
        id: impl Display,
        token: &str,
        work: F,
    ) -> Result<Result<T, E>, Error>
    where
        F: FnOnce(Hold) -> Fut + Send + 'static,
        Fut: Future<Output = Result<T, E>> + Send + 'static,
        T: Send + 'static,
        E: Send + 'static,
    {
        let reserved = self.find(id, token)?;
        let alone = reserved.sole_use();
        let (tell, mut told) = oneshot::channel();
        let confirm = async move |outer: Hold| {
            let outcome = reserved.take_over(outer.clone()).await?.run(work).await?;
            let spent = outcome.is_ok().then(|| Spent(Some(reserved)));
            let _ = tell.send(outcome);
            if let Some(spent) = spent {
                spent.withdraw().await;
            }
            Ok(())
        };
        let ended = alone.run(confirm).await.and_then(|ended| ended);
        told.try_recv().map_err(|_| ended.expect_err("the work has told its outcome"))
    }

    fn find(&self, id: impl Display, token: &str) -> Result<Reserved, Error> {
        let claim = token.trim().parse::<ClaimId>().ok();
        self.claim(
            id,
            claim.filter(|it| it.instance.0 & NOT_A_LOCKER != 0).ok_or(Error::StaleToken)?,
        )
    }

    fn claim(&self, id: impl Display, claim: ClaimId) -> Result<Reserved, Error> {
        let key = Key::new(self.resource, id);
        key.validate().map(|()| Reserved { locker: self.locker.clone(), key, id: claim })
    }

    fn check_time(&self, time: Duration) -> Result<(), Error> {
        self.locker.validate(&super::Options { lease: time.into(), ..self.locker.options() })
    }
}

const RETRY_PAUSE: Duration = Duration::from_millis(50);

impl Reserved {
    /// The lock on using the token. It is named after the half that inspection shows anyway.
    fn sole_use(&self) -> super::Acquire {
        self.locker.lock(("reservation", self.id.instance)).lease(self.lease())
    }

    fn lease(&self) -> Lease {
        self.locker.options().lease.keep_after(Duration::ZERO)
    }

    /// Has the locker renew the claim for as long as the guard lives.
    async fn take_over(&self, owner: Hold) -> Result<Guard, Error> {
        let (engine, lease) = (self.locker.engine(), self.lease());
        let sent_at = engine.clock.now();
        let reply = self.renew(lease.length()).await?;
        let name = self.name();
        let (access, now) = engine.change(|table| {
            // It is spent, though the store has not heard of that yet.
            if table.is_withdrawing(self.id) {
                return Err(Error::StaleToken);
            }
            let access = table.borrow(&name, self.key.resource(), self.id, lease, sent_at, reply);
            Ok((access, table.now()))
        })?;
        let too_slow = || StoreError::transient("it answers slower than the lease");
        let named = self.locker.named(&self.key);
        let held = HeldKey::new(named, Mode::Exclusive, access.ok_or_else(too_slow)?);
        owner.adopt(&self.locker, &held);
        let keys = HeldKeys::from([held]);
        Ok(Guard::new(Hold::new(self.locker.clone(), keys, Some(owner)), Some(now)))
    }

    async fn renew(&self, time: Duration) -> Result<Reply, Error> {
        match self.apply(Action::Renew, time).await? {
            granted @ Reply::Granted { .. } => Ok(granted),
            _ => Err(Error::StaleToken),
        }
    }

    async fn withdraw(&self) -> Result<(), Error> {
        self.apply(Action::Withdraw, self.lease().length()).await.map(drop)
    }

    async fn place(&self, instead_of: Option<&Self>, time: Duration) -> Result<Reservation, Error> {
        let earlier = instead_of.map(|earlier| earlier.op(Action::Withdraw, time));
        match self.send(earlier.into_iter().chain([self.op(Action::Try, time)]).collect()).await {
            Ok(Reply::Granted { grant, .. }) => {
                let fence = (grant * FENCES_PER_GRANT) as i64;
                Ok(Reservation { token: self.id.to_string(), fence })
            }
            Ok(_) => Err(Error::Busy),
            Err(error) => {
                // It may have been placed all the same.
                self.disown(time);
                Err(error)
            }
        }
    }

    /// Has the locker withdraw the claim, trying for up to `time`.
    fn disown(&self, time: Duration) {
        let (name, resource, lease) = (self.name(), self.key.resource(), Lease::fixed(time));
        self.locker.engine().change(|table| table.disown(&name, resource, self.id, lease));
    }

    async fn apply(&self, action: Action, time: Duration) -> Result<Reply, Error> {
        match self.send(vec![self.op(action, time)]).await {
            // A first failure may only be a connection that had gone stale.
            Err(error) if is_transient(&error) => self.send(vec![self.op(action, time)]).await,
            outcome => outcome,
        }
    }

    /// Returns the reply to the last operation.
    async fn send(&self, batch: Vec<Op>) -> Result<Reply, Error> {
        let call = self.locker.call_store(async move |engine| {
            engine.apply(&batch).await?.pop().expect("the batch is not empty")
        });
        call.await
    }

    fn op(&self, action: Action, time: Duration) -> Op {
        Op::named(action, self.name(), self.id, Mode::Exclusive, Lease::fixed(time).length())
    }

    fn name(&self) -> SmolStr {
        self.locker.name_of(&self.key)
    }
}

/// A reservation that has to end. Nobody else may use its token until the store has heard, or a late
/// withdrawal could take the key from under them. Dropped before that, it leaves the rest to the locker.
struct Spent(Option<Reserved>);

impl Spent {
    async fn withdraw(mut self) {
        while let Some(reserved) = &self.0 {
            match reserved.withdraw().await {
                Ok(()) => self.0 = None,
                Err(_) => sleep(RETRY_PAUSE).await,
            }
        }
    }
}

impl Drop for Spent {
    fn drop(&mut self) {
        self.0.iter().for_each(|reserved| reserved.disown(Lease::LONGEST));
    }
}

fn new_id() -> ClaimId {
    ClaimId { instance: InstanceId(random() | NOT_A_LOCKER), serial: random() }
}

fn is_transient(error: &Error) -> bool {
    matches!(error, Error::Unavailable(failure) if failure.is_transient())
}

/// Leaves out the token.
impl std::fmt::Debug for Reservation {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Reservation").field("fence", &self.fence).finish_non_exhaustive()
    }
}
