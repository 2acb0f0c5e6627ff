//! Reading the lock table, and changing it in transactions.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use parking_lot::Mutex;

use super::{
    connections::Connections,
    dialect::{Dialect, Failure, Rows, Setback},
    line::{Line, Name, format_claims},
};
use crate::store::{Ledger, Signal, StoreError};

/// The counter is the highest of this many rows, so that commits need not wait for each other.
const COUNTER_ROWS: u8 = 16;

/// How often a transaction is tried in the face of [`Setback`]s.
const ATTEMPTS: usize = 8;

/// What became of each key of a transaction.
pub(super) type Outcomes<T> = BTreeMap<Name, Result<T, StoreError>>;

pub(super) struct Table<D: Dialect> {
    pub(super) connections: Connections<D>,
    /// What goes before the tables' names, once they are found.
    place: Mutex<Option<Arc<str>>>,
}

impl<D: Dialect> Table<D> {
    pub(super) fn new(dialect: D) -> Self {
        Self { connections: Connections::new(dialect), place: Mutex::default() }
    }

    /// Reads the rows that there are for `names`, without locking them or waiting for a row.
    pub(super) async fn read(
        &self,
        names: &BTreeSet<Name>,
    ) -> Result<BTreeMap<Name, Line>, Failure> {
        if names.is_empty() {
            return Ok(BTreeMap::new());
        }
        let rows = self.query("read", &[&Self::list(names)]).await?;
        Ok(rows.into_iter().map(Line::parse).collect::<Result<_, _>>()?)
    }

    /// Finds up to `limit` keys whose claims have all ended.
    pub(super) async fn expired(&self, limit: usize) -> Result<BTreeSet<Name>, Failure> {
        self.query("expired", &[&limit.to_string()]).await.map(names_in)
    }

    /// Calls `change` with each key's ledger, the clock and the last grant number, and commits the
    /// result. `change` is called anew if the transaction has to be repeated.
    pub(super) async fn change<T: Send>(
        &self,
        mut names: BTreeSet<Name>,
        change: impl Fn(&Name, &mut Ledger, u64, &mut u64) -> T + Sync,
    ) -> Result<Outcomes<T>, Failure> {
        let mut outcomes = Outcomes::new();
        let mut attempts = 0;
        while !names.is_empty() {
            attempts += 1;
            match self.transact(&names, &change).await {
                Ok(changed) => {
                    outcomes.extend(changed);
                    break;
                }
                Err(failure) if attempts == ATTEMPTS => return Err(failure),
                Err(failure) => {
                    for (name, error) in self.overcome(failure, &names).await? {
                        names.remove(&name);
                        outcomes.insert(name, Err(error));
                    }
                }
            }
        }
        Ok(outcomes)
    }

    /// Deals with a setback so that `names` can be tried again, and gives those that cannot.
    pub(super) async fn overcome(
        &self,
        failure: Failure,
        names: &BTreeSet<Name>,
    ) -> Result<Vec<(Name, StoreError)>, Failure> {
        let locked = match failure.setback {
            Some(Setback::MissingTable) => self.create().await.map(|()| Vec::new())?,
            Some(Setback::Deadlock) => Vec::new(),
            Some(Setback::LockTimeout) => self.locked_among(names).await?,
            None => return Err(failure),
        };
        Ok(locked.into_iter().map(|name| (name, failure.error.clone())).collect())
    }

    async fn transact<T: Send>(
        &self,
        names: &BTreeSet<Name>,
        change: &(impl Fn(&Name, &mut Ledger, u64, &mut u64) -> T + Sync),
    ) -> Result<Outcomes<T>, Failure> {
        let place = self.place().await?;
        // An idle key gets an empty row to lock. The counter is read only once the locks are held,
        // so it includes every grant that these keys have had.
        let empty_rows: Vec<_> = names.iter().map(|name| Self::row(name, "", 0)).collect();
        let lock = self.sql("lock", &[&place, &empty_rows.join(",")]);
        let read = self.sql("read", &[&place, &Self::list(names)]);
        let (session, rows) = self.connections.start(&(lock + &read)).await?;

        let mut outcomes = Outcomes::new();
        let mut writes = Writes::default();
        for columns in rows {
            let (name, line) = Line::parse(columns)?;
            let outcome = line.ledger().map(|mut ledger| {
                let mut last_grant = line.last_grant;
                let outcome = change(&name, &mut ledger, line.now, &mut last_grant);
                self.record(&mut writes, &name, &line, ledger, last_grant);
                outcome
            });
            outcomes.insert(name, outcome);
        }
        if !outcomes.keys().eq(names) {
            return Err(StoreError::transient("`tower_lock_keys` did not keep the names").into());
        }
        session.finish(&self.ending(&place, writes)).await?;
        Ok(outcomes)
    }

