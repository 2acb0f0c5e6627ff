//! One run: a contender, under a load, on a store.

#[cfg_attr(not(all(feature = "mysql", feature = "postgres")), path = "books/absent.rs")]
pub mod books;
pub mod clients;
pub mod contender;
pub mod fleet;
pub mod handler;
pub mod load;
pub mod network;
#[cfg(feature = "metrics")]
pub mod recorder;
pub mod request;
mod shop;
pub mod sleeper;
pub mod stores;
pub mod tally;
pub mod usage;
pub mod wrk;

use std::{thread, time::Duration};

use tokio::runtime::Runtime;

use self::{
    clients::Clients,
    contender::Contender,
    fleet::Fleet,
    load::{Arrivals, Load},
    stores::{Link, MissingFeature, Site, Store, Stores},
    tally::Figures,
    usage::CpuMeter,
};
use crate::report::standings::Role;

/// One line of a table.
#[derive(Clone)]
pub struct Entry {
    pub name: String,
    pub role: Role,
    pub store: Store,
    pub link: Link,
    pub load: Load,
    pub contender: Contender,
    /// Whether one of the store's nodes is frozen once the contender has connected.
    pub silent_node: bool,
}

impl Entry {
    /// Our layer. The other entries of a row are made from this one.
    pub fn ours(store: Store, link: Link, load: Load) -> Self {
        let contender = Contender::Layer;
        let (name, role) = (contender.to_string(), contender.role());
        Self { name, role, store, link, load, contender, silent_node: false }
    }

    /// Another contender under the same conditions.
    pub fn rival(&self, contender: Contender) -> Self {
        Self { name: contender.to_string(), role: contender.role(), contender, ..self.clone() }
    }

    /// Tells this entry from others of its contender, and leaves it out of "the best peer".
    pub fn variant(self, detail: impl std::fmt::Display) -> Self {
        Self { name: format!("{}, {detail}", self.name), role: Role::Context, ..self }
    }

    /// The same peer not waiting for its releases, if it is one that waits.
    pub fn with_spawned_release(&self) -> Option<Self> {
        let Contender::Peer(peer) = self.contender else { return None };
        let spawning = peer.with_spawned_release();
        (spawning != peer).then(|| self.rival(Contender::Peer(spawning)))
    }

    /// wrk runs for whole seconds only.
    pub fn possible_length(&self, length: Duration) -> Duration {
        match self.load.arrivals {
            Arrivals::Wrk => Duration::from_secs(length.as_secs_f64().ceil() as u64),
            _ => length,
        }
    }

    pub fn run(&self, stores: &mut Stores, length: Duration) -> Result<Figures, MissingFeature> {
        let site = stores.site(self.store, self.link)?;
        if let Some(url) = &site.urls.books {
            runtime().block_on(books::start_sale(url));
        }
        let figures = match (self.contender, self.load.arrivals) {
            (Contender::Shop { batch }, _) => shop::run(batch, &self.load, &site, length),
            (_, Arrivals::Wrk) => wrk::run(self, &site, length),
            _ => self.run_in_process(&site, length),
        };
        if self.store == Store::Etcd {
            // Cancelling many lock calls at once can block all later ones (etcd issue 13336).
            stores.keep_only(&[]);
        }
        Ok(figures)
    }

    fn run_in_process(&self, site: &Site, length: Duration) -> Figures {
        #[cfg(feature = "metrics")]
        let _recording = (self.contender == Contender::Metered).then(recorder::Recording::start);
        // A runtime for each run, so that no task or connection outlives its contender.
        let runtime = runtime();
        let fleet = runtime.block_on(Fleet::connect(self.contender, &self.load, &site.urls));
        let silence = self.silent_node.then(|| site.silence_one_node());
        let mut cpu = CpuMeter::of(&site.servers());

        let clients = Clients::start(runtime.handle(), &fleet, &self.load);
        match self.load.wait {
            // Until waits have been running out for a while.
            Some(wait) => thread::sleep(wait * 2),
            None => clients.warm_up(self.load.clients, length),
        }
        cpu.restart();
        let mut figures = clients.measure(length);
        figures.charge(cpu.cores_in_use());

        self.check(site, fleet.overlaps(), &figures, length);
        drop((clients, silence));
        runtime.block_on(fleet.shut_down());
        figures
    }

    /// Panics if the run was fast by being wrong.
    fn check(&self, site: &Site, overlaps: u64, figures: &Figures, length: Duration) {
        if self.contender.excludes() {
            assert_eq!(overlaps, 0, "holds overlapped under `{}`", self.name);
        } else if self.load.keys.contended() > 0 {
            assert_ne!(overlaps, 0, "the check saw no overlap even without a lock");
        }
        if let Some(url) = &site.urls.books {
            runtime().block_on(books::audit(url, &self.name, figures, length.as_secs_f64()));
        }
    }
}

pub fn runtime() -> Runtime {
    Runtime::new().expect("a runtime starts")
}
