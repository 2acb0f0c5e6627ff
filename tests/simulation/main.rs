//! Several lockers on a paused clock, through random mixes of every kind of lock and of call,
//! cancellations, crashes, partitions, and delayed, lost and repeated messages.
//!
//! In a debug build the locker checks its table's invariants after every step.
//!
//! `SIMULATION_SEEDS=100000` runs more seeds, and `SIMULATION_FIRST_SEED` starts at another.

mod batches;
mod keeping;
mod leaders;
mod link;
mod referee;
mod reservations;
mod work;

use std::{
    env, panic,
    sync::{
        atomic::{AtomicBool, Ordering::Relaxed},
        mpsc,
    },
    thread,
    time::Duration,
};

use futures_util::{FutureExt, future::join_all};
use tokio::{
    runtime,
    task::JoinSet,
    time::{Instant, sleep, timeout},
};
use tower_lock::{Error, Guard, Lease, Locker, Mode, Options, Settings, store::MemoryStore};

use crate::{
    batches::{Batches, batches},
    leaders::Election,
    link::{LONGEST_DELAY, Link, Weather},
    referee::{Referee, assert_assured},
    reservations::Bookings,
};

const LONGEST_LEASE: Duration = Duration::from_secs(2);
/// In real time, for one seed, which takes some milliseconds.
const LONGEST_RUN: Duration = Duration::from_secs(30);
const STORE_TIMEOUT: Duration = Duration::from_millis(400);

#[test]
fn every_seed_keeps_the_promises() {
    // A task that nobody waits for, and a batch, keep their panics to themselves.
    static HAS_PANICKED: AtomicBool = AtomicBool::new(false);
    let print = panic::take_hook();
    panic::set_hook(Box::new(move |panic| {
        HAS_PANICKED.store(true, Relaxed);
        print(panic);
    }));

    let setting = |name, default| env::var(name).map_or(default, |text| text.parse().unwrap());
    let first: u64 = setting("SIMULATION_FIRST_SEED", 0);
    for seed in first..first + setting("SIMULATION_SEEDS", 1000) {
        // On a thread, since a locker that spins also stops the paused clock.
        let (ended, end) = mpsc::channel();
        thread::spawn(move || {
            fastrand::seed(seed);
            let mut runtime = runtime::Builder::new_current_thread();
            runtime.enable_time().start_paused(true).build().unwrap().block_on(simulate());
            ended.send(()).unwrap();
        });
        let end = end.recv_timeout(LONGEST_RUN);
        assert!(
            end.is_ok() && !HAS_PANICKED.load(Relaxed),
            "failed with SIMULATION_FIRST_SEED={seed} SIMULATION_SEEDS=1 ({end:?})"
        );
    }
}

#[derive(Clone)]
struct Client {
    locker: Locker,
    store: MemoryStore,
    referee: Referee,
    batches: Batches,
    bookings: Bookings,
    /// What it does, each as often as it is listed.
    habits: Vec<Habit>,
    keys: u8,
    can_be_strict: bool,
    crowd: Crowd,
}

/// Who asks in each instance.
#[derive(Clone, Copy, PartialEq)]
enum Crowd {
    Few,
    /// Mostly for key 0 and two of many others, always on the same terms.
    Carts,
    /// Enough sets, overlapping in enough ways, for instances to take turns by the rota.
    Tangle,
}

#[derive(Clone, Copy)]
enum Habit {
    Guard,
    Doze,
    Work,
    Batch,
    Reserve,
    Keep,
}

#[derive(Clone, Copy, PartialEq)]
enum Phase {
    /// Requests may fail, but only in time, and no entry may break the rules.
    Storm,
    /// With a healthy store every request gets in, and stays in.
    Calm,
    /// As in the calm, but a request may be refused by a shutdown.
    Closing,
}

impl Phase {
    fn wait(self) -> Duration {
        Duration::from_millis(match self {
            Self::Storm => fastrand::choice([0, 1, 20, 300, 3000, 3000]).unwrap(),
            Self::Calm | Self::Closing => 20_000,
        })
    }

    fn hold_time(self) -> Duration {
        if self == Self::Storm && fastrand::u8(..6) == 0 { millis(0..2500) } else { millis(0..6) }
    }

