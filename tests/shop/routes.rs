//! One shop on the memory store.

use std::time::Duration;

use futures_util::future::join_all;
use reqwest::Method;
use serde_json::json;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::{net::TcpStream, time::sleep};

use crate::support::process::{eventually, temp_dir};
use crate::support::sale::{STOCK, Shops, send, shop_command};
use crate::{LOCKED_AND_BATCHED, metric, stamped_fence, stock_is_read};

#[tokio::test]
async fn one_shop_sells_exactly_its_stock_and_counts_its_locks() {
    let shops = Shops::start(1, &["--wait", "50s"]).await;
    let answers = shops.sale(7).await;
    assert_eq!(answers.iter().filter(|answer| answer.status == 201).count(), STOCK);
    assert_eq!(shops.tally(0, 7).await, (0, STOCK as i64));
    assert!(metric(&shops, 0, "tower_lock_acquisitions_total").await > STOCK as f64);
    assert_eq!(shops.get(0, "/health").await.status, 200);
    assert!(shops.servers[0].log().contains(&format!("curl {}/products/7/buy", shops.url(0))));
}

#[tokio::test]
async fn restocking_starts_a_new_sale_and_order_numbers_go_on() {
    let shops = Shops::start(1, &[]).await;
    shops.restock(u64::MAX, 1).await;
    assert_eq!(shops.buy(0, u64::MAX).await.number("order"), 1);
    shops.restock(u64::MAX, 5).await;
    assert_eq!(shops.tally(0, u64::MAX).await, (5, 0));
    assert_eq!(shops.buy(0, u64::MAX).await.number("order"), 2);
}

#[tokio::test]
async fn a_restock_waits_for_the_purchase_under_way() {
    let shops = Shops::start(1, &["--work", "500ms"]).await;
    shops.restock(7, 5).await;
    let fence = stamped_fence(&shops, 7);
    let (purchase, ()) = tokio::join!(shops.buy(0, 7), async {
        stock_is_read(&shops, 7, fence).await;
        shops.restock(7, 50).await;
    });
    assert_eq!(purchase.status, 201);
    assert_eq!(shops.tally(0, 7).await, (50, 0));
}

#[tokio::test]
async fn a_sold_out_product_and_a_wrong_method_are_refused_before_the_queue() {
    let shops = Shops::start(1, &["--work", "5m", "--wait", "5m"]).await;
    shops.restock(7, 0).await;
    shops.restock(8, 1).await;
    let _audit = tokio::spawn(send(shops.request(0, Method::GET, "/products/7/audit")));
    eventually("the audit holds the lock", async || {
        metric(&shops, 0, "tower_lock_acquisitions_total").await == 3.0
    })
    .await;

    assert_eq!(shops.buy(0, 7).await.status, 410);
    let cart = json!({ "buyer": "Ada", "products": [8, 7] });
    assert_eq!(shops.post(0, "/checkout", cart).await.status, 410);
    for path in ["/products/7/buy", "/checkout", "/reports"] {
        assert_eq!(shops.get(0, path).await.status, 405);
    }
    assert_eq!(shops.post(0, "/products/7/audit", json!({})).await.status, 405);
    assert_eq!(metric(&shops, 0, "tower_lock_acquisitions_total").await, 3.0);
}

