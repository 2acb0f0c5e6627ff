//! The store's own few connections.
//!
//! sqlx's pool spends a round trip on each return, reports a refused connection as a timeout, and
//! takes back a connection whose query was abandoned. None of that suits a lock.

use parking_lot::Mutex;
use tokio::sync::{Semaphore, SemaphorePermit};

use super::dialect::{Dialect, Rows, Setback, Statements};

pub(super) const MAX_CONNECTIONS: usize = 4;

pub(super) struct Connections<D: Dialect> {
    pub(super) dialect: D,
    pub(super) statements: Statements,
    idle: Mutex<Vec<D::Connection>>,
    permits: Semaphore,
}

/// A connection in use. Unless it is [finished](Self::finish) it closes, which rolls back.
pub(super) struct Session<'a, D: Dialect> {
    connections: &'a Connections<D>,
    connection: Option<D::Connection>,
    _permit: SemaphorePermit<'a>,
}

impl<D: Dialect> Connections<D> {
    pub(super) fn new(dialect: D) -> Self {
        Self {
            dialect,
            statements: Statements::parse(D::STATEMENTS),
            idle: Mutex::default(),
            permits: Semaphore::new(MAX_CONNECTIONS),
        }
    }

    /// Runs `sql`, which must be safe to repeat and leave no transaction open.
    pub(super) async fn query(&self, sql: &str) -> sqlx::Result<Rows> {
        let (session, rows) = self.start(sql).await?;
        session.put_back();
        Ok(rows)
    }

    /// Runs `sql`, which must be safe to repeat, and keeps the connection for what follows.
    pub(super) async fn start(&self, sql: &str) -> sqlx::Result<(Session<'_, D>, Rows)> {
        let permit = self.permits.acquire().await.expect("the semaphore is never closed");
        let connection = self.idle.lock().pop();
        let mut was_idle = connection.is_some();
        let mut session = Session { connections: self, connection, _permit: permit };
        loop {
            match session.query(sql).await {
                Ok(rows) => return Ok((session, rows)),
                // The server may have closed the connection while it was idle.
                Err(error) if was_idle && Setback::of::<D>(&error).is_none() => {
                    was_idle = false;
                    session.close();
                }
                Err(error) => return Err(session.recover(error).await),
            }
        }
    }
}

impl<D: Dialect> Session<'_, D> {
    /// Runs `sql`, which ends the transaction. It is never repeated: it may have taken effect.
    pub(super) async fn finish(mut self, sql: &str) -> sqlx::Result<()> {
        if let Err(error) = self.query(sql).await {
            return Err(self.recover(error).await);
        }
        self.put_back();
        Ok(())
    }

    async fn query(&mut self, sql: &str) -> sqlx::Result<Rows> {
        let connection = match &mut self.connection {
            Some(connection) => connection,
            none => none.insert(self.connections.dialect.connect().await?),
        };
        D::query(connection, sql).await
    }

    async fn recover(mut self, error: sqlx::Error) -> sqlx::Error {
        let rollback = self.connections.statements.fill("rollback", &[]);
        if Setback::of::<D>(&error).is_some() && self.query(&rollback).await.is_ok() {
            self.put_back();
        }
        error
    }

    fn put_back(mut self) {
        self.connections.idle.lock().extend(self.connection.take());
    }

    /// Closes the idle connections too, since what cut or silenced this one has met them as well.
    fn close(&mut self) {
        if self.connection.take().is_some() {
            self.connections.idle.lock().clear();
        }
    }
}

impl<D: Dialect> Drop for Session<'_, D> {
    fn drop(&mut self) {
        self.close();
    }
}
