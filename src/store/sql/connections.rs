//! The store's own few connections.
//!
//! sqlx's pool spends a round trip on each return, reports a refused connection as a timeout, and
//! takes back a connection whose query was abandoned. None of that suits a lock.
//!
//! Closing a connection does not end a session that is stuck in a commit, or that the news does not
//! reach. So each connection has one of a few seats, and ends the seat's last session before it does
//! anything else. New connections come one at a time. That bounds the sessions in any outage.

use std::{collections::VecDeque, sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio::{
    sync::{self, Notify, Semaphore, SemaphorePermit},
    time::{Instant, sleep, timeout},
};

use super::{
    PATIENCE,
    dialect::{Dialect, Failure, Rows, Statements},
};
use crate::store::{
    StoreError,
    plumbing::{HEARTBEAT, LONGEST_QUIET, Link},
};

pub(super) const SEATS: usize = 3;

/// How long a session may take to end, and how often it is looked for meanwhile.
const EVICTION_LIMIT: Duration = Duration::from_secs(1);
const EVICTION_POLL: Duration = Duration::from_millis(20);

/// A name by which the server can find a session.
#[derive(Clone, Copy)]
pub(super) struct Seat(u64);

pub(super) struct Connections<D: Dialect> {
    pub(super) dialect: Arc<D>,
    pub(super) statements: Statements,
    seats: Mutex<Seats<D>>,
    permits: Semaphore,
    returned: Notify,
    /// The connection that is being made, or that waits for a seat.
    newcomer: Link<Mutex<Option<Quiet<D>>>>,
    /// Held from asking for a newcomer until it is seated.
    seating: sync::Mutex<()>,
}

/// The seats that are not in use. Each permit is backed by one.
struct Seats<D: Dialect> {
    /// The longest idle first.
    idle: VecDeque<(Seat, Quiet<D>)>,
    vacant: Vec<Seat>,
}

struct Quiet<D: Dialect> {
    connection: D::Connection,
    since: Instant,
}

/// A connection in use. Unless it is [finished](Self::finish) it closes, which rolls back.
pub(super) struct Session<'a, D: Dialect> {
    connections: &'a Connections<D>,
    seat: Seat,
    connection: Option<D::Connection>,
    is_new: bool,
    _permit: SemaphorePermit<'a>,
}

impl<D: Dialect> Connections<D> {
    pub(super) fn new(dialect: D) -> Self {
        let vacant = (0..SEATS).map(|_| Seat::new()).collect();
        Self {
            dialect: Arc::new(dialect),
            statements: Statements::parse(D::STATEMENTS),
            seats: Mutex::new(Seats { idle: VecDeque::new(), vacant }),
            permits: Semaphore::new(SEATS),
            returned: Notify::new(),
            newcomer: Link::new(),
            seating: sync::Mutex::new(()),
        }
    }

    /// Runs `sql`, which must be safe to repeat and leave no transaction open.
    pub(super) async fn query(&self, sql: &str) -> Result<Rows, Failure> {
        let (session, rows) = self.start(sql).await?;
        session.put_back();
        Ok(rows)
    }

    /// Runs `sql`, which must be safe to repeat, and keeps the connection for what follows.
    pub(super) async fn start(&self, sql: &str) -> Result<(Session<'_, D>, Rows), Failure> {
        let mut is_first_try = true;
        loop {
            let mut session = self.session().await?;
            match session.query(sql).await {
                Ok(rows) => return Ok((session, rows)),
                // The server may have closed the connection while it was idle.
                Err(failure) if is_first_try && !session.is_new && failure.setback.is_none() => {
                    is_first_try = false;
                }
                Err(failure) => return Err(session.recover(failure).await),
            }
        }
    }

    /// Uses each connection that has been quiet for a while, for ever.
    pub(super) async fn keep_alive(&self) {
        let heartbeat = self.statements.fill("heartbeat", &[]);
        let is_due = |quiet: &Quiet<D>| quiet.since.elapsed() >= HEARTBEAT / 2;
        loop {
            sleep(HEARTBEAT / 2).await;
            while self.has_newcomer() || self.seats.lock().idle.iter().any(|(_, it)| is_due(it)) {
                let Ok(Ok(_)) = timeout(PATIENCE, self.query(&heartbeat)).await else { break };
            }
        }
    }

