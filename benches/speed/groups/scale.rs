//! The rows about many holds and many waiters, which run at two sizes.

use crate::{
    child::Job,
    report::{
        section::{
            Goal::{self, AtLeast, AtMost},
            Table,
        },
        standings::Who::Named,
        units::{count, number},
    },
    row::Row,
    run::{
        Entry,
        contender::Contender::{Layer, Mutex},
        load::{Load, Work},
        stores::{Link, MissingFeature, Store},
    },
    scenarios::{
        holds::{Findings, HELD_FOR},
        parked,
    },
};

pub fn holds(row: &mut Row, holds: usize) -> Result<(), MissingFeature> {
    row.stores.keep_only(&[]);
    let [bare, locked] = [false, true].map(|locked| Job::Holds { count: holds, locked });
    let (bare, locked): (Findings, Findings) = (bare.findings(), locked.findings());
    row.section.note(format!(
        "One run on loopback, held for {HELD_FOR:?}. A request took {} bytes with the layer and {} \
         without.",
        count(locked.bytes_each),
        count(bare.bytes_each),
    ));
    let renewals = locked.traffic.renewals as f64;
    let batches = locked.traffic.batches_with_renewals.max(1) as f64;
    let section = &mut row.section;
    section.target("Holds lost", locked.lost as f64, AtMost(0.0));
    section.target("Holds refused", locked.refused as f64, AtMost(0.0));
    section.target("Bytes added per hold", locked.bytes_each - bare.bytes_each, AtMost(1024.0));
    section.target("Renewals per batch", renewals / batches, AtLeast(10.0));
    section.target("Renewals per hold", renewals / holds as f64, Goal::None);
    section.target("µs to take each", 1e6 * locked.seconds_to_enter / holds as f64, Goal::None);
    Ok(())
}

pub fn waiters(row: &mut Row, waiters: usize) -> Result<(), MissingFeature> {
    let sizes = [(Layer, 100), (Layer, waiters), (Mutex, 100), (Mutex, waiters)];
    let entries = sizes.map(|(contender, clients)| {
        let load = Load { instances: 1, clients, ..Load::hot(Work::Nothing) };
        let name = format!("{} waiters", count(clients as f64));
        Entry::ours(Store::Redis, Link::Network, load).rival(contender).variant(name)
    });
    let [few, many, few_on_mutex, many_on_mutex] = entries.clone().map(|entry| entry.name);
    let all = row.compare(3.0, entries)?;
    let cost = all.speed(Named(&few), Named(&many));
    row.target("Time per hand-off ÷ that with 100 waiters", cost, AtMost(1.25));
    let floor = all.speed(Named(&few_on_mutex), Named(&many_on_mutex));
    row.target("The same for a tokio Mutex", floor, Goal::None);

    let site = row.stores.site(Store::Redis, Link::Network)?;
    let mut table = Table::new(&["Waiters behind another instance", "Store operations/s"]);
    let [one, many] = [1, waiters].map(|waiters| {
        let rate = parked::operations_per_second(&site.urls.ours, waiters);
        table.push([count(waiters as f64), number(rate)]);
        rate
    });
    row.section.table(table);
    row.section.target("Store traffic ÷ that with one waiter", many / one, AtMost(1.5));
    Ok(())
}
