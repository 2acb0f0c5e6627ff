//! Several processes increment fenced counters under a lock, while they and the store are harmed.
//!
//! ```text
//! let chaos = Chaos::enter().await; // First, because each client runs this same test.
//! let server = start_a_server().await;
//! chaos.url(server.url()).server(&server).fault("failover", async |lasting| { .. }).run().await;
//! ```
//!
//! `CHAOS_SECONDS` sets the length of a run. `CHAOS_SEED` repeats the order and lengths of its faults.

mod client;
mod resource;

use std::{
    cell::RefCell,
    collections::BTreeMap,
    rc::Rc,
    time::{Duration, Instant},
};

use fastrand::Rng;
use futures_util::future::LocalBoxFuture;
use tokio::time::sleep;

use self::{client::Orders, resource::Resource};
use super::{
    process::{Process, Server, eventually},
    proxy::{Direction, Fault, Proxy},
    role,
};

const CLIENTS: usize = 3;
const KEYS: usize = 3;

type Harm<'a> = (&'static str, Box<dyn Fn(Duration) -> LocalBoxFuture<'a, ()> + 'a>);

#[must_use]
pub struct Chaos<'a> {
    urls: Vec<String>,
    lease: Duration,
    faults: Vec<Harm<'a>>,
    may_lose_leases: bool,
}

#[derive(Debug, Default)]
struct Report {
    pub holds: usize,
    pub updates: usize,
    pub faults: usize,
    /// Holds that went on after the next began, and knew by then that they were lost.
    pub overlaps_told: usize,
    /// Holds that still counted as valid after the next began.
    pub overlaps_believed: usize,
}

impl<'a> Chaos<'a> {
    /// Call this first in the test. In a client process it never returns.
    pub async fn enter() -> Self {
        if let Some(orders) = role::assigned() {
            client::work(orders).await;
        }
        let lease = Duration::from_secs(1);
        Self { urls: Vec::new(), lease, faults: Vec::new(), may_lose_leases: false }
    }

    /// The store's URL. Several are dealt out among the clients, to partition them one by one.
    pub fn url(mut self, url: impl Into<String>) -> Self {
        self.urls.push(url.into());
        self
    }

    /// The clients' lease, which the faults' lengths follow. Default: 1 s.
    pub fn lease(self, lease: Duration) -> Self {
        Self { lease, ..self }
    }

    /// Says that the faults can make the store forget a lease, so that two holders may both
    /// believe in their holds. By default that fails the run.
    pub fn may_lose_leases(self) -> Self {
        Self { may_lose_leases: true, ..self }
    }

