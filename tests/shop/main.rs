//! The example shop, run as real processes.

#[path = "../support/mod.rs"]
mod support;

mod batches;
mod browser;
mod instances;
mod monitoring;
mod page;
mod repeats;
mod routes;
mod rush;

use support::{process::eventually, sale::Shops};

/// The two ways in which `buy` can be locked. Its replies are the same under both.
const LOCKED_AND_BATCHED: [&[&str]; 2] = [&["--wait", "50s"], &["--wait", "50s", "--batch"]];

/// The sum of a shop's series whose lines start with `prefix`.
async fn metric(shops: &Shops, shop: usize, prefix: &str) -> f64 {
    let page = shops.get(shop, "/metrics").await.text;
    let lines = page.lines().filter(|line| line.starts_with(prefix));
    lines.map(|line| line.rsplit(' ').next().unwrap().parse::<f64>().unwrap()).sum()
}

/// The fence that the latest purchase or restock has stamped on a product.
fn stamped_fence(shops: &Shops, product: u64) -> i64 {
    let db = rusqlite::Connection::open(shops.db()).unwrap();
    db.query_row("SELECT fence FROM products WHERE id = ?1", [product.cast_signed()], |row| {
        row.get(0)
    })
    .unwrap()
}

/// Waits until a purchase has read the stock, and so is in its pause.
async fn stock_is_read(shops: &Shops, product: u64, fence_before: i64) {
    eventually("a purchase reads the stock", async || stamped_fence(shops, product) > fence_before)
        .await;
}
