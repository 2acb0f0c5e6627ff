//! The databases' own session locks, with an open connection for each client.

use std::sync::Arc;

use async_trait::async_trait;
use futures_util::future::try_join_all;
use sqlx::{Connection, MySqlConnection, PgConnection};
use tower::BoxError;

use super::{
    layer::{Locks, PeerLayer, Release},
    spares::Spares,
};

pub async fn advisory_lock(url: &str, sessions: usize) -> Result<PeerLayer, BoxError> {
    Ok(PeerLayer::new(open::<PgConnection>(url, sessions).await?))
}

pub async fn get_lock(url: &str, sessions: usize) -> Result<PeerLayer, BoxError> {
    Ok(PeerLayer::new(open::<MySqlConnection>(url, sessions).await?))
}

pub async fn open<C: Connection>(url: &str, sessions: usize) -> sqlx::Result<Arc<Spares<C>>> {
    Ok(Spares::new(try_join_all((0..sessions).map(|_| C::connect(url))).await?))
}

#[async_trait]
impl Locks for Arc<Spares<PgConnection>> {
    async fn lock(&self, id: &str, _shared: bool) -> Result<Release, BoxError> {
        let (spares, id) = (self.clone(), id.parse::<i64>()?);
        let mut session = spares.take().await;
        sqlx::query("SELECT pg_advisory_lock($1)").bind(id).execute(&mut session).await?;
        Ok(Box::pin(async move {
            sqlx::query("SELECT pg_advisory_unlock($1)").bind(id).execute(&mut session).await?;
            spares.put_back(session);
            Ok(())
        }))
    }
}

#[async_trait]
impl Locks for Arc<Spares<MySqlConnection>> {
    async fn lock(&self, id: &str, _shared: bool) -> Result<Release, BoxError> {
        let (spares, id) = (self.clone(), id.to_owned());
        let mut session = spares.take().await;
        let get = sqlx::query_scalar::<_, i64>("SELECT GET_LOCK(?, 3600)").bind(&id);
        if get.fetch_all(&mut session).await? != [1] {
            return Err("GET_LOCK timed out".into());
        }
        Ok(Box::pin(async move {
            sqlx::query("SELECT RELEASE_LOCK(?)").bind(id).execute(&mut session).await?;
            spares.put_back(session);
            Ok(())
        }))
    }
}