    /// Adds a fault, which should last about as long as it is told and heal before it returns.
    pub fn fault(mut self, name: &'static str, fault: impl AsyncFn(Duration) + 'a) -> Self {
        let fault = Rc::new(fault);
        let boxed = move |lasting| -> LocalBoxFuture<'a, ()> {
            let fault = fault.clone();
            Box::pin(async move { fault(lasting).await })
        };
        self.faults.push((name, Box::new(boxed)));
        self
    }

    /// Adds freezing a server, and killing and restarting it.
    pub fn server(self, server: &'a Server) -> Self {
        self.fault("freeze server", async move |lasting| {
            server.freeze();
            sleep(lasting).await;
            server.thaw();
        })
        .fault("restart server", async move |lasting| {
            server.kill();
            sleep(lasting).await;
            server.restart().await;
        })
    }

    /// Adds a partition whose traffic arrives late, one whose traffic is lost, and resets.
    pub fn proxy(self, proxy: &'a Proxy) -> Self {
        let during = async move |fault, lasting| {
            proxy.inject(fault);
            sleep(lasting).await;
            proxy.heal();
        };
        self.fault("partition", async move |time| during(Fault::Hold(Direction::Both), time).await)
            .fault("blackhole", async move |time| during(Fault::Drop(Direction::Both), time).await)
            .fault("reset", async move |time| during(Fault::CutAtReply, time / 8).await)
    }

    /// Runs each fault at least once, checks the history, and prints the counts.
    pub async fn run(self) {
        assert!(!self.urls.is_empty(), "a chaos run needs a URL");
        let seed = setting("CHAOS_SEED").unwrap_or_else(|| fastrand::u64(..));
        println!("chaos: CHAOS_SEED={seed}");
        let mut rng = Rng::with_seed(seed);

        let resource = Resource::serve().await;
        let spawn = |client: usize| {
            let url = self.urls[client % self.urls.len()].clone();
            let orders = Orders { client, url, lease: self.lease, resource: resource.port() };
            Process::spawn(&mut role::command(&[], &orders))
        };
        let clients = RefCell::new((0..CLIENTS).map(spawn).collect::<Vec<_>>());
        let progress = async |what| {
            let since = resource.history_len();
            eventually(what, async || {
                assert!(clients.borrow_mut().iter_mut().all(Process::is_running), "a client ended");
                resource.all_have_updated_since(since)
            })
            .await;
        };
        progress("every client and key makes progress before the first fault").await;

        let freeze_holder = async || {
            let holder = resource.catch_holder().await;
            clients.borrow_mut()[holder.client].freeze();
            holder
        };
        let on_clients = Chaos { urls: Vec::new(), faults: Vec::new(), ..self }
            .fault("pause client", async |lasting| {
                let client = freeze_holder().await.client;
                sleep(lasting / 2).await;
                clients.borrow_mut()[client].thaw();
            })
            .fault("freeze client", async |_| {
                let holder = freeze_holder().await;
                let (client, key, fence) = (holder.client, holder.key, holder.fence);
                let overtaken = async || resource.stamp(key) > fence;
                eventually("another client gets a frozen holder's key", overtaken).await;
                // Its answer should be waiting for it, so that it looks before the store can tell it.
                drop(holder);
                sleep(Duration::from_millis(20)).await;
                clients.borrow_mut()[client].thaw();
                let refused = async || {
                    let status = clients.borrow_mut()[client].child.try_wait().unwrap();
                    assert_eq!(status, None, "a thawed client ended");
                    resource.has_refused_write(key, fence)
                };
                eventually("the thawed holder's write is refused", refused).await;
            })
            .fault("kill client", async |_| {
                let holder = resource.catch_holder().await;
                clients.borrow_mut()[holder.client] = spawn(holder.client);
            });
        let end = Instant::now() + Duration::from_secs(setting("CHAOS_SECONDS").unwrap_or(3));
        let (mut faults, more) = tokio::join!(
            on_clients.strike(&resource, rng.fork(), end),
            self.strike(&resource, rng.fork(), end)
        );
        faults.extend(more);
        progress("every client and key makes progress after the last fault").await;
        clients.borrow_mut().clear();

        let report = Report { faults: faults.values().sum(), ..resource.check() };
        println!("chaos: CHAOS_SEED={seed} {report:?} {faults:?}");
        assert!(
            self.may_lose_leases || report.overlaps_believed == 0,
            "two valid holds overlapped"
        );
    }

    /// Deals the faults in shuffled rounds until `end`, and counts them by name.
    async fn strike(
        &self,
        resource: &Resource,
        mut rng: Rng,
        end: Instant,
    ) -> BTreeMap<&'static str, usize> {
        let mut counts = BTreeMap::new();
        let mut deck: Vec<_> = self.faults.iter().collect();
        rng.shuffle(&mut deck);
        let mut dealt = 0;
        while dealt < deck.len() || Instant::now() < end {
            // A fault on a store that has not yet recovered would meet no holder.
            let since = resource.history_len();
            eventually("clients get locks", async || resource.history_len() > since + 60).await;
            sleep(self.lease.mul_f64(0.1 + 0.5 * rng.f64())).await;
            if let Some((name, fault)) = deck.get(dealt % deck.len().max(1)) {
                fault(self.lease.mul_f64(0.1 + 1.4 * rng.f64())).await;
                *counts.entry(*name).or_default() += 1;
                dealt += 1;
                if dealt % deck.len() == 0 {
                    rng.shuffle(&mut deck);
                }
            }
        }
        counts
    }
}

fn setting(name: &str) -> Option<u64> {
    let value = std::env::var(name).ok()?;
    Some(value.parse().unwrap_or_else(|_| panic!("{name} is a whole number, not {value:?}")))
}
