//! One memory store, and lockers that reach it over a link with a round trip of 2 ms.

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use tokio::{task::JoinHandle, time::sleep};
use tower_lock::{
    Acquire, Error, Guard, Locker, Settings,
    store::{
        Action, Capabilities, Inspection, Listener, MemoryStore, Op, Reply, Store, StoreError,
        async_trait,
    },
};

pub fn ms(millis: u64) -> Duration {
    Duration::from_millis(millis)
}

pub fn secs(seconds: u64) -> Duration {
    Duration::from_secs(seconds)
}

/// Starts a request, and gives it time to reach the store.
pub async fn queue(request: Acquire) -> JoinHandle<Result<Guard, Error>> {
    let task = tokio::spawn(request.into_future());
    sleep(ms(10)).await;
    task
}

#[derive(Clone, Default)]
pub struct World {
    pub store: MemoryStore,
    batches: Arc<Mutex<Vec<Vec<Action>>>>,
    request_delay: Arc<Mutex<Duration>>,
    reply_delay: Arc<Mutex<Duration>>,
    /// Added to each direction, and to wake-ups.
    distance: Duration,
}

impl World {
    pub fn with_round_trip(round_trip: Duration) -> Self {
        Self { distance: round_trip / 2 - ms(1), ..Self::default() }
    }

    pub fn locker(&self) -> Locker {
        self.locker_with(Settings::new())
    }

    pub fn locker_with(&self, settings: Settings) -> Locker {
        settings.build(self.clone()).unwrap()
    }

    pub fn delay_requests(&self, delay: Duration) {
        *self.request_delay.lock().unwrap() = delay;
    }

    pub fn delay_replies(&self, delay: Duration) {
        *self.reply_delay.lock().unwrap() = delay;
    }

    /// The batches that were sent since the last call.
    pub fn batches(&self) -> Vec<Vec<Action>> {
        std::mem::take(&mut self.batches.lock().unwrap())
    }

    pub async fn assert_idle(&self) {
        sleep(ms(10)).await;
        assert_eq!(self.store.keys_in_use(), 0, "a claim is left");
        self.batches();
        sleep(secs(60)).await;
        assert_eq!(self.batches(), [[]; 0], "the store is still being called");
    }
}

#[async_trait]
impl Store for World {
    fn capabilities(&self) -> Capabilities {
        let mut capabilities = Capabilities::default();
        capabilities.lasting_claims = true;
        capabilities
    }

    async fn check(&self) -> Result<(), StoreError> {
        self.store.check().await
    }

    async fn apply(&self, batch: &[Op]) -> Result<Vec<Result<Reply, StoreError>>, StoreError> {
        self.batches.lock().unwrap().push(batch.iter().map(|op| op.action).collect());
        let delay = ms(1) + self.distance + *self.reply_delay.lock().unwrap();
        let on_its_way = ms(1) + self.distance + *self.request_delay.lock().unwrap();
        // A message arrives whether or not anyone still waits for the answer.
        let (store, batch) = (self.store.clone(), batch.to_vec());
        let arrival = tokio::spawn(async move {
            sleep(on_its_way).await;
            store.apply(&batch).await
        });
        let replies = arrival.await.unwrap();
        sleep(delay).await;
        replies
    }

    async fn listen(&self, listener: Listener) {
        if self.distance.is_zero() {
            return self.store.listen(listener).await;
        }
        let (near_store, mut signals) = Listener::new(listener.instance(), listener.lease());
        self.store.listen(near_store).await;
        while let Some(signal) = signals.recv().await {
            let (listener, delay) = (listener.clone(), ms(1) + self.distance);
            tokio::spawn(async move {
                sleep(delay).await;
                listener.send(signal);
            });
        }
    }

    async fn inspect(&self, name: &str) -> Result<Inspection, StoreError> {
        self.store.inspect(name).await
    }

    async fn force_release(&self, name: &str) -> Result<usize, StoreError> {
        self.store.force_release(name).await
    }
}