    async fn session(&self) -> Result<Session<'_, D>, Failure> {
        let _permit = self.permits.acquire().await.expect("the semaphore is never closed");
        loop {
            let returned = self.returned.notified();
            if !self.has_newcomer()
                && let Some((seat, connection)) = self.seats.lock().take_idle()
            {
                let connection = Some(connection);
                return Ok(Session { connections: self, seat, connection, is_new: false, _permit });
            }
            let (_seating, connection) = tokio::select! {
                biased;
                () = returned => continue,
                newcomer = self.next_newcomer() => newcomer?,
            };
            let Some(seat) = self.seats.lock().vacant.pop() else { continue };
            let mut session =
                Session { connections: self, seat, connection, is_new: true, _permit };
            session.take_seat().await?;
            return Ok(session);
        }
    }

    fn has_newcomer(&self) -> bool {
        self.newcomer.current().is_some_and(|it| it.lock().as_ref().is_some_and(Quiet::is_trusted))
    }

    async fn next_newcomer(
        &self,
    ) -> Result<(sync::MutexGuard<'_, ()>, Option<D::Connection>), StoreError> {
        let seating = self.seating.lock().await;
        let usable = |it: &Mutex<Option<_>>| it.lock().as_ref().is_some_and(Quiet::is_trusted);
        let connect = |dialect: Arc<D>| async move {
            Ok(Arc::new(Mutex::new(Some(Quiet::new(dialect.connect().await?)))))
        };
        let newcomer = self.newcomer.get(usable, &self.dialect, connect).await?.lock().take();
        Ok((seating, newcomer.map(|quiet| quiet.connection)))
    }
}

impl Seat {
    pub(super) fn new() -> Self {
        // Not from fastrand, which a program may have seeded alike in every instance.
        Self(getrandom::u64().unwrap_or_else(|_| fastrand::u64(..)))
    }

    pub(super) fn name(self) -> String {
        format!("tower-lock {:016x}", self.0)
    }

    /// `sql` behind a comment that names the seat.
    pub(super) fn sign(self, sql: &str) -> String {
        format!("/* {} */ {sql}", self.name())
    }
}

impl<D: Dialect> Seats<D> {
    fn take_idle(&mut self) -> Option<(Seat, D::Connection)> {
        loop {
            match self.idle.pop_front()? {
                (seat, quiet) if quiet.is_trusted() => return Some((seat, quiet.connection)),
                (seat, _) => self.vacant.push(seat),
            }
        }
    }
}

impl<D: Dialect> Quiet<D> {
    fn new(connection: D::Connection) -> Self {
        Self { connection, since: Instant::now() }
    }

    fn is_trusted(&self) -> bool {
        self.since.elapsed() < LONGEST_QUIET
    }
}

impl<D: Dialect> Session<'_, D> {
    /// Runs `sql`, which ends the transaction. It is never repeated: it may have taken effect.
    pub(super) async fn finish(mut self, sql: &str) -> Result<(), Failure> {
        if let Err(failure) = self.query(sql).await {
            return Err(self.recover(failure).await);
        }
        self.put_back();
        Ok(())
    }

    pub(super) async fn query(&mut self, sql: &str) -> Result<Rows, Failure> {
        let connection = self.connection.as_mut().expect("only `put_back` takes the connection");
        D::query(connection, &self.seat.sign(sql)).await.map_err(Failure::of::<D>)
    }

    async fn take_seat(&mut self) -> Result<(), Failure> {
        let (deadline, seat) = (Instant::now() + EVICTION_LIMIT, self.seat.name());
        let statements = &self.connections.statements;
        loop {
            let sitting = match self.query(&statements.fill("take_seat", &[&seat])).await {
                // Locks work all the same on a server that has no such means.
                Err(failure) if !failure.error.is_transient() => return Ok(()),
                sitting => sitting?.concat(),
            };
            if sitting.is_empty() {
                return Ok(());
            }
            if Instant::now() > deadline {
                let stuck = format!("{} does not end a session that was given up", D::NAME);
                return Err(StoreError::transient(stuck).into());
            }
            // It may have ended by itself. The next look shows any other failure.
            let _ = self.query(&statements.fill("evict", &[&sitting[0]])).await;
            sleep(EVICTION_POLL).await;
        }
    }

    async fn recover(mut self, failure: Failure) -> Failure {
        let rollback = self.connections.statements.fill("rollback", &[]);
        if failure.setback.is_some() && self.query(&rollback).await.is_ok() {
            self.put_back();
        }
        failure
    }

    fn put_back(mut self) {
        let idle = self.connection.take().map(|connection| (self.seat, Quiet::new(connection)));
        self.connections.seats.lock().idle.extend(idle);
        self.connections.returned.notify_waiters();
    }
}

impl<D: Dialect> Drop for Session<'_, D> {
    /// Closes the idle connections too, since what cut or silenced this one has met them as well.
    fn drop(&mut self) {
        if self.connection.take().is_some() {
            let Seats { idle, vacant } = &mut *self.connections.seats.lock();
            vacant.extend(idle.drain(..).map(|(seat, _)| seat).chain([self.seat]));
        }
    }
}
