//! Waiting, turns, renewal, loss, re-entry and key sets, written once for every store.
//!
//! [`table`] makes the decisions and [`engine`] carries them out. The other files are the handles
//! that users hold.

mod acquire;
mod batch;
mod clock;
mod engine;
mod error;
mod family;
mod guard;
mod held_key;
mod hold;
mod inspection;
pub(crate) mod key;
#[cfg(feature = "metrics")]
mod meters;
mod options;
mod reservations;
pub(crate) mod run;
mod settings;
#[cfg(feature = "serde")]
mod settings_file;
mod table;
mod telemetry;
mod validity;
mod watch;

use std::{fmt, sync::Arc, time::Duration};

use smol_str::SmolStr;
use tokio::time::timeout;

pub use self::{
    acquire::{Acquire, Locking},
    batch::{Batch, BatchError, Batched},
    error::Error,
    guard::Guard,
    hold::Hold,
    key::Key,
    options::{Lease, Options, Wait},
    reservations::{Reservation, Reservations},
    settings::Settings,
};
use self::{engine::Engine, key::NamedKey, table::Table};
use crate::store::{InstanceId, MemoryStore, Store, StoreError};

/// Set in the instance of a reservation's claim, so that no ordinary claim's id works as a token.
const NOT_A_LOCKER: u64 = 1 << 63;
const DRAIN: Duration = Duration::from_secs(30);
/// How long holders that were cut off at shutdown get to stop, so that their keys are released.
const LAST_RELEASES: Duration = Duration::from_millis(250);

/// One instance's access to the locks in a store. Make one, and clone it.
///
/// It renews and releases on a thread of its own, so handlers may block, and runtimes may come and
/// go. Made on a paused clock, it stays on that runtime and follows the clock. Dropping the last
/// clone waits up to a second for releases that are on their way.
///
/// ```
/// # #[tokio::main]
/// # async fn main() -> Result<(), tower_lock::Error> {
/// use tower_lock::{Error, Locker};
///
/// let locker = Locker::connect("memory://").await?;
///
/// let guard = locker.lock(("order", 7)).await?;
/// assert!(matches!(locker.try_lock(("order", 7)).await, Err(Error::Busy)));
/// let fence = guard.fence();
/// drop(guard);
///
/// assert!(locker.lock(("order", 7)).await?.fence() > fence);
/// locker.shutdown().await;
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct Locker(Arc<Handle>);

/// Lets the engine end once no locker, request or hold is left.
struct Handle(Arc<Engine>);

impl Drop for Handle {
    fn drop(&mut self) {
        self.0.close();
        self.0.finish_releases();
    }
}

impl Locker {
    /// Connects to the store that `url` names, with the default [`Settings`].
    ///
    /// | URL | Cargo feature |
    /// |---|---|
    /// | `memory://` | |
    /// | `redis://host:port` | `redis` (default) |
    /// | `rediss://host:port` | `redis-tls` |
    /// | `redis+sentinel://h:p,h:p/service` | `redis` (default) |
    /// | `redis+cluster://h:p,h:p` | `redis` (default) |
    /// | `redlock://h:p,h:p,h:p` | `redis` (default) |
    /// | `postgres://user@host/database` | `postgres` |
    /// | `mysql://user@host/database` | `mysql` |
    /// | `etcd://h:p,h:p` | `etcd` |
    /// | `zookeeper://h:p,h:p` | `zookeeper` |
    ///
    /// # Errors
    ///
    /// [`Error::InvalidSettings`] for a wrong URL or a missing feature, and [`Error::Unavailable`]
    /// if the store cannot keep locks now. Both name the cause and no password.
    pub async fn connect(url: &str) -> Result<Self, Error> {
        Settings::new().connect(url).await
    }

    /// As [`connect`](Self::connect), but starts without the store. Requests are refused as
    /// unavailable until it can be reached.
    ///
    /// # Errors
    ///
    /// [`Error::InvalidSettings`] for a wrong URL or a missing feature.
    pub fn connect_lazy(url: &str) -> Result<Self, Error> {
        Settings::new().connect_lazy(url)
    }

    /// A locker on a new [`MemoryStore`]. Its locks exclude only its own clones.
    pub fn memory() -> Self {
        Settings::new().build(MemoryStore::new()).expect("the default settings are valid")
    }

