//! What no distributed lock can beat.

use async_trait::async_trait;
use redis::aio::MultiplexedConnection;
use tokio::sync::Mutex;
use tower::BoxError;

use super::{
    Library,
    layer::{Locks, PeerLayer, Release, by_dropping},
};
use crate::run::stores::Urls;

/// For a hot key: one mutex for all the instances.
pub fn mutex() -> PeerLayer {
    PeerLayer::new(OneMutex)
}

/// For a free key: a `PING`.
pub async fn round_trip(urls: &Urls) -> Result<PeerLayer, BoxError> {
    let client = super::redis::client(Library::MultiplexedRecipe.peer(), &urls.nodes[0])?;
    Ok(PeerLayer::new(Ping(client.get_multiplexed_async_connection().await?)))
}

struct OneMutex;

#[async_trait]
impl Locks for OneMutex {
    async fn lock(&self, _id: &str, _shared: bool) -> Result<Release, BoxError> {
        static MUTEX: Mutex<()> = Mutex::const_new(());
        Ok(by_dropping(MUTEX.lock().await))
    }
}

struct Ping(MultiplexedConnection);

#[async_trait]
impl Locks for Ping {
    async fn lock(&self, _id: &str, _shared: bool) -> Result<Release, BoxError> {
        redis::cmd("PING").exec_async(&mut self.0.clone()).await?;
        Ok(by_dropping(()))
    }
}
