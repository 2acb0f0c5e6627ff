//! A long run of mixed locks, with every connection cut again and again.

use std::{
    thread,
    time::{Duration, Instant},
};

use serde::{Deserialize, Serialize};

use crate::{
    run::{
        clients::Clients,
        contender::Contender,
        fleet::Fleet,
        load::{Keys, Kind, Load, SHORT_HOLD, Work},
        runtime,
        sleeper::sleep_until,
        stores::Urls,
        tally::Figures,
        usage::resident_bytes,
    },
    support::redis::RedisServer,
};

const SAMPLE_EVERY: Duration = Duration::from_millis(250);
const SAMPLES_BETWEEN_CUTS: usize = 8;
/// More than a lease, after which even a key whose release was lost is gone, and more than the 20 s
/// for which Redis keeps an instance's name.
const TIME_TO_DRAIN: Duration = Duration::from_secs(25);

#[derive(Clone, Copy, Deserialize, Serialize)]
pub struct Sample {
    pub memory: f64,
    pub tasks: f64,
    pub keys: f64,
}

#[derive(Deserialize, Serialize)]
pub struct Findings {
    pub idle_before: Sample,
    pub under_load: Vec<Sample>,
    pub idle_after: Sample,
    pub cuts: usize,
    pub loads: Vec<(String, Figures)>,
}

fn loads() -> [(&'static str, Load); 5] {
    let hot = Load { clients: 16, ..Load::hot(Work::Sleep(SHORT_HOLD)) };
    [
        ("hot key", hot),
        ("free keys", Load { keys: Keys::Fresh, ..hot }),
        ("read-write", Load { kind: Kind::ReadWrite, keys: Keys::Zipf(100), ..hot }),
        ("permits", Load { kind: Kind::Permits(4), ..hot }),
        ("key sets", Load { keys: Keys::Among(64), ..hot }.with_sets_of(3)),
    ]
}

pub fn run(length: Duration) -> Findings {
    let (runtime, loads) = (runtime(), loads());
    let redis = runtime.block_on(RedisServer::start());
    let (proxy, ours) = redis.proxied();
    let urls = Urls { ours, nodes: Vec::new(), books: None };
    let lockers = runtime.block_on(Fleet::connect(Contender::Layer, &loads[0].1, &urls));
    let sample = || Sample {
        memory: resident_bytes(),
        tasks: runtime.metrics().num_alive_tasks() as f64,
        keys: runtime.block_on(redis.query(&["DBSIZE"])),
    };
    thread::sleep(SAMPLE_EVERY);
    let idle_before = sample();

    let running = loads.map(|(name, load)| {
        let fleet = lockers.beside(&load);
        let clients = Clients::start(runtime.handle(), &fleet, &load);
        clients.open_window(length);
        (name, fleet, clients)
    });
    let (start, mut cuts) = (Instant::now(), 0);
    let count = (length.div_duration_f64(SAMPLE_EVERY) as usize).max(4);
    let mut under_load = Vec::with_capacity(count);
    for index in 0..count {
        sleep_until(start + SAMPLE_EVERY * index as u32);
        under_load.push(sample());
        if index % SAMPLES_BETWEEN_CUTS == 1 {
            proxy.cut();
            cuts += 1;
        }
    }
    let loads = running.map(|(name, fleet, clients)| {
        let figures = clients.figures();
        assert_eq!(fleet.overlaps(), 0, "holds overlapped among the {name}");
        (name.to_owned(), figures)
    });

    thread::sleep(TIME_TO_DRAIN);
    Findings { idle_before, under_load, idle_after: sample(), cuts, loads: loads.into() }
}
