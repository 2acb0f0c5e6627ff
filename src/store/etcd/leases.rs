//! Leases that many claims share, and that are never kept alive.
//!
//! A lease is a little longer than asked for, and takes claims for as long as enough of it is left.
//! A renewal moves its claim to a newer lease. So a claim that is left alone ends by itself, and
//! validity rests only on writes that a quorum committed, which a keep-alive is not.
//!
//! A lease's id is a random base plus the earliest time at which it can end. Ids therefore compare
//! as ends do, in a transaction too.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use etcd_client::LeaseGrantOptions;
use parking_lot::Mutex;
use tokio::{
    sync,
    time::{Instant, timeout},
};

use super::Connection;
use crate::store::StoreError;

/// The next lease is asked for this long before the last one stops taking claims.
const AHEAD: Duration = Duration::from_millis(300);
const EARLY_GRANT_TIMEOUT: Duration = Duration::from_secs(2);

pub(super) struct Leases {
    /// One moment, as a time and as an id. Ids count microseconds.
    origin: (Instant, i64),
    state: Mutex<State>,
    granting: Arc<sync::Mutex<()>>,
}

#[derive(Default)]
struct State {
    open: BTreeSet<i64>,
    highest: i64,
}

impl Leases {
    pub fn new() -> Arc<Self> {
        let origin = (Instant::now(), fastrand::i64(1..1 << 62));
        Arc::new(Self { origin, state: Mutex::default(), granting: Arc::default() })
    }

    /// A lease that lasts `length` from `now`, if there is one. Keeps the next one coming.
    pub fn ready(
        self: &Arc<Self>,
        connection: &Arc<Connection>,
        length: Duration,
        now: Instant,
    ) -> Option<i64> {
        let lease = self.find(length, now, Duration::ZERO)?;
        if self.find(length, now, AHEAD).is_none()
            && let Ok(turn) = self.granting.clone().try_lock_owned()
        {
            let (leases, connection) = (self.clone(), connection.clone());
            tokio::spawn(timeout(EARLY_GRANT_TIMEOUT, async move {
                let _turn = turn;
                leases.grant(&connection, length).await
            }));
        }
        Some(lease)
    }

    /// A lease that lasts `length` from `now`, granted if need be.
    pub async fn obtain(
        &self,
        connection: &Connection,
        length: Duration,
        now: Instant,
    ) -> Result<i64, StoreError> {
        let _turn = self.granting.lock().await;
        match self.find(length, now, Duration::ZERO) {
            Some(lease) => Ok(lease),
            None => self.grant(connection, length).await,
        }
    }

    /// The earliest time at which a lease can end, if it is one of ours.
    pub fn end_of(&self, lease: i64) -> Option<Instant> {
        let ours = (self.origin.1..=self.state.lock().highest).contains(&lease);
        ours.then(|| self.origin.0 + Duration::from_micros(lease.abs_diff(self.origin.1)))
    }

    /// Stops using the leases granted so far, which someone may have revoked.
    pub fn forget(&self) {
        self.state.lock().open.clear();
    }

    fn find(&self, length: Duration, now: Instant, spare: Duration) -> Option<i64> {
        let fitting = self.id(now + length + spare) + 1..=self.id(Instant::now() + padded(length));
        self.state.lock().open.range(fitting).next().copied()
    }

    async fn grant(&self, connection: &Connection, length: Duration) -> Result<i64, StoreError> {
        let ttl = padded(length);
        let lease = self.id(Instant::now() + ttl);
        let options = Some(LeaseGrantOptions::new().with_id(lease));
        connection
            .call(connection.client.lease_client().grant(ttl.as_secs() as i64, options))
            .await?;
        let mut state = self.state.lock();
        state.open = state.open.split_off(&self.id(Instant::now()));
        state.open.insert(lease);
        state.highest = state.highest.max(lease);
        Ok(lease)
    }

    fn id(&self, end: Instant) -> i64 {
        self.origin.1 + (end - self.origin.0).as_micros() as i64
    }
}

/// The whole seconds of a lease that takes claims of this length for at least one second.
fn padded(length: Duration) -> Duration {
    Duration::from_secs(length.as_millis().div_ceil(1000) as u64 + 1)
}
