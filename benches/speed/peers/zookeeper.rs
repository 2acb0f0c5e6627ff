//! zookeeper-client's lock, which follows Curator's recipe.

use std::{mem::ManuallyDrop, time::Duration};

use async_trait::async_trait;
use tower::BoxError;
use zookeeper_client::{Acls, Client, CreateMode, LockOptions, LockPrefix};

use super::layer::{Locks, PeerLayer, Release};

pub async fn recipe(address: &str) -> Result<PeerLayer, BoxError> {
    let connector = Client::connector().with_session_timeout(Duration::from_mins(1));
    Ok(PeerLayer::new(connector.connect(address).await?))
}

#[async_trait]
impl Locks for Client {
    async fn lock(&self, id: &str, _shared: bool) -> Result<Release, BoxError> {
        let dir = format!("/peer-{id}");
        let container = CreateMode::Container.with_acls(Acls::anyone_all());
        let options = LockOptions::new(Acls::anyone_all()).with_ancestor_options(container)?;
        let lock =
            Client::lock(self, LockPrefix::new_curator(&dir, "lock-")?, b"", options).await?;
        // Dropping the lock would send a second deletion.
        let (client, node) = (self.clone(), ManuallyDrop::new(lock).lock_path().to_owned());
        Ok(Box::pin(async move { Ok(client.delete(&node, None).await?) }))
    }
}
