//! etcd's lock call. Its owner is a lease, so each client has one, granted beforehand.

use std::sync::Arc;

use async_trait::async_trait;
use etcd_client::{Client, LockClient, LockOptions};
use futures_util::future::try_join_all;
use tower::BoxError;

use super::{
    layer::{Locks, PeerLayer, Release},
    spares::Spares,
};

/// Long enough that none expires, and makes etcd write, during a later run.
const LEASE_SECONDS: i64 = 3600;

pub async fn lock_call(address: &str, sessions: usize) -> Result<PeerLayer, BoxError> {
    let client = Client::connect([address], None).await?;
    let grant = async |_| client.lease_client().grant(LEASE_SECONDS, None).await.map(|it| it.id());
    let leases = Spares::new(try_join_all((0..sessions).map(grant)).await?);
    Ok(PeerLayer::new(LockCall { client: client.lock_client(), leases }))
}

struct LockCall {
    client: LockClient,
    leases: Arc<Spares<i64>>,
}

#[async_trait]
impl Locks for LockCall {
    async fn lock(&self, id: &str, _shared: bool) -> Result<Release, BoxError> {
        let (mut client, leases) = (self.client.clone(), self.leases.clone());
        let lease = leases.take().await;
        let options = LockOptions::new().with_lease(lease);
        let lock = client.lock(format!("peer/{id}"), Some(options)).await?;
        Ok(Box::pin(async move {
            client.unlock(lock.key()).await?;
            leases.put_back(lease);
            Ok(())
        }))
    }
}
