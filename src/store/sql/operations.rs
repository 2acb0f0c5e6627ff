//! The calls of the [`Store`](crate::store::Store) trait, for any dialect.

use std::{collections::BTreeSet, time::Duration};

use tokio::time::{sleep, timeout};

use super::{
    PATIENCE,
    batch::{Batch, Replies},
    connections::SEATS,
    dialect::{Dialect, Failure},
    line::{Line, Name},
    reports,
    shortcut::Shortcut,
    table::Table,
};
use crate::store::{
    Action, Capabilities, Inspection, KeyReport, Ledger, Listener, Op, Page, Reply, Store,
    StoreError, async_trait,
    plumbing::{Listeners, Notes, trial},
};

const MAX_BATCH: usize = 256;

pub(super) struct SqlStore<D: Dialect> {
    table: Table<D>,
    shortcut: Shortcut,
    notes: Notes,
    /// The lockers that wake-ups are known to reach.
    subscribed: Listeners,
}

#[async_trait]
impl<D: Dialect> Store for SqlStore<D> {
    fn capabilities(&self) -> Capabilities {
        Capabilities {
            max_batch: MAX_BATCH,
            max_in_flight: SEATS,
            lasting_claims: true,
            reports: true,
            ..Default::default()
        }
    }

    async fn check(&self) -> Result<(), StoreError> {
        trial(self).await
    }

    async fn apply(&self, batch: &[Op]) -> Result<Replies, StoreError> {
        self.notes.cover(batch);
        let mut batch = Batch::new(batch);
        let will_wake =
            batch.ops.first().is_some_and(|op| self.subscribed.contains(op.claim.instance));
        let answer = async {
            // Waiters that poll would otherwise queue for the row, ahead of the release they wait for.
            if !will_wake && batch.ops.iter().all(|op| op.action == Action::Renew) {
                self.answer_polls(&mut batch).await?;
            }
            self.answer_uncontended(&mut batch).await?;
            self.answer_the_rest(&mut batch, will_wake).await
        };
        answer.await.map_err(|failure| failure.error)?;
        Ok(batch.replies)
    }

    async fn listen(&self, listener: Listener) {
        let connections = &self.table.connections;
        let (table, instance) = (&self.table, listener.instance());
        let write_owner = |owner: String| async move {
            reports::write_owner(table, instance, &owner).await.map_err(|failure| failure.error)
        };
        tokio::join!(
            self.notes.keep_written(|| listener.owner().into(), write_owner),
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

    async fn describe(&self, name: &str) -> Result<KeyReport, StoreError> {
        reports::describe(&self.table, name).await.map_err(|failure| failure.error)
    }

    async fn list(
        &self,
        prefix: &str,
        cursor: Option<&str>,
        limit: usize,
    ) -> Result<Page<String>, StoreError> {
        reports::list(&self.table, prefix, cursor, limit).await.map_err(|failure| failure.error)
    }

    async fn guarantees(&self) -> Result<Vec<String>, StoreError> {
        let rows = self.table.connections.query(&self.table.sql("guarantees", &[])).await;
        Ok(rows.map_err(|failure| failure.error)?.concat())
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
        Self {
            table: Table::new(dialect),
            shortcut: Shortcut::default(),
            notes: Notes::default(),
            subscribed: Listeners::default(),
        }
    }

    pub(super) fn dialect(&self) -> &D {
        &self.table.connections.dialect
    }

    async fn answer_polls(&self, batch: &mut Batch<'_>) -> Result<(), Failure> {
        for (name, line) in self.table.read(&batch.open_names()).await? {
            let Ok(ledger) = line.ledger() else { continue };
            let polls = batch.ops_on(&name).map(|op| poll(op, &line, &ledger));
            if let Some(replies) = polls.collect() {
                batch.answer(&name, Ok(replies));
            }
        }
        Ok(())
    }

    async fn answer_uncontended(&self, batch: &mut Batch<'_>) -> Result<(), Failure> {
        match self.shortcut.take(&self.table, batch).await {
            Ok(replies) => replies.iter().for_each(|(name, &it)| batch.answer(name, Ok(vec![it]))),
            Err(failure) => {
                for (name, error) in self.table.overcome(failure, &batch.open_names()).await? {
                    batch.answer(&name, Err(error));
                }
            }
        }
        Ok(())
    }

    async fn answer_the_rest(&self, batch: &mut Batch<'_>, will_wake: bool) -> Result<(), Failure> {
        let apply = |name: &Name, ledger: &mut Ledger, now, last_grant: &mut u64| -> Vec<Reply> {
            let reply = |op| match ledger.apply(op, now, last_grant) {
                Reply::Waiting { valid_for, .. } => Reply::Waiting { valid_for, will_wake },
                reply => reply,
            };
            batch.ops_on(name).map(reply).collect()
        };
        for (name, outcome) in self.table.change(batch.open_names(), apply).await? {
            batch.answer(&name, outcome);
        }
        Ok(())
    }

    /// Removes the rows that dead instances left behind, about once a lease, for ever.
    async fn keep_sweeping(&self, lease: Duration) {
        let interval = lease.clamp(Duration::from_secs(1), Duration::from_mins(1));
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
