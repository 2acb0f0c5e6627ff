//! The rows, with their contenders and targets.

mod core;
mod http;
mod kinds;
mod overload;
mod sale;
mod scale;
mod soak;
mod stores;
mod topologies;
mod wide;

use crate::{
    bench::Rows,
    peers::{Library, Peer},
    run::{Entry, contender::Contender},
};

pub struct Group {
    pub name: &'static str,
    pub rows: fn(&mut Rows),
}

pub const ALL: &[Group] = &[
    Group { name: "sale", rows: sale::rows },
    Group { name: "core", rows: core::rows },
    Group { name: "kinds", rows: kinds::rows },
    Group { name: "topologies", rows: topologies::rows },
    Group { name: "stores", rows: stores::rows },
    Group { name: "http", rows: http::rows },
    Group { name: "wide", rows: wide::rows },
    Group { name: "overload", rows: overload::rows },
    Group { name: SOAK, rows: soak::rows },
];

/// The rows of `--quick` and of the chart.
pub const HEADLINES: [&str; 4] = ["sale-5ms", "hot-network", "free-many", "free-network"];

/// The group that runs only when it is named.
pub const SOAK: &str = "soak";

/// Our entry, then its peers, then the others.
fn against(ours: Entry, peers: impl IntoIterator<Item = Peer>, others: &[Contender]) -> Vec<Entry> {
    let rivals = peers.into_iter().map(Contender::Peer).chain(others.iter().copied());
    [ours.clone()].into_iter().chain(rivals.map(|rival| ours.rival(rival))).collect()
}

/// Each library at each interval, and the recipe with one poller for each instance.
fn pollers() -> impl Iterator<Item = Peer> {
    let queued = Library::MultiplexedRecipe.at_each_interval().map(Peer::behind_mutex);
    Library::REDIS
        .into_iter()
        .flat_map(Library::at_each_interval)
        .chain(queued)
        .chain([hardest_poller()])
}

/// Its release and its next try travel together. It stands alone in the rows that have many lines.
fn hardest_poller() -> Peer {
    Library::MultiplexedRecipe.polling_every(1).behind_mutex().with_spawned_release()
}

/// On free keys nobody polls, so the interval plays no part.
fn redis_peers() -> impl Iterator<Item = Peer> {
    Library::REDIS.map(Library::peer).into_iter().flat_map(Peer::either_release)
}
