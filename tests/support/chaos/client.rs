//! A process that increments the counters for as long as its parent lives, in plain holds and in
//! batches.

use std::{assert_matches, collections::HashMap, sync::Arc, time::Duration};

use futures_util::{FutureExt, future::select_all};
use serde::{Deserialize, Serialize};
use tokio::{sync::Mutex, time::sleep};
use tower_lock::{Batch, BatchError, Error, Hold, Locker, Settings};

use super::{
    super::wire::Wire,
    KEYS,
    resource::{Answer, Request},
};

/// Two, so that holds also pass from one to the other within a turn, and items share batches.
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
    let plain = (0..KEYS * WORKERS_PER_KEY).map(|n| lock(&locker, &orders, n % KEYS).boxed_local());
    let batched = (0..KEYS).map(|key| submit(&locker, &orders, key).boxed_local());
    select_all(plain.chain(batched)).await;
    std::process::exit(0)
}

async fn lock(locker: &Locker, orders: &Orders, key: usize) -> Option<()> {
    let mut wire = Wire::connect(orders.resource).await;
    loop {
        match locker.lock(("counter", key)).await {
            Ok(guard) => increment(&mut wire, &guard, orders.client, key).await?,
            Err(error) => back_off(error).await,
        }
    }
}

/// Panics unless each item runs once and gets its own result, or is truly reported as not run, or
/// is reported as unknown.
async fn submit(locker: &Locker, orders: &Orders, key: usize) -> Option<()> {
    let (client, wire) =
        (orders.client, Arc::new(Mutex::new(Wire::connect(orders.resource).await)));
    // The items that may still run, or have run and await their answer. True if they have run.
    let open = Arc::new(parking_lot::Mutex::new(HashMap::new()));
    let seen = open.clone();
    let batched = locker.batched("counter", async move |hold: Hold, key, items: Batch<u64>| {
        for &item in &items {
            assert_eq!(seen.lock().insert(item, true), Some(false), "{item} ran twice or too late");
        }
        // On a task, so that a loss does not recall the write.
        let write = async move { increment(&mut *wire.lock().await, &hold, client, key).await };
        tokio::spawn(write).await.unwrap().map(|()| items).ok_or("the parent has gone")
    });
    let caller = async |first: u64| {
        for item in (first..).step_by(WORKERS_PER_KEY) {
            open.lock().insert(item, false);
            let answer = batched.submit(key, item).await;
            let ran = open.lock().remove(&item).unwrap();
            match answer {
                Ok(result) => assert!(ran && result == item, "{item} was given {result}"),
                Err(BatchError::NotRun(error)) if !ran => back_off(error).await,
                Err(BatchError::Lost) => {}
                Err(BatchError::Failed(_)) => return,
                Err(error) => panic!("{item}, which ran: {ran}, was told {error:?}"),
            }
        }
    };
    select_all((0..WORKERS_PER_KEY as u64).map(|first| Box::pin(caller(first)))).await;
    None
}

async fn back_off(error: Error) {
    assert_matches!(error, Error::Busy | Error::Unavailable(_) | Error::Lost);
    sleep(WORK * 10).await;
}

/// Gives `None` once the parent has gone.
async fn increment(wire: &mut Wire, hold: &Hold, client: usize, key: usize) -> Option<()> {
    let fence = hold.fence();
    wire.send(&Request::Read { client, key, fence }).await;
    let mut answer: Answer = wire.receive().await?;
    // The other hold began before this look at our own, so no clocks need comparing.
    let believes = |answer: &Answer| answer.overtaken.then(|| hold.is_held());
    let mut overlap = believes(&answer);
    if let Some(value) = answer.value {
        sleep(WORK).await;
        // Whatever the hold says, like a write that was under way when the lease ended.
        wire.send(&Request::Write { client, key, fence, value: value + 1 }).await;
        answer = wire.receive().await?;
        overlap = overlap.or(believes(&answer));
    }
    if let Some(believed) = overlap {
        wire.send(&Request::Overlapped { believed }).await;
    }
    Some(())
}
