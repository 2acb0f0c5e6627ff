//! The page at `/`, and the rush behind it.

use serde_json::{Value, json};

use crate::browser::{Browser, ENTER, TAB};
use crate::support::process::eventually;
use crate::support::proxy::{Fault, Proxy};
use crate::support::{redis::RedisServer, sale::Shops};

const STOCK: &str = "[data-id='1'] .stock";
const BUY: &str = "[data-id='1'] .buy";
const STATUS: &str = "[data-id='1'] .status";
const OVERVIEW: &str = "/page/overview?limit=12";

#[tokio::test]
#[ignore = "needs chromium and chromedriver"]
async fn a_visitor_on_a_narrow_screen_buys_and_rushes_by_keyboard() {
    let shops = Shops::start(1, &["--wait", "50s"]).await;
    let browser = Browser::open(&shops.url(0), 360).await;
    browser.shows(STOCK, "10").await;

    let name = "<img src=x onerror=alert(1)><b>Bo & 'Ö'</b>";
    browser.tab_to("#buyer").await;
    browser.press(name.chars()).await;
    browser.tab_to(BUY).await;
    browser.press([ENTER]).await;
    browser.shows(STOCK, "9").await;
    browser.shows("#orders td:nth-child(2)", name).await;
    browser.shows("#orders td:nth-child(3)", "Front-row ticket").await;
    browser.shows("#orders td:nth-child(4)", &shops.servers[0].address()).await;
    browser.mentions(STATUS, name).await;
    assert!(browser.is_on_screen(STATUS).await);
    assert_eq!(browser.count("img, b").await, 0);

    // Somebody else's purchase shows unasked, and leaves the focus where it was.
    shops.buy(0, 1).await;
    browser.shows(STOCK, "8").await;
    assert_eq!(browser.count("[data-id='1'] .buy:focus").await, 1);

    browser.tab_to("#rush button").await;
    browser.press([ENTER]).await;
    for side in ["#locked", "#batched"] {
        browser.shows(&format!("{side} .verdict"), "The books are right").await;
        assert_eq!(browser.text(&format!("{side} .sold")).await, "100");
        assert_eq!(browser.count(&format!("{side} .cells i")).await, 100);
    }
    assert!(browser.text("#unlocked .verdict").await.starts_with("Oversold by"));
    assert!(browser.text("#unlocked .summary").await.contains("wrote over each other"));
    for side in ["#unlocked", "#locked", "#batched"] {
        assert_eq!(browser.count(&format!("{side} .plot rect")).await, 300);
        assert_eq!(browser.count(&format!("{side} tbody tr")).await, 300);
    }
    assert_eq!(browser.eval("document.documentElement.scrollWidth").await, 360);
}

#[tokio::test]
#[ignore = "needs chromium and chromedriver"]
async fn a_visitor_double_clicks_restocks_adds_a_product_and_sees_the_whole_shelf() {
    let shops = Shops::start(1, &[]).await;
    for product in 1..=13 {
        shops.restock(product, 5).await;
    }
    let browser = Browser::open(&shops.url(0), 1200).await;
    browser.shows("#more", "Show more (12 of 13 shown)").await;

    // The second click of a double click may come when the purchase is over.
    browser.click(BUY).await;
    browser.shows(&format!("{BUY}[aria-busy=false] + .status"), "Order 1 is placed for Ada.").await;
    let second_click = "dispatchEvent(new MouseEvent('click', { detail: 2 }))";
    let is_then_busy =
        format!("(document.activeElement.{second_click}, document.activeElement.ariaBusy)");
    assert_eq!(browser.eval(&is_then_busy).await, "false");
    assert_eq!(
        (browser.count(&format!("{BUY}:focus")).await, shops.tally(0, 1).await),
        (1, (4, 1))
    );

    browser.tab_to("[data-id='1'] input").await;
    browser.press(['2', '5', ENTER]).await;
    browser.shows(STOCK, "25").await;

    browser.click("#more").await;
    browser.shows("[data-id='13'] h3", "Product 13").await;
    browser.click("#add [name=product]").await;
    browser.press("Mug".chars().chain([TAB, '3', ENTER])).await;
    browser.shows(".product:nth-child(14) h3", "Mug").await;
    assert_eq!(browser.text(".product:nth-child(14) .stock").await, "3");
}

