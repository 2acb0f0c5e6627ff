//! The page at `/`, and the rush behind it.

use serde_json::{Value, json};

use crate::browser::{Browser, ENTER};
use crate::support::{redis::RedisServer, sale::Shops};

#[tokio::test]
#[ignore = "needs chromium and chromedriver"]
async fn a_visitor_on_a_narrow_screen_buys_and_rushes_by_keyboard() {
    let shops = Shops::start(1, &["--wait", "50s"]).await;
    let browser = Browser::open(&shops.url(0), 360).await;
    browser.shows("[data-id='1'] .stock", "10").await;

    let name = "<img src=x onerror=alert(1)><b>Bo & 'Ö'</b>";
    browser.tab_to("#buyer").await;
    browser.press(name.chars()).await;
    browser.tab_to("[data-id='1'] .buy").await;
    browser.press([ENTER]).await;
    browser.shows("[data-id='1'] .stock", "9").await;
    browser.shows("#orders td:nth-child(2)", name).await;
    browser.shows("#orders td:nth-child(3)", &shops.servers[0].address()).await;
    assert!(browser.text("#shelf-status").await.contains(name));
    assert_eq!(browser.count("img, b").await, 0);

    // Somebody else's purchase shows unasked, and leaves the focus where it was.
    shops.buy(0, 1).await;
    browser.shows("[data-id='1'] .stock", "8").await;
    assert_eq!(browser.count("[data-id='1'] .buy:focus").await, 1);

    browser.tab_to("#rush button").await;
    browser.press([ENTER]).await;
    browser.shows("#locked .verdict", "The books are right").await;
    assert_eq!(browser.text("#locked .sold").await, "100");
    assert_eq!(browser.count("#locked .cells i").await, 100);
    assert!(browser.text("#unlocked .verdict").await.starts_with("Oversold by"));
    for side in ["#locked", "#unlocked"] {
        assert_eq!(browser.count(&format!("{side} .plot rect")).await, 300);
        assert_eq!(browser.count(&format!("{side} tbody tr")).await, 300);
    }
    assert_eq!(browser.eval("document.documentElement.scrollWidth").await, 360);
}

async fn assert_rush_oversells_only_its_own_unlocked_books(shops: &Shops) {
    shops.restock(1, 5).await;
    let before = shops.get(0, "/page/overview").await.text;
    let crowd = json!({ "buyers": 300, "stock": 100, "work_ms": 2 });
    let answer = shops.post(0, "/page/rush", crowd).await;
    let reports: Value = serde_json::from_str(&answer.text).unwrap();

    assert_eq!(reports["locked"]["books"], json!({ "stock": 0, "sold": 100 }));
    assert_eq!(reports["locked"]["faults"], json!([]));
    let visits = reports["locked"]["visits"].as_array().unwrap();
    assert!(visits.iter().all(|visit| visit["outcome"] != "refused"));
    assert!(reports["unlocked"]["books"]["sold"].as_i64().unwrap() > 100);
    assert_eq!(shops.get(0, "/page/overview").await.text, before);
}

#[tokio::test]
async fn the_rush_leaves_the_real_books_alone() {
    let shops = Shops::start(1, &["--wait", "50s"]).await;
    assert_rush_oversells_only_its_own_unlocked_books(&shops).await;
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn the_rush_runs_on_the_shops_store_and_the_page_is_not_told_its_password() {
    let redis = RedisServer::start_with(&["--requirepass", "hunter2"]).await;
    let shops = Shops::start(1, &["--store", &redis.url(), "--wait", "50s"]).await;
    assert_rush_oversells_only_its_own_unlocked_books(&shops).await;
    assert!(!shops.get(0, "/page/overview").await.text.contains("hunter2"));
}
