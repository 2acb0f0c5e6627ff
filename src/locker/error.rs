use crate::store::StoreError;

/// Why a lock was not taken, or not kept.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// Someone else had the key for the whole wait.
    #[error("the key is held by someone else")]
    Busy,
    /// Too many requests already wait, on this key or in all.
    #[error("too many requests are waiting for locks")]
    Overloaded,
    /// The store is down, silent or misconfigured, so nothing is known about the key.
    #[error("the lock store is unavailable: {0}")]
    Unavailable(#[from] StoreError),
    /// The locker has been shut down.
    #[error("the locker is shutting down")]
    ShuttingDown,
    /// The hold ended before its owner was done, so someone else may have had the key meanwhile.
    #[error("the lock was lost")]
    Lost,
    /// The owner already holds the key, in a mode that cannot be changed to the one asked for.
    #[error("the key is already held by this owner in another mode; release it first")]
    Upgrade,
    /// The request was made inside a handler, or other work, that holds this key.
    #[error("`{0}` is held by the code that asks for it: re-enter it with `hold.lock`")]
    HeldByCaller(String),
    /// The key is held as a semaphore of another size.
    #[error("asked for one of {asked} permits, but the holders say that there are {held}")]
    PermitsMismatch {
        /// The size that this request gave.
        asked: u32,
        /// The size that the holders gave.
        held: u32,
    },
    /// A key or a set of keys is empty, malformed or too large.
    #[error("invalid lock key: {0}")]
    InvalidKey(String),
    /// A setting is impossible, or more than the store can do.
    #[error("invalid lock settings: {0}")]
    InvalidSettings(String),
}
