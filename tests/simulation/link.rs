//! A network between one locker and the memory store, which delays, loses and repeats messages.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex},
    time::Duration,
};

use tokio::{sync::oneshot, time::sleep};
use tower_lock::store::{
    Action, Capabilities, ClaimId, Inspection, Listener, MemoryStore, Op, Reply, Signal, Store,
    StoreError, async_trait,
};

/// The longest that a message is on its way.
pub const LONGEST_DELAY: Duration = Duration::from_millis(1500);

#[derive(Clone, Copy, PartialEq)]
pub enum Weather {
    Calm,
    /// The chance of each kind of trouble, for each message.
    Rough(f64),
    Cut,
}

#[derive(Clone)]
pub struct Link {
    store: MemoryStore,
    capabilities: Capabilities,
    weather: Arc<Mutex<Weather>>,
    /// How each claim was queued, if this link gives a full lease with the grant.
    queued: Option<Arc<Mutex<HashMap<ClaimId, Op>>>>,
}

impl Link {
    pub fn new(store: &MemoryStore, queues: bool, weather: Weather) -> Self {
        let mut capabilities = Capabilities::default();
        capabilities.queues = queues;
        capabilities.lasting_claims = true;
        capabilities.max_batch = fastrand::choice([1, 3, 128]).unwrap();
        capabilities.max_in_flight = fastrand::choice([2, 64, 64]).unwrap();
        let (weather, queued) =
            (Arc::new(Mutex::new(weather)), fastrand::bool().then(Arc::default));
        Self { store: store.clone(), capabilities, weather, queued }
    }

    pub fn set(&self, weather: Weather) {
        *self.weather.lock().unwrap() = weather;
    }

    /// Lengthens the lease of a claim that has just been granted, and says so.
    fn with_full_lease(&self, signal: &Signal) -> Option<Signal> {
        let &Signal::Granted { claim, .. } = signal else { return None };
        let mut renewal = self.queued.as_ref()?.lock().unwrap().get(&claim)?.clone();
        renewal.action = Action::Renew;
        let Ok(Reply::Granted { grant, valid_for }) = self.store.apply_now(&renewal) else {
            return None;
        };
        Some(Signal::Leased { claim, grant, valid_for })
    }

    /// When each copy of a message arrives: none if it is lost, two if it is repeated.
    fn arrivals(&self) -> Vec<Duration> {
        let trouble = match *self.weather.lock().unwrap() {
            Weather::Cut => return Vec::new(),
            Weather::Calm => 0.0,
            Weather::Rough(chance) => chance,
        };
        let happens = || fastrand::f64() < trouble;
        let quick = || Duration::from_millis(fastrand::u64(0..3));
        let slow = || LONGEST_DELAY.mul_f64(fastrand::f64().powi(2));
        let first = (!happens()).then(|| if happens() { slow() } else { quick() });
        first.into_iter().chain(happens().then(slow)).collect()
    }
}

#[async_trait]
impl Store for Link {
    fn capabilities(&self) -> Capabilities {
        self.capabilities
    }

    async fn check(&self) -> Result<(), StoreError> {
        self.store.check().await
    }

    async fn apply(&self, batch: &[Op]) -> Result<Vec<Result<Reply, StoreError>>, StoreError> {
        if let Some(queued) = &self.queued {
            let placed = batch.iter().filter(|op| op.action == Action::Queue);
            queued.lock().unwrap().extend(placed.map(|op| (op.claim, op.clone())));
        }
        let (answer, answered) = oneshot::channel();
        let mut answer = Some(answer);
        for delay in self.arrivals() {
            let (link, batch, answer) = (self.clone(), batch.to_vec(), answer.take());
            tokio::spawn(async move {
                sleep(delay).await;
                let replies = link.store.apply(&batch).await;
                if let (Some(answer), Some(&delay)) = (answer, link.arrivals().first()) {
                    sleep(delay).await;
                    let _ = answer.send(replies);
                }
            });
        }
        drop(answer);
        match answered.await {
            Ok(replies) => replies,
            Err(_) if fastrand::u8(..4) == 0 => std::future::pending().await,
            Err(_) => Err(StoreError::transient("connection reset")),
        }
    }

    async fn listen(&self, listener: Listener) {
        let (near_store, mut signals) = Listener::new(listener.instance(), listener.lease());
        self.store.listen(near_store).await;
        while let Some(signal) = signals.recv().await {
            let signal = self.with_full_lease(&signal).unwrap_or(signal);
            for delay in self.arrivals() {
                let (listener, signal) = (listener.clone(), signal.clone());
                tokio::spawn(async move {
                    sleep(delay).await;
                    listener.send(signal);
                });
            }
        }
    }

    async fn inspect(&self, name: &str) -> Result<Inspection, StoreError> {
        self.store.inspect(name).await
    }

    async fn force_release(&self, name: &str) -> Result<usize, StoreError> {
        self.store.force_release(name).await
    }
}
