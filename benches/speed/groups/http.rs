//! End to end: axum servers in processes of their own, under wrk.

use super::{against, pollers, redis_peers};
use crate::{
    bench::{Row, Rows},
    peers::Peer,
    report::{
        section::Goal,
        standings::Who::{Floor, Ours, Peers},
    },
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
        over_http(row, Link::Network, Load::hot(Work::Spin(SHORT_HOLD)), pollers())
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
    let all = row.compare(2.0, against(ours, peers, &[Contender::NoLock]))?;
    row.target("Throughput ÷ the best peer's", all.speed(Ours, Peers), Goal::AtLeast(1.0));
    row.target("Throughput ÷ that with no lock", all.speed(Ours, Floor), Goal::None);
    Ok(())
}