#[tokio::test]
#[ignore = "needs chromium, chromedriver and redis-server"]
async fn an_outage_is_shown_and_the_page_recovers_by_itself() {
    let redis = RedisServer::start().await;
    let (link, store) = redis.proxied();
    let shops = Shops::start(1, &["--store", &store, "--wait", "3s"]).await;

    // A first visit during an outage.
    link.refuse();
    let browser = Browser::open(&shops.url(0), 360).await;
    browser.mentions("#connection[data-tone=bad]", "(redis) is down").await;
    link.heal();
    browser.shows("[data-id='3'] .stock", "10").await;
    browser.mentions("#connection[data-tone=good]", "locks in redis").await;

    link.blackhole();
    browser.mentions("#connection[data-tone=bad]", "is down").await;
    browser.click(BUY).await;
    browser.shows(STATUS, "Placing your order…").await;
    browser.shows(STATUS, "Nothing was ordered: the shop cannot reach its lock store.").await;
    assert!(browser.is_on_screen(STATUS).await && browser.is_on_screen("#connection").await);
    assert_eq!(shops.tally(0, 1).await, (10, 0));
}

#[tokio::test]
#[ignore = "needs chromium and chromedriver"]
async fn a_purchase_whose_answer_is_cut_is_unknown_and_then_found_to_be_one_order() {
    let shops = Shops::start(1, &[]).await;
    let link = Proxy::start(shops.servers[0].port());
    let browser = Browser::open(&format!("http://{}", link.address()), 360).await;
    browser.shows("[data-id='3'] .stock", "10").await;

    link.inject(Fault::CutAtReply);
    browser.click(BUY).await;
    browser.mentions(STATUS, "The outcome is unknown").await;
    eventually("the order is written", async || shops.tally(0, 1).await == (9, 1)).await;
    browser.press([ENTER, ENTER]).await;
    browser.shows("#connection", "The shop does not answer").await;
    link.heal();
    browser.shows(STATUS, "Order 1 is placed for Ada.").await;
    assert_eq!(shops.tally(0, 1).await, (9, 1));

    // The shop restarts, with new books.
    shops.restock(9, 1).await;
    browser.shows("[data-id='9'] .stock", "1").await;
    let restarted = Shops::start(1, &[]).await;
    link.retarget(restarted.servers[0].port());
    link.cut();
    browser.shows(STOCK, "10").await;
    assert_eq!(browser.count("[data-id='9']").await, 0);
}

async fn assert_rush_oversells_only_its_own_unlocked_books(shops: &Shops) {
    shops.restock(1, 5).await;
    let before = shops.get(0, OVERVIEW).await.text;
    let crowd = json!({ "buyers": 300, "stock": 100, "work_ms": 2 });
    let answer = shops.post(0, "/page/rush", crowd).await;
    let reports: Value = serde_json::from_str(&answer.text).unwrap();

    for report in [&reports["locked"], &reports["batched"]] {
        assert_eq!(report["books"], json!({ "stock": 0, "sold": 100 }));
        assert_eq!(report["faults"], json!([]));
        let visits = report["visits"].as_array().unwrap();
        assert!(visits.iter().all(|it| it["outcome"] == "bought" || it["outcome"] == "sold_out"));
    }
    assert_eq!(reports["locked"]["holds"], 100);
    assert!(reports["batched"]["holds"].as_i64().unwrap() < 100);
    assert!(reports["unlocked"]["books"]["sold"].as_i64().unwrap() > 100);
    assert_eq!(shops.get(0, OVERVIEW).await.text, before);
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
    assert!(!shops.get(0, OVERVIEW).await.text.contains("hunter2"));
}
