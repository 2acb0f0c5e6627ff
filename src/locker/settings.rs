use std::time::Duration;

use super::{Error, Lease, Locker, Options, Wait, clock::FOREVER};
use crate::store::{self, Capabilities, Store};

const MAX_PREFIX_LEN: usize = 128;
const MAX_OWNER_LEN: usize = 128;
/// Long enough for a database that has to wake up first.
const FIRST_CONTACT: Duration = Duration::from_secs(30);

/// How a [`Locker`] is set up.
///
/// ```
/// # fn main() -> Result<(), tower_lock::Error> {
/// use std::time::Duration;
///
/// let locker = tower_lock::Settings::new()
///     .prefix("staging:lock:")
///     .lease(Duration::from_secs(30))
///     .connect_lazy("memory://")?;
/// # Ok(()) }
/// ```
///
/// With the `serde` feature, settings can be read from any format. Every field is optional, and
/// an unknown field or an impossible value is an error that names it.
///
/// ```json
/// {
///   "prefix": "lock:", "owner": "web-1",
///   "lease": "10s", "fixed_lease": false, "max_hold": "5m", "expected_hold": "10s",
///   "wait": "5s",
///   "max_waiters_per_key": 100000, "max_waiters": 250000, "store_timeout": "2s"
/// }
/// ```
///
/// In place of `wait`: `"attempts": { "count": 3, "min_pause": "100ms", "max_pause": "500ms" }`.
#[derive(Clone, Debug, PartialEq, Eq)]
#[must_use]
pub struct Settings {
    pub(super) prefix: String,
    pub(super) owner: String,
    pub(super) options: Options,
    pub(super) max_waiters_per_key: usize,
    pub(super) max_waiters: usize,
    pub(super) store_timeout: Duration,
}

impl Settings {
    /// The defaults.
    pub fn new() -> Self {
        Self {
            prefix: "lock:".to_owned(),
            owner: format!("{}:{}", host_name(), std::process::id()),
            options: Options::default(),
            max_waiters_per_key: 100_000,
            max_waiters: 250_000,
            store_timeout: Duration::from_secs(2),
        }
    }

    /// Starts every key's name in the store, to keep environments apart. At most 128 bytes.
    /// Default: `lock:`.
    pub fn prefix(mut self, prefix: impl Into<String>) -> Self {
        self.prefix = prefix.into();
        self
    }

    /// What [`Locker::list`] calls this instance. At most 128 bytes. Default: `host:process id`.
    pub fn owner(mut self, owner: impl Into<String>) -> Self {
        self.owner = owner.into();
        self
    }

    /// The lease of requests that name none. Default: 10 s, renewed.
    pub fn lease(mut self, lease: impl Into<Lease>) -> Self {
        self.options.lease = lease.into();
        self
    }

    /// The wait of requests that name none. Default: up to 5 s.
    pub fn wait(mut self, wait: impl Into<Wait>) -> Self {
        self.options.wait = wait.into();
        self
    }

    /// How many requests may wait for one key in this instance. Default: 100,000.
    pub fn max_waiters_per_key(mut self, limit: usize) -> Self {
        self.max_waiters_per_key = limit;
        self
    }

    /// How many requests may wait in this instance. Default: 250,000.
    pub fn max_waiters(mut self, limit: usize) -> Self {
        self.max_waiters = limit;
        self
    }

    /// How long the store may take over one call before it counts as silent. Default: 2 s.
    pub fn store_timeout(mut self, limit: Duration) -> Self {
        self.store_timeout = limit.min(FOREVER);
        self
    }

    /// As [`Locker::connect`], with these settings.
    ///
    /// # Errors
    ///
    /// As [`Locker::connect`].
    pub async fn connect(self, url: &str) -> Result<Locker, Error> {
        let limit = self.store_timeout.max(FIRST_CONTACT);
        let locker = self.connect_lazy(url)?;
        locker.check_within(limit).await?;
        Ok(locker)
    }

    /// As [`Locker::connect_lazy`], with these settings.
    ///
    /// # Errors
    ///
    /// As [`Locker::connect_lazy`].
    pub fn connect_lazy(self, url: &str) -> Result<Locker, Error> {
        let store = store::open(url).map_err(|error| Error::InvalidSettings(error.to_string()))?;
        Locker::new(self, store)
    }

    /// A locker on a store that you made. It connects on first use.
    ///
    /// # Errors
    ///
    /// [`Error::InvalidSettings`] names an impossible setting.
    pub fn build(self, store: impl Store) -> Result<Locker, Error> {
        Locker::new(self, Box::new(store))
    }

    pub(super) fn validate(&self, store: &Capabilities) -> Result<(), Error> {
        let problem = if self.prefix.len() > MAX_PREFIX_LEN {
            format!("`prefix` is longer than {MAX_PREFIX_LEN} bytes")
        } else if self.owner.len() > MAX_OWNER_LEN {
            format!("`owner` is longer than {MAX_OWNER_LEN} bytes")
        } else if self.max_waiters_per_key == 0 {
            "`max_waiters_per_key` must be at least 1".to_owned()
        } else if self.max_waiters == 0 {
            "`max_waiters` must be at least 1".to_owned()
        } else if self.store_timeout.is_zero() {
            "`store_timeout` must be more than 0".to_owned()
        } else {
            return self.options.validate(store);
        };
        Err(Error::InvalidSettings(problem))
    }
}

/// Short enough to leave an owner room for the process id.
fn host_name() -> String {
    let name = gethostname::gethostname();
    name.to_string_lossy().chars().filter(char::is_ascii).take(MAX_OWNER_LEN - 16).collect()
}

impl Default for Settings {
    fn default() -> Self {
        Self::new()
    }
}
