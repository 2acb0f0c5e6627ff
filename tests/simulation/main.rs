//! Several lockers on a paused clock, through random mixes of every kind of lock, cancellations,
//! crashes, partitions, and delayed, lost and repeated messages.
//!
//! In a debug build the locker checks its table's invariants after every step.
//!
//! `SIMULATION_SEEDS=100000` runs more seeds, and `SIMULATION_FIRST_SEED` starts at another.

mod link;
mod referee;

use std::{env, panic::catch_unwind, time::Duration};

use tokio::{
    runtime,
    task::JoinSet,
    time::{Instant, sleep, timeout},
};
use tower_lock::{Error, Guard, Lease, Locker, Mode, Options, Settings, store::MemoryStore};

use crate::{
    link::{LONGEST_DELAY, Link, Weather},
    referee::{Referee, assert_assured},
};

const LONGEST_LEASE: Duration = Duration::from_secs(2);
const STORE_TIMEOUT: Duration = Duration::from_millis(400);

#[test]
fn every_seed_keeps_the_promises() {
    let setting = |name, default| env::var(name).map_or(default, |text| text.parse().unwrap());
    let first: u64 = setting("SIMULATION_FIRST_SEED", 0);
    for seed in first..first + setting("SIMULATION_SEEDS", 2000) {
        let run = catch_unwind(|| {
            fastrand::seed(seed);
            let mut runtime = runtime::Builder::new_current_thread();
            runtime.enable_time().start_paused(true).build().unwrap().block_on(simulate());
        });
        assert!(run.is_ok(), "failed with SIMULATION_FIRST_SEED={seed} SIMULATION_SEEDS=1");
    }
}

#[derive(Clone)]
struct Client {
    locker: Locker,
    store: MemoryStore,
    referee: Referee,
    keys: u8,
    can_be_strict: bool,
    /// Mostly asks for key 0 and two of many others, always on the same terms.
    has_carts: bool,
}

struct Terms {
    keys: Vec<(&'static str, u8)>,
    options: Options,
}

async fn simulate() {
    let (store, referee) = (MemoryStore::new(), Referee::default());
    let (queues, keys) = (fastrand::u8(..5) > 0, fastrand::u8(1..=3));
    let rough = Weather::Rough(fastrand::choice([0.01, 0.05, 0.2]).unwrap());
    let settings = Settings::new().store_timeout(STORE_TIMEOUT);
    let (can_be_strict, has_carts) = (queues, fastrand::u8(..4) == 0);
    let client = |locker| {
        let (store, referee) = (store.clone(), referee.clone());
        Client { locker, store, referee, keys, can_be_strict, has_carts }
    };
    let links: Vec<_> =
        (0..fastrand::u8(2..=3)).map(|_| Link::new(&store, queues, rough)).collect();
    let mut clients: Vec<_> =
        links.iter().map(|link| client(settings.clone().build(link.clone()).unwrap())).collect();
    if fastrand::bool() {
        clients.push(client(settings.build(store.clone()).unwrap()));
    }

    let mut instances: Vec<_> = clients.iter().map(|client| client.spawn(Client::storm)).collect();
    sleep(millis(0..300)).await;
    links[1].set(Weather::Cut);
    sleep(LONGEST_LEASE.mul_f64(fastrand::f64().powi(3) * 1.5)).await;
    links[1].set(rough);
    if fastrand::u8(..4) == 0 {
        // The store stalls for everyone.
        links.iter().for_each(|link| link.set(Weather::Cut));
        sleep(millis(0..1000)).await;
        links.iter().for_each(|link| link.set(rough));
    }
    let crashed = fastrand::bool().then(|| {
        links[0].set(Weather::Cut);
        (instances.remove(0), clients.remove(0))
    });
    let survivors = &links[usize::from(crashed.is_some())..];
    drop(crashed);
    finish(instances).await;

    survivors.iter().for_each(|link| link.set(Weather::Calm));
    sleep(LONGEST_DELAY + LONGEST_LEASE + millis(1..2)).await;
    assert_eq!(store.keys_in_use(), 0, "a claim outlived its lease");

    finish(clients.iter().map(|client| client.spawn(Client::calm)).collect()).await;
    sleep(Duration::from_millis(100)).await;
    assert_eq!(store.keys_in_use(), 0, "a claim was left to expire");

    for client in &clients {
        let guard = client.enter(client.terms(), millis(0..3)).await;
        guard.expect("a free key was refused").release().await.unwrap();
    }

    drop(clients);
    referee.leave();
    sleep(Duration::from_millis(10)).await;
    assert_eq!(runtime::Handle::current().metrics().num_alive_tasks(), 0, "a task was left");
}

async fn finish(instances: Vec<JoinSet<()>>) {
    for instance in instances {
        timeout(Duration::from_secs(600), instance.join_all()).await.expect("a client hangs");
    }
}

impl Client {
    fn spawn<F: Future<Output = ()> + Send + 'static>(&self, run: fn(Self) -> F) -> JoinSet<()> {
        let clients = if self.has_carts { 7 } else { 3 };
        (0..clients).map(|_| run(self.clone())).collect()
    }

