use std::{fmt, hash::BuildHasher, sync::Arc, time::SystemTime};

use hashbrown::{DefaultHashBuilder, HashTable};
use parking_lot::Mutex;
use smol_str::SmolStr;
use tokio::time::Instant;

use super::{
    Action, Capabilities, Inspection, KeyReport, Ledger, Listener, Op, Page, Reply, Store,
    StoreError, async_trait, plumbing::Listeners,
};

/// Locks within one process: for a single instance, for examples and for tests.
///
/// Clones share their keys, so several lockers on one `MemoryStore` behave like several instances.
/// It follows tokio's clock, paused or not, and it can be made to fail on demand.
///
/// ```
/// # #[tokio::main(flavor = "current_thread", start_paused = true)]
/// # async fn main() -> Result<(), tower_lock::Error> {
/// use tower_lock::{Error, Settings, store::MemoryStore};
///
/// let store = MemoryStore::new();
/// let locker = Settings::new().build(store.clone())?;
///
/// let guard = locker.lock("report").await?;
/// store.lose_leases();
/// guard.lost().await;
///
/// store.set_down(true);
/// assert!(matches!(locker.lock("report").await, Err(Error::Unavailable(_))));
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct MemoryStore(Arc<Mutex<State>>);

struct State {
    ledgers: HashTable<Entry>,
    hasher: DefaultHashBuilder,
    /// How many keys there are when those that have only expired claims are next forgotten.
    next_sweep: usize,
    /// The last idle ledger, kept for its allocation.
    spare: Option<Box<Ledger>>,
    listeners: Listeners,
    last_grant: u64,
    epoch: Epoch,
    busy: bool,
    down: bool,
}

/// One moment on tokio's clock and in Unix microseconds, so that fences rise across restarts.
#[derive(Clone, Copy)]
struct Epoch(Instant, u64);

struct Entry {
    hash: u64,
    name: SmolStr,
    ledger: Box<Ledger>,
}

impl MemoryStore {
    /// An empty store.
    pub fn new() -> Self {
        let unix = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        Self(Arc::new(Mutex::new(State {
            ledgers: HashTable::new(),
            hasher: DefaultHashBuilder::default(),
            next_sweep: 0,
            spare: None,
            listeners: Listeners::default(),
            last_grant: 0,
            epoch: Epoch(Instant::now(), unix.as_micros() as u64),
            busy: false,
            down: false,
        })))
    }

    /// While set, every key looks taken to a new claim.
    pub fn set_busy(&self, busy: bool) {
        self.0.lock().busy = busy;
    }

    /// While set, every call fails as if the store could not be reached.
    pub fn set_down(&self, down: bool) {
        self.0.lock().down = down;
    }

    /// Forgets every claim, so that each holder is told of a loss.
    pub fn lose_leases(&self) {
        let mut state = self.0.lock();
        state.ledgers.clear();
        state.listeners.check_all();
    }

    /// How many keys have a live claim.
    pub fn keys_in_use(&self) -> usize {
        let state = self.0.lock();
        let now = state.epoch.now();
        state.ledgers.iter().filter(|entry| entry.is_in_use(now)).count()
    }
}

impl Entry {
    fn is_in_use(&self, now: u64) -> bool {
        self.ledger.claims().any(|claim| claim.expires > now)
    }
}

impl Epoch {
    fn now(self) -> u64 {
        self.1 + self.0.elapsed().as_micros() as u64
    }
}

impl State {
    fn reachable(&self) -> Result<(), StoreError> {
        if self.down { Err(StoreError::transient("the memory store is set down")) } else { Ok(()) }
    }

