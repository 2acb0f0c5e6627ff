//! A run of the example shop, as its own processes under wrk.

use std::time::Duration;

use super::{
    load::{Load, unused_ids},
    runtime,
    stores::Site,
    tally::Figures,
    wrk,
};
use crate::support::sale::Shops;

const STOCK: usize = 1_000_000_000;

pub fn run(batch: bool, load: &Load, site: &Site, length: Duration) -> Figures {
    let mut args = vec!["--store", &site.urls.ours, "--work", "5ms"];
    args.extend(batch.then_some("--batch"));
    let runtime = runtime();
    let shops = runtime.block_on(Shops::start(load.instances, &args));
    // The last run's shops were killed, perhaps with their product locked.
    let product = unused_ids();
    runtime.block_on(shops.restock(product, STOCK));

    let ports: Vec<_> = shops.servers.iter().map(|server| server.port()).collect();
    let figures = wrk::ask(&ports, load, site, length, ("shop", product));
    let (left, sold) = runtime.block_on(shops.tally(0, product));
    assert_eq!(left + sold, STOCK as i64, "the shop's stock and orders do not add up");
    assert!(sold >= (figures.throughput * length.as_secs_f64()) as i64, "the shop lost orders");
    figures
}
