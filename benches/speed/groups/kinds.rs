//! Shared locks, permits, key sets, strict order and re-entry.

use super::against;
use crate::{
    bench::Rows,
    peers::{Library, Peer},
    report::{
        section::Goal::{self, AtLeast, AtMost},
        standings::{
            Column::{LongestWait, P50},
            Standings,
            Who::{Floor, Named, Ours, Peers},
        },
    },
    row::Row,
    run::{
        Entry,
        contender::Contender,
        load::{Keys, Kind, Load, SHORT_HOLD, Work},
        stores::{Link, MissingFeature, Store},
    },
};

pub fn rows(rows: &mut Rows) {
    rows.add("kinds-latency", "Each kind on free keys, network, one client", |row| {
        let plain = Entry::ours(Store::Redis, Link::Network, Load::free(1));
        let (floor, kinds) = (plain.rival(Contender::RoundTrip), each_kind(&plain));
        let all = row.compare(0.4, [plain].into_iter().chain(kinds.clone()).chain([floor]))?;
        for Entry { name, .. } in &kinds {
            row.target(
                &format!("{name}: round trips"),
                all.ratio(P50, Named(name), Floor),
                AtMost(1.5),
            );
        }
        Ok(())
    });
    rows.add("kinds-throughput", "Each kind on free keys, loopback, 256 clients", |row| {
        let plain = Entry::ours(Store::Redis, Link::Loopback, Load::free(256));
        let kinds = each_kind(&plain);
        let all = row.compare(1.0, [plain].into_iter().chain(kinds.clone()))?;
        for Entry { name, .. } in &kinds {
            row.target(
                &format!("{name} ÷ the plain lock"),
                all.speed(Named(name), Ours),
                AtLeast(0.5),
            );
        }
        Ok(())
    });

    let hot = Load::hot(Work::Sleep(SHORT_HOLD));
    let title =
        "Nine reads to one write on a hot key, network, 4 instances, 64 clients, 100 µs hold";
    rows.add("read-write", title, move |row| {
        contend(row, Load { kind: Kind::ReadWrite, ..hot }).map(drop)
    });
    let title = "Sets of the same 3 keys, network, 4 instances, 64 clients, 100 µs hold";
    let sets = Load { keys: Keys::Among(3), ..hot }.with_sets_of(3);
    rows.add("key-sets-same", title, move |row| contend(row, sets).map(drop));
    let title = "Sets of a hot key and 2 free ones, network, 4 instances, 64 clients, 100 µs hold";
    let sets = Load { keys: Keys::HotAndFresh, ..hot }.with_sets_of(3);
    rows.add("key-sets-cart", title, move |row| contend(row, sets).map(drop));
    let title = "Sets of 3 keys out of 16, network, 4 instances, 64 clients, 100 µs hold";
    let sets = Load { keys: Keys::Among(16), ..hot }.with_sets_of(3);
    rows.add("key-sets-mixed", title, move |row| {
        let wait = contend(row, sets)?.ratio(LongestWait, Peers, Ours);
        row.target("rlock's longest wait ÷ ours", wait, AtLeast(1.0));
        Ok(())
    });
    let title =
        "Permits and strict order on a hot key, network, 4 instances, 64 clients, 100 µs hold";
    rows.add("kinds-hot", title, move |row| {
        let ours = |kind| Entry::ours(Store::Redis, Link::Network, Load { kind, ..hot });
        let permits = ours(Kind::Permits(4)).variant("4 permits");
        let strict = ours(Kind::StrictOrder).variant("strict order");
        let all = row.compare(0.6, [ours(Kind::Exclusive), permits.clone(), strict.clone()])?;
        for Entry { name, .. } in [permits, strict] {
            row.target(&name, all.throughput(Named(&name)), Goal::None);
        }
        Ok(())
    });
}

fn each_kind(plain: &Entry) -> [Entry; 5] {
    let of = |kind| Load { kind, ..plain.load };
    let kinds = [
        ("shared", of(Kind::Shared)),
        ("4 permits", of(Kind::Permits(4))),
        ("set of 2", plain.load.with_sets_of(2)),
        ("strict order", of(Kind::StrictOrder)),
        ("re-entered", of(Kind::Reentrant)),
    ];
    kinds.map(|(name, load)| Entry { load, ..plain.clone() }.variant(name))
}

fn contend(row: &mut Row, load: Load) -> Result<Standings, MissingFeature> {
    let ours = Entry::ours(Store::Redis, Link::Network, load);
    let peers = Library::Rlock.at_each_interval().into_iter().flat_map(Peer::either_release);
    let all = row.compare(2.0, against(ours, peers, &[]))?;
    row.target("Throughput ÷ rlock's best", all.speed(Ours, Peers), AtLeast(2.0));
    Ok(all)
}
