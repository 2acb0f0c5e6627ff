//! Redis with replicas, Sentinel, Cluster, TLS and Redlock.

use super::against;
use crate::{
    bench::Rows,
    peers::{Library, Peer},
    report::{
        section::Goal::{self, AtLeast},
        standings::Who::{Named, Ours, Peers},
    },
    row::Row,
    run::{
        Entry,
        contender::Contender,
        load::{Load, SHORT_HOLD, Work},
        stores::{Link, MissingFeature, Store},
    },
};

const TOPOLOGIES: [(&str, &str, Store); 4] = [
    ("replicated", "A primary and a replica", Store::Replicated),
    ("sentinel", "Sentinel with two replicas", Store::Sentinel),
    ("tls", "One Redis over TLS", Store::Tls),
    ("cluster", "Cluster of three shards with a replica each", Store::Cluster { replicas: 1 }),
];

pub fn rows(rows: &mut Rows) {
    let (hot, free) = (Load::hot(Work::Spin(SHORT_HOLD)), Load::free(256));
    for (name, title, store) in TOPOLOGIES {
        let title = format!("{title}, loopback: the loads of `hot-loopback` and `free-many`");
        rows.add(name, &title, move |row| {
            let pairs = [("hot key", hot), ("free keys", free)].map(|(keys, load)| {
                let on = |store| Entry::ours(store, Link::Loopback, load).variant(keys);
                [on(store), on(Store::Redis).variant("one plain Redis")]
            });
            let all = row.compare(0.8, pairs.clone().into_iter().flatten())?;
            for [this, plain] in &pairs {
                let share = all.speed(Named(&this.name), Named(&plain.name));
                row.target(&format!("{} ÷ one plain Redis", this.name), share, Goal::None);
            }
            Ok(())
        });
    }

    for (name, shards, replicas) in [
        ("cluster-replicas-free", "with a replica each", 1),
        ("cluster-free", "with no replicas", 0),
    ] {
        let title = format!("Cluster of three shards {shards}, free keys, loopback, 256 clients");
        rows.add(name, &title, move |row| {
            let ours = Entry::ours(Store::Cluster { replicas }, Link::Loopback, free);
            let recipe = Library::ClusterRecipe.peer();
            let peers = [recipe, recipe.with_nagle()].into_iter().flat_map(Peer::either_release);
            let all = row.compare(1.0, against(ours, peers, &[]))?;
            row.target("Throughput ÷ the recipe's there", all.speed(Ours, Peers), AtLeast(1.2));
            Ok(())
        });
    }
    rows.add("evicting", "A Redis that may evict, free keys, loopback, 256 clients", move |row| {
        let on = |store| Entry::ours(store, Link::Loopback, free);
        let plain = on(Store::Redis).variant("no eviction");
        let all = row.compare(1.0, [on(Store::Evicting), plain.clone()])?;
        let share = all.speed(Ours, Named(&plain.name));
        row.target("Throughput ÷ that on one that cannot", share, AtLeast(0.7));
        Ok(())
    });

    let title = "Redlock on 5 nodes, hot key, network, 4 instances, 64 clients, 100 µs hold";
    rows.add("redlock-hot", title, move |row| {
        let ours = Entry::ours(Store::Redlock, Link::Network, hot);
        let peers = Library::Rslock.at_each_interval().map(Peer::either_release);
        redlock(row, ours, peers.as_flattened(), 5.0)
    });
    rows.add("redlock-free", "Redlock on 5 nodes, free keys, loopback, 256 clients", move |row| {
        let (ours, rslock) =
            (Entry::ours(Store::Redlock, Link::Loopback, free), Library::Rslock.peer());
        redlock(row, ours, &[rslock.with_spawned_release(), rslock.with_nagle(), rslock], 1.0)
    });
}

/// The last of the peers runs with a silent node too.
fn redlock(row: &mut Row, ours: Entry, peers: &[Peer], lead: f64) -> Result<(), MissingFeature> {
    let silent = [ours.clone(), ours.rival(Contender::Peer(peers[peers.len() - 1]))]
        .map(|entry| Entry { silent_node: true, ..entry }.variant("one node silent"));
    let name = silent[0].name.clone();
    let all =
        row.compare(2.0, against(ours, peers.iter().copied(), &[]).into_iter().chain(silent))?;
    row.target("Throughput ÷ rslock's best", all.speed(Ours, Peers), AtLeast(lead));
    row.target("With one node silent ÷ with all five", all.speed(Named(&name), Ours), AtLeast(0.8));
    Ok(())
}
