//! Several shops on one Redis.

use std::time::{Duration, Instant};
use std::{assert_matches, process::Stdio};

use futures_util::future::join_all;
use nix::sys::signal::Signal;
use reqwest::Method;
use serde_json::json;
use tokio::{io::AsyncWriteExt, net::TcpStream};

use crate::support::process::{Process, eventually, free_port, is_listening, temp_dir};
use crate::support::redis::RedisServer;
use crate::support::sale::{self, STOCK, Shops, send, shop_command};
use crate::{metric, stamped_fence, stock_is_read};

async fn on_redis(count: usize, args: &[&str]) -> (RedisServer, Shops) {
    let redis = RedisServer::start().await;
    let shops =
        Shops::start(count, &[&["--store", &redis.url(), "--wait", "50s"], args].concat()).await;
    (redis, shops)
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn three_shops_sell_exactly_the_stock() {
    sale::sells_exactly_the_stock(&RedisServer::start().await.url()).await;
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn the_same_sale_without_the_lock_oversells() {
    let (_redis, shops) = on_redis(3, &["--work", "2ms", "--no-lock"]).await;
    shops.sale(7).await;
    let (_, sold) = shops.tally(0, 7).await;
    assert!(sold > STOCK as i64, "sold {sold} of {STOCK}");
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn crossing_carts_and_single_purchases_keep_the_books() {
    let (_redis, shops) = on_redis(3, &["--work", "1ms"]).await;
    for product in 1..=3 {
        shops.restock(product, 20).await;
    }
    let carts: [&[u64]; 5] = [&[1, 2], &[2, 1], &[3, 2, 1], &[3, 1], &[2]];
    let orders = join_all((0..60).map(async |buyer| {
        let cart = carts[buyer % carts.len()];
        let answer = match cart {
            [product] => shops.buy(buyer, *product).await,
            _ => shops.post(buyer, "/checkout", json!({ "buyer": "Ada", "products": cart })).await,
        };
        assert_matches!(answer.status, 201 | 410);
        if answer.status == 201 { cart } else { &[] }
    }))
    .await;

    for product in 1..=3 {
        let sold = orders.iter().filter(|cart| cart.contains(&product)).count() as i64;
        assert_eq!(shops.tally(0, product).await, (20 - sold, sold));
    }
    assert_eq!(shops.tally(0, 2).await, (0, 20));
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn audits_add_up_in_the_middle_of_a_sale() {
    let (_redis, shops) = on_redis(3, &["--work", "10ms"]).await;
    shops.restock(7, 30).await;
    let buyers = join_all((0..30).map(|buyer| shops.buy(buyer, 7)));
    let auditors = join_all((0..3).map(async |shop| {
        for _ in 0..10 {
            let audit = shops.get(shop, "/products/7/audit").await;
            assert_eq!(audit.number("stock") + audit.number("sold"), 30, "{audit:?}");
        }
    }));
    tokio::join!(buyers, auditors);
    assert_eq!(shops.tally(0, 7).await, (0, 30));
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn audits_on_different_shops_overlap() {
    let (_redis, shops) = on_redis(2, &["--work", "5m"]).await;
    shops.restock(7, 1).await;
    let _audits = [0, 1]
        .map(|shop| tokio::spawn(send(shops.request(shop, Method::GET, "/products/7/audit"))));
    eventually("both audits hold the lock", async || {
        metric(&shops, 0, "tower_lock_holds").await + metric(&shops, 1, "tower_lock_holds").await
            == 2.0
    })
    .await;
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn reports_run_two_at_a_time_across_shops() {
    let (_redis, shops) = on_redis(3, &["--work", "300ms"]).await;
    let started = Instant::now();
    for answer in join_all((0..6).map(|shop| shops.post(shop, "/reports", json!({})))).await {
        assert_eq!(answer.status, 200);
    }
    assert!(started.elapsed() >= Duration::from_millis(900), "more than two ran at once");

    let (_redis, shops) = on_redis(3, &["--work", "5m"]).await;
    let _reports =
        [0, 1, 2].map(|shop| tokio::spawn(send(shops.request(shop, Method::POST, "/reports"))));
    let total = async |name| {
        join_all((0..3).map(|shop| metric(&shops, shop, name))).await.iter().sum::<f64>()
    };
    eventually("two run and one waits", async || {
        (total("tower_lock_holds").await, total("tower_lock_waiters").await) == (2.0, 1.0)
    })
    .await;
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_products_lock_is_its_plain_redis_key() {
    let (redis, shops) = on_redis(1, &["--work", "2s"]).await;
    let is_locked = async || redis.query::<bool>(&["EXISTS", "lock:product:7"]).await;
    shops.restock(7, 1).await;
    let fence = stamped_fence(&shops, 7);
    let purchase = shops.post(0, "/products/007/buy", json!({ "buyer": "Ada" }));
    let (answer, ()) = tokio::join!(purchase, async {
        stock_is_read(&shops, 7, fence).await;
        assert!(is_locked().await);
    });
    assert_eq!(answer.status, 201);
    eventually("the key is gone", async || !is_locked().await).await;
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_buyer_who_hangs_up_mid_purchase_gets_the_item_and_the_next_does_not() {
    let (_redis, shops) = on_redis(2, &["--work", "1s"]).await;
    shops.restock(7, 1).await;
    let fence = stamped_fence(&shops, 7);
    let mut socket = TcpStream::connect(shops.servers[0].address()).await.unwrap();
    let request = "POST /products/7/buy HTTP/1.1\r\nhost: shop\r\ncontent-length: 15\r\n\
                   content-type: application/json\r\n\r\n{\"buyer\":\"Ada\"}";
    socket.write_all(request.as_bytes()).await.unwrap();
    stock_is_read(&shops, 7, fence).await;
    drop(socket);

    assert_eq!(shops.buy(1, 7).await.status, 410);
    assert_eq!(shops.tally(1, 7).await, (0, 1));
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn sigterm_finishes_the_purchase_refuses_the_waiter_and_frees_the_key() {
    let (redis, shops) = on_redis(1, &["--work", "3s", "--lease", "4m"]).await;
    let server = &shops.servers[0];
    shops.restock(7, 5).await;
    let fence = stamped_fence(&shops, 7);
    let (holder, waiter) = tokio::join!(shops.buy(0, 7), async {
        stock_is_read(&shops, 7, fence).await;
        let stop = async {
            let is_waiting = async || metric(&shops, 0, "tower_lock_waiters").await == 1.0;
            eventually("the second buyer waits", is_waiting).await;
            server.signal(Signal::SIGTERM);
        };
        tokio::join!(shops.buy(0, 7), stop).0
    });
    assert_eq!((holder.status, waiter.status), (201, 503), "{holder:?} {waiter:?}");
    eventually("the shop exits", async || !server.is_running()).await;
    assert!(!redis.query::<bool>(&["EXISTS", "lock:product:7"]).await);
}

#[tokio::test]
async fn sigterm_exits_with_success_and_removes_the_temporary_books() {
    let (temporary, port) = (temp_dir(), free_port());
    let mut command = shop_command();
    command.args(["--listen", &format!("127.0.0.1:{port}")]).env("TMPDIR", temporary.path());
    let mut shop = Process::spawn(command.stdout(Stdio::null()).stderr(Stdio::null()));
    eventually("the shop listens", async || is_listening(port)).await;
    assert_eq!(temporary.path().read_dir().unwrap().count(), 1);

    shop.signal(Signal::SIGTERM);
    eventually("the shop exits", async || !shop.is_running()).await;
    assert!(shop.child.wait().unwrap().success());
    assert_eq!(temporary.path().read_dir().unwrap().count(), 0);
}
