//! A run of the example shop, as its own processes under wrk.

use std::time::Duration;

use super::{load::Load, runtime, stores::Site, tally::Figures, wrk};
use crate::support::sale::Shops;

const STOCK: usize = 1_000_000_000;

pub fn run(batch: bool, load: &Load, site: &Site, length: Duration) -> Figures {
    let mut args = vec!["--store", &site.urls.ours, "--work", "5ms"];
    args.extend(batch.then_some("--batch"));
    let runtime = runtime();
    let shops = runtime.block_on(Shops::start(load.instances, &args));
    runtime.block_on(shops.restock(7, STOCK));

    let ports: Vec<_> = shops.servers.iter().map(|server| server.port()).collect();
    let figures = wrk::ask(&ports, load, site, length, ("shop", 7));
    let (left, sold) = runtime.block_on(shops.tally(0, 7));
    assert_eq!(left + sold, STOCK as i64, "the shop's stock and orders do not add up");
    assert!(sold >= (figures.throughput * length.as_secs_f64()) as i64, "the shop lost orders");
    figures
}