    #[track_caller]
    fn excuse(self, error: &Error) {
        match (self, error) {
            (Self::Storm, Error::Busy | Error::Unavailable(_) | Error::Lost) => {}
            (Self::Closing, Error::ShuttingDown) => {}
            _ => panic!("unexpected: {error}"),
        }
    }
}

struct Terms {
    keys: Vec<(&'static str, u8)>,
    options: Options,
}

async fn simulate() {
    let (store, referee) = (MemoryStore::new(), Referee::default());
    let (queues, keys) = (fastrand::u8(..5) > 0, fastrand::u8(1..=3));
    let rough = Weather::Rough(fastrand::choice([0.01, 0.05, 0.2]).unwrap());
    let settings = Settings::new().lease(LONGEST_LEASE).store_timeout(STORE_TIMEOUT);
    let can_be_strict = queues;
    let crowd = match fastrand::u8(..20) {
        0 => Crowd::Tangle,
        1..=4 => Crowd::Carts,
        _ => Crowd::Few,
    };
    let mut habits = vec![Habit::Doze, Habit::Work, Habit::Batch, Habit::Reserve, Habit::Keep];
    habits.retain(|_| fastrand::u8(..3) == 0);
    habits.extend(vec![Habit::Guard; if crowd == Crowd::Tangle { 12 } else { 2 }]);
    let bookings = Bookings::default();
    let client = |locker| {
        let (store, referee, batches) =
            (store.clone(), referee.clone(), batches(&locker, &referee));
        let (bookings, habits) = (bookings.clone(), habits.clone());
        Client { locker, store, referee, batches, bookings, habits, keys, can_be_strict, crowd }
    };
    let links: Vec<_> =
        (0..fastrand::u8(2..=3)).map(|_| Link::new(&store, queues, rough)).collect();
    let mut clients: Vec<_> =
        links.iter().map(|link| client(settings.clone().build(link.clone()).unwrap())).collect();
    if fastrand::bool() {
        clients.push(client(settings.build(store.clone()).unwrap()));
    }

    let mut election = Election::among(if fastrand::u8(..4) == 0 { &clients } else { &[] });
    let mut instances: Vec<_> = clients.iter().map(|client| client.spawn(Client::storm)).collect();
    sleep(millis(0..300)).await;
    links[1].set(Weather::Cut);
    sleep(LONGEST_LEASE.mul_f64(fastrand::f64().powi(3) * 1.5)).await;
    links[1].set(rough);
    if fastrand::u8(..4) == 0 {
        // The store stalls for everyone, or fails.
        match fastrand::bool() {
            true => links.iter().for_each(|link| link.set(Weather::Cut)),
            false => store.set_down(true),
        }
        sleep(millis(0..1000)).await;
        store.set_down(false);
        links.iter().for_each(|link| link.set(rough));
    }
    let crashed = fastrand::bool().then(|| {
        links[0].set(Weather::Cut);
        election.withdraw(0);
        (instances.remove(0), clients.remove(0))
    });
    let survivors = &links[usize::from(crashed.is_some())..];
    drop(crashed);
    finish(instances).await;

    survivors.iter().for_each(|link| link.set(Weather::Calm));
    election.wind_up().await;
    // A confirmation whose caller has left may still be about to start its work.
    sleep(2 * STORE_TIMEOUT).await;
    referee.until_quiet().await;
    sleep(LONGEST_DELAY + LONGEST_LEASE + millis(1..2)).await;
    assert_eq!(store.keys_in_use(), 0, "a claim outlived its lease");

    finish(clients.iter().map(|client| client.spawn(Client::calm)).collect()).await;
    referee.until_quiet().await;
    sleep(Duration::from_millis(100)).await;
    assert_eq!(store.keys_in_use(), 0, "a claim was left to expire");

    for client in &clients {
        let guard = client.enter(client.terms(), millis(0..3)).await;
        guard.expect("a free key was refused").release().await.unwrap();
    }

    if fastrand::u8(..4) == 0 {
        shut_down(&clients).await;
        assert_eq!(store.keys_in_use(), 0, "a shutdown left a claim");
    }

    drop(clients);
    referee.leave();
    // An instance that is cut off makes one last try at its withdrawals.
    sleep(STORE_TIMEOUT + Duration::from_millis(10)).await;
    assert_eq!(runtime::Handle::current().metrics().num_alive_tasks(), 0, "a task was left");
}

/// Shuts a healthy, busy service down. Work that has started runs to its end.
async fn shut_down(clients: &[Client]) {
    let last_act = |client: Client| async move { client.run_work(Phase::Closing).await };
    let instances = clients.iter().map(|client| client.spawn(last_act)).collect();
    sleep(millis(0..20)).await;
    let all = join_all(clients.iter().map(|client| client.locker.shutdown()));
    timeout(Duration::from_secs(1), all).await.expect("a shutdown was slow");
    finish(instances).await;
    // A claim that was never granted may still be on its way out.
    sleep(Duration::from_millis(10)).await;
}

async fn finish(instances: Vec<JoinSet<()>>) {
    for instance in instances {
        timeout(Duration::from_mins(10), instance.join_all()).await.expect("a client hangs");
    }
}

impl Client {
    fn spawn<F: Future<Output = ()> + Send + 'static>(&self, run: fn(Self) -> F) -> JoinSet<()> {
        let clients = match self.crowd {
            Crowd::Few => 3,
            Crowd::Carts => 7,
            Crowd::Tangle => 14,
        };
        (0..clients).map(|_| run(self.clone())).collect()
    }

