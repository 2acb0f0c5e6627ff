//! Locks in a SQL database: one row for each key in use, holding that key's line of claims.
//!
//! A batch is one transaction of two round trips. The first locks the rows of the batch's keys, in
//! sorted order, and then reads them with the database's clock and the grant counter. A
//! [`Ledger`](super::Ledger) applies the operations. The second writes what changed and commits.
//! Keys that nobody else wants take a [`shortcut`].
//!
//! Statements go out as plain text, so that several share a round trip and a pooler has no prepared
//! statement to lose. Names enter them only as hexadecimal digits.

mod batch;
mod connections;
mod dialect;
mod line;
#[cfg(feature = "mysql")]
mod mysql;
mod operations;
#[cfg(feature = "postgres")]
mod postgres;
mod reports;
mod shortcut;
mod table;
mod url;

use std::time::Duration;

#[cfg(feature = "mysql")]
pub use self::mysql::MySqlStore;
#[cfg(feature = "postgres")]
pub use self::postgres::PostgresStore;

/// How long background work waits for a silent database.
const PATIENCE: Duration = Duration::from_secs(2);
