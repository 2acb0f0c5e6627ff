//! What differs from one database to the next.

use std::{collections::HashMap, io::ErrorKind};

use sqlx::{ColumnIndex, Decode, error::DatabaseError};

use crate::store::StoreError;

/// The rows that a query gave, each column as text.
pub(super) type Rows = Vec<Vec<String>>;

/// One database: how to reach it, what to say to it, and what its errors mean.
pub(super) trait Dialect: Send + Sync + 'static {
    type Connection: Send;

    /// The database's name in messages.
    const NAME: &str;
    /// Creates the tables.
    const SCHEMA: &str;
    /// The text of the [`Statements`].
    const STATEMENTS: &str;
    /// How many names the `remove` statement takes.
    const REMOVE_AT_ONCE: usize;

    fn connect(&self) -> impl Future<Output = sqlx::Result<Self::Connection>> + Send;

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

impl Setback {
    pub(super) fn of<D: Dialect>(error: &sqlx::Error) -> Option<Self> {
        D::setback(error.as_database_error()?)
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
        let fill = |sql: String, (value, number)| sql.replace(&format!("${number}"), value);
        values.iter().copied().zip(1..).fold(self.0[name].clone(), fill)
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

pub(super) fn store_error<D: Dialect>(error: sqlx::Error) -> StoreError {
    let lasting = match &error {
        // These SQLSTATE classes are bad credentials, no such database or schema, and no rights.
        sqlx::Error::Database(error) => error.code().is_some_and(|code| {
            ["28", "3D", "3F", "42"].iter().any(|class| code.starts_with(class))
        }),
        // This is how rustls reports a certificate that it does not trust.
        sqlx::Error::Io(error) => error.kind() == ErrorKind::InvalidData,
        sqlx::Error::Configuration(_) | sqlx::Error::Tls(_) | sqlx::Error::Decode(_) => true,
        _ => false,
    };
    let new = if lasting { StoreError::permanent } else { StoreError::transient };
    new(D::NAME).with_source(error)
}
