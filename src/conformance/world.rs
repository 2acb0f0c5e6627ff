//! The instances and keys of one case.

use std::{cell::RefCell, collections::BTreeSet, ops::Deref, time::Duration};

use tokio::time::{Instant, sleep, timeout};

use super::{LONG, PATIENCE, client::Client, probe::Probe};
use crate::{
    Key, Locker, Settings,
    store::{Inspection, Store},
};

pub(super) const POLL: Duration = Duration::from_millis(40);

pub(super) type Factory = dyn Fn() -> Box<dyn Store>;

pub(super) struct World<'a> {
    factory: &'a Factory,
    prefix: String,
    probes: RefCell<Vec<Probe>>,
    lockers: RefCell<Vec<Locker>>,
    clients: RefCell<Vec<Client>>,
}

/// A locker whose store can be cut off.
pub(super) struct Instance {
    locker: Locker,
    pub(super) probe: Probe,
    pub(super) owner: String,
}

impl<'a> World<'a> {
    pub(super) fn new(factory: &'a Factory) -> Self {
        Self {
            factory,
            prefix: format!("conformance-{:016x}:", fastrand::u64(..)),
            probes: RefCell::default(),
            lockers: RefCell::default(),
            clients: RefCell::default(),
        }
    }

    /// A full name that no other case uses.
    pub(super) fn name(&self, suffix: &str) -> String {
        format!("{}{suffix}", self.prefix)
    }

    /// A new instance that speaks to its store directly, and asks for `lease`.
    pub(super) async fn client(&self, lease: Duration) -> Client {
        let client = Client::start(self.probe(), lease).await;
        self.clients.borrow_mut().push(client.clone());
        client
    }

    /// A new instance with a locker, whose default lease is `lease`.
    pub(super) async fn instance(&self, lease: Duration) -> Instance {
        let probe = self.probe();
        let settings = Settings::new().prefix(self.prefix.as_str()).lease(lease).wait(PATIENCE);
        let owner = format!("it's <ü> %{}: 1/2", fastrand::u32(..));
        let locker = settings.owner(&owner).store_timeout(PATIENCE / 3).build(probe.clone());
        let locker = locker.expect("the settings suit every store");
        eventually("the store is healthy", async || locker.health().await.is_ok()).await;
        self.lockers.borrow_mut().push(locker.clone());
        Instance { locker, probe, owner }
    }

    /// Two instances whose leases do not run out during a case.
    pub(super) async fn pair(&self) -> (Instance, Instance) {
        tokio::join!(self.instance(LONG), self.instance(LONG))
    }

    /// As [`pair`](Self::pair), without lockers.
    pub(super) async fn client_pair(&self) -> (Client, Client) {
        tokio::join!(self.client(LONG), self.client(LONG))
    }

    pub(super) fn a_lease_lapsed(&self) -> bool {
        self.probes.borrow().iter().any(Probe::a_lease_lapsed)
    }

    pub(super) fn renewed_too_late(&self) -> bool {
        self.probes.borrow().iter().any(Probe::renewed_too_late)
    }

    /// Lets go of everything, and checks that each key ends up idle.
    pub(super) async fn clean_up(&self) {
        for client in self.clients.take() {
            client.withdraw_all().await;
        }
        let names: BTreeSet<_> = self.probes.borrow().iter().flat_map(Probe::names).collect();
        let observer = self.client(LONG).await;
        for name in names {
            let idle = async || observer.inspect(&name).await == Inspection::default();
            eventually("no claim is left on the case's keys", idle).await;
        }
        for locker in self.lockers.take() {
            locker.shutdown_within(POLL).await;
        }
    }

    fn probe(&self) -> Probe {
        let probe = Probe::new((self.factory)());
        self.probes.borrow_mut().push(probe.clone());
        probe
    }
}

impl Drop for World<'_> {
    fn drop(&mut self) {
        self.probes.get_mut().iter().for_each(Probe::kill);
    }
}

impl Instance {
    pub(super) fn queues(&self) -> bool {
        self.probe.capabilities.queues
    }

    /// Waits until the store shows this many granted and waiting claims.
    pub(super) async fn sees(&self, key: impl Into<Key>, holders: usize, waiting: usize) {
        let key = key.into();
        let what = format!("{key} has {holders} granted and {waiting} waiting claims");
        eventually(&what, async || {
            let seen = self.inspect(key.clone()).await;
            seen.is_ok_and(|seen| (seen.holders.len(), seen.waiting) == (holders, waiting))
        })
        .await;
    }
}

impl Deref for Instance {
    type Target = Locker;

    fn deref(&self) -> &Locker {
        &self.locker
    }
}

/// Waits until `condition` holds, and panics with `what` if it never does.
pub(super) async fn eventually(what: &str, mut condition: impl AsyncFnMut() -> bool) {
    let deadline = Instant::now() + PATIENCE;
    while !soon(what, condition()).await {
        assert!(Instant::now() < deadline, "waited in vain until {what}");
        sleep(POLL).await;
    }
}

/// Awaits `future`, and panics with `what` if it never ends.
pub(super) async fn soon<F: IntoFuture>(what: &str, future: F) -> F::Output {
    timeout(PATIENCE, future).await.unwrap_or_else(|_| panic!("waited in vain until {what}"))
}
