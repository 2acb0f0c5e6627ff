use std::fmt;

use crate::store::StoreError;

/// Why a lock was not taken, or not kept.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Error {
    /// Someone else had the key for the whole wait.
    Busy,
    /// Too many requests already wait, on this key or in all.
    Overloaded,
    /// The store is down, silent or misconfigured, so nothing is known about the key.
    Unavailable(StoreError),
    /// The locker has been shut down.
    ShuttingDown,
    /// The hold ended before its owner was done, so someone else may have had the key meanwhile.
    Lost,
    /// The owner already holds the key, in a mode that cannot be changed to the one asked for.
    Upgrade,
    /// The request was made inside a handler, or other work, that holds this key.
    HeldByCaller(String),
    /// The token names no reservation of this key: it has run out or been used, or never was one.
    StaleToken,
    /// The key is held as a semaphore of another size.
    PermitsMismatch {
        /// The size that this request gave.
        asked: u32,
        /// The size that the holders gave.
        held: u32,
    },
    /// A key or a set of keys is empty, malformed or too large.
    InvalidKey(String),
    /// A setting is impossible, or more than the store can do.
    InvalidSettings(String),
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Busy => f.write_str("the key is held by someone else"),
            Self::Overloaded => f.write_str("too many requests are waiting for locks"),
            Self::Unavailable(cause) => write!(f, "the lock store is unavailable: {cause}"),
            Self::ShuttingDown => f.write_str("the locker is shutting down"),
            Self::Lost => f.write_str("the lock was lost"),
            Self::Upgrade => f.write_str(
                "the key is already held by this owner in another mode; release it first",
            ),
            Self::StaleToken => f.write_str("the token names no live reservation of this key"),
            Self::HeldByCaller(key) => {
                write!(
                    f,
                    "`{key}` is held by the code that asks for it: re-enter it with `hold.lock`"
                )
            }
            Self::PermitsMismatch { asked, held } => {
                write!(
                    f,
                    "asked for one of {asked} permits, but the holders say that there are {held}"
                )
            }
            Self::InvalidKey(problem) => write!(f, "invalid lock key: {problem}"),
            Self::InvalidSettings(problem) => write!(f, "invalid lock settings: {problem}"),
        }
    }
}

impl std::error::Error for Error {
    /// The message quotes the store's error, so the chain goes on with what lies behind that.
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        match self {
            Self::Unavailable(cause) => cause.source(),
            _ => None,
        }
    }
}

impl From<StoreError> for Error {
    fn from(cause: StoreError) -> Self {
        Self::Unavailable(cause)
    }
}