#[tokio::test]
async fn a_late_buyer_whose_body_follows_its_head_keeps_the_connection() {
    let shops = Shops::start(1, &[]).await;
    shops.restock(7, 0).await;
    let mut socket = TcpStream::connect(shops.servers[0].address()).await.unwrap();
    for last in ["", "", "connection: close\r\n"] {
        let head = format!(
            "POST /products/7/buy HTTP/1.1\r\nhost: shop\r\ncontent-length: 15\r\n{last}\
             content-type: application/json\r\n\r\n"
        );
        socket.write_all(head.as_bytes()).await.unwrap();
        sleep(Duration::from_millis(200)).await;
        socket.write_all(br#"{"buyer":"Ada"}"#).await.unwrap();
    }
    let mut answers = String::new();
    socket.read_to_string(&mut answers).await.unwrap();
    assert_eq!(answers.matches("HTTP/1.1 410").count(), 3, "{answers}");
}

#[tokio::test]
async fn a_checkout_folds_duplicates_and_buys_all_or_nothing() {
    let shops = Shops::start(1, &["--work", "200ms"]).await;
    shops.restock(1, 5).await;
    shops.restock(2, 1).await;
    let checkout =
        |products| shops.post(0, "/checkout", json!({ "buyer": "Ada", "products": products }));
    assert_eq!(checkout(json!([1, 99])).await.status, 404);

    // Both see product 2 in stock before the queue, and the second finds it gone under the lock.
    let answers = join_all([checkout(json!([1, 2, 1])), checkout(json!([2, 1, 1]))]).await;
    let mut statuses: Vec<_> = answers.iter().map(|answer| answer.status).collect();
    statuses.sort();
    assert_eq!(statuses, [201, 410]);
    assert_eq!((shops.tally(0, 1).await, shops.tally(0, 2).await), ((4, 1), (0, 1)));
}

#[tokio::test]
async fn a_purchase_overtaken_by_a_higher_fence_writes_nothing() {
    join_all(LOCKED_AND_BATCHED.map(overtake_a_purchase)).await;
}

async fn overtake_a_purchase(args: &[&str]) {
    // Two memory stores exclude nothing, as if the first buyer's lease had run out unnoticed.
    let shops = Shops::start(2, &[args, &["--work", "2s"]].concat()).await;
    shops.restock(7, 1).await;
    let fence = stamped_fence(&shops, 7);
    let (first, second) = tokio::join!(shops.buy(0, 7), async {
        stock_is_read(&shops, 7, fence).await;
        shops.buy(1, 7).await
    });
    assert_eq!((first.status, second.status), (409, 201), "{first:?} {second:?}");
    assert!(first.text.contains("stale_fence"));
    assert_eq!(shops.tally(0, 7).await, (0, 1));
}

#[tokio::test]
async fn bad_input_is_refused_with_its_cause_and_changes_nothing() {
    join_all(LOCKED_AND_BATCHED.map(send_bad_input)).await;
}

async fn send_bad_input(args: &[&str]) {
    let shops = Shops::start(1, args).await;
    shops.restock(7, 3).await;
    let long_name = json!({ "buyer": "x".repeat(257) }).to_string();
    let big_cart = json!({ "buyer": "Ada", "products": Vec::from_iter(0..300) }).to_string();
    for (method, path, body, status, cause) in [
        (Method::GET, "/products/8", "", 404, "no product 8"),
        (Method::GET, "/products/8/audit", "", 404, "no product 8"),
        (Method::POST, "/products/8/buy", r#"{"buyer": "Ada"}"#, 404, "no product 8"),
        (Method::POST, "/products/seven/buy", r#"{"buyer": "Ada"}"#, 400, "key_invalid"),
        (Method::POST, "/products/7/buy", "{", 400, "JSON"),
        (Method::POST, "/products/7/buy", "{}", 422, "buyer"),
        (Method::POST, "/products/7/buy", r#"{"buyer": " "}"#, 422, "`buyer` is empty"),
        (Method::POST, "/products/7/buy", &long_name, 422, "256 characters"),
        (Method::PUT, "/products/7", r#"{"stock": -1}"#, 422, "negative"),
        (Method::PUT, "/products/7", r#"{"stock": 1, "name": ""}"#, 422, "`name` is empty"),
        (Method::PUT, "/products/7", r#"{"stock": "many"}"#, 422, "stock"),
        (Method::POST, "/checkout", r#"{"buyer": "Ada"}"#, 400, "products"),
        (Method::POST, "/checkout", r#"{"buyer": "Ada", "products": []}"#, 400, "products"),
        (Method::POST, "/checkout", r#"{"buyer": "Ada", "products": [-7]}"#, 400, "products"),
        (Method::POST, "/checkout", &big_cart, 400, "256"),
        (Method::POST, "/page/rush", r#"{"buyers": 0, "stock": 1, "work_ms": 0}"#, 422, "buyers"),
    ] {
        let request = shops.request(0, method, path).header("content-type", "application/json");
        let answer = send(request.body(body.to_owned())).await;
        assert!(
            answer.status == status && answer.text.contains(cause),
            "{path} {body}: {answer:?}"
        );
    }
    assert_eq!(shops.tally(0, 7).await, (3, 0));
}

#[test]
fn a_shop_that_cannot_start_says_why() {
    let dir = temp_dir();
    let missing = dir.path().join("missing/shop.db");
    for (args, cause) in [
        (["--store", "floppy://"], "scheme"),
        (["--lease", "soon"], "--lease"),
        (["--lease", "0s"], "lease"),
        (["--db", missing.to_str().unwrap()], "--db"),
    ] {
        let output = shop_command().args(["--listen", "127.0.0.1:0"]).args(args).output().unwrap();
        let errors = String::from_utf8_lossy(&output.stderr);
        assert!(output.status.code() == Some(2) && errors.contains(cause), "{args:?}: {errors}");
    }
}