    async fn storm(self) {
        for _ in 0..6 {
            self.act(Phase::Storm).await;
            // Otherwise it is back before its release has left.
            if fastrand::bool() {
                sleep(millis(0..4)).await;
            }
        }
    }

    async fn calm(self) {
        for _ in 0..3 {
            self.act(Phase::Calm).await;
        }
    }

    async fn act(&self, phase: Phase) {
        match *fastrand::choice(&self.habits).unwrap() {
            Habit::Guard => self.take_guard(phase).await,
            Habit::Doze => self.doze(phase).await,
            Habit::Work => self.run_work(phase).await,
            Habit::Batch => self.submit_items(phase).await,
            Habit::Reserve => self.reserve(phase).await,
            Habit::Keep => self.keep_key(phase).await,
        }
    }

    async fn take_guard(&self, phase: Phase) {
        let (terms, wait, asked_at) = (self.terms(), phase.wait(), Instant::now());
        let gives_up = phase == Phase::Storm && fastrand::u8(..5) == 0;
        let patience = if gives_up { millis(0..20) } else { Duration::MAX };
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
                let lasted = self.hold(guard, phase.hold_time()).await;
                assert!(lasted || phase == Phase::Storm, "a hold was lost with a healthy store");
            }
            Ok(Err(Error::Lost)) => panic!("a request lost what it never had"),
            Ok(Err(error)) => phase.excuse(&error),
            Err(_gave_up) => {}
        }
    }

    /// Asks, and is then not polled for a while, in which its key may come and go.
    async fn doze(&self, phase: Phase) {
        let Terms { keys, options } = self.terms();
        let mut locking =
            self.locker.lock_all(keys).options(options).wait(phase.wait()).into_future();
        let outcome = match (&mut locking).now_or_never() {
            Some(outcome) => outcome,
            None => {
                sleep(phase.hold_time()).await;
                locking.await
            }
        };
        match outcome {
            Ok(guard) => _ = self.hold(guard, millis(0..6)).await,
            Err(error) => phase.excuse(&error),
        }
    }

    async fn enter(&self, Terms { keys, options }: Terms, wait: Duration) -> Result<Guard, Error> {
        let guard = self.locker.lock_all(keys).options(options).wait(wait).await?;
        assert_assured(&self.store, self.locker.instance(), &guard, options.lease.length());
        Ok(guard)
    }

    fn terms(&self) -> Terms {
        let mut options = self.locker.options();
        if self.crowd == Crowd::Tangle {
            return Terms { keys: [(); 3].map(|()| ("key", fastrand::u8(..8))).into(), options };
        }
        if self.crowd == Crowd::Carts && fastrand::u8(..6) > 0 {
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
