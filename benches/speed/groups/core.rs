//! The plain lock on one Redis and in memory.

use std::{thread, time::Duration};

use super::{against, hardest_poller, pollers, redis_peers, scale};
use crate::{
    bench::Rows,
    peers::Library,
    report::{
        section::Goal::{self, AtLeast, AtMost},
        standings::{
            Column::{LongestWait, P50, StoreCpu},
            Who::{Crates, Floor, Named, Ours, Peers, Recipes},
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
    rows.add("mutex", "Memory store, free keys, one `Locker`, a client on each core", |row| {
        let cores = thread::available_parallelism().map_or(1, usize::from);
        let ours = Entry::ours(Store::Memory, Link::Loopback, Load::free(cores));
        // Time under the mutex is serial, so no number of cores could finish requests any faster.
        let each = row.compare(0.5, [ours])?.throughput(Ours).map(|speed| 1e6 / speed);
        row.target("µs under the locker's mutex per request, at most", each, Goal::None);
        Ok(())
    });
    rows.add("holds", "100,000 holds at once", |row| scale::holds(row, 100_000));
    rows.add("waiters", "10,000 waiters on one key", |row| scale::waiters(row, 10_000));
}

fn hot_key(rows: &mut Rows) {
    let load = Load::hot(Work::Spin(SHORT_HOLD));
    let ours = move |link| Entry::ours(Store::Redis, link, load);

    rows.add("hot-network", "Hot key, network, 4 instances, 64 clients, 100 µs hold", move |row| {
        let all = row.compare(4.0, against(ours(Link::Network), pollers(), &[Mutex]))?;
        row.target("Throughput ÷ the floor", all.speed(Ours, Floor), AtLeast(0.9));
        let (wait, cpu) = (all.ratio(LongestWait, Peers, Ours), all.ratio(StoreCpu, Peers, Ours));
        row.target("The best peer's longest wait ÷ ours", wait, AtLeast(15.0));
        row.target("The best peer's Redis CPU ÷ ours", cpu, Goal::None);
        Ok(())
    });
    let [one, five] = [1, 5].map(Duration::from_millis);
    for (millis, work, length) in [(1, Work::Spin(one), 1.5), (5, Work::Sleep(five), 2.5)] {
        let title = format!("Hot key, network, 4 instances, 64 clients, {millis} ms hold");
        rows.add(&format!("hot-{millis}ms"), &title, move |row| {
            let ours = Entry { load: Load::hot(work), ..ours(Link::Network) };
            let all = row.compare(length, against(ours, pollers(), &[Mutex]))?;
            row.target("Throughput ÷ the floor", all.speed(Ours, Floor), AtLeast(0.95));
            let wait = all.ratio(LongestWait, Peers, Ours);
            row.target("The best peer's longest wait ÷ ours", wait, AtLeast(1.0));
            Ok(())
        });
    }
    rows.add("hot-alone", "Hot key, network, one instance, 64 clients, 100 µs hold", move |row| {
        let ours = Entry { load: Load { instances: 1, ..load }, ..ours(Link::Network) };
        let all = row.compare(1.0, against(ours, [hardest_poller()], &[Mutex]))?;
        row.target("Throughput ÷ the floor", all.speed(Ours, Floor), AtLeast(0.97));
        Ok(())
    });
    rows.add(
        "hot-loopback",
        "Hot key, loopback, 4 instances, 64 clients, 100 µs hold",
        move |row| {
            let all = row.compare(1.0, against(ours(Link::Loopback), pollers(), &[Mutex]))?;
            row.target("Throughput ÷ the floor", all.speed(Ours, Floor), AtLeast(0.9));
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
        row.target("The best peer's longest wait ÷ ours", wait, Goal::None);
        Ok(())
    });
}

fn free_keys(rows: &mut Rows) {
    let ours = |link, clients| Entry::ours(Store::Redis, link, Load::free(clients));

    rows.add("free-many", "Free keys, loopback, 256 clients", move |row| {
        let held_back =
            [Library::Rslock, Library::MultiplexedRecipe].map(|it| it.peer().with_nagle());
        let peers = redis_peers().chain(held_back);
        let all =
            row.compare(1.5, against(ours(Link::Loopback, 256), peers, &[Locker, RoundTrip]))?;
        row.target("Throughput ÷ the best crate's", all.speed(Ours, Crates), AtLeast(3.0));
        row.target("The same through `Locker`", all.speed(Named("Locker"), Crates), AtLeast(3.0));
        row.target("Throughput ÷ the best recipe's", all.speed(Ours, Recipes), AtLeast(1.5));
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
        row.target("Throughput ÷ the best peer's", all.speed(Ours, Peers), AtLeast(1.0));
        Ok(())
    });
    rows.add("free-loopback", "Free keys, loopback, one client", move |row| {
        let all =
            row.compare(1.0, against(ours(Link::Loopback, 1), redis_peers(), &[RoundTrip]))?;
        row.target("Throughput ÷ the best peer's", all.speed(Ours, Peers), AtLeast(1.0));
        Ok(())
    });
}
