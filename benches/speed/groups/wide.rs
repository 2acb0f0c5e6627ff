//! Inputs that the other groups leave out, and ten times their sizes.

use std::time::Duration;

use super::{against, hardest_poller, redis_peers, scale};
use crate::{
    bench::Rows,
    report::{
        section::Goal::{self, AtLeast, AtMost},
        standings::Who::{Named, Ours, Peers},
        units::count,
    },
    row::Row,
    run::{
        Entry,
        contender::Contender,
        load::{Arrivals, Keys, Load, SHORT_HOLD, Work},
        request::{LARGEST_BODY, Shape},
        stores::{Link, MissingFeature, Store},
    },
};

type Outcome = Result<(), MissingFeature>;

pub fn rows(rows: &mut Rows) {
    let title = "1,000 Zipf-distributed keys, network, 4 instances, 64 clients, 100 µs hold";
    rows.add("zipf", title, zipf);
    rows.add("arrivals", "Hot key at a fixed rate, network, 4 instances, 100 µs hold", arrivals);
    rows.add(
        "instances",
        "Hot key, network, 64 clients, 100 µs hold, 2 to 64 instances",
        instances,
    );
    rows.add(
        "hold-lengths",
        "Hot key, network, 4 instances, 64 clients, other holds",
        hold_lengths,
    );
    rows.add("long-keys", "Free keys of 1 KiB, loopback, 256 clients", long_keys);
    rows.add("extractors", "Each extractor, memory store, one client", extractors);
    rows.add("bodies", "The key at the end of a JSON body, memory store, one client", bodies);
    rows.add("metrics", "Free keys with and without a Prometheus recorder", metrics);
    rows.add("more-clients", "Ten times the clients", more_clients);
    rows.add("larger-sets", "Larger sets of free keys, loopback, 16 clients", larger_sets);
    rows.add("more-waiters", "100,000 waiters on one key", |row| scale::waiters(row, 100_000));
    rows.add("more-holds", "1,000,000 holds at once", |row| scale::holds(row, 1_000_000));
}

fn on_network(load: Load) -> Entry {
    Entry::ours(Store::Redis, Link::Network, load)
}

fn on_loopback(load: Load) -> Entry {
    Entry::ours(Store::Redis, Link::Loopback, load)
}

fn in_memory(shape: Shape) -> Entry {
    Entry::ours(Store::Memory, Link::Loopback, Load { shape, ..Load::free(1) })
}

fn hot() -> Load {
    Load::hot(Work::Spin(SHORT_HOLD))
}

/// Compares pairs of entries, and gives the throughput of each first over its second.
fn pairs(row: &mut Row, length: f64, pairs: &[[Entry; 2]], goal: Goal) -> Outcome {
    let all = row.compare(length, pairs.as_flattened().to_vec())?;
    for [first, second] in pairs {
        let ratio = all.speed(Named(&first.name), Named(&second.name));
        let rival = second.name.replace(&hardest_poller().to_string(), "the recipe");
        row.target(&format!("{} ÷ {rival}", first.name), ratio, goal);
    }
    Ok(())
}

fn beside_the_recipe(load: Load, detail: String) -> [Entry; 2] {
    [on_network(load), on_network(load).rival(Contender::Peer(hardest_poller()))]
        .map(|entry| entry.variant(&detail))
}

fn zipf(row: &mut Row) -> Outcome {
    let ours = on_network(Load { keys: Keys::Zipf(1000), ..Load::hot(Work::Sleep(SHORT_HOLD)) });
    let all = row.compare(0.8, against(ours, super::pollers(), &[]))?;
    row.target("Throughput ÷ the best peer's", all.speed(Ours, Peers), AtLeast(1.0));
    Ok(())
}

fn arrivals(row: &mut Row) -> Outcome {
    let Some(capacity) = row.compare(0.6, [on_network(hot())])?.throughput(Ours) else {
        return Ok(());
    };
    let entries = [50.0, 90.0, 150.0].map(|percent| {
        let rate = (capacity * percent / 100.0).max(1.0);
        let load = Load { arrivals: Arrivals::PerSecond(rate), ..hot() };
        on_network(load).variant(format!("{percent}% of that ({}/s)", count(rate)))
    });
    for (name, _, figures) in row.compare(1.5, entries)?.0 {
        row.target(&format!("{name}: p99 in ms"), figures.p99.map(|p99| p99 * 1e3), Goal::None);
    }
    Ok(())
}

