//! Hears of grants on a connection of its own, by `LISTEN`.
//!
//! Through a pooler in transaction mode `LISTEN` succeeds and nothing arrives. So waiters go on
//! polling until a notification sent on another connection has come through.

use std::{convert::Infallible, io, sync::atomic::Ordering, time::Duration};

use sqlx::{
    AssertSqlSafe,
    postgres::{PgListener, PgPoolOptions},
};
use tokio::time::{sleep, timeout};

use super::Postgres;
use crate::store::{
    Listener, Signal,
    sql::operations::{PATIENCE, SqlStore},
};

/// How long the connection may be quiet before it is tested.
const HEARTBEAT: Duration = Duration::from_secs(5);
const AFTER_FAILURE: Duration = Duration::from_millis(500);
const AFTER_SILENCE: Duration = Duration::from_secs(60);

pub(super) async fn pass_on(store: &SqlStore<Postgres>, listener: &Listener) {
    let mut was_silent = false;
    loop {
        let pause = match subscribe(store, listener).await {
            Ok(Some(subscription)) => {
                was_silent = false;
                let Err(error) = relay(store, listener, subscription).await;
                tracing::debug!(%error, "lost the connection for PostgreSQL's notifications");
                AFTER_FAILURE
            }
            Ok(None) => {
                if !std::mem::replace(&mut was_silent, true) {
                    tracing::info!("PostgreSQL's notifications do not arrive, so waiters poll");
                }
                AFTER_SILENCE
            }
            Err(_) => AFTER_FAILURE,
        };
        sleep(pause.mul_f64(0.5 + fastrand::f64())).await;
    }
}

/// Listens on the instance's channel, or gives `None` if notifications do not arrive.
async fn subscribe(
    store: &SqlStore<Postgres>,
    listener: &Listener,
) -> sqlx::Result<Option<PgListener>> {
    let connections = &store.table.connections;
    let pool = PgPoolOptions::new().max_connections(1).max_lifetime(None).idle_timeout(None);
    let pool = pool.connect_lazy_with(connections.dialect.options());
    let mut subscription = in_time(PgListener::connect_with(&pool)).await?;
    subscription.eager_reconnect(false);

    // A pooler leaves its server connection listening, so the test has a channel of its own.
    let probe = format!("probe_{:016x}", fastrand::u64(..));
    in_time(subscription.listen(&format!("tower_lock_{probe}"))).await?;
    in_time(connections.query(&connections.statements.fill("wake", &[&probe, ""]))).await?;
    let Ok(heard) = timeout(PATIENCE, subscription.try_recv()).await else { return Ok(None) };
    heard?.ok_or_else(closed)?;

    in_time(subscription.listen(&format!("tower_lock_{}", listener.instance()))).await?;
    Ok(Some(subscription))
}

async fn relay(
    store: &SqlStore<Postgres>,
    listener: &Listener,
    mut subscription: PgListener,
) -> sqlx::Result<Infallible> {
    let _promise = Promise::new(store, listener);
    loop {
        match timeout(HEARTBEAT, subscription.try_recv()).await {
            Ok(heard) => {
                let signal = parse(heard?.ok_or_else(closed)?.payload());
                listener.send(signal.unwrap_or(Signal::CheckAll));
            }
            Err(_) => {
                let heartbeat = store.table.connections.statements.fill("heartbeat", &[]);
                in_time(sqlx::raw_sql(AssertSqlSafe(heartbeat)).execute(&mut subscription)).await?;
            }
        }
    }
}

/// While this lives, waiting claims are told that they will be woken.
struct Promise<'a>(&'a SqlStore<Postgres>, &'a Listener);

impl<'a> Promise<'a> {
    fn new(store: &'a SqlStore<Postgres>, listener: &'a Listener) -> Self {
        let promise = Self(store, listener);
        promise.announce(true);
        promise
    }

    fn announce(&self, will_wake: bool) {
        self.0.will_wake.store(will_wake, Ordering::Relaxed);
        self.1.send(Signal::CheckAll);
    }
}

impl Drop for Promise<'_> {
    fn drop(&mut self) {
        self.announce(false);
    }
}

fn parse(news: &str) -> Option<Signal> {
    Some(match news.split_once(' ') {
        Some((claim, grant)) => {
            Signal::Granted { claim: claim.parse().ok()?, grant: grant.parse().ok()? }
        }
        None => Signal::Check(news.parse().ok()?),
    })
}

async fn in_time<T>(call: impl Future<Output = sqlx::Result<T>>) -> sqlx::Result<T> {
    timeout(PATIENCE, call).await.map_err(io::Error::from)?
}

fn closed() -> io::Error {
    io::ErrorKind::ConnectionAborted.into()
}
