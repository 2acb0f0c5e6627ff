//! A locker on Redis that counts what it asks of the store.

use std::sync::Arc;

use async_trait::async_trait;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tower_lock::{
    Locker, Settings,
    store::{Action, Capabilities, Inspection, Listener, Op, RedisStore, Reply, Store, StoreError},
};

#[derive(Default, Deserialize, Serialize)]
pub struct Traffic {
    pub operations: usize,
    pub renewals: usize,
    pub batches_with_renewals: usize,
}

pub fn locker(url: &str) -> (Locker, Arc<Mutex<Traffic>>) {
    let traffic = Arc::<Mutex<Traffic>>::default();
    let inner = RedisStore::from_url(url).expect("a valid URL");
    let locker = Settings::new().build(Counting { inner, traffic: traffic.clone() });
    (locker.expect("the defaults are valid"), traffic)
}

struct Counting {
    inner: RedisStore,
    traffic: Arc<Mutex<Traffic>>,
}

#[async_trait]
impl Store for Counting {
    fn capabilities(&self) -> Capabilities {
        self.inner.capabilities()
    }

    async fn check(&self) -> Result<(), StoreError> {
        self.inner.check().await
    }

    async fn apply(&self, batch: &[Op]) -> Result<Vec<Result<Reply, StoreError>>, StoreError> {
        let renewals = batch.iter().filter(|op| op.action == Action::Renew).count();
        {
            let mut traffic = self.traffic.lock();
            traffic.operations += batch.len();
            traffic.renewals += renewals;
            traffic.batches_with_renewals += usize::from(renewals > 0);
        }
        self.inner.apply(batch).await
    }

    async fn listen(&self, listener: Listener) {
        self.inner.listen(listener).await;
    }

    async fn inspect(&self, name: &str) -> Result<Inspection, StoreError> {
        self.inner.inspect(name).await
    }

    async fn force_release(&self, name: &str) -> Result<usize, StoreError> {
        self.inner.force_release(name).await
    }
}