    /// Requests may fail, but only in time, and no entry may break the rules.
    async fn storm(self) {
        for _ in 0..6 {
            let wait = fastrand::choice([0, 1, 20, 300, 3000, 3000]).map(Duration::from_millis);
            let (wait, asked_at) = (wait.unwrap(), Instant::now());
            let patience = if fastrand::u8(..5) == 0 { millis(0..20) } else { Duration::MAX };
            let terms = self.terms();
            // A refused set that does not wait sees its other keys released first.
            let extra = match wait.is_zero() {
                true => LONGEST_LEASE,
                false => STORE_TIMEOUT * u32::from(terms.options.strict_order),
            };
            let outcome = timeout(patience, self.enter(terms, wait)).await;
            let limit = wait + STORE_TIMEOUT + extra + millis(2..3);
            assert!(asked_at.elapsed() <= limit, "the wait was not bounded");
            match outcome {
                Ok(Ok(guard)) => {
                    let long = fastrand::u8(..6) == 0;
                    self.hold(guard, if long { millis(0..2500) } else { millis(0..6) }).await;
                }
                Ok(Err(Error::Busy | Error::Unavailable(_))) | Err(_) => {}
                Ok(Err(error)) => panic!("unexpected: {error}"),
            }
            sleep(millis(0..4)).await;
        }
    }

    /// With a healthy store every request gets in, and stays in.
    async fn calm(self) {
        for _ in 0..3 {
            let guard = self.enter(self.terms(), Duration::from_secs(20)).await;
            let guard = guard.expect("no progress with a healthy store");
            assert!(self.hold(guard, millis(0..6)).await, "a hold was lost with a healthy store");
        }
    }

    async fn enter(&self, Terms { keys, options }: Terms, wait: Duration) -> Result<Guard, Error> {
        let guard = self.locker.lock_all(keys).options(options).wait(wait).await?;
        assert_assured(&self.store, self.locker.instance(), &guard, options.lease.length());
        Ok(guard)
    }

    fn terms(&self) -> Terms {
        let mut options = self.locker.options();
        if self.has_carts && fastrand::u8(..6) > 0 {
            let any = || fastrand::u8(..12);
            let first = if fastrand::u8(..4) == 0 { any() } else { 0 };
            options.lease = LONGEST_LEASE.into();
            return Terms { keys: [first, any(), any()].map(|id| ("key", id)).into(), options };
        }
        let size = fastrand::choice([1, 1, 1, 2, 3]).unwrap();
        let keys = (0..size).map(|_| ("key", fastrand::u8(..self.keys))).collect();
        let modes = [Mode::Exclusive, Mode::Exclusive, Mode::Shared, Mode::Permits(2)];
        let short = Duration::from_millis(300);
        let leases =
            [LONGEST_LEASE.into(), LONGEST_LEASE.into(), short.into(), Lease::fixed(short)];
        options.mode = fastrand::choice(modes).unwrap();
        options.lease = fastrand::choice(leases).unwrap();
        options.strict_order = self.can_be_strict && fastrand::u8(..6) == 0;
        Terms { keys, options }
    }

    /// Returns whether the hold lasted.
    async fn hold(&self, guard: Guard, time: Duration) -> bool {
        self.referee.enter(&guard);
        if fastrand::u8(..6) == 0 {
            let again = guard.lock(guard.key()).mode(guard.mode()).await.expect("re-entry");
            assert_eq!((again.count(), again.fence()), (2, guard.fence()));
        }
        if fastrand::u8(..6) == 0 {
            guard.downgrade().expect("downgrade");
        }
        let was_told = timeout(time, guard.lost()).await.is_ok();
        let lasted = guard.is_held();
        assert!(!(was_told && lasted), "the loss signal fired for a live hold");
        if fastrand::bool() {
            assert_eq!(matches!(guard.release().await, Err(Error::Lost)), !lasted);
        }
        lasted
    }
}

fn millis(range: std::ops::Range<u64>) -> Duration {
    Duration::from_millis(fastrand::u64(range))
}
