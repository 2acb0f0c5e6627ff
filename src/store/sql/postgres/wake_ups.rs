//! Hears of grants on a connection of its own, by `LISTEN`.
//!
//! Through a pooler in transaction mode `LISTEN` succeeds and nothing arrives. So waiters go on
//! polling until a notification sent on another connection has come through.

use std::{convert::Infallible, io};

use sqlx::{
    AssertSqlSafe,
    postgres::{PgListener, PgPoolOptions},
};
use tokio::time::timeout;

use super::Postgres;
use crate::store::{
    Listener, Signal, StoreError,
    plumbing::{Ended, HEARTBEAT, Listeners, connect_patiently, keep_subscribed},
    sql::{
        PATIENCE,
        connections::{Connections, Seat},
        dialect::store_error,
    },
};

pub(super) struct WakeUps<'a> {
    pub connections: &'a Connections<Postgres>,
    pub subscribed: &'a Listeners,
    pub listener: &'a Listener,
    pub seat: Seat,
}

impl WakeUps<'_> {
    pub async fn pass_on(&self) -> Infallible {
        keep_subscribed(|| async {
            match self.subscribe().await {
                Ok(Some(subscription)) => {
                    let Err(error) = self.relay(subscription).await;
                    tracing::debug!(%error, "lost the connection for PostgreSQL's notifications");
                    Ended::Cut
                }
                Ok(None) => Ended::Refused(StoreError::permanent(
                    "PostgreSQL's notifications do not arrive, as through a pooler",
                )),
                Err(error) => Ended::Failed(error),
            }
        })
        .await
    }

    /// Listens on the instance's channel, or gives `None` if notifications do not arrive.
    async fn subscribe(&self) -> Result<Option<PgListener>, StoreError> {
        self.command("take_seat", &[&self.seat.name()]).await?;
        let mut subscription = connect_patiently(|| self.connect()).await?;
        subscription.eager_reconnect(false);

        // A pooler leaves its server connection listening, so the test has a channel of its own.
        let probe = format!("probe_{:016x}", fastrand::u64(..));
        self.listen(&mut subscription, &probe).await?;
        self.command("wake", &[&probe, ""]).await?;
        // While it ran `LISTEN`, it may have heard another instance's test on a pooler's connection.
        let own_test = async {
            loop {
                let heard = subscription.try_recv().await.map_err(failed)?.ok_or_else(closed)?;
                if heard.channel().ends_with(&probe) {
                    return Ok::<_, StoreError>(());
                }
            }
        };
        let Ok(heard) = timeout(PATIENCE, own_test).await else { return Ok(None) };
        heard?;

        self.listen(&mut subscription, &self.listener.instance().to_string()).await?;
        Ok(Some(subscription))
    }

    async fn connect(&self) -> Result<PgListener, StoreError> {
        let pool = PgPoolOptions::new().max_connections(1).max_lifetime(None).idle_timeout(None);
        let pool = pool.connect_lazy_with(self.connections.dialect.options().await?);
        PgListener::connect_with(&pool).await.map_err(failed)
    }

    async fn relay(&self, mut subscription: PgListener) -> Result<Infallible, StoreError> {
        let _subscribed = self.subscribed.subscribe(self.listener);
        loop {
            match timeout(HEARTBEAT, subscription.try_recv()).await {
                Ok(heard) => {
                    let signal = parse(heard.map_err(failed)?.ok_or_else(closed)?.payload());
                    self.listener.send(signal.unwrap_or(Signal::CheckAll));
                }
                Err(_) => self.say(&mut subscription, "heartbeat", &[]).await?,
            }
        }
    }

    async fn listen(&self, subscription: &mut PgListener, channel: &str) -> Result<(), StoreError> {
        self.say(subscription, "listen", &[channel]).await
    }

    /// Runs a statement on the subscription's own connection.
    async fn say(
        &self,
        subscription: &mut PgListener,
        statement: &str,
        values: &[&str],
    ) -> Result<(), StoreError> {
        let sql = self.seat.sign(&self.connections.statements.fill(statement, values));
        let answer = timeout(PATIENCE, sqlx::raw_sql(AssertSqlSafe(sql)).execute(subscription));
        answer.await.map_err(|_| silent())?.map(drop).map_err(failed)
    }

    /// Runs a statement on one of the store's other connections.
    async fn command(&self, statement: &str, values: &[&str]) -> Result<(), StoreError> {
        let sql = self.connections.statements.fill(statement, values);
        match timeout(PATIENCE, self.connections.query(&sql)).await.map_err(|_| silent())? {
            // If a refusal matters, the test notification does not arrive.
            Err(failure) if failure.error.is_transient() => Err(failure.error),
            _ => Ok(()),
        }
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

fn failed(error: sqlx::Error) -> StoreError {
    store_error::<Postgres>(error)
}

fn closed() -> StoreError {
    failed(io::Error::from(io::ErrorKind::ConnectionAborted).into())
}

fn silent() -> StoreError {
    failed(io::Error::from(io::ErrorKind::TimedOut).into())
}
