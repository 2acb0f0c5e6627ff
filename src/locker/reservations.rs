//! Locks that are left in the store.
//!
//! A reservation is a claim with a random id and no instance behind it, and that id is its token.
//! Whoever confirms or releases it first takes an ordinary lock that is named after it, so that a
//! double click, or a cancellation beside a payment, cannot act on it twice at once.

use std::{fmt::Display, sync::Arc, time::Duration};

use super::{
    Error, Guard, Hold, Key, Lease, Locker,
    held_key::{HeldKey, HeldKeys},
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
/// let token = seats.reserve("B12", Duration::from_secs(600)).await?.token;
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
    /// 32 random hexadecimal digits. Whoever has them can confirm or release the reservation.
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
        let random = || getrandom::u64().expect("the system has no source of randomness");
        let reserved =
            self.claim(id, ClaimId { instance: InstanceId(random()), serial: random() })?;
        self.check_time(time)?;
        if self.locker.engine().closed.is_cancelled() {
            return Err(Error::ShuttingDown);
        }
        match reserved.apply(Action::Try, time).await {
            Ok(Reply::Granted { grant, .. }) => {
                let fence = (grant * FENCES_PER_GRANT) as i64;
                Ok(Reservation { token: reserved.id.to_string(), fence })
            }
            Ok(_) => Err(Error::Busy),
            Err(error) => {
                // It may have been placed all the same.
                self.locker.engine().change(|table| {
                    let name = self.locker.name_of(&reserved.key);
                    table.disown(&name, self.resource, reserved.id, Lease::fixed(time));
                });
                Err(error)
            }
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
            reserved.withdraw().await
        };
        alone.run(release).await?
    }

    /// Runs `work` under the reservation, with the promises of [`Acquire::run`](super::Acquire::run),
    /// and ends the reservation if the work returns `Ok`.
    ///
    /// The key is renewed while the work runs. If that fails, as when a card is declined, the
    /// reservation stands for the rest of its time, and the token can be used again.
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
        let confirm = async move |outer: Hold| {
            let outcome = reserved.take_over(outer.clone()).await?.run(work).await?;
            // The work is done, so its token must not work again before the store has heard.
            while outcome.is_ok() && reserved.withdraw().await.is_err() {
                tokio::time::sleep(RETRY_PAUSE).await;
            }
            Ok(outcome)
        };
        alone.run(confirm).await?
    }

    fn find(&self, id: impl Display, token: &str) -> Result<Reserved, Error> {
        self.claim(id, token.trim().parse().map_err(|_| Error::StaleToken)?)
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
        let name = self.locker.name_of(&self.key);
        let (access, now) = engine.change(|table| {
            (table.borrow(&name, self.key.resource(), self.id, lease, sent_at, reply), table.now())
        });
        let too_slow = || StoreError::transient("it answers slower than the lease");
        let held =
            HeldKey::new(name, self.key.clone(), Mode::Exclusive, access.ok_or_else(too_slow)?);
        let keys = HeldKeys::from_buf([Arc::new(held)]);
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

    async fn apply(&self, action: Action, time: Duration) -> Result<Reply, Error> {
        let (name, lease) = (self.locker.name_of(&self.key), Lease::fixed(time).length());
        let op = Op::named(action, name, self.id, Mode::Exclusive, lease);
        let once = || {
            let batch = [op.clone()];
            self.locker.call_store(async move |engine| {
                let reply = engine.store.apply(&batch).await?.pop();
                reply.unwrap_or_else(|| Err(StoreError::permanent("replies are missing")))
            })
        };
        match once().await {
            // A first failure may only be a connection that had gone stale.
            Err(Error::Unavailable(failure)) if failure.is_transient() => once().await,
            outcome => outcome,
        }
    }
}

/// Leaves out the token.
impl std::fmt::Debug for Reservation {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Reservation").field("fence", &self.fence).finish_non_exhaustive()
    }
}
