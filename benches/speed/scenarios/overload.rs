//! Half as many requests again as a hot key can serve, for long enough that waits run out.

use std::{thread, time::Duration};

use futures_util::future::try_join_all;
use serde::{Deserialize, Serialize};

use crate::run::{
    clients::Clients,
    contender::Contender,
    fleet::Fleet,
    load::{Arrivals, Load, SHORT_HOLD, Work},
    runtime,
    stores::{Link, Store, Stores},
    tally::Figures,
    usage::resident_bytes,
};

/// At 150% a wait grows by a third of the time that passes, so it reaches its limit after 15 s.
pub const BUILD_UP: Duration = Duration::from_secs(18);
pub const WATCHED_FOR: Duration = Duration::from_secs(6);
pub const LONG_HOLDS: usize = 100;

const REFERENCE_RUN: Duration = Duration::from_secs(2);

#[derive(Deserialize, Serialize)]
pub struct Findings {
    pub peak: Figures,
    pub overloaded: Figures,
    pub free_alone: Figures,
    pub free_beside: Figures,
    /// At the start and at the end of the watch.
    pub memory: [f64; 2],
    pub long_holds_lost: usize,
}

pub fn run() -> Findings {
    let mut stores = Stores::default();
    let site = stores.site(Store::Redis, Link::Network).expect("Redis is a required feature");
    // A hold that spun would delay the free keys by taking their core, whatever the lock did.
    let (hot, free) = (Load::hot(Work::Sleep(SHORT_HOLD)), Load::free(1));
    let runtime = runtime();
    let fleet = runtime.block_on(Fleet::connect(Contender::Layer, &hot, &site.urls));
    let start = |fleet: &Fleet, load: &Load| Clients::start(runtime.handle(), fleet, load);

    let free_alone = start(&fleet.beside(&free), &free).measure(REFERENCE_RUN);
    let peak = start(&fleet, &hot).measure(REFERENCE_RUN);

    let lockers = fleet.lockers.iter().cycle();
    let locking = lockers.zip(0..LONG_HOLDS).map(|(it, id)| it.lock(("long", id)).into_future());
    let long_holds =
        runtime.block_on(async { try_join_all(locking).await }).expect("they are free");

    let crowd =
        start(&fleet, &Load { arrivals: Arrivals::PerSecond(1.5 * peak.throughput), ..hot });
    let bystander = start(&fleet.beside(&free), &free);
    thread::sleep(BUILD_UP);
    let memory_before = resident_bytes();
    crowd.open_window(WATCHED_FOR);
    let (free_beside, overloaded) = (bystander.measure(WATCHED_FOR), crowd.figures());
    let memory = [memory_before, resident_bytes()];

    assert_eq!(fleet.overlaps(), 0, "holds overlapped");
    let long_holds_lost = long_holds.iter().filter(|guard| !guard.is_held()).count();
    Findings { peak, overloaded, free_alone, free_beside, memory, long_holds_lost }
}
