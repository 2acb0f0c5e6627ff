//! Where claims live: the [`Store`] trait and the stores that ship with the crate.
//!
//! A store places, renews, withdraws and reports on claims, and says when one may have been
//! granted. Waiting, retries, turns, renewal, loss, re-entry and key sets are the
//! [`Locker`](crate::Locker)'s job, so a store stays small. Most programs pick one by URL and never
//! name its type.
//!
//! # Using a store
//!
//! | Item | For |
//! |---|---|
//! | [`MemoryStore`] | Tests, examples and a single instance |
//! | `RedisStore`, `RedlockStore`, `PostgresStore`, `MySqlStore`, `EtcdStore`, `ZooKeeperStore` | Your own pool, or a setting that no URL has. Each needs its cargo feature. |
//! | [`Credentials`], [`Login`] | Passwords and tokens that rotate |
//! | [`Inspection`], [`Holder`], [`InstanceId`], [`Mode`] | Who holds a key, and how |
//! | [`KeyReport`], [`HolderReport`], [`Page`] | What `Locker::describe` and `Locker::list` return |
//! | [`StoreError`] | Why a store is unavailable |
//!
//! # Writing a store
//!
//! | Item | For |
//! |---|---|
//! | [`Store`], [`Capabilities`], [`macro@async_trait`] | The trait and its contract. `Arc<S>` and `Box<dyn Store>` have it too. |
//! | [`Op`], [`Action`], [`ClaimId`], [`Reply`] | What a locker asks, and the answer |
//! | [`Listener`], [`Signal`] | Wake-ups |
//! | [`Ledger`], [`Claim`], [`next_grant`] | The whole contract for one key, ready made |
//! | [`MAX_NAME_LEN`], [`WAITING_LEASE`] | Limits |

mod claim;
#[cfg(any(feature = "etcd", feature = "zookeeper"))]
mod consensus;
mod credentials;
mod error;
#[cfg(feature = "etcd")]
mod etcd;
mod ledger;
mod listener;
mod memory;
mod open;
mod plumbing;
#[cfg(feature = "redis")]
mod redis;
#[cfg(feature = "redis")]
mod redlock;
mod report;
#[cfg(any(feature = "mysql", feature = "postgres"))]
mod sql;
#[cfg(feature = "zookeeper")]
mod zookeeper;

use std::time::Duration;

pub use async_trait::async_trait;

pub use self::claim::{Action, ClaimId, Holder, Inspection, InstanceId, Mode, Op, Reply};
pub use self::credentials::{Credentials, Login};
pub use self::error::StoreError;
#[cfg(feature = "etcd")]
pub use self::etcd::EtcdStore;
pub use self::ledger::{Claim, Ledger, next_grant};
pub use self::listener::{Listener, Signal};
pub use self::memory::MemoryStore;
pub(crate) use self::open::open;
#[cfg(feature = "redis")]
pub use self::redis::RedisStore;
#[cfg(feature = "redis")]
pub use self::redlock::RedlockStore;
pub use self::report::{HolderReport, KeyReport, Page};
#[cfg(feature = "mysql")]
pub use self::sql::MySqlStore;
#[cfg(feature = "postgres")]
pub use self::sql::PostgresStore;
#[cfg(feature = "zookeeper")]
pub use self::zookeeper::ZooKeeperStore;

/// The longest name, in bytes, that a locker asks a store to lock: prefix, resource and id.
pub const MAX_NAME_LEN: usize = 1400;

/// The longest lease that a waiting claim gets, which bounds how long a dead waiter delays others.
pub const WAITING_LEASE: Duration = Duration::from_secs(1);

/// Each grant number stands for this many fences, which one turn hands to its holds in order.
pub(crate) const FENCES_PER_GRANT: u64 = 1024;