fn instances(row: &mut Row) -> Outcome {
    let of =
        |instances| beside_the_recipe(Load { instances, ..hot() }, format!("{instances} inst."));
    pairs(row, 0.6, &[2, 8, 16, 64].map(of), AtLeast(1.0))
}

fn hold_lengths(row: &mut Row) -> Outcome {
    let of = |work, millis| beside_the_recipe(Load::hot(work), format!("{millis} ms hold"));
    let sleeping = |millis| of(Work::Sleep(Duration::from_millis(millis)), millis);
    pairs(row, 0.6, &[of(Work::Nothing, 0)], AtLeast(1.0))?;
    // Holds this long leave a lock little to win, and a window few of them to count.
    pairs(row, 4.0, &[sleeping(50)], Goal::None)
}

fn long_keys(row: &mut Row) -> Outcome {
    let ours = on_loopback(Load { shape: Shape::LongSegment, ..Load::free(256) });
    let all = row.compare(0.5, against(ours, redis_peers(), &[]))?;
    row.target("Throughput ÷ the best peer's", all.speed(Ours, Peers), AtLeast(1.0));
    Ok(())
}

fn extractors(row: &mut Row) -> Outcome {
    let shapes = [
        ("path_segment", Shape::Segment),
        ("path", Shape::Routed),
        ("query", Shape::Query),
        ("header", Shape::Header),
        ("json", Shape::Json(100)),
        ("json_each", Shape::JsonArray),
        ("form", Shape::Form),
        ("extension", Shape::Extension),
        ("fixed", Shape::Fixed),
        ("from_fn", Shape::Closure),
        ("from_async_fn", Shape::AsyncClosure),
        ("and", Shape::Combined),
    ];
    added_time(row, 0.1, &shapes).map(drop)
}

fn bodies(row: &mut Row) -> Outcome {
    let sizes = [("100 B", 100), ("10 kB", 10_000), ("200 kB", 200_000), ("2 MiB", LARGEST_BODY)];
    let added = added_time(row, 0.2, &sizes.map(|(name, size)| (name, Shape::Json(size))))?;
    let per_byte = |index: usize| Some(added[index]? / sizes[index].1 as f64);
    let growth = per_byte(3).zip(per_byte(1)).map(|(large, small)| large / small);
    row.target("Time per byte at 2 MiB ÷ at 10 kB", growth, AtMost(1.5));
    Ok(())
}

/// The microseconds that the layer adds to each shape of request.
fn added_time(
    row: &mut Row,
    length: f64,
    shapes: &[(&str, Shape)],
) -> Result<Vec<Option<f64>>, MissingFeature> {
    let with_and_without = |&(name, shape): &(&str, Shape)| {
        [in_memory(shape), in_memory(shape).rival(Contender::NoLock)].map(|it| it.variant(name))
    };
    let pairs: Vec<_> = shapes.iter().map(with_and_without).collect();
    let all = row.compare(length, pairs.as_flattened().to_vec())?;
    let added = pairs.iter().map(|[locked, bare]| {
        let added = all.added_micros(Named(&locked.name), Named(&bare.name));
        row.target(&format!("{}: µs added", locked.name), added, Goal::None);
        added
    });
    Ok(added.collect())
}

fn metrics(row: &mut Row) -> Outcome {
    if !cfg!(feature = "metrics") {
        return Err(MissingFeature("metrics"));
    }
    let of = |off: Entry, detail| [off.rival(Contender::Metered), off].map(|it| it.variant(detail));
    let memory = of(in_memory(Shape::Segment), "memory");
    pairs(row, 0.5, &[memory, of(on_loopback(Load::free(256)), "Redis")], Goal::None)
}

fn more_clients(row: &mut Row) -> Outcome {
    let grown = |usual: Entry, keys: &str| {
        [10 * usual.load.clients, usual.load.clients].map(|clients| {
            let entry = Entry { load: Load { clients, ..usual.load }, ..usual.clone() };
            entry.variant(format!("{clients} on {keys}"))
        })
    };
    let free = grown(on_loopback(Load::free(256)), "free keys");
    pairs(row, 0.8, &[grown(on_network(hot()), "a hot key"), free], AtLeast(0.8))
}

fn larger_sets(row: &mut Row) -> Outcome {
    let of = |size| on_loopback(Load::free(16).with_sets_of(size)).variant(format!("{size} keys"));
    let (small, large) = (of(25), of(250));
    let all = row.compare(0.6, [small.clone(), large.clone()])?;
    let growth = all.speed(Named(&small.name), Named(&large.name)).map(|ratio| ratio / 10.0);
    row.target("Time per key with 250 ÷ with 25", growth, AtMost(1.25));
    Ok(())
}
