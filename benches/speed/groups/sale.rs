//! A real sale on PostgreSQL, and what else batches promise.

use std::time::Duration;

use super::{against, hardest_poller, pollers};
use crate::{
    bench::Rows,
    peers::{Library, Peer},
    report::{
        section::Goal::{self, AtLeast, AtMost},
        standings::{
            Column::LongestWait,
            Who::{Lockless, Named, Ours, Peers},
        },
    },
    row::Row,
    run::{
        Entry,
        contender::Contender::{Batched, Layer, Locker, OneStatement, RowLock, Shop},
        load::{Arrivals, Load, Work},
        request::Shape,
        stores::{Link, MissingFeature, Store},
    },
};

const PAYMENT: Work = Work::Sleep(Duration::from_millis(5));

pub fn rows(rows: &mut Rows) {
    for (driver, by_wrk, under) in [("", false, ""), ("-wrk", true, ", under wrk")] {
        for (pause, work, paid) in
            [("5ms", PAYMENT, "5 ms pause"), ("0ms", Work::Nothing, "no pause")]
        {
            for (far, link, over) in
                [("", Link::Loopback, "loopback"), ("-network", Link::Network, "network")]
            {
                let load = if by_wrk { under_wrk(crowd(work)) } else { crowd(work) };
                let title = format!("Real sale, batched, {paid}, {over}{under}");
                rows.add(&format!("sale-{pause}{far}{driver}"), &title, move |row| {
                    sale(row, link, load)
                });
            }
        }
    }
    rows.add("shop", "The shop with `--batch` and `--work 5ms`, loopback, under wrk", |row| {
        let ours = Entry::ours(Store::Redis, Link::Loopback, under_wrk(crowd(PAYMENT)));
        let all = row.compare(3.0, [true, false].map(|batch| ours.rival(Shop { batch })))?;
        row.target("Throughput ÷ that without", all.speed(Ours, Named("shop")), AtLeast(25.0));
        Ok(())
    });
    rows.add("lone-item", "One item alone in its batch, free keys, loopback", |row| {
        let ours = Entry::ours(Store::Redis, Link::Loopback, Load::free(1));
        // Many short rounds, since the difference is smaller than the drift of the machine.
        let rounds = 3 * usize::from(row.options.runs);
        let all = row.compare_in(rounds, 0.7, [ours.rival(Batched), ours.rival(Locker)])?;
        row.target("Time ÷ a plain lock's", all.speed(Named("Locker"), Ours), AtMost(1.05));
        Ok(())
    });
}

fn crowd(work: Work) -> Load {
    Load { clients: 256, ..Load::hot(work) }
}

fn under_wrk(load: Load) -> Load {
    Load { arrivals: Arrivals::Wrk, shape: Shape::Routed, ..load }
}

fn sale(row: &mut Row, link: Link, load: Load) -> Result<(), MissingFeature> {
    let (by_wrk, pauses) =
        (matches!(load.arrivals, Arrivals::Wrk), !matches!(load.work, Work::Nothing));
    let plain = Entry::ours(Store::Sale, link, load);
    let mut peers: Vec<Peer> = Library::AdvisoryLock.peer().behind_mutex().either_release().into();
    let mut others = vec![RowLock { connections: 1 }];
    if by_wrk {
        // A run takes a whole second, so each library has one setting.
        let crates = [Library::Rlock, Library::Rslock].map(|it| it.polling_every(1).behind_mutex());
        peers = [&peers[1..], &crates, &[hardest_poller()]].concat();
    } else {
        peers.extend(pollers());
    }
    if !pauses {
        let pools: &[usize] = if by_wrk { &[2] } else { &[1, 2, 8] };
        others.extend(pools.iter().map(|&connections| OneStatement { connections }));
    }
    let mut entries = against(plain.rival(Batched), peers, &others);
    let has_targets = !by_wrk && link.delay().is_none();
    entries.extend(has_targets.then(|| plain.rival(Layer).variant("not batched")));
    let rounds = if by_wrk { 1 } else { row.options.runs.into() };
    let all = row.compare_in(rounds, if pauses && has_targets { 3.0 } else { 1.5 }, entries)?;

    let goal = |goal| if has_targets { goal } else { Goal::None };
    if pauses {
        row.target("Throughput ÷ the best lock's", all.speed(Ours, Peers), goal(AtLeast(50.0)));
        let wait = all.ratio(LongestWait, Peers, Ours);
        row.target("The best lock's longest wait ÷ ours", wait, goal(AtLeast(1.0)));
    } else {
        let speed = all.speed(Ours, Lockless);
        row.target("Throughput ÷ the conditional `UPDATE`'s", speed, goal(AtLeast(15.0)));
    }
    Ok(())
}
