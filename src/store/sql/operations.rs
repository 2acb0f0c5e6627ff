//! The calls of the [`Store`](crate::store::Store) trait, for any dialect.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use tokio::time::{sleep, timeout};

use super::{
    PATIENCE,
    connections::SEATS,
    dialect::{Dialect, Failure},
    line::{Line, Name},
    table::Table,
};
use crate::store::{
    Action, Capabilities, Inspection, Ledger, Listener, Op, Reply, Store, StoreError, async_trait,
    plumbing::{Listeners, trial},
};

const MAX_BATCH: usize = 256;

type Replies = Vec<Result<Reply, StoreError>>;

pub(super) struct SqlStore<D: Dialect> {
    table: Table<D>,
    /// The lockers that wake-ups are known to reach.
    subscribed: Listeners,
}

#[async_trait]
impl<D: Dialect> Store for SqlStore<D> {
    fn capabilities(&self) -> Capabilities {
        Capabilities { max_batch: MAX_BATCH, max_in_flight: SEATS, ..Default::default() }
    }

    async fn check(&self) -> Result<(), StoreError> {
        self.apply(&trial()).await?.into_iter().try_for_each(|reply| reply.map(drop))
    }

    async fn apply(&self, batch: &[Op]) -> Result<Replies, StoreError> {
        let will_wake = batch.first().is_some_and(|op| self.subscribed.contains(op.claim.instance));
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
            let lines = lines.map_err(|failure| failure.error)?;
            by_key.retain(|name, indices| {
                let Some(line) = lines.get(name) else { return true };
                let Ok(ledger) = line.ledger() else { return true };
                let mut needs_write = false;
                for &index in &*indices {
                    match poll(&batch[index], line, &ledger) {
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
        for (name, outcome) in outcomes.map_err(|failure| failure.error)? {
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

    async fn listen(&self, listener: Listener) {
        let connections = &self.table.connections;
        tokio::join!(
            D::pass_on_wake_ups(connections, &self.subscribed, &listener),
            connections.keep_alive(),
            self.keep_sweeping(listener.lease()),
        );
    }

    async fn inspect(&self, name: &str) -> Result<Inspection, StoreError> {
        let lines = self.table.read(&BTreeSet::from([Name::new(name)?])).await;
        match lines.map_err(|failure| failure.error)?.pop_first() {
            Some((_, line)) => Ok(line.ledger()?.inspect(line.now)),
            None => Ok(Inspection::default()),
        }
    }

    async fn force_release(&self, name: &str) -> Result<usize, StoreError> {
        let names = BTreeSet::from([Name::new(name)?]);
        let outcomes = self.table.change(names, |_, it, now, last| it.force_release(now, last));
        outcomes
            .await
            .map_err(|failure| failure.error)?
            .pop_first()
            .expect("each name has an outcome")
            .1
    }
}

impl<D: Dialect> SqlStore<D> {
    pub(super) fn new(dialect: D) -> Self {
        Self { table: Table::new(dialect), subscribed: Listeners::default() }
    }

    pub(super) fn dialect(&self) -> &D {
        &self.table.connections.dialect
    }

    /// Removes the rows that dead instances left behind, about once a lease, for ever.
    async fn keep_sweeping(&self, lease: Duration) {
        let interval = lease.clamp(Duration::from_secs(1), Duration::from_secs(60));
        loop {
            sleep(interval.mul_f64(0.5 + fastrand::f64())).await;
            // A failure waits for the next round. The locker reports outages.
            while let Ok(Ok(MAX_BATCH)) = timeout(PATIENCE, self.sweep()).await {}
        }
    }

    /// Removes a batch of expired rows, and returns how many.
    async fn sweep(&self) -> Result<usize, Failure> {
        let expired = self.table.expired(MAX_BATCH).await?;
        let outcomes = self.table.change(expired, |_, _, _, _| ()).await?;
        Ok(outcomes.values().flatten().count())
    }
}

/// Answers a renewal from a plain read, if its claim goes on waiting and its lease is fresh.
fn poll(op: &Op, line: &Line, ledger: &Ledger) -> Option<Reply> {
    let claim = ledger.claims().find(|claim| claim.id == op.claim && claim.grant.is_none())?;
    let valid_for = Duration::from_micros(claim.expires.checked_sub(line.now)?);
    let none_expired = ledger.claims().all(|claim| claim.expires > line.now);
    let fresh = valid_for >= op.waiting_lease() * 2 / 3;
    (none_expired && fresh).then_some(Reply::Waiting { valid_for, will_wake: false })
}
