//! What differs from one database to the next.

use std::{collections::HashMap, io::ErrorKind};

use sqlx::{ColumnIndex, Decode, error::DatabaseError};

use super::connections::Connections;
use crate::store::{Listener, StoreError, plumbing::Listeners};

/// The rows that a query gave, each column as text.
pub(super) type Rows = Vec<Vec<String>>;

/// One database: how to reach it, what to say to it, and what its errors mean.
pub(super) trait Dialect: Sized + Send + Sync + 'static {
    type Connection: Send + 'static;

    /// The database's name in messages.
    const NAME: &str;
    /// The text of the [`Statements`].
    const STATEMENTS: &str;
    /// How many names the `remove` statement takes.
    const REMOVE_AT_ONCE: usize;

    fn connect(&self) -> impl Future<Output = Result<Self::Connection, StoreError>> + Send;

    /// What goes before the tables' names, or `None` if they are known not to exist.
    fn find_tables(
        connections: &Connections<Self>,
    ) -> impl Future<Output = Result<Option<String>, Failure>> + Send;

    fn create_tables(
        connections: &Connections<Self>,
    ) -> impl Future<Output = Result<(), Failure>> + Send;

    /// Passes on the database's notifications, and is among `subscribed` while they arrive.
    fn pass_on_wake_ups(
        _connections: &Connections<Self>,
        _subscribed: &Listeners,
        _listener: &Listener,
    ) -> impl Future<Output = ()> + Send {
        async {}
    }

    /// Runs any number of statements in one round trip.
    fn query(
        connection: &mut Self::Connection,
        sql: &str,
    ) -> impl Future<Output = sqlx::Result<Rows>> + Send;

    /// The literal for the bytes that these hexadecimal digits spell.
    fn bytes(hex: &str) -> String;

    fn setback(error: &dyn DatabaseError) -> Option<Setback>;
}

/// A refusal that leaves the connection usable, and that the store deals with by itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Setback {
    MissingTable,
    Deadlock,
    LockTimeout,
}

pub(super) struct Failure {
    pub(super) error: StoreError,
    pub(super) setback: Option<Setback>,
}

impl Failure {
    pub(super) fn of<D: Dialect>(error: sqlx::Error) -> Self {
        let setback = error.as_database_error().and_then(D::setback);
        let lasting = match &error {
            // These SQLSTATE classes are an unsupported feature, bad credentials, no such database
            // or schema, and no rights.
            sqlx::Error::Database(error) => error.code().is_some_and(|code| {
                ["0A", "28", "3D", "3F", "42"].iter().any(|class| code.starts_with(class))
            }),
            // This is how rustls reports a certificate that it does not trust.
            sqlx::Error::Io(error) => error.kind() == ErrorKind::InvalidData,
            sqlx::Error::Configuration(_) | sqlx::Error::Tls(_) | sqlx::Error::Decode(_) => true,
            _ => false,
        };
        let lacks_tls = lasting
            && ["without TLS support", "or use TLS"]
                .iter()
                .any(|it| error.to_string().contains(it));
        let context = match lacks_tls {
            true => format!("{} (tower-lock's cargo feature `tls-aws-lc-rs` gives TLS)", D::NAME),
            false => D::NAME.into(),
        };
        let new = if lasting { StoreError::permanent } else { StoreError::transient };
        Self { error: new(context).with_source(error), setback }
    }
}

pub(super) fn store_error<D: Dialect>(error: sqlx::Error) -> StoreError {
    Failure::of::<D>(error).error
}

impl From<StoreError> for Failure {
    fn from(error: StoreError) -> Self {
        Self { error, setback: None }
    }
}

/// The parts of a `statements.sql`, each of which starts with a line `-- name: ...`.
pub(super) struct Statements(HashMap<&'static str, String>);

impl Statements {
    pub(super) fn parse(file: &'static str) -> Self {
        let parts = file.split("\n-- name: ").skip(1).map(|part| {
            let mut lines = part.lines();
            let name = lines.next().unwrap_or_default();
            let sql: Vec<_> = lines.filter(|line| !line.starts_with("--")).collect();
            (name, sql.join("\n"))
        });
        Self(parts.collect())
    }

    /// The part called `name`, with `values` in place of `$1`, `$2` and so on.
    pub(super) fn fill(&self, name: &str, values: &[&str]) -> String {
        // In one pass, since a value may hold a `$` of its own.
        let mut pieces = self.0[name].split('$');
        let mut sql = pieces.next().unwrap_or_default().to_owned();
        for piece in pieces {
            let (number, rest) = piece.split_at(1);
            sql += values[number.parse::<usize>().expect("a digit follows each `$`") - 1];
            sql += rest;
        }
        sql
    }
}

pub(super) fn as_text<R: sqlx::Row>(rows: Vec<R>) -> sqlx::Result<Rows>
where
    usize: ColumnIndex<R>,
    String: for<'r> Decode<'r, R::Database>,
{
    let columns = |row: &R| (0..row.len()).map(|index| row.try_get_unchecked(index)).collect();
    rows.iter().map(columns).collect()
}
