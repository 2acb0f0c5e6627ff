//! The shop under `--batch`.

use std::collections::BTreeSet;

use futures_util::future::join_all;
use reqwest::Method;
use serde_json::json;

use crate::support::process::eventually;
use crate::support::redis::RedisServer;
use crate::support::sale::{STOCK, Shops, send};
use crate::{metric, stamped_fence, stock_is_read};

#[tokio::test]
#[ignore = "needs redis-server"]
async fn batches_and_checkouts_on_two_shops_sell_exactly_the_stock() {
    let redis = RedisServer::start().await;
    let args = ["--store", &redis.url(), "--wait", "50s", "--work", "50ms", "--batch"];
    let shops = Shops::start(2, &args).await;
    shops.restock(7, STOCK).await;
    // A checkout is not batched, and takes the same key.
    let cart = json!({ "buyer": "Ada", "products": [7] });
    let answers = join_all((0..2 * STOCK).map(async |buyer| match buyer % 15 {
        0 => shops.post(buyer, "/checkout", cart.clone()).await,
        _ => shops.buy(buyer, 7).await,
    }))
    .await;

    assert!(answers.iter().all(|answer| matches!(answer.status, 201 | 410)), "{answers:?}");
    let sold = answers.iter().filter(|answer| answer.status == 201);
    let receipts: BTreeSet<_> = sold.map(|it| (it.number("order"), it.number("fence"))).collect();
    assert!(receipts.iter().map(|receipt| receipt.0).eq(1..=STOCK as i64));
    assert!(receipts.iter().is_sorted_by_key(|receipt| receipt.1));
    assert_eq!(shops.tally(1, 7).await, (0, STOCK as i64));
}

#[tokio::test]
async fn those_who_waited_share_a_fence_until_the_stock_runs_out() {
    let shops = Shops::start(1, &["--batch", "--work", "2s", "--wait", "50s"]).await;
    shops.restock(7, 4).await;
    let fence = stamped_fence(&shops, 7);
    let (first, rest) = tokio::join!(shops.buy(0, 7), async {
        stock_is_read(&shops, 7, fence).await;
        join_all((0..5).map(|_| shops.buy(0, 7))).await
    });
    let (sold, others): (Vec<_>, Vec<_>) = rest.iter().partition(|answer| answer.status == 201);
    let fences: Vec<_> = sold.iter().map(|answer| answer.number("fence")).collect();
    assert!(fences == [fences[0]; 3] && fences[0] > first.number("fence"), "{rest:?}");
    assert!(others.iter().all(|answer| answer.status == 410));
    assert_eq!(shops.tally(0, 7).await, (0, 4));
    assert_eq!(metric(&shops, 0, "tower_lock_batches_total").await, 2.0);
}

#[tokio::test]
async fn a_buyer_who_waits_too_long_gets_the_layers_refusal() {
    let shops = Shops::start(1, &["--batch", "--work", "5m", "--wait", "100ms"]).await;
    shops.restock(7, 1).await;
    let _audit = tokio::spawn(send(shops.request(0, Method::GET, "/products/7/audit")));
    eventually("the audit holds the lock", async || {
        metric(&shops, 0, "tower_lock_acquisitions_total").await == 2.0
    })
    .await;
    let answer = shops.buy(0, 7).await;
    assert!(answer.status == 409 && answer.text.contains("lock_busy"), "{answer:?}");
}
