//! Instances of both versions on the keys of one store.

use std::time::Duration;

use futures_util::{future::join_all, join};
use reqwest::Method;
use serde_json::json;
use tower_lock::{Error, Locker, Mode, Settings};

use crate::{
    old_shop::old_shop_command,
    support::{
        process::{PATIENCE, Server, eventually, free_port, temp_dir},
        sale::{Answer, STOCK, Shops, assert_fences_rise, shop_command},
    },
};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Version {
    Old,
    New,
}

const SCARCE: u64 = 7;
const PLENTIFUL: u64 = 8;
const PLENTY: usize = 1000;

/// Shops open one after another, and then share a sale with every kind of lock in it.
pub async fn sell_exactly_the_stock(url: &str, versions: [Version; 3]) {
    let mut shops = Shops::start(0, &[]).await;
    let mut sales = Vec::new();
    for (shop, version) in versions.into_iter().enumerate() {
        open(&mut shops, version, &["--store", url, "--work", "2ms", "--wait", "50s"]).await;
        if shop == 0 {
            shops.restock(SCARCE, STOCK).await;
            shops.restock(PLENTIFUL, PLENTY).await;
        }
        sales.push(shops.buy(shop, SCARCE).await);
    }

    let shops = &shops;
    let cart = json!({ "buyer": "Ada", "products": [PLENTIFUL, SCARCE] });
    let audits_of = async |shop| {
        for _ in 0..5 {
            let audit = shops.get(shop, &format!("/products/{SCARCE}/audit")).await;
            assert_eq!(audit.number("stock") + audit.number("sold"), STOCK as i64, "{versions:?}");
        }
    };
    let (purchases, carts, others, reports, _) = join!(
        join_all((0..STOCK).map(|shop| shops.buy(shop, SCARCE))),
        join_all((0..STOCK / 2).map(|shop| shops.post(shop, "/checkout", cart.clone()))),
        join_all((0..STOCK / 4).map(|shop| shops.buy(shop, PLENTIFUL))),
        join_all((0..12).map(|shop| shops.post(shop, "/reports", json!({})))),
        join_all((0..6).map(audits_of)),
    );

    assert!(reports.iter().all(|report| report.status == 200), "{versions:?}: {reports:?}");
    let in_carts = carts.iter().filter(|cart| cart.status == 201).count();
    // A purchase that the fence alone stopped would be a 409, and would stay in.
    sales.extend(purchases.into_iter().chain(carts).filter(|answer| answer.status != 410));
    assert_fences_rise(&sales);
    assert_fences_rise(&others);
    assert_eq!(sales.len(), STOCK, "{versions:?}");
    let sold = (in_carts + others.len()) as i64;
    for shop in 0..versions.len() {
        assert_eq!(shops.tally(shop, SCARCE).await, (0, STOCK as i64), "{versions:?}");
        assert_eq!(shops.tally(shop, PLENTIFUL).await, (PLENTY as i64 - sold, sold));
    }
}

/// The old shop joins what it may join, and is kept out of the rest.
pub async fn old_requests_respect_new_holds(url: &str) {
    let mut old = Shops::start(0, &[]).await;
    open(&mut old, Version::Old, &["--store", url, "--wait", "1s"]).await;
    old.restock(1, PLENTY).await;
    let locker = connect(url).await;
    let audit = async || old.get(0, "/products/1/audit").await;
    let report = async || old.post(0, "/reports", json!({})).await;
    let assert_busy = |answer: Answer| assert!(answer.text.contains("lock_busy"), "{answer:?}");
    let permit = || locker.lock(("reports", "all")).permits(2);

    let (writer, first) = (locker.lock(("product", 1)).await.unwrap(), permit().await.unwrap());
    eventually("the old shop gets the other permit", async || report().await.status == 200).await;
    let second = permit().await.unwrap();
    <[_; 3]>::from(join!(old.buy(0, 1), audit(), report())).into_iter().for_each(assert_busy);
    drop((first, second));

    writer.downgrade().unwrap();
    eventually("the old shop reads too", async || audit().await.status == 200).await;
    assert_busy(old.buy(0, 1).await);
    writer.release().await.unwrap();

    let Ok(products) = locker.reservations("product") else { return };
    old.restock(2, PLENTY).await;
    locker.lock(("product", 2)).await.unwrap().release().await.unwrap();
    let reservation = products.reserve(2, PATIENCE).await.unwrap();
    assert_busy(old.buy(0, 2).await);
    products.release(2, &reservation.token).await.unwrap();
    assert!(old.buy(0, 2).await.number("fence") > reservation.fence);
}

/// This version reads the old shop's holds for what they are, and can end them.
pub async fn new_requests_respect_old_holds(url: &str) {
    let mut old = Shops::start(0, &[]).await;
    open(&mut old, Version::Old, &["--store", url, "--work", "5m", "--wait", "50s"]).await;
    old.restock(3, PLENTY).await;
    old.restock(4, PLENTY).await;
    let locker = connect(url).await;
    for key in ["product:3", "product:4"] {
        locker.lock(key).await.unwrap().release().await.unwrap();
    }

    let holds = [
        (Method::POST, "/products/3/buy", "product:3", Mode::Exclusive),
        (Method::GET, "/products/4/audit", "product:4", Mode::Shared),
        (Method::POST, "/reports", "reports:all", Mode::Permits(2)),
    ];
    for (method, path, key, mode) in holds {
        eventually("the key is free", async || locker.describe(key).await.unwrap().is_idle()).await;
        tokio::spawn(old.request(0, method, path).json(&json!({ "buyer": "Ada" })).send());
        eventually("the old hold shows", async || {
            locker.inspect(key).await.unwrap().holders.iter().map(|it| it.mode).eq([mode])
        })
        .await;
        assert!(matches!(locker.try_lock(key).await, Err(Error::Busy)), "{key}");
        if mode != Mode::Exclusive {
            locker.lock(key).mode(mode).await.unwrap().release().await.unwrap();
        }
        assert_eq!(locker.force_release(key).await.unwrap(), 1, "{key}");
        locker.lock(key).await.unwrap().release().await.unwrap();
    }
}

async fn open(shops: &mut Shops, version: Version, args: &[&str]) {
    let mut command = if version == Version::Old { old_shop_command() } else { shop_command() };
    let port = free_port();
    command.args(args).arg(format!("--listen=127.0.0.1:{port}")).arg("--db").arg(shops.db());
    shops.servers.push(Server::start(command, temp_dir(), port).await);
}

async fn connect(url: &str) -> Locker {
    let settings = Settings::new().wait(PATIENCE).store_timeout(Duration::from_secs(10));
    settings.connect(url).await.unwrap()
}
