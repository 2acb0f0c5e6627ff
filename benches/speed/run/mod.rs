//! One run: a contender, under a load, on a store.

pub mod clients;
pub mod contender;
pub mod fleet;
pub mod handler;
pub mod load;
pub mod network;
#[cfg(feature = "metrics")]
pub mod recorder;
pub mod request;
pub mod sleeper;
pub mod stores;
pub mod tally;
pub mod usage;
pub mod wrk;

use std::time::Duration;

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

    pub fn with_spawned_release(&self) -> Self {
        let contender = match self.contender {
            Contender::Peer(peer) => Contender::Peer(peer.with_spawned_release()),
            other => other,
        };
        Self { contender, ..self.clone() }.variant("release spawned")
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
        let figures = match self.load.arrivals {
            Arrivals::Wrk => wrk::run(self, &site, length),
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
        clients.warm_up(self.load.clients, length);
        cpu.restart();
        let mut figures = clients.measure(length);
        figures.charge(cpu.cores_in_use());

        assert_eq!(fleet.overlaps(), 0, "holds overlapped under `{}`", self.name);
        drop((clients, silence));
        runtime.block_on(fleet.shut_down());
        figures
    }
}

pub fn runtime() -> Runtime {
    Runtime::new().expect("a runtime starts")
}
