//! The calls of the [`Store`](crate::store::Store) trait, for any dialect.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::atomic::{AtomicBool, Ordering},
    time::Duration,
};

use parking_lot::Mutex;
use tokio::time::{sleep, timeout};

use super::{
    connections::MAX_CONNECTIONS,
    dialect::{Dialect, store_error},
    line::{Line, Name},
    table::Table,
};
use crate::store::{
    Action, Capabilities, Inspection, Ledger, Listener, Op, Reply, Signal, StoreError,
};

const MAX_BATCH: usize = 256;

/// How long background work waits for a silent database.
pub(super) const PATIENCE: Duration = Duration::from_secs(2);

type Replies = Vec<Result<Reply, StoreError>>;

pub(super) struct SqlStore<D: Dialect> {
    pub(super) table: Table<D>,
    /// Whether wake-ups are known to reach this instance.
    pub(super) will_wake: AtomicBool,
    listener: Mutex<Option<Listener>>,
}

impl<D: Dialect> SqlStore<D> {
    pub(super) fn new(dialect: D) -> Self {
        Self { table: Table::new(dialect), will_wake: false.into(), listener: None.into() }
    }

    pub(super) fn capabilities(&self) -> Capabilities {
        Capabilities { max_batch: MAX_BATCH, max_in_flight: MAX_CONNECTIONS, ..Default::default() }
    }

    /// Commits a transaction, since a replica or a user without rights would answer a mere read.
    pub(super) async fn check(&self) -> Result<(), StoreError> {
        self.change_one("", |_, _, _| ()).await
    }

    pub(super) async fn apply(&self, batch: &[Op]) -> Result<Replies, StoreError> {
        let will_wake = self.will_wake.load(Ordering::Relaxed);
        let mut replies: Replies = vec![Ok(Reply::Absent); batch.len()];
        let mut by_key = BTreeMap::<Name, Vec<usize>>::new();
        for (index, op) in batch.iter().enumerate() {
            match Name::new(op.name()) {
                Ok(name) => by_key.entry(name).or_default().push(index),
                Err(error) => replies[index] = Err(error),
            }
        }

        // Waiters that poll would otherwise queue for the row, ahead of the release they wait for.
        if !will_wake && !by_key.is_empty() && batch.iter().all(|op| op.action == Action::Renew) {
            let lines = self.table.read(&by_key.keys().cloned().collect()).await;
            let lines = lines.map_err(store_error::<D>)?;
            by_key.retain(|name, indices| {
                let Some(line) = lines.get(name) else { return true };
                let Ok(ledger) = line.ledger() else { return true };
                let mut needs_write = false;
                for &index in &*indices {
                    match self.poll(&batch[index], line, &ledger) {
                        Some(reply) => replies[index] = Ok(reply),
                        None => needs_write = true,
                    }
                }
                needs_write
            });
        }

        let apply = |name: &Name, ledger: &mut Ledger, now, last_grant: &mut u64| -> Vec<Reply> {
            by_key[name].iter().map(|&index| ledger.apply(&batch[index], now, last_grant)).collect()
        };
        let outcomes = self.table.change(by_key.keys().cloned().collect(), apply).await;
        for (name, outcome) in outcomes.map_err(store_error::<D>)? {
            for (place, &index) in by_key[&name].iter().enumerate() {
                replies[index] = match outcome.as_ref().map(|replies| replies[place]) {
                    Ok(Reply::Waiting { valid_for, .. }) => {
                        Ok(Reply::Waiting { valid_for, will_wake })
                    }
                    reply => reply.map_err(StoreError::clone),
                };
            }
        }
        Ok(replies)
    }

    /// Answers a renewal from a plain read, if its claim goes on waiting and its lease is fresh.
    fn poll(&self, op: &Op, line: &Line, ledger: &Ledger) -> Option<Reply> {
        let claim = ledger.claims().find(|claim| claim.id == op.claim)?;
        let valid_for = Duration::from_micros(claim.expires.checked_sub(line.now)?);
        if let Some(grant) = claim.grant {
            // A claim that was granted while it waited can enter while its renewal is written.
            // InnoDB shows a commit just before it is on disk. Should a crash undo this grant, the
            // claim still keeps out everyone behind it for as long as its waiting lease lasts.
            if valid_for <= op.waiting_lease()
                && let Some(listener) = &*self.listener.lock()
            {
                listener.send(Signal::Granted { claim: claim.id, grant });
            }
            return None;
        }
        let none_expired = ledger.claims().all(|claim| claim.expires > line.now);
        let fresh = valid_for >= op.waiting_lease() * 2 / 3;
        (none_expired && fresh).then_some(Reply::Waiting { valid_for, will_wake: false })
    }

    /// Removes the rows that dead instances left behind, about once a lease, for ever.
    pub(super) async fn listen(&self, listener: Listener) {
        let interval = listener.lease().clamp(Duration::from_secs(1), Duration::from_secs(60));
        *self.listener.lock() = Some(listener);
        loop {
            sleep(interval.mul_f64(0.5 + fastrand::f64())).await;
            // A failure waits for the next round. The locker reports outages.
            while let Ok(Ok(MAX_BATCH)) = timeout(PATIENCE, self.sweep()).await {}
        }
    }

    /// Removes a batch of expired rows, and returns how many.
    async fn sweep(&self) -> sqlx::Result<usize> {
        let expired = self.table.expired(MAX_BATCH).await?;
        let outcomes = self.table.change(expired, |_, _, _, _| ()).await?;
        Ok(outcomes.values().flatten().count())
    }

    pub(super) async fn inspect(&self, name: &str) -> Result<Inspection, StoreError> {
        let lines = self.table.read(&BTreeSet::from([Name::new(name)?])).await;
        match lines.map_err(store_error::<D>)?.pop_first() {
            Some((_, line)) => Ok(line.ledger()?.inspect(line.now)),
            None => Ok(Inspection::default()),
        }
    }

    pub(super) async fn force_release(&self, name: &str) -> Result<usize, StoreError> {
        self.change_one(name, Ledger::force_release).await
    }

    async fn change_one<T: Send>(
        &self,
        name: &str,
        change: fn(&mut Ledger, u64, &mut u64) -> T,
    ) -> Result<T, StoreError> {
        let names = BTreeSet::from([Name::new(name)?]);
        let outcomes = self.table.change(names, |_, ledger, now, last| change(ledger, now, last));
        let mut outcomes = outcomes.await.map_err(store_error::<D>)?;
        outcomes.pop_first().expect("each name has an outcome").1
    }
}
