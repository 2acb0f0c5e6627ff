//! A pool that never checks or replaces what it lends, and so adds no round trip.

use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::Semaphore;

pub struct Spares<T> {
    idle: Mutex<Vec<T>>,
    count: Semaphore,
}

impl<T> Spares<T> {
    pub fn new(idle: Vec<T>) -> Arc<Self> {
        Arc::new(Self { count: Semaphore::new(idle.len()), idle: Mutex::new(idle) })
    }

    pub async fn take(&self) -> T {
        self.count.acquire().await.expect("the pool is never closed").forget();
        self.idle.lock().pop().expect("each permit stands for a spare")
    }

    pub fn put_back(&self, spare: T) {
        self.idle.lock().push(spare);
        self.count.add_permits(1);
    }
}
