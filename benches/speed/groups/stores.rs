//! The other stores, each beside the lock that it offers by itself.

use super::against;
use crate::{
    bench::Rows,
    peers::Library,
    report::{
        section::Goal::{self, AtLeast},
        standings::Who::{Ours, Peers},
    },
    run::{
        Entry,
        load::{Load, SHORT_HOLD, Work},
        stores::{Link, Store},
    },
};

const STORES: [(&str, &str, Store, Library); 4] = [
    ("postgres", "PostgreSQL", Store::Postgres, Library::AdvisoryLock),
    ("mysql", "MySQL", Store::MySql, Library::GetLock),
    ("etcd", "etcd", Store::Etcd, Library::EtcdLock),
    ("zookeeper", "ZooKeeper", Store::ZooKeeper, Library::ZooKeeperRecipe),
];

pub fn rows(rows: &mut Rows) {
    for (name, title, store, library) in STORES {
        let is_sql = matches!(store, Store::Postgres | Store::MySql);
        let on_free_keys = if is_sql { AtLeast(1.0) } else { Goal::None };
        for (keys, described, load, goal) in [
            ("hot", "hot key with a 100 µs hold", Load::hot(Work::Spin(SHORT_HOLD)), AtLeast(5.0)),
            ("free", "free keys", Load { instances: 4, ..Load::free(64) }, on_free_keys),
        ] {
            let title = format!("{title}, {described}, network, 4 instances, 64 clients");
            rows.add(&format!("{name}-{keys}"), &title, move |row| {
                let ours = Entry::ours(store, Link::Network, load);
                let entries = against(ours, library.peer().either_release(), &[]);
                if store == Store::ZooKeeper {
                    entries.iter().try_for_each(|entry| row.rehearse(entry))?;
                }
                let all = row.compare(2.0, entries)?;
                let version = row.stores.site(store, Link::Loopback)?.version();
                row.section.note(format!("The server's version is {version}."));
                row.target("Throughput ÷ the store's own lock's", all.speed(Ours, Peers), goal);
                Ok(())
            });
        }
    }
}