    fn new(settings: Settings, store: Box<dyn Store>) -> Result<Self, Error> {
        settings.validate(&store.capabilities())?;
        let instance = InstanceId(random() & !NOT_A_LOCKER);
        let engine = Engine::new(settings, instance, store)?;
        tracing::debug!(%instance, owner = engine.settings.owner, "made a locker");
        Ok(Self(Arc::new(Handle(engine))))
    }

    /// Asks for one key. Await the request for a [`Guard`].
    pub fn lock(&self, key: impl Into<Key>) -> Acquire {
        self.lock_all([key])
    }

    /// Asks for one key without waiting for it.
    pub fn try_lock(&self, key: impl Into<Key>) -> Acquire {
        self.lock(key).wait(Wait::NEVER)
    }

    /// Asks for up to [`Key::MAX_SET_LEN`] keys, all or nothing. Their order and any duplicates make
    /// no difference, and sets cannot deadlock each other.
    pub fn lock_all(&self, keys: impl IntoIterator<Item: Into<Key>>) -> Acquire {
        let mut acquire = Acquire::new(self, self.options());
        keys.into_iter().for_each(|key| acquire.add(&key.into()));
        acquire
    }

    /// The options that requests start from.
    pub fn options(&self) -> Options {
        self.engine().settings.options
    }

    /// Checks options ahead of their first use.
    ///
    /// # Errors
    ///
    /// [`Error::InvalidSettings`] names what is impossible, or more than this store can do.
    pub fn validate(&self, options: &Options) -> Result<(), Error> {
        options.validate(&self.engine().capabilities)
    }

    /// What [`inspect`](Self::inspect) calls this locker.
    pub fn instance(&self) -> InstanceId {
        self.engine().instance
    }

    /// Checks that locks can be taken now, for a readiness probe.
    ///
    /// # Errors
    ///
    /// [`Error::Unavailable`] with the cause, or [`Error::ShuttingDown`].
    pub async fn health(&self) -> Result<(), Error> {
        self.check_within(self.engine().settings.store_timeout).await
    }

    async fn check_within(&self, limit: Duration) -> Result<(), Error> {
        let engine = self.engine();
        if engine.closed.is_cancelled() {
            return Err(Error::ShuttingDown);
        }
        Ok(engine.call_store(limit, async |engine| engine.store.check().await).await?)
    }

    /// Resolves when a shutdown has begun, so that a long hold can end in time.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future has no effect.
    pub async fn shutting_down(&self) {
        self.engine().closed.cancelled().await;
    }

    /// [`shutdown_within`](Self::shutdown_within) 30 s.
    pub async fn shutdown(&self) {
        self.shutdown_within(DRAIN).await;
    }

    /// Refuses waiting and new requests, on all clones, and returns once the running holds have
    /// ended and their keys are released. Running holds can still take further keys.
    ///
    /// Holds that outlast `limit` are told of a loss, and get another 250 ms to stop.
    pub async fn shutdown_within(&self, limit: Duration) {
        let engine = self.engine();
        engine.close();
        if timeout(limit, engine.finished()).await.is_err() {
            engine.change(Table::abandon);
            let _ = timeout(LAST_RELEASES, engine.finished()).await;
        }
    }

    fn engine(&self) -> &Arc<Engine> {
        &self.0.0
    }

    async fn call_store<T, F>(&self, call: impl FnOnce(Arc<Engine>) -> F) -> Result<T, Error>
    where
        F: Future<Output = Result<T, StoreError>> + Send + 'static,
        T: Send + 'static,
    {
        Ok(self.engine().call_store(self.engine().settings.store_timeout, call).await?)
    }

    fn is(&self, other: &Locker) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    fn named(&self, key: &Key) -> NamedKey {
        NamedKey::new(&self.engine().settings.prefix, key)
    }

    fn name_of(&self, key: &Key) -> SmolStr {
        self.named(key).name().clone()
    }
}

fn random() -> u64 {
    getrandom::u64().expect("the system has no source of randomness")
}

impl fmt::Debug for Locker {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Locker")
            .field("instance", &self.instance())
            .field("settings", &self.engine().settings)
            .finish_non_exhaustive()
    }
}