    fn record(&self, writes: &mut Writes, name: &Name, old: &Line, mut new: Ledger, grant: u64) {
        let claims = format_claims(&new);
        match new.claims().map(|claim| claim.expires).max() {
            None => writes.idle.push(D::bytes(&name.0)),
            Some(_) if claims == old.claims => {}
            Some(expires) => writes.rows.push(Self::row(name, &claims, expires)),
        }
        if grant > old.last_grant {
            writes.last_grant = writes.last_grant.max(Some(grant));
        }
        for (claim, signal) in new.take_signals() {
            let news = match signal {
                Signal::Granted { grant, .. } => format!("{claim} {grant}"),
                _ => claim.to_string(),
            };
            writes.wake_ups += &self.sql("wake", &[&claim.instance.to_string(), &news]);
        }
    }

    /// The statements that end a transaction.
    fn ending(&self, place: &str, writes: Writes) -> String {
        let mut sql = String::new();
        if !writes.rows.is_empty() {
            sql += &self.sql("save", &[place, &writes.rows.join(",")]);
        }
        for idle in writes.idle.chunks(D::REMOVE_AT_ONCE) {
            sql += &self.sql("remove", &[place, &idle.join(",")]);
        }
        if let Some(grant) = writes.last_grant {
            sql += &self.sql("count", &[place, &Self::counter_row(), &grant.to_string()]);
        }
        // With nothing to write, a rollback frees the rows without waiting for the disk.
        let end = if sql.is_empty() { "rollback" } else { "commit" };
        sql + &writes.wake_ups + &self.sql(end, &[])
    }

    /// The keys whose rows someone else has locked.
    async fn locked_among(&self, names: &BTreeSet<Name>) -> Result<Vec<Name>, Failure> {
        let present = self.read(names).await?;
        let unlocked = names_in(self.query("unlocked", &[&Self::list(names)]).await?);
        Ok(present.into_keys().filter(|name| !unlocked.contains(name)).collect())
    }

    pub(super) async fn place(&self) -> Result<Arc<str>, Failure> {
        if let Some(place) = self.place.lock().clone() {
            return Ok(place);
        }
        let place = D::find_tables(&self.connections).await?.ok_or_else(|| Failure {
            error: StoreError::transient("the lock tables are still being created"),
            setback: Some(Setback::MissingTable),
        })?;
        Ok(self.place.lock().insert(place.into()).clone())
    }

    async fn create(&self) -> Result<(), Failure> {
        *self.place.lock() = None;
        match D::create_tables(&self.connections).await {
            // Another instance is still at it.
            Err(Failure { setback: Some(Setback::LockTimeout), .. }) => Ok(()),
            outcome => outcome,
        }
    }

    /// Runs one statement that is safe to repeat. A table that is not there yet has no rows.
    pub(super) async fn query(&self, statement: &str, values: &[&str]) -> Result<Rows, Failure> {
        let rows = async {
            let place = self.place().await?;
            let sql = self.sql(statement, &[&[&*place], values].concat());
            self.connections.query(&self.sql("query", &[&sql])).await
        };
        match rows.await {
            Err(Failure { setback: Some(Setback::MissingTable), .. }) => {
                *self.place.lock() = None;
                Ok(Vec::new())
            }
            rows => rows,
        }
    }

    /// One of the counter's rows.
    pub(super) fn counter_row() -> String {
        fastrand::u8(..COUNTER_ROWS).to_string()
    }

    pub(super) fn sql(&self, statement: &str, values: &[&str]) -> String {
        self.connections.statements.fill(statement, values)
    }

    fn row(name: &Name, claims: &str, expires: u64) -> String {
        format!("({},'{claims}',{expires})", D::bytes(&name.0))
    }

    fn list(names: &BTreeSet<Name>) -> String {
        names.iter().map(|name| D::bytes(&name.0)).collect::<Vec<_>>().join(",")
    }
}

/// What a transaction has to write, as pieces of SQL.
#[derive(Default)]
struct Writes {
    rows: Vec<String>,
    idle: Vec<String>,
    last_grant: Option<u64>,
    wake_ups: String,
}

fn names_in(rows: Rows) -> BTreeSet<Name> {
    rows.into_iter().flatten().map(Name).collect()
}
