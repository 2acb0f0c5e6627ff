//! End to end: axum servers in processes of their own, under wrk.

use super::{against, hardest_poller, redis_peers};
use crate::{
    bench::Rows,
    peers::{Library, Peer},
    report::{
        section::Goal,
        standings::Who::{Floor, Ours, Peers},
    },
    row::Row,
    run::{
        Entry,
        contender::Contender,
        load::{Arrivals, Load, SHORT_HOLD, Work},
        request::Shape,
        stores::{Link, MissingFeature, Store},
    },
};

pub fn rows(rows: &mut Rows) {
    let title = "Hot key, network, 4 servers, 64 connections, 100 µs hold";
    rows.add("http-hot", title, |row| {
        // A run takes a whole second, so each library has one setting.
        let peers =
            [Library::Rlock.polling_every(1), Library::Rslock.polling_every(5), hardest_poller()];
        over_http(row, Link::Network, Load::hot(Work::Spin(SHORT_HOLD)), peers)
    });
    rows.add("http-free", "Free keys, loopback, 2 servers, 256 connections", |row| {
        over_http(row, Link::Loopback, Load { instances: 2, ..Load::free(256) }, redis_peers())
    });
}

fn over_http(
    row: &mut Row,
    link: Link,
    load: Load,
    peers: impl IntoIterator<Item = Peer>,
) -> Result<(), MissingFeature> {
    let load = Load { arrivals: Arrivals::Wrk, shape: Shape::Routed, ..load };
    let ours = Entry::ours(Store::Redis, link, load);
    let all = row.compare_in(1, 4.0, against(ours, peers, &[Contender::NoLock]))?;
    row.target("Throughput ÷ the best peer's", all.speed(Ours, Peers), Goal::AtLeast(1.0));
    row.target("Throughput ÷ that with no lock", all.speed(Ours, Floor), Goal::None);
    Ok(())
}