    fn with_ledger<T>(
        &mut self,
        name: &SmolStr,
        change: impl FnOnce(&mut Ledger, Epoch, &mut u64) -> T,
    ) -> Result<T, StoreError> {
        self.reachable()?;
        if self.ledgers.len() > self.next_sweep {
            let now = self.epoch.now();
            self.ledgers.retain(|entry| entry.is_in_use(now));
            self.next_sweep = 2 * self.ledgers.len() + 64;
        }
        let hash = self.hasher.hash_one(name);
        let mut entry = self
            .ledgers
            .entry(hash, |entry| entry.name == *name, |entry| entry.hash)
            .or_insert_with(|| Entry {
                hash,
                name: name.clone(),
                ledger: self.spare.take().unwrap_or_default(),
            });
        let ledger = &mut entry.get_mut().ledger;
        let outcome = change(ledger, self.epoch, &mut self.last_grant);
        for (claim, signal) in ledger.take_signals() {
            self.listeners.send(claim.instance, signal);
        }
        if ledger.is_empty() {
            self.spare = Some(entry.remove().0.ledger);
        }
        Ok(outcome)
    }
}

#[async_trait]
impl Store for MemoryStore {
    fn capabilities(&self) -> Capabilities {
        Capabilities {
            immediate: true,
            lasting_claims: true,
            reports: true,
            ..Capabilities::default()
        }
    }

    async fn check(&self) -> Result<(), StoreError> {
        self.0.lock().reachable()
    }

    async fn apply(&self, batch: &[Op]) -> Result<Vec<Result<Reply, StoreError>>, StoreError> {
        Ok(batch.iter().map(|op| self.apply_now(op)).collect())
    }

    fn apply_now(&self, op: &Op) -> Result<Reply, StoreError> {
        let mut state = self.0.lock();
        if state.busy && matches!(op.action, Action::Try | Action::Queue) {
            return state.reachable().map(|()| Reply::Absent);
        }
        state.with_ledger(op.shared_name(), |ledger, epoch, last| {
            // Reading the clock costs as much as the rest, and no time matters to an empty line.
            let empties =
                op.action == Action::Withdraw && ledger.claims().all(|it| it.id == op.claim);
            ledger.apply(op, if empties { 0 } else { epoch.now() }, last)
        })
    }

    async fn listen(&self, listener: Listener) {
        self.0.lock().listeners.add(listener);
    }

    async fn inspect(&self, name: &str) -> Result<Inspection, StoreError> {
        self.describe(name).await.map(Inspection::from)
    }

    async fn force_release(&self, name: &str) -> Result<usize, StoreError> {
        let mut state = self.0.lock();
        state.with_ledger(&name.into(), |ledger, epoch, last| {
            ledger.force_release(epoch.now(), last)
        })
    }

    async fn describe(&self, name: &str) -> Result<KeyReport, StoreError> {
        let mut state = self.0.lock();
        let listeners = state.listeners.clone();
        let owner_of = |instance| listeners.owner_of(instance);
        state.with_ledger(&name.into(), |ledger, epoch, _| {
            ledger.describe(name, epoch.now(), owner_of)
        })
    }

    async fn list(
        &self,
        prefix: &str,
        cursor: Option<&str>,
        limit: usize,
    ) -> Result<Page<String>, StoreError> {
        let (state, limit) = (self.0.lock(), limit.max(1));
        state.reachable()?;
        let names = state.ledgers.iter().map(|entry| entry.name.as_str());
        let mut names: Vec<_> =
            names.filter(|&name| name.starts_with(prefix) && Some(name) > cursor).collect();
        if names.len() > limit {
            names.select_nth_unstable(limit);
            names.truncate(limit);
        }
        names.sort_unstable();
        Ok(Page::of_sorted(names.into_iter().map(str::to_owned).collect(), limit))
    }

    async fn guarantees(&self) -> Result<Vec<String>, StoreError> {
        Ok(vec!["Locks exist in this process only, and exclude no other.".to_owned()])
    }
}

impl Default for MemoryStore {
    fn default() -> Self {
        Self::new()
    }
}

impl fmt::Debug for MemoryStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("MemoryStore").finish_non_exhaustive()
    }
}