/// A place that several instances agree on, which keeps an ordered line of claims for each key.
///
/// # Contract
///
/// - Claims on a key are granted in the order in which they were placed, by the rule of
///   [`Mode::may_join`]. [`Ledger`] implements the whole of it for one key.
/// - Every [`Op`] can arrive twice, or late, at no harm. None shortens a lease.
/// - A claim expires by the store's clock, never by an instance's.
/// - Being granted does not lengthen a waiting claim's lease, unless the store can tell that its
///   instance is still there, and says so with [`Signal::Leased`].
/// - Each exclusive grant of a key has a higher number than the one before, even when the key was
///   idle in between. An idle key leaves nothing behind.
/// - Names are compared byte for byte, and may hold any character, NUL included.
/// - No error and no `Debug` output shows a password.
#[async_trait]
pub trait Store: Send + Sync + 'static {
    /// What this store can do. Read once, before any other call.
    fn capabilities(&self) -> Capabilities {
        Capabilities::default()
    }

    /// Connects if need be, and checks that the store can keep locks now.
    async fn check(&self) -> Result<(), StoreError>;

    /// Applies a batch, and returns one result for each operation, in the same order.
    ///
    /// Withdrawals come first in a batch, then renewals, then new claims. Operations on one key
    /// take effect in that order; separate batches may overtake each other. An outer error fails
    /// the whole batch, and leaves its outcome unknown.
    ///
    /// The locker drops this future when the store stays silent past its time limit. A connection
    /// that was in use then should not be used again.
    async fn apply(&self, batch: &[Op]) -> Result<Vec<Result<Reply, StoreError>>, StoreError>;

    /// Applies one operation on the caller's thread. Called instead of [`apply`](Self::apply) when
    /// the store is [`Capabilities::immediate`].
    fn apply_now(&self, _op: &Op) -> Result<Reply, StoreError> {
        Err(StoreError::permanent("this store cannot answer without I/O"))
    }

    /// Does the store's background work for one locker, above all passing on wake-ups.
    ///
    /// The locker polls this beside its other calls and drops it when it stops. It should outlast
    /// outages. Signals may be lost: the locker's retries cover for them.
    async fn listen(&self, _listener: Listener) {}

    /// Reports the live claims on a key.
    async fn inspect(&self, name: &str) -> Result<Inspection, StoreError>;

    /// Removes the granted claims on a key, lets waiting ones move up, and returns how many it
    /// removed.
    async fn force_release(&self, name: &str) -> Result<usize, StoreError>;

    /// As [`inspect`](Self::inspect), with each holder's [owner](Listener::owner) and age.
    async fn describe(&self, name: &str) -> Result<KeyReport, StoreError> {
        Ok(KeyReport::new(name, self.inspect(name).await?))
    }

    /// About `limit` of the names that start with `prefix`, from where the page with this `cursor`
    /// ended. A key that is in use throughout is on some page. Idle ones may be too.
    async fn list(
        &self,
        _prefix: &str,
        _cursor: Option<&str>,
        _limit: usize,
    ) -> Result<Page<String>, StoreError> {
        Err(StoreError::permanent("this store cannot list its keys"))
    }

    /// What locks survive on the servers as they are set up now, and what they do not, in a
    /// sentence for each that an operator can act on.
    async fn guarantees(&self) -> Result<Vec<String>, StoreError> {
        Ok(Vec::new())
    }
}

/// What a store can do, and how it likes to be called. Start from the default and set fields.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Capabilities {
    /// Whether claims can wait in the store. Without that the locker sends [`Action::Try`] in
    /// place of [`Action::Queue`], retries under a new id when refused, and offers no strict order.
    /// Default: `true`.
    pub queues: bool,
    /// Whether the store answers without I/O, through [`Store::apply_now`]. Default: `false`.
    pub immediate: bool,
    /// Whether a granted claim lasts for its whole lease with no instance behind it, and any
    /// instance can renew or withdraw it by its id. Reservations need that. Default: `false`.
    pub lasting_claims: bool,
    /// Whether the store implements [`Store::list`] and [`Store::describe`], so that the
    /// conformance suite checks them. Default: `false`.
    pub reports: bool,
    /// The most operations in one batch. Default: 128.
    pub max_batch: usize,
    /// The most batches in flight at once. Default: 64.
    pub max_in_flight: usize,
}

impl Default for Capabilities {
    fn default() -> Self {
        Self {
            queues: true,
            immediate: false,
            lasting_claims: false,
            reports: false,
            max_batch: 128,
            max_in_flight: 64,
        }
    }
}
