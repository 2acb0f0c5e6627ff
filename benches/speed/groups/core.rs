//! The plain lock on one Redis and in memory.

use std::time::Duration;

use super::{against, pollers, redis_peers, scale};
use crate::{
    bench::Rows,
    peers::Library,
    report::{
        section::Goal::{self, AtLeast, AtMost},
        standings::{
            Column::{LongestWait, P50, StoreCpu},
            Who::{AnyOf, Crates, Floor, Named, Ours, Peers},
        },
    },
    run::{
        Entry,
        contender::Contender::{Locker, Mutex, NoLock, RoundTrip},
        load::{Load, SHORT_HOLD, Work},
        stores::{Link, Store},
    },
};

pub fn rows(rows: &mut Rows) {
    hot_key(rows);
    free_keys(rows);
    rows.add("memory", "Memory store, free keys, one client", |row| {
        let ours = Entry::ours(Store::Memory, Link::Loopback, Load::free(1));
        let all = row.compare(0.5, against(ours, [], &[Locker, NoLock]))?;
        row.target("µs added per request", all.added_micros(Ours, Floor), AtMost(1.0));
        row.target(
            "The same through `Locker`",
            all.added_micros(Named("Locker"), Floor),
            Goal::None,
        );
        Ok(())
    });
    rows.add("holds", "100,000 holds at once", |row| scale::holds(row, 100_000));
    rows.add("waiters", "10,000 waiters on one key", |row| scale::waiters(row, 10_000));
}

fn hot_key(rows: &mut Rows) {
    let load = Load::hot(Work::Spin(SHORT_HOLD));
    let ours = move |link| Entry::ours(Store::Redis, link, load);

    rows.add("hot-network", "Hot key, network, 4 instances, 64 clients, 100 µs hold", move |row| {
        let all = row.compare(4.0, against(ours(Link::Network), pollers(), &[Locker, Mutex]))?;
        row.target("Throughput ÷ the best peer's", all.speed(Ours, Peers), AtLeast(10.0));
        row.target("The same through `Locker`", all.speed(Named("Locker"), Peers), AtLeast(10.0));
        row.target("Throughput ÷ the floor", all.speed(Ours, Floor), AtLeast(0.8));
        let (wait, cpu) = (all.ratio(LongestWait, Peers, Ours), all.ratio(StoreCpu, Peers, Ours));
        row.target("The best peer's longest wait ÷ ours", wait, AtLeast(15.0));
        row.target("The best peer's Redis CPU ÷ ours", cpu, AtLeast(20.0));
        Ok(())
    });
    rows.add("hot-1ms", "Hot key, network, 4 instances, 64 clients, 1 ms hold", move |row| {
        let load = Load::hot(Work::Spin(Duration::from_millis(1)));
        let ours = Entry { load, ..ours(Link::Network) };
        let all = row.compare(1.0, against(ours, pollers(), &[Mutex]))?;
        row.target("Throughput ÷ the floor", all.speed(Ours, Floor), AtLeast(0.8));
        row.target("Throughput ÷ the best peer's", all.speed(Ours, Peers), Goal::None);
        Ok(())
    });
    rows.add(
        "hot-loopback",
        "Hot key, loopback, 4 instances, 64 clients, 100 µs hold",
        move |row| {
            let all = row.compare(1.0, against(ours(Link::Loopback), pollers(), &[Mutex]))?;
            row.target("Throughput ÷ the floor", all.speed(Ours, Floor), AtLeast(0.9));
            row.target("Throughput ÷ the best peer's", all.speed(Ours, Peers), Goal::None);
            Ok(())
        },
    );
    let title = "Hot key, network, 16 instances with one client each, 100 µs hold";
    rows.add("hot-no-turns", title, move |row| {
        let ours =
            Entry { load: Load { instances: 16, clients: 16, ..load }, ..ours(Link::Network) };
        let all = row.compare(1.5, against(ours, pollers(), &[Mutex]))?;
        row.target("Throughput ÷ the best peer's", all.speed(Ours, Peers), AtLeast(1.2));
        let wait = all.ratio(LongestWait, Peers, Ours);
        row.target("The best peer's longest wait ÷ ours", wait, AtLeast(4.0));
        Ok(())
    });
}

fn free_keys(rows: &mut Rows) {
    let ours = |link, clients| Entry::ours(Store::Redis, link, Load::free(clients));

    rows.add("free-many", "Free keys, loopback, 256 clients", move |row| {
        let held_back =
            [Library::Rslock, Library::MultiplexedRecipe].map(|it| it.peer().with_nagle());
        let peers = redis_peers().into_iter().chain(held_back);
        let all =
            row.compare(1.5, against(ours(Link::Loopback, 256), peers, &[Locker, RoundTrip]))?;
        row.target("Throughput ÷ the best crate's", all.speed(Ours, Crates), AtLeast(2.0));
        row.target("The same through `Locker`", all.speed(Named("Locker"), Crates), AtLeast(2.0));
        let recipe = AnyOf(&["multiplexed recipe", "multiplexed recipe, Nagle"]);
        row.target("Throughput ÷ the multiplexed recipe's", all.speed(Ours, recipe), AtLeast(1.5));
        Ok(())
    });
    rows.add("free-network", "Free keys, network, one client", move |row| {
        let entries = against(ours(Link::Network, 1), redis_peers(), &[Locker, RoundTrip]);
        let all = row.compare(0.7, entries)?;
        row.target("p50 in round trips", all.ratio(P50, Ours, Floor), AtMost(1.15));
        row.target(
            "The same through `Locker`",
            all.ratio(P50, Named("Locker"), Floor),
            AtMost(1.15),
        );
        row.target("The best peer's p50 ÷ ours", all.ratio(P50, Peers, Ours), Goal::None);
        Ok(())
    });
    rows.add("free-loopback", "Free keys, loopback, one client", move |row| {
        let all =
            row.compare(1.0, against(ours(Link::Loopback, 1), redis_peers(), &[RoundTrip]))?;
        row.target("Throughput ÷ the best peer's", all.speed(Ours, Peers), AtLeast(1.0));
        Ok(())
    });
}
