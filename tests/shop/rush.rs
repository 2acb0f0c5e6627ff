//! The `rush` subcommand.

use crate::support::process::free_port;
use crate::support::redis::RedisServer;
use crate::support::sale::{Shops, shop_command};

/// The exit code, and all that was printed.
fn rush(urls: &[String]) -> (i32, String) {
    let output = shop_command().arg("rush").args(urls).output().unwrap();
    let printed = String::from_utf8([output.stderr, output.stdout].concat()).unwrap();
    (output.status.code().unwrap(), printed)
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn right_books_on_two_shops_exit_with_0() {
    let redis = RedisServer::start().await;
    let shops = Shops::start(2, &["--store", &redis.url(), "--wait", "50s"]).await;
    let (code, printed) = rush(&[shops.url(0), shops.url(1) + "/"]);
    assert_eq!(code, 0, "{printed}");
    for expected in ["200 of 200 buyers", "Sold 100 of 100, with 0 left", &shops.url(1)] {
        assert!(printed.contains(expected), "{printed}");
    }
}

#[tokio::test]
async fn an_oversold_shop_exits_with_1() {
    let shops = Shops::start(1, &["--no-lock", "--work", "20ms"]).await;
    let (code, printed) = rush(&[shops.url(0)]);
    assert!(code == 1 && printed.contains("oversold by"), "{printed}");
}

#[tokio::test]
async fn a_rush_that_cannot_run_exits_with_2_and_the_cause() {
    let (one, other) = tokio::join!(Shops::start(1, &[]), Shops::start(1, &[]));
    for (urls, cause) in [
        (vec![format!("http://127.0.0.1:{}", free_port())], "refused"),
        (vec![one.url(0), other.url(0)], "share one --db"),
        (vec![one.servers[0].address()], "expected a URL"),
    ] {
        let (code, printed) = rush(&urls);
        assert!(code == 2 && printed.contains(cause), "{printed}");
    }
}

#[test]
fn with_no_url_it_compares_three_sales() {
    let (code, printed) = rush(&["--stock=20".into(), "--work=20ms".into()]);
    assert_eq!(code, 0, "{printed}");
    for expected in [
        "no lock      locked     batched",
        "WRONG: oversold by",
        "locked: Sold 20 of 20, with 0 left. The books are right",
        "batched: Sold 20 of 20, with 0 left. The books are right",
    ] {
        assert!(printed.contains(expected), "{printed}");
    }
}
