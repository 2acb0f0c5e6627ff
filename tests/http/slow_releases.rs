use std::time::Duration;

use tokio::time::sleep;
use tower_lock::store::{
    Action, Inspection, Listener, MemoryStore, Op, Reply, Store, StoreError, async_trait,
};

pub const SLOW_RELEASE: Duration = Duration::from_millis(500);

/// Its releases take [`SLOW_RELEASE`] to arrive.
pub struct SlowReleases(pub MemoryStore);

#[async_trait]
impl Store for SlowReleases {
    async fn check(&self) -> Result<(), StoreError> {
        self.0.check().await
    }

    async fn apply(&self, batch: &[Op]) -> Result<Vec<Result<Reply, StoreError>>, StoreError> {
        if batch.iter().any(|op| op.action == Action::Withdraw) {
            sleep(SLOW_RELEASE).await;
        }
        self.0.apply(batch).await
    }

    async fn listen(&self, listener: Listener) {
        self.0.listen(listener).await;
    }

    async fn inspect(&self, name: &str) -> Result<Inspection, StoreError> {
        self.0.inspect(name).await
    }

    async fn force_release(&self, name: &str) -> Result<usize, StoreError> {
        self.0.force_release(name).await
    }
}
