//! A process that increments the counters for as long as its parent lives.

use std::time::Duration;

use futures_util::future::select_all;
use serde::{Deserialize, Serialize};
use tokio::time::sleep;
use tower_lock::{Error, Key, Locker, Settings};

use super::{
    super::wire::Wire,
    KEYS,
    resource::{Answer, Request},
};

/// Two, so that holds also pass from one to the other within a turn.
const WORKERS_PER_KEY: usize = 2;
const WORK: Duration = Duration::from_millis(2);

#[derive(Serialize, Deserialize)]
pub struct Orders {
    pub client: usize,
    pub url: String,
    pub lease: Duration,
    pub resource: u16,
}

pub async fn work(orders: Orders) -> ! {
    let locker = Settings::new().lease(orders.lease).connect_lazy(&orders.url).unwrap();
    let workers =
        (0..KEYS * WORKERS_PER_KEY).map(|n| Box::pin(increment(&locker, &orders, n % KEYS)));
    select_all(workers).await;
    std::process::exit(0)
}

async fn increment(locker: &Locker, orders: &Orders, key: usize) -> Option<()> {
    let mut wire = Wire::connect(orders.resource).await;
    let client = orders.client;
    loop {
        let guard = match locker.lock(Key::new("counter", key)).await {
            Ok(guard) => guard,
            Err(Error::Busy | Error::Unavailable(_) | Error::Lost) => {
                sleep(WORK * 10).await;
                continue;
            }
            Err(error) => panic!("client {client}: {error}"),
        };
        let fence = guard.fence();
        wire.send(&Request::Read { client, key, fence }).await;
        let mut answer: Answer = wire.receive().await?;
        // The other hold began before this look at the guard, so no clocks need comparing.
        let believes = |answer: &Answer| answer.overtaken.then(|| guard.is_held());
        let mut overlap = believes(&answer);
        if let Some(value) = answer.value {
            sleep(WORK).await;
            // Whatever the guard says, like a write that was under way when the lease ended.
            wire.send(&Request::Write { client, key, fence, value: value + 1 }).await;
            answer = wire.receive().await?;
            overlap = overlap.or(believes(&answer));
        }
        if let Some(believed) = overlap {
            wire.send(&Request::Overlapped { believed }).await;
        }
    }
}
