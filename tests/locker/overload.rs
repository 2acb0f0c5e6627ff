//! More requests than a key can serve.

use std::{
    sync::{
        Arc,
        atomic::{AtomicU32, Ordering::Relaxed},
    },
    time::Duration,
};

use tokio::{
    task::JoinSet,
    time::{Instant, sleep},
};
use tower_lock::{Acquire, Lease, Locker};

use crate::world::{World, ms, secs};

const WORK: Duration = Duration::from_millis(20);
const WAIT: Duration = Duration::from_secs(1);

type Kind = fn(&Locker, u32) -> Acquire;

async fn hold_and_count(request: Acquire, served: Arc<AtomicU32>) {
    if let Ok(_guard) = request.await {
        served.fetch_add(1, Relaxed);
        sleep(WORK).await;
    }
}

/// How many enter in 8 s, once the first waits have run out, if `arrivals` come every 5 ms.
async fn served(instances: usize, arrivals: u32, wait: Duration, kind: Kind) -> u32 {
    let world = World::with_round_trip(ms(20));
    let lockers: Vec<_> = (0..instances).map(|_| world.locker()).collect();
    let (served, mut requests) = (Arc::new(AtomicU32::new(0)), JoinSet::new());
    for tick in 0..2000 {
        if tick == 400 {
            served.store(0, Relaxed);
        }
        // With no end to their wait, a limited number is enough to keep the key busy.
        let arrivals = if wait > WAIT && requests.len() > 100 { 0 } else { arrivals };
        for id in (0..arrivals).map(|nth| tick * arrivals + nth) {
            let request = kind(&lockers[id as usize % instances], id).wait(wait);
            requests.spawn(hold_and_count(request, served.clone()));
        }
        sleep(ms(5)).await;
        while requests.try_join_next().is_some() {}
    }
    served.load(Relaxed)
}

#[tokio::test(start_paused = true)]
async fn every_kind_of_lock_stays_near_its_capacity_when_waits_run_out() {
    fastrand::seed(1);
    let kinds: [(&str, Kind); 7] = [
        ("plain", |locker, _| locker.lock("hot")),
        ("fixed lease", |locker, _| locker.lock("hot").lease(Lease::fixed(secs(10)))),
        ("permits", |locker, _| locker.lock("hot").permits(2)),
        ("strict", |locker, _| locker.lock("hot").strict_order()),
        ("cart, hot first", |locker, id| locker.lock_all([("a", 0), ("b", id)])),
        ("cart, hot last", |locker, id| locker.lock_all([("a", id), ("b", 0)])),
        ("strict cart", |locker, id| locker.lock_all([("a", 0), ("b", id)]).strict_order()),
    ];
    for (name, kind) in kinds {
        for (instances, arrivals) in [(1, 1), (8, 2)] {
            let capacity = served(instances, arrivals, secs(600), kind).await;
            let overloaded = served(instances, arrivals, WAIT, kind).await;
            let figures = format!("{name} on {instances}: {overloaded} of {capacity}");
            println!("{figures}");
            assert!(capacity > 80 && overloaded * 10 >= capacity * 8, "{figures}");
        }
    }
}

/// Clients that take a key again and again, and count their holds.
fn crowd(lockers: &[Locker], key: &'static str, clients: usize) -> (JoinSet<()>, Arc<AtomicU32>) {
    let holds = Arc::new(AtomicU32::new(0));
    let client = |locker: &Locker| {
        let (locker, holds) = (locker.clone(), holds.clone());
        async move {
            loop {
                hold_and_count(locker.lock(key), holds.clone()).await;
            }
        }
    };
    (lockers.iter().cycle().take(clients).map(client).collect(), holds.clone())
}

#[tokio::test(start_paused = true)]
async fn a_set_waits_about_as_long_as_its_slowest_key_and_does_not_stall_the_other() {
    for (instances, on_a) in [(1, 130), (2, 130), (1, 10), (2, 10)] {
        let world = World::default();
        let lockers: Vec<_> = (0..instances).map(|_| world.locker()).collect();
        let ((_a, holds_of_a), _b) = (crowd(&lockers, "a", on_a), crowd(&lockers, "b", 130));
        sleep(secs(5)).await;
        let start = Instant::now();
        drop(lockers[0].lock("b").await.unwrap());
        let slowest_key = start.elapsed();

        let (start, holds_before) = (Instant::now(), holds_of_a.load(Relaxed));
        for _ in 0..4 {
            let asked_at = Instant::now();
            drop(lockers[0].lock_all(["a", "b"]).await.unwrap());
            let waited = asked_at.elapsed();
            assert!(waited < slowest_key.mul_f64(1.2), "{waited:?} against {slowest_key:?}");
        }
        let busy = WORK * (holds_of_a.load(Relaxed) - holds_before);
        assert!(busy > start.elapsed().mul_f64(0.8), "`a` was in use for only {busy:?}");
    }
}
