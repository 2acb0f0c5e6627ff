//! Very many requests, each inside a lock of its own, for longer than a lease.

use std::{
    convert::Infallible,
    mem,
    sync::Arc,
    time::{Duration, Instant},
};

use axum::body::Body;
use http::{Response, StatusCode};
use serde::{Deserialize, Serialize};
use tokio::{sync::Semaphore, time::timeout};
use tower::{Layer, Service, ServiceExt, service_fn};
use tower_lock::LockLayer;

use super::counting::{self, Traffic};
use crate::{
    run::{
        contender::{RESOURCE, erase},
        load::{Load, Orders, unused_ids},
        runtime,
        usage::resident_bytes,
    },
    support::redis::RedisServer,
};

/// Three renewals, and past the end of the first lease.
pub const HELD_FOR: Duration = Duration::from_secs(11);

const ARRIVING_AT_ONCE: usize = 1000;

#[derive(Deserialize, Serialize)]
pub struct Findings {
    pub bytes_each: f64,
    pub seconds_to_enter: f64,
    pub lost: usize,
    /// Including those that were not sent because others had been refused.
    pub refused: usize,
    pub traffic: Traffic,
}

/// With `locked` off, the same requests with no layer: the baseline for memory.
pub fn run(count: usize, locked: bool) -> Findings {
    runtime().block_on(async {
        let redis = RedisServer::start().await;
        let (locker, traffic) = counting::locker(&redis.url());
        locker.health().await.expect("Redis answers");
        let (entered, exit) = (Arc::new(Semaphore::new(0)), Arc::new(Semaphore::new(0)));
        let doors = Arc::new((entered.clone(), exit.clone()));
        let handler = service_fn(move |_| {
            let doors = doors.clone();
            async move {
                doors.0.add_permits(1);
                let _closed = doors.1.acquire().await;
                Ok::<_, Infallible>(Response::new(Body::empty()))
            }
        });
        let load = Load::free(1);
        let layer = LockLayer::new(&locker, RESOURCE, load.shape.extractor());
        let mut endpoint = if locked { erase(layer.layer(handler)) } else { erase(handler) };

        let (mut orders, mut requests) = (Orders::new(&load, unused_ids()), Vec::new());
        let (before, start) = (resident_bytes(), Instant::now());
        while requests.len() < count {
            for _ in 0..ARRIVING_AT_ONCE {
                let Ok(ready) = endpoint.ready().await;
                let answer = ready.call(load.shape.request(&orders.draw()));
                requests.push(tokio::spawn(answer));
            }
            let all_in = timeout(HELD_FOR, entered.acquire_many(ARRIVING_AT_ONCE as u32)).await;
            let Ok(Ok(all_in)) = all_in else { break };
            all_in.forget();
        }
        let seconds_to_enter = start.elapsed().as_secs_f64();

        mem::take(&mut *traffic.lock());
        if locked {
            tokio::time::sleep(HELD_FOR).await;
        }
        let bytes_each = (resident_bytes() - before) / requests.len() as f64;
        let traffic = mem::take(&mut *traffic.lock());

        exit.close();
        let (mut lost, mut refused) = (0, count - requests.len());
        for request in requests {
            match request.await.expect("no request panics") {
                Ok(StatusCode::OK) => {}
                Ok(StatusCode::INTERNAL_SERVER_ERROR) => lost += 1,
                Ok(_) => refused += 1,
            }
        }
        Findings { bytes_each, seconds_to_enter, lost, refused, traffic }
    })
}
